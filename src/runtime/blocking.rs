//! Work that blocks, on a thread of its own.
//!
//! A pool such as `smol::unblock` would queue it for ever when no thread can be started.

use crate::sys::{limits::Limit, lock};
use futures::channel::oneshot;
use smol::Timer;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Earlier work may be just ending, and its thread with it.
const ATTEMPTS: usize = 40;
const PAUSE: Duration = Duration::from_millis(5);

/// Runs `work`. Without a thread for it, the error holds [`Limit::Threads`].
pub(crate) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, outcome) = oneshot::channel();
    let task = Arc::new(Mutex::new(Some(move || drop(sender.send(work())))));
    for _ in 0..ATTEMPTS {
        let (thread, task) = (std::thread::Builder::new(), task.clone());
        let run = move || lock(&task).take().map(|task| task());
        if thread.name("rallier-blocking".into()).spawn(run).is_ok() {
            let panicked = |_| Err(io::Error::other("its thread panicked"));
            return outcome.await.unwrap_or_else(panicked);
        }
        Timer::after(PAUSE).await;
    }
    Err(io::Error::other(Limit::Threads))
}
