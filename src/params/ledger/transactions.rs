//! The life of an action, from its offer to its effect, and the slots that staging takes.

use super::steps::PushId;
use super::{CallId, Ledger, Presence, Wait};
use crate::params::Mode;
use crate::params::aggregator::{LEARNING_RATE, no_buffer};
use crate::params::checks::refusal;
use crate::params::protocol::{Action, Answer, Command, Part, TransactionId, WeightId};
use crate::params::spec::{Origin, Spec};
use crate::roles::{Role, describe};
use crate::{Error, Result};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

#[derive(Default)]
pub(super) struct Transactions {
    all: BTreeMap<TransactionId, Transaction>,
    issued: TransactionId,
    /// Those whose turn has come, and whose clients wait for a slot.
    ready: VecDeque<TransactionId>,
    /// Those that hold a slot.
    holding: BTreeSet<TransactionId>,
}

struct Transaction {
    client: usize,
    action: Action,
    /// On how many of its weights it is not yet its turn.
    blocked: usize,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Deferred,
    Asking(CallId),
    Granted,
    Staged,
}

impl Transactions {
    pub fn issue(&mut self) -> TransactionId {
        self.issued += 1;
        self.issued
    }

    /// A transaction's operation, and the weights on which it may be waiting.
    pub fn subject(&self, id: TransactionId) -> (&'static str, Vec<WeightId>) {
        let action = &self.all[&id].action;
        (
            action.operation(),
            action.parts().iter().map(|part| part.weight).collect(),
        )
    }

    /// Whether any of them would change `weight`.
    pub fn concern(&self, weight: WeightId) -> bool {
        let mut weights = self.all.values().flat_map(|each| each.action.weights());
        weights.any(|other| other == weight)
    }

    fn held(&self) -> impl Iterator<Item = &Transaction> {
        self.holding.iter().map(|id| &self.all[id])
    }
}

impl Ledger {
    /// Issues a transaction, unless the action has been done already.
    pub(super) fn offer(&mut self, client: usize, action: Action) -> Result<Option<TransactionId>> {
        let done = match &action {
            Action::Init { spec, origin } => {
                origin
                    .check(spec.precision)
                    .map_err(|m| refusal("init", m))?;
                self.has_weight(client, spec, *origin)?
            }
            Action::Push(parts) => self.check_push(client, parts)?,
            Action::Set { weight, buffer } => {
                let weight = self.catalog.get(*weight)?;
                if !weight.buffers.contains(buffer) {
                    return Err(weight.refuse("set", no_buffer(buffer, &weight.buffers)));
                } else if buffer == LEARNING_RATE {
                    let checked = weight.spec.rule.check_has_learning_rate();
                    checked.map_err(|message| weight.refuse("set", message))?;
                }
                false
            }
            Action::Delete(weight) => {
                let weight = self.catalog.get(*weight)?;
                let keyed = weight.spec.check_is_keyed();
                keyed.map_err(|message| weight.refuse("delete_rows", message))?;
                false
            }
        };
        if done {
            return Ok(None);
        }
        let id = self.transactions.issue();
        self.steps.offer((client, id), action.parts());
        for weight in action.weights() {
            let is_alone = action.parts().len() == 1;
            if !(is_alone && self.catalog.weights[weight].rounds.is_settled(client)) {
                self.delegations.note_need_of_ledger(weight);
            }
        }
        self.enqueue((client, id), action, Phase::Deferred);
        self.advance();
        Ok(Some(id))
    }

    /// For a push that has counted, and that the servers hold with no slot.
    pub(super) fn enqueue_staged(&mut self, push: PushId, action: Action) {
        self.enqueue(push, action, Phase::Staged);
    }

    fn enqueue(&mut self, (client, id): PushId, action: Action, phase: Phase) {
        for part in action.parts() {
            let weight = &mut self.catalog.weights[part.weight];
            let rate = part
                .learning_rate
                .map(|rate| weight.spec.precision.round(rate));
            weight.rounds.enqueue((client, id), rate);
            self.touched.insert(part.weight);
        }
        let blocked = action.parts().len();
        self.transactions.all.insert(
            id,
            Transaction {
                client,
                action,
                blocked,
                phase,
            },
        );
    }

    /// A newcomer finds the weights trained, so its first values mean nothing.
    fn has_weight(&self, client: usize, spec: &Spec, origin: Origin) -> Result<bool> {
        let is_newcomer = self.clients.newcomers.contains(&client);
        self.catalog.has(spec, (!is_newcomer).then_some(origin))
    }

    /// Returns whether the push has been counted already.
    fn check_push(&mut self, client: usize, parts: &[Part]) -> Result<bool> {
        if !self.clients.is(client, Presence::Present) {
            return Err(refusal(
                "push",
                "this client has left the rounds: call join first",
            ));
        }
        let mut seen = BTreeSet::new();
        let mut repeats = 0;
        for part in parts {
            let weight = self.catalog.get(part.weight)?;
            let checked = weight.spec.check_push(part);
            checked.map_err(|message| weight.refuse("push", message))?;
            if !seen.insert(part.weight) {
                return Err(weight.refuse("push", "one call can push it only once".into()));
            }
            repeats += usize::from(weight.rounds.is_repeat(client, part.round));
        }
        if repeats == parts.len() {
            return Ok(true);
        } else if repeats > 0 {
            let message = "only some of these pushes were counted before: retry a call whole";
            return Err(refusal("push", message));
        }
        self.check_rounds(parts)?;
        self.check_not_stuck(client, parts)?;
        parts
            .iter()
            .try_for_each(|part| self.check_agreement(client, part))?;
        Ok(false)
    }

    /// Refuses a push to a round that can never end.
    fn check_not_stuck(&mut self, client: usize, parts: &[Part]) -> Result<()> {
        let stuck = |part: &Part| self.stuck(part.weight, "push");
        let Some(error) = parts.iter().find_map(stuck) else {
            return Ok(());
        };
        self.steps.note_failure(client, true);
        Err(error)
    }

    /// Refuses a push whose arguments the round that it would count in cannot honour.
    fn check_agreement(&self, client: usize, part: &Part) -> Result<()> {
        let weight = &self.catalog.weights[part.weight];
        let timely = weight.rounds.check_not_early(client, part.round);
        timely.map_err(|message| weight.refuse("push", message))?;
        let Some(rate) = part.learning_rate else {
            return Ok(());
        };
        let conflict = weight
            .rounds
            .conflicting_rate(client, weight.spec.precision.round(rate));
        let Some((other, theirs)) = conflict else {
            return Ok(());
        };
        let other = describe(Role::Client, other, self.clients.servers);
        let message = format!(
            "the learning rate is {rate}, but {other} gave {} for the same round",
            weight.spec.precision.show(theirs)
        );
        Err(weight.refuse("push", message))
    }

    fn check_rounds(&mut self, parts: &[Part]) -> Result<()> {
        self.end_overdue_rounds(parts.iter().map(|part| part.weight));
        parts.iter().try_for_each(|part| {
            let weight = &self.catalog.weights[part.weight];
            let name = &weight.spec.name;
            let checked = weight.rounds.check_round(part.round);
            checked.map_err(|(kind, why)| Error::new(kind, "push", format!("{name:?}: {why}")))
        })
    }

    /// Its round may have lost a client since the offer, while no call waited to hear of it.
    pub(super) fn check_deferred(&mut self, client: usize, id: TransactionId) -> Result<()> {
        self.check_phase(client, id, Phase::Deferred)?;
        let parts = self.transactions.all[&id].action.parts().to_vec();
        self.check_not_stuck(client, &parts)
            .inspect_err(|_| self.cancel(id))
    }

    fn check_phase(&self, client: usize, id: TransactionId, phase: Phase) -> Result<()> {
        match self.transactions.all.get(&id) {
            Some(transaction) if (transaction.client, transaction.phase) == (client, phase) => {
                Ok(())
            }
            _ => Err(refusal(
                "push",
                format!("transaction {id} is not at this step"),
            )),
        }
    }

    /// Lets `call` wait for a slot, unless there is an answer at once.
    pub(super) fn seek_grant(
        &mut self,
        call: CallId,
        wait: Wait,
        id: TransactionId,
        may_defer: bool,
    ) -> Option<Answer> {
        if let Some(failure) = self.failure.clone() {
            self.answers.push((call, Err(failure)));
            return None;
        }
        let transaction = &self.transactions.all[&id];
        let mode = |part: &Part| self.catalog.weights[part.weight].rounds.mode;
        // Holding up a client is the very purpose of an asynchronous bound.
        let waits_for_order = transaction.blocked > 0
            && transaction
                .action
                .parts()
                .iter()
                .all(|p| matches!(mode(p), Mode::Synchronous(_)));
        if waits_for_order {
            // Half the slots stay for pushes whose turn it is, or nothing could ever move.
            let slots = self.catalog.limits.slots;
            let early = self
                .transactions
                .held()
                .filter(|other| other.blocked > 0)
                .count();
            if early < slots / 2 && self.transactions.holding.len() < slots {
                return Some(self.grant(id));
            } else if may_defer {
                return Some(Answer::Later(id));
            }
        }
        if transaction.blocked == 0 {
            self.transactions.ready.push_back(id);
        }
        self.set_phase(id, Phase::Asking(call));
        self.waits.insert(call, wait);
        None
    }

    fn set_phase(&mut self, id: TransactionId, phase: Phase) {
        self.transactions
            .all
            .entry(id)
            .and_modify(|transaction| transaction.phase = phase);
    }

    fn grant(&mut self, id: TransactionId) -> Answer {
        self.set_phase(id, Phase::Granted);
        self.transactions.holding.insert(id);
        self.command(Command::Reserve(
            id,
            self.transactions.all[&id].action.clone(),
        ));
        Answer::Granted(id, self.sequence)
    }

    pub(super) fn grant_ready(&mut self) {
        let is_init = |transaction: &Transaction| matches!(transaction.action, Action::Init { .. });
        while self.transactions.holding.len() < self.catalog.limits.slots && self.failure.is_none()
        {
            // Weights are made one at a time, so each is checked against all before it.
            let making = self.transactions.held().any(is_init);
            let may_go = |id: &TransactionId| !(making && is_init(&self.transactions.all[id]));
            let next = self.transactions.ready.iter().position(may_go);
            let Some(id) = next.and_then(|at| self.transactions.ready.remove(at)) else {
                return;
            };
            let Transaction {
                client,
                action,
                phase: Phase::Asking(call),
                ..
            } = &self.transactions.all[&id]
            else {
                continue;
            };
            let call = *call;
            let needed = match action {
                Action::Init { spec, origin } => match self.has_weight(*client, spec, *origin) {
                    Ok(false) => self.catalog.admit(spec).map(|()| true),
                    exists => exists.map(|_| false),
                },
                _ => Ok(true),
            };
            let answer = match needed {
                Ok(true) => Ok(self.grant(id)),
                other => {
                    self.transactions.all.remove(&id);
                    other.map(|_| Answer::Done)
                }
            };
            self.waits.remove(&call);
            self.answers.push((call, answer));
        }
    }

    /// Notes that its turn has come on one more of its weights.
    pub(super) fn unblock(&mut self, id: TransactionId) {
        let Some(transaction) = self.transactions.all.get_mut(&id) else {
            return;
        };
        transaction.blocked -= 1;
        match (transaction.blocked, transaction.phase) {
            (0, Phase::Asking(_)) => self.transactions.ready.push_back(id),
            (0, Phase::Staged) => self.apply(id),
            _ => {}
        }
    }

    pub(super) fn commit(&mut self, client: usize, id: TransactionId) -> Result<()> {
        self.check_phase(client, id, Phase::Granted)?;
        let transaction = &self.transactions.all[&id];
        let (parts, blocked) = (transaction.action.parts().to_vec(), transaction.blocked);
        let is_repeat = |p: &Part| {
            self.catalog.weights[p.weight]
                .rounds
                .is_repeat(client, p.round)
        };
        let checked = match &transaction.action {
            Action::Init { spec, origin } => {
                let created = self.catalog.create(spec.clone(), *origin);
                created.map(|()| self.note_new_weight())
            }
            _ if parts.iter().any(is_repeat) => Err(refusal("push", "it was offered twice")),
            _ => self.check_rounds(&parts),
        };
        checked.inspect_err(|_| self.cancel(id))?;
        for part in parts {
            self.catalog.weights[part.weight]
                .rounds
                .use_key(client, part.round);
        }
        self.steps.commit((client, id));
        self.set_phase(id, Phase::Staged);
        if blocked == 0 {
            self.apply(id);
        }
        Ok(())
    }

    fn apply(&mut self, id: TransactionId) {
        let Some(Transaction { client, action, .. }) = self.transactions.all.remove(&id) else {
            return;
        };
        self.transactions.holding.remove(&id);
        self.command(Command::Apply {
            transaction: id,
            client,
        });
        self.saving.unsaved_changes |= action.parts().is_empty();
        if let Action::Set { .. } | Action::Delete(_) = action {
            self.steps.note_set(client);
        }
        for part in action.parts() {
            self.catalog.weights[part.weight].rounds.add(
                (client, id),
                part.is_empty,
                &self.clients,
                self.now,
            );
            self.touched.insert(part.weight);
        }
    }

    /// Cancels the transactions that `chosen` picks by id and client. A committed push still counts, and
    /// a transaction that a call waits on ends with that call.
    pub(super) fn cancel_where(&mut self, chosen: impl Fn(TransactionId, usize) -> bool) {
        let ids: Vec<_> = (self.transactions.all.iter())
            .filter(|(_, transaction)| {
                matches!(transaction.phase, Phase::Deferred | Phase::Granted)
            })
            .filter_map(|(&id, transaction)| chosen(id, transaction.client).then_some(id))
            .collect();
        ids.into_iter().for_each(|id| self.cancel(id));
    }

    pub(super) fn cancel(&mut self, id: TransactionId) {
        let Some(transaction) = self.transactions.all.remove(&id) else {
            return;
        };
        self.steps.withdraw((transaction.client, id));
        self.transactions.ready.retain(|&other| other != id);
        if self.transactions.holding.remove(&id) {
            self.command(Command::Release(id));
        }
        for part in transaction.action.parts() {
            self.catalog.weights[part.weight].rounds.withdraw(id);
            self.touched.insert(part.weight);
        }
    }
}
