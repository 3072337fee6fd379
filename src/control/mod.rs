//! The background thread that every gang of this process shares. It never touches payload.

pub(crate) mod clock;
pub(crate) mod process;
mod wakers;

pub(crate) use wakers::{Registration, Wakers};

use crate::{Error, ErrorKind, Result};
use async_executor::{Executor, Task};
use std::sync::{Mutex, MutexGuard, PoisonError};

static EXECUTOR: Executor<'static> = Executor::new();

/// Starts the control thread, unless it runs already.
pub(crate) fn start(operation: &'static str) -> Result<()> {
    static STARTED: Mutex<bool> = Mutex::new(false);
    process::refuse_if_forked(operation)?;
    let mut started = lock(&STARTED);
    if !*started {
        let thread = std::thread::Builder::new().name("rallier-control".into());
        thread
            .spawn(|| async_io::block_on(EXECUTOR.run(clock::run())))
            .map_err(|error| {
                Error::new(
                    ErrorKind::Io,
                    operation,
                    format!("cannot start a thread: {error}"),
                )
            })?;
        process::install_hooks();
        *started = true;
    }
    Ok(())
}

/// Runs `future` on the control thread, until it ends or the task is dropped.
pub(crate) fn spawn<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> Task<T> {
    EXECUTOR.spawn(future)
}

/// Locks `mutex`. A panic in a caller's waker must not turn every later call into a panic.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
