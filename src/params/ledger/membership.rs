//! Clients that go, come back, or join late.
//!
//! A replacement has the rank of the client that it replaces, and goes on from that one's last push.
//! Rounds that may not shrink wait for it, unless that push left a step unfinished: the other
//! clients have then moved some weights on, and nothing can give the rest their gradients.

use super::{CallId, Ledger, Presence};
use crate::params::Mode;
use crate::params::protocol::Answer;
use crate::roles::{Role, describe};
use crate::{Error, ErrorKind, Result};
use std::collections::BTreeSet;
use std::mem;
use std::time::Instant;

/// How a client went.
#[derive(Clone, Copy)]
pub(in crate::params) struct Departure {
    pub client: usize,
    pub died: bool,
    /// Whether a replacement is expected.
    pub is_awaited: bool,
}

/// What waits for the direct pushes to be recalled, since a client's last events must come first.
#[derive(Default)]
pub(super) struct Postponed {
    departures: Vec<Departure>,
    pub arrivals: Vec<(CallId, usize)>,
}

impl Ledger {
    /// Notes that a client will make no more requests.
    pub fn depart(&mut self, departure: Departure, now: Instant) {
        self.now = now;
        let is_known = self.steps.has_closed(departure.client) && self.delegations.is_empty();
        if is_known || self.recall() {
            self.note_departure(departure);
            self.tick(now);
        } else {
            self.postponed.departures.push(departure);
        }
    }

    /// Takes a newcomer in as `client`, which is the rank of one that has gone, or the next.
    pub fn arrive(&mut self, call: CallId, client: usize, now: Instant) {
        self.now = now;
        let mut departures = self.postponed.departures.iter();
        let must_wait = departures.any(|it| it.client == client)
            || !(self.delegations.is_empty() || self.recall());
        if self.failure.is_none() && must_wait {
            return self.postponed.arrivals.push((call, client));
        }
        let admitted = self.admit(client);
        self.answers.push((call, admitted.map(|()| Answer::Done)));
        self.tick(now);
    }

    pub(super) fn catch_up_on_members(&mut self) {
        let postponed = mem::take(&mut self.postponed);
        for departure in postponed.departures {
            self.note_departure(departure);
        }
        for (call, client) in postponed.arrivals {
            let admitted = self.admit(client);
            self.answers.push((call, admitted.map(|()| Answer::Done)));
        }
    }

    fn note_departure(&mut self, departure: Departure) {
        let Departure { client, died, .. } = departure;
        let presence = match died {
            true => Presence::Dead,
            false => Presence::Closed,
        };
        self.set_presence(client, presence);
        self.steps.depart(client);
        if departure.is_awaited {
            self.clients.awaited.insert(client);
        }
        // Its waiting calls end first, so that no slot that it gives up goes back to it.
        self.review_all();
        self.cancel_where(|_, owner| owner == client);
        if !self.can_be_replaced(client) {
            self.clients.awaited.remove(&client);
        } else if departure.is_awaited && self.has_whole_steps(client, |_| true) {
            self.steps.end_last_step(client);
        }
    }

    fn can_be_replaced(&self, client: usize) -> bool {
        let is_strict = |mode| matches!(mode, Mode::Synchronous(mode) if !mode.shrink);
        self.has_whole_steps(client, is_strict)
    }

    /// Whether the pushes of `client`, which has gone, are whole steps on the weights whose mode `counts`.
    fn has_whole_steps(&self, client: usize, counts: impl Fn(Mode) -> bool) -> bool {
        let rounds = self.catalog.weights.iter().map(|weight| &weight.rounds);
        let rounds = rounds.filter(|rounds| counts(rounds.mode));
        let mut pushes = BTreeSet::from_iter(rounds.map(|rounds| rounds.unused_key(client)));
        // After the first step, a weight with no push is a frozen one.
        if pushes.last() > Some(&1) {
            pushes.remove(&0);
        }
        pushes.len() <= 1 || self.steps.has_declared_whole_steps(client)
    }

    fn admit(&mut self, client: usize) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let count = self.clients.presence.len();
        let refuse = |why| {
            let name = describe(Role::Client, client, self.clients.servers);
            Err(Error::new(
                ErrorKind::Rendezvous,
                "connect",
                format!("{name} {why}"),
            ))
        };
        if client > count || client < count && !self.clients.is_gone(client) {
            return refuse("is no free rank");
        } else if client < count && !self.can_be_replaced(client) {
            return refuse(
                "cannot be replaced, because it went after pushing only part of a training step. \
                 Push each step in one push_pull, or use shrink",
            );
        } else if client < count {
            let is_whole = self.has_whole_steps(client, |_| true);
            self.steps.replace(client, is_whole);
        } else {
            self.clients.presence.push(Presence::Closed);
            self.catalog.limits.clients += 1;
            self.steps.add_client();
        }
        self.saving.note_arrival(client, self.now);
        let is_synchronous = |mode| matches!(mode, Mode::Synchronous(_));
        let rounds = self.catalog.weights.iter().map(|weight| &weight.rounds);
        let latest = rounds
            .filter(|it| is_synchronous(it.mode))
            .map(|it| it.round)
            .max();
        // Only other clients can finish a step that is under way.
        let latest = latest.filter(|_| self.clients.presence.contains(&Presence::Present));
        for weight in &mut self.catalog.weights {
            weight.rounds.admit(client, latest.unwrap_or(0));
        }
        self.clients.awaited.remove(&client);
        self.clients.newcomers.insert(client);
        self.set_presence(client, Presence::Present);
        Ok(())
    }
}
