//! The three modes: whose push counts in a weight's open round, and when that round ends.

use super::roster::{Presence, Roster};
use crate::ErrorKind;
use crate::params::protocol::TicketId;
use crate::params::{Federated, Mode};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub(super) struct Rounds {
    pub mode: Mode,
    pub round: u64,
    pub steps: u64,
    /// For each client, the lowest round that it has not pushed under.
    unused_key: Vec<u64>,
    /// For each client, how many of its pushes were added.
    progress: Vec<u64>,
    /// Offers that no round has taken yet, oldest first.
    queue: Vec<(usize, TicketId)>,
    open: Open,
}

#[derive(Default)]
struct Open {
    /// The clients that were away when it opened. They are not expected, even if they join.
    absent: BTreeSet<usize>,
    first_added: Option<Instant>,
    added: BTreeSet<usize>,
    /// In a synchronous round, the pushes that it has taken but not added.
    taken: BTreeMap<usize, TicketId>,
    /// Which of those has been told that it is next.
    turn: Option<TicketId>,
}

impl Open {
    fn pushes(&self) -> usize {
        self.added.len() + self.taken.len()
    }

    fn has(&self, client: usize) -> bool {
        self.added.contains(&client) || self.taken.contains_key(&client)
    }
}

impl Rounds {
    pub fn new(mode: Mode, clients: usize, round: u64, steps: u64) -> Self {
        // A resumed synchronous weight already holds every client's pushes of earlier rounds.
        let counted = if let Mode::Synchronous(_) = mode {
            round
        } else {
            0
        };
        Self {
            mode,
            round,
            steps,
            unused_key: vec![counted; clients],
            progress: vec![0; clients],
            queue: Vec::new(),
            open: Open::default(),
        }
    }

    pub fn pushes(&self) -> usize {
        self.open.pushes()
    }

    pub fn next_round(&self, client: usize) -> u64 {
        match self.mode {
            Mode::Federated(_) => self.unused_key[client].max(self.round),
            _ => self.unused_key[client],
        }
    }

    pub fn is_repeat(&self, client: usize, key: u64) -> bool {
        key < self.unused_key[client]
    }

    /// Refuses a federated update that is not for the open round.
    pub fn check_round(&self, key: u64) -> Result<(), (ErrorKind, String)> {
        let open = self.round;
        let (kind, verdict) = match self.mode {
            Mode::Federated(_) if key < open => (ErrorKind::Late, "late"),
            Mode::Federated(_) if key > open => (ErrorKind::InvalidArgument, "early"),
            _ => return Ok(()),
        };
        let advice = "pull the model, and update that";
        let message = format!("an update for round {key} is {verdict} in round {open}: {advice}");
        Err((kind, message))
    }

    pub fn enqueue(&mut self, client: usize, ticket: TicketId) {
        self.queue.push((client, ticket));
    }

    /// Notes that a push is certain to count.
    pub fn use_key(&mut self, client: usize, key: u64) {
        self.unused_key[client] = key.saturating_add(1);
    }

    pub fn withdraw(&mut self, ticket: TicketId) {
        self.queue.retain(|&(_, other)| other != ticket);
        self.open.taken.retain(|_, other| *other != ticket);
        self.open.turn = self.open.turn.filter(|&other| other != ticket);
    }

    /// The tickets whose turn has now come. Each is returned once.
    pub fn call_up(&mut self, roster: &Roster) -> Vec<TicketId> {
        match self.mode {
            Mode::Synchronous(mode) => {
                let quota = mode.quota.unwrap_or(usize::MAX);
                self.take_queued(quota, roster);
                Vec::from_iter(self.next_in_client_order(quota, roster))
            }
            Mode::Asynchronous(mode) => {
                let lead = mode.max_lead.unwrap_or(u64::MAX);
                let bound = self
                    .slowest(roster)
                    .map_or(u64::MAX, |n| n.saturating_add(lead));
                let allowed = |&mut (client, _): &mut (usize, _)| self.progress[client] < bound;
                let called = self.queue.extract_if(.., allowed);
                called.map(|(_, ticket)| ticket).collect()
            }
            Mode::Federated(_) => self.queue.drain(..).map(|(_, ticket)| ticket).collect(),
        }
    }

    fn take_queued(&mut self, quota: usize, roster: &Roster) {
        if self.pushes() == 0 {
            self.note_absent(roster);
            for (client, _) in &self.queue {
                self.open.absent.remove(client);
            }
        }
        let open = &mut self.open;
        self.queue.retain(|&(client, ticket)| {
            let waits = open.pushes() >= quota || open.has(client) || open.absent.contains(&client);
            if !waits {
                open.taken.insert(client, ticket);
            }
            waits
        });
    }

    fn next_in_client_order(&mut self, quota: usize, roster: &Roster) -> Option<TicketId> {
        let (&client, &ticket) = self.open.taken.first_key_value()?;
        let lower_may_come = || {
            self.missing(roster)
                .any(|c| c < client && !roster.is_gone(c))
        };
        if self.open.turn.is_some() || (self.pushes() < quota && lower_may_come()) {
            return None;
        }
        self.open.turn = Some(ticket);
        self.open.turn
    }

    fn note_absent(&mut self, roster: &Roster) {
        let away = |&client: &usize| roster.is(client, Presence::Away);
        self.open.absent = roster.all().filter(away).collect();
    }

    fn slowest(&self, roster: &Roster) -> Option<u64> {
        let present = roster.all().filter(|&c| roster.is(c, Presence::Present));
        present.map(|client| self.progress[client]).min()
    }

    /// Call it before `client` is present again, so that nobody waits for it to catch up.
    pub fn rejoin(&mut self, client: usize, roster: &Roster) {
        self.progress[client] = self.progress[client].max(self.slowest(roster).unwrap_or(0));
    }

    pub fn add(&mut self, client: usize, roster: &Roster, now: Instant) {
        if self.pushes() == 0 {
            self.note_absent(roster);
        }
        self.open.first_added.get_or_insert(now);
        self.open.taken.remove(&client);
        self.open.turn = None;
        self.open.added.insert(client);
        self.progress[client] += 1;
    }

    /// The clients whose push the open round lacks and would wait for, in order.
    pub fn missing<'a>(&'a self, roster: &'a Roster) -> impl Iterator<Item = usize> + 'a {
        let slowest = match self.mode {
            Mode::Asynchronous(mode) => mode.max_lead.and_then(|_| self.slowest(roster)),
            _ => None,
        };
        let expected = move |client: usize| {
            let left = roster.is(client, Presence::Away)
                || (self.pushes() > 0 && self.open.absent.contains(&client));
            let gone = roster.is_gone(client);
            match self.mode {
                Mode::Synchronous(mode) => !(left || gone && mode.shrink),
                Mode::Asynchronous(_) => !(left || gone) && Some(self.progress[client]) == slowest,
                Mode::Federated(Federated { quorum: None, .. }) => !(left || gone),
                // A quorum is a promise about the average, so leaving does not lower it.
                Mode::Federated(mode) => !(gone && mode.shrink),
            }
        };
        roster
            .all()
            .filter(move |&client| !self.open.has(client) && expected(client))
    }

    fn quota(&self) -> usize {
        match self.mode {
            Mode::Synchronous(mode) => mode.quota,
            Mode::Asynchronous(_) => Some(1),
            Mode::Federated(mode) => mode.quorum,
        }
        .unwrap_or(usize::MAX)
    }

    pub fn is_complete(&self, roster: &Roster) -> bool {
        !self.open.added.is_empty()
            && self.open.taken.is_empty()
            && (self.pushes() >= self.quota() || self.missing(roster).next().is_none())
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        match (self.mode, self.open.first_added) {
            (Mode::Federated(mode), Some(first)) => mode.deadline.is_some_and(|d| now - first >= d),
            _ => false,
        }
    }

    /// The departed clients that keep the open round from ever ending, if there are any.
    pub fn stuck_on(&self, roster: &Roster) -> Option<Vec<usize>> {
        if matches!(self.mode, Mode::Federated(mode) if mode.deadline.is_some()) {
            return None;
        }
        let (gone, living): (Vec<_>, Vec<_>) =
            self.missing(roster).partition(|&c| roster.is_gone(c));
        (!gone.is_empty() && self.pushes() + living.len() < self.quota()).then_some(gone)
    }

    pub fn end(&mut self, stepped: bool) {
        self.round = self.round.saturating_add(1);
        self.steps = self.steps.saturating_add(stepped.into());
        self.open = Open::default();
    }

    /// Whether every push of `client` has had its step.
    pub fn is_settled(&self, client: usize) -> bool {
        !self.open.has(client) && self.queue.iter().all(|&(other, _)| other != client)
    }
}
