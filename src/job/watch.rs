//! Who is gone from one gang, who its hub is, and why it failed.

use super::Membership;
use super::agreement::Agreement;
use super::inquiry::Inquiry;
use super::membership::Reach;
use super::notes::{Absence, Cause, Departure, Note};
use super::post::Post;
use crate::logging::{info, warn};
use crate::{Error, ErrorKind, text};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

/// A rank that has stood still reads in this time what the others told it meanwhile.
const CATCHING_UP: Duration = Duration::from_secs(1);
/// For each quiet rank that could be the hub, this many are tried.
const SCOUTED: usize = 4;

pub(super) struct Watch {
    pub gang: Arc<Membership>,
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
    acquainted: BTreeSet<usize>,
    pub failure: Option<Error>,
    /// Whether the failure is this rank's own, and no hub has passed one on.
    unannounced: bool,
    /// What the others hold against this rank, once they go on without it.
    removed: Option<Absence>,
    /// When this rank woke from standing still, until it is sure that it was not removed.
    pub woke_at: Option<Duration>,
    pub inquiry: Inquiry,
    pub agreement: Agreement,
}

impl Watch {
    pub fn new(gang: Arc<Membership>, heartbeat_timeout: Duration, post: &mut dyn Post) -> Self {
        let mut watch = Self {
            gang,
            heartbeat_timeout,
            gone: BTreeMap::new(),
            revived: BTreeSet::new(),
            hub: 0,
            entered: false,
            serving: false,
            acquainted: BTreeSet::new(),
            failure: None,
            unannounced: false,
            removed: None,
            woke_at: None,
            inquiry: Inquiry::default(),
            agreement: Agreement::default(),
        };
        watch.tell_hub(Note::Enter, post);
        watch
    }

    /// The members that are not gone, this rank included.
    pub fn present(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.gang.size()).filter(|rank| !self.gone.contains_key(rank))
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        self.present().filter(|&rank| rank != self.gang.rank)
    }

    pub fn is_hub(&self) -> bool {
        self.hub == self.gang.rank
    }

    pub fn send(&self, rank: usize, note: Note, post: &mut dyn Post) {
        post.send(self.gang.members[rank], self.gang.id, note);
    }

    pub fn tell_others(&self, note: &Note, post: &mut dyn Post) {
        for rank in self.others() {
            self.send(rank, note.clone(), post);
        }
    }

    /// Tells `rank` all that it may have missed. The failure goes first, as the first cause.
    pub fn brief(&self, rank: usize, post: &mut dyn Post) {
        if let Some(error) = &self.failure {
            self.send(rank, Note::Failed(error.clone()), post);
        }
        for (&gone, absence) in &self.gone {
            self.send(rank, Note::Gone(gone, absence.clone()), post);
        }
    }

    fn enter(&mut self, post: &mut dyn Post) {
        if self.is_hub() {
            self.serve(post);
        } else if !std::mem::replace(&mut self.entered, true) {
            self.brief(self.hub, post);
        }
    }

    pub fn tell_hub(&mut self, note: Note, post: &mut dyn Post) {
        self.enter(post);
        self.send(self.hub, note, post);
    }

    fn serve(&mut self, post: &mut dyn Post) {
        if std::mem::replace(&mut self.serving, true) {
            return;
        }
        for rank in self.others() {
            post.connect(self.gang.members[rank]);
            if !self.gone.is_empty() {
                self.brief(rank, post);
                self.send(rank, Note::RollCall, post);
            }
        }
    }

    /// A note from this rank's own calls.
    pub fn originate(&mut self, note: Note, post: &mut dyn Post) {
        match note {
            _ if self.removed.is_some() => {}
            Note::Failed(_) if self.failure.is_some() => {}
            Note::Failed(error) if self.is_hub() => self.fail(error, post),
            Note::Failed(error) => {
                self.tell_hub(Note::Failed(error.clone()), post);
                // Whoever else needs a rank that has left finds that out for itself.
                self.unannounced = error.kind() != ErrorKind::Left;
                self.failure = Some(error);
            }
            Note::Enter if self.entered || self.serving => {}
            note => self.tell_hub(note, post),
        }
    }

    /// A note from the job's rank `from`.
    pub fn receive(&mut self, from: usize, note: Note, post: &mut dyn Post) {
        let from = self.gang.rank_of(from);
        let Some(from) = from.filter(|_| note.fits(self.gang.size())) else {
            return;
        };
        if let Some(absence) = &self.removed {
            if note.expects_answer() {
                self.send(from, Note::Gone(self.gang.rank, absence.clone()), post);
            }
            return;
        }
        if let Some(absence) = self.gone.get(&from) {
            // It may have woken, and must not be believed about the others.
            if note.expects_answer() {
                self.send(from, Note::Gone(from, absence.clone()), post);
            }
            self.revived.insert(from);
            if !matches!(note, Note::Decided(_)) {
                return;
            }
        }
        if matches!(note, Note::Enter | Note::Suspect(_) | Note::Vote(_)) {
            self.serve(post);
        }
        match note {
            Note::Enter => {
                self.brief(from, post);
                if self.first_hub_has_left() {
                    self.send(from, Note::RollCall, post);
                }
            }
            Note::Suspect(_) if self.failure.is_some() => self.brief(from, post),
            Note::Suspect(suspicion) => self.consider_suspicion(from, suspicion, post),
            Note::Gone(rank, absence) => self.lose(rank, absence, post),
            Note::Failed(error) => {
                self.unannounced = false;
                self.fail(error, post);
            }
            Note::RollCall => {
                let decision = self.agreement.decision().cloned();
                self.send(from, decision.map_or(Note::Present, Note::Decided), post);
            }
            Note::Present => {}
            Note::Ask { round, call } => {
                let report = self.gang.recorder.report(call);
                self.send(from, Note::Tell(round, report), post);
            }
            Note::Tell(round, report) => self.consider_report(from, round, report, post),
            Note::Warning(text) => warn!("rank {}: {text}", self.gang.rank),
            Note::Vote(ballot) => self.consider_vote(from, ballot, post),
            Note::Decided(decision) => self.consider_decision(from, decision, post),
        }
        if self.first_hub_has_left() {
            self.acquainted.insert(from);
        }
    }

    fn first_hub_has_left(&self) -> bool {
        matches!(self.gone.get(&0), Some(Absence::Left(_)))
    }

    /// Adopts the first failure. The hub passes it on.
    pub fn fail(&mut self, error: Error, post: &mut dyn Post) {
        if self.failure.is_some() {
            return;
        }
        if self.is_hub() {
            self.serve(post);
        }
        if self.serving {
            self.tell_others(&Note::Failed(error.clone()), post);
        }
        self.adopt(error, post);
    }

    fn adopt(&mut self, error: Error, post: &mut dyn Post) {
        if self.failure.is_some() {
            return;
        }
        let (rank, text) = (self.gang.rank, error.message());
        info!("rank {rank}'s gang has failed: {text}");
        // A death or a departure spoils nothing that has arrived.
        let reach = match error.kind() {
            ErrorKind::Died => Reach::NoCallYet,
            ErrorKind::Left => Reach::CallsThatWait,
            _ => Reach::EveryCall,
        };
        self.failure = Some(error.clone());
        self.gang.suffer(Some(error), reach);
        if reach == Reach::NoCallYet {
            post.end_last_calls(self.gang.clone());
        }
    }

    /// The others go on without this rank, because of `what`. From now on it only says so.
    pub fn step_down(&mut self, absence: Absence, what: &str, post: &mut dyn Post) {
        let (me, what) = (self.gang.rank, format!("was removed: {what}"));
        let note = Note::Gone(me, absence.clone());
        self.watchers(post)
            .into_iter()
            .for_each(|rank| post.send(rank, self.gang.id, note.clone()));
        self.removed = Some(absence);
        let error = self.gang.blame(ErrorKind::Removed, me, &what);
        self.gang.suffer_removal(error.clone());
        self.agreement.settle(Err(error));
    }

    /// Records that `rank` is gone.
    pub fn lose(&mut self, rank: usize, absence: Absence, post: &mut dyn Post) {
        if rank == self.gang.rank {
            let what = match absence {
                Absence::Silent(silence) => {
                    let silence = text::seconds(silence);
                    format!("the others heard nothing from it for {silence}")
                }
                _ => "the others' connections to it were refused".into(),
            };
            return self.step_down(absence, &what, post);
        }
        if self.gone.contains_key(&rank) {
            return;
        }
        let note = Note::Gone(rank, absence.clone());
        if matches!(absence, Absence::Silent(_)) && post.knows(self.gang.members[rank]) {
            // It reads this if it ever wakes.
            self.send(rank, note.clone(), post);
        }
        self.gone.insert(rank, absence.clone());
        if self.serving && !matches!(absence, Absence::Left(Departure { closed: true, .. })) {
            self.tell_others(&note, post);
        }
        match absence {
            Absence::Exited => {
                let what = "died: its process ended without leaving the gang";
                self.adopt(self.gang.blame(ErrorKind::Died, rank, what), post);
            }
            Absence::Silent(silence) => {
                let silence = text::seconds(silence);
                let what = format!("has been silent for {silence}: it is frozen or cut off");
                self.adopt(self.gang.blame(ErrorKind::Unresponsive, rank, &what), post);
            }
            Absence::Vanished => self.gang.note_departure(rank, None),
            Absence::Left(departure) => self.gang.note_departure(rank, Some(departure)),
        }
        if rank == self.hub {
            let hub = self.present().next().unwrap_or(self.gang.rank);
            (self.hub, self.entered) = (hub, false);
            self.gang.note_hub(hub);
            if self.unannounced && self.first_hub_has_left() {
                self.enter(post);
            }
            self.vote_at_hub(post);
        }
        self.advance_agreement(post);
    }

    /// Looks for watched ranks that have exited or fallen silent, and at every time limit.
    pub fn review(&mut self, post: &mut dyn Post) {
        if self.removed.is_some() {
            return;
        }
        while self.entered && self.examine(self.hub, post) {}
        if self.serving {
            for rank in 0..self.gang.size() {
                self.examine(rank, post);
            }
        } else if self.entered {
            self.scout(post);
        }
        self.settle_doubt(post);
        self.advance_inquiry(post);
        self.advance_agreement(post);
    }

    /// Whether `rank` turns out to be gone.
    fn examine(&mut self, rank: usize, post: &mut dyn Post) -> bool {
        let in_job = self.gang.members[rank];
        let absence = if rank == self.gang.rank || self.gone.contains_key(&rank) {
            return false;
        } else if post.has_exited(in_job) {
            match self.first_hub_has_left() && !self.acquainted.contains(&rank) {
                true => Absence::Vanished,
                false => Absence::Exited,
            }
        } else if post.silence(in_job) >= self.heartbeat_timeout {
            Absence::Silent(self.heartbeat_timeout)
        } else {
            return false;
        };
        self.lose(rank, absence, post);
        true
    }

    /// While the hub is quiet, listens for its heirs too. If they are on its host and that is cut
    /// off, their heartbeat timeouts then run together, and not one after another.
    fn scout(&self, post: &mut dyn Post) {
        let heirs = self.present().take_while(|&rank| rank < self.gang.rank);
        let heirs = heirs.map(|rank| self.gang.members[rank]);
        let is_quiet = |&rank: &usize| {
            post.silence(rank) >= self.heartbeat_timeout / 4 || post.has_exited(rank)
        };
        let quiet = heirs.clone().take_while(is_quiet).count();
        heirs
            .take(SCOUTED * quiet)
            .for_each(|rank| post.connect(rank));
    }

    /// A rank that stood still was told if it was removed, unless its hub had gone before.
    pub fn settle_doubt(&mut self, post: &dyn Post) {
        let caught_up = |at: &mut Duration| self.gone.is_empty() && post.since(*at) >= CATCHING_UP;
        self.woke_at.take_if(caught_up);
    }

    /// The job's ranks that may be watching this one.
    fn watchers(&self, post: &dyn Post) -> Vec<usize> {
        let in_job = |rank: usize| self.gang.members[rank];
        let watches = |&rank: &usize| {
            self.serving || rank == self.hub && (self.entered || post.knows(in_job(rank)))
        };
        self.others().filter(watches).map(in_job).collect()
    }

    /// What this rank says on leaving, and to which of the job's ranks.
    pub fn farewell(
        self,
        closed: bool,
        after: Option<Cause>,
        post: &dyn Post,
    ) -> (Vec<Note>, Vec<usize>) {
        let gang = &self.gang;
        if let Some(absence) = self.removed {
            return (vec![Note::Gone(gang.rank, absence)], Vec::new());
        }
        let decision = self.agreement.decision().cloned();
        let departure = Departure {
            calls: gang.recorder.completed(),
            closed,
            moved_on: decision.as_ref().is_some_and(|each| each.has_quorum()),
            after,
        };
        let failure = self.failure.clone().map(Note::Failed);
        let mut notes: Vec<_> = failure.into_iter().collect();
        notes.extend(decision.map(Note::Decided));
        notes.push(Note::Gone(gang.rank, Absence::Left(departure)));
        (notes, self.watchers(post))
    }
}
