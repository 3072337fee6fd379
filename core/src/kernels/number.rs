//! Arithmetic on single values, written without branches so that loops over it vectorise.

use core::ops::{Add, Div, Mul, Neg};

use super::format::Format;
use crate::ReduceOp;

/// A type that the processor computes in. It is its own [`Format`].
pub trait Number: Format<Value = Self> + Copy {
    /// `self op other`, where `op` is a constant. `Mean` adds.
    fn apply(self, op: ReduceOp, other: Self) -> Self;
}

/// An integer that holds the sum of an integer `Mean`.
pub trait Total: Number {
    /// The quotient, rounded toward zero.
    fn divide(self, ranks: u32) -> Self;
}

/// `f32` or `f64`.
pub trait Float:
    Number + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self> + Neg<Output = Self>
{
    /// 2^-`exponent`.
    fn halvings(exponent: u8) -> Self;

    fn from_count(count: u32) -> Self;

    fn magnitude(self) -> Self;

    /// `self` if it is less than `other`; otherwise, NaNs included, `other`.
    fn or_lower(self, other: Self) -> Self;

    /// `self` if it is greater than `other`; otherwise, NaNs included, `other`.
    fn or_higher(self, other: Self) -> Self;

    /// Zero, or `self` if it is infinite or a NaN.
    fn zero_if_finite(self) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn apply(self, op: ReduceOp, other: Self) -> Self {
                match op {
                    ReduceOp::Sum | ReduceOp::Mean => self.wrapping_add(other),
                    ReduceOp::Product => self.wrapping_mul(other),
                    ReduceOp::Min => self.min(other),
                    ReduceOp::Max => self.max(other),
                    ReduceOp::BitAnd => self & other,
                    ReduceOp::BitOr => self | other,
                    ReduceOp::BitXor => self ^ other,
                }
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128);

macro_rules! totals {
    ($($type:ty),*) => {$(
        impl Total for $type {
            #[inline(always)]
            fn divide(self, ranks: u32) -> Self {
                self / (ranks as Self).max(1)
            }
        }
    )*};
}
totals!(i32, i64, i128, u32, u64, u128);

macro_rules! floats {
    ($($type:ident $bits:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn apply(self, op: ReduceOp, other: Self) -> Self {
                // The two orders differ only on a NaN or on mixed zeros, where the union of the
                // operands' bits is a NaN or -0.0.
                let least = |a: Self, b: Self| {
                    Self::from_bits(a.or_lower(b).to_bits() | b.or_lower(a).to_bits())
                };
                match op {
                    ReduceOp::Sum | ReduceOp::Mean => self + other,
                    ReduceOp::Product => self * other,
                    ReduceOp::Min => least(self, other),
                    ReduceOp::Max => -least(-self, -other),
                    _ => unreachable!("floats have no bitwise tables"),
                }
            }
        }

        impl Float for $type {
            #[inline(always)]
            fn or_lower(self, other: Self) -> Self {
                if self < other { self } else { other }
            }

            #[inline(always)]
            fn or_higher(self, other: Self) -> Self {
                if self > other { self } else { other }
            }

            #[inline(always)]
            fn zero_if_finite(self) -> Self {
                if self.magnitude() <= Self::MAX { 0.0 } else { self }
            }

            #[inline(always)]
            fn halvings(exponent: u8) -> Self {
                let biased = (Self::MAX_EXP as $bits - 1).saturating_sub(exponent.into());
                Self::from_bits(biased << (Self::MANTISSA_DIGITS - 1))
            }

            #[inline(always)]
            fn from_count(count: u32) -> Self {
                count as Self
            }

            #[inline(always)]
            fn magnitude(self) -> Self {
                self.abs()
            }
        }
    )*};
}
floats!(f32 u32, f64 u64);

/// The bits of an `f16` or a `bf16`, for `Min` and `Max`, which are faster without converting.
#[derive(Clone, Copy)]
pub struct HalfBits<const INFINITY: u16>(i16);

impl<const INFINITY: u16> Format for HalfBits<INFINITY> {
    type Bytes = [u8; 2];
    type Value = Self;

    #[inline(always)]
    fn load(bytes: [u8; 2]) -> Self {
        Self(i16::load(bytes))
    }

    #[inline(always)]
    fn store(value: Self) -> [u8; 2] {
        i16::store(value.0)
    }
}

impl<const INFINITY: u16> Number for HalfBits<INFINITY> {
    #[inline(always)]
    fn apply(self, op: ReduceOp, other: Self) -> Self {
        // Inverting a negative value's magnitude makes the integers order as the floats do. It is
        // its own inverse.
        let ordered = |bits: i16| bits ^ ((bits >> 15) & i16::MAX);
        let winner = ordered(ordered(self.0).apply(op, ordered(other.0)));
        let magnitude = (self.0 & i16::MAX).max(other.0 & i16::MAX);
        let is_nan = magnitude > INFINITY as i16;
        Self(if is_nan { magnitude } else { winner })
    }
}
