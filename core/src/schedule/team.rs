//! The ranks that run one phase of a schedule, numbered from their root.

use crate::kernels::Scale;
use crate::topology::Hosts;

/// ⌈log₂ n⌉.
#[inline]
pub fn log2_ceil(n: usize) -> usize {
    (usize::BITS - n.saturating_sub(1).leading_zeros()) as usize
}

#[derive(Clone, Copy)]
enum Members<'a> {
    Everyone,
    Host(&'a [u32]),
    /// One rank of each host, standing for all of them: `root` on its host, else the lowest.
    Leaders(Hosts<'a>, usize),
}

#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    pub me: usize,
    pub size: usize,
    /// Which member is number 0.
    origin: usize,
    /// The size of the whole gang.
    ranks: usize,
    members: Members<'a>,
}

impl<'a> Team<'a> {
    #[inline]
    fn new(members: Members<'a>, member: usize, size: usize, origin: usize, ranks: usize) -> Self {
        let me = if member >= origin {
            member - origin
        } else {
            member + size - origin
        };
        Self {
            me,
            size,
            origin,
            ranks,
            members,
        }
    }

    #[inline]
    pub fn everyone(rank: usize, size: usize, root: usize) -> Self {
        Self::new(Members::Everyone, rank, size, root, size)
    }

    /// The ranks of `rank`'s host, numbered from its leader.
    pub fn host(hosts: Hosts<'a>, rank: usize, root: usize) -> Self {
        let members = hosts.members(hosts.of(rank));
        let find = |rank: usize| members.binary_search(&(rank as u32)).unwrap_or(0);
        let ranks = hosts.order().len();
        Self::new(
            Members::Host(members),
            find(rank),
            members.len(),
            find(root),
            ranks,
        )
    }

    /// The hosts' leaders, as the leader of `rank`'s host sees them.
    pub fn leaders(hosts: Hosts<'a>, rank: usize, root: usize) -> Self {
        let (host, origin, ranks) = (hosts.of(rank), hosts.of(root), hosts.order().len());
        Self::new(
            Members::Leaders(hosts, root),
            host,
            hosts.count(),
            origin,
            ranks,
        )
    }

    /// `number` modulo the size, for a number below twice the size.
    #[inline]
    pub fn wrap(&self, number: usize) -> usize {
        if number >= self.size {
            number - self.size
        } else {
            number
        }
    }

    /// The number `distance` after this rank's, for a distance up to the size.
    #[inline]
    pub fn after(&self, distance: usize) -> usize {
        self.wrap(self.me + distance)
    }

    /// The number `distance` before this rank's, for a distance up to the size.
    #[inline]
    pub fn before(&self, distance: usize) -> usize {
        self.wrap(self.me + self.size - distance)
    }

    /// The place of `number` among the members: for leaders, its host.
    #[inline]
    pub fn member(&self, number: usize) -> usize {
        self.wrap(number + self.origin)
    }

    /// The gang's rank for `number`.
    #[inline]
    pub fn rank(&self, number: usize) -> usize {
        let member = self.member(number);
        match self.members {
            Members::Everyone => member,
            Members::Host(ranks) => ranks[member] as usize,
            Members::Leaders(_, root) if number == 0 => root,
            Members::Leaders(hosts, _) => hosts.members(member)[0] as usize,
        }
    }

    /// For how many ranks the `count` members from number `first` on stand.
    #[inline]
    pub fn weight(&self, first: usize, count: usize) -> usize {
        let Members::Leaders(hosts, _) = self.members else {
            return count;
        };
        let (start, end) = (self.member(first), self.member(first) + count);
        match end.checked_sub(self.size) {
            Some(wrapped) => self.ranks - hosts.start(start) + hosts.start(wrapped),
            None => hosts.start(end) - hosts.start(start),
        }
    }

    /// How partial means over `own` and `incoming` ranks combine.
    #[inline]
    pub fn scale(&self, own: usize, incoming: usize) -> Scale {
        let both = own + incoming;
        Scale {
            own: log2_ceil(own) as u8,
            incoming: log2_ceil(incoming) as u8,
            result: log2_ceil(both) as u8,
            mean_of: if both == self.ranks { both as u32 } else { 0 },
        }
    }
}
