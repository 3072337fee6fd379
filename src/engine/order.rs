//! Collectives run in the order in which they were called, whatever order they are polled in.

use super::turn::CallOptions;
use crate::health::GangHealth;
use crate::runtime::{Sleeper, clock, control};
use crate::sys::lock;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

/// How often the queue is looked after. The running call is polled several times as often.
const PERIOD: std::time::Duration = clock::LONGEST_GAP;

/// Each call draws a ticket, and runs when that is served.
#[derive(Default)]
pub(super) struct Order {
    tickets: AtomicU64,
    serving: AtomicU64,
    /// Changes while the running call is being polled.
    polls: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The calls that sleep until their turn.
    queued: BTreeMap<u64, Waker>,
    is_watched: bool,
    /// The task that waits in each call that could be taken for another.
    waiting: BTreeMap<Waiting, usize>,
    /// What was set on calls of several steps, until they are polled.
    options: BTreeMap<u64, CallOptions>,
}

/// A call, by its shape, the thread that made it and its ticket.
pub(super) type Waiting = (u32, usize, u64);

impl Order {
    #[inline]
    pub fn draw(&self) -> u64 {
        self.tickets.fetch_add(1, SeqCst)
    }

    #[inline]
    pub fn next_ticket(&self) -> u64 {
        self.tickets.load(SeqCst)
    }

    #[inline]
    pub fn is_serving(&self, ticket: u64) -> bool {
        self.serving.load(SeqCst) == ticket
    }

    /// Whether calls were made after that of `ticket`.
    #[inline]
    pub fn has_later(&self, ticket: u64) -> bool {
        self.tickets.load(SeqCst) != ticket + 1
    }

    /// Shows the calls behind that the running one is being polled.
    #[inline]
    pub fn note_poll(&self) {
        self.polls.store(self.polls.load(Relaxed) + 1, Relaxed);
    }

    /// Changes for as long as somebody polls the running call.
    pub fn activity(&self) -> (u64, u64) {
        (self.serving.load(SeqCst), self.polls.load(Relaxed))
    }

    /// Lets the next call run, if that of `ticket` was running.
    #[inline]
    pub fn advance(&self, ticket: u64) {
        if self.serving.load(Relaxed) == ticket {
            self.serve(ticket + 1);
        }
    }

    /// Lets the call of `ticket` run, since the one before it has finished.
    #[inline]
    pub fn serve(&self, ticket: u64) {
        self.serving.store(ticket, SeqCst);
        if self.next_ticket() != ticket {
            self.wake(ticket);
        }
    }

    #[inline(never)]
    fn wake(&self, ticket: u64) {
        let next = lock(&self.state).queued.remove(&ticket);
        next.into_iter().for_each(Waker::wake);
    }

    /// Has `waker` woken when `ticket` is served, when the gang fails, and while nobody polls the
    /// running call. Look at those *after* this.
    pub fn enqueue(self: &Arc<Self>, ticket: u64, waker: &Waker, health: &GangHealth) {
        let mut state = lock(&self.state);
        state.queued.insert(ticket, waker.clone());
        if !std::mem::replace(&mut state.is_watched, true) {
            control::spawn(self.clone().watch(health.clone())).detach();
        }
    }

    pub fn dequeue(&self, ticket: u64) {
        lock(&self.state).queued.remove(&ticket);
    }

    /// One task does this for all that are queued, so that a long queue costs nothing to keep.
    async fn watch(self: Arc<Self>, health: GangHealth) {
        let (mut sleeper, mut seen) = (Sleeper::default(), (self.activity(), clock::now()));
        let poll = |cx: &mut std::task::Context<'_>| {
            sleeper.arm(&health.failure.news, clock::TICK, cx);
            let mut state = lock(&self.state);
            let is_due = clock::now() - seen.1 >= PERIOD;
            if is_due && state.queued.is_empty() && seen.0 != self.activity() {
                state.is_watched = false;
                return Poll::Ready(());
            }
            let is_neglected = is_due && seen.0 == self.activity();
            if is_due {
                seen = (self.activity(), clock::now());
            }
            if is_neglected || health.failure.stops_start(true) {
                let queued = std::mem::take(&mut state.queued);
                // Those that still wait start another watch.
                state.is_watched = false;
                drop(state);
                queued.into_values().for_each(Waker::wake);
                return Poll::Ready(());
            }
            Poll::Pending
        };
        std::future::poll_fn(poll).await;
    }

    /// Notes that `task` waits in `call`, or nobody if it is zero. True if another task waits in a
    /// call of the same shape that another thread made.
    pub fn note_waiting(&self, call @ (shape, thread, _): Waiting, task: usize) -> bool {
        let waiting = &mut lock(&self.state).waiting;
        if task == 0 {
            waiting.remove(&call);
            return false;
        }
        waiting.insert(call, task);
        let before = waiting.range((shape, 0, 0)..(shape, thread, 0));
        let after = waiting.range((shape, thread + 1, 0)..=(shape, usize::MAX, u64::MAX));
        before.chain(after).any(|(_, &other)| other != task)
    }

    pub fn set_options(&self, ticket: u64, change: impl FnOnce(&mut CallOptions)) {
        change(lock(&self.state).options.entry(ticket).or_default());
    }

    pub fn take_options(&self, ticket: u64) -> Option<CallOptions> {
        lock(&self.state).options.remove(&ticket)
    }
}
