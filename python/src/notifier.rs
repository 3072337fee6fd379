//! Tells an event loop which calls have finished, with no need for the GIL.

use crate::handle::Handle;
use crate::progress::lock;
use pyo3::prelude::*;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex};

#[pyclass(frozen, module = "rallier._native")]
pub struct Notifier(Arc<Mutex<Finished>>);

/// The pipe holds one byte while there are tokens, so neither end ever blocks.
struct Finished {
    tokens: Vec<u64>,
    pipe: (PipeReader, PipeWriter),
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> PyResult<Self> {
        let (tokens, pipe) = (Vec::new(), std::io::pipe()?);
        Ok(Self(Arc::new(Mutex::new(Finished { tokens, pipe }))))
    }

    /// It is readable while `take` has something to give.
    fn fileno(&self) -> RawFd {
        lock(&self.0).pipe.0.as_raw_fd()
    }

    /// Has `take` give `token` once the call has finished.
    fn watch(&self, handle: &Handle, token: u64) {
        let finished = Arc::downgrade(&self.0);
        handle.task.on_finish(move || {
            if let Some(finished) = finished.upgrade() {
                let Finished { tokens, pipe } = &mut *lock(&finished);
                if tokens.is_empty() {
                    // The pipe is empty, and its other end is open.
                    let _ = pipe.1.write_all(&[0]);
                }
                tokens.push(token);
            }
        });
    }

    fn take(&self) -> PyResult<Vec<u64>> {
        let Finished { tokens, pipe } = &mut *lock(&self.0);
        if !tokens.is_empty() {
            pipe.0.read_exact(&mut [0])?;
        }
        Ok(std::mem::take(tokens))
    }
}
