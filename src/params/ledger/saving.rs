//! When a checkpoint is taken, and how the service ends.
//!
//! Any point in the stream of commands is consistent across shards, but a job can be resumed only
//! from a point between two training steps.

use super::{CallId, Ledger, Presence};
use crate::params::Mode;
use crate::params::checks::refusal;
use crate::params::protocol::{Answer, Command};
use crate::roles::{Role, describe};
use crate::{Error, ErrorKind, Result, text};
use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

/// How long a checkpoint waits for the present step to end before the server acts: it stops
/// regardless, or reports that the checkpoint is overdue.
const GRACE: Duration = Duration::from_secs(2);

/// Rounds have paused when none has ended for this long, or for the period if that is longer.
const PAUSE: Duration = Duration::from_secs(1);

/// How long a requested checkpoint waits for steps to end, beyond twice the time that one takes.
const PATIENCE: Duration = Duration::from_secs(10);

/// Where checkpoints are wanted at all.
pub(in crate::params) struct Schedule {
    pub period: Option<Duration>,
}

pub(super) struct Saving {
    schedule: Option<Schedule>,
    began: Instant,
    last: Instant,
    pub last_round: Instant,
    pub unsaved_changes: bool,
    /// For each checkpoint that is being written, who asked for it.
    writing: VecDeque<Vec<CallId>>,
    /// Since when a checkpoint is due, and after how long that is next reported.
    due: Option<(Instant, Duration)>,
    stopping_since: Option<Instant>,
    pub held: Vec<HeldCall>,
    /// The calls of `checkpoint` that wait for other clients' steps to end.
    pub requests: Vec<HeldCall>,
    /// When each client last ended a step, and how long the longest step took.
    step_ends: Vec<Instant>,
    longest_step: Duration,
    /// After a client was held in vain, none is held before this.
    hold_from: Instant,
}

/// A client that waits between two steps for the others to end theirs. Asynchronous clients
/// might otherwise never all be between two steps at once.
pub(super) struct HeldCall {
    pub call: CallId,
    client: usize,
    since: Instant,
    limit: Duration,
}

impl Saving {
    pub fn new(schedule: Option<Schedule>, clients: usize, now: Instant) -> Self {
        Self {
            schedule,
            began: now,
            last: now,
            last_round: now,
            unsaved_changes: false,
            writing: VecDeque::new(),
            due: None,
            stopping_since: None,
            held: Vec::new(),
            requests: Vec::new(),
            step_ends: vec![now; clients],
            longest_step: Duration::ZERO,
            hold_from: now,
        }
    }

    fn period(&self) -> Option<Duration> {
        self.schedule.as_ref().and_then(|schedule| schedule.period)
    }

    fn has_elapsed(&self, now: Instant) -> bool {
        self.writing.is_empty() && self.period().is_some_and(|p| now - self.last >= p)
    }

    fn is_due(&self, now: Instant) -> bool {
        self.has_elapsed(now) && self.unsaved_changes
    }

    /// One checkpoint is written at a time, and training goes on meanwhile.
    fn is_requested(&self) -> bool {
        self.writing.is_empty() && !self.requests.is_empty()
    }

    /// Whether a checkpoint may be taken as soon as the steps allow.
    pub fn is_wanted(&self, now: Instant) -> bool {
        self.stopping_since.is_some() || self.is_requested() || self.has_elapsed(now)
    }

    pub fn note_arrival(&mut self, client: usize, now: Instant) {
        self.step_ends
            .resize(self.step_ends.len().max(client + 1), now);
        self.step_ends[client] = now;
    }

    /// Notes a step that took `time`, and has ended at some moment before `now`.
    pub fn note_late_step_end(&mut self, client: usize, time: Duration, now: Instant) {
        let time = time.min(now - self.began);
        self.longest_step = self.longest_step.max(time);
        self.step_ends[client] = now - time;
    }
}

impl Ledger {
    pub(super) fn save_if_due(&mut self) {
        if !self.saving.is_wanted(self.now) || !self.recall() {
            return;
        }
        self.save_if_requested();
        let all_gone = || self.clients.all().all(|c| self.clients.is_gone(c));
        if let Some(since) = self.saving.stopping_since {
            let crashed = self.steps.fatal_crashes().next().is_some();
            let is_whole = match (crashed, all_gone()) {
                (true, _) => self.is_whole_after_crash(),
                (false, true) => self.steps.nothing_is_split(),
                (false, false) => self.is_between_steps(PAUSE),
            };
            if is_whole || all_gone() || self.now - since >= GRACE {
                self.finish(is_whole);
            }
        } else if self.failure.is_none() && self.saving.is_due(self.now) && !all_gone() {
            let period = self.saving.period().unwrap_or_default();
            match self.is_between_steps(period.max(PAUSE)) {
                true => self.save(Vec::new(), false),
                false => self.report_if_overdue(period.max(GRACE)),
            }
        }
    }

    fn save_if_requested(&mut self) {
        if !self.saving.is_requested() && self.saving.stopping_since.is_none() {
            return;
        }
        let mut served = Vec::new();
        for request in mem::take(&mut self.saving.requests) {
            let crashed = Vec::from_iter(self.steps.crashed_inside_step());
            let error = if !crashed.is_empty() {
                let why = "the weights hold part of a training step of";
                self.clients.blame(&crashed, "checkpoint", why)
            } else if self.steps.nothing_is_split() {
                served.push(request.call);
                continue;
            } else if self.clients.is_gone(request.client) {
                self.clients.gone_error(request.client)
            } else if self.now - request.since >= request.limit {
                let inside = self.clients.all().filter(|&c| self.steps.is_inside_step(c));
                let why = format!(
                    "nothing was written: after {}, a training step is still unfinished by",
                    text::seconds(request.limit)
                );
                self.clients
                    .blame(&Vec::from_iter(inside), "checkpoint", &why)
            } else {
                self.saving.requests.push(request);
                continue;
            };
            self.answers.push((request.call, Err(error)));
        }
        if !served.is_empty() {
            self.save(served, false);
        }
    }

    fn is_between_steps(&self, pause: Duration) -> bool {
        let paused = self.now - self.saving.last_round >= pause;
        self.steps.is_between_steps(paused)
    }

    /// Nothing that follows can confirm a guess now, so the step must have reached every weight.
    fn is_whole_after_crash(&self) -> bool {
        let rounds = || self.catalog.weights.iter().map(|weight| &weight.rounds);
        let all_have_rounds = rounds().all(|r| !matches!(r.mode, Mode::Asynchronous(_)));
        let is_even = |client: usize| {
            let counts: BTreeSet<_> = rounds().map(|r| r.stepped_pushes(client)).collect();
            all_have_rounds || self.steps.declares(client) || counts.len() == 1
        };
        self.steps.is_between_steps(false) && self.steps.fatal_crashes().all(is_even)
    }

    fn report_if_overdue(&mut self, first_after: Duration) {
        let (since, report_after) = self.saving.due.get_or_insert((self.now, first_after));
        let waited = self.now - *since;
        if waited >= *report_after {
            *report_after = report_after.saturating_mul(2);
            self.warnings.push(format!(
                "a checkpoint is overdue by {}: it waits for the present training step to end. \
                 If steps differ in the weights that they push, call end_step after each",
                text::seconds(waited)
            ));
        }
    }

    /// The answer comes from [`Self::release_held_calls`].
    pub(super) fn end_step(&mut self, call: CallId, client: usize, timeout: Duration) {
        self.steps.end_step(client);
        let step_time = self.now - mem::replace(&mut self.saving.step_ends[client], self.now);
        self.saving.longest_step = self.saving.longest_step.max(step_time);
        self.saving.held.push(HeldCall {
            call,
            client,
            since: self.now,
            limit: (step_time + GRACE).min(timeout),
        });
    }

    pub(super) fn release_held_calls(&mut self) {
        if self.saving.held.is_empty() {
            return;
        }
        let (saving, now) = (&mut self.saving, self.now);
        for held in saving.held.iter().filter(|h| now - h.since >= h.limit) {
            saving.hold_from = now + 4 * held.limit;
        }
        let is_wanted = saving.is_requested()
            || saving.stopping_since.is_some()
            || (saving.is_due(now) && now >= saving.hold_from);
        // Another client may have begun its next step, and need this one to finish it.
        let mut needed = BTreeSet::new();
        if is_wanted {
            for id in self.steps.pending_weights() {
                needed.extend(self.catalog.weights[id].rounds.missing(&self.clients));
            }
        }
        let released = saving.held.extract_if(.., |held| {
            !is_wanted || needed.contains(&held.client) || self.clients.is_gone(held.client)
        });
        self.answers
            .extend(released.map(|held| (held.call, Ok(Answer::Done))));
    }

    /// The answer comes once the checkpoint is written, or from [`Self::save_if_requested`].
    pub(super) fn save_for(
        &mut self,
        call: CallId,
        client: usize,
        timeout: Duration,
    ) -> Result<()> {
        if self.saving.schedule.is_none() {
            let message = "the servers have no folder for checkpoints: start them with \
                           --checkpoint-dir";
            return Err(refusal("checkpoint", message));
        } else if !self.steps.vouch(client) {
            let message = "this client has pushed since its last end_step: call end_step first";
            return Err(refusal("checkpoint", message));
        }
        self.saving.requests.push(HeldCall {
            call,
            client,
            since: self.now,
            limit: (2 * self.saving.longest_step + PATIENCE).min(timeout),
        });
        Ok(())
    }

    fn save(&mut self, calls: Vec<CallId>, mid_step: bool) {
        let inside = self.steps.crashed_inside_step().next();
        let mid_step = mid_step || inside.is_some();
        let cause = inside.or_else(|| self.steps.fatal_crashes().next());
        if let Some(client) = cause.filter(|_| mid_step) {
            let how = match self.steps.declares(client) {
                true => "with a step that end_step had not completed",
                false => "without a clean close, and had never called end_step",
            };
            let client = describe(Role::Client, client, self.clients.servers);
            self.warnings.push(format!("{client} ended {how}"));
        }
        self.saving.unsaved_changes = false;
        self.saving.due = None;
        self.saving.writing.push_back(calls);
        self.command(Command::Checkpoint { mid_step });
    }

    /// Reports how the oldest [`Command::Checkpoint`] went.
    pub fn saved(&mut self, outcome: Result<()>, now: Instant) {
        self.saving.last = now;
        self.saving.unsaved_changes |= outcome.is_err();
        for call in self.saving.writing.pop_front().unwrap_or_default() {
            self.answers
                .push((call, outcome.clone().map(|()| Answer::Done)));
        }
        // Their patience is for steps, and not for the disk.
        for request in &mut self.saving.requests {
            request.since = now;
        }
    }

    /// Ends the service after the present training step, with a last checkpoint.
    pub fn stop(&mut self, now: Instant) {
        if self.failure.is_none() {
            self.saving.stopping_since.get_or_insert(now);
            self.tick(now);
        }
    }

    fn finish(&mut self, is_whole: bool) {
        self.saving.stopping_since = None;
        if self.saving.schedule.is_some() && self.saving.unsaved_changes {
            self.save(Vec::new(), !is_whole);
        }
        self.command(Command::Stop);
        let message = "the servers were told to stop";
        self.fail(Error::new(ErrorKind::Left, "serve", message));
    }

    /// Once the service has ended: fails if a client closed on a push that then made no step, or if
    /// a deadline dropped the last updates of a weight.
    pub fn check_no_push_is_lost(&self) -> Result<()> {
        for weight in &self.catalog.weights {
            if let Some(round) = weight.rounds.dropped {
                let message = format!(
                    "the last updates of {:?} made no step: round {round} missed its deadline",
                    weight.spec.name
                );
                return Err(Error::new(ErrorKind::Timeout, "serve", message));
            }
        }
        let closed = |&client: &usize| self.clients.is(client, Presence::Closed);
        let lost = |client| Some((client, self.steps.promised(client).next()?));
        let Some((client, id)) = self.clients.all().filter(closed).find_map(lost) else {
            return Ok(());
        };
        let weight = &self.catalog.weights[id];
        let what = format!(
            "a push of {} made no step: the job ended while round {} of {:?} waited for",
            describe(Role::Client, client, self.clients.servers),
            weight.rounds.round,
            weight.spec.name
        );
        let missing: Vec<_> = weight.rounds.missing(&self.clients).collect();
        Err(self.clients.blame(&missing, "serve", &what))
    }
}
