//! Automatic cuts: what would cross each position, and where a cut is allowed.

use super::index::Index;
use super::refuse;
use crate::Result;
use crate::pipeline::Value;
use crate::pipeline::value::Cut;

/// A node's read of a value. The value is sent if the node's stage begins after `previous`.
#[derive(Clone)]
pub(super) struct Read<'a> {
    pub value: &'a Value,
    /// The place of the node that computes it.
    pub producer: usize,
    /// The place of the last node before this one that computed or read it.
    pub previous: usize,
}

/// For each node of a sequence, what it reads from the others.
pub(super) struct Crossings<'a>(pub Vec<Vec<Read<'a>>>);

impl<'a> Crossings<'a> {
    pub fn new(index: &Index<'a>, sequence: &[usize]) -> Self {
        let mut seen = vec![None; index.values.len()];
        let mut reads = vec![Vec::new(); sequence.len()];
        for (place, &node) in sequence.iter().enumerate() {
            for &number in &index.reads[node] {
                if let Some((producer, previous)) = seen[number] {
                    seen[number] = Some((producer, place));
                    let value = index.values[number].0;
                    reads[place].push(Read {
                        value,
                        producer,
                        previous,
                    });
                }
            }
            seen[index.writes[node].clone()].fill(Some((place, place)));
        }
        Self(reads)
    }

    /// For each position, the sum of `weight` over the values that cross it.
    pub fn totals(&self, weight: impl Fn(&Value) -> u64) -> Vec<u128> {
        let mut changes = vec![0i128; self.0.len() + 1];
        for (place, reads) in self.0.iter().enumerate() {
            for read in reads {
                changes[read.previous + 1] += i128::from(weight(read.value));
                changes[place + 1] -= i128::from(weight(read.value));
            }
        }
        let totals = changes.iter().scan(0, |total, change| {
            *total += change;
            Some(*total as u128)
        });
        totals.collect()
    }

    /// The positions where a stage may begin or end. There are more of them than `stages`.
    pub fn positions(&self, stages: usize) -> Result<Vec<usize>> {
        let bars = |value: &Value, allowed| value.element.is_none() || value.cut > allowed;
        let mut positions = Vec::new();
        for allowed in [Cut::Allowed, Cut::Avoided] {
            let barred = self.totals(|value| bars(value, allowed).into());
            positions = (0..barred.len()).filter(|&p| barred[p] == 0).collect();
            if positions.len() > stages {
                return Ok(positions);
            }
        }
        let values = self.0.iter().flatten().map(|read| read.value);
        let cause = values
            .filter(|value| bars(value, Cut::Avoided))
            .map(|value| {
                let reason = match value.cut {
                    _ if value.element.is_none() => {
                        "have no known tensor type; declare their types"
                    }
                    Cut::Quantised => "lie inside a quantised operator",
                    _ => "have a number of axes that only a run can tell; a label can cut them",
                };
                format!("values such as {:?} {reason}", value.name)
            })
            .next();
        Err(refuse(format!(
            "{stages} stages were asked for, but at most {} can be cut apart, because {}",
            positions.len() - 1,
            cause.unwrap_or_default()
        )))
    }

    /// The bytes that each stage receives and sends, if they begin at `cuts`.
    pub fn traffic(&self, cuts: &[usize]) -> Vec<f64> {
        let stage = |place| cuts.partition_point(|&cut| cut <= place) - 1;
        let mut traffic = vec![0.0; cuts.len() - 1];
        for (place, reads) in self.0.iter().enumerate() {
            for read in reads
                .iter()
                .filter(|read| stage(read.previous) != stage(place))
            {
                traffic[stage(read.producer)] += read.value.bytes as f64;
                traffic[stage(place)] += read.value.bytes as f64;
            }
        }
        traffic
    }
}
