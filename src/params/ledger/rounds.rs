//! The three modes: whose push counts in a weight's open round, and when that round ends.

use super::clients::{Clients, Presence};
use super::steps::PushId;
use crate::ErrorKind;
use crate::params::protocol::TransactionId;
use crate::params::{Federated, Mode};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub(super) struct Rounds {
    pub mode: Mode,
    pub round: u64,
    pub steps: u64,
    /// The last round whose updates a deadline dropped, unless a later one has made a step.
    pub dropped: Option<u64>,
    /// For each client, the lowest round that it has not pushed under.
    unused_key: Vec<u64>,
    /// For each client, how many of its pushes were added.
    progress: Vec<u64>,
    /// The clients that joined inside a training step, and the round that they begin with.
    first_rounds: BTreeMap<usize, u64>,
    /// Offers that no round has taken yet, oldest first.
    queue: Vec<(usize, TransactionId)>,
    open: Open,
    /// The learning rates of the pushes that have not had their step.
    rates: BTreeMap<TransactionId, (usize, f64)>,
}

#[derive(Default)]
struct Open {
    /// The clients that were away when it opened. They are not expected, even if they join.
    absent: BTreeSet<usize>,
    first_added: Option<Instant>,
    /// Whether any push that was added is not empty.
    has_values: bool,
    added: BTreeMap<usize, TransactionId>,
    /// In a synchronous round, the pushes that it has taken but not added.
    taken: BTreeMap<usize, TransactionId>,
    /// Which of those has been told that it is next.
    turn: Option<TransactionId>,
}

impl Open {
    fn pushes(&self) -> usize {
        self.added.len() + self.taken.len()
    }

    fn has(&self, client: usize) -> bool {
        self.added.contains_key(&client) || self.taken.contains_key(&client)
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
            dropped: None,
            unused_key: vec![counted; clients],
            progress: vec![0; clients],
            first_rounds: BTreeMap::new(),
            queue: Vec::new(),
            open: Open::default(),
            rates: BTreeMap::new(),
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

    pub fn unused_key(&self, client: usize) -> u64 {
        self.unused_key[client]
    }

    /// Has a newcomer begin with the open round. If other weights are in the next, the `latest`, this
    /// one still owes the rest of a step, which goes on without the newcomer.
    pub fn admit(&mut self, client: usize, latest: u64) {
        let is_new = client == self.progress.len();
        if is_new {
            self.unused_key.push(0);
            self.progress.push(0);
        }
        self.open.absent.remove(&client);
        if let Mode::Synchronous(mode) = self.mode {
            let next = &mut self.unused_key[client];
            if (is_new || mode.shrink)
                && self.round.checked_add(1) == Some(latest)
                && *next < latest
            {
                *next = latest;
                self.first_rounds.insert(client, latest);
            }
            *next = self.round.max(*next);
        }
    }

    /// Whether a client has joined that begins with a later round.
    pub fn awaits_newcomers(&self) -> bool {
        !self.first_rounds.is_empty()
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

    /// The round that the next push of `client` would count in, and the pushes ahead of it there.
    fn destination(&self, client: usize) -> (u64, Vec<TransactionId>) {
        let mut open = self.open.added.clone();
        open.extend(&self.open.taken);
        let mut rounds = vec![open];
        let has_room = |round: &BTreeMap<_, _>, client| {
            round.len() < self.quota() && !round.contains_key(&client)
        };
        for &(other, transaction) in &self.queue {
            match rounds.iter_mut().find(|round| has_room(round, other)) {
                Some(round) => drop(round.insert(other, transaction)),
                None => rounds.push([(other, transaction)].into()),
            }
        }
        let nth = rounds
            .iter()
            .take_while(|round| !has_room(round, client))
            .count();
        let ahead = rounds.get(nth).into_iter().flat_map(BTreeMap::values);
        (
            self.round.saturating_add(nth as u64),
            ahead.copied().collect(),
        )
    }

    /// Refuses a synchronous push that names a later round than the one that it would count in.
    pub fn check_not_early(&self, client: usize, key: u64) -> Result<(), String> {
        if !matches!(self.mode, Mode::Synchronous(_)) || key <= self.unused_key[client] {
            return Ok(());
        }
        match self.destination(client).0 {
            round if key > round => Err(format!(
                "the push names round {key}, but would count in round {round}: rounds count from 0"
            )),
            _ => Ok(()),
        }
    }

    /// A client and its learning rate, if it gave another than `rate` for the same round.
    pub fn conflicting_rate(&self, client: usize, rate: f64) -> Option<(usize, f64)> {
        let differs = |&(other, theirs): &(usize, f64)| other != client && theirs != rate;
        let any = self.rates.values().copied().find(differs)?;
        match self.mode {
            Mode::Synchronous(_) => {
                let ahead = self.destination(client).1;
                ahead
                    .iter()
                    .filter_map(|id| self.rates.get(id).copied())
                    .find(differs)
            }
            Mode::Asynchronous(_) => None,
            Mode::Federated(_) => Some(any),
        }
    }

    pub fn enqueue(&mut self, (client, transaction): PushId, rate: Option<f64>) {
        self.queue.push((client, transaction));
        self.rates
            .extend(rate.map(|rate| (transaction, (client, rate))));
    }

    /// Notes that a push is certain to count.
    pub fn use_key(&mut self, client: usize, key: u64) {
        self.unused_key[client] = key.saturating_add(1);
    }

    pub fn withdraw(&mut self, transaction: TransactionId) {
        self.rates.remove(&transaction);
        self.queue.retain(|&(_, other)| other != transaction);
        self.open.taken.retain(|_, other| *other != transaction);
        self.open.turn = self.open.turn.filter(|&other| other != transaction);
    }

    /// The transactions whose turn has now come. Each is returned once.
    pub fn take_ready(&mut self, clients: &Clients) -> Vec<TransactionId> {
        match self.mode {
            Mode::Synchronous(mode) => {
                let quota = mode.quota.unwrap_or(usize::MAX);
                self.take_queued(quota, clients);
                Vec::from_iter(self.next_in_client_order(quota, clients))
            }
            Mode::Asynchronous(mode) => {
                let lead = mode.max_lead.unwrap_or(u64::MAX);
                let bound = self
                    .slowest(clients)
                    .map_or(u64::MAX, |n| n.saturating_add(lead));
                let allowed = |&mut (client, _): &mut (usize, _)| self.progress[client] < bound;
                let called = self.queue.extract_if(.., allowed);
                called.map(|(_, transaction)| transaction).collect()
            }
            Mode::Federated(_) => self
                .queue
                .drain(..)
                .map(|(_, transaction)| transaction)
                .collect(),
        }
    }

    fn take_queued(&mut self, quota: usize, clients: &Clients) {
        if self.pushes() == 0 {
            self.note_absent(clients);
            for (client, _) in &self.queue {
                self.open.absent.remove(client);
            }
        }
        let open = &mut self.open;
        self.queue.retain(|&(client, transaction)| {
            let is_absent =
                open.absent.contains(&client) || self.first_rounds.contains_key(&client);
            let waits = open.pushes() >= quota || open.has(client) || is_absent;
            if !waits {
                open.taken.insert(client, transaction);
            }
            waits
        });
    }

    fn next_in_client_order(&mut self, quota: usize, clients: &Clients) -> Option<TransactionId> {
        let (&client, &transaction) = self.open.taken.first_key_value()?;
        let lower_may_come = || {
            self.missing(clients)
                .any(|c| c < client && !clients.is_gone_for_good(c))
        };
        if self.open.turn.is_some() || (self.pushes() < quota && lower_may_come()) {
            return None;
        }
        self.open.turn = Some(transaction);
        self.open.turn
    }

    fn note_absent(&mut self, clients: &Clients) {
        let away = |&client: &usize| clients.is(client, Presence::Away);
        self.open.absent = clients.all().filter(away).collect();
    }

    fn slowest(&self, clients: &Clients) -> Option<u64> {
        let present = clients.all().filter(|&c| clients.is(c, Presence::Present));
        present.map(|client| self.progress[client]).min()
    }

    /// Call it before `client` is present again, so that nobody waits for it to catch up.
    pub fn rejoin(&mut self, client: usize, clients: &Clients) {
        self.progress[client] = self.progress[client].max(self.slowest(clients).unwrap_or(0));
    }

    pub fn add(
        &mut self,
        (client, transaction): PushId,
        is_empty: bool,
        clients: &Clients,
        now: Instant,
    ) {
        if self.pushes() == 0 {
            self.note_absent(clients);
        }
        self.open.first_added.get_or_insert(now);
        self.open.has_values |= !is_empty;
        self.open.taken.remove(&client);
        self.open.turn = None;
        self.open.added.insert(client, transaction);
        self.progress[client] += 1;
    }

    /// The clients whose push the open round lacks and would wait for, in order.
    pub fn missing<'a>(&'a self, clients: &'a Clients) -> impl Iterator<Item = usize> + 'a {
        let slowest = match self.mode {
            Mode::Asynchronous(mode) => mode.max_lead.and_then(|_| self.slowest(clients)),
            _ => None,
        };
        let expected = move |client: usize| {
            let left = clients.is(client, Presence::Away)
                || self.first_rounds.contains_key(&client)
                || (self.pushes() > 0 && self.open.absent.contains(&client));
            let gone = clients.is_gone(client);
            match self.mode {
                Mode::Synchronous(mode) => !(left || gone && mode.shrink),
                Mode::Asynchronous(_) => !(left || gone) && Some(self.progress[client]) == slowest,
                Mode::Federated(Federated { quorum: None, .. }) => !(left || gone),
                // A quorum is a promise about the average, so leaving does not lower it.
                Mode::Federated(mode) => !(gone && mode.shrink),
            }
        };
        clients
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

    pub fn is_complete(&self, clients: &Clients) -> bool {
        !self.open.added.is_empty()
            && self.open.taken.is_empty()
            && (self.pushes() >= self.quota() || self.missing(clients).next().is_none())
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        match (self.mode, self.open.first_added) {
            (Mode::Federated(mode), Some(first)) => mode.deadline.is_some_and(|d| now - first >= d),
            _ => false,
        }
    }

    /// The departed clients that keep the open round from ever ending, if there are any.
    pub fn stuck_on(&self, clients: &Clients) -> Option<Vec<usize>> {
        if matches!(self.mode, Mode::Federated(mode) if mode.deadline.is_some()) {
            return None;
        }
        let (gone, living): (Vec<_>, Vec<_>) = self
            .missing(clients)
            .partition(|&c| clients.is_gone_for_good(c));
        (!gone.is_empty() && self.pushes() + living.len() < self.quota()).then_some(gone)
    }

    pub fn has_values(&self) -> bool {
        self.open.has_values
    }

    pub fn added(&self) -> impl Iterator<Item = PushId> {
        self.open.added.iter().map(|(&client, &id)| (client, id))
    }

    /// How many pushes of `client` were in rounds that have ended.
    pub fn stepped_pushes(&self, client: usize) -> u64 {
        self.progress[client] - u64::from(self.open.added.contains_key(&client))
    }

    /// Gives the round's pushes.
    pub fn end(&mut self, stepped: bool) -> Vec<PushId> {
        let pushes: Vec<_> = self.added().collect();
        for (_, transaction) in &pushes {
            self.rates.remove(transaction);
        }
        if self.open.has_values {
            self.dropped = (!stepped).then_some(self.round);
        }
        self.round = self.round.saturating_add(1);
        self.steps = self.steps.saturating_add(stepped.into());
        self.open = Open::default();
        self.first_rounds.retain(|_, first| *first > self.round);
        pushes
    }

    /// Whether every push of `client` has had its step.
    pub fn is_settled(&self, client: usize) -> bool {
        !self.open.has(client) && self.queue.iter().all(|&(other, _)| other != client)
    }
}
