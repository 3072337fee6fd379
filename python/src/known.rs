//! Takes the usual arrays with no Python code, which would take longer than a small collective.
//!
//! `_arrays.memory` reads every other, and the first of each class and dtype, and explains every
//! refusal. What it has found to be plain numbers, it lists here.

use crate::element::ElementType;
use crate::foreign::{ExchangeApi, dense_buffer};
use crate::memory::Memory;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};

struct Known {
    /// To a `Class`.
    classes: Py<PyDict>,
    /// To an `ElementType`.
    dtypes: Py<PyDict>,
    read_any: Py<PyAny>,
}

/// A tensor's has DLPack's C interface, and any other the buffer protocol.
#[pyclass(frozen)]
struct Class(Option<ExchangeApi>);

fn known(py: Python<'_>) -> PyResult<&'static Known> {
    static KNOWN: PyOnceLock<Known> = PyOnceLock::new();
    KNOWN.get_or_try_init(py, || {
        Ok(Known {
            classes: PyDict::new(py).unbind(),
            dtypes: PyDict::new(py).unbind(),
            read_any: py.import("rallier._arrays")?.getattr("memory")?.unbind(),
        })
    })
}

/// Arrays with the class and the dtype of this one hold real numbers of `element` themselves.
#[pyfunction]
pub fn note_plain(
    array: &Bound<'_, PyAny>,
    element: &Bound<'_, ElementType>,
    is_tensor: bool,
) -> PyResult<()> {
    let (py, class): (_, Bound<'_, PyType>) = (array.py(), array.get_type());
    let (known, api) = (known(py)?, ExchangeApi::of(&class));
    if "biuf".contains(element.get().kind) && (api.is_some() || !is_tensor) {
        (known.classes.bind(py)).set_item(class, Class(api.filter(|_| is_tensor)))?;
        (known.dtypes.bind(py)).set_item(array.getattr("dtype")?, element)?;
    }
    Ok(())
}

/// The memory of `array`, which may be a `Memory` already.
pub fn memory_of(array: &Bound<'_, PyAny>) -> PyResult<Py<Memory>> {
    if let Ok(memory) = array.cast_exact::<Memory>() {
        return Ok(memory.clone().unbind());
    }
    let known = known(array.py())?;
    match known.read(array) {
        Some(memory) => Py::new(array.py(), memory),
        None => Ok(known.read_any.bind(array.py()).call1((array,))?.extract()?),
    }
}

impl Known {
    /// `None` unless `array` is known, contiguous, and in every way fit for a call.
    fn read(&self, array: &Bound<'_, PyAny>) -> Option<Memory> {
        let py = array.py();
        let class = self.classes.bind(py).get_item(array.get_type()).ok()??;
        let dtype = array.getattr(intern!(py, "dtype")).ok()?;
        let element = self.dtypes.bind(py).get_item(dtype).ok()??;
        let element = element.cast_exact::<ElementType>().ok()?.get().clone();
        let Some(api) = class.cast_exact::<Class>().ok()?.get().0 else {
            let (address, bytes, writable) = dense_buffer(array)?;
            let owner = array.clone().unbind();
            return Some(Memory::new(owner, address, bytes, element, None, writable));
        };
        // The tensor itself may be given other memory during the call.
        let storage = array.call_method0(intern!(py, "untyped_storage")).ok()?;
        let number = |name| storage.call_method0(name).ok()?.extract::<usize>().ok();
        let (start, capacity) = (
            number(intern!(py, "data_ptr"))?,
            number(intern!(py, "nbytes"))?,
        );
        let is_negated = array.call_method0(intern!(py, "is_neg")).ok()?;
        let (address, count) = api.dense_tensor(array)?;
        let bytes = count.checked_mul(element.bytes)?;
        let is_stored = start != 0 && address.checked_sub(start)?.checked_add(bytes)? <= capacity;
        (is_stored && !is_negated.is_truthy().ok()?)
            .then(|| Memory::new(storage.unbind(), address, bytes, element, None, true))
    }
}
