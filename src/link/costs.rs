//! What a gang's links cost, from the roster that every member holds.

use crate::health::Members;
use rallier_core::{Hosts, LinkCost, Topology};
use std::collections::HashMap;

const SHARED_MEMORY: LinkCost = LinkCost::new(60.0, 0.08, 120.0);
const LOOPBACK: LinkCost = LinkCost::new(3_000.0, 0.25, 2_000.0);
const NETWORK: LinkCost = LinkCost::new(5_000.0, 0.8, 20_000.0);
/// Nanoseconds for a core to go from one rank to another.
const SWITCH: f32 = 1_500.0;
/// Each link takes a descriptor and up to a mebibyte, and too many push each other out of the cache.
const MOST_LINKS: usize = 16;

pub(crate) struct Costs {
    /// Between the ranks of one host.
    near: LinkCost,
    shares_memory: bool,
    hosts: usize,
    size: usize,
    /// The ranks by host, if there is more than one host and some hold several.
    table: Vec<u32>,
}

impl Costs {
    pub fn of(gang: &Members) -> Self {
        let (mut hosts, mut host_of) = (HashMap::new(), Vec::new());
        let (mut shares_memory, mut crowding) = (true, 1f32);
        for (job, &rank) in gang
            .roster
            .iter()
            .flat_map(|job| gang.job_ranks.iter().map(move |rank| (job, rank)))
        {
            let (member, next) = (&job.members[rank], hosts.len() as u32);
            host_of.push(*hosts.entry(member.contact.host).or_insert(next));
            shares_memory &= member.backends.first().is_some_and(|name| name == "shm");
            crowding = crowding.max(job.crowding(rank));
        }
        let mut near = if shares_memory {
            SHARED_MEMORY
        } else {
            LOOPBACK
        };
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
            shares_memory,
            hosts: hosts.len(),
            size,
            table,
        }
    }

    pub fn topology(&self) -> Topology<'_> {
        let topology = match self.hosts {
            ..=1 if self.shares_memory => Topology::shared_memory(self.near),
            ..=1 => Topology::uniform(self.near),
            _ if self.table.is_empty() => Topology::uniform(NETWORK),
            _ => Topology::two_level(Hosts::new(&self.table, self.size), self.near, NETWORK),
        };
        topology.most_links(MOST_LINKS)
    }
}
