//! Collectives run in the order in which they were called, whatever order they are polled in.

use super::Inner;
use super::pending::Run;
use crate::control::{self, Registration, clock};
use crate::{ErrorKind, Result};
use rallier_core::Call;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll};
use std::time::Duration;

/// How long a call is awaited behind one that nobody polls, unless the timeout is shorter.
const GRACE: Duration = Duration::from_secs(10);
/// A longer gap between a waiting call's own polls is its executor's doing.
const LONGEST_GAP: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Order {
    tickets: AtomicU64,
    serving: AtomicU64,
    /// Changes while the first call is being polled. Asleep, that call is woken by every tick.
    polls: AtomicU64,
}

/// A place in the order. Its holder may run any number of calls before it finishes.
pub(super) struct Turn<'a> {
    pub gang: &'a Inner,
    pub operation: &'static str,
    ticket: u64,
    finished: bool,
    queued: Option<Box<Queued>>,
}

#[derive(Default)]
struct Queued {
    registration: Registration,
    /// The order's `serving` and `polls`, and the time, when it last looked.
    seen: (u64, u64),
    looked: Duration,
    neglected: Duration,
}

impl<'a> Turn<'a> {
    #[inline]
    pub fn take(gang: &'a Inner, operation: &'static str) -> Self {
        let ticket = gang.order.tickets.fetch_add(1, SeqCst);
        Self {
            gang,
            operation,
            ticket,
            finished: false,
            queued: None,
        }
    }

    #[inline]
    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Ready when all earlier calls have finished, or the gang has failed.
    #[inline]
    pub fn poll_first(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.gang.order.serving.load(SeqCst) == self.ticket {
            return Poll::Ready(Ok(()));
        }
        self.poll_queued(cx)
    }

    #[cold]
    fn poll_queued(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let (gang, order) = (&self.gang.membership, &self.gang.order);
        control::start(self.operation)?;
        let queued = self.queued.get_or_insert_default();
        gang.wakers.register(cx.waker(), &mut queued.registration);
        let seen = (order.serving.load(SeqCst), order.polls.load(Relaxed));
        if seen.0 == self.ticket {
            return Poll::Ready(Ok(()));
        }
        let gap = clock::now() - std::mem::replace(&mut queued.looked, clock::now());
        queued.neglected = match std::mem::replace(&mut queued.seen, seen) == seen {
            true => queued.neglected + gap.min(LONGEST_GAP),
            false => Duration::ZERO,
        };
        if queued.neglected > GRACE.min(gang.timeout) + LONGEST_GAP {
            let what = format!(
                "awaits its {} behind an earlier call that nobody polls: await collectives in the \
                 order in which they were made, or together",
                self.operation
            );
            gang.fail(gang.blame(ErrorKind::OutOfOrder, gang.rank, &what));
        }
        match gang.is_alarmed() && gang.stops_start(true) {
            true => Poll::Ready(Err(gang.error(self.operation))),
            false => Poll::Pending,
        }
    }

    /// Shows the calls behind that this one is being polled.
    #[inline]
    pub fn note_poll(&self) {
        let polls = &self.gang.order.polls;
        polls.store(polls.load(Relaxed) + 1, Relaxed);
    }

    /// Waits until all earlier calls have finished.
    pub async fn first(&mut self) -> Result<()> {
        std::future::poll_fn(|cx| self.poll_first(cx)).await
    }

    /// Runs one call.
    pub async fn run(&mut self, call: Call<'_>) -> Result<()> {
        let mut run = Run::new(call);
        std::future::poll_fn(|cx| run.poll(self, cx)).await
    }

    /// Lets the next call run. A call that is not first ends only with the gang, or with an
    /// error that has waited for its turn.
    #[inline]
    pub fn finish<T>(&mut self, outcome: Result<T>) -> Result<T> {
        self.finished = true;
        let order = &self.gang.order;
        if order.serving.load(Relaxed) == self.ticket {
            order.serving.store(self.ticket + 1, SeqCst);
            if order.tickets.load(SeqCst) != self.ticket + 1 {
                self.gang.membership.wakers.wake_all();
            }
        }
        outcome
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.finished {
            self.gang.abandon(self.operation);
        }
    }
}
