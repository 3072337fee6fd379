//! How a gang's calls are run: on the calling thread, or as tasks.

use super::{EAGER_BYTES, Gang};
use crate::blocking::poll_for_a_slice;
use crate::errors::{exception, refuse};
use crate::handle::Handle;
use crate::progress::{Call, Task, duration, lock};
use crate::racing::Shape;
use crate::request::{Arrays, Collective, Request};
use pyo3::prelude::*;
use rallier::{Received, ReduceOp};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

impl Gang {
    pub(super) fn timeout_or_default(&self, seconds: Option<f64>) -> PyResult<Duration> {
        seconds.map_or_else(|| Ok(*lock(&self.timeout)), duration)
    }

    /// Hands `call` to the progress thread. With `eager`, it is polled once here.
    pub(super) fn start(
        &self,
        py: Python<'_>,
        call: Call,
        kind: Kind,
        eager: bool,
    ) -> PyResult<Arc<Task>> {
        let task = py.detach(move || Task::start(call, &kind.gang, kind.is_receive, eager));
        let task = task.map_err(|error| exception(py, error))?;
        task.register(self.id());
        Ok(task)
    }

    /// Runs `call` on this thread. If a signal handler raises, it is dropped.
    pub(super) fn finish(
        &self,
        py: Python<'_>,
        mut call: Call,
        kind: Kind,
    ) -> PyResult<Option<Received>> {
        if let Some(outcome) = py.detach(|| poll_for_a_slice(call.as_mut())) {
            return outcome.map_err(|error| exception(py, error));
        }
        // As a task it goes on while signal handlers run, which may use this gang too.
        let handle = Handle::new(self.start(py, call, kind, false)?);
        handle.outcome(py, None).inspect_err(|_| handle.cancel(py))
    }

    /// Runs a collective that takes no arrays, in its turn.
    pub(super) fn in_turn<T: Send + 'static, F: Future<Output = rallier::Result<T>> + Send>(
        &self,
        py: Python<'_>,
        shape: Option<Shape>,
        begin: impl FnOnce(rallier::Gang) -> F + Send + 'static,
    ) -> PyResult<T> {
        let (gang, (sender, result)) = (self.get(py)?, std::sync::mpsc::channel());
        let kind = Kind::of(&gang);
        let call = self.queue.push(gang, shape, move |gang| async move {
            let _ = sender.send(begin(gang).await?);
            Ok(None)
        });
        self.finish(py, call.map_err(|error| exception(py, error))?, kind)?;
        result
            .try_recv()
            .map_err(|_| refuse("the call gave nothing"))
    }

    pub(super) fn submit(
        &self,
        py: Python<'_>,
        gang: rallier::Gang,
        (mut collective, arrays): (Collective, Arrays),
        asynchronous: bool,
        timeout: Option<f64>,
    ) -> PyResult<Option<Handle>> {
        if let Some(first) = arrays.0.iter().chain(&arrays.1).next()
            && collective.operation.reduces()
        {
            collective.op = reduction_for(first.get().kind, collective.op)?;
        }
        let request = Request::new(arrays, self.timeout_or_default(timeout)?)?;
        let (shape, kind) = (request.shape(&collective), Kind::of(&gang));
        let eager = request.bytes() <= EAGER_BYTES;
        let begin = move |gang| request.collective(gang, collective);
        let call = self.queue.push(gang, shape, begin);
        let call = call.map_err(|error| exception(py, error))?;
        self.started.fetch_add(1, Relaxed);
        match asynchronous {
            true => Ok(Some(Handle::new(self.start(py, call, kind, eager)?))),
            false => self.finish(py, call, kind).map(|_| None),
        }
    }
}

/// What the progress thread needs to know of a call.
pub(super) struct Kind {
    pub is_receive: bool,
    pub gang: rallier::Gang,
}

impl Kind {
    pub(super) fn of(gang: &rallier::Gang) -> Self {
        Self {
            is_receive: false,
            gang: gang.clone(),
        }
    }
}

/// The reduction that gives `op`'s meaning on items of this [`Memory::kind`].
fn reduction_for(kind: char, op: ReduceOp) -> PyResult<ReduceOp> {
    use ReduceOp::*;
    match (kind, op) {
        ('b', Sum | Max) => Ok(Max),
        ('b', Product | Min) => Ok(Min),
        ('b', Mean) => Err(refuse("booleans have no mean: convert them to numbers")),
        ('c', Sum | Mean) => Ok(op),
        ('c', _) => Err(refuse(format!(
            "complex numbers take Sum and Mean, not {op}"
        ))),
        ('V', _) => Err(refuse(
            "elements of this type can be moved, but not reduced",
        )),
        _ => Ok(op),
    }
}
