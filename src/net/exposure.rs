//! Where a job may listen, and which addresses it offers.

use crate::{Error, ErrorKind, Result};
use if_addrs::Interface;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

/// The most addresses that are offered or tried for one rank.
pub(super) const MAX_ADDRESSES: usize = 32;

#[derive(Clone, PartialEq)]
pub(crate) struct Exposure {
    /// Listen on this loopback address alone.
    pub only: Option<IpAddr>,
    /// What to offer to peers.
    pub addresses: Vec<IpAddr>,
    /// Whether the user chose those.
    pub pinned: bool,
    pub ports: Option<RangeInclusive<u16>>,
}

impl Exposure {
    /// `master` is the host where the ranks meet, as the user wrote it.
    pub fn new(
        master: Option<&str>,
        pinned: Option<&[String]>,
        ports: Option<RangeInclusive<u16>>,
    ) -> Result<Self> {
        let found = interfaces();
        let mut addresses = Vec::new();
        for name in pinned.unwrap_or_default() {
            addresses.extend(addresses_of(name, &found)?);
        }
        let pinned = !addresses.is_empty();
        if !pinned {
            addresses = found.iter().map(Interface::ip).collect();
        }
        let mut seen = std::collections::HashSet::new();
        addresses.retain(|&ip| seen.insert(ip));
        let private = pinned && addresses.iter().all(IpAddr::is_loopback);
        let only = master.and_then(|master| loopback(master, &found));
        let only = only.or(addresses.first().copied().filter(|_| private));
        addresses = only.map_or(addresses, |only| vec![only]);
        addresses.truncate(MAX_ADDRESSES);
        Ok(Self {
            only,
            addresses,
            pinned,
            ports,
        })
    }
}

/// This host's addresses, IPv4 first.
pub(super) fn interfaces() -> Vec<Interface> {
    let mut found = if_addrs::get_if_addrs().unwrap_or_default();
    // A link-local address means nothing without this host's name for the link.
    found.retain(|each| !matches!(each.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
    found.sort_by_key(|each| each.ip().is_ipv6());
    found
}

/// `name` is an interface, or one address.
fn addresses_of(name: &str, found: &[Interface]) -> Result<Vec<IpAddr>> {
    let literal = name.trim_matches(['[', ']']).parse().ok();
    let exists = found.iter().any(|each| each.name == name);
    let is_meant = |each: &&Interface| match exists {
        true => each.name == name,
        false => each.name.eq_ignore_ascii_case(name) || literal == Some(each.ip()),
    };
    let addresses: Vec<_> = found.iter().filter(is_meant).map(Interface::ip).collect();
    if !addresses.is_empty() {
        return Ok(addresses);
    }
    let known = found
        .iter()
        .map(|each| format!("{} ({})", each.name, each.ip()));
    let known = known.collect::<Vec<_>>().join(", ");
    let message =
        format!("there is no interface {name:?} (RALLIER_INTERFACE): this host has only {known}");
    Err(Error::new(ErrorKind::Config, "configuration", message))
}

/// The address that `host` stands for, if it is `localhost` or a loopback literal. Any other name
/// may lead to loopback here, and to this host's network from elsewhere.
fn loopback(host: &str, found: &[Interface]) -> Option<IpAddr> {
    if !host.trim_end_matches('.').eq_ignore_ascii_case("localhost") {
        let literal = host.parse::<IpAddr>().ok()?;
        return Some(literal.to_canonical()).filter(IpAddr::is_loopback);
    }
    let has = |ip: IpAddr| found.iter().any(|each| each.ip() == ip);
    let (v4, v6) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
    Some(if has(v6) && !has(v4) { v6 } else { v4 })
}
