//! Automatic cuts: finds by bisection the least load that the heaviest stage can have.
//!
//! The nodes that are not constant-only stand in a row, in running order. Position `p` is the
//! gap before the row's node `p`, and a stage is the nodes between two positions.

use super::fewest_bytes::{Reuse, fewest_bytes};
use super::index::{Index, Source};
use super::{Balance, SplitOptions, refuse};
use crate::Result;
use std::cmp::Reverse;

/// How many parameters, the heaviest, are tracked through one constant-only node.
/// Tracking them all would be quadratic in a long chain of such nodes.
const TRACKED: usize = 16;

/// The stage of each node that is not constant-only.
pub(super) fn choose_cuts(
    index: &Index,
    constant: &[bool],
    options: &SplitOptions,
) -> Result<Vec<Option<usize>>> {
    let count = options.stages;
    let row: Vec<_> = index
        .order
        .iter()
        .copied()
        .filter(|&node| !constant[node])
        .collect();
    if row.len() < count {
        return Err(refuse(format!(
            "{count} stages were asked for, but the nodes that depend on an input number {}, \
             so a stage would be empty",
            row.len()
        )));
    }
    let (reuses, positions) = crossings(index, &row, count)?;
    let loads = match options.balance {
        Balance::Compute => Loads::compute(index, &row),
        Balance::ParameterBytes => Loads::parameter_bytes(index, &row, constant),
    };

    let (mut low, mut high) = (
        0,
        loads.weights.iter().map(|&w| u128::from(w)).sum::<u128>(),
    );
    while low < high {
        let limit = low.midpoint(high);
        if earliest_cuts(&loads.starts(limit), &positions, count)[0] == 0 {
            high = limit;
        } else {
            low = limit + 1;
        }
    }
    let starts = loads.starts(high);
    let earliest = earliest_cuts(&starts, &positions, count);
    let cuts = fewest_bytes(&reuses, &positions, &starts, &earliest);

    let mut stages = vec![None; constant.len()];
    for (stage, ends) in cuts.windows(2).enumerate() {
        row[ends[0]..ends[1]]
            .iter()
            .for_each(|&node| stages[node] = Some(stage));
    }
    Ok(stages)
}

/// What each node of the row reads from others, and the positions where a stage may begin or
/// end: those that no value of unknown type crosses.
fn crossings(index: &Index, row: &[usize], stages: usize) -> Result<(Vec<Vec<Reuse>>, Vec<usize>)> {
    let mut last_seen = vec![None; index.values.len()];
    let mut untyped_change = vec![0i64; row.len() + 1];
    let mut an_untyped = "";
    let mut reuses = vec![Vec::new(); row.len()];
    for (place, &node) in row.iter().enumerate() {
        for &number in &index.reads[node] {
            let Some(previous) = last_seen[number] else {
                continue;
            };
            let value = index.values[number].0;
            last_seen[number] = Some(place);
            reuses[place].push(Reuse {
                previous,
                bytes: value.bytes,
            });
            if value.element.is_none() {
                untyped_change[previous + 1] += 1;
                untyped_change[place + 1] -= 1;
                if an_untyped.is_empty() {
                    an_untyped = &value.name;
                }
            }
        }
        last_seen[index.writes[node].clone()].fill(Some(place));
    }
    let mut untyped = 0;
    let positions = (0..=row.len()).filter(|&position| {
        untyped += untyped_change[position];
        untyped == 0
    });
    let positions: Vec<_> = positions.collect();
    if positions.len() <= stages {
        return Err(refuse(format!(
            "{stages} stages were asked for, but at most {} can be cut apart, because values \
             such as {an_untyped:?} have no known tensor type; declare their types",
            positions.len() - 1
        )));
    }
    Ok((reuses, positions))
}

/// The earliest position at which each stage can begin, and then the row's end.
fn earliest_cuts(starts: &[usize], positions: &[usize], stages: usize) -> Vec<usize> {
    let mut cuts = vec![starts.len() - 1; stages + 1];
    for stage in (0..stages).rev() {
        let start = starts[cuts[stage + 1]];
        cuts[stage] = positions[positions.partition_point(|&position| position < start)];
    }
    cuts
}

/// A stage's load is the weight of the items that its nodes use, each counted once.
struct Loads {
    weights: Vec<u64>,
    items: Vec<Vec<usize>>,
}

impl Loads {
    fn compute(index: &Index, row: &[usize]) -> Self {
        Self {
            weights: row
                .iter()
                .map(|&node| index.graph.nodes[node].compute)
                .collect(),
            items: (0..row.len()).map(|place| vec![place]).collect(),
        }
    }

    fn parameter_bytes(index: &Index, row: &[usize], constant: &[bool]) -> Self {
        let weights: Vec<_> = index
            .graph
            .parameters
            .iter()
            .map(|p| p.value.bytes)
            .collect();
        let mut used = vec![Vec::new(); constant.len()];
        for &node in &index.order {
            let mut parameters = Vec::new();
            for &value in &index.reads[node] {
                match index.values[value].1 {
                    Source::Parameter(parameter) => parameters.push(parameter),
                    Source::Node(producer) if constant[producer] => {
                        parameters.extend(&used[producer])
                    }
                    Source::Node(_) | Source::Input => {}
                }
            }
            parameters.sort_unstable_by_key(|&parameter| (Reverse(weights[parameter]), parameter));
            parameters.dedup();
            if constant[node] {
                parameters.truncate(TRACKED);
            }
            used[node] = parameters;
        }
        let items = row
            .iter()
            .map(|&node| std::mem::take(&mut used[node]))
            .collect();
        Self { weights, items }
    }

    /// For each position, the earliest at which a stage that ends there can begin within `limit`.
    fn starts(&self, limit: u128) -> Vec<usize> {
        let mut users = vec![0usize; self.weights.len()];
        let (mut start, mut load) = (0, 0);
        let mut starts = vec![0];
        for items in &self.items {
            for &item in items {
                if users[item] == 0 {
                    load += u128::from(self.weights[item]);
                }
                users[item] += 1;
            }
            while load > limit {
                for &item in &self.items[start] {
                    users[item] -= 1;
                    if users[item] == 0 {
                        load -= u128::from(self.weights[item]);
                    }
                }
                start += 1;
            }
            starts.push(start);
        }
        starts
    }
}
