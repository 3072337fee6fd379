//! The choice of ports, on made-up hosts.

use crate::device::Card;
use crate::pairing::{self, Offer};
use crate::ports::usable;
use crate::settings::Settings;
use crate::sys::*;
use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv6Addr};

const INFINIBAND: u8 = 1;

/// A device with one port.
#[derive(Clone)]
struct MadeUp {
    name: String,
    transport: i32,
    port: ibv_port_attr,
    gids: Vec<Ipv6Addr>,
    keys: Vec<u16>,
}

impl Card for MadeUp {
    fn name(&self) -> &str {
        &self.name
    }

    fn transport(&self) -> i32 {
        self.transport
    }

    fn port_count(&self) -> u8 {
        1
    }

    fn port(&self, _: u8) -> Option<ibv_port_attr> {
        Some(ibv_port_attr {
            gid_tbl_len: self.gids.len() as i32,
            pkey_tbl_len: self.keys.len() as u16,
            ..self.port
        })
    }

    fn gid(&self, _: u8, index: u8) -> Option<ibv_gid_entry> {
        let bits = self.gids.get(usize::from(index))?.to_bits();
        Some(ibv_gid_entry {
            gid: [(bits >> 64) as u64, bits as u64].map(u64::to_be),
            gid_index: index.into(),
            gid_type: IBV_GID_TYPE_ROCE_V2,
            ..Default::default()
        })
    }

    fn partition_key(&self, _: u8, index: u16) -> Option<u16> {
        self.keys.get(usize::from(index)).copied()
    }
}

/// Four lanes of HDR, on the subnet with the default prefix plus `subnet`.
fn infiniband(name: &str, subnet: u16) -> MadeUp {
    MadeUp {
        name: name.into(),
        transport: IBV_TRANSPORT_IB,
        port: ibv_port_attr {
            state: IBV_PORT_ACTIVE,
            link_layer: INFINIBAND,
            active_width: 2,
            active_speed: 64,
            ..Default::default()
        },
        gids: vec![Ipv6Addr::new(0xfe80, 0, 0, subnet, 0, 0, 0, 1)],
        keys: vec![0xffff],
    }
}

fn roce(name: &str, address: &str) -> MadeUp {
    let mut card = infiniband(name, 0);
    card.port.link_layer = IBV_LINK_LAYER_ETHERNET;
    card.gids.push(format!("::ffff:{address}").parse().unwrap());
    card
}

fn eight_cards() -> Vec<MadeUp> {
    Vec::from_iter((0..8).map(|card| infiniband(&format!("mlx5_{card}"), 0)))
}

fn settings(variables: &[(&str, &str)]) -> io::Result<Settings> {
    Settings::read(|name| {
        let name = name.strip_prefix("RALLIER_RDMA_")?;
        Some(variables.iter().find(|each| each.0 == name)?.1.into())
    })
}

/// The name and the offer of each usable port, as the peer reads it.
fn offers(
    host: &[MadeUp],
    settings: &Settings,
    local: &str,
) -> io::Result<(Vec<String>, Vec<Offer>)> {
    let devices = Vec::from_iter(host.iter().cloned().map(Ok));
    let ports = usable(&devices, settings, local.parse::<IpAddr>().ok())?.into_iter();
    Ok(ports
        .map(|port| {
            (
                port.device.name.clone(),
                Offer::decode(port.offer().encode()),
            )
        })
        .unzip())
}

/// What the rank in `slot` of the first host tries. The hosts talk from 10.0.0.1 and 10.0.0.2.
fn attempts(hosts: [&[MadeUp]; 2], settings: &Settings, slot: usize) -> Vec<String> {
    let (near, own) = offers(hosts[0], settings, "10.0.0.1").unwrap();
    let (far, theirs) = offers(hosts[1], settings, "10.0.0.2").unwrap();
    let pairs = pairing::attempts(&own, &theirs, slot).into_iter();
    pairs
        .map(|(from, to)| format!("{} to {}", near[from], far[to]))
        .collect()
}

/// The first attempts of that many ranks.
fn choices(hosts: [&[MadeUp]; 2], variables: &[(&str, &str)], ranks: usize) -> Vec<String> {
    let settings = settings(variables).unwrap();
    Vec::from_iter((0..ranks).map(|slot| attempts(hosts, &settings, slot).remove(0)))
}

fn rails(cards: &[usize]) -> Vec<String> {
    Vec::from_iter(
        cards
            .iter()
            .map(|card| format!("mlx5_{card} to mlx5_{card}")),
    )
}

#[test]
fn ranks_spread_over_the_cards_and_keep_to_one_rail() {
    let host = eight_cards();
    assert_eq!(
        choices([&host, &host], &[], 9),
        rails(&[0, 1, 2, 3, 4, 5, 6, 7, 0])
    );
}

#[test]
fn a_card_that_is_down_or_slow_at_either_end_is_left_out() {
    let (mut near, mut far) = (eight_cards(), eight_cards());
    near[1].port.state = 1;
    far[2].port.active_speed = 32;
    far[5].port.active_width = 16;
    assert_eq!(choices([&near, &far], &[], 6), rails(&[0, 3, 4, 6, 7, 0]));
}

#[test]
fn the_subnet_counts_for_more_than_the_name() {
    let near = [infiniband("mlx5_0", 1), infiniband("mlx5_1", 2)];
    let far = [infiniband("mlx5_0", 2), infiniband("mlx5_1", 1)];
    assert_eq!(
        choices([&near, &far], &[], 2),
        ["mlx5_0 to mlx5_1", "mlx5_1 to mlx5_0"]
    );
}

#[test]
fn hosts_whose_cards_have_other_names_still_spread_at_both_ends() {
    let far = [infiniband("ibp1", 0), infiniband("ibp2", 0)];
    assert_eq!(
        choices([&eight_cards()[..2], &far], &[], 2),
        ["mlx5_0 to ibp1", "mlx5_1 to ibp2"]
    );
}

#[test]
fn later_attempts_take_another_rail_and_then_cross_them() {
    let host = &eight_cards()[..2];
    let wanted = ["mlx5_1 to mlx5_1", "mlx5_0 to mlx5_0", "mlx5_0 to mlx5_1"];
    assert_eq!(attempts([host, host], &Settings::default(), 1), wanted);
}

#[test]
fn infiniband_goes_first_but_only_to_infiniband() {
    let both = [roce("eth", "10.0.0.1"), infiniband("ib", 0)];
    assert_eq!(choices([&both, &both], &[], 2), ["ib to ib"; 2]);
    assert_eq!(
        choices([&both, &[roce("eth", "10.0.0.2")]], &[], 1),
        ["eth to eth"]
    );
    assert!(attempts([&both[..1], &both[1..]], &Settings::default(), 0).is_empty());
}

#[test]
fn on_ethernet_the_address_that_reaches_the_peer_is_taken_unless_devices_are_listed() {
    let host = |host| {
        Vec::from_iter(
            [2, 0, 1].map(|net| roce(&format!("mlx5_{net}"), &format!("10.0.{net}.{host}"))),
        )
    };
    let hosts = [&*host(1), &*host(2)];
    assert_eq!(choices(hosts, &[], 2), rails(&[0, 0]));
    assert_eq!(
        choices(hosts, &[("DEVICE", " MLX5_1:1, mlx5_0 ,")], 3),
        rails(&[0, 1, 0])
    );
}

#[test]
fn a_partition_is_found_by_its_key_whatever_the_membership() {
    let mut cards = [infiniband("outside", 0), infiniband("inside", 0)];
    cards[1].keys = vec![0xffff, 0, 0x8012];
    let devices = cards.clone().map(Ok);
    for key in ["0x12", "0X8012", "18"] {
        let ports = usable(&devices, &settings(&[("PKEY", key)]).unwrap(), None).unwrap();
        let found = Vec::from_iter(ports.iter().map(|port| (port.name(), port.partition_index)));
        assert_eq!(found, [("inside:1".into(), 2)]);
    }
    let error = offers(&cards, &settings(&[("PKEY", "0")]).unwrap(), "")
        .err()
        .unwrap();
    assert!(
        error
            .to_string()
            .contains("inside:1 is not in the partition 0x0000"),
        "{error}"
    );
}

#[test]
fn a_device_without_reliable_connections_is_passed_over_with_its_reason() {
    let unspecified = 4;
    let efa = MadeUp {
        transport: unspecified,
        ..infiniband("rdmap16s27", 0)
    };
    let host = [efa, roce("mlx5_0", "10.0.0.1")];
    assert_eq!(choices([&host, &host], &[], 2), rails(&[0, 0]));
    let error = offers(&host[..1], &Settings::default(), "").err().unwrap();
    assert_eq!(error.kind(), io::ErrorKind::Unsupported);
    assert!(
        error
            .to_string()
            .contains("rdmap16s27 has no reliable-connected"),
        "{error}"
    );
}

#[test]
fn a_number_out_of_range_is_refused_by_name() {
    let read = settings(&[("TRAFFIC_CLASS", "106"), ("SERVICE_LEVEL", " 15")]).unwrap();
    assert_eq!((read.traffic_class, read.service_level), (106, 15));
    for (name, value) in [
        ("TRAFFIC_CLASS", "256"),
        ("SERVICE_LEVEL", "16"),
        ("PKEY", "0x10000"),
        ("DEVICE", "a:b"),
    ] {
        let error = settings(&[(name, value)]).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("RALLIER_RDMA_{name} has")),
            "{error}"
        );
    }
}

#[test]
fn slots_differ_and_one_that_is_freed_is_taken_again() {
    let name = format!("rallier-rdma-test-{}", std::process::id());
    let mut held = Vec::from_iter((0..3).map(|_| pairing::claim(&name).unwrap()));
    assert_eq!(
        BTreeSet::from_iter(held.iter().map(|each| each.0)),
        [0, 1, 2].into()
    );
    held.remove(1);
    assert_eq!(pairing::claim(&name).unwrap().0, 1);
}
