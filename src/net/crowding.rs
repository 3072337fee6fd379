//! How many ranks share each machine's cores.

use super::Member;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Every member of a gang holds the same, since algorithms are chosen by it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Crowding(BTreeMap<u64, Machine>);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Machine {
    ranks: usize,
    /// How many cores those can keep busy.
    cores: f32,
}

impl Crowding {
    /// That of `members`, except on machines where this one knows of more ranks.
    pub fn with<'a>(&self, members: impl IntoIterator<Item = &'a Member>) -> Self {
        let mut neighbours = BTreeMap::<u64, Vec<&Member>>::new();
        for member in members {
            neighbours.entry(member.machine).or_default().push(member);
        }
        let mut machines = self.0.clone();
        for (machine, members) in neighbours {
            let cores = BTreeSet::from_iter(members.iter().flat_map(|member| &member.cores));
            let quotas = BTreeMap::from_iter(members.iter().map(|member| match member.quota {
                Some(quota) => (quota.group, quota.cores),
                None => (0, f32::INFINITY),
            }));
            let ranks = members.len();
            let cores = (cores.len().max(1) as f32).min(quotas.values().sum());
            if machines.get(&machine).is_none_or(|old| old.ranks <= ranks) {
                machines.insert(machine, Machine { ranks, cores });
            }
        }
        Self(machines)
    }

    /// How many ranks there are for each core on the machine of `member`.
    pub fn ranks_per_core(&self, member: &Member) -> f32 {
        let machine = self.0.get(&member.machine);
        machine.map_or(0.0, |machine| machine.ranks as f32 / machine.cores)
    }

    /// The cores that `member` can keep busy, unless it has all that it sees to itself.
    pub fn core_share(&self, member: &Member) -> Option<usize> {
        let Machine { ranks, cores } = *self.0.get(&member.machine)?;
        let quota = member.quota.map_or(f32::INFINITY, |quota| quota.cores);
        let share = ((cores / ranks as f32).min(quota) + 1e-3) as usize;
        (ranks > 1 || share < member.cores.len()).then(|| share.min(member.cores.len()).max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::Contact;
    use crate::sys::quota::Quota;

    /// The ranks for each core, and the first rank's share, on a machine of 64 cores.
    fn crowding(quotas: &[Option<(u64, f32)>]) -> (f32, Option<usize>) {
        let members = Vec::from_iter(quotas.iter().map(|quota| Member {
            cores: (0..64).collect(),
            quota: quota.map(|(group, cores)| Quota { group, cores }),
            ..Member::this_process(Contact::default(), Vec::new(), Default::default())
        }));
        let (crowding, first) = (Crowding::default().with(&members), &members[0]);
        (crowding.ranks_per_core(first), crowding.core_share(first))
    }

    #[test]
    fn ranks_share_their_containers_quota_and_not_the_machines_cores() {
        assert_eq!(crowding(&[None]), (1.0 / 64.0, None));
        assert_eq!(crowding(&[None; 4]), (1.0 / 16.0, Some(16)));
        assert_eq!(crowding(&[Some((1, 8.0))]), (0.125, Some(8)));
        assert_eq!(crowding(&[Some((1, 2.0)); 4]), (2.0, Some(1)));
        let apart = [Some((1, 2.0)), Some((2, 6.0))];
        assert_eq!(crowding(&apart), (0.25, Some(2)));
    }
}
