//! The tensors that pass between a stage and the runner.

use super::buffer::Buffer;
use crate::pipeline::{ElementType, invalid};
use crate::{DataType, Element, Result};
use prost::bytes::Bytes;
use std::fmt;

/// The most axes of a tensor. It bounds the header that goes before each.
pub(super) const MAX_AXES: usize = 64;

/// A dense tensor in host memory, last axis fastest. Clones share their elements.
#[derive(Clone, PartialEq, Eq)]
pub struct Tensor {
    element: ElementType,
    shape: Vec<usize>,
    /// Aligned for `element`.
    bytes: Bytes,
}

struct Elements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// Runs `$body` with `$T` as the Rust type of the floating-point `$element`.
macro_rules! with_float {
    ($element:expr, $T:ident => $body:expr) => {
        match $element {
            ElementType::F16 => {
                type $T = crate::f16;
                $body
            }
            ElementType::BF16 => {
                type $T = crate::bf16;
                $body
            }
            ElementType::F32 => {
                type $T = f32;
                $body
            }
            ElementType::F64 => {
                type $T = f64;
                $body
            }
            other => Err(crate::pipeline::invalid(
                "tensor",
                format!("a gradient of {other} is not floating-point"),
            )),
        }
    };
}
pub(super) use with_float;

impl Tensor {
    /// Takes `elements`, without copying them.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, elements: Vec<T>) -> Result<Self> {
        let element = element_type::<T>()?;
        Self::checked(element, shape.into(), Bytes::from_owner(Elements(elements)))
    }

    /// Copies `bytes`, which hold elements in this machine's byte order.
    pub fn from_bytes(
        element: ElementType,
        shape: impl Into<Vec<usize>>,
        bytes: &[u8],
    ) -> Result<Self> {
        let mut buffer = Buffer::zeroed(bytes.len())?;
        buffer.bytes().copy_from_slice(bytes);
        buffer.into_tensor(element, shape.into())
    }

    fn checked(element: ElementType, shape: Vec<usize>, bytes: Bytes) -> Result<Self> {
        let (given, needed) = (bytes.len(), size(element, &shape)?);
        if given != needed {
            let problem =
                format!("{element}{shape:?} takes {needed} bytes, but {given} were given");
            return Err(invalid("tensor", problem));
        }
        Ok(Self {
            element,
            shape,
            bytes,
        })
    }

    /// The type of its elements.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its elements, in this machine's byte order.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Its elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let asked = element_type::<T>()?;
        if asked != self.element {
            return Err(invalid("tensor", format!("{self:?} was read as {asked}")));
        }
        // Only an empty buffer can be misaligned.
        Ok(bytemuck::try_cast_slice(&self.bytes).unwrap_or_default())
    }

    pub(super) fn form(&self) -> (ElementType, Vec<usize>) {
        (self.element, self.shape.clone())
    }

    pub(super) fn zeros(element: ElementType, shape: &[usize]) -> Result<Self> {
        Buffer::zeroed(size(element, shape)?)?.into_tensor(element, shape.to_vec())
    }

    /// The tensor of `shape` whose elements start at byte `offset` of this one.
    pub(super) fn part(&self, offset: usize, shape: &[usize]) -> Result<Self> {
        let bytes = self
            .bytes
            .slice(offset..offset + size(self.element, shape)?);
        Self::checked(self.element, shape.to_vec(), bytes)
    }

    /// The sum of two gradients, of which either may be absent.
    pub(super) fn sum(one: Option<Self>, other: Option<Self>) -> Result<Option<Self>> {
        let (Some(a), Some(b)) = (&one, &other) else {
            return Ok(one.or(other));
        };
        if (a.element, &a.shape) != (b.element, &b.shape) {
            return Err(invalid(
                "tensor",
                format!("the gradients {a:?} and {b:?} cannot be added"),
            ));
        }
        with_float!(a.element, T => {
            let pairs = a.as_slice::<T>()?.iter().zip(b.as_slice::<T>()?);
            Self::new(a.shape(), pairs.map(|(a, b)| *a + *b).collect()).map(Some)
        })
    }

    /// Its element, if it has just one and that is a float.
    pub(super) fn scalar(&self) -> Option<f64> {
        let only = || {
            with_float!(self.element, T => Ok(match self.as_slice::<T>()? {
                &[only] => Some(Into::<f64>::into(only)),
                _ => None,
            }))
        };
        only().ok()?
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.element, self.shape)
    }
}

impl Buffer {
    pub fn into_tensor(self, element: ElementType, shape: Vec<usize>) -> Result<Tensor> {
        Tensor::checked(element, shape, Bytes::from_owner(self))
    }
}

/// The bytes of a tensor of `shape`.
pub(super) fn size(element: ElementType, shape: &[usize]) -> Result<usize> {
    // No memory is that large, and counting bits cannot overflow below it.
    const MOST_ELEMENTS: usize = usize::MAX >> 8;
    let count = shape.iter().copied().fold(1, usize::saturating_mul);
    if shape.len() > MAX_AXES || count > MOST_ELEMENTS {
        let problem =
            format!("{shape:?} has more than {MAX_AXES} axes or {MOST_ELEMENTS} elements");
        return Err(invalid("tensor", problem));
    }
    Ok(element.bytes(count as u64) as usize)
}

fn element_type<T: Element>() -> Result<ElementType> {
    Ok(match T::DATA_TYPE {
        DataType::F16 => ElementType::F16,
        DataType::Bf16 => ElementType::BF16,
        DataType::F32 => ElementType::F32,
        DataType::F64 => ElementType::F64,
        DataType::I8 => ElementType::I8,
        DataType::I16 => ElementType::I16,
        DataType::I32 => ElementType::I32,
        DataType::I64 => ElementType::I64,
        DataType::U8 => ElementType::U8,
        DataType::U16 => ElementType::U16,
        DataType::U32 => ElementType::U32,
        DataType::U64 => ElementType::U64,
        other => {
            return Err(invalid(
                "tensor",
                format!("{other:?} needs `Tensor::from_bytes`"),
            ));
        }
    })
}
