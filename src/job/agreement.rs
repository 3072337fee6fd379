//! The survivors of a gang agree on who they are.
//!
//! Each votes at the hub, which decides once every member has voted or is gone. If the hub goes
//! first, the next one starts over, and adopts any decision that a member already holds. A member
//! takes a decision only from its present hub, so two members that reach each other never hold
//! different ones. The quorum is the caller's to check.

use super::notes::{Absence, Decision, Note};
use super::peers::Peers;
use super::watch::Watch;
use crate::control::clock;
use crate::{Error, ErrorKind, Result};
use async_channel::Sender;
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Default)]
pub(super) struct Agreement {
    /// When this rank voted, and how many calls it had completed.
    own_vote: Option<(Duration, u64)>,
    caller: Option<Sender<Result<Decision>>>,
    votes: BTreeMap<usize, u64>,
    outcome: Option<Result<Decision>>,
}

impl Agreement {
    pub fn decision(&self) -> Option<&Decision> {
        self.outcome.as_ref()?.as_ref().ok()
    }

    /// The others go on without this rank.
    pub fn exclude(&mut self, error: Error) {
        self.settle(Err(error));
    }

    fn settle(&mut self, outcome: Result<Decision>) {
        let outcome = self.outcome.get_or_insert(outcome);
        if let Some(caller) = self.caller.take() {
            let _ = caller.try_send(outcome.clone());
        }
    }
}

impl Watch {
    pub fn vote(&mut self, caller: Sender<Result<Decision>>, peers: &mut Peers) {
        let agreement = &mut self.agreement;
        agreement.caller = Some(caller);
        agreement
            .own_vote
            .get_or_insert((clock::now(), self.gang.recorder.completed()));
        match agreement.outcome.clone() {
            Some(outcome) => agreement.settle(outcome),
            None => self.rejoin_agreement(peers),
        }
    }

    /// Tells the hub, which may be new, where this rank stands.
    pub fn rejoin_agreement(&mut self, peers: &mut Peers) {
        match (&self.agreement.outcome, self.agreement.own_vote) {
            (Some(Ok(decision)), _) => self.tell_hub(Note::Decided(decision.clone()), peers),
            (None, Some((_, completed))) => self.tell_hub(Note::Vote(completed), peers),
            _ => {}
        }
    }

    pub fn consider_vote(&mut self, from: usize, completed: u64, peers: &mut Peers) {
        if let Some(decision) = self.agreement.decision() {
            return self.send(from, Note::Decided(decision.clone()), peers);
        }
        self.agreement.votes.insert(from, completed);
        self.advance_agreement(peers);
    }

    pub fn consider_decision(&mut self, from: usize, decision: Decision, peers: &mut Peers) {
        let me = self.gang.rank;
        if !decision.survivors.contains(&me) {
            let what = "was removed: the others have shrunk the gang without it";
            let error = self.gang.blame(ErrorKind::Removed, me, what);
            self.gang
                .suffer(Some(error.clone()), super::membership::Reach::EveryCall);
            self.agreement.exclude(error);
        } else if self.agreement.outcome.is_none() && !self.gone.contains_key(&from) {
            if self.hub == me {
                self.announce(decision, peers);
            } else if from == self.hub {
                self.agreement.settle(Ok(decision));
            }
        }
    }

    pub fn advance_agreement(&mut self, peers: &mut Peers) {
        let Agreement {
            own_vote: Some((since, _)),
            votes,
            outcome: None,
            ..
        } = &self.agreement
        else {
            return;
        };
        if self.hub != self.gang.rank || !votes.contains_key(&self.hub) {
            return;
        }
        // A member that is alive may be busy, so it has as long as it would for any call.
        let overdue = clock::since(*since) >= self.gang.timeout;
        if !overdue && self.present().any(|rank| !votes.contains_key(&rank)) {
            return;
        }
        let survivors: Vec<_> = self
            .present()
            .filter(|rank| votes.contains_key(rank))
            .collect();
        let has_ended = |absence: &Absence| match absence {
            Absence::Exited => true,
            Absence::Silent(_) => false,
            Absence::Left(departure) => !departure.moved_on,
        };
        let ended = self.gone.iter().filter(|(_, absence)| has_ended(absence));
        let decision = Decision {
            completed: survivors.iter().map(|rank| votes[rank]).min().unwrap_or(0),
            ended: ended.map(|(&rank, _)| rank).collect(),
            survivors,
        };
        self.announce(decision, peers);
    }

    fn announce(&mut self, decision: Decision, peers: &mut Peers) {
        self.tell_others(&Note::Decided(decision.clone()), peers);
        self.agreement.settle(Ok(decision));
    }
}
