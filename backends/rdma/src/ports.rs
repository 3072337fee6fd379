//! Finds this host's usable ports, each with its GID and its partition.

use crate::device::Card;
use crate::pairing::Offer;
use crate::settings::{DEVICE, GID_INDEX, PARTITION_KEY, Settings};
use crate::sys::*;
use std::io;
use std::net::{IpAddr, Ipv6Addr};

/// The top bit of a partition key only tells full members from limited ones.
const PARTITION: u16 = 0x7fff;

pub struct Port<'a, C> {
    pub device: &'a C,
    pub number: u8,
    pub attributes: ibv_port_attr,
    pub gid: ibv_gid_entry,
    pub partition_index: u16,
    /// Whether the user has listed it, or its address is the one that reaches the peer already.
    is_preferred: bool,
}

fn address(gid: &ibv_gid_entry) -> Ipv6Addr {
    let [high, low] = gid.gid.map(|half| u128::from(u64::from_be(half)));
    Ipv6Addr::from(high << 64 | low)
}

impl<C: Card> Port<'_, C> {
    pub fn is_ethernet(&self) -> bool {
        self.attributes.link_layer == IBV_LINK_LAYER_ETHERNET
    }

    pub fn name(&self) -> String {
        format!("{}:{}", self.device.name(), self.number)
    }

    pub fn offer(&self) -> Offer {
        let lanes = match self.attributes.active_width {
            2 => 4,
            4 => 8,
            8 => 12,
            16 => 2,
            _ => 1,
        };
        // One bit for each generation, from SDR up.
        let lane_megabits = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
        let generation = self.attributes.active_speed.max(1).ilog2();
        let mix = |digest, byte: u8| rallier_core::fingerprint::mix(digest, byte.into());
        Offer {
            is_ethernet: self.is_ethernet(),
            is_preferred: self.is_preferred,
            address: address(&self.gid),
            megabits: lanes * lane_megabits[generation as usize],
            name: self.name().bytes().fold(0, mix),
        }
    }
}

/// The ports of `devices` that a link can use: at least one. `local` is this end of a socket to
/// the peer.
pub fn usable<'a, C: Card>(
    devices: &'a [Result<C, String>],
    settings: &Settings,
    local: Option<IpAddr>,
) -> io::Result<Vec<Port<'a, C>>> {
    let (mut usable, mut findings, mut passed_over) = (Vec::new(), Vec::new(), Vec::new());
    for device in devices {
        match device {
            Err(problem) => findings.push(problem.clone()),
            Ok(device) if device.transport() != IBV_TRANSPORT_IB => {
                let lack = match device.transport() {
                    IBV_TRANSPORT_IWARP => "is an iWARP device, which this backend cannot connect",
                    _ => "has no reliable-connected queue pairs, like EFA and usNIC",
                };
                passed_over.push(format!("{} {lack}", device.name()));
            }
            Ok(device) => {
                for number in 1..=device.port_count() {
                    match examine(device, number, settings, local) {
                        Ok(port) => usable.push(port),
                        Err(why) => findings.push(format!("{}:{number} {why}", device.name())),
                    }
                }
            }
        }
    }
    if !usable.is_empty() {
        return Ok(usable);
    }
    // A host with nothing that could ever work is no cause for a warning.
    let kind = match findings.is_empty() {
        true => io::ErrorKind::Unsupported,
        false => io::ErrorKind::Other,
    };
    let text = match [findings, passed_over].concat().join("; ") {
        none if none.is_empty() => {
            "there is no RDMA device: load its driver, and check with ibv_devinfo".into()
        }
        findings => format!("no RDMA port can be used: {findings}"),
    };
    Err(io::Error::new(kind, text))
}

fn examine<'a, C: Card>(
    device: &'a C,
    number: u8,
    settings: &Settings,
    local: Option<IpAddr>,
) -> Result<Port<'a, C>, String> {
    if !settings.allows(device.name(), number) {
        return Err(format!("is not {:?} ({DEVICE})", settings.device_list()));
    }
    let attributes = (device.port(number)).filter(|port| port.state == IBV_PORT_ACTIVE);
    let attributes = attributes.ok_or("is down: check its cable, and the subnet manager")?;
    let reaches = |gid: &ibv_gid_entry| Some(address(gid).to_canonical()) == local;
    let gid = match settings.gid_index {
        Some(index) => {
            (device.gid(number, index)).ok_or(format!("has no GID {index} ({GID_INDEX})"))?
        }
        None => {
            let is_ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
            let indices = (0..=u8::MAX).take(attributes.gid_tbl_len.max(0) as usize);
            let gids = indices.filter_map(|index| device.gid(number, index));
            let gids = gids.filter(|gid| !is_ethernet || gid.gid_type == IBV_GID_TYPE_ROCE_V2);
            // The address that already reaches the peer is best, then a routable one.
            let flaws = |gid: &ibv_gid_entry| {
                let at = address(gid);
                (
                    !reaches(gid),
                    at.to_canonical().is_ipv6(),
                    at.is_unicast_link_local(),
                )
            };
            (gids.min_by_key(flaws)).ok_or("has no RoCE v2 GID: give its interface an address")?
        }
    };
    let partition_index = settings.partition_key.map_or(Ok(0), |wanted| {
        let is_it = |key: u16| key & PARTITION != 0 && (key ^ wanted) & PARTITION == 0;
        (0..attributes.pkey_tbl_len)
            .find(|&index| device.partition_key(number, index).is_some_and(is_it))
            .ok_or(format!(
                "is not in the partition {wanted:#06x} ({PARTITION_KEY})"
            ))
    })?;
    Ok(Port {
        device,
        number,
        attributes,
        is_preferred: reaches(&gid) || !settings.devices.is_empty(),
        gid,
        partition_index,
    })
}
