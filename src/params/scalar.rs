//! The element types of weights.

use super::vector::vectorised;
use crate::{Error, ErrorKind, ReduceOp, Result, bf16, f16};
use bytesize::ByteSize;
use rallier_core::Kernel;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

/// An element of a weight, as a client has it: `f32`, `f64`, `f16`, `bf16` or `i64`.
///
/// The servers keep a weight of 16-bit floats as an `f32` master copy, and calls on it may use either
/// type. A weight of integers can only be averaged.
pub trait Number: Typed + bytemuck::Pod + Send + Sync {}

pub trait Typed {
    const TYPE: Precision;
}

macro_rules! numbers {
    ($($type:ty => $variant:ident),*) => {$(
        impl Number for $type {}

        impl Typed for $type {
            const TYPE: Precision = Precision::$variant;
        }
    )*};
}

numbers!(f32 => F32, f64 => F64, f16 => F16, bf16 => Bf16, i64 => I64);

/// What optimizers compute in: `f32` or `f64`.
pub trait Scalar:
    Sealed
    + Number
    + fmt::Debug
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    /// Which of the two types this is.
    const PRECISION: Precision;

    /// The nearest value to `value`.
    fn from_f64(value: f64) -> Self;

    /// The same value, as an `f64`.
    fn to_f64(self) -> f64;

    /// The square root.
    fn sqrt(self) -> Self;
}

pub trait Sealed: Sized {
    const MAX: f64;
    fn finite(self) -> bool;
    /// The largest magnitude, which is not finite if any value is not.
    fn largest(values: &[Self]) -> f64;
    fn into_values(values: Vec<Self>) -> Values;
    /// Empty if `values` are of the other type.
    fn from_values(values: Values) -> Vec<Self>;
}

macro_rules! scalar {
    ($type:ty, $bits:ty, $variant:ident) => {
        impl Scalar for $type {
            const PRECISION: Precision = Precision::$variant;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn to_f64(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn sqrt(self) -> Self {
                self.sqrt()
            }
        }

        impl Sealed for $type {
            const MAX: f64 = <$type>::MAX as f64;

            fn largest(values: &[Self]) -> f64 {
                // Magnitudes sort as their bits do, and a maximum of integers is vectorised.
                let bits = vectorised(
                    #[inline(always)]
                    || (values.iter()).fold(0, |most, x| most.max(x.abs().to_bits() as $bits)),
                );
                Self::from_bits(bits as _).into()
            }

            #[inline(always)]
            fn finite(self) -> bool {
                self.is_finite()
            }

            fn into_values(values: Vec<Self>) -> Values {
                Values::$variant(values)
            }

            fn from_values(values: Values) -> Vec<Self> {
                match values {
                    Values::$variant(values) => values,
                    _ => Vec::new(),
                }
            }
        }
    };
}

scalar!(f32, i32, F32);
scalar!(f64, i64, F64);

/// The element type of a weight, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Precision {
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// `f16`, with an `f32` master copy.
    F16,
    /// `bf16`, with an `f32` master copy.
    #[serde(rename = "BF16")]
    Bf16,
    /// `i64`.
    I64,
}

impl Precision {
    /// The type in which the servers keep the weight and its optimizer's state.
    pub fn master(self) -> Self {
        match self {
            Self::F16 | Self::Bf16 => Self::F32,
            _ => self,
        }
    }

    /// What converts between this type and its master, unless they are the same.
    pub(super) fn converter(self) -> Option<Kernel> {
        match self {
            Self::F16 => Kernel::new::<f16>(ReduceOp::Sum),
            Self::Bf16 => Kernel::new::<bf16>(ReduceOp::Sum),
            _ => None,
        }
    }

    pub(super) fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// [`check_finite`] on `bytes` that were cast from this type.
    pub(super) fn check_finite(self, bytes: &[u8]) -> Result<(), String> {
        self.largest_finite(bytes).map(drop)
    }

    /// [`largest_finite`] on `bytes` that were cast from this type.
    pub(super) fn largest_finite(self, bytes: &[u8]) -> Result<f64, String> {
        match self {
            Self::F32 => largest_finite::<f32>(bytemuck::cast_slice(bytes)),
            Self::F64 => largest_finite::<f64>(bytemuck::cast_slice(bytes)),
            Self::F16 => largest_half(bytes, |bits| f16::from_bits(bits).into()),
            Self::Bf16 => largest_half(bytes, |bits| bf16::from_bits(bits).into()),
            Self::I64 => Ok(i64::MAX as f64),
        }
    }

    /// The nearest value of the master type.
    pub(super) fn round(self, value: f64) -> f64 {
        match self.master() {
            Self::F32 => (value as f32).into(),
            _ => value,
        }
    }

    /// `value` with no more digits than the master type has.
    pub(super) fn show(self, value: f64) -> String {
        match self.master() {
            Self::F32 => (value as f32).to_string(),
            _ => value.to_string(),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::I64 => "i64",
        })
    }
}

/// A buffer of any master type.
pub enum Values {
    F32(Vec<f32>),
    F64(Vec<f64>),
    I64(Vec<i64>),
}

impl Values {
    pub(super) fn zeroed(precision: Precision, len: usize) -> Result<Self> {
        Ok(match precision {
            Precision::F32 | Precision::F16 | Precision::Bf16 => Self::F32(zeroed(len)?),
            Precision::I64 => Self::I64(zeroed(len)?),
            Precision::F64 => Self::F64(zeroed(len)?),
        })
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice_mut(values),
            Self::F64(values) => bytemuck::cast_slice_mut(values),
            Self::I64(values) => bytemuck::cast_slice_mut(values),
        }
    }
}

/// Zeros that take up memory only once they are written.
pub(super) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| no_memory(len.saturating_mul(size_of::<T>())))
}

/// Memory that is never touched, and only shows that it can be had.
pub(super) fn reserved(bytes: usize) -> Result<Vec<u8>> {
    let mut memory = Vec::new();
    memory
        .try_reserve_exact(bytes)
        .map_err(|_| no_memory(bytes))?;
    Ok(std::hint::black_box(memory))
}

/// Makes room for `len` elements in all.
pub(super) fn reserve<T>(values: &mut Vec<T>, len: usize) -> Result<()> {
    let more = len.saturating_sub(values.len());
    let reserved = values.try_reserve(more);
    (reserved.or_else(|_| values.try_reserve_exact(more)))
        .map_err(|_| no_memory(more.saturating_mul(size_of::<T>())))
}

pub(super) fn no_memory(bytes: usize) -> Error {
    let message = format!("the system refuses {} of memory", ByteSize(bytes as u64));
    Error::new(ErrorKind::Io, "allocate", message)
}

/// Names the first element that is infinite or NaN.
pub(super) fn check_finite<T: Scalar>(values: &[T]) -> Result<(), String> {
    largest_finite(values).map(drop)
}

/// [`check_finite`], which also gives the largest magnitude.
pub(super) fn largest_finite<T: Scalar>(values: &[T]) -> Result<f64, String> {
    let largest = T::largest(values);
    if largest.is_finite() {
        return Ok(largest);
    }
    let at = values.iter().take_while(|x| x.finite()).count();
    let value = values.get(at).map_or(f64::NAN, |x| x.to_f64());
    Err(not_finite(at, value))
}

fn largest_half(bytes: &[u8], value_of: fn(u16) -> f64) -> Result<f64, String> {
    let values: &[u16] = bytemuck::cast_slice(bytes);
    let bits = vectorised(
        #[inline(always)]
        || values.iter().fold(0, |most, bits| most.max(bits & 0x7fff)),
    );
    if value_of(bits).is_finite() {
        return Ok(value_of(bits));
    }
    let at = values
        .iter()
        .take_while(|&&x| value_of(x).is_finite())
        .count();
    Err(not_finite(
        at,
        values.get(at).map_or(f64::NAN, |&x| value_of(x)),
    ))
}

fn not_finite(at: usize, value: f64) -> String {
    format!("element {at} is {value}, and all must be finite")
}
