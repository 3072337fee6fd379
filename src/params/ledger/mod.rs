//! The decisions of a parameter server, apart from its tensors and its I/O.
//!
//! Requests and the time go in. Answers, and commands for every server, come out.

mod catalog;
mod clients;
mod delegation;
mod direct;
mod guess;
mod membership;
mod rounds;
mod saving;
mod steps;
mod transactions;

pub(super) use catalog::Limits;
pub(super) use membership::Departure;
pub(super) use saving::Schedule;

use super::Mode;
use super::protocol::{
    Answer, Command, Description, Query, Request, Saved, Sequence, Status, TransactionId, WeightId,
};
use super::registry::Registry;
use crate::{Error, ErrorKind, Result};
use catalog::Catalog;
use clients::{Clients, Presence};
use delegation::Delegations;
use direct::DirectPushes;
use membership::Postponed;
use saving::Saving;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::{Duration, Instant};
use steps::Steps;
use transactions::Transactions;

/// Names a request until it is answered.
pub(super) type CallId = u64;

pub(super) struct Ledger {
    catalog: Catalog,
    clients: Clients,
    transactions: Transactions,
    steps: Steps,
    saving: Saving,
    direct: DirectPushes,
    delegations: Delegations,
    postponed: Postponed,
    waits: BTreeMap<CallId, Wait>,
    /// The weights whose rounds may be able to move.
    touched: BTreeSet<WeightId>,
    now: Instant,
    failure: Option<Error>,
    sequence: Sequence,
    pub commands: Vec<Command>,
    pub answers: Vec<(CallId, Result<Answer>)>,
    /// For the server's log.
    pub warnings: Vec<String>,
}

/// A request that cannot be answered yet.
struct Wait {
    client: usize,
    since: Instant,
    timeout: Duration,
    what: Awaited,
}

enum Awaited {
    Grant(TransactionId),
    Steps(Vec<WeightId>),
}

impl Ledger {
    pub fn new(limits: Limits, registry: Registry, saves: Option<Schedule>, now: Instant) -> Self {
        let clients = limits.clients;
        Self {
            clients: Clients::new(limits.memory.len(), clients),
            steps: Steps::new(clients),
            catalog: Catalog::new(limits, registry, saves.is_some()),
            saving: Saving::new(saves, clients, now),
            transactions: Transactions::default(),
            direct: DirectPushes::default(),
            delegations: Delegations::default(),
            postponed: Postponed::default(),
            waits: BTreeMap::new(),
            touched: BTreeSet::new(),
            now,
            failure: None,
            sequence: 0,
            commands: Vec::new(),
            answers: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// Takes in the weights of a checkpoint, before the first request.
    pub fn restore(&mut self, weights: &[Saved]) -> Result<()> {
        for saved in weights {
            self.catalog.restore(saved)?;
            self.note_new_weight();
        }
        Ok(())
    }

    fn note_new_weight(&mut self) {
        let id = self.catalog.weights.len() - 1;
        self.direct.are_possible |= self.catalog.weights[id].spec.is_direct();
        if !matches!(self.catalog.weights[id].rounds.mode, Mode::Asynchronous(_)) {
            self.steps.guess.add_weight(id);
        }
    }

    /// Every call gets exactly one answer, now or later.
    pub fn request(&mut self, call: CallId, client: usize, mut query: Query, now: Instant) {
        self.now = now;
        let is_gone = self.clients.is_gone(client);
        let mut history = mem::take(&mut query.history)
            .into_iter()
            .filter(|_| !is_gone);
        let replayed = history.try_for_each(|event| self.replay(client, event));
        if replayed.is_ok() && self.needs_recall(client, &query.request) && !self.recall() {
            return self.delegations.postponed.push((call, client, query));
        }
        let wait = |what| Wait {
            client,
            since: now,
            timeout: query.timeout,
            what,
        };
        let answer = match (self.failure.clone().or(replayed.err()), query.request) {
            (Some(failure), _) => Err(failure),
            // A request can be overtaken by the news of its sender's death.
            _ if is_gone => Err(self.clients.gone_error(client)),
            (_, Request::Describe { name }) => self.describe(client, &name).map(Some),
            (_, Request::Offer { action, may_defer }) => {
                self.offer(client, action)
                    .map(|transaction| match transaction {
                        None => Some(Answer::Done),
                        Some(transaction) => self.seek_grant(
                            call,
                            wait(Awaited::Grant(transaction)),
                            transaction,
                            may_defer,
                        ),
                    })
            }
            (_, Request::Turn(transaction)) => self.check_deferred(client, transaction).map(|()| {
                self.seek_grant(call, wait(Awaited::Grant(transaction)), transaction, false)
            }),
            (_, Request::Commit(transaction)) => self
                .commit(client, transaction)
                .map(|()| Some(Answer::Done)),
            (_, Request::Cancel(transaction)) => {
                self.cancel_where(|id, owner| (id, owner) == (transaction, client));
                Ok(Some(Answer::Done))
            }
            (_, Request::Settle(weights)) => {
                let known = weights
                    .iter()
                    .try_for_each(|&id| self.catalog.get(id).map(drop));
                known.map(|()| {
                    self.waits.insert(call, wait(Awaited::Steps(weights)));
                    None
                })
            }
            (_, Request::EndStep) => {
                self.end_step(call, client, query.timeout);
                Ok(None)
            }
            (_, Request::Close) => {
                self.steps.close(client);
                let lost = self
                    .steps
                    .promised(client)
                    .find_map(|id| self.stuck(id, "close"));
                Ok(Some(Answer::Closed(lost)))
            }
            (_, Request::Checkpoint) => self.save_for(call, client, query.timeout).map(|()| None),
            (_, Request::TakePart(part)) => {
                self.set_presence(
                    client,
                    if part {
                        Presence::Present
                    } else {
                        Presence::Away
                    },
                );
                Ok(Some(Answer::Done))
            }
        };
        self.answers
            .extend(answer.transpose().map(|answer| (call, answer)));
        self.advance();
        self.review(call);
    }

    /// Acts on deadlines, timeouts and the period of checkpoints.
    pub fn tick(&mut self, now: Instant) {
        self.now = now;
        self.end_overdue_rounds(0..self.catalog.weights.len());
        self.advance();
        self.review_all();
    }

    /// Answers every request with `error`, from now on.
    pub fn fail(&mut self, error: Error) {
        let failure = self.failure.get_or_insert(error);
        let held = self.saving.held.drain(..);
        let held = held
            .chain(self.saving.requests.drain(..))
            .map(|held| held.call);
        let arrivals = self.postponed.arrivals.drain(..).map(|(call, _)| call);
        let calls = mem::take(&mut self.waits)
            .into_keys()
            .chain(held)
            .chain(arrivals)
            .chain(self.delegations.postponed.drain(..).map(|(call, ..)| call));
        self.answers
            .extend(calls.map(|call| (call, Err(failure.clone()))));
    }

    fn describe(&self, client: usize, name: &str) -> Result<Answer> {
        let id = self.catalog.find(name)?;
        let weight = &self.catalog.weights[id];
        let dead = |&client: &usize| self.clients.is(client, Presence::Dead);
        Ok(Answer::Described(Box::new(Description {
            id,
            spec: weight.spec.clone(),
            buffers: weight.buffers.clone(),
            next_round: weight.rounds.next_round(client),
            status: Status {
                round: weight.rounds.round,
                steps: weight.rounds.steps,
                pushes: weight.rounds.pushes(),
                waiting_for: weight.rounds.missing(&self.clients).collect(),
                dead: self.clients.all().filter(dead).collect(),
                rows: 0,
            },
            after: self.sequence,
        })))
    }

    fn set_presence(&mut self, client: usize, presence: Presence) {
        for (id, weight) in self.catalog.weights.iter_mut().enumerate() {
            if presence == Presence::Present {
                weight.rounds.rejoin(client, &self.clients);
            }
            self.touched.insert(id);
        }
        self.clients.presence[client] = presence;
    }

    fn command(&mut self, command: Command) {
        if self.failure.is_none() {
            self.sequence += 1;
            self.commands.push(command);
        }
    }

    /// Does all that has become possible.
    fn advance(&mut self) {
        let mut rounds_ended = false;
        while !self.touched.is_empty() {
            let touched = mem::take(&mut self.touched);
            let is_complete =
                |&id: &WeightId| self.catalog.weights[id].rounds.is_complete(&self.clients);
            let complete: Vec<_> = touched.iter().copied().filter(is_complete).collect();
            rounds_ended |= !complete.is_empty();
            self.end_rounds(&complete, true);
            for id in touched {
                // A push that was just added may have completed its round, which must end first.
                if self.touched.contains(&id) {
                    continue;
                }
                for transaction in self.catalog.weights[id].rounds.take_ready(&self.clients) {
                    self.unblock(transaction);
                }
            }
        }
        self.grant_ready();
        if rounds_ended {
            self.review_all();
        }
        self.save_if_due();
        self.release_held_calls();
        self.open_if_possible();
    }

    fn end_overdue_rounds(&mut self, weights: impl Iterator<Item = WeightId>) {
        let is_overdue = |&id: &WeightId| self.catalog.weights[id].rounds.is_overdue(self.now);
        let overdue: Vec<_> = weights.filter(is_overdue).collect();
        if let Some(weight) = overdue.first().map(|&id| &self.catalog.weights[id]) {
            self.warnings.push(format!(
                "round {} of {:?} missed its deadline, so its updates are dropped",
                weight.rounds.round, weight.spec.name
            ));
        }
        self.end_rounds(&overdue, false);
    }

    /// No checkpoint comes between rounds that end together.
    fn end_rounds(&mut self, weights: &[WeightId], step: bool) {
        if weights.is_empty() {
            return;
        }
        let pushes = weights
            .iter()
            .flat_map(|&id| self.catalog.weights[id].rounds.added());
        self.steps.before_rounds_end(&pushes.collect());
        self.save_if_due();
        for &id in weights {
            let rounds = &mut self.catalog.weights[id].rounds;
            let step = step && rounds.has_values();
            let pushes = rounds.end(step);
            self.steps.end_round(id, &pushes);
            if self.steps.guess.has_rounds(id) {
                self.saving.last_round = self.now;
            }
            if !self.delegations.has(id) {
                self.command(if step {
                    Command::Step(id)
                } else {
                    Command::Skip(id)
                });
                self.delegate_if_plain(id);
            }
        }
        self.saving.unsaved_changes = true;
    }

    fn review_all(&mut self) {
        for call in Vec::from_iter(self.waits.keys().copied()) {
            self.review(call);
        }
    }

    /// Answers a waiting call if it is satisfied, hopeless or out of time.
    fn review(&mut self, call: CallId) {
        let Some(wait) = self.waits.get_mut(&call) else {
            return;
        };
        let weights = &self.catalog.weights;
        if let Awaited::Steps(ids) = &mut wait.what {
            ids.retain(|&id| !weights[id].rounds.is_settled(wait.client));
        }
        let answer = match &self.waits[&call] {
            Wait {
                what: Awaited::Steps(ids),
                client,
                ..
            } if ids.is_empty() => Ok(Answer::Settled(self.sequence, self.delegations.of(*client))),
            wait => match self.reason_to_give_up(wait) {
                Some(error) => Err(error),
                None => return,
            },
        };
        let client = self.waits[&call].client;
        if let (Err(error), false) = (&answer, self.clients.is_gone(client)) {
            let for_good = error.kind() != ErrorKind::Timeout;
            self.steps.note_failure(client, for_good);
        }
        self.answers.push((call, answer));
        if let Some(Wait {
            what: Awaited::Grant(transaction),
            ..
        }) = self.waits.remove(&call)
        {
            self.cancel(transaction);
            self.advance();
        }
    }

    fn reason_to_give_up(&self, wait: &Wait) -> Option<Error> {
        let overdue = self.now - wait.since >= wait.timeout;
        if !overdue
            && !self
                .clients
                .all()
                .any(|client| self.clients.is_gone(client))
        {
            return None;
        }
        let (operation, ids) = match &wait.what {
            Awaited::Steps(ids) => ("pull", ids.clone()),
            Awaited::Grant(transaction) => self.transactions.subject(*transaction),
        };
        if self.clients.is_gone(wait.client) {
            return Some(self.clients.gone_error(wait.client));
        }
        let stuck = ids.iter().find_map(|&id| self.stuck(id, operation));
        stuck.or_else(|| {
            overdue.then(|| {
                let after = format!("after {:?}", wait.timeout);
                let Some(weight) = ids.first().map(|&id| &self.catalog.weights[id]) else {
                    return self.clients.blame(
                        &[],
                        operation,
                        &format!("{after}, it still waits for"),
                    );
                };
                let (name, round) = (&weight.spec.name, weight.rounds.round);
                let missing: Vec<_> = weight.rounds.missing(&self.clients).collect();
                let wait = format!("{after}, round {round} of {name:?} still waits for");
                self.clients.blame(&missing, operation, &wait)
            })
        })
    }

    fn stuck(&self, id: WeightId, operation: &'static str) -> Option<Error> {
        let weight = &self.catalog.weights[id];
        let gone = weight.rounds.stuck_on(&self.clients)?;
        let (name, round) = (&weight.spec.name, weight.rounds.round);
        let wait = format!("round {round} of {name:?} may not shrink, and cannot end without");
        Some(
            self.clients
                .blame(&self.clients.first_causes(gone), operation, &wait),
        )
    }
}
