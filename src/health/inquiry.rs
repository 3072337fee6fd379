//! The hub asks every member what it has called, to explain a suspicion.

use super::diagnosis::{self, Reports};
use super::io::ControlIo;
use super::messages::{ControlMessage, Report, Suspicion, Urgency};
use super::monitor::GangMonitor;
use crate::Error;
use std::collections::BTreeMap;
use std::time::Duration;

/// How long the members have to answer.
const ANSWER_LIMIT: Duration = Duration::from_millis(600);
/// One that does not answer is then named as absent, so it has longer.
const LAST_ANSWER_LIMIT: Duration = Duration::from_millis(1500);
/// A rank that polls a call that is stuck says so more often than this.
const POLLING: Duration = Duration::from_secs(1);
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
    /// When each member last raised a suspicion.
    raised: BTreeMap<usize, Duration>,
    answer_limit: Duration,
}

fn has_urgency(suspicion: &Suspicion, wanted: Urgency) -> bool {
    matches!(*suspicion, Suspicion::Stalled { urgency, .. } if urgency == wanted)
}

impl GangMonitor {
    pub fn consider_suspicion(
        &mut self,
        from: usize,
        suspicion: Suspicion,
        io: &mut dyn ControlIo,
    ) {
        let routine = has_urgency(&suspicion, Urgency::Check);
        self.inquiry.raised.insert(from, io.now());
        if !routine || !self.inquiry.waiting.contains_key(&from) {
            self.inquiry.waiting.insert(from, suspicion);
        }
        if !routine && self.inquiry.examined.is_empty() {
            self.begin_inquiry(io);
        }
    }

    pub fn consider_report(
        &mut self,
        from: usize,
        round: u64,
        report: Report,
        io: &mut dyn ControlIo,
    ) {
        if round == self.inquiry.round && !self.inquiry.examined.is_empty() {
            self.inquiry.reports.insert(from, report);
            self.advance_inquiry(io);
        }
    }

    fn begin_inquiry(&mut self, io: &mut dyn ControlIo) {
        let inquiry = &mut self.inquiry;
        inquiry.examined = std::mem::take(&mut inquiry.waiting);
        (inquiry.round, inquiry.began) = (inquiry.round + 1, io.now());
        inquiry.reports.clear();
        let suspicions = || inquiry.examined.values();
        let last = suspicions().any(|suspicion| has_urgency(suspicion, Urgency::GiveUp));
        let call = suspicions().filter_map(Suspicion::call).min();
        let (round, call) = (inquiry.round, call.unwrap_or(u64::MAX));
        inquiry.answer_limit = if last {
            LAST_ANSWER_LIMIT
        } else {
            ANSWER_LIMIT
        };
        for rank in self.present() {
            self.send(rank, ControlMessage::Ask { round, call }, io);
        }
    }

    pub fn advance_inquiry(&mut self, io: &mut dyn ControlIo) {
        let (inquiry, age) = (&self.inquiry, io.since(self.inquiry.began));
        if self.failure.is_some() {
            self.inquiry = Inquiry::default();
        } else if inquiry.examined.is_empty() {
            if !inquiry.waiting.is_empty() && age >= PAUSE {
                self.begin_inquiry(io);
            }
        } else if age >= inquiry.answer_limit
            || inquiry.reports.len() + self.gone.len() >= self.members.size()
                && self
                    .present()
                    .all(|rank| inquiry.reports.contains_key(&rank))
        {
            let examined = std::mem::take(&mut self.inquiry.examined);
            if let Some(verdict) = self.conclude(examined, io) {
                self.fail(verdict, io);
            }
        }
    }

    fn conclude(
        &mut self,
        examined: BTreeMap<usize, Suspicion>,
        io: &mut dyn ControlIo,
    ) -> Option<Error> {
        let (gang, reports) = (&*self.members, &self.inquiry.reports);
        if let Some((error, settled)) = diagnosis::mismatch(gang, reports, &examined) {
            let tied_since = *self.inquiry.tied_since.get_or_insert(io.now());
            if settled || io.since(tied_since) >= TIE_LIMIT {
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
                // It got through at the last moment.
                Suspicion::Stalled { call, .. }
                    if reports.get(&from).is_some_and(|own| own.completed > call) => {}
                Suspicion::Stalled {
                    call,
                    waited,
                    urgency,
                } => {
                    let polls = |rank: usize| {
                        let raised = self.inquiry.raised.get(&rank);
                        raised.is_some_and(|&at| at + POLLING >= self.inquiry.began)
                    };
                    let error = diagnosis::absence(gang, reports, &present, polls, call, waited);
                    if urgency == Urgency::GiveUp {
                        // PyTorch's tests look for "timed out", and others of them for " timeout ".
                        let message =
                            format!("timed out, as the timeout has passed: {}", error.message());
                        let culprits = error.culprits().iter().copied();
                        return Some(Error::new(error.kind(), "gang", message).blaming(culprits));
                    }
                    self.send(from, ControlMessage::Warning(error.message().into()), io);
                }
                // The calls that differ have left the flight recorders.
                Suspicion::Clash { peer, text, .. } => {
                    return Some(gang.clash(from, peer, &text));
                }
                Suspicion::Lost { peer, reason } => match self.gone.get(&peer) {
                    Some(absence) => {
                        self.send(from, ControlMessage::Gone(peer, absence.clone()), io)
                    }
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
