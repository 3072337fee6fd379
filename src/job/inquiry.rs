//! The hub asks every member what it has called, to explain a suspicion.

use super::diagnosis::{self, Reports};
use super::notes::{Absence, Note, Report, Suspicion, Urgency};
use super::peers::Peers;
use super::watch::Watch;
use crate::control::clock;
use crate::{Error, ErrorKind};
use std::collections::BTreeMap;
use std::time::Duration;

/// How long the members have to answer.
const ANSWER_LIMIT: Duration = Duration::from_millis(600);
/// Stalls are normal, so they start an inquiry no more often than this.
const PAUSE: Duration = Duration::from_millis(150);
/// How long a mismatch waits for ranks that could still show which side is the odd one.
const TIE_LIMIT: Duration = Duration::from_millis(900);

#[derive(Default)]
pub(super) struct Inquiry {
    round: u64,
    began: Duration,
    /// The suspicions of the round that is open, by who raised them.
    examined: BTreeMap<usize, Suspicion>,
    /// Those that came later. An answer from before a suspicion says nothing about it.
    waiting: BTreeMap<usize, Suspicion>,
    reports: Reports,
    tied_since: Option<Duration>,
}

fn is_routine(suspicion: &Suspicion) -> bool {
    matches!(
        suspicion,
        Suspicion::Stalled {
            urgency: Urgency::Check,
            ..
        }
    )
}

impl Watch {
    pub fn consider_suspicion(&mut self, from: usize, suspicion: Suspicion, peers: &mut Peers) {
        let routine = is_routine(&suspicion);
        if !routine || !self.inquiry.waiting.contains_key(&from) {
            self.inquiry.waiting.insert(from, suspicion);
        }
        if !routine && self.inquiry.examined.is_empty() {
            self.begin_inquiry(peers);
        }
    }

    pub fn consider_report(&mut self, from: usize, round: u64, report: Report, peers: &mut Peers) {
        if round == self.inquiry.round && !self.inquiry.examined.is_empty() {
            self.inquiry.reports.insert(from, report);
            self.advance_inquiry(peers);
        }
    }

    fn begin_inquiry(&mut self, peers: &mut Peers) {
        let inquiry = &mut self.inquiry;
        inquiry.examined = std::mem::take(&mut inquiry.waiting);
        (inquiry.round, inquiry.began) = (inquiry.round + 1, clock::now());
        inquiry.reports.clear();
        self.present()
            .for_each(|rank| self.send(rank, Note::Ask(self.inquiry.round), peers));
    }

    pub fn advance_inquiry(&mut self, peers: &mut Peers) {
        let (inquiry, age) = (&self.inquiry, clock::since(self.inquiry.began));
        if self.failure.is_some() {
            self.inquiry = Inquiry::default();
        } else if inquiry.examined.is_empty() {
            if !inquiry.waiting.is_empty() && age >= PAUSE {
                self.begin_inquiry(peers);
            }
        } else if age >= ANSWER_LIMIT
            || inquiry.reports.len() + self.gone.len() >= self.gang.size()
                && self
                    .present()
                    .all(|rank| inquiry.reports.contains_key(&rank))
        {
            let examined = std::mem::take(&mut self.inquiry.examined);
            if let Some(verdict) = self.conclude(examined, peers) {
                self.fail(verdict, peers);
            }
        }
    }

    fn conclude(
        &mut self,
        examined: BTreeMap<usize, Suspicion>,
        peers: &mut Peers,
    ) -> Option<Error> {
        let (gang, reports) = (&self.gang, &self.inquiry.reports);
        if let Some((error, settled)) = diagnosis::mismatch(gang, reports, &examined) {
            let tied_since = *self.inquiry.tied_since.get_or_insert_with(clock::now);
            if settled || clock::since(tied_since) >= TIE_LIMIT {
                return Some(error);
            }
            self.inquiry.waiting.extend(examined);
            return None;
        }
        let present: Vec<_> = self.present().collect();
        for (from, suspicion) in examined {
            match suspicion {
                Suspicion::Stalled {
                    urgency: Urgency::Check,
                    ..
                } => {}
                Suspicion::Stalled {
                    call,
                    waited,
                    urgency,
                } => {
                    let error = diagnosis::absence(gang, reports, &present, call, waited);
                    if urgency == Urgency::GiveUp {
                        return Some(error);
                    }
                    self.send(from, Note::Warning(error.message().into()), peers);
                }
                // The calls that differ have left the flight recorders.
                Suspicion::Clash { peer, text, .. } => {
                    let what = format!("differs from rank {from}, where {text}");
                    return Some(gang.blame(ErrorKind::Mismatch, peer, &what));
                }
                Suspicion::Lost { peer, reason } => match self.gone.get(&peer) {
                    Some(Absence::Exited) => return Some(self.death(peer)),
                    Some(absence) => self.send(from, Note::Gone(peer, absence.clone()), peers),
                    None if reports.contains_key(&peer) => {
                        return Some(gang.broken_link(from, peer, &reason));
                    }
                    // Its heartbeats will tell.
                    None => {}
                },
            }
        }
        None
    }
}
