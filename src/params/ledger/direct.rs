//! What the ledger knows of the pushes that go straight to their holders.
//!
//! It hears of them late: with their client's next query, or when it recalls them. So it recalls them
//! before any decision that depends on them, and opens the way again afterwards.

use super::Ledger;
use crate::Result;
use crate::params::checks::refusal;
use crate::params::protocol::{Command, Event, EventKind};
use std::collections::HashMap;
use std::time::Instant;

#[derive(Default)]
pub(super) struct DirectPushes {
    /// Whether any weight takes them.
    pub are_possible: bool,
    gate: Gate,
    /// For each client, the serial of the last event that is known here.
    known: HashMap<usize, u64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Gate {
    #[default]
    Closed,
    Open,
    Closing,
}

impl Ledger {
    /// Whether every push is known here. If not, [`Self::recalled`] will follow.
    pub(super) fn recall(&mut self) -> bool {
        if self.direct.gate == Gate::Open {
            self.direct.gate = Gate::Closing;
            self.command(Command::Recall);
        }
        self.direct.gate == Gate::Closed || self.failure.is_some()
    }

    pub(super) fn open_if_possible(&mut self) {
        let is_closed = self.direct.are_possible && self.direct.gate == Gate::Closed;
        if is_closed && !self.saving.is_wanted(self.now) {
            self.direct.gate = Gate::Open;
            self.command(Command::Open);
        }
    }

    /// Whether the servers now take direct pushes, and no checkpoint is about to recall them.
    pub(super) fn open_for_delegation(&mut self) -> bool {
        self.direct.are_possible = true;
        self.open_if_possible();
        self.direct.gate == Gate::Open && !self.saving.is_wanted(self.now)
    }

    /// Takes the servers' answer to [`Command::Recall`]: events with their clients, in any order.
    pub fn recalled(&mut self, mut events: Vec<(usize, Event)>, now: Instant) {
        self.now = now;
        events.sort_by_key(|(_, event)| event.serial);
        for (client, event) in events {
            // A server has checked it.
            let _ = self.replay(client, event);
        }
        self.end_delegations();
        self.catch_up_on_members();
        self.direct.gate = Gate::Closed;
        self.tick(now);
        self.answer_postponed_queries();
    }

    /// Does the bookkeeping of `event`, whose effect the servers have already.
    pub(super) fn replay(&mut self, client: usize, event: Event) -> Result<()> {
        let known = self.direct.known.entry(client).or_default();
        if event.serial <= *known {
            return Ok(());
        }
        *known = event.serial;
        if let [part] = event.parts()
            && self.delegations.has(part.weight)
        {
            return self.follow(client, part.clone());
        }
        for part in event.parts() {
            let weight = self.catalog.get(part.weight)?;
            if !weight.spec.is_direct() {
                let message = format!("{:?} takes no direct pushes", weight.spec.name);
                return Err(refusal("push", message));
            }
        }
        let parts = match event.kind {
            EventKind::Push(parts) => parts,
            EventKind::EndStep(time) => {
                self.steps.end_step(client);
                self.saving.note_late_step_end(client, time, self.now);
                return Ok(());
            }
        };
        let push = (client, self.transactions.issue());
        self.steps.offer(push, &parts);
        self.steps.commit(push);
        for part in parts {
            let rounds = &mut self.catalog.weights[part.weight].rounds;
            rounds.use_key(client, part.round);
            rounds.add(push, part.is_empty, &self.clients, self.now);
            let pushes = rounds.end(!part.is_empty);
            self.steps.end_round(part.weight, &pushes);
        }
        self.saving.unsaved_changes = true;
        Ok(())
    }
}
