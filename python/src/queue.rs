//! Runs a gang's collectives one at a time, in the order of their calls.
//!
//! The library keeps that order too, but a call from Python does more than the library sees: it
//! packs its strided arrays first and unpacks them afterwards, and the next call needs the result.

use crate::progress::{Call, Outcome, lock};
use crate::racing::Shape;
use rallier::{Error, ErrorKind, Gang};
use smol::future::poll_fn;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};
use std::thread::ThreadId;

pub struct Queue {
    state: Mutex<State>,
    process: u32,
    /// What first failed the gang in one of these calls.
    pub failure: OnceLock<ErrorKind>,
}

#[derive(Default)]
struct State {
    tickets: u64,
    /// Each unfinished call's ticket, in rising order, who waits for its turn, and its shape.
    calls: VecDeque<(u64, Option<Waker>, Option<Shape>)>,
    /// The threads that have made calls with a shape since there were none.
    threads: Vec<ThreadId>,
}

struct Ticket {
    queue: Arc<Queue>,
    number: u64,
    /// Whether it had no call to wait for when it was made.
    is_first: bool,
    /// Until the call has begun, the gang that must fail if it never does.
    gang: Option<Gang>,
}

impl Queue {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            process: std::process::id(),
            failure: OnceLock::new(),
        })
    }

    /// Takes a place now. The future that `begin` makes runs when all earlier ones have ended.
    pub fn push<F: Future<Output = Outcome> + Send>(
        self: &Arc<Self>,
        gang: Gang,
        shape: Option<Shape>,
        begin: impl FnOnce(Gang) -> F + Send + 'static,
    ) -> rallier::Result<Call> {
        let mut state = lock(&self.state);
        if let Some(shape) = shape.filter(|&shape| gang.size() > 1 && state.has_rival(shape)) {
            drop(state);
            return Err(shape.fail(&gang));
        }
        let number = state.tickets;
        state.tickets += 1;
        let is_first = state.calls.is_empty();
        state.calls.push_back((number, None, shape));
        drop(state);
        let mut ticket = Ticket {
            queue: self.clone(),
            number,
            is_first,
            gang: Some(gang),
        };
        Ok(Box::pin(async move {
            let gang = poll_fn(|cx| ticket.poll_turn(cx)).await;
            let outcome = begin(gang).await;
            outcome.inspect_err(|error| ticket.queue.note(error))
        }))
    }

    /// `call`, which needs no place here, as one whose failure is noted too.
    pub fn noting_failure(
        self: &Arc<Self>,
        call: impl Future<Output = Outcome> + Send + 'static,
    ) -> Call {
        let queue = self.clone();
        Box::pin(async move { call.await.inspect_err(|error| queue.note(error)) })
    }

    fn note(&self, error: &Error) {
        if error.kind() != ErrorKind::InvalidArgument {
            self.failure.get_or_init(|| error.kind());
        }
    }
}

impl State {
    /// Whether another thread has an unfinished call of this shape.
    fn has_rival(&mut self, shape: Shape) -> bool {
        if self.calls.is_empty() {
            self.threads.clear();
        }
        if !self.threads.contains(&shape.started_by) {
            self.threads.push(shape.started_by);
        }
        let mut shapes = self.calls.iter().filter_map(|&(.., other)| other);
        self.threads.len() > 1 && shapes.any(|other| shape.races(other))
    }

    fn place(&self, ticket: u64) -> usize {
        self.calls.partition_point(|&(number, ..)| number < ticket)
    }
}

impl Ticket {
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Gang> {
        if !self.is_first {
            let mut state = lock(&self.queue.state);
            let place = state.place(self.number);
            // Nothing moves the earlier calls in a forked child, where the library refuses this one.
            if place > 0 && self.queue.process == std::process::id() {
                state.calls[place].1 = Some(cx.waker().clone());
                return Poll::Pending;
            }
        }
        self.gang.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(gang) = &self.gang {
            gang.abort("it gave up a collective that had not begun");
        }
        let mut state = lock(&self.queue.state);
        let place = state.place(self.number);
        state.calls.remove(place);
        let next = state
            .calls
            .front_mut()
            .and_then(|(_, waker, _)| waker.take());
        drop(state);
        next.into_iter().for_each(Waker::wake);
    }
}
