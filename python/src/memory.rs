//! Where an array's elements lie.

use crate::errors::refuse;
use crate::foreign;
use pyo3::prelude::*;
use rallier::DataType;
use std::ops::Range;

/// One axis: its length, and the bytes from one entry to the next.
pub type Axis = (usize, isize);

/// An array that Python owns. While this lives, so does the array.
#[pyclass(frozen, module = "rallier._native")]
pub struct Memory {
    pub address: usize,
    pub bytes: usize,
    /// What a collective takes the bytes for. A complex number is two of them.
    pub data_type: DataType,
    /// How the items lie, unless they are consecutive.
    pub strided: Option<Strided>,
    /// NumPy's letter for the kind of item: `b`, `i`, `u`, `f`, `c`, or `V` for any other.
    #[pyo3(get)]
    pub kind: char,
    pub writable: bool,
    pub _owner: Py<PyAny>,
}

pub struct Strided {
    /// The bytes that lie together.
    pub run: usize,
    /// The outermost first.
    pub axes: Vec<Axis>,
}

impl Strided {
    /// `None` for items that are consecutive and in order.
    pub fn new(item: usize, mut axes: Vec<Axis>) -> Option<Self> {
        let mut run = item;
        axes.retain(|&(length, _)| length != 1);
        while let Some((length, _)) = axes.pop_if(|&mut (_, stride)| stride == run as isize) {
            run *= length;
        }
        let is_empty = run == 0 || axes.iter().any(|&(length, _)| length == 0);
        (!axes.is_empty() && !is_empty).then_some(Self { run, axes })
    }
}

#[pymethods]
impl Memory {
    /// A tensor's memory, on the word of the caller. `axes` count bytes.
    #[new]
    #[pyo3(signature = (owner, address, bytes, layout, axes=None))]
    fn new(
        owner: Py<PyAny>,
        address: usize,
        bytes: usize,
        layout: (usize, usize, char),
        axes: Option<Vec<Axis>>,
    ) -> PyResult<Self> {
        let (data_type, item, kind) = layout;
        let data_type = *DataType::ALL
            .get(data_type)
            .ok_or_else(|| refuse("an unknown type"))?;
        if address == 0 && bytes > 0 {
            return Err(refuse("the tensor has no storage"));
        }
        let strided = axes.and_then(|axes| Strided::new(item, axes));
        Ok(Self {
            address,
            bytes,
            data_type,
            strided,
            kind,
            writable: true,
            _owner: owner,
        })
    }

    /// The memory of anything that has the buffer protocol or DLPack.
    #[staticmethod]
    fn of(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        foreign::describe(array)
    }

    /// Whether the two may share bytes.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (one, other) = (self.extent(), other.extent());
        one.start.max(other.start) < one.end.min(other.end)
    }

    /// How many elements of the collective's type it holds.
    #[getter]
    fn elements(&self) -> usize {
        self.bytes / self.data_type.size()
    }
}

impl Memory {
    /// The addresses that a collective may use in place, unless it needs a copy.
    pub fn in_place(&self) -> Option<Range<usize>> {
        let usable = self.strided.is_none() && self.address.is_multiple_of(self.data_type.size());
        usable.then_some(self.address..self.address + self.bytes)
    }

    /// From its lowest address to past its highest.
    fn extent(&self) -> Range<usize> {
        let Some(Strided { run, axes }) = &self.strided else {
            return self.address..self.address + self.bytes;
        };
        let reaches = || {
            axes.iter()
                .map(|&(length, stride)| (length as isize - 1) * stride)
        };
        let at = |reach: isize| self.address.wrapping_add_signed(reach);
        at(reaches().filter(|&reach| reach < 0).sum())
            ..at(reaches().filter(|&reach| reach > 0).sum()) + run
    }
}
