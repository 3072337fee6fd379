//! What a gang's links cost, from the roster that every member holds.

use crate::env::network::Network;
use crate::health::Members;
use crate::net::{Member, Offer, Roster};
use crate::{Error, ErrorKind, Result};
use rallier_core::link::{Backend, Capabilities, Reach};
use rallier_core::{Compression, Compressor, Hosts, LinkCost, Topology};
use std::collections::HashMap;

/// Nanoseconds for a core to go from one rank to another.
const SWITCH: f32 = 1_500.0;
/// Each link takes a descriptor and up to a mebibyte, and too many push each other out of the cache.
const MOST_LINKS: usize = 16;

pub(crate) struct Costs {
    /// Between the ranks of one host.
    near: LinkCost,
    /// Between hosts.
    far: LinkCost,
    /// The nanoseconds of a message between hosts while all of them send, if that was measured.
    contended: f32,
    shares_memory: bool,
    hosts: usize,
    size: usize,
    host_of: Vec<u32>,
    /// The ranks by host, if there is more than one host and some hold several.
    table: Vec<u32>,
}

/// What the other ranks are told of `backend`.
pub(crate) fn offer(backend: &dyn Backend, network: Option<Network>) -> Offer {
    let capabilities = backend.capabilities();
    let fields = |cost: LinkCost| [cost.per_message, cost.per_byte, cost.delay];
    Offer {
        name: backend.name().into(),
        lends_in_place: capabilities.lends_in_place,
        allows_segment: capabilities.allows_segment,
        local_cost: fields(capabilities.local_cost),
        remote_cost: (backend.reach() != Reach::Host).then(|| fields(capabilities.remote_cost)),
        network,
    }
}

fn network(member: &Member) -> Option<Network> {
    member.backends.first()?.network
}

/// Fails unless every rank was told the same of the network, since they would choose differently.
pub(super) fn check_agreement(roster: &Roster) -> Result<()> {
    let members = roster.members();
    let (first, reference) = &members[0];
    let Some((rank, odd)) = members
        .iter()
        .find(|(_, each)| network(each) != network(reference))
    else {
        return Ok(());
    };
    let [its, firsts] = [odd, reference]
        .map(|each| network(each).map_or("unset".into(), |given| given.to_string()));
    let message = format!(
        "RALLIER_NETWORK is {its} on rank {rank}, but {firsts} on rank {first}: give every rank the same value"
    );
    Err(Error::new(ErrorKind::Config, "rendezvous", message).blaming([*rank]))
}

fn cost_of(network: Network) -> LinkCost {
    let overhead = network.overhead.min(network.latency);
    let [per_message, per_byte, delay] = [
        overhead,
        8.0 / network.bandwidth,
        network.latency - overhead,
    ]
    .map(|seconds| (seconds * 1e9) as f32);
    LinkCost::new(per_message, per_byte, delay)
}

/// The highest of each field.
fn dearest(costs: impl Iterator<Item = [f32; 3]>) -> Option<LinkCost> {
    let highest = costs.reduce(|one, other| [0, 1, 2].map(|field| one[field].max(other[field])));
    highest.map(|[per_message, per_byte, delay]| LinkCost::new(per_message, per_byte, delay))
}

impl Costs {
    pub fn of(gang: &Members) -> Self {
        let (mut hosts, mut host_of) = (HashMap::new(), Vec::new());
        let mut crowding = 1f32;
        for member in (0..gang.size()).filter_map(|rank| gang.member(rank)) {
            let next = hosts.len() as u32;
            host_of.push(*hosts.entry(member.contact.host).or_insert(next));
            crowding = crowding.max(gang.crowding.ranks_per_core(member));
        }
        // Each member tries its first backend that reaches the peer.
        let offers = || (0..gang.size()).filter_map(|rank| Some(&gang.member(rank)?.backends));
        let firsts = || offers().filter_map(|offers| offers.first());
        let remote =
            offers().filter_map(|offers| offers.iter().find_map(|offer| offer.remote_cost));
        let usual = Capabilities::default();
        let shares_memory = firsts().all(|offer| offer.lends_in_place);
        let mut near = dearest(firsts().map(|offer| offer.local_cost)).unwrap_or(usual.local_cost);
        let given = gang.member(0).and_then(network);
        let far = (given.map(cost_of).or(dearest(remote))).unwrap_or(usual.remote_cost);
        if crowding > 1.0 {
            // Ranks that share a core work in turn, and each wait costs a round of switches.
            let delay = near.delay + SWITCH * crowding;
            near = LinkCost::new(near.per_message * crowding, near.per_byte * crowding, delay);
        }
        let (size, mut table) = (gang.size(), Vec::new());
        if (2..size).contains(&hosts.len()) {
            table.resize(3 * size + 1, 0);
            let used = Hosts::arrange(&host_of, &mut table);
            table.truncate(used);
        }
        Self {
            near,
            far,
            contended: given.map_or(0.0, |given| (given.overhead * 1e9) as f32),
            shares_memory,
            hosts: hosts.len(),
            size,
            host_of,
            table,
        }
    }

    /// What runs the compressed calls of `gang`, if it can have any.
    pub fn compressor(gang: &Members, compression: Compression) -> Option<Compressor> {
        let costs = (compression != Compression::None).then(|| Self::of(gang))?;
        Compressor::new(compression, &costs.host_of, costs.far)
    }

    pub fn topology(&self) -> Topology<'_> {
        let topology = match self.hosts {
            ..=1 if self.shares_memory => Topology::shared_memory(self.near),
            ..=1 => Topology::uniform(self.near),
            _ if self.table.is_empty() => Topology::uniform(self.far)
                .buffered()
                .contended(self.contended),
            _ => Topology::two_level(Hosts::new(&self.table, self.size), self.near, self.far),
        };
        topology.most_links(MOST_LINKS)
    }
}
