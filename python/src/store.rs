//! A store that is written in Python.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rallier::{Error, ErrorKind, Result};

/// An object with `set(key, value)` and `get(key)`, which never waits.
pub struct PythonStore {
    pub store: Py<PyAny>,
    pub host: Option<String>,
}

fn failure(error: PyErr) -> Error {
    Error::new(
        ErrorKind::Rendezvous,
        "rendezvous",
        format!("the store failed: {error}"),
    )
}

#[rallier::async_trait]
impl rallier::Store for PythonStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let set = |py: Python<'_>| {
            self.store
                .call_method1(py, "set", (key, PyBytes::new(py, value)))
        };
        Python::attach(set).map(drop).map_err(failure)
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let get = |py: Python<'_>| self.store.call_method1(py, "get", (key,))?.extract(py);
        Python::attach(get).map_err(failure)
    }

    fn host(&self) -> Option<String> {
        self.host.clone()
    }
}
