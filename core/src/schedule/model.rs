//! Chooses the algorithm and the segment, from facts that every rank shares.

use super::{Shape, doubling, log2_ceil};
use crate::error::Problem;
use crate::{Algorithm, Error, LinkCost, Operation, Topology};

/// Segments of this many bytes stay in a core's cache, and fit a link's buffer.
const CACHED_BYTES: usize = 128 << 10;
/// A segment is also this many times longer than what a link moves in one message's time.
const SEGMENT_LATENCIES: f32 = 32.0;
/// Nanoseconds to copy a byte locally, and to take a step that moves nothing.
const LOCAL_BYTE: f32 = 0.04;
const LOCAL_STEP: f32 = 10.0;

/// How a call will run. Every rank makes the same plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// The elements that a pass takes of the buffer, or of each block where there are blocks.
    pub segment: usize,
    /// The number of passes.
    pub passes: usize,
    /// Whether two-level leaders spare bytes rather than rounds.
    pub long: bool,
}

/// What a plan must know of the memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// One element.
    pub element: usize,
    /// One wide accumulator.
    pub wide: usize,
    /// The scratch space.
    pub scratch: usize,
}

impl Plan {
    /// The cheapest plan for `shape`: by the `named` algorithm if there is one, and by one that
    /// reduces in rank order if that is asked for.
    pub fn choose(
        shape: &Shape,
        sizes: Sizes,
        topology: &Topology,
        named: Option<Algorithm>,
        in_rank_order: bool,
    ) -> Result<Self, Error> {
        let keeps_order = |each| matches!(each, Algorithm::OneShot | Algorithm::RankOrder);
        // On one host, two levels are just one.
        let named = named
            .filter(|&named| !in_rank_order || keeps_order(named))
            .filter(|&named| named != Algorithm::TwoLevel || shape.hosts.is_some());
        let allowed = |algorithm| {
            named.is_none_or(|named| named == algorithm) && (!in_rank_order || keeps_order(algorithm))
        };
        let model = Model { shape, sizes, topology };
        let mut best = Err(Problem::NotStarted);
        for plan in model.plans(allowed) {
            let priced = plan.map(|plan| (plan, model.price(&plan)));
            best = match (best, priced) {
                (Ok((_, least)), Ok((_, price))) if price < least => priced,
                (Ok(_), _) => best,
                (Err(_), _) => priced,
            };
        }
        Ok(best?.0)
    }

    /// Every plan that [`choose`](Self::choose) could return for `shape`.
    pub fn candidates<'a>(shape: &'a Shape<'a>, sizes: Sizes, topology: &'a Topology<'a>) -> impl Iterator<Item = Self> {
        Model { shape, sizes, topology }.plans(|_| true).flatten()
    }
}

#[derive(Clone, Copy)]
struct Model<'a> {
    shape: &'a Shape<'a>,
    sizes: Sizes,
    topology: &'a Topology<'a>,
}

impl Model<'_> {
    /// Each variant of each `allowed` algorithm: its plan, or why it has none.
    fn plans(self, allowed: impl Fn(Algorithm) -> bool) -> impl Iterator<Item = Result<Plan, Problem>> {
        let algorithms = self.shape.operation.algorithms().iter();
        algorithms.filter(move |&&algorithm| allowed(algorithm)).flat_map(move |&algorithm| {
            let variants: &[bool] = match algorithm {
                Algorithm::TwoLevel if self.shape.hosts.is_none() => &[],
                Algorithm::TwoLevel => &[false, true],
                _ => &[false],
            };
            variants.iter().map(move |&long| self.plan(algorithm, long))
        })
    }

    /// The elements that passes must cover: of the buffer, or of the longest block.
    fn extent(&self) -> usize {
        match (self.shape.output_counts, self.shape.input_counts) {
            // These counts differ from rank to rank, so they cannot shape the plan.
            (Some(_), Some(_)) => 0,
            (Some(counts), _) | (_, Some(counts)) => counts.iter().copied().max().unwrap_or(0),
            _ => self.shape.count,
        }
    }

    fn plan(&self, algorithm: Algorithm, long: bool) -> Result<Plan, Problem> {
        use {Algorithm::*, Operation::*};
        const WHOLE: usize = usize::MAX;
        let Shape {
            operation,
            size,
            hosts,
            output_counts,
            input_counts,
            ..
        } = *self.shape;
        let Sizes {
            element,
            wide,
            scratch,
        } = self.sizes;
        let (extent, far) = (self.extent(), self.topology.far);
        let latent = SEGMENT_LATENCIES * (far.per_message + far.delay) / far.per_byte;
        let cached = CACHED_BYTES.max(latent as usize) / element;
        let chunk = |ranks: usize| {
            let latency = far.per_message + far.delay;
            let squared = ranks.saturating_sub(2) as f32 * self.bytes(extent) * far.per_byte;
            // Rounds to the nearest whole root.
            let chunks = ((4.0 * squared / latency) as usize).isqrt().div_ceil(2);
            extent.div_ceil(chunks.max(1))
        };
        let leaders = hosts.map_or(size, |hosts| hosts.count());
        // The segment that suits the algorithm, and the scratch bytes for each of its elements.
        let (wanted, needs) = match (algorithm, operation) {
            _ if size == 1 => (WHOLE, 0),
            (Circulant | Bruck, _) | (TwoLevel, ReduceScatter)
                if output_counts.or(input_counts).is_some() =>
            {
                return Err(Problem::Uneven(algorithm));
            }
            (_, Barrier) | (TwoLevel, AllGather) => (WHOLE, 0),
            (Naive | ScatterGather | RecursiveDoubling | Pairwise | Dissemination, _) => (WHOLE, 0),
            (BinomialTree, Broadcast) => (WHOLE, 0),
            (TwoLevel, Reduce) if long => (chunk(leaders).min(cached), element),
            (BinomialTree | TwoLevel, Reduce) => (cached, element),
            (BinomialTree, AllReduce) => (cached, 0),
            (Circulant, AllReduce) => (WHOLE, element),
            (BinomialTree | Circulant, _) | (TwoLevel, ReduceScatter) => (WHOLE, size * element),
            (LinearPipeline, Broadcast) => (chunk(size), 0),
            (LinearPipeline, _) => (chunk(size), element),
            (TwoLevel, Broadcast) if long => (chunk(leaders).min(cached), 0),
            (TwoLevel, Broadcast) => (cached, 0),
            (TwoLevel, _) => (cached.saturating_mul(leaders), 0),
            (Direct | Ring, AllReduce) => (cached.saturating_mul(size), 0),
            (Ring, ReduceScatter) if size > 2 => (cached, 2 * element),
            (Direct | Ring, _) => (cached, 0),
            (Bruck, _) => (WHOLE, (size + size / 2) * element),
            (OneShot | RankOrder, _) => (cached, wide),
        };
        if needs > scratch {
            return Err(Problem::Scratch {
                given: scratch,
                needed: needs,
            });
        }
        let mut segment = wanted
            .min(scratch.checked_div(needs).unwrap_or(WHOLE))
            .max(1);
        if (algorithm, operation) == (RankOrder, AllReduce) {
            // Each rank accumulates only its own part.
            segment = segment.saturating_mul(size);
        }
        if segment != WHOLE {
            segment = segment.min(extent).max(1);
        }
        let trailing = (algorithm, operation) == (LinearPipeline, Broadcast) && size > 1;
        let passes = extent.div_ceil(segment).max(1) + usize::from(trailing);
        Ok(Plan {
            algorithm,
            segment,
            passes,
            long,
        })
    }

    fn bytes(&self, elements: usize) -> f32 {
        elements as f32 * self.sizes.element as f32
    }

    /// The expected nanoseconds.
    fn price(&self, plan: &Plan) -> f32 {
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
        let mut link = self.topology.far;
        if let Some(hosts) = hosts {
            if plan.algorithm == TwoLevel {
                return self.price_two_level(plan, hosts.count(), hosts.widest());
            }
            // A host's ranks share its link, unless only neighbours talk and they sit together.
            let together = hosts.order().is_sorted();
            if !(together && matches!(plan.algorithm, Ring | LinearPipeline)) {
                link.per_byte *= hosts.widest() as f32;
            }
        }
        let net = |rounds: f32, messages: f32, bytes: f32| {
            time(link, rounds * passes, messages * passes, bytes)
        };
        let local = |steps: f32, bytes: f32| steps * passes * LOCAL_STEP + bytes * LOCAL_BYTE;
        let (phases, block) = if operation == AllReduce {
            (2.0, m / p)
        } else {
            (1.0, m)
        };
        let others = p - 1.0;
        match (plan.algorithm, operation) {
            (Naive | Direct | Pairwise, _) => phases * net(1.0, others, others * block),
            (Ring, _) => phases * net(others, others, others * block),
            (BinomialTree, Broadcast | Reduce) => net(log, log, log * m),
            (BinomialTree, Gather | Scatter) => net(log, log, others * m) + local(p, p * m),
            (BinomialTree, _) => 2.0 * net(log, log, log * m),
            (LinearPipeline, _) => {
                let chunks = passes - f32::from(operation == Broadcast && size > 1);
                let hops = p + chunks - 2.0;
                time(link, others, hops, hops * m / chunks)
            }
            (ScatterGather, _) => net(log + others, log + others, 2.0 * others * m / p),
            (RecursiveDoubling, _) => {
                let rounds = doubling::steps(size) as f32;
                net(rounds, rounds, rounds * m)
            }
            (Circulant, _) => {
                let copies = if plan.passes == 1 || operation == AllReduce {
                    4.0
                } else {
                    p
                };
                phases * (net(log, log, others * block) + local(copies + log, p * block))
            }
            (Bruck, _) => net(log, log, log * p * m / 2.0) + local(4.0 * p, (2.0 + log) * p * m),
            (OneShot, _) | (RankOrder, Reduce) => net(1.0, others, others * m) + local(2.0, p * m),
            (RankOrder, _) => phases * net(1.0, others, others * block) + local(2.0, p * block),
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

/// The time of `messages` that carry `bytes` in all, of which `rounds` must be waited for.
fn time(link: LinkCost, rounds: f32, messages: f32, bytes: f32) -> f32 {
    rounds * link.delay + messages * link.per_message + bytes * link.per_byte
}
