//! Chooses the device, the port and the GID.

use crate::device::{self, Device};
use crate::sys::*;
use std::io;
use std::net::{IpAddr, Ipv6Addr};

const DEVICE: &str = "RALLIER_RDMA_DEVICE";
const GID_INDEX: &str = "RALLIER_RDMA_GID_INDEX";

pub struct Port {
    pub device: &'static Device,
    pub number: u8,
    pub attributes: ibv_port_attr,
    pub gid: ibv_gid_entry,
}

impl Port {
    pub fn is_ethernet(&self) -> bool {
        self.attributes.link_layer == IBV_LINK_LAYER_ETHERNET
    }

    /// InfiniBand is best, then the address that already reaches the peer, then a routable one.
    fn merit(&self, local: Option<IpAddr>) -> impl Ord + use<> {
        let [high, low] = self.gid.gid.map(|half| u128::from(u64::from_be(half)));
        let address = Ipv6Addr::from(high << 64 | low);
        let reaches = Some(address.to_canonical()) == local;
        (
            self.attributes.link_layer == IBV_LINK_LAYER_INFINIBAND,
            reaches,
            address.to_canonical().is_ipv4(),
            !address.is_unicast_link_local(),
        )
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn number(name: &str, text: &str) -> io::Result<u8> {
    let malformed = |_| {
        io::Error::other(format!(
            "{name} has {text:?} where a number from 0 to 255 belongs"
        ))
    };
    text.trim().parse().map_err(malformed)
}

/// `local` is this end of a socket to the peer.
pub fn choose(local: Option<IpAddr>) -> io::Result<Port> {
    let wanted = variable(DEVICE);
    let (name, port) = match wanted
        .as_deref()
        .map(|wanted| (wanted, wanted.split_once(':')))
    {
        Some((_, Some((name, port)))) => (Some(name.trim()), Some(number(DEVICE, port)?)),
        given => (given.map(|(name, _)| name), None),
    };
    let index = variable(GID_INDEX)
        .map(|text| number(GID_INDEX, &text))
        .transpose()?;
    let (mut usable, mut findings) = (Vec::new(), Vec::new());
    for device in device::all()? {
        let Ok(device) = device
            .as_ref()
            .inspect_err(|&problem| findings.push(problem.clone()))
        else {
            continue;
        };
        for number in 1..=device.limits.phys_port_cnt {
            let is_named = name.is_none_or(|name| name.eq_ignore_ascii_case(&device.name))
                && port.is_none_or(|port| port == number);
            let found = match is_named {
                true => usable_gids(device, number, index),
                false => Err(format!(
                    "is not {:?} ({DEVICE})",
                    wanted.as_deref().unwrap_or_default()
                )),
            };
            match found {
                Ok(found) => usable.extend(found),
                Err(finding) => findings.push(format!("{}:{number} {finding}", device.name)),
            }
        }
    }
    // Of equals, the first.
    let best = usable
        .into_iter()
        .rev()
        .max_by_key(|port| port.merit(local));
    best.ok_or_else(|| match findings.is_empty() {
        true => io::Error::new(
            io::ErrorKind::Unsupported,
            "there is no RDMA device: load its driver, and check with ibv_devinfo",
        ),
        false => io::Error::other(format!("no RDMA port can be used: {}", findings.join("; "))),
    })
}

fn usable_gids(
    device: &'static Device,
    number: u8,
    index: Option<u8>,
) -> Result<Vec<Port>, String> {
    let attributes = device
        .port(number)
        .filter(|port| port.state == IBV_PORT_ACTIVE);
    let attributes = attributes.ok_or("is down: check its cable, and the subnet manager")?;
    let indices = (0..=u8::MAX).take(attributes.gid_tbl_len.max(0) as usize);
    let ports = indices
        .filter(|&each| index.is_none_or(|index| index == each))
        .filter_map(|each| device.gid(number, each))
        .map(|gid| Port {
            device,
            number,
            attributes,
            gid,
        })
        .filter(|port| {
            index.is_some() || !port.is_ethernet() || port.gid.gid_type == IBV_GID_TYPE_ROCE_V2
        });
    match (ports.collect::<Vec<_>>(), index) {
        (ports, _) if !ports.is_empty() => Ok(ports),
        (_, Some(index)) => Err(format!("has no GID {index} ({GID_INDEX})")),
        (_, None) => Err("has no RoCE v2 GID: give its interface an address".into()),
    }
}
