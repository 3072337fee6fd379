//! An array as a slice: its own memory where that will do, and otherwise a packed copy.

#![allow(unsafe_code)]

use crate::memory::{Axis, Memory};
use bytemuck::Pod;
use pyo3::prelude::*;

/// As with any buffer that is lent to C, the program must leave the array alone during the call.
pub struct Buffer {
    memory: Py<Memory>,
    /// Words, for their alignment.
    copy: Option<Vec<u64>>,
}

impl Buffer {
    /// It is a copy if it shares memory with one of `others`. Call [`pack`](Self::pack) before use.
    pub fn unpacked(memory: Py<Memory>, others: &[Self]) -> PyResult<Self> {
        let array = memory.get();
        let shared = |other: &Self| other.copy.is_none() && other.memory().overlaps(array);
        if array.in_place().is_some() && !others.iter().any(shared) {
            return Ok(Self { memory, copy: None });
        }
        let mut copy = Vec::new();
        copy.try_reserve_exact(array.bytes.div_ceil(8))
            .map_err(|_| {
                pyo3::exceptions::PyMemoryError::new_err("no memory for a packed copy of the array")
            })?;
        Ok(Self {
            memory,
            copy: Some(copy),
        })
    }

    /// Fills a copy with what the array holds now.
    pub fn pack(&mut self) {
        if let Some(copy) = &mut self.copy {
            let array = self.memory.get();
            copy.resize(array.bytes.div_ceil(8), 0);
            visit(array, bytemuck::cast_slice_mut(copy), |run, packed| {
                // SAFETY: `run` is the address of that many bytes of the array.
                unsafe { run.copy_to_nonoverlapping(packed.as_mut_ptr(), packed.len()) }
            });
        }
    }

    pub fn input(memory: Py<Memory>, others: &[Self]) -> PyResult<Self> {
        let mut buffer = Self::unpacked(memory, others)?;
        buffer.pack();
        Ok(buffer)
    }

    pub fn output(memory: Py<Memory>, others: &[Self]) -> PyResult<Self> {
        memory.get().check_writable(std::iter::empty())?;
        Self::input(memory, others)
    }

    pub fn memory(&self) -> &Memory {
        self.memory.get()
    }

    /// `T` is the memory's element type, or bytes.
    pub fn slice<T: Pod>(&self) -> &[T] {
        let Memory { address, bytes, .. } = *self.memory();
        match &self.copy {
            _ if bytes == 0 => &[],
            Some(copy) => &bytemuck::cast_slice(copy)[..bytes / size_of::<T>()],
            // SAFETY: the memory is kept alive, and no other buffer of the call overlaps it.
            None => bytemuck::cast_slice(unsafe {
                std::slice::from_raw_parts(address as *const u8, bytes)
            }),
        }
    }

    /// For a buffer that [`output`](Self::output) made, or that is only read.
    pub fn slice_mut<T: Pod>(&mut self) -> &mut [T] {
        let Memory { address, bytes, .. } = *self.memory();
        match &mut self.copy {
            _ if bytes == 0 => &mut [],
            Some(copy) => &mut bytemuck::cast_slice_mut(copy)[..bytes / size_of::<T>()],
            // SAFETY: as in `slice`.
            None => bytemuck::cast_slice_mut(unsafe {
                std::slice::from_raw_parts_mut(address as *mut u8, bytes)
            }),
        }
    }

    /// Puts what was written to a copy into the array.
    pub fn write_back(&mut self) {
        if let Some(copy) = self.copy.as_mut().filter(|_| self.memory.get().writable) {
            visit(
                self.memory.get(),
                bytemuck::cast_slice_mut(copy),
                |run, packed| {
                    // SAFETY: `run` is the address of that many bytes of the array, which is writable.
                    unsafe { run.copy_from_nonoverlapping(packed.as_ptr(), packed.len()) }
                },
            );
        }
    }
}

/// Lets the peers on this host write the output of `call`, if it lies in shared memory.
pub fn lend(call: rallier::Pending<'_>) -> rallier::Pending<'_> {
    // SAFETY: no call from Python is leaked. Each ends or is dropped before its array is released.
    unsafe { call.lend() }
}

/// Calls `each` with the address of every run of the array, and that run's place in `packed`.
fn visit(array: &Memory, packed: &mut [u8], each: impl Fn(*mut u8, &mut [u8]) + Copy) {
    let (start, packed) = (array.address as *mut u8, &mut packed[..array.bytes]);
    match &array.strided {
        _ if packed.is_empty() => {}
        None => each(start, packed),
        // The usual lengths get loops of their own, which copy without a call.
        Some(strided) if strided.run == 4 => visit_axes::<4>(start, &strided.axes, packed, each),
        Some(strided) if strided.run == 2 => visit_axes::<2>(start, &strided.axes, packed, each),
        Some(strided) => visit_axes::<0>(start, &strided.axes, packed, each),
    }
}

fn visit_axes<const RUN: usize>(
    start: *mut u8,
    axes: &[Axis],
    packed: &mut [u8],
    each: impl Fn(*mut u8, &mut [u8]) + Copy,
) {
    let Some((&(length, stride), inner)) = axes.split_first() else {
        return;
    };
    for (index, part) in packed.chunks_exact_mut(packed.len() / length).enumerate() {
        let at = start.wrapping_offset(index as isize * stride);
        match inner {
            [] if RUN > 0 => each(at, &mut part[..RUN]),
            [] => each(at, part),
            _ => visit_axes::<RUN>(at, inner, part, each),
        }
    }
}
