//! A shard of integers. A round replaces each by its mean, which is exact but for one rounding.

use super::staging::Piece;
use super::state::ShardState;
use crate::Result;
use crate::params::protocol::Part;
use crate::params::scalar::{Values, zeroed};

pub(super) struct Integers {
    values: Vec<i64>,
    /// The limits on samples and on clients keep these in range.
    sums: Vec<i128>,
    samples: i128,
}

impl Integers {
    pub fn new(values: Vec<i64>) -> Result<Self> {
        Ok(Self {
            sums: zeroed(values.len())?,
            values,
            samples: 0,
        })
    }
}

impl ShardState for Integers {
    fn add(&mut self, _: usize, piece: Piece, part: &Part) -> Values {
        let samples = i128::from(part.samples);
        if let Values::I64(values) = &piece.values {
            for (sum, &value) in self.sums.iter_mut().zip(values) {
                *sum += i128::from(value) * samples;
            }
        }
        self.samples += samples;
        piece.values
    }

    fn end_round(&mut self, step: bool) -> Result<()> {
        let samples = std::mem::take(&mut self.samples);
        if samples == 0 {
            return Ok(());
        }
        for (value, sum) in self.values.iter_mut().zip(&mut self.sums) {
            let mean = nearest(std::mem::take(sum), samples);
            *value = if step { mean } else { *value };
        }
        Ok(())
    }

    fn bytes(&self, _: &str) -> Result<&[u8]> {
        Ok(bytemuck::cast_slice(&self.values))
    }

    fn bytes_mut(&mut self, _: &str) -> Result<&mut [u8]> {
        Ok(bytemuck::cast_slice_mut(&mut self.values))
    }
}

/// Of two that are as near, the even one.
fn nearest(sum: i128, count: i128) -> i64 {
    let (below, rest) = (sum.div_euclid(count), sum.rem_euclid(count));
    (below + i128::from(2 * rest + (below & 1) > count)) as i64
}
