//! Who is gone from one gang, who its hub is, and why it failed.

use super::activity::Activity;
use super::agreement::Agreement;
use super::failure::{FailureState, Scope};
use super::inquiry::Inquiry;
use super::io::ControlIo;
use super::messages::{Absence, Cause, ControlMessage, Departure};
use super::recorder::Recorder;
use super::{GangHealth, Members};
use crate::logging::{info, warn};
use crate::sys::limits::Limit;
use crate::{Error, ErrorKind, text};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

/// A rank that has stood still reads in this time what the others told it meanwhile.
const CATCHING_UP: Duration = Duration::from_secs(1);
/// For each quiet rank that could be the hub, this many are tried.
const SUCCESSORS: usize = 4;

pub(super) struct GangMonitor {
    pub members: Arc<Members>,
    pub recorder: Arc<Recorder>,
    state: Arc<FailureState>,
    pub timeout: Duration,
    pub heartbeat_timeout: Duration,
    pub gone: BTreeMap<usize, Absence>,
    /// Those among the gone that have spoken since.
    pub revived: BTreeSet<usize>,
    /// The lowest rank that is not gone.
    pub hub: usize,
    /// Whether this rank has spoken to that hub. A later hub is contacted only when needed, or
    /// the end of every job would open a connection between every two ranks.
    entered: bool,
    /// Whether this rank watches all the others.
    serving: bool,
    /// Those that have spoken to this rank since rank 0 left, and so would tell it their goodbye.
    heard_from: BTreeSet<usize>,
    pub failure: Option<Error>,
    /// Whether the failure is this rank's own, and no hub has passed one on.
    unannounced: bool,
    /// What the others hold against this rank, once they go on without it.
    removed: Option<Absence>,
    /// When this rank woke from standing still, until it is sure that it was not removed.
    pub woke_at: Option<Duration>,
    pub activity: Activity,
    pub inquiry: Inquiry,
    pub agreement: Agreement,
}

impl GangMonitor {
    pub fn new(gang: &GangHealth, heartbeat_timeout: Duration, io: &mut dyn ControlIo) -> Self {
        let mut monitor = Self {
            members: gang.members.clone(),
            recorder: gang.recorder.clone(),
            state: gang.failure.clone(),
            timeout: gang.timeout,
            heartbeat_timeout,
            gone: BTreeMap::new(),
            revived: BTreeSet::new(),
            hub: 0,
            entered: false,
            serving: false,
            heard_from: BTreeSet::new(),
            failure: None,
            unannounced: false,
            removed: None,
            woke_at: None,
            activity: Activity::default(),
            inquiry: Inquiry::default(),
            agreement: Agreement::default(),
        };
        monitor.tell_hub(ControlMessage::Enter, io);
        monitor
    }

    /// The members that are not gone, this rank included.
    pub fn present(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.members.size()).filter(|rank| !self.gone.contains_key(rank))
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        self.present().filter(|&rank| rank != self.members.rank)
    }

    pub fn is_hub(&self) -> bool {
        self.hub == self.members.rank
    }

    pub fn send(&self, rank: usize, message: ControlMessage, io: &mut dyn ControlIo) {
        io.send(self.members.job_ranks[rank], self.members.id, message);
    }

    pub fn tell_others(&self, message: &ControlMessage, io: &mut dyn ControlIo) {
        for rank in self.others() {
            self.send(rank, message.clone(), io);
        }
    }

    /// Tells `rank` all that it may have missed. The failure goes first, as the first cause.
    pub fn send_state(&self, rank: usize, io: &mut dyn ControlIo) {
        if let Some(error) = &self.failure {
            self.send(rank, ControlMessage::Failed(error.clone()), io);
        }
        for (&gone, absence) in &self.gone {
            self.send(rank, ControlMessage::Gone(gone, absence.clone()), io);
        }
    }

    fn enter(&mut self, io: &mut dyn ControlIo) {
        if self.is_hub() {
            self.serve(io);
        } else if !std::mem::replace(&mut self.entered, true) {
            self.send_state(self.hub, io);
        }
    }

    pub fn tell_hub(&mut self, message: ControlMessage, io: &mut dyn ControlIo) {
        self.enter(io);
        self.send(self.hub, message, io);
    }

    fn serve(&mut self, io: &mut dyn ControlIo) {
        if std::mem::replace(&mut self.serving, true) {
            return;
        }
        for rank in self.others() {
            io.connect(self.members.job_ranks[rank]);
            if !self.gone.is_empty() {
                self.send_state(rank, io);
                self.send(rank, ControlMessage::RollCall, io);
            }
        }
    }

    /// A message from this rank's own calls.
    pub fn originate(&mut self, message: ControlMessage, io: &mut dyn ControlIo) {
        match message {
            _ if self.removed.is_some() => {}
            ControlMessage::Failed(_) if self.failure.is_some() => {}
            ControlMessage::Failed(error) if self.is_hub() => self.fail(error, io),
            ControlMessage::Failed(error) => {
                self.tell_hub(ControlMessage::Failed(error.clone()), io);
                // Whoever else needs a rank that has left finds that out for itself.
                self.unannounced = error.kind() != ErrorKind::Left;
                self.failure = Some(error);
            }
            ControlMessage::Enter if self.entered || self.serving => {}
            message => self.tell_hub(message, io),
        }
    }

    /// Fails the gang because this rank has reached `limit`.
    pub fn reach_limit(&mut self, limit: Limit, io: &mut dyn ControlIo) {
        if self.failure.is_none() && self.members.size() > 1 {
            let error = self.members.at_limit(limit);
            self.originate(ControlMessage::Failed(error.clone()), io);
            self.state.record_failure(Some(error), Scope::EveryCall);
        }
    }

    /// A message from the job's rank `from`.
    pub fn receive(&mut self, from: usize, message: ControlMessage, io: &mut dyn ControlIo) {
        let from = self.members.rank_of(from);
        let Some(from) = from.filter(|_| message.fits(self.members.size())) else {
            return;
        };
        if let Some(absence) = &self.removed {
            if message.expects_answer() {
                self.send(
                    from,
                    ControlMessage::Gone(self.members.rank, absence.clone()),
                    io,
                );
            }
            return;
        }
        if let Some(absence) = self.gone.get(&from) {
            // It may have woken, and must not be believed about the others.
            if message.expects_answer() {
                self.send(from, ControlMessage::Gone(from, absence.clone()), io);
            }
            self.revived.insert(from);
            if !matches!(message, ControlMessage::Decided(_)) {
                return;
            }
        }
        if matches!(
            message,
            ControlMessage::Enter | ControlMessage::Suspect(_) | ControlMessage::Vote(_)
        ) {
            self.serve(io);
        }
        match message {
            ControlMessage::Enter => {
                self.send_state(from, io);
                if self.first_hub_has_left() {
                    self.send(from, ControlMessage::RollCall, io);
                }
            }
            ControlMessage::Suspect(_) if self.failure.is_some() => self.send_state(from, io),
            ControlMessage::Suspect(suspicion) => self.consider_suspicion(from, suspicion, io),
            ControlMessage::Gone(rank, absence) => self.mark_gone(rank, absence, io),
            ControlMessage::Failed(error) => {
                self.unannounced = false;
                self.fail(error, io);
            }
            ControlMessage::RollCall => {
                let decision = self.agreement.decision().cloned();
                self.send(
                    from,
                    decision.map_or(ControlMessage::Present, ControlMessage::Decided),
                    io,
                );
            }
            ControlMessage::Present => {}
            ControlMessage::Ask { round, call } => {
                let report = self.recorder.report(call);
                self.send(from, ControlMessage::Tell(round, report), io);
            }
            ControlMessage::Tell(round, report) => self.consider_report(from, round, report, io),
            ControlMessage::Warning(text) => warn!("rank {}: {text}", self.members.rank),
            ControlMessage::Vote(ballot) => self.consider_vote(from, ballot, io),
            ControlMessage::Decided(decision) => self.consider_decision(from, decision, io),
        }
        if self.first_hub_has_left() {
            self.heard_from.insert(from);
        }
    }

    fn first_hub_has_left(&self) -> bool {
        matches!(self.gone.get(&0), Some(Absence::Left(_)))
    }

    /// Adopts the first failure. The hub passes it on.
    pub fn fail(&mut self, error: Error, io: &mut dyn ControlIo) {
        if self.failure.is_some() {
            return;
        }
        if self.is_hub() {
            self.serve(io);
        }
        if self.serving {
            self.tell_others(&ControlMessage::Failed(error.clone()), io);
        }
        self.adopt(error, io);
    }

    fn adopt(&mut self, error: Error, io: &mut dyn ControlIo) {
        if self.failure.is_some() {
            return;
        }
        let (rank, text) = (self.members.rank, error.message());
        info!("rank {rank}'s gang has failed: {text}");
        // A death or a departure spoils nothing that has arrived.
        let scope = match error.kind() {
            ErrorKind::Died => Scope::NoCallYet,
            ErrorKind::Left => Scope::CallsThatWait,
            _ => Scope::EveryCall,
        };
        self.failure = Some(error.clone());
        self.state.record_failure(Some(error), scope);
        if scope == Scope::NoCallYet {
            io.end_last_calls(self.state.clone());
        }
    }

    /// The others go on without this rank, because of `what`. From now on it only says so.
    pub fn accept_removal(&mut self, absence: Absence, what: &str, io: &mut dyn ControlIo) {
        let (me, what) = (self.members.rank, format!("was removed: {what}"));
        let message = ControlMessage::Gone(me, absence.clone());
        self.watchers(io)
            .into_iter()
            .for_each(|rank| io.send(rank, self.members.id, message.clone()));
        self.removed = Some(absence);
        let error = self.members.blame(ErrorKind::Removed, me, &what);
        self.state.record_removal(error.clone());
        self.agreement.settle(Err(error));
    }

    /// Records that `rank` is gone.
    pub fn mark_gone(&mut self, rank: usize, absence: Absence, io: &mut dyn ControlIo) {
        if rank == self.members.rank {
            let what = match absence {
                Absence::Silent(silence) => {
                    let silence = text::seconds(silence);
                    format!("the others heard nothing from it for {silence}")
                }
                _ => "the others' connections to it were refused".into(),
            };
            return self.accept_removal(absence, &what, io);
        }
        if self.gone.contains_key(&rank) {
            return;
        }
        let message = ControlMessage::Gone(rank, absence.clone());
        if matches!(absence, Absence::Silent(_)) && io.knows(self.members.job_ranks[rank]) {
            // It reads this if it ever wakes.
            self.send(rank, message.clone(), io);
        }
        self.gone.insert(rank, absence.clone());
        if self.serving && !matches!(absence, Absence::Left(Departure { closed: true, .. })) {
            self.tell_others(&message, io);
        }
        match absence {
            Absence::Exited => {
                let what = "died: its process ended without leaving the gang";
                self.adopt(self.members.blame(ErrorKind::Died, rank, what), io);
            }
            Absence::Silent(silence) => {
                let silence = text::seconds(silence);
                let what = format!("has been silent for {silence}: it is frozen or cut off");
                self.adopt(self.members.blame(ErrorKind::Unresponsive, rank, &what), io);
            }
            Absence::Vanished | Absence::Unreachable => self.state.note_departure(rank, None),
            Absence::Left(departure) => self.state.note_departure(rank, Some(departure)),
        }
        if rank == self.hub {
            let hub = self.present().next().unwrap_or(self.members.rank);
            (self.hub, self.entered) = (hub, false);
            self.state.note_hub(hub);
            if self.unannounced && self.first_hub_has_left() {
                self.enter(io);
            }
            self.vote_at_hub(io);
        }
        self.advance_agreement(io);
    }

    /// Looks for watched ranks that have exited or fallen silent, and at every time limit.
    pub fn review(&mut self, io: &mut dyn ControlIo) {
        if self.removed.is_some() {
            return;
        }
        if let Some(stall) = self.recorder.take_stall() {
            self.originate(ControlMessage::Suspect(stall), io);
        }
        while self.entered && self.examine(self.hub, io) {}
        if self.serving {
            for rank in 0..self.members.size() {
                self.examine(rank, io);
            }
        } else if self.entered {
            self.watch_successors(io);
        }
        self.confirm_membership(io);
        self.advance_inquiry(io);
        self.advance_agreement(io);
    }

    /// Whether `rank` turns out to be gone.
    fn examine(&mut self, rank: usize, io: &mut dyn ControlIo) -> bool {
        let in_job = self.members.job_ranks[rank];
        let may_have_left = self.first_hub_has_left() && !self.heard_from.contains(&rank);
        let absence = if rank == self.members.rank || self.gone.contains_key(&rank) {
            return false;
        } else if io.has_exited(in_job) {
            match may_have_left {
                true => Absence::Vanished,
                false => Absence::Exited,
            }
        } else if may_have_left && io.refuses(in_job) {
            Absence::Unreachable
        } else if io.silence(in_job) >= self.heartbeat_timeout {
            Absence::Silent(self.heartbeat_timeout)
        } else {
            return false;
        };
        self.mark_gone(rank, absence, io);
        true
    }

    /// While the hub is quiet, listens for its successors too. If they are on its host and that is cut
    /// off, their heartbeat timeouts then run together, and not one after another.
    fn watch_successors(&self, io: &mut dyn ControlIo) {
        let successors = self.present().take_while(|&rank| rank < self.members.rank);
        let successors = successors.map(|rank| self.members.job_ranks[rank]);
        let is_quiet =
            |&rank: &usize| io.silence(rank) >= self.heartbeat_timeout / 4 || io.refuses(rank);
        let quiet = successors.clone().take_while(is_quiet).count();
        successors
            .take(SUCCESSORS * quiet)
            .for_each(|rank| io.connect(rank));
    }

    /// A rank that stood still was told if it was removed, unless its hub had gone before.
    pub fn confirm_membership(&mut self, io: &dyn ControlIo) {
        let caught_up = |at: &mut Duration| self.gone.is_empty() && io.since(*at) >= CATCHING_UP;
        self.woke_at.take_if(caught_up);
    }

    /// The job's ranks that may be watching this one.
    fn watchers(&self, io: &dyn ControlIo) -> Vec<usize> {
        let in_job = |rank: usize| self.members.job_ranks[rank];
        let watches = |&rank: &usize| {
            self.serving || rank == self.hub && (self.entered || io.knows(in_job(rank)))
        };
        self.others().filter(watches).map(in_job).collect()
    }

    /// What this rank says on leaving, and to which of the job's ranks.
    pub fn goodbye(
        self,
        closed: bool,
        after: Option<Cause>,
        io: &dyn ControlIo,
    ) -> (Vec<ControlMessage>, Vec<usize>) {
        let gang = &self.members;
        if let Some(absence) = self.removed {
            return (vec![ControlMessage::Gone(gang.rank, absence)], Vec::new());
        }
        let decision = self.agreement.decision().cloned();
        let departure = Departure {
            calls: self.recorder.completed(),
            closed,
            moved_on: decision.as_ref().is_some_and(|each| each.has_quorum()),
            after,
        };
        let failure = self.failure.clone().map(ControlMessage::Failed);
        let mut messages: Vec<_> = failure.into_iter().collect();
        messages.extend(decision.map(ControlMessage::Decided));
        messages.push(ControlMessage::Gone(gang.rank, Absence::Left(departure)));
        (messages, self.watchers(io))
    }
}
