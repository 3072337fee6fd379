//! The library's errors as exceptions.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rallier::{Error, ErrorKind};

pub fn refuse(message: impl Into<String>) -> PyErr {
    PyValueError::new_err(message.into())
}

pub fn exception(py: Python<'_>, error: Error) -> PyErr {
    if matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Config) {
        return refuse(error.to_string());
    }
    let kind = format!("{:?}", error.kind());
    let details = (error.to_string(), kind, error.operation(), error.culprits());
    let class = py
        .import("rallier._errors")
        .and_then(|errors| errors.getattr("GangError"));
    class
        .and_then(|class| class.call1(details))
        .map_or_else(|failed| failed, PyErr::from_value)
}
