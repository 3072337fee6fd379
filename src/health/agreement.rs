//! The survivors of a gang agree on who they are.
//!
//! Each votes at the hub, which decides once every member has voted or is gone. If the hub goes
//! first, the next one starts over, and adopts any decision that a member already holds. A member
//! takes a decision only from its present hub, so two members that reach each other never hold
//! different ones. Across a partition two decisions can each count one vote; then only one of
//! them passes the barrier with which the new gang begins.

use super::io::ControlIo;
use super::messages::{Absence, Ballot, ControlMessage, Decision};
use super::monitor::GangMonitor;
use crate::{ErrorKind, Result, text};
use smol::channel::Sender;
use std::collections::BTreeMap;
use std::time::Duration;

/// Votes and roll calls are repeated, since one is lost on a rank that has yet to make the gang.
const REPEAT: Duration = Duration::from_millis(100);
/// The longest between two repeats.
const SLOWEST_REPEAT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Agreement {
    ballot: Option<Ballot>,
    caller: Option<Sender<Result<Decision>>>,
    votes: BTreeMap<usize, Ballot>,
    /// When this rank voted at its present hub, or as the hub got the first vote.
    since: Option<Duration>,
    /// How long after that the next repeat is due.
    next_repeat: Duration,
    outcome: Option<Result<Decision>>,
}

impl Agreement {
    pub fn decision(&self) -> Option<&Decision> {
        self.outcome.as_ref()?.as_ref().ok()
    }

    /// The first outcome stands.
    pub fn settle(&mut self, outcome: Result<Decision>) {
        let outcome = self.outcome.get_or_insert(outcome);
        if let Some(caller) = self.caller.take() {
            let _ = caller.try_send(outcome.clone());
        }
    }

    fn begin(&mut self, now: Duration) {
        (self.since, self.next_repeat) = (Some(now), REPEAT);
    }
}

impl GangMonitor {
    /// `outsiders` is as in [`Ballot`].
    pub fn vote(
        &mut self,
        outsiders: u32,
        caller: Sender<Result<Decision>>,
        io: &mut dyn ControlIo,
    ) {
        self.agreement.caller = Some(caller);
        if let Some(outcome) = self.agreement.outcome.clone() {
            return self.agreement.settle(outcome);
        }
        self.agreement.ballot = Some(Ballot {
            completed: self.recorder.confirmed(),
            outsiders,
            stood_still: self.woke_at.is_some(),
        });
        self.vote_at_hub(io);
    }

    /// Gives the hub, which is new to it, this rank's vote if there is one.
    pub fn vote_at_hub(&mut self, io: &mut dyn ControlIo) {
        if let (None, Some(ballot)) = (&self.agreement.outcome, self.agreement.ballot) {
            if !self.is_hub() || self.agreement.votes.is_empty() {
                self.agreement.begin(io.now());
            }
            self.tell_hub(ControlMessage::Vote(ballot), io);
        }
    }

    pub fn consider_vote(&mut self, from: usize, ballot: Ballot, io: &mut dyn ControlIo) {
        if let Some(decision) = self.agreement.decision() {
            return self.send(from, ControlMessage::Decided(decision.clone()), io);
        }
        if self.agreement.since.is_none() {
            self.agreement.begin(io.now());
        }
        self.agreement.votes.insert(from, ballot);
        self.advance_agreement(io);
    }

    pub fn consider_decision(&mut self, from: usize, decision: Decision, io: &mut dyn ControlIo) {
        let binding = self.agreement.outcome.is_none()
            && !self.gone.contains_key(&from)
            && (self.is_hub() || from == self.hub);
        if binding && self.is_hub() {
            self.tell_others(&ControlMessage::Decided(decision.clone()), io);
        }
        if decision.has_quorum() && !decision.survivors.contains(&self.members.rank) {
            let what = "the others have shrunk the gang without it";
            self.accept_removal(Absence::Silent(self.timeout), what, io);
        } else if binding {
            self.agreement.settle(Ok(decision));
        }
    }

    pub fn advance_agreement(&mut self, io: &mut dyn ControlIo) {
        let (None, Some(since)) = (&self.agreement.outcome, self.agreement.since) else {
            return;
        };
        let waited = io.since(since);
        let repeat = waited >= self.agreement.next_repeat;
        if repeat {
            self.agreement.next_repeat = waited + waited.min(SLOWEST_REPEAT);
        }
        if !self.is_hub() {
            return self.await_hub(waited, repeat, io);
        }
        let has_voted = |rank: &usize| self.agreement.votes.contains_key(rank);
        // A member that is alive may be busy, so it has as long as it would for any call.
        if waited >= self.timeout || self.present().all(|rank| has_voted(&rank)) {
            match self.decide(io) {
                Some(decision) => self.consider_decision(self.hub, decision, io),
                None => self.agreement.since = None,
            }
        } else if repeat {
            for rank in self.present().filter(|rank| !has_voted(rank)) {
                self.send_state(rank, io);
                self.send(rank, ControlMessage::RollCall, io);
            }
        }
    }

    fn await_hub(&mut self, waited: Duration, repeat: bool, io: &mut dyn ControlIo) {
        let Some(ballot) = self.agreement.ballot else {
            return;
        };
        // A hub that never made the gang sends heartbeats, but no decision.
        if waited
            >= self
                .timeout
                .saturating_add(self.heartbeat_timeout.saturating_mul(2))
        {
            let what = format!("has not joined the shrink in {}", text::seconds(waited));
            let error = self.members.blame(ErrorKind::Timeout, self.hub, &what);
            self.agreement.settle(Err(error));
        } else if repeat {
            self.send_state(self.hub, io);
            self.tell_hub(ControlMessage::Vote(ballot), io);
        }
    }

    /// None if all who voted are gone.
    fn decide(&self, io: &dyn ControlIo) -> Option<Decision> {
        let votes = &self.agreement.votes;
        let survivors: Vec<_> = self
            .present()
            .filter(|rank| votes.contains_key(rank))
            .collect();
        let ballots = || survivors.iter().map(|rank| votes[rank]);
        let has_ended = |&(rank, absence): &(&usize, &Absence)| match absence {
            Absence::Exited | Absence::Vanished => true,
            Absence::Unreachable => false,
            Absence::Left(departure) => !departure.moved_on,
            // One that ran again before it exited may have gone on elsewhere.
            Absence::Silent(_) => {
                io.has_exited(self.members.job_ranks[*rank]) && !self.revived.contains(rank)
            }
        };
        // So may all that ended while every survivor stood still.
        let all_stood_still = ballots().all(|ballot| ballot.stood_still);
        let ended = self
            .gone
            .iter()
            .filter(|each| !all_stood_still && has_ended(each));
        let ended: Vec<_> = ended.map(|(&rank, _)| rank).collect();
        let left_out = (self.members.size() - survivors.len() - ended.len()) as u32;
        // A member that got through the last shrink has seen that it needs no earlier majority.
        let earlier = ballots().map(|ballot| ballot.outsiders).min()?;
        let departed = self.gone.values().filter_map(|absence| match absence {
            Absence::Left(departure) => Some(departure.calls),
            _ => None,
        });
        let calls = ballots().map(|ballot| ballot.completed).chain(departed);
        Some(Decision {
            known_calls: (calls.clone().min()?, calls.max()?),
            completed: ballots().map(|ballot| ballot.completed).min()?,
            outsiders: earlier.saturating_add(left_out),
            all_stood_still,
            ended,
            survivors,
        })
    }
}
