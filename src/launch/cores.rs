//! Sharing the processors out among the ranks.

use rustix::thread::{CpuSet, sched_getaffinity};
use std::collections::BTreeMap;

/// The processors that the launcher may use, grouped by physical core, socket by socket.
pub(super) struct Topology {
    cores: Vec<Vec<usize>>,
}

impl Topology {
    pub fn of_this_thread() -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let mut cores = BTreeMap::<_, Vec<_>>::new();
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
            let socket = first_number(cpu, "physical_package_id").unwrap_or(0);
            let core = first_number(cpu, "thread_siblings_list").unwrap_or(cpu);
            cores.entry((socket, core)).or_default().push(cpu);
        }
        Self {
            cores: cores.into_values().collect(),
        }
    }

    pub fn threads(&self) -> usize {
        self.cores.iter().map(Vec::len).sum()
    }

    /// The processors of `rank`: whole cores while there are enough, then hardware threads,
    /// then one thread that it shares. Empty if the processors are unknown.
    pub fn share(&self, rank: usize, ranks: usize) -> Vec<usize> {
        let part = |items: usize| rank * items / ranks..(rank + 1) * items / ranks;
        if ranks <= self.cores.len() {
            return self.cores[part(self.cores.len())].concat();
        }
        let threads = self.cores.concat();
        if ranks <= threads.len() {
            return threads[part(threads.len())].to_vec();
        }
        threads.into_iter().cycle().skip(rank).take(1).collect()
    }
}

fn first_number(cpu: usize, file: &str) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}");
    let text = std::fs::read_to_string(path).ok()?;
    text.trim().split([',', '-']).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_even_and_keep_cores_whole() {
        let cores = vec![vec![0, 4], vec![1, 5], vec![2, 6], vec![3, 7]];
        let topology = Topology { cores };
        let shares = |ranks| Vec::from_iter((0..ranks).map(|rank| topology.share(rank, ranks)));
        assert_eq!(shares(2), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(shares(4), [[0, 4], [1, 5], [2, 6], [3, 7]]);
        for ranks in 1..=8 {
            let mut all = shares(ranks).concat();
            all.sort();
            assert_eq!(all, [0, 1, 2, 3, 4, 5, 6, 7]);
            assert!(shares(ranks).iter().all(|share| !share.is_empty()));
        }
        let crowded = shares(24).concat();
        assert_eq!(crowded.len(), 24);
        assert!((0..8).all(|cpu| crowded.iter().filter(|&&used| used == cpu).count() == 3));
        assert!(Topology { cores: vec![] }.share(1, 2).is_empty());
    }
}
