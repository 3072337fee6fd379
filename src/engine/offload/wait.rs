//! Waits for a backend, which cannot wake anybody.

use super::Delegate;
use crate::engine::Turn;
use crate::runtime::{Sleeper, Waiter, clock};
use crate::sys::{lock, process};
use crate::{Error, ErrorKind, Result, text};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// Each sleep is this part of the wait so far, up to the longest.
const SLEEP_DIVISOR: u32 = 16;
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

pub(super) struct Wait {
    began: Instant,
    /// The count of finished stream-ordered calls, and when it last changed.
    progress: (u64, Duration),
    waiter: Waiter,
    sleeper: Sleeper,
}

impl Wait {
    pub fn new() -> Self {
        Self {
            began: Instant::now(),
            progress: (u64::MAX, clock::now()),
            // The backend's own threads may need this core.
            waiter: Waiter::new(true),
            sleeper: Sleeper::default(),
        }
    }

    /// Has the task polled again in a while. Ready, with an error, once the gang has failed.
    pub fn pause(
        &mut self,
        delegate: &Delegate,
        operation: &'static str,
        cx: &mut Context<'_>,
    ) -> Poll<Error> {
        let (gang, waited) = (&delegate.gang, self.began.elapsed());
        if !self.waiter.give_way(cx) {
            let sleep = (waited / SLEEP_DIVISOR).min(LONGEST_SLEEP);
            self.sleeper.arm(&gang.failure.news, sleep, cx);
            self.check_progress(delegate, operation);
        }
        match gang.failure.stops_waiting() {
            true => Poll::Ready(gang.error(operation)),
            false => Poll::Pending,
        }
    }

    /// Fails the gang if `what` has waited for its timeout, with no call finishing meanwhile.
    pub fn check_progress(&mut self, delegate: &Delegate, what: &str) {
        let (gang, finished) = (&delegate.gang, lock(&delegate.state).finished);
        if self.progress.0 != finished {
            self.progress = (finished, clock::now());
        }
        let waited = clock::since(self.progress.1);
        if waited >= gang.timeout {
            let message = format!(
                "{what} has waited {} for {} on {}, though every rank has made the call: a device \
                 or its network is stuck, or a rank has stopped polling",
                text::seconds(waited),
                delegate.backend.name(),
                gang.members.name(gang.members.rank),
            );
            gang.fail(Error::new(ErrorKind::Timeout, "gang", message));
        }
    }
}

impl Turn<'_> {
    /// Waits until the device has finished the gang's stream-ordered calls, if it has any.
    pub async fn drain(&mut self) -> Result<()> {
        let Some(delegate) = self.gang.delegate.get() else {
            return Ok(());
        };
        process::refuse_if_forked(self.operation)?;
        self.first().await?;
        let is_idle = || delegate.unfinished() == Some(0);
        self.wait_until(delegate, is_idle).await
    }

    /// Waits until the communicator of `delegate` has done what was begun last.
    pub(super) async fn ready(&mut self, delegate: &Delegate) -> Result<()> {
        let is_ready = || delegate.with(|communicator| communicator.is_ready()) == Some(true);
        self.wait_until(delegate, is_ready).await
    }

    async fn wait_until(&mut self, delegate: &Delegate, done: impl Fn() -> bool) -> Result<()> {
        let mut wait = Wait::new();
        let poll = |cx: &mut Context<'_>| {
            self.note_poll();
            match done() {
                true => Poll::Ready(Ok(())),
                false => wait.pause(delegate, self.operation, cx).map(Err),
            }
        };
        std::future::poll_fn(poll).await
    }
}
