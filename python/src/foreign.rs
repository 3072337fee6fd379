//! Reads the buffer protocol and DLPack.

#![allow(unsafe_code)]

use crate::element::ElementType;
use crate::errors::refuse;
use crate::memory::{Axis, Memory, Strided};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyMemoryView, PyType};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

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

fn memory(
    owner: &Bound<'_, PyAny>,
    address: usize,
    element: ElementType,
    axes: Vec<Axis>,
    writable: bool,
) -> Memory {
    let bytes = axes.iter().map(|&(length, _)| length).product::<usize>() * element.bytes;
    let (owner, strided) = (owner.clone().unbind(), Strided::new(element.bytes, axes));
    Memory::new(owner, address, bytes, element, strided, writable)
}

/// Whether a format of the buffer protocol has pointers or objects. Names stand between colons.
fn has_pointers(format: &str) -> bool {
    format.split(':').step_by(2).any(|codes| {
        let complex = ["Ze", "Zf", "Zd", "Zg"].map(|code| codes.matches(code).count());
        codes.contains(['O', 'P', '&', 'z', 'X'])
            || codes.matches('Z').count() > complex.iter().sum()
    })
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
    if has_pointers(&format) || buffer.suboffsets().is_some() {
        return Err(refuse(
            "an array of pointers or Python objects cannot be sent",
        ));
    }
    let native = if cfg!(target_endian = "little") {
        '<'
    } else {
        '>'
    };
    let (item, address) = (buffer.item_size(), buffer.buf_ptr() as usize);
    let bits = 8 * item;
    let name = match format.trim_start_matches(['@', '=', native]) {
        "?" => "bool".into(),
        "b" | "h" | "i" | "l" | "q" | "n" => format!("int{bits}"),
        "c" | "B" | "H" | "I" | "L" | "Q" | "N" => format!("uint{bits}"),
        "e" | "f" | "d" => format!("float{bits}"),
        "Zf" | "Zd" => format!("complex{bits}"),
        // NumPy's format depends on the array's alignment too, and its dtype does not.
        _ => match view.getattr("obj")?.getattr_opt("dtype")? {
            Some(dtype) => numpy_name(&dtype)?,
            None => format!("{format} in {item} bytes"),
        },
    };
    let strides = buffer.strides().iter().copied();
    let axes = buffer.shape().iter().copied().zip(strides).collect();
    let element = ElementType::named(&name, item);
    Ok(memory(view, address, element, axes, writable))
}

/// The address and the bytes of a contiguous array, and whether it is writable.
pub fn dense_buffer(array: &Bound<'_, PyAny>) -> Option<(usize, usize, bool)> {
    let mut view = MaybeUninit::uninit();
    // SAFETY: the GIL is held, and the view is read and released only if it was filled.
    unsafe {
        if ffi::PyObject_GetBuffer(array.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_SIMPLE) != 0 {
            ffi::PyErr_Clear();
            return None;
        }
        let view = view.assume_init_mut();
        let found = (view.buf as usize, view.len as usize, view.readonly == 0);
        ffi::PyBuffer_Release(view);
        Some(found)
    }
}

/// Such as `>f4` or `<U3`, or a record's fields and padding.
fn numpy_name(dtype: &Bound<'_, PyAny>) -> PyResult<String> {
    let is_record = dtype.getattr_opt("names")?.is_some_and(|it| !it.is_none());
    // Fields that overlap or are out of order have no such description.
    let short = dtype.getattr(if is_record { "descr" } else { "str" });
    Ok(short.as_ref().unwrap_or(dtype).str()?.to_string())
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

#[repr(C)]
struct ExchangeTable {
    version: [u32; 2],
    others: [*mut c_void; 4],
    view: Option<ExchangeApi>,
}

/// The function of DLPack's C exchange interface that describes a tensor, and makes no capsule.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct ExchangeApi(unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int);

impl ExchangeApi {
    pub fn of(class: &Bound<'_, PyType>) -> Option<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?;
        let name = c"dlpack_exchange_api".as_ptr();
        // SAFETY: the GIL is held. A capsule of that name holds a table that starts with its version.
        unsafe {
            let is_valid = ffi::PyCapsule_IsValid(capsule.as_ptr(), name) != 0;
            let table = is_valid.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name))?;
            let table = table.cast::<ExchangeTable>();
            ((*table).version[0] == 1).then(|| (*table).view)?
        }
    }

    /// The address and the elements of a contiguous CPU tensor of the class that gave this.
    pub fn dense_tensor(self, tensor: &Bound<'_, PyAny>) -> Option<(usize, usize)> {
        let mut view = MaybeUninit::uninit();
        // SAFETY: the GIL is held. A view that was filled lasts until Python code runs again, and
        // has a length for each dimension, and a stride if it has any.
        unsafe {
            if self.0(tensor.as_ptr(), view.as_mut_ptr()) != 0 {
                ffi::PyErr_Clear();
                return None;
            }
            let (view, mut count) = (view.assume_init(), 1i64);
            for axis in (0..view.dimensions.max(0) as usize).rev() {
                let length = *view.shape.add(axis);
                if length != 1 && !view.strides.is_null() && *view.strides.add(axis) != count {
                    return None;
                }
                count = count.checked_mul(length)?;
            }
            let address = view.data as usize + view.byte_offset as usize;
            (view.device[0] == CPU).then_some((address, count as usize))
        }
    }
}

/// A method with no arguments, as its class has it.
pub struct Method(Py<PyAny>);

impl Method {
    pub fn of(class: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        Ok(Self(class.getattr(name)?.unbind()))
    }

    /// `None` if it raises. Unlike PyO3's calls under the stable ABI, this makes no tuple.
    pub fn call<'py>(&self, object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        let end = std::ptr::null_mut::<ffi::PyObject>();
        // SAFETY: the GIL is held, a null ends the arguments, and the result is a new reference.
        unsafe {
            let result = ffi::PyObject_CallFunctionObjArgs(self.0.as_ptr(), object.as_ptr(), end);
            Bound::from_owned_ptr_or_err(object.py(), result).ok()
        }
    }
}

/// By DLPack's type codes, from 0 and from 7.
const KINDS: [&str; 6] = ["int", "uint", "float", "opaque", "bfloat", "complex"];
const FLOAT8: [&str; 8] = [
    "e3m4",
    "e4m3",
    "e4m3b11fnuz",
    "e4m3fn",
    "e4m3fnuz",
    "e5m2",
    "e5m2fnuz",
    "e8m0fnu",
];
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
            // The old structure has no flags, and JAX and Arrow lend immutable arrays through it.
            (None, Some(old)) => (&*old.cast::<Tensor>(), false),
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
    let name = match (tensor.code, tensor.bits) {
        (6, 8) => "bool".into(),
        (code @ 7..=14, 8) => format!("float8_{}", FLOAT8[usize::from(code) - 7]),
        (code @ 0..=5, bits) => format!("{}{bits}", KINDS[usize::from(code)]),
        (code, bits) => format!("DLPack's type {code} of {bits} bits"),
    };
    let address = tensor.data as usize + tensor.byte_offset as usize;
    let element = ElementType::named(&name, item);
    Ok(memory(&capsule, address, element, axes, writable))
}
