//! What is known of a value before it is computed: its type, shape and size.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ElementType {
    F16,
    BF16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    /// One byte, 0 or 1.
    Bool,
    /// Any other type, by its number in ONNX's `TensorProto.DataType`.
    Onnx(i32),
}

impl ElementType {
    /// Whether values of this type have gradients.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether a gradient passes through such a value: also complex ones, and the narrow floats.
    pub(super) fn is_differentiable(self) -> bool {
        self.is_float() || matches!(self, Self::Onnx(14 | 15 | 17..=20 | 23 | 24 | 27 | 28))
    }

    /// The size of `count` elements, which the narrowest types pack into bytes.
    pub(super) fn bytes(self, count: u64) -> u64 {
        let bits = match self {
            Self::Onnx(25 | 26) => 2,
            Self::Onnx(21..=23) => 4,
            Self::Onnx(27 | 28) => 6,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 16,
            Self::F32 | Self::I32 | Self::U32 => 32,
            Self::F64 | Self::I64 | Self::U64 | Self::Onnx(14) => 64,
            Self::Onnx(15) => 128,
            Self::I8 | Self::U8 | Self::Bool | Self::Onnx(_) => 8,
        };
        count.saturating_mul(bits).div_ceil(8)
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Onnx(8) => "string",
            Self::Onnx(14) => "complex64",
            Self::Onnx(15) => "complex128",
            Self::Onnx(17) => "f8e4m3fn",
            Self::Onnx(18) => "f8e4m3fnuz",
            Self::Onnx(19) => "f8e5m2",
            Self::Onnx(20) => "f8e5m2fnuz",
            Self::Onnx(21) => "u4",
            Self::Onnx(22) => "i4",
            Self::Onnx(23) => "f4e2m1",
            Self::Onnx(24) => "f8e8m0",
            Self::Onnx(25) => "u2",
            Self::Onnx(26) => "i2",
            Self::Onnx(27) => "f6e2m3",
            Self::Onnx(28) => "f6e3m2",
            _ => return f.pad(&format!("{self:?}").to_lowercase()),
        })
    }
}

/// The length of one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Dim {
    /// Always this length.
    Fixed(u64),
    /// A length that the inputs decide, such as `batch`.
    Symbol(String),
    /// A length that only a run can tell.
    Unknown,
}

/// The length that costs assume for a symbolic axis: one sample, and 128 of anything else.
pub(super) fn nominal_length(axis: usize, name: &str) -> u64 {
    let name = name.to_lowercase();
    let is_batch = name.contains("batch") || (axis == 0 && !name.contains("seq"));
    if is_batch { 1 } else { 128 }
}

impl From<u64> for Dim {
    fn from(length: u64) -> Self {
        Self::Fixed(length)
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::Symbol(name.into())
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(length) => length.fmt(f),
            Self::Symbol(name) => name.fmt(f),
            Self::Unknown => "?".fmt(f),
        }
    }
}

/// A named tensor of a [`Graph`](super::Graph).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Value {
    /// Unique in its graph.
    pub name: String,
    /// `None` if unknown. Such a value never crosses between stages.
    pub element: Option<ElementType>,
    /// `None` if not even the number of axes is known.
    pub shape: Option<Vec<Dim>>,
    /// Its size, with nominal lengths for the axes that are not fixed.
    pub bytes: u64,
    pub(super) cut: Cut,
}

/// Whether a value may cross between stages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cut {
    Allowed,
    /// By an automatic cut only if there is no other way to make enough stages.
    Avoided,
    /// Only by a label, since a stage could not declare its number of axes.
    UnknownRank,
    /// Never: it lies inside a quantised operator, whose results would change.
    Quantised,
}

impl Value {
    /// A value of known type and shape.
    pub fn new(
        name: impl Into<String>,
        element: ElementType,
        shape: impl IntoIterator<Item: Into<Dim>>,
    ) -> Self {
        let shape: Vec<Dim> = shape.into_iter().map(Into::into).collect();
        let lengths = shape.iter().enumerate().map(|(axis, dim)| match dim {
            Dim::Fixed(length) => *length,
            Dim::Symbol(name) => nominal_length(axis, name),
            Dim::Unknown => nominal_length(axis, ""),
        });
        Self {
            name: name.into(),
            element: Some(element),
            bytes: element.bytes(lengths.fold(1, u64::saturating_mul)),
            shape: Some(shape),
            cut: Cut::Allowed,
        }
    }

    /// A value of which only the name is known.
    pub fn untyped(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            element: None,
            shape: None,
            bytes: 0,
            cut: Cut::Allowed,
        }
    }
}
