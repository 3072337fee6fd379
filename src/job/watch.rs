//! Who is gone from one gang, who its hub is, and why it failed.

use super::Membership;
use super::agreement::Agreement;
use super::inquiry::Inquiry;
use super::membership::Reach;
use super::notes::{Absence, Departure, Note};
use super::peers::Peers;
use crate::logging::{info, warn};
use crate::{Error, ErrorKind, control, text};
use async_io::Timer;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// After a death, running calls have this long to finish with what the dead rank sent. So a rank
/// that is killed just after its last call seldom fails those who are a moment behind.
const LAST_CALLS: Duration = Duration::from_millis(20);

pub(super) struct Watch {
    pub gang: Arc<Membership>,
    pub gone: BTreeMap<usize, Absence>,
    /// The lowest rank that is not gone.
    pub hub: usize,
    /// Whether this rank has spoken to that hub. A later hub is contacted only when needed, or
    /// the end of every job would open a connection between every two ranks.
    entered: bool,
    /// Whether this rank watches all the others.
    serving: bool,
    pub failure: Option<Error>,
    pub inquiry: Inquiry,
    pub agreement: Agreement,
}

impl Watch {
    pub fn new(gang: Arc<Membership>, peers: &mut Peers) -> Self {
        let mut watch = Self {
            gang,
            gone: BTreeMap::new(),
            hub: 0,
            entered: false,
            serving: false,
            failure: None,
            inquiry: Inquiry::default(),
            agreement: Agreement::default(),
        };
        watch.tell_hub(Note::Enter, peers);
        watch
    }

    /// The members that are not gone, this rank included.
    pub fn present(&self) -> impl Iterator<Item = usize> {
        (0..self.gang.size()).filter(|rank| !self.gone.contains_key(rank))
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        self.present().filter(|&rank| rank != self.gang.rank)
    }

    pub fn send(&self, rank: usize, note: Note, peers: &mut Peers) {
        peers.send(self.gang.members[rank], self.gang.id, note);
    }

    pub fn tell_others(&self, note: &Note, peers: &mut Peers) {
        self.others()
            .for_each(|rank| self.send(rank, note.clone(), peers));
    }

    fn tell_who_is_gone(&self, rank: usize, peers: &mut Peers) {
        for (&gone, absence) in &self.gone {
            self.send(rank, Note::Gone(gone, absence.clone()), peers);
        }
    }

    pub fn tell_hub(&mut self, note: Note, peers: &mut Peers) {
        if self.hub == self.gang.rank {
            self.serve(peers);
        } else if !std::mem::replace(&mut self.entered, true) {
            self.tell_who_is_gone(self.hub, peers);
        }
        self.send(self.hub, note, peers);
    }

    fn serve(&mut self, peers: &mut Peers) {
        if std::mem::replace(&mut self.serving, true) {
            return;
        }
        for rank in self.others() {
            peers.connect(self.gang.members[rank]);
            if !self.gone.is_empty() {
                self.tell_who_is_gone(rank, peers);
                // One that has left meanwhile answers by saying so.
                self.send(rank, Note::Ask(0), peers);
            }
        }
    }

    /// A note from this rank's own calls.
    pub fn originate(&mut self, note: Note, peers: &mut Peers) {
        match note {
            Note::Failed(_) if self.failure.is_some() => {}
            Note::Failed(error) if self.hub != self.gang.rank => {
                self.failure = Some(error.clone());
                self.tell_hub(Note::Failed(error), peers);
            }
            Note::Enter if self.entered || self.serving => {}
            note => self.tell_hub(note, peers),
        }
    }

    /// A note from the job's rank `from`.
    pub fn receive(&mut self, from: usize, note: Note, peers: &mut Peers) {
        let Some(from) = self
            .gang
            .rank_of(from)
            .filter(|_| note.fits(self.gang.size()))
        else {
            return;
        };
        if let Note::Decided(decision) = note {
            return self.consider_decision(from, decision, peers);
        }
        if let Some(absence) = self.gone.get(&from) {
            // It may have woken, and must not be believed about the others.
            if matches!(note, Note::Enter | Note::Suspect(_) | Note::Vote(_)) {
                self.send(from, Note::Gone(from, absence.clone()), peers);
            }
            return;
        }
        if matches!(note, Note::Enter | Note::Suspect(_) | Note::Vote(_)) {
            self.serve(peers);
        }
        match note {
            Note::Enter | Note::Suspect(_) if self.failure.is_some() => {
                self.tell_who_is_gone(from, peers);
                self.failure
                    .iter()
                    .for_each(|error| self.send(from, Note::Failed(error.clone()), peers));
            }
            Note::Enter => self.tell_who_is_gone(from, peers),
            Note::Suspect(suspicion) => self.consider_suspicion(from, suspicion, peers),
            Note::Gone(rank, absence) => self.lose(rank, absence, peers),
            Note::Failed(error) => self.fail(error, peers),
            Note::Ask(round) => {
                self.send(from, Note::Tell(round, self.gang.recorder.report()), peers)
            }
            Note::Tell(round, report) => self.consider_report(from, round, report, peers),
            Note::Warning(text) => warn!("rank {}: {text}", self.gang.rank),
            Note::Vote(completed) => self.consider_vote(from, completed, peers),
            Note::Decided(_) => {}
        }
    }

    /// Adopts the first failure. The hub passes it on.
    pub fn fail(&mut self, error: Error, peers: &mut Peers) {
        if self.failure.is_some() {
            return;
        }
        if self.hub == self.gang.rank {
            self.serve(peers);
            self.tell_others(&Note::Failed(error.clone()), peers);
        }
        // Like a death, a departure spoils nothing that has arrived.
        let drains = matches!(error.kind(), ErrorKind::Died | ErrorKind::Left);
        self.adopt(
            error,
            if drains {
                Reach::CallsThatWait
            } else {
                Reach::EveryCall
            },
        );
    }

    fn adopt(&mut self, error: Error, reach: Reach) {
        if self.failure.is_none() {
            info!(
                "rank {}'s gang has failed: {}",
                self.gang.rank,
                error.message()
            );
            self.failure = Some(error.clone());
            self.gang.suffer(Some(error), reach);
        }
    }

    pub fn death(&self, rank: usize) -> Error {
        self.gang.blame(
            ErrorKind::Died,
            rank,
            "died: its process ended without leaving the gang",
        )
    }

    /// Records that `rank` is gone.
    pub fn lose(&mut self, rank: usize, absence: Absence, peers: &mut Peers) {
        if rank == self.gang.rank {
            if let Absence::Silent(silence) = absence {
                let silence = text::seconds(silence);
                let what = format!("was removed: the others heard nothing from it for {silence}");
                let error = self.gang.blame(ErrorKind::Removed, rank, &what);
                self.adopt(error.clone(), Reach::EveryCall);
                self.agreement.exclude(error);
            }
            return;
        }
        if self.gone.contains_key(&rank) {
            return;
        }
        let note = Note::Gone(rank, absence.clone());
        if matches!(absence, Absence::Silent(_)) && peers.knows(self.gang.members[rank]) {
            // It reads this if it ever wakes.
            self.send(rank, note.clone(), peers);
        }
        // Once the first hub has left, goodbyes can be lost, so an exit proves no fault.
        let unwatched = matches!(self.gone.get(&0), Some(Absence::Left(_)));
        self.gone.insert(rank, absence.clone());
        if self.serving && !matches!(absence, Absence::Left(Departure { closed: true, .. })) {
            self.tell_others(&note, peers);
        }
        match absence {
            Absence::Exited if unwatched => {}
            Absence::Exited => {
                self.adopt(self.death(rank), Reach::NoCallYet);
                let gang = self.gang.clone();
                control::spawn(async move {
                    Timer::after(LAST_CALLS).await;
                    gang.suffer(None, Reach::CallsThatWait);
                })
                .detach();
            }
            Absence::Silent(silence) => {
                let silence = text::seconds(silence);
                let what = format!("has been silent for {silence}: it is frozen or cut off");
                self.adopt(
                    self.gang.blame(ErrorKind::Unresponsive, rank, &what),
                    Reach::EveryCall,
                );
            }
            Absence::Left(departure) => self.gang.note_departure(rank, departure),
        }
        if rank == self.hub {
            let hub = self.present().next().unwrap_or(self.gang.rank);
            (self.hub, self.entered) = (hub, false);
            self.rejoin_agreement(peers);
        }
        self.advance_agreement(peers);
    }

    /// Looks for watched ranks that have exited or have been silent for `limit`.
    pub fn review(&mut self, limit: Duration, peers: &mut Peers) {
        let watched = match (self.serving, self.entered) {
            (true, _) => 0..self.gang.size(),
            (false, entered) => self.hub..self.hub + usize::from(entered),
        };
        for rank in watched {
            let in_job = self.gang.members[rank];
            if rank == self.gang.rank || self.gone.contains_key(&rank) {
                continue;
            } else if peers.has_exited(in_job) {
                self.lose(rank, Absence::Exited, peers);
            } else if peers.silence(in_job) >= limit {
                self.lose(rank, Absence::Silent(limit), peers);
            }
        }
        self.advance_inquiry(peers);
        self.advance_agreement(peers);
    }

    /// What this rank says on leaving, and to which of the job's ranks.
    pub fn farewell(
        self,
        closed: bool,
        after: Option<(Option<usize>, String)>,
        peers: &Peers,
    ) -> (Vec<Note>, Vec<usize>) {
        let gang = &self.gang;
        let decision = self.agreement.decision().cloned();
        let calls = gang.recorder.completed();
        let departure = Departure {
            calls,
            closed,
            moved_on: decision.is_some(),
            after,
        };
        let mut notes: Vec<_> = decision.map(Note::Decided).into_iter().collect();
        notes.push(Note::Gone(gang.rank, Absence::Left(departure)));
        let watches_us = |&rank: &usize| {
            self.serving || rank == self.hub && (self.entered || peers.knows(gang.members[rank]))
        };
        (
            notes,
            self.others()
                .filter(watches_us)
                .map(|rank| gang.members[rank])
                .collect(),
        )
    }
}
