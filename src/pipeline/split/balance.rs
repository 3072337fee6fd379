//! Automatic cuts: finds by bisection the least load that the heaviest stage can have.
//!
//! The nodes that are not copied form a sequence, in running order. Position `p` is the gap before
//! its node `p`, and a stage is the nodes between two positions.

use super::crossings::Crossings;
use super::fewest_bytes::fewest_bytes;
use super::index::Index;
use super::memory::Memory;
use super::{Balance, SplitOptions, refuse};
use crate::Result;
use crate::pipeline::CostSource;
use crate::pipeline::plan::NOMINAL_FLOPS;
use crate::pipeline::table::bytes;
use std::collections::HashMap;

/// The most cuts, from the most even to the one that sends least, that a bandwidth chooses among.
const CANDIDATES: u128 = 64;

/// The position at which each stage begins, and then the end of the sequence.
type Cuts = Vec<usize>;

struct Search<'a> {
    options: &'a SplitOptions,
    crossings: Crossings<'a>,
    positions: Vec<usize>,
    /// The compute before each position.
    compute: Vec<u128>,
    /// Each stage's speed over the slowest's. Loads are in the slowest stage's time.
    speeds: Vec<f64>,
    /// The parameters, if they are the load instead.
    parameters: Option<Memory<'a>>,
    /// For each memory limit, the earliest start of a stage that ends at each position.
    memory_starts: HashMap<u64, Vec<usize>>,
}

/// The stage of each node that is not `copied`.
pub(super) fn choose_cuts(
    index: &Index,
    copied: &[bool],
    options: &SplitOptions,
) -> Result<Vec<Option<usize>>> {
    let count = options.stages;
    let sequence = Vec::from_iter(index.order.iter().copied().filter(|&node| !copied[node]));
    if sequence.len() < count {
        return Err(refuse(format!(
            "{count} stages were asked for, but the nodes that depend on an input number {}, \
             so a stage would be empty",
            sequence.len()
        )));
    }
    let crossings = Crossings::new(index, &sequence);
    let parameters = || Memory::of_parameters(index, &sequence, copied);
    let memory = options
        .memory_limit(0)
        .map(|_| parameters().with_values(&sequence, &crossings));
    let mut memory_starts = HashMap::new();
    for stage in 0..count {
        if let Some((memory, limit)) = memory.as_ref().zip(options.memory_limit(stage)) {
            memory_starts
                .entry(limit)
                .or_insert_with(|| memory.starts(limit.into()));
        }
    }
    let mut compute = vec![0];
    for (place, &node) in sequence.iter().enumerate() {
        compute.push(compute[place] + u128::from(index.graph.nodes[node].compute));
    }
    let slowest = options.slowest();
    let search = Search {
        options,
        positions: crossings.positions(count)?,
        crossings,
        compute,
        speeds: (0..count)
            .map(|stage| options.speed(stage) / slowest)
            .collect(),
        parameters: (options.balance == Balance::ParameterBytes).then(parameters),
        memory_starts,
    };

    let weights = index
        .graph
        .parameters
        .iter()
        .map(|p| u128::from(p.value.bytes))
        .sum::<u128>();
    let Some((load, mut cuts)) = search.most_even(weights + search.compute[sequence.len()]) else {
        let (place, most) = memory.map(|memory| memory.largest()).unwrap_or_default();
        let [weights, most] =
            [weights, most].map(|size| bytes(size.try_into().unwrap_or(u64::MAX)));
        return Err(refuse(format!(
            "no cuts keep {count} stages within their memory limits: the weights take {weights}, \
             and node {:?} alone needs {most}; give more stages or more memory",
            index.name(sequence[place])
        )));
    };
    if let Some(bandwidth) = options.bandwidth {
        let per_second = match index.graph.costs {
            Some(CostSource::Estimated { .. }) => NOMINAL_FLOPS,
            _ => 1e9,
        };
        cuts = search.fastest(load, cuts, per_second * slowest / bandwidth as f64);
    }

    let mut stages = vec![None; copied.len()];
    for (stage, ends) in cuts.windows(2).enumerate() {
        sequence[ends[0]..ends[1]]
            .iter()
            .for_each(|&node| stages[node] = Some(stage));
    }
    Ok(stages)
}

impl Search<'_> {
    /// The least load of the heaviest stage, up to `most`, and the cuts that send least with it.
    fn most_even(&self, most: u128) -> Option<(u128, Cuts)> {
        let bound = bisect(0, most, |limit| self.earliest(&self.starts(limit))[0] == 0);
        if let Some(cuts) = self.within(bound) {
            return Some((bound, cuts));
        }
        // That bound lets a stage be empty, which pays if it is much slower than the others.
        let load = bisect(bound, most, |limit| self.within(limit).is_some());
        Some((load, self.within(load)?))
    }

    /// Trades evenness for traffic, where a byte adds `per_byte` to the load of both its ends.
    fn fastest(&self, least_load: u128, most_even: Cuts, per_byte: f64) -> Cuts {
        let heaviest = |cuts: &Cuts, per_byte: f64| {
            let stages = cuts
                .windows(2)
                .zip(&self.speeds)
                .zip(self.crossings.traffic(cuts));
            let loads = stages.map(|((ends, speed), bytes)| {
                (self.compute[ends[1]] - self.compute[ends[0]]) as f64 / speed + bytes * per_byte
            });
            loads.fold(0.0, f64::max)
        };
        let mut best = (heaviest(&most_even, per_byte), most_even);
        let mut limit = (best.0 as u128).min(self.compute[self.compute.len() - 1]);
        let step = limit.saturating_sub(least_load) / CANDIDATES + 1;
        while limit > least_load
            && let Some(cuts) = self.within(limit)
        {
            let (load, time) = (
                heaviest(&cuts, 0.0).ceil() as u128,
                heaviest(&cuts, per_byte),
            );
            limit = limit.saturating_sub(step).min(load.saturating_sub(1));
            if time < best.0 {
                best = (time, cuts);
            }
        }
        best.1
    }

    /// The cuts that send least, of those that load no stage beyond `limit`.
    fn within(&self, limit: u128) -> Option<Cuts> {
        let start = self.starts(limit);
        let earliest = Some(self.earliest(&start)).filter(|earliest| earliest[0] == 0)?;
        fewest_bytes(&self.crossings.0, &self.positions, start, &earliest)
    }

    /// From a stage and its end, the earliest position at which it can begin within `limit`.
    fn starts(&self, limit: u128) -> impl Fn(usize, usize) -> usize {
        let by_parameters = self
            .parameters
            .as_ref()
            .map(|parameters| parameters.starts(limit));
        move |stage, end| {
            let by_load = by_parameters
                .as_ref()
                .map(|starts| starts[end])
                .unwrap_or_else(|| {
                    let allowed = limit + (limit as f64 * (self.speeds[stage] - 1.0)) as u128;
                    self.compute
                        .partition_point(|before| before + allowed < self.compute[end])
                });
            let memory = self.options.memory_limit(stage);
            by_load.max(memory.map_or(0, |limit| self.memory_starts[&limit][end]))
        }
    }

    /// The earliest position at which each stage can begin.
    fn earliest(&self, start: &impl Fn(usize, usize) -> usize) -> Cuts {
        let stages = self.options.stages;
        let mut cuts = vec![self.compute.len() - 1; stages + 1];
        for stage in (0..stages).rev() {
            let start = start(stage, cuts[stage + 1]);
            cuts[stage] = self.positions[self.positions.partition_point(|&p| p < start)];
        }
        cuts
    }
}

/// The first number from `low` for which `holds`, or else `high`.
fn bisect(mut low: u128, mut high: u128, holds: impl Fn(u128) -> bool) -> u128 {
    while low < high {
        let middle = low.midpoint(high);
        if holds(middle) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    high
}
