//! Whether the weights hold whole training steps, and which pushes have not yet made their step.
//!
//! A call is never counted in part. Beyond that, a client that declares where its steps end is
//! followed exactly, and for the others there is a [`StepGuess`].

use super::guess::StepGuess;
use crate::params::protocol::{Part, TransactionId, WeightId};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

/// A client's call, as a round remembers it.
pub(super) type PushId = (usize, TransactionId);

pub(super) struct Steps {
    pub guess: StepGuess,
    clients: Vec<Progress>,
    pending: BTreeMap<PushId, Pending>,
    /// How many of those have changed some of their weights already.
    split: usize,
    crashed: Vec<usize>,
}

/// A push that some weights have not yet stepped on.
struct Pending {
    weights: BTreeSet<WeightId>,
    /// Which of its client's steps it belongs to.
    step: u64,
    begun: bool,
    /// Whether its client was told that it counts, and has had no error since.
    promised: bool,
}

#[derive(Clone, Default)]
struct Progress {
    declares: bool,
    /// How many steps it has ended, and the latest of its steps that has changed a weight.
    ended: u64,
    applied: Option<u64>,
    /// Whether it has pushed to a weight that has rounds, and its asynchronous calls since.
    in_rounds: bool,
    asynchronous_calls: u64,
    closed: bool,
    /// Whether a call of its failed for lack of a client that is gone.
    interrupted: bool,
    /// Whether training has gone on without it since it crashed.
    outlived: bool,
}

impl Progress {
    fn has_left_rounds(&self) -> bool {
        self.in_rounds && self.asynchronous_calls >= 2
    }
}

fn pushes_of(client: usize) -> RangeInclusive<PushId> {
    (client, 0)..=(client, TransactionId::MAX)
}

impl Steps {
    pub fn new(clients: usize) -> Self {
        Self {
            guess: StepGuess::default(),
            clients: vec![Progress::default(); clients],
            pending: BTreeMap::new(),
            split: 0,
            crashed: Vec::new(),
        }
    }

    pub fn offer(&mut self, push: PushId, parts: &[Part]) {
        if parts.is_empty() {
            return;
        }
        let client = &mut self.clients[push.0];
        if parts.iter().any(|part| self.guess.has_rounds(part.weight)) {
            (client.in_rounds, client.asynchronous_calls) = (true, 0);
        } else {
            client.asynchronous_calls += 1;
        }
        let pending = Pending {
            weights: parts.iter().map(|part| part.weight).collect(),
            step: client.ended,
            begun: false,
            promised: false,
        };
        self.pending.insert(push, pending);
    }

    pub fn commit(&mut self, push: PushId) {
        self.pending.entry(push).and_modify(|p| p.promised = true);
    }

    /// Only for a push that no weight has taken.
    pub fn withdraw(&mut self, push: PushId) {
        self.pending.remove(&push);
    }

    /// Notes that a `set` of `client` has changed a weight.
    pub fn note_set(&mut self, client: usize) {
        self.clients[client].applied = Some(self.clients[client].ended);
    }

    /// Call it just before rounds with these pushes end. Notes if they open another step.
    pub fn before_rounds_end(&mut self, pushes: &BTreeSet<PushId>) {
        let repeats = |push: &PushId| {
            let weights = &self.pending[push].weights;
            weights.iter().any(|&id| self.guess.is_repeated(id))
        };
        // A push that waited for its turn can be overtaken by its client's next step.
        let overtakes = |&(client, id): &PushId| {
            let earlier = self.pending.range((client, 0)..(client, id));
            (earlier.flat_map(|(_, push)| &push.weights)).any(|&id| self.guess.is_behind(id))
        };
        if pushes.iter().any(repeats) && !pushes.iter().any(overtakes) {
            self.guess.end_step();
        }
    }

    pub fn end_round(&mut self, weight: WeightId, pushes: &[PushId]) {
        self.guess.end_round(weight);
        for id in pushes {
            let Some(push) = self.pending.get_mut(id) else {
                continue;
            };
            let client = &mut self.clients[id.0];
            client.applied = client.applied.max(Some(push.step));
            self.split += usize::from(!push.begun);
            push.begun = true;
            push.weights.remove(&weight);
            if push.weights.is_empty() {
                self.split -= 1;
                self.pending.remove(id);
            }
        }
        if pushes.iter().all(|push| self.crashed.contains(&push.0)) {
            return;
        }
        for &rank in &self.crashed {
            let client = &mut self.clients[rank];
            // Asynchronous weights go on even when the rounds are stuck for lack of it.
            let is_proof =
                self.guess.has_rounds(weight) || !client.in_rounds || client.has_left_rounds();
            client.outlived |= is_proof && pushes.iter().all(|push| push.0 != rank);
        }
    }

    pub fn end_step(&mut self, client: usize) {
        self.clients[client].declares = true;
        self.clients[client].ended += 1;
    }

    /// Closing ends a client's last step.
    pub fn close(&mut self, client: usize) {
        self.clients[client].closed = true;
        self.clients[client].ended += 1;
    }

    /// A client that has trained, and goes without closing, has crashed.
    pub fn depart(&mut self, rank: usize) {
        let client = &self.clients[rank];
        let has_trained = client.in_rounds || client.applied.is_some();
        if has_trained && !client.closed && !self.crashed.contains(&rank) {
            self.crashed.push(rank);
        }
    }

    /// Notes that `client` was told that its round does not end: for good, or within its timeout.
    pub fn note_failure(&mut self, client: usize, for_good: bool) {
        self.clients[client].interrupted |= for_good;
        for (_, push) in self.pending.range_mut(pushes_of(client)) {
            push.promised = false;
        }
    }

    /// The weights that have yet to step on a push which `client` believes to count.
    pub fn promised(&self, client: usize) -> impl Iterator<Item = WeightId> {
        let pushes = self.pending.range(pushes_of(client)).map(|(_, push)| push);
        (pushes.filter(|push| push.promised)).flat_map(|push| push.weights.iter().copied())
    }

    pub fn pending_weights(&self) -> BTreeSet<WeightId> {
        let weights = self.pending.values().flat_map(|push| &push.weights);
        weights.copied().collect()
    }

    /// The clients whose crash has ended the training, as opposed to those that it survived.
    pub fn fatal_crashes(&self) -> impl Iterator<Item = usize> {
        let interrupted = self.clients.iter().any(|client| client.interrupted);
        let crashed = self.crashed.iter().copied();
        crashed.filter(move |&rank| interrupted || !self.clients[rank].outlived)
    }

    /// Whether no call and no declared step has changed only some of its weights.
    pub fn nothing_is_split(&self) -> bool {
        let is_whole = |(rank, client): (usize, &Progress)| {
            let oldest = self.pending.range(pushes_of(rank)).next();
            let unfinished = oldest.map_or(client.ended, |(_, push)| push.step);
            !client.declares || client.outlived || client.applied < Some(unfinished)
        };
        self.split == 0 && self.clients.iter().enumerate().all(is_whole)
    }

    pub fn declares(&self, client: usize) -> bool {
        self.clients[client].declares
    }

    /// `paused` says that no round has ended for much longer than a step takes to push.
    pub fn is_between_steps(&self, paused: bool) -> bool {
        let needs_guess = |client: &Progress| client.in_rounds && !client.declares;
        let rounds_rest = || {
            self.clients.iter().any(Progress::has_left_rounds)
                || (self.guess.lacks_only_frozen_weights() && self.fatal_crashes().next().is_none())
        };
        self.nothing_is_split()
            && (self.guess.is_between_steps()
                || !self.clients.iter().any(needs_guess)
                || (paused && rounds_rest()))
    }
}
