//! What Python holds of an asynchronous call.

use crate::buffer::Buffer;
use crate::errors::exception;
use crate::memory::Memory;
use crate::progress::{Task, duration, lock, report};
use crate::request::{Message, SharedState};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use rallier::{Error, ErrorKind, Received};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Dropping this does not stop the call.
#[pyclass(frozen, module = "rallier._native")]
pub struct Handle {
    pub task: Arc<Task>,
    message: Option<SharedState>,
    limit: Option<Limit>,
}

/// How long a wait for a message may go without progress, what it is, and its tag.
type Limit = (Duration, Message, u64);

impl Handle {
    pub fn new(task: Arc<Task>) -> Self {
        Self {
            task,
            message: None,
            limit: None,
        }
    }

    pub fn of_message(task: Arc<Task>, state: SharedState, limit: Option<Limit>) -> Self {
        let message = Some(state);
        Self {
            task,
            message,
            limit,
        }
    }

    /// What is left of its own limit, after a wait of this long.
    fn left_after(&self, waited: Duration) -> Option<Duration> {
        let ((limit, ..), state) = self.limit.zip(self.message.as_ref())?;
        Some(limit.saturating_sub(waited.min(lock(state).idle)))
    }

    /// Waits for the call, for up to `limit` if there is one.
    pub fn outcome(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<Option<Received>> {
        let own_limit = self.limit.filter(|_| limit.is_none());
        if !self.task.is_finished() {
            let began = Instant::now();
            self.task.wait(py, || match limit {
                Some(limit) => began.elapsed() >= limit,
                None => self.left_after(began.elapsed()) == Some(Duration::ZERO),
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

fn timed_out((limit, message, tag): Limit) -> Error {
    let (operation, answer, peer) = match message {
        Message::Send { to } | Message::SendRecv { to, .. } => ("send", "receive", Some(to)),
        Message::Recv { from, .. } => ("recv", "send", from),
    };
    let whom = peer.map_or("any rank".into(), |peer| format!("rank {peer}"));
    let text = format!(
        "timed out, as the timeout has passed: {whom} did not {answer} a message with tag {tag} in {limit:?}"
    );
    Error::new(ErrorKind::Timeout, operation, text).blaming(peer)
}

#[pymethods]
impl Handle {
    fn done(&self) -> bool {
        self.task.is_finished_after_poll()
    }

    /// Raises the call's error. A receive gives its source and its number of elements.
    #[pyo3(signature = (seconds=None))]
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<(usize, usize)>> {
        let received = self.outcome(py, seconds.map(duration).transpose()?)?;
        if let Some(state) = &self.message {
            lock(state).receipt = None;
        }
        Ok(received.map(|received| (received.source, received.len)))
    }

    /// The seconds for which a wait that has taken `waited` may go on, if there is a limit. Raises
    /// what `wait` does once there are none.
    fn time_left(&self, py: Python<'_>, waited: f64) -> PyResult<Option<f64>> {
        // Only a poll brings its idle time up to date.
        let has_finished = waited > 0.0 && self.task.wait(py, || true)?;
        match (self.left_after(duration(waited)?), self.limit) {
            (Some(Duration::ZERO), Some(limit)) if !has_finished => {
                Err(exception(py, timed_out(limit)))
            }
            (left, _) => Ok(left.map(|left| left.as_secs_f64())),
        }
    }

    /// What a receive with no array has taken. It is given only once.
    fn take_bytes(&self) -> Vec<u8> {
        (self.message.as_ref()).map_or(Vec::new(), |state| std::mem::take(&mut lock(state).bytes))
    }

    /// Drops a receive if that loses nothing, and says whether it did.
    fn withdraw(&self, py: Python<'_>) -> bool {
        let may = || (self.message.as_ref()).is_some_and(|state| lock(state).can_withdraw);
        py.detach(|| self.task.cancel_if("the receive was cancelled", may))
    }

    /// Queues the message of a finished receive again, unless a wait has given its result, and says
    /// whether it did. `array` is the one that it received into, if it had one.
    fn give_back(&self, array: Option<Py<Memory>>) -> PyResult<bool> {
        let has_message = matches!(self.task.outcome(), Some(Ok(_)));
        let state = self.message.as_ref().filter(|_| has_message);
        let Some(receipt) = state.and_then(|state| lock(state).receipt.take()) else {
            return Ok(false);
        };
        let Some(array) = array else {
            return Ok(receipt.give_back(&self.take_bytes()));
        };
        let mut buffer = Buffer::unpacked(array, &[])?;
        buffer.pack();
        Ok(receipt.give_back(buffer.slice::<u8>()))
    }

    /// Drops the call, unless it has finished.
    pub fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.task.cancel("the wait for it was given up"));
    }

    /// Has `next_finished` give `token` once the call has finished.
    fn report_as(&self, token: u64) {
        self.task.on_finish(move || report(token));
    }
}
