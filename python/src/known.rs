//! Takes the usual arrays with no Python code, which would take longer than a small collective.
//!
//! `_arrays.memory` reads every other, and the first of each class and dtype, and explains every
//! refusal. What it has found to be plain numbers, it lists here.

use crate::element::ElementType;
use crate::foreign::{ExchangeApi, Method, dense_buffer};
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
struct Class(Option<TensorClass>);

/// With the methods that every call needs, since looking one up takes as long as calling it.
struct TensorClass {
    api: ExchangeApi,
    storage: Method,
    is_negated: Method,
    storage_start: Method,
    storage_bytes: Method,
}

impl TensorClass {
    fn of(class: &Bound<'_, PyType>, api: ExchangeApi) -> PyResult<Self> {
        let storage = class.py().import("torch")?.getattr("UntypedStorage")?;
        Ok(Self {
            api,
            storage: Method::of(class, "untyped_storage")?,
            is_negated: Method::of(class, "is_neg")?,
            storage_start: Method::of(&storage, "data_ptr")?,
            storage_bytes: Method::of(&storage, "nbytes")?,
        })
    }
}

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
    let (py, class) = (array.py(), array.get_type());
    let api = ExchangeApi::of(&class).filter(|_| is_tensor);
    let tensor = api.map(|api| TensorClass::of(&class, api)).transpose()?;
    if "biuf".contains(element.get().kind) && tensor.is_some() == is_tensor {
        let known = known(py)?;
        (known.classes.bind(py)).set_item(class, Class(tensor))?;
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
        let Some(class) = &class.cast_exact::<Class>().ok()?.get().0 else {
            let (address, bytes, writable) = dense_buffer(array)?;
            let owner = array.clone().unbind();
            return Some(Memory::new(owner, address, bytes, element, None, writable));
        };
        // The tensor itself may be given other memory during the call.
        let storage = class.storage.call(array)?;
        // Python takes far longer to give an unsigned number.
        let number = |method: &Method| Some(method.call(&storage)?.extract::<i64>().ok()? as usize);
        let (start, capacity) = (number(&class.storage_start)?, number(&class.storage_bytes)?);
        let is_negated = class.is_negated.call(array)?;
        let (address, count) = class.api.dense_tensor(array)?;
        let bytes = count.checked_mul(element.bytes)?;
        let is_stored = start != 0 && address.checked_sub(start)?.checked_add(bytes)? <= capacity;
        (is_stored && !is_negated.is_truthy().ok()?)
            .then(|| Memory::new(storage.unbind(), address, bytes, element, None, true))
    }
}
