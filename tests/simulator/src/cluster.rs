//! Where the ranks sit, and what their links cost.

use rallier_core::{Hosts, LinkCost, Topology};

/// The owner of what a [`Topology`] borrows.
#[derive(Clone, Debug)]
pub struct Cluster {
    /// The number of ranks.
    pub size: usize,
    /// The cost within a host.
    pub near: LinkCost,
    /// The cost between hosts; between any two ranks if there are no hosts.
    pub far: LinkCost,
    /// Whether the driver is told that the links are shared memory.
    pub shared_memory: bool,
    /// Each rank's host, or nothing.
    host_of: Vec<u32>,
    table: Vec<u32>,
}

impl Cluster {
    /// `size` ranks whose links all cost the same.
    pub fn uniform(size: usize, cost: LinkCost) -> Self {
        Self {
            size,
            near: cost,
            far: cost,
            shared_memory: false,
            host_of: Vec::new(),
            table: Vec::new(),
        }
    }

    /// One rank for each label. Ranks with the same label share a host.
    pub fn on_hosts(labels: &[usize], near: LinkCost, far: LinkCost) -> Self {
        let mut known = labels.to_vec();
        known.sort_unstable();
        known.dedup();
        let number = |&label| known.partition_point(|&other| other < label) as u32;
        let host_of: Vec<u32> = labels.iter().map(number).collect();
        let mut table = vec![0; 3 * labels.len() + 1];
        let used = Hosts::arrange(&host_of, &mut table);
        table.truncate(used);
        Self {
            size: labels.len(),
            near,
            far,
            shared_memory: false,
            host_of,
            table,
        }
    }

    /// The hosts, if there are any.
    pub fn hosts(&self) -> Option<Hosts<'_>> {
        (!self.table.is_empty()).then(|| Hosts::new(&self.table, self.size))
    }

    /// The host of `rank`. Without hosts, each rank is its own.
    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of.get(rank).map_or(rank, |&host| host as usize)
    }

    /// What a transport tells its driver.
    pub fn topology(&self) -> Topology<'_> {
        match self.hosts() {
            Some(hosts) => Topology::two_level(hosts, self.near, self.far),
            None if self.shared_memory => Topology::shared_memory(self.far),
            None => Topology::uniform(self.far),
        }
    }
}
