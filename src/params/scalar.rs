//! The element types of weights.

use super::vector::vectorised;
use crate::{Error, ErrorKind, Result};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

/// An element of a weight: `f32` or `f64`.
pub trait Scalar:
    Sealed
    + bytemuck::Pod
    + Send
    + Sync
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
}

impl Precision {
    pub(super) fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F64 => 8,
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
        }
    }

    /// The nearest value of this type.
    pub(super) fn round(self, value: f64) -> f64 {
        match self {
            Self::F32 => (value as f32).into(),
            Self::F64 => value,
        }
    }

    /// `value` with no more digits than this type has.
    pub(super) fn show(self, value: f64) -> String {
        match self {
            Self::F32 => (value as f32).to_string(),
            Self::F64 => value.to_string(),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
        })
    }
}

/// A buffer of either element type.
pub enum Values {
    F32(Vec<f32>),
    F64(Vec<f64>),
}

impl Values {
    pub(super) fn zeroed(precision: Precision, len: usize) -> Result<Self> {
        Ok(match precision {
            Precision::F32 => Self::F32(zeroed(len)?),
            Precision::F64 => Self::F64(zeroed(len)?),
        })
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice_mut(values),
            Self::F64(values) => bytemuck::cast_slice_mut(values),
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

fn no_memory(bytes: usize) -> Error {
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
    Err(format!("element {at} is {value}, and all must be finite"))
}
