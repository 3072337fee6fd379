//! Connects the ledger, on server 0, to the requests that come in and the commands that go out.

use super::lock;
use crate::logging::warn;
use crate::params::ledger::{CallId, Ledger};
use crate::params::protocol::{Answer, Command, Query};
use crate::{Error, ErrorKind, Result};
use smol::channel::{Receiver, Sender};
use std::collections::HashMap;
use std::mem;
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub(super) struct LedgerHandle {
    state: Mutex<State>,
    /// Bounded in effect: a client goes on only when the servers have run its last grant.
    outbox: Sender<Result<Vec<Command>>>,
    commands: Receiver<Result<Vec<Command>>>,
}

struct State {
    ledger: Ledger,
    callers: HashMap<CallId, Sender<Result<Answer>>>,
    calls: CallId,
    clock: Clock,
}

/// Stands still while the server does, so that a suspended job or a long checkpoint is not held
/// against the clients.
struct Clock {
    real: Instant,
    shown: Instant,
}

impl Clock {
    fn now(&mut self) -> Instant {
        const LONGEST_GAP: Duration = Duration::from_millis(500);
        let last = mem::replace(&mut self.real, Instant::now());
        self.shown += (self.real - last).min(LONGEST_GAP);
        self.shown
    }
}

impl LedgerHandle {
    pub fn new(ledger: Ledger) -> Self {
        let now = Instant::now();
        let (outbox, commands) = smol::channel::unbounded();
        let state = Mutex::new(State {
            ledger,
            callers: HashMap::new(),
            calls: 0,
            clock: Clock {
                real: now,
                shown: now,
            },
        });
        Self {
            state,
            outbox,
            commands,
        }
    }

    /// Lets `act` use the ledger, and sends out what that gave rise to.
    pub fn with<R>(&self, act: impl FnOnce(&mut Ledger, Instant) -> R) -> R {
        let State {
            ledger,
            callers,
            clock,
            ..
        } = &mut *lock(&self.state);
        let result = act(ledger, clock.now());
        if !ledger.commands.is_empty() {
            let _ = self.outbox.try_send(Ok(mem::take(&mut ledger.commands)));
        }
        for warning in ledger.warnings.drain(..) {
            warn!("{warning}");
        }
        for (call, answer) in ledger.answers.drain(..) {
            if let Some(caller) = callers.remove(&call) {
                let _ = caller.try_send(answer);
            }
        }
        result
    }

    pub async fn ask(&self, client: usize, query: Query) -> Result<Answer> {
        self.call(|ledger, call, now| ledger.request(call, client, query, now))
            .await
    }

    pub async fn admit(&self, client: usize) -> Result<()> {
        let answer = self.call(|ledger, call, now| ledger.arrive(call, client, now));
        answer.await.map(drop)
    }

    async fn call(&self, request: impl FnOnce(&mut Ledger, CallId, Instant)) -> Result<Answer> {
        let (caller, answer) = smol::channel::bounded(1);
        let call = {
            let mut state = lock(&self.state);
            state.calls += 1;
            let call = state.calls;
            state.callers.insert(call, caller);
            call
        };
        self.with(|ledger, now| request(ledger, call, now));
        answer.recv().await.unwrap_or_else(|_| Err(closed()))
    }

    pub async fn next_commands(&self) -> Result<Vec<Command>> {
        self.commands.recv().await.unwrap_or_else(|_| Err(closed()))
    }

    /// Answers every request with `error`, and ends the commands with it.
    pub fn fail(&self, error: Error) {
        let _ = self.outbox.try_send(Err(error.clone()));
        self.with(|ledger, _| ledger.fail(error.clone()));
        // Those that are left asked for a checkpoint, which will not be written now.
        for (_, caller) in lock(&self.state).callers.drain() {
            let _ = caller.try_send(Err(error.clone()));
        }
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "serve", "the ledger has closed")
}
