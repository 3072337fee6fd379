//! When a checkpoint is taken.
//!
//! Any point in the stream of commands is consistent across shards. But a model whose weights are
//! pushed one by one can be resumed only from a point between two training steps, and nobody
//! announces those. A step is over when every weight of the step before has ended a round, or else
//! when some weight is about to end a second one.

use super::{CallId, Ledger};
use crate::params::checks::refusal;
use crate::params::protocol::{Answer, Command, WeightId};
use crate::{Error, ErrorKind, Result};
use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

/// How long a server that is told to stop lets the present training step go on.
const STOP_GRACE: Duration = Duration::from_secs(2);

/// Where checkpoints are wanted at all.
pub(in crate::params) struct Schedule {
    pub period: Option<Duration>,
}

pub(super) struct Saving {
    schedule: Option<Schedule>,
    last: Instant,
    pub any_saved: bool,
    pub unsaved_changes: bool,
    /// For each checkpoint that is being written, who asked for it.
    writing: VecDeque<Option<CallId>>,
    stopping_since: Option<Instant>,
    /// The weights that have ended a round in this training step, and those yet to.
    ahead: BTreeSet<WeightId>,
    behind: BTreeSet<WeightId>,
}

impl Saving {
    pub fn new(schedule: Option<Schedule>, now: Instant) -> Self {
        Self {
            any_saved: false,
            schedule,
            last: now,
            unsaved_changes: false,
            writing: VecDeque::new(),
            stopping_since: None,
            ahead: BTreeSet::new(),
            behind: BTreeSet::new(),
        }
    }

    pub fn expect_in_step(&mut self, weight: WeightId) {
        self.behind.insert(weight);
    }

    fn is_between_steps(&self) -> bool {
        self.ahead.is_empty() || self.behind.is_empty()
    }

    fn is_due(&self, now: Instant) -> bool {
        let period = self.schedule.as_ref().and_then(|schedule| schedule.period);
        let elapsed = period.is_some_and(|period| now - self.last >= period);
        elapsed && self.unsaved_changes && self.writing.is_empty()
    }
}

impl Ledger {
    /// Call it just before `weight` ends a synchronous or federated round.
    pub(super) fn before_round_ends(&mut self, weight: WeightId) {
        if self.saving.ahead.contains(&weight) {
            self.saving.behind = mem::take(&mut self.saving.ahead);
            self.save_if_due();
        }
        self.saving.behind.remove(&weight);
        self.saving.ahead.insert(weight);
    }

    pub(super) fn save_if_due(&mut self) {
        let stopping = self.saving.stopping_since.map(|since| self.now - since);
        let all_gone = || {
            self.clients
                .all()
                .all(|client| self.clients.is_gone(client))
        };
        if stopping.is_some_and(|t| t >= STOP_GRACE || self.saving.is_between_steps() || all_gone())
        {
            self.finish();
        } else if self.saving.is_between_steps() && self.saving.is_due(self.now) {
            self.save(None, false);
        }
    }

    pub(super) fn save_for(&mut self, call: CallId) -> Result<()> {
        if self.saving.schedule.is_none() {
            let message = "the servers have no folder for checkpoints: start them with \
                           --checkpoint-dir";
            return Err(refusal("checkpoint", message));
        }
        self.save(Some(call), false);
        Ok(())
    }

    fn save(&mut self, call: Option<CallId>, aside: bool) {
        self.saving.unsaved_changes = false;
        self.saving.any_saved = true;
        self.saving.writing.push_back(call);
        self.command(Command::Checkpoint { aside });
    }

    /// Reports how the oldest [`Command::Checkpoint`] went.
    pub fn saved(&mut self, outcome: Result<()>, now: Instant) {
        self.saving.last = now;
        self.saving.unsaved_changes |= outcome.is_err();
        if let Some(call) = self.saving.writing.pop_front().flatten() {
            self.answers.push((call, outcome.map(|()| Answer::Done)));
        }
    }

    /// Ends the service after the present training step, with a last checkpoint.
    pub fn stop(&mut self, now: Instant) {
        if self.failure.is_none() {
            self.saving.stopping_since.get_or_insert(now);
            self.tick(now);
        }
    }

    fn finish(&mut self) {
        self.saving.stopping_since = None;
        if self.saving.schedule.is_some() && self.saving.unsaved_changes {
            // It may be a torn step, or weights that are not all pushed in every step.
            self.save(
                None,
                !self.saving.is_between_steps() && self.saving.any_saved,
            );
        }
        self.command(Command::Stop);
        let message = "the servers were told to stop";
        self.fail(Error::new(ErrorKind::Left, "serve", message));
    }
}
