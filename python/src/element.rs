//! What an array's elements are.

use pyo3::prelude::*;
use rallier::DataType;
use std::fmt;
use std::sync::Arc;

/// The type of an array's elements, under the name that NumPy and PyTorch have for it.
#[pyclass(frozen, module = "rallier._native")]
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ElementType {
    /// What a call takes the bytes for. A complex number is two of them.
    pub data_type: DataType,
    /// NumPy's letter for the kind: `b`, `i`, `u`, `f`, `c`, or `V` for what only moves as bytes.
    pub kind: char,
    pub bytes: usize,
    /// What ranks compare, where `data_type` does not tell the whole of it.
    pub name: Option<Arc<str>>,
}

#[pymethods]
impl ElementType {
    #[new]
    pub fn named(name: &str, bytes: usize) -> Self {
        let bits = 8 * bytes;
        let (kind, number) = match name.strip_suffix(&bits.to_string()) {
            Some("int") => ('i', format!("i{bits}")),
            Some("uint") => ('u', format!("u{bits}")),
            Some("float") => ('f', format!("f{bits}")),
            Some("bfloat") => ('f', format!("bf{bits}")),
            Some("complex") => ('c', format!("f{}", bits / 2)),
            _ if name == "bool" => ('b', "u8".into()),
            _ => ('V', "u8".into()),
        };
        let (data_type, kind) = number.parse().map_or((DataType::U8, 'V'), |it| (it, kind));
        Self {
            data_type,
            kind,
            bytes,
            name: (!"iuf".contains(kind)).then(|| name.into()),
        }
    }

    /// The same numbers, as a stand-in for `other`, which the ranks then compare.
    fn standing_for(&self, other: &Self) -> Self {
        let name = Some(format!("{other} as {self}").into());
        Self {
            name,
            ..self.clone()
        }
    }
}

impl ElementType {
    /// How many of `data_type` make one element.
    pub fn parts(&self) -> usize {
        (self.bytes / self.data_type.size()).max(1)
    }
}

impl Default for ElementType {
    fn default() -> Self {
        Self {
            data_type: DataType::U8,
            kind: 'u',
            bytes: 1,
            name: None,
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name.as_deref().unwrap_or(self.data_type.name()))
    }
}
