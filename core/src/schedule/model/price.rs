//! What a plan is expected to take. The simulator holds these prices against the driver's times, and
//! `benches/network/choice` holds those of buffered links against real sockets.

use super::{Model, Plan};
use crate::schedule::{Shape, bruck, doubling, log2_ceil};
use crate::{Algorithm, LinkCost, Operation};

/// Nanoseconds to copy a byte locally, and to take a step that moves nothing.
const LOCAL_BYTE: f32 = 0.04;
const LOCAL_STEP: f32 = 10.0;
/// Nanoseconds to widen and narrow a byte.
const CONVERTED_BYTE: f32 = 0.1;
/// A longer message that is reduced in one step queues up until it has left the cache, at this
/// many more nanoseconds for each byte.
const QUEUED_BYTES: f32 = 1e6;
const UNCACHED_BYTE: f32 = 0.05;
/// Streams that compete for one network link take this much longer than a ring's single stream.
const COMPETING: f32 = 1.08;
/// On buffered links, messages of up to this many bytes wait in the queues without competing.
const UNCOMPETING_BYTES: f32 = 512e3;
/// On buffered links, messages of over this many bytes leave side by side, and shorter ones in turn.
const INTERLEAVED_BYTES: f32 = 32e3;
/// On buffered links, a rank that begins a round early sends to a peer that is still receiving.
const COLLIDING: f32 = 1.2;
/// Where ranks wait for cores, the links and the cores work side by side, except for this share.
const UNHIDDEN: f32 = 0.5;

impl Model<'_> {
    /// The expected nanoseconds.
    pub(super) fn price(&self, plan: &Plan) -> f32 {
        let contended = self.mean_messages(plan) * self.topology.contended_message;
        let moving = self.price_moving(plan);
        let both = match self.topology.is_crowded() {
            true => moving.max(contended) + UNHIDDEN * moving.min(contended),
            false => moving.max(contended),
        };
        both + self.price_converting(plan)
    }

    /// How many messages a rank sends, as a mean over the ranks. Those of two levels are left out.
    fn mean_messages(&self, plan: &Plan) -> f32 {
        use {Algorithm::*, Operation::*};
        let (operation, size) = (self.shape.operation, self.shape.size);
        let (p, log) = (size as f32, log2_ceil(size) as f32);
        let (others, both_ways) = (p - 1.0, matches!(operation, AllReduce | AllReduceWith));
        let phases = if both_ways { 2.0 } else { 1.0 };
        let in_a_pass = match (plan.algorithm, operation) {
            (TwoLevel, _) => 0.0,
            (Naive | BinomialTree | LinearPipeline, _) | (RankOrder, Reduce) => phases * others / p,
            (ScatterGather, _) => others / p + others,
            (RecursiveDoubling, _) if both_ways => {
                let (rounds, paired) = (size.ilog2() as f32, (1 << size.ilog2()) as f32);
                (paired * rounds + 2.0 * (p - paired)) / p
            }
            (RecursiveDoubling | Circulant | Bruck | Dissemination, _) => phases * log,
            (OneShot, _) => others,
            (Direct | Pairwise | Ring | RankOrder, _) => phases * others,
        };
        let trailing = (plan.algorithm, operation) == (LinearPipeline, Broadcast) && size > 1;
        in_a_pass * (plan.passes - usize::from(trailing)) as f32
    }

    /// A reduction that widens its elements is slow enough to be worth sharing among the ranks.
    fn price_converting(&self, plan: &Plan) -> f32 {
        let Shape {
            operation, size, ..
        } = *self.shape;
        if operation != Operation::AllReduce || self.sizes.wide <= self.sizes.element {
            return 0.0;
        }
        let buffers = match plan.algorithm {
            Algorithm::RecursiveDoubling | Algorithm::BinomialTree => log2_ceil(size) as f32,
            Algorithm::OneShot => size as f32,
            _ => 1.0 - 1.0 / size as f32,
        };
        buffers * self.bytes(self.extent()) * CONVERTED_BYTE
    }

    fn price_moving(&self, plan: &Plan) -> f32 {
        use {Algorithm::*, Operation::*};
        let Shape {
            operation,
            size,
            hosts,
            ..
        } = *self.shape;
        let (p, log, passes) = (size as f32, log2_ceil(size) as f32, plan.passes as f32);
        // The bytes of the buffer, or of one block.
        let m = self.bytes(self.extent());
        let widest = hosts.map_or(1, |hosts| hosts.widest());
        if let (Some(hosts), TwoLevel) = (hosts, plan.algorithm) {
            return self.price_two_level(plan, hosts.count(), widest);
        }
        // How many ranks share a host's link, when each sends to the rank `distance` after it.
        let together = hosts.is_none_or(|hosts| hosts.order().is_sorted());
        let sharers = |distance: usize| {
            if together {
                distance.min(widest)
            } else {
                widest
            }
        };
        let is_buffered = self.topology.is_buffered;
        let mut link = self.topology.far;
        if self.topology.is_crowded() {
            // Messages are counted with those of all ranks. Each round of a call with a root waits for
            // a core. In other calls, the other ranks' work fills part of that wait.
            link.delay = match operation {
                Broadcast | Scatter | Reduce | Gather => self.topology.contended_message,
                _ => UNHIDDEN * link.per_message,
            };
            link.per_message = 0.0;
        }
        link.per_byte *= match plan.algorithm {
            Ring | LinearPipeline => sharers(1),
            // Its rounds differ, and are counted one by one below.
            Bruck => 1,
            _ => widest,
        } as f32;
        let net = |rounds: f32, messages: f32, bytes: f32| {
            // One message of a round is prepared while the last one leaves.
            let hidden = (messages * passes * link.per_message).min(bytes * link.per_byte);
            let share = if is_buffered && messages > rounds {
                1.0 - rounds / messages
            } else {
                0.0
            };
            time(link, rounds * passes, messages * passes, bytes) - share * hidden
        };
        let local = |steps: f32, bytes: f32| steps * passes * LOCAL_STEP + bytes * LOCAL_BYTE;
        let (phases, block) = if matches!(operation, AllReduce | AllReduceWith) {
            (2.0, m / p)
        } else {
            (1.0, m)
        };
        let others = p - 1.0;
        let interleaves = |bytes: f32| is_buffered && size > 2 && bytes > INTERLEAVED_BYTES;
        // In rank order the last rank's messages all come last, and queue at its end of the
        // network. Shared memory has no such queue, and messages that leave side by side have less.
        let queued = if self.topology.lends_in_place {
            others
        } else if interleaves(m) {
            1.6 * others - 0.6
        } else {
            2.0 * others - 1.0
        };
        let streams_compete = match is_buffered {
            true => block > UNCOMPETING_BYTES,
            false => !self.topology.lends_in_place,
        };
        match (plan.algorithm, operation) {
            (Naive, _) => net(1.0, others, others * m),
            (Direct, _) if size > 2 && streams_compete => {
                phases * net(1.0, others, COMPETING * (p - widest as f32) * block)
            }
            (Direct | Pairwise, _) => phases * net(1.0, others, (p - widest as f32) * block),
            (Ring, _) => phases * net(others, others, others * block),
            (BinomialTree, Broadcast) if is_buffered => {
                let copies = if interleaves(m) {
                    sends_on_a_path(size) as f32
                } else {
                    log
                };
                net(size.ilog2() as f32, log, copies * m)
            }
            (BinomialTree, Broadcast | Reduce) => net(log, log, log * m),
            (BinomialTree, Gather | Scatter) => net(log, log, others * m) + local(p, p * m),
            (BinomialTree, _) => 2.0 * net(log, log, log * m),
            (LinearPipeline, _) => {
                let chunks = passes - f32::from(operation == Broadcast && size > 1);
                let hops = p + chunks - 2.0;
                time(link, others, hops, hops * m / chunks)
            }
            // The ring begins while the scatter's messages are on their way.
            (ScatterGather, _) if is_buffered => net(others, log + others, 2.0 * others * m / p),
            (ScatterGather, _) => net(log + others, log + others, 2.0 * others * m / p),
            (RecursiveDoubling, _) => {
                let rounds = match operation {
                    Scan => log,
                    ExclusiveScan => log + 1.0,
                    _ => doubling::steps(size) as f32,
                };
                net(rounds, rounds, rounds * m) + (m - QUEUED_BYTES).max(0.0) * UNCACHED_BYTE
            }
            (Circulant, _) => {
                let copies = if plan.passes == 1 || operation == AllReduce {
                    4.0
                } else {
                    p
                };
                let bytes = others
                    * block
                    * if interleaves(p * block) {
                        COLLIDING
                    } else {
                        1.0
                    };
                phases * (net(log, log, bytes) + local(copies + log, p * block))
            }
            (Bruck, _) => {
                let (mut moved, mut shared) = (0.0, 0.0);
                for distance in (0..log2_ceil(size)).map(|round| 1 << round) {
                    let bytes = bruck::blocks_sent(size, distance) as f32 * m;
                    moved += bytes;
                    shared += bytes * sharers(distance) as f32;
                }
                net(log, log, shared) + local(4.0 * p, 2.0 * (moved + p * m))
            }
            (RankOrder, Reduce | Scan | ExclusiveScan) => {
                net(1.0, others, others * m) + local(2.0, p * m)
            }
            (OneShot, _) => net(1.0, queued, queued * m) + local(2.0, p * m),
            (RankOrder, _) => {
                let messages = queued + (phases - 1.0) * others;
                net(phases, messages, messages * block) + local(2.0, p * block)
            }
            (Dissemination | TwoLevel, _) => net(log, log, 0.0),
        }
    }

    fn price_two_level(&self, plan: &Plan, hosts: usize, widest: usize) -> f32 {
        let (h, n, p) = (hosts as f32, widest as f32, self.shape.size as f32);
        let (m, passes) = (self.bytes(self.extent()), plan.passes as f32);
        let rounds = |link, count: f32, bytes| time(link, count * passes, count * passes, bytes);
        let (near, far) = (self.topology.near, self.topology.far);
        let inside = |bytes: f32| {
            let log = log2_ceil(widest) as f32;
            rounds(near, log, log * bytes)
        };
        let shares = rounds(near, n - 1.0, (n - 1.0) * m) + inside(p * m);
        match self.shape.operation {
            Operation::AllGather => time(far, h - 1.0, (h - 1.0) * n, (h - 1.0) * n * m) + shares,
            Operation::ReduceScatter => {
                rounds(far, h - 1.0, (h - 1.0) * n * m) + shares + p * m * LOCAL_BYTE
            }
            Operation::Broadcast | Operation::Reduce if plan.long => {
                let hops = h + passes - 2.0;
                time(far, h - 1.0, hops, hops * m / passes) + inside(m)
            }
            Operation::Broadcast | Operation::Reduce => {
                let log = log2_ceil(hosts) as f32;
                rounds(far, log, log * m) + inside(m)
            }
            _ if plan.long => 2.0 * (rounds(far, h - 1.0, (h - 1.0) * m / h) + inside(m)),
            _ => {
                let count = doubling::steps(hosts) as f32;
                rounds(far, count, count * m) + 2.0 * inside(m)
            }
        }
    }
}

/// The most messages that the ranks on one path down a binomial tree send, to any child.
fn sends_on_a_path(size: usize) -> usize {
    let Some(below) = log2_ceil(size).checked_sub(1) else {
        return 0;
    };
    // The first child has the ranks that are left over, and the second a whole tree.
    let second = below * below.saturating_sub(1) / 2;
    below + 1 + sends_on_a_path(size - (1 << below)).max(second)
}

/// The time of `messages` that carry `bytes` in all, of which `rounds` must be waited for.
fn time(link: LinkCost, rounds: f32, messages: f32, bytes: f32) -> f32 {
    rounds * link.delay + messages * link.per_message + bytes * link.per_byte
}
