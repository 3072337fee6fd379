//! Waits for a backend, which cannot wake anybody.

use super::Delegate;
use crate::engine::Turn;
use crate::runtime::{Sleeper, Waiter, clock};
use crate::sys::{lock, process};
use crate::{Error, Result};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// Each sleep is this part of the wait so far, up to the longest.
const SLEEP_DIVISOR: u32 = 16;
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

pub(super) struct Wait {
    timeout: Duration,
    /// When it began, or the backend last made progress.
    since: Instant,
    since_on_clock: Duration,
    waiter: Waiter,
    sleeper: Sleeper,
}

impl Wait {
    /// One that fails the gang after `timeout` without progress.
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            since: Instant::now(),
            since_on_clock: clock::now(),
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
        let (gang, progressed) = (&delegate.gang, lock(&delegate.state).progressed);
        if progressed > self.since {
            (self.since, self.since_on_clock) = (progressed, clock::now());
            self.waiter.reset();
        }
        if !self.waiter.give_way(cx) {
            let sleep = (self.since.elapsed() / SLEEP_DIVISOR).min(LONGEST_SLEEP);
            self.sleeper.arm(&gang.failure.news, sleep, cx);
            let waited = clock::since(self.since_on_clock);
            if waited >= self.timeout {
                gang.fail(delegate.overdue(operation, waited));
            }
        }
        match gang.failure.stops_waiting() {
            true => Poll::Ready(gang.error(operation)),
            false => Poll::Pending,
        }
    }
}

impl Turn<'_> {
    /// Waits until the gang's stream-ordered calls are confirmed, if it has any.
    pub async fn drain(&mut self) -> Result<()> {
        let Some(delegate) = self.gang.delegate.get() else {
            return Ok(());
        };
        process::refuse_if_forked(self.operation)?;
        self.first().await?;
        // Each of those calls has its own timeout.
        (self.wait_until(delegate, Duration::MAX, || delegate.confirm())).await
    }

    /// Waits until the communicator of `delegate` has done what was begun last.
    pub(super) async fn ready(&mut self, delegate: &Delegate, timeout: Duration) -> Result<()> {
        let is_ready = || delegate.with(|communicator| communicator.is_ready()) == Some(true);
        self.wait_until(delegate, timeout, is_ready).await
    }

    pub(super) async fn wait_until(
        &mut self,
        delegate: &Delegate,
        timeout: Duration,
        mut done: impl FnMut() -> bool,
    ) -> Result<()> {
        let mut wait = Wait::new(timeout);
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
