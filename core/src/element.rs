//! The element types that collectives carry, and the ways to reduce them.

use core::fmt::Debug;

use half::{bf16, f16};

use crate::kernels::Reducible;
use crate::names::named;

/// A number that collectives can carry: `i8` to `i64`, `u8` to `u64`, [`struct@f16`], [`bf16`],
/// `f32` or `f64`. The trait is sealed.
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
