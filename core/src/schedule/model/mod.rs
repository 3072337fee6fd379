//! Chooses the algorithm and the segment, from facts that every rank shares.

mod price;

use super::Shape;
use crate::error::Problem;
use crate::{Algorithm, Error, Operation, Topology};

/// Segments of this many bytes stay in a core's cache, and fit a link's buffer.
const CACHED_BYTES: usize = 128 << 10;
/// A segment is also this many times longer than what a link moves in one message's time.
const SEGMENT_LATENCIES: f32 = 32.0;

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
    pub(crate) const NONE: Self = Self {
        algorithm: Algorithm::Naive,
        segment: 1,
        passes: 0,
        long: false,
    };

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
            named.is_none_or(|named| named == algorithm)
                && (!in_rank_order || keeps_order(algorithm))
        };
        let model = Model {
            shape,
            sizes,
            topology,
        };
        let mut best = Err(Problem::NotStarted);
        for plan in model.plans(allowed) {
            let priced = plan.map(|plan| {
                (
                    plan,
                    (model.needs_too_many_links(&plan), model.price(&plan)),
                )
            });
            best = match (best, priced) {
                (Ok((_, least)), Ok((_, price))) if price < least => priced,
                (Ok(_), _) => best,
                (Err(_), _) => priced,
            };
        }
        Ok(best?.0)
    }

    /// Every plan that [`choose`](Self::choose) could return for `shape`.
    pub fn candidates<'a>(
        shape: &'a Shape<'a>,
        sizes: Sizes,
        topology: &'a Topology<'a>,
    ) -> impl Iterator<Item = Self> {
        Model {
            shape,
            sizes,
            topology,
        }
        .plans(|_| true)
        .flatten()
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
    fn plans(
        self,
        allowed: impl Fn(Algorithm) -> bool,
    ) -> impl Iterator<Item = Result<Plan, Problem>> {
        let algorithms = self.shape.operation.algorithms().iter();
        algorithms
            .filter(move |&&algorithm| allowed(algorithm))
            .flat_map(move |&algorithm| {
                let variants: &[bool] = match algorithm {
                    Algorithm::TwoLevel if self.shape.hosts.is_none() => &[],
                    Algorithm::TwoLevel => &[false, true],
                    _ => &[false],
                };
                variants.iter().map(move |&long| self.plan(algorithm, long))
            })
    }

    fn needs_too_many_links(&self, plan: &Plan) -> bool {
        use Algorithm::*;
        // Only the short blocks of an all_to_all are worth forwarding.
        self.shape.size > self.topology.most_links
            && matches!(plan.algorithm, Naive | Direct | OneShot | RankOrder)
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
            let latency = match self.topology.is_buffered {
                true => far.per_message.max(self.topology.contended_message),
                false => far.per_message + far.delay,
            };
            let squared = ranks.saturating_sub(2) as f32 * self.bytes(extent) * far.per_byte;
            // Rounds to the nearest whole root.
            let chunks = ((4.0 * squared / latency) as usize).isqrt().div_ceil(2);
            extent.div_ceil(chunks.max(1))
        };
        let leaders = hosts.map_or(size, |hosts| hosts.count());
        // The segment that suits the algorithm, and the scratch bytes for each of its elements.
        let (wanted, needs) = match (algorithm, operation) {
            _ if size == 1 => (WHOLE, 0),
            (RankOrder, AllReduceWith) => (cached, 2 * element),
            (_, AllReduceWith) => (WHOLE, element),
            (Circulant | Bruck | BinomialTree, _) | (TwoLevel, ReduceScatter)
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
        if algorithm == RankOrder && matches!(operation, AllReduce | AllReduceWith) {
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
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LinkCost;
    use {Algorithm::*, Operation::*};

    /// The plan for `size` ranks and `bytes` of the buffer, or of each block.
    fn plan(operation: Operation, size: usize, bytes: usize, topology: Topology) -> Plan {
        let shape = Shape {
            operation,
            rank: 0,
            size,
            root: 0,
            count: bytes / 4,
            output_counts: None,
            input_counts: None,
            in_place: true,
            unit: 1,
            hosts: None,
        };
        let (element, wide, scratch) = (4, 4, 4 << 20);
        let sizes = Sizes {
            element,
            wide,
            scratch,
        };
        Plan::choose(&shape, sizes, &topology, None, false).unwrap()
    }

    #[test]
    fn ranks_that_slow_each_other_down_send_fewer_messages() {
        let alone = Topology::uniform(LinkCost::new(15_000.0, 8.0, 0.0));
        let topologies = [alone, alone.contended(15_000.0), alone.contended(60_000.0)];
        let chosen = topologies.map(|topology| plan(AllReduce, 8, 32, topology).algorithm);
        assert_eq!(chosen, [RecursiveDoubling, RecursiveDoubling, BinomialTree]);
    }

    #[test]
    fn a_tree_loses_where_its_sends_share_a_link() {
        let far = Topology::uniform(LinkCost::new(60_000.0, 8.2, 2e6));
        let chosen = [far, far.buffered()].map(|it| plan(Broadcast, 8, 128 << 10, it).algorithm);
        assert_eq!(chosen, [BinomialTree, Naive]);
    }

    #[test]
    fn a_delay_does_not_make_the_chunks_of_a_buffered_pipeline_longer() {
        let [near, far] = [0.0, 5e6].map(|delay| {
            let topology = Topology::uniform(LinkCost::new(45_000.0, 83.0, delay));
            plan(Broadcast, 4, 1 << 20, topology.buffered())
        });
        assert_eq!((near.algorithm, near), (LinearPipeline, far));
    }
}
