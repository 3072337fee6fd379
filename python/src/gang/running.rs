//! How a gang's calls are run: on the calling thread, or as tasks.

use super::{EAGER_BYTES, Gang};
use crate::blocking::{poll_for_a_slice, poll_once};
use crate::errors::{exception, refuse};
use crate::handle::Handle;
use crate::progress::{Call, Outcome, Task, duration, lock};
use crate::racing::Shape;
use crate::request::{Arrays, Collective, Message, Request, SharedState};
use pyo3::prelude::*;
use rallier::{Operation, Received, ReduceOp, Sequence};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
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

    /// Runs a collective on objects, in its turn. `begin` gives it the options that it is given.
    pub(super) fn on_objects<T: Send + 'static, F: Future<Output = rallier::Result<T>> + Send>(
        &self,
        py: Python<'_>,
        (operation, root): (&'static str, usize),
        (label, timeout): (Option<u64>, Option<f64>),
        begin: impl FnOnce(rallier::Gang, CallOptions) -> F + Send + 'static,
    ) -> PyResult<T> {
        let shape = label.is_none().then(|| Shape::new(operation, root));
        let timeout = self.timeout_or_default(timeout)?;
        self.in_turn(py, shape, move |gang| {
            begin(gang, CallOptions { label, timeout })
        })
    }

    /// Starts a message. With no `timeout` of its own, its time counts only while it is waited for.
    pub(super) fn start_watched<F: Future<Output = Outcome> + Send + 'static>(
        &self,
        py: Python<'_>,
        (what, tag): (Message, u64),
        timeout: Option<f64>,
        begin: impl FnOnce(rallier::Gang, Duration, SharedState) -> PyResult<F>,
    ) -> PyResult<Handle> {
        let (gang, state) = (self.get(py)?, SharedState::default());
        let kind = Kind {
            is_receive: matches!(what, Message::Recv { .. }),
            ..Kind::of(&gang)
        };
        let own = timeout.map(duration).transpose()?;
        let call = begin(gang, own.unwrap_or(Duration::MAX), state.clone())?;
        let task = self.start(py, self.queue.noting_failure(call), kind, true)?;
        let limit = own.is_none().then(|| (*lock(&self.timeout), what, tag));
        Ok(Handle::of_message(task, state, limit))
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
            collective.op = reduction_for(first.get().kind, collective.op, collective.operation)?;
        }
        let request = Request::new(arrays, self.timeout_or_default(timeout)?)?;
        let (shape, kind) = (request.shape(&collective), Kind::of(&gang));
        let eager = request.bytes() <= EAGER_BYTES;
        let begin = move |gang| request.collective(gang, collective);
        let call = self.queue.push(gang, shape, begin);
        let mut call = call.map_err(|error| exception(py, error))?;
        self.started.fetch_add(1, Relaxed);
        if asynchronous {
            return Ok(Some(Handle::new(self.start(py, call, kind, eager)?)));
        }
        if eager && let Poll::Ready(outcome) = poll_once(call.as_mut()) {
            return outcome.map(|_| None).map_err(|error| exception(py, error));
        }
        self.finish(py, call, kind).map(|_| None)
    }
}

pub(super) struct CallOptions {
    label: Option<u64>,
    timeout: Duration,
}

impl CallOptions {
    pub(super) fn apply<F>(self, call: Sequence<'_, F>) -> Sequence<'_, F> {
        (self.label.into_iter()).fold(call.timeout(self.timeout), Sequence::label)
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
fn reduction_for(kind: char, op: ReduceOp, operation: Operation) -> PyResult<ReduceOp> {
    use ReduceOp::*;
    match (kind, op) {
        ('b', Sum | Max) => Ok(Max),
        // The others would give rank 0 a byte of all ones.
        ('b', Product | Min | BitAnd) if operation == Operation::ExclusiveScan => Ok(Product),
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
