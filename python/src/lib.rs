//! `rallier._native`: what the Python package cannot do in Python. None of it is public.

mod blocking;
mod buffer;
mod element;
mod errors;
mod foreign;
mod gang;
mod handle;
mod interrupt;
mod known;
mod memory;
mod notifier;
mod params;
mod pipeline;
mod progress;
mod queue;
mod racing;
mod request;
mod shared;
mod store;

use pyo3::prelude::*;
use std::ffi::OsString;

/// Runs the `rallier` command. `own_command` starts it again.
#[pyfunction]
fn command(py: Python<'_>, own_command: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| rallier_cli::main_embedded(&own_command, arguments))
}

#[pyfunction]
fn backends() -> Vec<String> {
    rallier::backends()
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let names = |names: Vec<&'static str>| pyo3::types::PyTuple::new(module.py(), names);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    let operations = rallier::Operation::ALL.iter().map(|each| each.name());
    module.add("OPERATIONS", names(operations.collect())?)?;
    let reductions = rallier::ReduceOp::ALL.iter().map(|each| each.name());
    module.add("REDUCTIONS", names(reductions.collect())?)?;
    module.add_class::<element::ElementType>()?;
    module.add_class::<gang::Gang>()?;
    module.add_class::<memory::Memory>()?;
    module.add_class::<notifier::Notifier>()?;
    module.add_class::<params::Client>()?;
    module.add_class::<shared::SharedMemory>()?;
    module.add_function(wrap_pyfunction!(known::note_plain, module)?)?;
    module.add_class::<handle::Handle>()?;
    module.add_class::<pipeline::OnnxModel>()?;
    module.add_function(wrap_pyfunction!(pipeline::plan_table, module)?)?;
    module.add_function(wrap_pyfunction!(backends, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(interrupt::count_interrupts, module)?)?;
    module.add_function(wrap_pyfunction!(progress::next_finished, module)?)?;
    module.add_function(wrap_pyfunction!(progress::end_tasks, module)?)?;
    module.add_function(wrap_pyfunction!(progress::stop_reporting, module)?)
}
