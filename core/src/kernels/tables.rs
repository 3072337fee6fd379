//! One static array of tables per element type, so that a linker drops the types nobody names.

#[cfg(target_arch = "x86_64")]
use half::bf16 as VectorBf16;
use half::{bf16, f16};

use super::Scale;
#[cfg(target_arch = "x86_64")]
use super::avx512;
use super::format::Widened;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
use super::neon::{Bf16 as VectorBf16, F16 as VectorF16};
use super::number::HalfBits;
use super::reductions::{FloatMean, IntegerMean, Plain, Reduction};
#[cfg(target_arch = "x86_64")]
use super::x86::{self, F16c as VectorF16};
use crate::ReduceOp;

type Combine = unsafe fn(&mut [u8], Option<&[u8]>, &[u8], Scale);

/// A [`Reduction`] compiled for one instruction set, which whoever calls it must have.
#[derive(Debug)]
pub struct Table {
    pub(super) combine: Combine,
    pub(super) halve: unsafe fn(&mut [u8]),
    pub(super) fold: unsafe fn(&mut [u8], &[u8], u32),
    pub(super) narrow: unsafe fn(&mut [u8], &[u8], u32),
    #[cfg(feature = "std")]
    pub(super) merge: Option<(super::merge::Fused, super::merge::Few)>,
    pub(super) wide_size: usize,
}

/// One reduction, for each instruction set.
pub struct Tables {
    pub(super) portable: Table,
    #[cfg(any(
        target_arch = "x86_64",
        all(target_arch = "aarch64", target_feature = "neon")
    ))]
    pub(super) vector: Table,
}

/// Indexed by [`ReduceOp`].
pub type TablesByOp = [Option<Tables>; ReduceOp::ALL.len()];

/// An element type's kernels. No other crate can name this trait, so it seals `Element`.
pub trait Reducible {
    /// Its kernels, for each reduction.
    fn tables() -> &'static TablesByOp;
}

const fn portable<R: Reduction>() -> Table {
    Table {
        combine: R::combine,
        halve: R::halve,
        fold: R::fold,
        narrow: R::narrow,
        // An x86 processor without AVX2 is too rare to be worth the code.
        #[cfg(feature = "std")]
        merge: match R::MERGED {
            Some(_) if !cfg!(target_arch = "x86_64") => {
                Some((super::merge::fused::<R, R>, super::merge::few::<R>))
            }
            _ => None,
        },
        wide_size: size_of::<R::Wide>(),
    }
}

macro_rules! tables {
    ($portable:ty, $vector:ty, $wide:ty) => {
        Some(Tables {
            portable: portable::<$portable>(),
            #[cfg(target_arch = "x86_64")]
            vector: x86::table::<$vector, $wide>(),
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            vector: portable::<$vector>(),
        })
    };
    ($reduction:ty) => {
        tables!($reduction, $reduction, $reduction)
    };
    ($op:ident on $format:ty) => {
        tables!($op on $format, $format, $format)
    };
    ($op:ident on $($format:ty),*) => {
        tables!($(Plain<$format, { ReduceOp::$op as usize }>),*)
    };
}

macro_rules! reducible {
    ($type:ty, $name:ident, $tables:expr) => {
        static $name: TablesByOp = $tables;

        impl Reducible for $type {
            #[inline]
            fn tables() -> &'static TablesByOp {
                &$name
            }
        }
    };
}

/// Wrapping and bitwise operations ignore the sign, so signed types share `$unsigned`'s code.
macro_rules! integer {
    ($name:ident: $type:ty, $unsigned:ty) => {
        reducible!($type, $name, [
            tables!(Sum on $unsigned),
            tables!(IntegerMean<Widened<$type>>),
            tables!(Product on $unsigned),
            tables!(Min on $type),
            tables!(Max on $type),
            tables!(BitAnd on $unsigned),
            tables!(BitOr on $unsigned),
            tables!(BitXor on $unsigned),
        ]);
    };
}

macro_rules! float {
    ($name:ident: $type:ty, $vector:ty, $wide:ty, $ordered:ty) => {
        reducible!($type, $name, [
            tables!(Sum on $type, $vector, $wide),
            tables!(FloatMean<$type>, FloatMean<$vector>, FloatMean<$wide>),
            tables!(Product on $type, $vector, $wide),
            tables!(Min on $ordered),
            tables!(Max on $ordered),
            None,
            None,
            None,
        ]);
    };
}

integer!(I8: i8, u8);
integer!(I16: i16, u16);
integer!(I32: i32, u32);
integer!(I64: i64, u64);
integer!(U8: u8, u8);
integer!(U16: u16, u16);
integer!(U32: u32, u32);
integer!(U64: u64, u64);
float!(F16: f16, VectorF16, avx512::F16, HalfBits<{ f16::INFINITY.to_bits() }>);
float!(BF16: bf16, VectorBf16, avx512::Bf16, HalfBits<{ bf16::INFINITY.to_bits() }>);
float!(F32: f32, f32, f32, f32);
float!(F64: f64, f64, f64, f64);
