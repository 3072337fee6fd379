//! Runs a future on the calling thread, without the GIL, until it ends or Ctrl-C is pressed.

use crate::errors::exception;
use pyo3::prelude::*;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How often Python's signal handlers get to run.
const SLICE: Duration = Duration::from_millis(100);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.unpark();
    }
}

thread_local!(static WAKER: Waker = Arc::new(Unpark(thread::current())).into());

/// Polls with the GIL held. A short call often ends at once, and would notice the time that it
/// takes to release the GIL.
pub fn poll_once<T>(future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    WAKER.with(|waker| future.poll(&mut Context::from_waker(waker)))
}

/// `None` when it is time to run Python's signal handlers.
pub fn poll_for_a_slice<T>(mut future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Option<T> {
    let mut end = None;
    WAKER.with(|waker| {
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(waker)) {
                return Some(output);
            }
            let now = Instant::now();
            let end = *end.get_or_insert(now + SLICE);
            thread::park_timeout(end.checked_duration_since(now)?);
        }
    })
}

/// If a signal handler raises, the future is dropped.
fn block_on<T: Send>(py: Python<'_>, future: impl Future<Output = T> + Send) -> PyResult<T> {
    let mut future = pin!(future);
    loop {
        match py.detach(|| poll_for_a_slice(future.as_mut())) {
            Some(output) => return Ok(output),
            None => py.check_signals()?,
        }
    }
}

/// [`block_on`], for a call into the library.
pub fn call<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = rallier::Result<T>> + Send,
) -> PyResult<T> {
    block_on(py, future)?.map_err(|error| exception(py, error))
}
