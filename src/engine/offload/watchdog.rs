//! The thread that reports on a communicator's calls, and ends it.
//!
//! Nobody polls a stream-ordered call once it is enqueued, and a device waits for a dead peer for
//! ever, so something has to watch. It is not the control thread, because aborting can block.

use super::Delegate;
use super::delegate::failure;
use crate::ErrorKind;
use crate::logging::{info, warn};
use crate::runtime::{Sleeper, clock};
use crate::sys::{lock, process};
use rallier_core::communicator::Communicator;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

/// A backend may notice a death first. Its error waits this long for the news of who died.
const FIRST_CAUSE: Duration = Duration::from_millis(500);
/// How long a gang that is dropped waits for its device, and then for its peers.
const LINGER: Duration = Duration::from_secs(2);
/// How long closing a communicator may take, and how long aborting one is waited for.
const END_LIMIT: Duration = Duration::from_secs(10);
/// How often the device is asked while it has work. A peer's `synchronize` may be waiting for that.
const PAUSE: Duration = Duration::from_micros(500);

/// Waits, when it is dropped, for the watchdog to end the communicator.
pub(crate) struct Leaving<'a>(&'a Delegate);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        self.0.await_end();
    }
}

impl Delegate {
    pub(super) fn start_watchdog(self: Arc<Self>) -> io::Result<()> {
        let thread = std::thread::Builder::new().name("rallier-watchdog".into());
        thread.spawn(move || self.watch()).map(drop)
    }

    fn watch(&self) {
        let mut sleeper = Sleeper::default();
        smol::future::block_on(std::future::poll_fn(|cx| {
            sleeper.arm(&self.gang.failure.news, clock::TICK, cx);
            if self.gang.failure.stops_waiting() {
                return Poll::Ready(());
            }
            self.report_trouble();
            if !self.confirm() {
                std::thread::sleep(PAUSE);
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        }));
        let mut state = lock(&self.state);
        let (communicator, closing) = (state.communicator.take(), state.closing);
        drop(state);
        if let (Some(mut communicator), Some(limit)) = (communicator, closing)
            && let Err(error) = close(&mut *communicator, limit)
        {
            info!(
                "aborting {}, which did not close: {error}",
                self.backend.name()
            );
        }
        lock(&self.state).ended = true;
        self.ending.notify_all();
    }

    fn report_trouble(&self) {
        let (gang, trouble) = (&self.gang, lock(&self.state).trouble.clone());
        if let Some((text, since)) = trouble
            && (gang.members.size() == 1 || clock::since(since) >= FIRST_CAUSE)
            && !(0..gang.members.size()).any(|rank| gang.fail_if_left(rank))
        {
            gang.fail(failure(gang, &*self.backend, &text));
        }
    }

    /// Prepares for this rank to leave the gang. `closed` says that all the members do.
    pub fn leave(&self, closed: bool) -> Leaving<'_> {
        let (gang, deadline) = (&self.gang, Instant::now() + LINGER);
        while !process::is_forked() && !gang.failure.has_failed() {
            if self.confirm() {
                let mut state = lock(&self.state);
                let limit = if closed { END_LIMIT } else { LINGER };
                state.closing = state.trouble.is_none().then_some(limit);
                break;
            } else if Instant::now() >= deadline {
                let what = "dropped the gang before the devices had finished its calls";
                gang.blame(ErrorKind::Cancelled, gang.members.rank, what);
            }
            std::thread::sleep(PAUSE);
        }
        Leaving(self)
    }

    /// Blocks until the communicator of a gang that has failed, or been left, is gone.
    pub(super) fn await_end(&self) {
        if process::is_forked() {
            return;
        }
        let state = lock(&self.state);
        let limit = state.closing.unwrap_or_default() + END_LIMIT;
        let waited = (self.ending).wait_timeout_while(state, limit, |state| !state.ended);
        if waited.is_ok_and(|(_, outcome)| outcome.timed_out()) {
            let name = self.backend.name();
            warn!("{name} has not ended after {limit:?}, and may still use the device's memory");
        }
    }
}

fn close(communicator: &mut dyn Communicator, limit: Duration) -> io::Result<()> {
    let deadline = Instant::now() + limit;
    communicator.close()?;
    while !communicator.is_ready()? {
        if Instant::now() >= deadline {
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(PAUSE);
    }
    Ok(())
}
