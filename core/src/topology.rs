//! What the links between ranks cost, and which ranks share a host.

/// The cost of one kind of link, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LinkCost {
    /// How long each message occupies its sender.
    pub per_message: f32,
    /// How long each byte occupies its sender.
    pub per_byte: f32,
    /// How much later the receiver can go on.
    pub delay: f32,
}

impl LinkCost {
    /// A link on which a message of `m` bytes takes `per_message + m * per_byte + delay`.
    pub const fn new(per_message: f32, per_byte: f32, delay: f32) -> Self {
        Self {
            per_message,
            per_byte,
            delay,
        }
    }
}

/// The facts from which algorithms are chosen. All ranks must agree on them.
#[derive(Clone, Copy, Debug)]
pub struct Topology<'a> {
    /// Between ranks of one host.
    pub(crate) near: LinkCost,
    /// Between hosts; between any two ranks if there are no `hosts`.
    pub(crate) far: LinkCost,
    pub(crate) hosts: Option<Hosts<'a>>,
    /// Whether `peek` lends bytes without having copied them.
    pub(crate) lends_in_place: bool,
    /// In a larger gang, an algorithm that links a rank to all others is the last choice.
    pub(crate) most_links: usize,
    /// See [`contended`](Self::contended).
    pub(crate) contended_message: f32,
    /// See [`buffered`](Self::buffered).
    pub(crate) is_buffered: bool,
}

impl<'a> Topology<'a> {
    /// Every link costs the same.
    pub const fn uniform(cost: LinkCost) -> Self {
        Self {
            near: cost,
            far: cost,
            hosts: None,
            most_links: usize::MAX,
            contended_message: 0.0,
            is_buffered: false,
            lends_in_place: false,
        }
    }

    /// Every link is memory that both ranks see, so borrowing arrived bytes costs no copy.
    pub const fn shared_memory(cost: LinkCost) -> Self {
        Self {
            lends_in_place: true,
            ..Self::uniform(cost)
        }
    }

    /// The ranks of a host are `near` each other, and share its `far` link to the other hosts.
    pub const fn two_level(hosts: Hosts<'a>, near: LinkCost, far: LinkCost) -> Self {
        Self {
            near,
            far,
            hosts: Some(hosts),
            most_links: usize::MAX,
            contended_message: 0.0,
            is_buffered: false,
            lends_in_place: false,
        }
    }

    /// For links that take time to open and memory to keep.
    pub const fn most_links(self, most_links: usize) -> Self {
        Self { most_links, ..self }
    }

    /// For ranks that slow each other down, as on shared cores: the nanoseconds of a message while
    /// all of them send. Fewer messages in all can then beat fewer rounds.
    pub const fn contended(self, contended_message: f32) -> Self {
        Self {
            contended_message,
            ..self
        }
    }

    /// For links that take a message before it has left, as sockets do. A rank's messages to several
    /// peers then leave side by side, and share its bandwidth.
    pub const fn buffered(self) -> Self {
        Self {
            is_buffered: true,
            ..self
        }
    }

    /// Whether ranks wait longer for a core than for each other.
    pub(crate) fn is_crowded(&self) -> bool {
        self.contended_message > self.far.per_message + self.far.delay
    }
}

impl Default for Topology<'_> {
    /// A local network of 10 Gbit/s.
    fn default() -> Self {
        Self::uniform(LinkCost::new(5_000.0, 0.8, 20_000.0))
    }
}

/// The ranks grouped by host: a view of a table that [`Hosts::arrange`] filled.
#[derive(Clone, Copy, Debug)]
pub struct Hosts<'a> {
    /// The ranks in host order; each rank's host; where each host starts in that order.
    table: &'a [u32],
    size: u32,
}

impl<'a> Hosts<'a> {
    /// Fills `table`, which must hold `3 * size + 1` entries, from each rank's host. Hosts are
    /// numbered from 0 without gaps. Returns how many entries are in use.
    pub fn arrange(host_of: &[u32], table: &mut [u32]) -> usize {
        let size = host_of.len();
        let (order, rest) = table.split_at_mut(size);
        let (hosts, starts) = rest.split_at_mut(size);
        hosts.copy_from_slice(host_of);
        for (rank, slot) in (0..).zip(order.iter_mut()) {
            *slot = rank;
        }
        order.sort_unstable_by_key(|&rank| (host_of[rank as usize], rank));
        starts[0] = 0;
        let mut count = 0;
        for (end, &rank) in (1..).zip(order.iter()) {
            count = host_of[rank as usize] as usize + 1;
            starts[count] = end;
        }
        2 * size + count + 1
    }

    /// Views the entries in use of a table for `size` ranks.
    pub fn new(table: &'a [u32], size: usize) -> Self {
        Self {
            table,
            size: size as u32,
        }
    }

    /// The number of hosts.
    pub fn count(&self) -> usize {
        self.table.len() - 2 * self.size as usize - 1
    }

    /// The host of `rank`.
    pub fn of(&self, rank: usize) -> usize {
        self.table[self.size as usize + rank] as usize
    }

    /// All ranks, host by host.
    pub(crate) fn order(&self) -> &'a [u32] {
        &self.table[..self.size as usize]
    }

    /// How many ranks the hosts before `host` hold.
    pub(crate) fn start(&self, host: usize) -> usize {
        self.table[2 * self.size as usize + host] as usize
    }

    /// The ranks of `host`, in ascending order.
    pub(crate) fn members(&self, host: usize) -> &'a [u32] {
        &self.order()[self.start(host)..self.start(host + 1)]
    }

    /// The most ranks that one host holds.
    pub(crate) fn widest(&self) -> usize {
        (0..self.count())
            .map(|host| self.members(host).len())
            .max()
            .unwrap_or(1)
    }
}
