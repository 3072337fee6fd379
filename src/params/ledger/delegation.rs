//! Tables whose synchronous rounds the holders end by themselves.
//!
//! While the clients stay the same and each pushes once a round, there is nothing to decide: a round
//! ends when all have pushed, and is summed in their order. So the ledger delegates such a table, and
//! only follows its rounds as it hears of the pushes. Any request that needs more waits for a
//! recall, which ends all delegations. The pushes of unfinished rounds then become transactions.

use super::steps::PushId;
use super::{CallId, Ledger, Presence};
use crate::Result;
use crate::params::checks::refusal;
use crate::params::protocol::{Action, Command, Part, Query, Request, WeightId};
use std::collections::{BTreeMap, VecDeque};
use std::mem;

/// A table is delegated after this many plain rounds in a row, which bounds how often one is recalled.
const PLAIN_ROUNDS: u64 = 4;

#[derive(Default)]
pub(super) struct Delegations {
    /// For each member of a table's rounds, its pushes whose round is not known to have ended.
    tables: BTreeMap<WeightId, BTreeMap<usize, VecDeque<(PushId, Part)>>>,
    /// How many rounds each other table has had since it last needed the ledger.
    plain_rounds: BTreeMap<WeightId, u64>,
    pub postponed: Vec<(CallId, usize, Query)>,
}

impl Delegations {
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    pub fn has(&self, table: WeightId) -> bool {
        self.tables.contains_key(&table)
    }

    /// The tables that `client` can push to directly.
    pub fn of(&self, client: usize) -> Vec<WeightId> {
        let tables = self.tables.iter();
        (tables.filter_map(|(&id, members)| members.contains_key(&client).then_some(id))).collect()
    }

    pub fn note_need_of_ledger(&mut self, table: WeightId) {
        self.plain_rounds.remove(&table);
    }
}

impl Ledger {
    /// Whether `request` depends on rounds that only the holders know.
    pub(super) fn needs_recall(&self, client: usize, request: &Request) -> bool {
        let tables = &self.delegations.tables;
        let may_be_unsettled = |id| {
            let pushes = tables.get(id).and_then(|members| members.get(&client));
            pushes.is_some_and(|pushes| !pushes.is_empty())
        };
        match request {
            Request::Describe { name } => {
                (self.catalog.find(name)).is_ok_and(|id| tables.contains_key(&id))
            }
            Request::Offer { action, .. } => action.weights().any(|id| tables.contains_key(&id)),
            Request::Settle(weights) => weights.iter().any(may_be_unsettled),
            Request::Close | Request::TakePart(_) => !tables.is_empty(),
            _ => false,
        }
    }

    /// Call it when a round of `id` has just ended here.
    pub(super) fn delegate_if_plain(&mut self, id: WeightId) {
        let weight = &self.catalog.weights[id];
        if !weight.spec.can_be_delegated(self.clients.servers) {
            return;
        }
        let plain_rounds = self.delegations.plain_rounds.entry(id).or_default();
        *plain_rounds += 1;
        let members = Vec::from_iter(weight.rounds.missing(&self.clients));
        let is_present = |&client: &usize| self.clients.is(client, Presence::Present);
        if *plain_rounds < PLAIN_ROUNDS
            || members.is_empty()
            || !members.iter().all(is_present)
            || weight.rounds.awaits_newcomers()
            || self.transactions.concern(id)
            || !self.open_for_delegation()
        {
            return;
        }
        let pushes = members.iter().map(|&client| (client, VecDeque::new()));
        self.delegations.tables.insert(id, pushes.collect());
        self.delegations.note_need_of_ledger(id);
        self.command(Command::Delegate(id, members));
    }

    /// Does the bookkeeping of a push that the holders of a delegated table have.
    pub(super) fn follow(&mut self, client: usize, part: Part) -> Result<()> {
        let (id, push) = (part.weight, (client, self.transactions.issue()));
        let members = self.delegations.tables.get_mut(&id);
        let Some(members) = members.filter(|members| members.contains_key(&client)) else {
            return Err(refusal("push", "this client has no part in those rounds"));
        };
        let rounds = &mut self.catalog.weights[id].rounds;
        self.steps.offer(push, std::slice::from_ref(&part));
        self.steps.commit(push);
        rounds.use_key(client, part.round);
        members.entry(client).or_default().push_back((push, part));
        if members.values().all(|pushes| !pushes.is_empty()) {
            for (push, part) in members.values_mut().filter_map(VecDeque::pop_front) {
                rounds.add(push, part.is_empty, &self.clients, self.now);
            }
            self.end_rounds(&[id], true);
        }
        Ok(())
    }

    /// Call it once a recall has brought every push.
    pub(super) fn end_delegations(&mut self) {
        let tables = mem::take(&mut self.delegations.tables).into_values();
        for (push, part) in tables.flat_map(BTreeMap::into_values).flatten() {
            self.command(Command::Adopt {
                transaction: push.1,
                client: push.0,
                weight: part.weight,
            });
            self.enqueue_staged(push, Action::Push(vec![part]));
        }
    }

    pub(super) fn answer_postponed_queries(&mut self) {
        for (call, client, query) in mem::take(&mut self.delegations.postponed) {
            self.request(call, client, query, self.now);
        }
    }
}
