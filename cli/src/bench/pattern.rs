//! Inputs that depend on rank and position, and the results that they must give.
//!
//! Every value and every partial result is a whole number from 0 to 127, which each element type
//! holds exactly, in whatever order the ranks are combined.

use rallier::{DataType, Element, ReduceOp, bf16, f16};

/// Values repeat after this many positions. It is prime, so that no block or chunk size is a
/// multiple of it by design, and misplaced bytes show.
const PERIOD: usize = 1021;

/// In a reduction, at most this many ranks give one position anything but the identity.
const CONTRIBUTORS: usize = 6;

pub trait Number: Element {
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
}

macro_rules! primitives {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn from_f64(value: f64) -> Self {
                value as Self
            }
            fn to_f64(self) -> f64 {
                self as f64
            }
        }
    )*};
}

macro_rules! halves {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn from_f64(value: f64) -> Self {
                <$type>::from_f64(value)
            }
            fn to_f64(self) -> f64 {
                self.into()
            }
        }
    )*};
}

primitives!(i8, i16, i32, i64, u8, u16, u32, u64, f32, f64);
halves!(f16, bf16);

/// An endless row of values.
pub struct Pattern<T> {
    period: Vec<T>,
    /// The relative error that is not wrong: a mean of floats is rounded.
    tolerance: f64,
    /// The error that is not wrong whatever the value.
    slack: f64,
}

impl<T: Number> Pattern<T> {
    fn new(value: impl Fn(usize) -> f64) -> Self {
        Self {
            period: (0..PERIOD).map(|at| T::from_f64(value(at))).collect(),
            tolerance: 0.0,
            slack: 0.0,
        }
    }

    /// What `rank` gives to a collective that only moves data.
    pub fn of_rank(rank: usize) -> Self {
        Self::new(|at| (1 + noise(rank, at) % 127).into())
    }

    /// What an output holds before the call, so that a part which was never written shows.
    pub fn unwritten() -> Self {
        Self::new(|_| {
            if T::DATA_TYPE.is_float() {
                f64::NAN
            } else {
                0.0
            }
        })
    }

    /// What `rank` gives to `reduction`.
    pub fn operand(reduction: ReduceOp, rank: usize, ranks: usize) -> Self {
        Self::new(|at| operand(reduction, rank, ranks, at).into())
    }

    /// What `reduction` makes of every rank's operand.
    pub fn reduced(reduction: ReduceOp, ranks: usize) -> Self {
        let is_mean = reduction == ReduceOp::Mean;
        let mut pattern = Self::new(|at| {
            let operands = (0..ranks).map(|rank| operand(reduction, rank, ranks, at));
            let result = operands.fold(identity(reduction), |a, b| combine(reduction, a, b));
            f64::from(result) / if is_mean { ranks as f64 } else { 1.0 }
        });
        pattern.tolerance = match T::DATA_TYPE {
            _ if !is_mean => 0.0,
            DataType::Bf16 => bf16::EPSILON.into(),
            DataType::F16 => f16::EPSILON.into(),
            DataType::F32 => f32::EPSILON.into(),
            _ => f64::EPSILON,
        };
        pattern
    }

    /// The same row, after the two roundings of a compressed sum: each of at most 1/254 of the
    /// largest values that the ranks gave. A 16-bit type adds a third.
    pub fn compressed(mut self) -> Self {
        let largest = self
            .period
            .iter()
            .map(|value| value.to_f64())
            .fold(0.0, f64::max);
        self.slack = largest / 64.0;
        self
    }

    /// The same row, without its first `positions`.
    pub fn skip(mut self, positions: usize) -> Self {
        self.period.rotate_left(positions % PERIOD);
        self
    }

    pub fn fill(&self, buffer: &mut [T]) {
        for chunk in buffer.chunks_mut(PERIOD) {
            chunk.copy_from_slice(&self.period[..chunk.len()]);
        }
    }

    /// How many elements of `buffer` differ from the start of the row.
    pub fn count_wrong(&self, buffer: &[T]) -> usize {
        let is_close = |(found, due): &(&T, &T)| {
            found == due
                || (found.to_f64() - due.to_f64()).abs()
                    <= self.tolerance * due.to_f64() + self.slack
        };
        let pairs = buffer
            .chunks(PERIOD)
            .flat_map(|chunk| chunk.iter().zip(&self.period));
        buffer.len() - pairs.filter(is_close).count()
    }
}

fn noise(rank: usize, position: usize) -> u32 {
    let mixed = ((rank * PERIOD + position) as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((mixed ^ (mixed >> 29)).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 32) as u32
}

fn operand(reduction: ReduceOp, rank: usize, ranks: usize, position: usize) -> u32 {
    if !(rank + position).is_multiple_of(ranks.div_ceil(CONTRIBUTORS)) {
        return identity(reduction);
    }
    let largest = match reduction {
        ReduceOp::Sum | ReduceOp::Mean => 127 / CONTRIBUTORS as u32,
        ReduceOp::Product => 2,
        _ => 127,
    };
    1 + noise(rank, position) % largest
}

fn identity(reduction: ReduceOp) -> u32 {
    match reduction {
        ReduceOp::Product => 1,
        ReduceOp::Min | ReduceOp::BitAnd => 127,
        _ => 0,
    }
}

fn combine(reduction: ReduceOp, a: u32, b: u32) -> u32 {
    match reduction {
        ReduceOp::Product => a * b,
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::BitAnd => a & b,
        ReduceOp::BitOr => a | b,
        ReduceOp::BitXor => a ^ b,
        _ => a + b,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changed_shifted_and_missing_values_are_wrong() {
        let due = Pattern::<f32>::reduced(ReduceOp::Mean, 3);
        let mut buffer = vec![0.0; 5000];
        due.fill(&mut buffer);
        assert_eq!(due.count_wrong(&buffer), 0);
        assert!(due.count_wrong(&buffer[1024..]) > 3000);
        (buffer[7], buffer[4999]) = (f32::NAN, buffer[4999] * 1.0001);
        assert_eq!(due.count_wrong(&buffer), 2);
        assert!(Pattern::reduced(ReduceOp::Mean, 2).count_wrong(&buffer) > 3000);
    }

    #[test]
    fn every_result_fits_the_smallest_type() {
        for &reduction in ReduceOp::ALL {
            for ranks in [1, 6, 7, 37] {
                let exact = Pattern::<f64>::reduced(reduction, ranks).period;
                assert!(exact.iter().all(|value| (0.0..=127.0).contains(value)));
                assert!(exact.iter().any(|&value| value != exact[0]));
            }
        }
    }
}
