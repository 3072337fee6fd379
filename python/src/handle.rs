//! What Python holds of an asynchronous call.

use crate::errors::exception;
use crate::progress::{Task, duration, lock};
use crate::request::{IdleTime, Message};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use rallier::{Error, ErrorKind, Received};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Dropping this does not stop the call.
#[pyclass(frozen, module = "rallier._native")]
pub struct Handle {
    task: Arc<Task>,
    /// For a message: how long a wait for it may go without progress, what it is, and its tag.
    limit: Option<(Duration, Message, u64)>,
    idle: Option<IdleTime>,
}

impl Handle {
    pub fn new(task: Arc<Task>) -> Self {
        Self {
            task,
            limit: None,
            idle: None,
        }
    }

    pub fn limited(self, timeout: Duration, message: Message, tag: u64, idle: IdleTime) -> Self {
        Self {
            limit: Some((timeout, message, tag)),
            idle: Some(idle),
            ..self
        }
    }

    /// Waits for the call, for up to `limit` if there is one.
    pub fn outcome(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<Option<Received>> {
        let own_limit = self.limit.filter(|_| limit.is_none());
        if !self.task.is_finished() {
            let began = Instant::now();
            self.task
                .wait(py, || match (limit, own_limit.zip(self.idle.as_ref())) {
                    (Some(limit), _) => began.elapsed() >= limit,
                    (None, Some(((limit, ..), idle))) => began.elapsed().min(*lock(idle)) >= limit,
                    (None, None) => false,
                })?;
        }
        match (self.task.outcome(), own_limit) {
            (Some(outcome), _) => outcome.clone().map_err(|error| exception(py, error)),
            (None, Some(limit)) => Err(exception(py, timed_out(limit))),
            (None, None) => Err(PyTimeoutError::new_err(
                "the call has not finished, and goes on",
            )),
        }
    }
}

fn timed_out((limit, message, tag): (Duration, Message, u64)) -> Error {
    let (operation, answer, peer) = match message {
        Message::Send { to } | Message::SendRecv { to, .. } => ("send", "receive", Some(to)),
        Message::Recv { from, .. } => ("recv", "send", from),
    };
    let whom = peer.map_or("any rank".into(), |peer| format!("rank {peer}"));
    let text = format!(
        "the timeout has passed: {whom} did not {answer} a message with tag {tag} in {limit:?}"
    );
    Error::new(ErrorKind::Timeout, operation, text).blaming(peer)
}

#[pymethods]
impl Handle {
    fn done(&self) -> bool {
        self.task.is_finished()
    }

    /// Raises the call's error. A receive gives its source and its number of elements.
    #[pyo3(signature = (seconds=None))]
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<(usize, usize)>> {
        let received = self.outcome(py, seconds.map(duration).transpose()?)?;
        Ok(received.map(|received| (received.source, received.len)))
    }

    /// Drops the call, unless it has finished.
    pub fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.task.cancel("the wait for it was given up"));
    }

    /// Has `next_finished` give `token` once the call has finished.
    fn report_as(&self, token: u64) {
        self.task.report_as(token);
    }
}
