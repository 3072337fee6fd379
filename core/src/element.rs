//! The element types that collectives carry, and the ways to reduce them.

use core::fmt::{self, Debug, Display};
use core::str::FromStr;

use half::{bf16, f16};

use crate::kernels::Reducible;

/// A number that collectives can carry: `i8` to `i64`, `u8` to `u64`, [`struct@f16`], [`bf16`],
/// `f32` or `f64`. The trait is sealed.
pub trait Element: bytemuck::Pod + Send + Sync + PartialEq + Debug + Reducible {
    /// This type, as a value.
    const DATA_TYPE: DataType;
}

macro_rules! data_types {
    ($($variant:ident = $type:ident),*) => {
        /// An [`Element`] type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant),*
        }

        impl DataType {
            /// Every type, in the order of the discriminants, which start at 0.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The bytes in one element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),*
                }
            }

            /// The type's name in Rust, such as `f32`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($type)),*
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

/// How a reduction combines the ranks' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The sum divided by the number of ranks. It never overflows. Integers round toward zero.
    Mean,
    /// The product. Integers wrap.
    Product,
    /// The least value. NaN wins, and `-0.0` is less than `0.0`.
    Min,
    /// The greatest value. NaN wins, and `0.0` is greater than `-0.0`.
    Max,
    /// Bitwise and, for integers only.
    BitAnd,
    /// Bitwise or, for integers only.
    BitOr,
    /// Bitwise exclusive or, for integers only.
    BitXor,
}

impl ReduceOp {
    /// Every reduction, in the order of the discriminants, which start at 0.
    pub const ALL: &'static [Self] = &[
        Self::Sum,
        Self::Mean,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
    ];

    /// The variant's name, such as `Sum`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum => "Sum",
            Self::Mean => "Mean",
            Self::Product => "Product",
            Self::Min => "Min",
            Self::Max => "Max",
            Self::BitAnd => "BitAnd",
            Self::BitOr => "BitOr",
            Self::BitXor => "BitXor",
        }
    }
}

/// Gives an enum that has `ALL` and `name` its `Display`, its `FromStr` and the latter's error.
macro_rules! known_by_name {
    ($type:ident, $error:ident, $noun:literal) => {
        impl Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $type {
            type Err = $error;

            /// Reads a name in any letter case.
            fn from_str(name: &str) -> Result<Self, $error> {
                let mut all = Self::ALL.iter().copied();
                all.find(|known| known.name().eq_ignore_ascii_case(name))
                    .ok_or($error)
            }
        }

        #[doc = concat!("The text names no [`", stringify!($type), "`].")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $error;

        impl Display for $error {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "unknown {}; use one of {}", $noun, $type::ALL[0])?;
                let mut rest = $type::ALL[1..].iter();
                rest.try_for_each(|known| write!(f, ", {known}"))
            }
        }

        impl core::error::Error for $error {}
    };
}

known_by_name!(DataType, ParseDataTypeError, "element type");
known_by_name!(ReduceOp, ParseReduceOpError, "reduction");
