//! The element types that collectives carry, and the ways to reduce them.

use core::any::TypeId;
use core::fmt::Debug;

use half::{bf16, f16};

use crate::kernels::{Reducible, TablesByOp};
use crate::names::named;

/// A number that collectives can reduce: `i8` to `i64`, `u8` to `u64`, `isize`, `usize`,
/// [`struct@f16`], [`bf16`], `f32` or `f64`. The trait is sealed.
pub trait Element: bytemuck::Pod + Send + Sync + PartialEq + Debug + Reducible {
    /// This type, as a value.
    const DATA_TYPE: DataType;
}

macro_rules! data_types {
    ($($variant:ident = $type:ident),*) => {
        named! {
            /// An [`Element`] type, as a value.
            DataType {
                $(#[doc = concat!("`", stringify!($type), "`")] $variant = stringify!($type),)*
            }
        }

        impl DataType {
            /// The bytes in one element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),*
                }
            }

            /// That of `T`, if it is an [`Element`].
            #[inline]
            pub fn of<T: 'static>() -> Option<Self> {
                match TypeId::of::<T>() {
                    $(id if id == TypeId::of::<$type>() => Some(Self::$variant),)*
                    id if id == TypeId::of::<isize>() => Some(isize::DATA_TYPE),
                    id if id == TypeId::of::<usize>() => Some(usize::DATA_TYPE),
                    _ => None,
                }
            }
        }

        $(impl Element for $type {
            const DATA_TYPE: DataType = DataType::$variant;
        })*
    };
}

data_types! {
    I8 = i8, I16 = i16, I32 = i32, I64 = i64, U8 = u8, U16 = u16, U32 = u32, U64 = u64,
    F16 = f16, Bf16 = bf16, F32 = f32, F64 = f64
}

/// A size is the integer of its width, so boards and servers that differ in it get a mismatch.
macro_rules! sizes {
    ($($bits:literal: $type:ty = $same:ty),*) => {$(
        #[cfg(target_pointer_width = $bits)]
        impl Element for $type {
            const DATA_TYPE: DataType = <$same>::DATA_TYPE;
        }

        #[cfg(target_pointer_width = $bits)]
        impl Reducible for $type {
            #[inline]
            fn tables() -> &'static TablesByOp {
                <$same>::tables()
            }
        }
    )*};
}

sizes!("32": isize = i32, "32": usize = u32, "64": isize = i64, "64": usize = u64);

impl DataType {
    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}

named! {
    /// How a reduction combines the ranks' elements.
    ReduceOp {
        /// The sum. Integers wrap.
        Sum = "Sum",
        /// The sum divided by the number of ranks. It never overflows. Integers round toward zero.
        Mean = "Mean",
        /// The product. Integers wrap.
        Product = "Product",
        /// The least value. NaN wins, and `-0.0` is less than `0.0`.
        Min = "Min",
        /// The greatest value. NaN wins, and `0.0` is greater than `-0.0`.
        Max = "Max",
        /// Bitwise and, for integers only.
        BitAnd = "BitAnd",
        /// Bitwise or, for integers only.
        BitOr = "BitOr",
        /// Bitwise exclusive or, for integers only.
        BitXor = "BitXor",
    }
}

impl ReduceOp {
    /// Fills `bytes` with the reduction of no elements, which leaves any other as it is.
    #[doc(hidden)]
    #[cold]
    pub fn fill_identity(self, data_type: DataType, bytes: &mut [u8]) {
        use DataType::*;
        let size = data_type.size();
        let sign = 1u64 << (8 * size - 1);
        let (one, greatest) = match data_type {
            F16 => (f16::ONE.to_bits().into(), f16::INFINITY.to_bits().into()),
            Bf16 => (bf16::ONE.to_bits().into(), bf16::INFINITY.to_bits().into()),
            F32 => (1f32.to_bits().into(), f32::INFINITY.to_bits().into()),
            F64 => (1f64.to_bits(), f64::INFINITY.to_bits()),
            I8 | I16 | I32 | I64 => (1, sign - 1),
            U8 | U16 | U32 | U64 => (1, u64::MAX),
        };
        let bits = match self {
            Self::Sum | Self::Mean | Self::BitOr | Self::BitXor => 0,
            Self::Product => one,
            Self::Min => greatest,
            Self::Max if data_type.is_float() => greatest | sign,
            Self::Max => !greatest,
            Self::BitAnd => u64::MAX,
        };
        let low = if cfg!(target_endian = "big") {
            8 - size
        } else {
            0
        };
        for element in bytes.chunks_exact_mut(size) {
            element.copy_from_slice(&bits.to_ne_bytes()[low..low + size]);
        }
    }
}
