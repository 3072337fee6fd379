//! Where an array's elements lie.

use crate::element::ElementType;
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
    pub element: ElementType,
    /// The element's own two fields.
    pub data_type: DataType,
    pub kind: char,
    /// How the items lie, unless they are consecutive.
    pub strided: Option<Strided>,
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

    /// Whether some axis steps by less than the smaller axes span.
    fn overlaps_itself(&self) -> bool {
        let mut axes = self.axes.clone();
        axes.sort_by_key(|&(_, stride)| stride.unsigned_abs());
        let span = axes.iter().try_fold(self.run, |span, &(length, stride)| {
            let stride = stride.unsigned_abs();
            (stride >= span).then_some(span + (length - 1) * stride)
        });
        span.is_none()
    }
}

#[pymethods]
impl Memory {
    /// A tensor's memory, within its storage's address and bytes. `axes` count elements.
    #[new]
    #[pyo3(signature = (owner, start, capacity, address, bytes, element, axes=None))]
    fn of_tensor(
        owner: Py<PyAny>,
        start: usize,
        capacity: usize,
        address: usize,
        bytes: usize,
        element: &ElementType,
        axes: Option<Vec<Axis>>,
    ) -> PyResult<Self> {
        let in_bytes = |(length, stride): Axis| (length, stride * element.bytes as isize);
        let strided = axes
            .and_then(|axes| Strided::new(element.bytes, axes.into_iter().map(in_bytes).collect()));
        let memory = Self::new(owner, address, bytes, element.clone(), strided, true);
        let needed = memory.extent().end.wrapping_sub(start);
        if bytes > 0 && (start == 0 || address < start || needed > capacity) {
            let capacity = if start == 0 { 0 } else { capacity };
            return Err(refuse(format!(
                "the tensor needs {needed} bytes of storage, but has {capacity}: its storage was \
                 freed or resized, or it never had any"
            )));
        }
        Ok(memory)
    }

    #[getter]
    fn element(&self) -> ElementType {
        self.element.clone()
    }

    /// Its lowest address, and the one past its highest.
    fn span(&self) -> (usize, usize) {
        (self.extent().start, self.extent().end)
    }

    /// The memory of anything that has the buffer protocol or DLPack. `element` is the true type of
    /// items that it lends as plain bytes.
    #[staticmethod]
    #[pyo3(signature = (array, element=None))]
    fn of(array: &Bound<'_, PyAny>, element: Option<&ElementType>) -> PyResult<Self> {
        let mut memory = foreign::describe(array)?;
        if let Some(element) = element.filter(|it| it.bytes == memory.element.bytes) {
            (memory.data_type, memory.kind) = (element.data_type, element.kind);
            memory.element = element.clone();
        }
        Ok(memory)
    }
}

impl Memory {
    pub fn new(
        owner: Py<PyAny>,
        address: usize,
        bytes: usize,
        element: ElementType,
        strided: Option<Strided>,
        writable: bool,
    ) -> Self {
        Self {
            address,
            bytes,
            data_type: element.data_type,
            kind: element.kind,
            element,
            strided,
            writable,
            _owner: owner,
        }
    }

    /// Whether the two may share bytes.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (one, other) = (self.extent(), other.extent());
        one.start.max(other.start) < one.end.min(other.end)
    }

    /// Refuses an output that cannot hold a result, beside the call's `others`.
    pub fn check_writable<'a>(&self, mut others: impl Iterator<Item = &'a Self>) -> PyResult<()> {
        // Strided arrays may interleave, as the columns of a matrix do.
        let shares_with = |other: &Self| {
            let are_dense = self.strided.is_none() && other.strided.is_none();
            self.overlaps(other) && (are_dense || self.address == other.address)
        };
        Err(refuse(if !self.writable {
            "the array is read-only, but the call writes to it"
        } else if self.strided.as_ref().is_some_and(Strided::overlaps_itself) {
            "the output overlaps itself, as an expanded array does: write to a copy of it"
        } else if others.any(shares_with) {
            "two of the outputs overlap: give each rank an array of its own"
        } else {
            return Ok(());
        }))
    }

    /// The addresses that a collective may use in place, unless it needs a copy.
    pub fn in_place(&self) -> Option<Range<usize>> {
        let usable = self.strided.is_none() && self.address.is_multiple_of(self.data_type.size());
        usable.then_some(self.address..self.address + self.bytes)
    }

    /// From its lowest address to past its highest.
    pub fn extent(&self) -> Range<usize> {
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
