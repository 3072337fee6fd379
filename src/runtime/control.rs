//! The control thread, which every gang of this process shares. It never touches payload.

use super::{LazyThread, clock, wait};
use crate::Result;
use crate::sys::{process, quota::Quota};
use smol::{Executor, Task, future};
use std::sync::atomic::Ordering::Relaxed;

static EXECUTOR: Executor<'static> = Executor::new();
static THREAD: LazyThread = LazyThread::new("rallier-control");

/// Starts the control thread, unless it runs already.
pub(crate) fn start(operation: &'static str) -> Result<()> {
    // Not `smol::block_on`: while that runs, the reactor's own thread pauses after every event.
    if THREAD.start(operation, || future::block_on(EXECUTOR.run(clock::run())))? {
        process::install_hooks();
        wait::HAS_QUOTA.store(Quota::of_this_process().is_some(), Relaxed);
    }
    Ok(())
}

/// Runs `future` on the control thread, until it ends or the task is dropped.
pub(crate) fn spawn<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> Task<T> {
    EXECUTOR.spawn(future)
}
