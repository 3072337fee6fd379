//! Runs a gang's collectives one at a time, in the order of their calls.
//!
//! The library keeps that order too, but a call from Python does more than the library sees: it
//! packs its strided arrays first and unpacks them afterwards, and the next call needs the result.

use crate::progress::{Call, Outcome, lock};
use rallier::{ErrorKind, Gang};
use smol::future::poll_fn;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

pub struct Queue {
    state: Mutex<State>,
    process: u32,
    /// What first failed the gang in one of these calls.
    pub failure: OnceLock<ErrorKind>,
}

#[derive(Default)]
struct State {
    tickets: u64,
    /// Each unfinished call's ticket, in rising order, and who waits for its turn.
    calls: VecDeque<(u64, Option<Waker>)>,
}

struct Ticket {
    queue: Arc<Queue>,
    number: u64,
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
        begin: impl FnOnce(Gang) -> F + Send + 'static,
    ) -> Call {
        let mut state = lock(&self.state);
        let number = state.tickets;
        state.tickets += 1;
        state.calls.push_back((number, None));
        drop(state);
        let mut ticket = Ticket {
            queue: self.clone(),
            number,
            gang: Some(gang),
        };
        Box::pin(async move {
            let gang = poll_fn(|cx| ticket.poll_turn(cx)).await;
            let outcome = begin(gang).await;
            match &outcome {
                Err(error) if error.kind() != ErrorKind::InvalidArgument => {
                    ticket.queue.failure.get_or_init(|| error.kind());
                }
                _ => {}
            }
            outcome
        })
    }
}

impl State {
    fn place(&self, ticket: u64) -> usize {
        self.calls.partition_point(|&(number, _)| number < ticket)
    }
}

impl Ticket {
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Gang> {
        let mut state = lock(&self.queue.state);
        let place = state.place(self.number);
        // Nothing moves the earlier calls in a forked child, where the library refuses this one.
        if place > 0 && self.queue.process == std::process::id() {
            state.calls[place].1 = Some(cx.waker().clone());
            return Poll::Pending;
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
        let next = state.calls.front_mut().and_then(|(_, waker)| waker.take());
        drop(state);
        next.into_iter().for_each(Waker::wake);
    }
}
