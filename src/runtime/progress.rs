//! The progress thread, which moves the calls that no caller is polling.

use super::{LazyThread, control};
use crate::Result;
use smol::{Executor, Task, future};
use std::cell::Cell;

static URGENT: Executor<'static> = Executor::new();
static BULK: Executor<'static> = Executor::new();
static THREAD: LazyThread = LazyThread::new("rallier-progress");

thread_local!(static IS_THIS_THREAD: Cell<bool> = const { Cell::new(false) });
thread_local!(static IS_IN_FIRST_POLL: Cell<bool> = const { Cell::new(false) });

/// Runs `future` on the progress thread, until it ends or the task is dropped. Tasks that are
/// `urgent` are polled before the others.
pub(crate) fn spawn<T: Send + 'static>(
    operation: &'static str,
    urgent: bool,
    future: impl Future<Output = T> + Send + 'static,
) -> Result<Task<T>> {
    start(operation)?;
    Ok(if urgent { &URGENT } else { &BULK }.spawn(future))
}

/// Starts the thread, unless it runs already.
pub(crate) fn start(operation: &'static str) -> Result<()> {
    control::start(operation)?;
    THREAD.start(operation, run).map(drop)
}

pub(crate) fn is_this_thread() -> bool {
    IS_THIS_THREAD.get()
}

/// Runs the first poll of a task, which its caller's thread makes.
pub(crate) fn first_poll<T>(poll: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_IN_FIRST_POLL.set(self.0);
        }
    }
    let _restore = Restore(IS_IN_FIRST_POLL.replace(true));
    poll()
}

pub(crate) fn is_in_first_poll() -> bool {
    IS_IN_FIRST_POLL.get()
}

/// Whether the caller is a task of the progress thread, even one in its first poll.
pub(crate) fn is_in_task() -> bool {
    is_this_thread() || is_in_first_poll()
}

fn run() {
    IS_THIS_THREAD.set(true);
    future::block_on(async {
        loop {
            future::or(URGENT.tick(), BULK.tick()).await;
        }
    });
}
