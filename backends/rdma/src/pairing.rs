//! Chooses a port at each end of a link, so that a host's ranks spread over its cards.

use std::cmp::Reverse;
use std::net::{Ipv6Addr, Shutdown};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::LazyLock;

/// More processes than this on one host share the first slot.
const SLOTS: usize = 4096;

/// What one end tells the other about a port.
#[derive(Clone, Copy)]
pub struct Offer {
    pub is_ethernet: bool,
    pub is_preferred: bool,
    /// Its GID.
    pub address: Ipv6Addr,
    pub megabits: u32,
    /// A digest of its name.
    pub name: u32,
}

impl Offer {
    pub fn encode(self) -> [u64; 4] {
        let address = self.address.to_bits();
        [
            u64::from(self.is_ethernet) | u64::from(self.is_preferred) << 1,
            (address >> 64) as u64,
            address as u64,
            u64::from(self.megabits) << 32 | u64::from(self.name),
        ]
    }

    pub fn decode([flags, high, low, rest]: [u64; 4]) -> Self {
        Self {
            is_ethernet: flags & 1 != 0,
            is_preferred: flags & 2 != 0,
            address: (u128::from(high) << 64 | u128::from(low)).into(),
            megabits: (rest >> 32) as u32,
            name: rest as u32,
        }
    }
}

/// How likely two ports are to reach each other, and then how fast they are. Hosts are cabled
/// alike, so ports of one name share a rail even where separate rails have the same prefix.
fn merit(own: Offer, theirs: Offer) -> impl Ord + Copy {
    let count = |test: fn(Offer) -> bool| u8::from(test(own)) + u8::from(test(theirs));
    let is_ipv4 = |offer: Offer| offer.address.to_canonical().is_ipv4();
    let prefix = |offer: Offer| offer.address.to_bits() >> 64;
    let same_network = match own.is_ethernet {
        true => is_ipv4(own) == is_ipv4(theirs),
        false => prefix(own) == prefix(theirs),
    };
    (
        same_network,
        !own.is_ethernet,
        count(|offer| offer.is_preferred),
        is_ipv4(own),
        count(|offer| offer.is_ethernet && !offer.address.is_unicast_link_local()),
        own.name == theirs.name,
        own.megabits.min(theirs.megabits),
    )
}

/// The pairs of ports to try in turn, as indices into `own` and `theirs`: three at most, because one
/// that fails takes seconds. Each `slot` starts at another of the best pairs.
pub fn attempts(own: &[Offer], theirs: &[Offer], slot: usize) -> Vec<(usize, usize)> {
    // Diagonal by diagonal, so that neighbours in the list differ at both ends.
    let diagonal = |shift| (0..own.len()).map(move |index| (index, (index + shift) % theirs.len()));
    let mut pairs: Vec<_> = (0..theirs.len()).flat_map(diagonal).collect();
    pairs.retain(|&(near, far)| own[near].is_ethernet == theirs[far].is_ethernet);
    let flaws = |&(near, far): &(usize, usize)| Reverse(merit(own[near], theirs[far]));
    pairs.sort_by_key(flaws);
    let best = pairs.partition_point(|pair| flaws(pair) == flaws(&pairs[0]));
    let (best, others) = pairs.split_at_mut(best);
    best.rotate_left(slot % best.len().max(1));
    let likely = best.iter().take(if others.is_empty() { 3 } else { 2 });
    likely.chain(&*others).take(3).copied().collect()
}

/// A number that no other living process of this host has, and that is as low as can be. It needs
/// nothing from a launcher, and spreads the ranks of several jobs too.
pub fn slot() -> usize {
    static SLOT: LazyLock<Option<(usize, UnixDatagram)>> =
        LazyLock::new(|| claim("rallier-rdma-slot"));
    SLOT.as_ref().map_or(0, |&(slot, _)| slot)
}

/// The kernel frees an abstract socket's name when its process ends. Nothing can be sent to it.
pub fn claim(name: &str) -> Option<(usize, UnixDatagram)> {
    (0..SLOTS).find_map(|slot| {
        let address = SocketAddr::from_abstract_name(format!("{name}-{slot}")).ok()?;
        let socket = UnixDatagram::bind_addr(&address).ok()?;
        socket.shutdown(Shutdown::Read).ok()?;
        Some((slot, socket))
    })
}
