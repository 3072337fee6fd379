//! One call's place in its gang's order.

use super::Engine;
use super::race::{self, this_thread};
use super::rare::Rare;
use super::run::Run;
use crate::runtime::{clock, control};
use crate::{ErrorKind, Result};
use rallier_core::Call;
use std::task::{Context, Poll};
use std::time::Duration;

/// How long a call is awaited behind one that nobody polls, unless the timeout is shorter.
const GRACE: Duration = Duration::from_secs(10);
/// A longer gap between a queued call's own polls is its executor's doing.
const LONGEST_GAP: Duration = clock::LONGEST_GAP.saturating_mul(2);

/// A place in the order. Its holder may run any number of calls before it finishes.
pub(crate) struct Turn<'a> {
    pub gang: &'a Engine,
    pub operation: &'static str,
    pub(super) place: Place,
}

/// All that a turn knows apart from its gang, so that it can be kept between polls.
#[derive(Default)]
pub(crate) struct Place {
    pub(super) ticket: u64,
    /// What the caller set on a [`Sequence`](super::Sequence).
    pub(super) options: Rare<CallOptions>,
    pub(super) shape: Shape,
    /// The thread that made the call, and the task that waits in it, or zero.
    thread: usize,
    task: usize,
    pub(super) is_open: bool,
    queued: Rare<Queued>,
}

#[derive(Default)]
pub(super) struct CallOptions {
    pub label: Option<u64>,
    pub element_type: Option<String>,
    pub timeout: Option<Duration>,
    /// Whether its handle looks for races in its place.
    pub is_watched: bool,
}

/// Which other calls this one could be taken for, if ranks made them in different orders.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Shape {
    /// It is worked out only if the call has to wait.
    #[default]
    Unknown,
    /// None: it has a label, or moves nothing.
    Unique,
    /// Those with the same digest.
    Digest(u32),
}

#[derive(Default)]
struct Queued {
    /// The order's activity, and the time, when it last looked.
    seen: (u64, u64),
    looked: Duration,
    neglected: Duration,
}

impl<'a> Turn<'a> {
    #[inline]
    pub fn take(gang: &'a Engine, operation: &'static str) -> Self {
        let place = Place {
            ticket: gang.order.draw(),
            thread: this_thread(),
            is_open: true,
            ..Place::default()
        };
        Self::resume(gang, operation, place)
    }

    /// Goes on with a turn that was suspended.
    #[inline]
    pub fn resume(gang: &'a Engine, operation: &'static str, place: Place) -> Self {
        Self {
            gang,
            operation,
            place,
        }
    }

    /// Keeps the place, without borrowing the gang.
    pub fn suspend(mut self) -> Place {
        std::mem::take(&mut self.place)
    }

    #[inline]
    pub fn is_finished(&self) -> bool {
        !self.place.is_open
    }

    /// Ready when all earlier calls have finished, or the gang has failed.
    #[inline]
    pub fn poll_first(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.gang.order.is_serving(self.place.ticket) {
            return Poll::Ready(Ok(()));
        }
        self.poll_queued(cx)
    }

    #[cold]
    fn poll_queued(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let (health, order) = (&self.gang.health, &self.gang.order);
        control::start(self.operation)?;
        let queued = self.place.queued.get_or_insert_default();
        order.enqueue(self.place.ticket, cx.waker(), health);
        let seen = order.activity();
        if seen.0 == self.place.ticket {
            return Poll::Ready(Ok(()));
        }
        let gap = clock::now() - std::mem::replace(&mut queued.looked, clock::now());
        queued.neglected = match std::mem::replace(&mut queued.seen, seen) == seen {
            true => queued.neglected + gap.min(LONGEST_GAP),
            false => Duration::ZERO,
        };
        if queued.neglected > GRACE.min(health.timeout) + LONGEST_GAP {
            let what = format!(
                "awaits its {} behind an earlier call that nobody polls: await collectives in the \
                 order in which they were made, or together",
                self.operation
            );
            health.blame(ErrorKind::OutOfOrder, self.gang.rank(), &what);
        }
        match health.failure.stops_start(true) {
            true => Poll::Ready(Err(health.error(self.operation))),
            false => Poll::Pending,
        }
    }

    /// Shows the calls behind that this one is being polled.
    #[inline]
    pub fn note_poll(&self) {
        self.gang.order.note_poll();
    }

    /// Fails the gang if another caller waits in a call that this one could be taken for. Their
    /// order is then up to the scheduler, and may differ from rank to rank.
    pub(super) fn check_for_race(&mut self, cx: &Context<'_>) -> Result<()> {
        let Shape::Digest(shape) = self.place.shape else {
            return Ok(());
        };
        // One that polls with no waker does not wait, and has the address zero.
        let task = cx.waker().data().addr();
        let is_new = std::mem::replace(&mut self.place.task, task) != task;
        match is_new
            && (self.gang.order).note_waiting((shape, self.place.thread, self.place.ticket), task)
        {
            true => Err(race::fail(&self.gang.health, self.operation)),
            false => Ok(()),
        }
    }

    /// Waits until all earlier calls have finished.
    pub async fn first(&mut self) -> Result<()> {
        std::future::poll_fn(|cx| {
            let outcome = self.poll_first(cx);
            if outcome.is_pending() {
                self.check_for_race(cx)?;
            }
            outcome
        })
        .await
    }

    /// Runs one call.
    pub async fn run(&mut self, call: Call<'_>) -> Result<()> {
        let (mut call, mut run) = (self.apply_options(call), Run::default());
        run.timeout = self.timeout();
        std::future::poll_fn(|cx| run.poll(&mut call, self, cx)).await
    }

    /// `call`, with the label and the element type that the caller gave.
    pub fn apply_options<'b>(&self, mut call: Call<'b>) -> Call<'b> {
        let Some(options) = &*self.place.options else {
            return call;
        };
        if let Some(label) = options.label {
            call = call.label(label);
        }
        match &options.element_type {
            Some(name) => call.element_type(name),
            None => call,
        }
    }

    /// The timeout that the caller gave, in place of the gang's.
    pub fn timeout(&self) -> Option<Duration> {
        self.place.options.as_ref()?.timeout
    }

    /// Lets the next call run. A call that is not first ends only with the gang, or with an
    /// error that has waited for its turn.
    #[inline(always)]
    pub fn finish<T>(&mut self, outcome: Result<T>) -> Result<T> {
        self.place.is_open = false;
        if outcome.is_err() {
            self.end_loan();
        }
        if self.place.task != 0 || self.place.queued.is_some() {
            self.stop_waiting();
        }
        self.gang.order.advance(self.place.ticket);
        outcome
    }

    #[cold]
    #[inline(never)]
    fn abandon(&self) {
        self.gang.health.abandon(self.operation);
        self.end_loan();
    }

    #[cold]
    fn end_loan(&self) {
        if self.gang.order.is_serving(self.place.ticket) {
            self.gang.end_loan();
        }
    }

    #[cold]
    fn stop_waiting(&mut self) {
        if let Shape::Digest(shape) = self.place.shape {
            (self.gang.order).note_waiting((shape, self.place.thread, self.place.ticket), 0);
        }
        if self.place.queued.is_some() {
            self.gang.order.dequeue(self.place.ticket);
        }
    }
}

impl Drop for Turn<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.place.is_open {
            self.abandon();
        }
    }
}
