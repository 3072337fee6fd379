//! Reductions over raw bytes.
//!
//! Every slice holds whole elements, at any alignment. Each operation is commutative bit for bit
//! (NaN payloads aside), and the vector and portable code give the same bits.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx512;
mod copy;
mod format;
#[cfg(feature = "std")]
mod merge;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
mod neon;
mod number;
pub(crate) mod own;
mod reductions;
mod tables;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_copy;

use half::{bf16, f16};

pub use self::copy::{cached_copy, outgrows_cache, stream_copy, stream_copy_seeing};
#[cfg(feature = "std")]
pub use self::copy::{copy_raw, prefetch_for_write};
#[cfg(feature = "std")]
pub use self::merge::Merge;
use self::tables::Table;
pub(crate) use self::tables::{Reducible, TablesByOp};
use crate::{DataType, Element, ReduceOp};

/// The exponents of one combination in a float `Mean`. Other reductions ignore it.
///
/// A partial result is stored as its sum divided by 2^exponent. With at most 2^exponent ranks in
/// the sum it cannot overflow, and a power of two scales exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scale {
    /// The exponent of the local operand.
    pub own: u8,
    /// The exponent of the operand that arrived.
    pub incoming: u8,
    /// The exponent of the result: at least both of the others.
    pub result: u8,
    /// The number of ranks if this is the last combination, which divides; otherwise 0.
    pub mean_of: u32,
}

/// One reduction on one element type, in the fastest code that this processor runs.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(&'static Table);

impl Kernel {
    /// The kernel for `op` on `T`, or `None` for a bitwise reduction on floats.
    #[inline]
    pub fn new<T: Element>(op: ReduceOp) -> Option<Self> {
        let tables = T::tables()[op as usize].as_ref()?;
        #[cfg(target_arch = "x86_64")]
        if x86::has_avx2_and_f16c() {
            return Some(Self(&tables.vector));
        }
        #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
        if cfg!(target_endian = "little") {
            return Some(Self(&tables.vector));
        }
        Some(Self(&tables.portable))
    }

    /// [`new`](Self::new) for a type known only at run time. It links every type's kernels.
    pub fn of(data_type: DataType, op: ReduceOp) -> Option<Self> {
        match data_type {
            DataType::I8 => Self::new::<i8>(op),
            DataType::I16 => Self::new::<i16>(op),
            DataType::I32 => Self::new::<i32>(op),
            DataType::I64 => Self::new::<i64>(op),
            DataType::U8 => Self::new::<u8>(op),
            DataType::U16 => Self::new::<u16>(op),
            DataType::U32 => Self::new::<u32>(op),
            DataType::U64 => Self::new::<u64>(op),
            DataType::F16 => Self::new::<f16>(op),
            DataType::Bf16 => Self::new::<bf16>(op),
            DataType::F32 => Self::new::<f32>(op),
            DataType::F64 => Self::new::<f64>(op),
        }
    }

    /// Sets `into` to `own` (or, given `None`, to itself) combined with `incoming`.
    ///
    /// An integer `Mean` has no pairwise form: it goes through [`fold`](Self::fold).
    #[inline]
    pub fn combine(self, into: &mut [u8], own: Option<&[u8]>, incoming: &[u8], scale: Scale) {
        debug_assert_eq!(into.len(), incoming.len());
        debug_assert_eq!(into.len(), own.unwrap_or(incoming).len());
        // SAFETY: `new` picks only a table whose instructions this processor has.
        unsafe { (self.0.combine)(into, own, incoming, scale) }
    }

    /// Multiplies `values` by 0.5 in a float `Mean`, and otherwise leaves them alone.
    #[inline]
    pub fn halve(self, values: &mut [u8]) {
        // SAFETY: as in `combine`.
        unsafe { (self.0.halve)(values) }
    }

    /// The bytes in one accumulator of [`fold`](Self::fold): 16 at most.
    #[inline]
    pub fn wide_size(self) -> usize {
        self.0.wide_size
    }

    /// Adds one rank's elements to accumulators that hold `folded` ranks; 0 initialises them.
    ///
    /// The accumulators of an integer `Mean` hold up to 65,536 ranks.
    #[inline]
    pub fn fold(self, wide: &mut [u8], incoming: &[u8], folded: u32) {
        // SAFETY: as in `combine`.
        unsafe { (self.0.fold)(wide, incoming, folded) }
    }

    /// Turns accumulators that hold all `ranks` into elements.
    #[inline]
    pub fn narrow(self, into: &mut [u8], wide: &[u8], ranks: u32) {
        // SAFETY: as in `combine`.
        unsafe { (self.0.narrow)(into, wide, ranks) }
    }
}
