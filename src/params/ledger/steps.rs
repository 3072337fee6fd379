//! Whether the weights hold whole training steps, and which pushes have not yet made their step.
//!
//! A call is never counted in part. Beyond that, a client that declares where its steps end is
//! followed exactly, and for the others there is a [`StepGuess`].

use super::guess::StepGuess;
use crate::params::protocol::{Part, TransactionId, WeightId};
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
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
    /// The clients that crashed inside a declared step, and have been replaced since.
    replaced_inside_step: BTreeSet<usize>,
}

/// A push that some weights have not yet stepped on.
struct Pending {
    weights: BTreeSet<WeightId>,
    /// Which of its client's steps it belongs to.
    step: u64,
    begun: bool,
    committed: bool,
    /// Whether its client was told that it counts, and has had no error since.
    promised: bool,
}

#[derive(Clone, Default)]
struct Progress {
    declares: bool,
    /// How many steps it has ended, and the latest of its steps that has changed a weight.
    ended: u64,
    applied: Option<u64>,
    /// How often its open step has pushed each weight.
    pushed: BTreeMap<WeightId, u64>,
    /// The same for its first step that pushed any, and whether a later one has differed.
    usual: BTreeMap<WeightId, u64>,
    varies: bool,
    /// How many calls have pushed in its open step, and the most in any that it has ended.
    calls: u64,
    most_calls: u64,
    /// The first of its steps with a push that it had not handed over when it went.
    incomplete: Option<u64>,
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

    /// Whether its open step has pushed just what each of its earlier steps did.
    fn has_pushed_as_usual(&self) -> bool {
        !self.varies && !self.pushed.is_empty() && self.pushed == self.usual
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
            replaced_inside_step: BTreeSet::new(),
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
        client.calls += 1;
        for part in parts {
            *client.pushed.entry(part.weight).or_default() += 1;
        }
        let pending = Pending {
            weights: parts.iter().map(|part| part.weight).collect(),
            step: client.ended,
            begun: false,
            committed: false,
            promised: false,
        };
        self.pending.insert(push, pending);
    }

    pub fn commit(&mut self, push: PushId) {
        if let Some(push) = self.pending.get_mut(&push) {
            (push.committed, push.promised) = (true, true);
        }
    }

    /// Only for a push that no weight has taken.
    pub fn withdraw(&mut self, push: PushId) {
        let client = &mut self.clients[push.0];
        let pending = self.pending.remove(&push);
        if let Some(pending) = pending.filter(|pending| pending.step == client.ended) {
            client.calls = client.calls.saturating_sub(1);
            client.pushed.retain(|weight, count| {
                *count -= u64::from(pending.weights.contains(weight));
                *count > 0
            });
        }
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
        let client = &mut self.clients[client];
        client.declares = true;
        client.ended += 1;
        client.most_calls = client.most_calls.max(mem::take(&mut client.calls));
        let pushed = mem::take(&mut client.pushed);
        if client.usual.is_empty() {
            client.usual = pushed;
        } else {
            client.varies |= !pushed.is_empty() && pushed != client.usual;
        }
    }

    /// Takes the word of `client` that it is between two steps, unless it declares its steps and
    /// has pushed since the last. Returns whether it did.
    pub fn vouch(&mut self, client: usize) -> bool {
        let client = &mut self.clients[client];
        let is_between = !client.declares || client.pushed.is_empty();
        client.ended += u64::from(is_between && client.declares);
        is_between
    }

    /// A client that closes inside a declared step has crashed.
    pub fn close(&mut self, client: usize) {
        self.clients[client].closed = self.vouch(client);
    }

    pub fn has_closed(&self, client: usize) -> bool {
        self.clients[client].closed
    }

    /// A client that has trained, and goes without closing, has crashed.
    pub fn depart(&mut self, rank: usize) {
        let client = &mut self.clients[rank];
        let mut pushes = self.pending.range(pushes_of(rank)).map(|(_, push)| push);
        let lost = pushes.find(|push| !push.committed).map(|push| push.step);
        client.incomplete = client.incomplete.or(lost);
        let has_trained = client.in_rounds || client.applied.is_some();
        if has_trained && !client.closed && !self.crashed.contains(&rank) {
            self.crashed.push(rank);
        }
    }

    /// Whether a client that has gone declared its steps, and handed over all of its last one or none.
    pub fn has_declared_whole_steps(&self, rank: usize) -> bool {
        let client = &self.clients[rank];
        let pending = self
            .pending
            .range(pushes_of(rank))
            .map(|(_, push)| push.step);
        let last = pending.max().max(client.applied);
        let is_one_call = (client.calls, client.most_calls) == (1, 1);
        client.declares
            && client.incomplete.is_none_or(|step| last < Some(step))
            && (client.pushed.is_empty() || client.has_pushed_as_usual() || is_one_call)
    }

    /// Ends the step that a client was in when it went.
    pub fn end_last_step(&mut self, rank: usize) {
        let client = &mut self.clients[rank];
        client.incomplete = None;
        if client.declares {
            client.ended += 1;
            (client.pushed, client.calls) = Default::default();
        }
    }

    /// Lets a newcomer go on from the last push of the client `rank`.
    pub fn replace(&mut self, rank: usize, is_whole: bool) {
        if !is_whole && self.declares(rank) {
            self.replaced_inside_step.insert(rank);
        }
        self.end_last_step(rank);
        self.crashed.retain(|&other| other != rank);
        let client = &mut self.clients[rank];
        (client.closed, client.interrupted, client.outlived) = (false, false, false);
    }

    pub fn add_client(&mut self) {
        self.clients.push(Progress::default());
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

    /// Whether the weights hold part of a step that this client has declared.
    pub fn is_inside_step(&self, rank: usize) -> bool {
        let client = &self.clients[rank];
        // Most deaths come in the wait for the last pull of a step, just before its `end_step`.
        let open = client.ended + u64::from(client.outlived && client.has_pushed_as_usual());
        let oldest = self.pending.range(pushes_of(rank)).next();
        let unfinished = oldest.map_or(open, |(_, push)| push.step);
        let unfinished = unfinished.min(client.incomplete.unwrap_or(u64::MAX));
        client.declares && client.applied >= Some(unfinished)
    }

    /// The clients that crashed inside a declared step. No later state of the weights is whole.
    pub fn crashed_inside_step(&self) -> impl Iterator<Item = usize> {
        let crashed = self.crashed.iter().copied();
        let replaced = self.replaced_inside_step.iter().copied();
        crashed
            .filter(|&rank| self.is_inside_step(rank))
            .chain(replaced)
    }

    /// Whether no call and no declared step has changed only some of its weights, apart from the
    /// steps of clients that training has gone on without.
    pub fn nothing_is_split(&self) -> bool {
        let is_whole = |rank: usize| self.clients[rank].outlived || !self.is_inside_step(rank);
        self.split == 0 && (0..self.clients.len()).all(is_whole)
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
