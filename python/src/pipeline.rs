//! The splitter, for `rallier.pipeline`.

use crate::errors::exception;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use rallier::pipeline::onnx::{Measurements, Model};
use rallier::pipeline::{Balance, Plan, SplitOptions};
use rallier::{ErrorKind, Result};
use std::ffi::OsString;
use std::path::PathBuf;

#[pyclass(frozen)]
pub struct OnnxModel(Model);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    labels: Vec<(String, usize)>,
    dims: Vec<(String, u64)>,
    by_parameters: bool,
    bandwidth: Option<u64>,
    speeds: Vec<f64>,
    memory: Vec<u64>,
}

#[pymethods]
impl OnnxModel {
    #[new]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        detached(py, || Model::open(path).map(Self))
    }

    /// Each node's name, and those of its outputs.
    fn nodes(&self, py: Python<'_>) -> PyResult<Vec<(String, Vec<String>)>> {
        let nodes = detached(py, || self.0.graph())?.nodes.into_iter();
        let names = nodes.map(|node| {
            (
                node.name,
                node.outputs.into_iter().map(|v| v.name).collect(),
            )
        });
        Ok(names.collect())
    }

    fn write_numbered(&self, py: Python<'_>, folder: PathBuf) -> PyResult<OsString> {
        detached(py, || self.0.write_numbered(folder).map(Into::into))
    }

    /// Returns the plan as JSON.
    fn split(
        &self,
        py: Python<'_>,
        out: PathBuf,
        stages: usize,
        measurements: Option<String>,
        options: Options,
    ) -> PyResult<String> {
        let mut chosen = SplitOptions::stages(stages)
            .speeds(options.speeds)
            .memory_limits(options.memory);
        if options.by_parameters {
            chosen = chosen.balance(Balance::ParameterBytes);
        }
        if let Some(bandwidth) = options.bandwidth {
            chosen = chosen.bandwidth(bandwidth);
        }
        for (prefix, stage) in options.labels {
            chosen = chosen.label(prefix, stage);
        }
        detached(py, || {
            let mut model = self.0.clone();
            for (name, length) in &options.dims {
                model = model.dim(name, *length)?;
            }
            if let Some(text) = measurements {
                model = model.measured(Measurements::from_json(&text)?);
            }
            Ok(model.split_into(out, &chosen)?.to_json())
        })
    }
}

/// Checks the text of a `plan.json`, and returns the plan as a table.
#[pyfunction]
pub fn plan_table(py: Python<'_>, text: &str) -> PyResult<String> {
    detached(py, || Ok(Plan::from_json(text)?.to_string()))
}

fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(|error| match error.kind() {
        ErrorKind::Io => PyOSError::new_err(error.to_string()),
        _ => exception(py, error),
    })
}
