//! The bytes in flight, and the queue of ranks that are due to be polled.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use fastrand::Rng;
use rallier_core::{Interest, LinkError};

use super::{Conditions, Fault};
use crate::Cluster;

/// The bytes of one write.
struct Packet {
    arrival: u64,
    bytes: Vec<u8>,
    read: usize,
}

#[derive(Default)]
struct Stream {
    packets: VecDeque<Packet>,
    /// The bytes that take up its capacity, those not yet flushed included.
    held: usize,
}

/// When a host's link is next free, in each direction.
#[derive(Clone, Copy, Default)]
struct Port {
    sending: u64,
    receiving: u64,
}

#[derive(Default)]
struct RankState {
    /// The streams from other ranks.
    incoming: BTreeMap<usize, Stream>,
    unflushed: VecDeque<(usize, Vec<u8>)>,
    interest: Interest,
    due: Option<u64>,
    /// When it can next send, and receive from other hosts and from its own.
    sending: u64,
    receiving: [u64; 2],
    aborted: bool,
    timed_out: bool,
}

pub struct Wires<'a> {
    cluster: &'a Cluster,
    conditions: Conditions,
    pub random: Rng,
    pub now: u64,
    ranks: Vec<RankState>,
    host_ports: Vec<Port>,
    /// Time, a random tie-break, and rank.
    queue: BinaryHeap<Reverse<(u64, u32, usize)>>,
    written: usize,
}

impl<'a> Wires<'a> {
    pub fn new(cluster: &'a Cluster, conditions: Conditions) -> Self {
        let mut wires = Self {
            cluster,
            conditions,
            random: Rng::with_seed(conditions.seed),
            now: 0,
            ranks: (0..cluster.size).map(|_| RankState::default()).collect(),
            host_ports: vec![Port::default(); cluster.size],
            queue: BinaryHeap::new(),
            written: 0,
        };
        (0..cluster.size).for_each(|rank| wires.wake(rank, 0));
        wires
    }

    /// Mostly short, and sometimes long enough for other ranks to get far ahead.
    fn jitter(&mut self) -> u64 {
        match self.conditions.jitter {
            0 => 0,
            most => self.random.u64(..=most) >> self.random.u32(..12),
        }
    }

    /// Makes `rank` due at `time`, or now if that has passed, unless it is due sooner.
    pub fn wake(&mut self, rank: usize, time: u64) {
        let time = time.max(self.now) + self.jitter();
        if self.ranks[rank].due.is_none_or(|due| time < due) {
            self.ranks[rank].due = Some(time);
            self.queue.push(Reverse((time, self.random.u32(..), rank)));
        }
    }

    pub fn next_due(&mut self) -> Option<usize> {
        loop {
            let Reverse((time, _, rank)) = self.queue.pop()?;
            let state = &mut self.ranks[rank];
            if state.due == Some(time) {
                (self.now, state.due, state.interest) = (time, None, Interest::default());
                return Some(rank);
            }
        }
    }

    pub fn time_out_one_of(&mut self, waiting: &[usize]) {
        let rank = waiting[self.random.usize(..waiting.len())];
        assert!(
            !self.ranks[rank].timed_out,
            "rank {rank} waits on after its transport gave up"
        );
        self.ranks[rank].timed_out = true;
        self.wake(rank, 0);
    }

    /// The fault, once it has struck.
    pub fn fault(&self) -> Option<Fault> {
        let (fault, after) = self.conditions.fault?;
        (self.written >= after).then_some(fault)
    }

    pub fn unread(&self) -> usize {
        self.ranks
            .iter()
            .flat_map(|state| state.incoming.values())
            .map(|stream| stream.held)
            .sum()
    }

    fn check_uncut(&self, a: usize, b: usize) -> Result<(), LinkError> {
        let cut = [Fault::Cut(a, b), Fault::Cut(b, a)]
            .map(Some)
            .contains(&self.fault());
        if cut {
            Err(LinkError::Failed(104))
        } else {
            Ok(())
        }
    }

    fn has_ended(&self, rank: usize, peer: usize) -> bool {
        self.ranks[peer].aborted || self.check_uncut(rank, peer).is_err()
    }

    fn room(&self, from: usize, to: usize) -> usize {
        self.conditions.capacity
            - self.ranks[to]
                .incoming
                .get(&from)
                .map_or(0, |stream| stream.held)
    }

    /// How many of `available` bytes one write or read moves.
    fn portion(&mut self, available: usize) -> usize {
        match self.conditions.split {
            usize::MAX => available,
            most => available.min(self.random.usize(1..=most)),
        }
    }

    pub fn write(
        &mut self,
        from: usize,
        to: usize,
        head: &[u8],
        body: &[u8],
    ) -> Result<usize, LinkError> {
        self.check_uncut(from, to)?;
        if self.ranks[to].aborted {
            return Err(LinkError::Closed);
        }
        let count = self.portion(self.room(from, to).min(head.len() + body.len()));
        if count == 0 || self.now < self.ranks[from].sending {
            return Ok(0);
        }
        let of_head = count.min(head.len());
        let bytes = [&head[..of_head], &body[..count - of_head]].concat();
        self.ranks[to].incoming.entry(from).or_default().held += count;
        match self.conditions.buffered {
            true => self.ranks[from].unflushed.push_back((to, bytes)),
            false => self.transmit(from, to, bytes),
        }
        let before = self.fault();
        self.written += count;
        if let (None, Some(Fault::Cut(a, b))) = (before, self.fault()) {
            self.reconsider(a);
            self.reconsider(b);
        }
        Ok(count)
    }

    /// Sends all that `from` has written, or at random only some of it.
    pub fn flush(&mut self, from: usize) -> bool {
        let waiting = self.ranks[from].unflushed.len();
        let count = if waiting > 0 && self.random.u8(..4) == 0 {
            waiting / 2
        } else {
            waiting
        };
        for _ in 0..count {
            let (to, bytes) = self.ranks[from]
                .unflushed
                .pop_front()
                .expect("it was counted");
            self.transmit(from, to, bytes);
        }
        count == waiting
    }

    fn transmit(&mut self, from: usize, to: usize, bytes: Vec<u8>) {
        let arrival = if self.conditions.timed {
            self.occupy(from, to, bytes.len())
        } else {
            self.now
        };
        let packet = Packet {
            arrival: arrival + self.jitter(),
            bytes,
            read: 0,
        };
        self.ranks[to]
            .incoming
            .entry(from)
            .or_default()
            .packets
            .push_back(packet);
        if self.ranks[to].interest.recv == Some(from) {
            self.reconsider(to);
        }
    }

    /// Books a message of m bytes, and returns when it arrives. It occupies its sender for a + mb
    /// and its receiver likewise; between hosts, it also occupies each host's one link for mb.
    fn occupy(&mut self, from: usize, to: usize, bytes: usize) -> u64 {
        let (source, target) = (self.cluster.host_of(from), self.cluster.host_of(to));
        let link = if source == target {
            self.cluster.near
        } else {
            self.cluster.far
        };
        let (a, mb) = (
            link.per_message as u64,
            (f64::from(link.per_byte) * bytes as f64) as u64,
        );
        let mut sent = self.now + a + mb;
        let mut received = sent;
        if source != target {
            sent = sent.max(self.host_ports[source].sending + mb);
            received = sent.max(self.host_ports[target].receiving + mb);
            self.host_ports[source].sending = sent;
            self.host_ports[target].receiving = received;
        }
        self.ranks[from].sending = sent;
        let receiving = &mut self.ranks[to].receiving[usize::from(source == target)];
        *receiving = received.max(*receiving + a + mb);
        *receiving + link.delay as u64
    }

    /// Appends to `lent` a part of what has arrived, of at most `limit` bytes.
    pub fn peek(
        &mut self,
        from: usize,
        to: usize,
        limit: usize,
        lent: &mut Vec<u8>,
    ) -> Result<(), LinkError> {
        self.check_uncut(from, to)?;
        let mut left = self.portion(limit);
        let stream = self.ranks[to].incoming.get(&from);
        let packets = stream.into_iter().flat_map(|stream| &stream.packets);
        if self.ranks[from].aborted && packets.clone().next().is_none() {
            return Err(LinkError::Closed);
        }
        for packet in packets.take_while(|packet| packet.arrival <= self.now) {
            let count = left.min(packet.bytes.len() - packet.read);
            lent.extend_from_slice(&packet.bytes[packet.read..][..count]);
            left -= count;
            if left == 0 {
                break;
            }
        }
        Ok(())
    }

    pub fn consume(&mut self, from: usize, to: usize, mut count: usize) {
        let stream = self.ranks[to].incoming.entry(from).or_default();
        stream.held -= count;
        while count > 0 {
            let packet = &mut stream.packets[0];
            let taken = count.min(packet.bytes.len() - packet.read);
            (packet.read, count) = (packet.read + taken, count - taken);
            if packet.read == packet.bytes.len() {
                stream.packets.pop_front();
            }
        }
        if stream.held == 0 {
            self.ranks[to].incoming.remove(&from);
        }
        if self.ranks[from].interest.send == Some(to) {
            self.reconsider(from);
        }
    }

    pub fn wait(&mut self, rank: usize, interest: Interest) -> Result<(), LinkError> {
        if self.ranks[rank].timed_out {
            return Err(LinkError::Aborted);
        }
        self.ranks[rank].interest = interest;
        self.reconsider(rank);
        Ok(())
    }

    /// Makes `rank` due when the first thing that it waits for is known to happen.
    fn reconsider(&mut self, rank: usize) {
        let state = &self.ranks[rank];
        let Interest {
            send, recv, flush, ..
        } = state.interest;
        let can_send = |&to: &usize| self.room(rank, to) > 0 || self.has_ended(rank, to);
        let arrival = |from| {
            let next = state
                .incoming
                .get(&from)
                .and_then(|stream| stream.packets.front());
            next.map(|packet| packet.arrival)
                .or(self.has_ended(rank, from).then_some(0))
        };
        let times = [
            send.filter(can_send).map(|_| state.sending),
            recv.and_then(arrival),
            flush.then_some(0),
        ];
        if let Some(time) = times.into_iter().flatten().min() {
            self.wake(rank, time);
        }
    }

    pub fn abort(&mut self, rank: usize) {
        self.ranks[rank].aborted = true;
        (0..self.ranks.len()).for_each(|other| self.reconsider(other));
    }
}
