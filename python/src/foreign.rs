//! Reads the buffer protocol and DLPack.

#![allow(unsafe_code)]

use crate::errors::refuse;
use crate::memory::{Axis, Memory, Strided};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyMemoryView};
use rallier::DataType;
use std::ffi::c_void;

pub fn describe(array: &Bound<'_, PyAny>) -> PyResult<Memory> {
    match PyMemoryView::from(array) {
        Ok(view) => from_buffer(view.as_any()),
        Err(_) if array.hasattr("__dlpack__")? => from_dlpack(array),
        Err(error) => Err(PyTypeError::new_err(format!(
            "expected an array with the buffer protocol or DLPack: {}",
            error.value(array.py())
        ))),
    }
}

/// What a collective takes an item of `kind` and `bytes` for. Those of kind `V` move as bytes.
fn data_type(kind: char, bytes: usize) -> (DataType, char) {
    let name = match kind {
        'c' => format!("f{}", 4 * bytes),
        'b' => "u8".into(),
        _ => format!("{kind}{}", 8 * bytes),
    };
    name.parse()
        .map_or((DataType::U8, 'V'), |data_type| (data_type, kind))
}

fn memory(
    owner: &Bound<'_, PyAny>,
    address: usize,
    (data_type, kind): (DataType, char),
    item: usize,
    axes: Vec<Axis>,
    writable: bool,
) -> Memory {
    Memory {
        bytes: axes.iter().map(|&(length, _)| length).product::<usize>() * item,
        strided: Strided::new(item, axes),
        _owner: owner.clone().unbind(),
        address,
        data_type,
        kind,
        writable,
    }
}

/// The view keeps the exporter from moving or freeing its memory.
fn from_buffer(view: &Bound<'_, PyAny>) -> PyResult<Memory> {
    let writable = !view.getattr("readonly")?.is_truthy()?;
    // A view of no dimensions has no shape to give.
    let view = match view.getattr("ndim")?.extract::<usize>()? {
        0 => &view
            .getattr("obj")?
            .call_method1("reshape", (1,))
            .and_then(|flat| PyMemoryView::from(&flat))?
            .into_any(),
        _ => view,
    };
    let buffer = PyUntypedBuffer::get(view)?;
    let format = buffer.format().to_string_lossy();
    if format.contains('O') && !format.contains(':')
        || format.contains("O:")
        || buffer.suboffsets().is_some()
    {
        return Err(refuse(
            "an array of pointers or Python objects cannot be sent",
        ));
    }
    let native = if cfg!(target_endian = "little") {
        '<'
    } else {
        '>'
    };
    let kind = match format.trim_start_matches(['@', '=', native]) {
        "?" => 'b',
        "b" | "h" | "i" | "l" | "q" | "n" => 'i',
        "B" | "H" | "I" | "L" | "Q" | "N" => 'u',
        "e" | "f" | "d" => 'f',
        "Zf" | "Zd" => 'c',
        _ => 'V',
    };
    let axes = buffer
        .shape()
        .iter()
        .copied()
        .zip(buffer.strides().iter().copied());
    let (item, address) = (buffer.item_size(), buffer.buf_ptr() as usize);
    Ok(memory(
        view,
        address,
        data_type(kind, item),
        item,
        axes.collect(),
        writable,
    ))
}

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

const CPU: i32 = 1;
const PINNED: i32 = 3;
const READ_ONLY_OR_COPIED: u64 = 0b11;

/// The capsule stays unconsumed, so its own destructor releases the tensor.
fn from_dlpack(array: &Bound<'_, PyAny>) -> PyResult<Memory> {
    let version = [("max_version", (1, 0))].into_py_dict(array.py())?;
    let capsule = array.call_method("__dlpack__", (), Some(&version));
    let capsule = capsule.or_else(|_| array.call_method0("__dlpack__"))?;
    // SAFETY: the GIL is held. A capsule with one of these names holds the structure that DLPack
    // gives it, for as long as it lives, and an old one starts with its tensor.
    let (tensor, writable) = unsafe {
        let holds = |name: &std::ffi::CStr| {
            let valid = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0;
            valid.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
        };
        let versioned = holds(c"dltensor_versioned").map(|at| &*at.cast::<Versioned>());
        match (
            versioned.filter(|new| new.version[0] == 1),
            holds(c"dltensor"),
        ) {
            (Some(new), _) => (&new.tensor, new.flags & READ_ONLY_OR_COPIED == 0),
            (None, Some(old)) => (&*old.cast::<Tensor>(), true),
            (None, None) => return Err(refuse("__dlpack__ gave no tensor of DLPack 0 or 1")),
        }
    };
    if ![CPU, PINNED].contains(&tensor.device[0]) {
        return Err(refuse(
            "the array is not in the host's memory: copy it to the CPU",
        ));
    }
    if tensor.bits % 8 != 0 || tensor.lanes != 1 {
        return Err(refuse("the array's elements are not whole bytes"));
    }
    let item = usize::from(tensor.bits / 8);
    let (mut axes, mut packed) = (Vec::new(), 1);
    for axis in (0..tensor.dimensions.max(0) as usize).rev() {
        // SAFETY: the shape has an entry for each dimension, and so have strides that are given.
        let (length, stride) = unsafe {
            let given = !tensor.strides.is_null();
            (
                *tensor.shape.add(axis),
                if given {
                    *tensor.strides.add(axis)
                } else {
                    packed
                },
            )
        };
        axes.insert(0, (length as usize, stride as isize * item as isize));
        packed *= length;
    }
    let layout = match tensor.code {
        4 if item == 2 => (DataType::Bf16, 'f'),
        code => data_type("iufVVcb".chars().nth(code.into()).unwrap_or('V'), item),
    };
    let address = tensor.data as usize + tensor.byte_offset as usize;
    Ok(memory(&capsule, address, layout, item, axes, writable))
}
