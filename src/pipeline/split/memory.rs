//! Automatic cuts: how many bytes a run of nodes holds.

use super::crossings::Crossings;
use super::index::{Index, Source};
use std::cmp::Reverse;
use std::collections::VecDeque;

/// How many parameters, the heaviest, are tracked through one copied node.
/// Tracking them all would be quadratic in a long chain of such nodes.
const TRACKED: usize = 16;

/// A stage holds the values that its nodes keep, each counted once, and its largest `transient`.
pub(super) struct Memory<'a> {
    index: &'a Index<'a>,
    /// For each node of the sequence, the values that stay in memory for it.
    kept: Vec<Vec<usize>>,
    /// For each node of the sequence, the bytes that are alive while it runs.
    transient: Vec<u128>,
}

impl<'a> Memory<'a> {
    pub fn of_parameters(index: &'a Index<'a>, sequence: &[usize], copied: &[bool]) -> Self {
        let mut used = vec![Vec::new(); copied.len()];
        for &node in &index.order {
            let mut parameters = Vec::new();
            for &value in &index.reads[node] {
                match index.values[value].1 {
                    Source::Parameter(_) => parameters.push(value),
                    Source::Node(producer) if copied[producer] => {
                        parameters.extend(&used[producer])
                    }
                    Source::Node(_) | Source::Input => {}
                }
            }
            parameters.sort_unstable_by_key(|&value| (Reverse(index.values[value].0.bytes), value));
            parameters.dedup();
            if copied[node] {
                parameters.truncate(TRACKED);
            }
            used[node] = parameters;
        }
        let kept = sequence.iter().map(|&node| std::mem::take(&mut used[node]));
        Self {
            index,
            kept: kept.collect(),
            transient: vec![0; sequence.len()],
        }
    }

    /// Adds the results, which stay until the stage ends, and the other values while they live.
    pub fn with_values(mut self, sequence: &[usize], crossings: &Crossings) -> Self {
        let index = self.index;
        self.transient = crossings.totals(|value| value.bytes);
        for (place, &node) in sequence.iter().enumerate() {
            for value in index.writes[node].clone() {
                match index.results.binary_search(&value) {
                    Ok(_) => self.kept[place].push(value),
                    Err(_) => self.transient[place] += self.size(value),
                }
            }
        }
        self
    }

    fn size(&self, value: usize) -> u128 {
        self.index.values[value].0.bytes.into()
    }

    /// The place of the node that holds most by itself, and how much.
    pub fn largest(&self) -> (usize, u128) {
        let held = self
            .kept
            .iter()
            .zip(&self.transient)
            .map(|(kept, transient)| {
                transient + kept.iter().map(|&value| self.size(value)).sum::<u128>()
            });
        held.enumerate()
            .max_by_key(|&(_, bytes)| bytes)
            .unwrap_or_default()
    }

    /// For each position, the earliest at which a stage that ends there can begin within `limit`.
    pub fn starts(&self, limit: u128) -> Vec<usize> {
        let mut users = vec![0usize; self.index.values.len()];
        // The places since `start` whose transient bytes no later one's exceed, largest first.
        let mut peaks = VecDeque::new();
        let (mut start, mut held) = (0, 0);
        let mut starts = vec![0];
        for (place, kept) in self.kept.iter().enumerate() {
            for &value in kept {
                if users[value] == 0 {
                    held += self.size(value);
                }
                users[value] += 1;
            }
            while peaks
                .pop_back_if(|last| self.transient[*last] <= self.transient[place])
                .is_some()
            {}
            peaks.push_back(place);
            while peaks
                .front()
                .is_some_and(|&peak| held + self.transient[peak] > limit)
            {
                for &value in &self.kept[start] {
                    users[value] -= 1;
                    if users[value] == 0 {
                        held -= self.size(value);
                    }
                }
                peaks.pop_front_if(|peak| *peak == start);
                start += 1;
            }
            starts.push(start);
        }
        starts
    }
}
