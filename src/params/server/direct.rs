//! A server's part in the pushes that do not pass through the ledger.
//!
//! A client commits only what all the holders have staged in one epoch. So at a recall, a push that any
//! server has applied is staged or applied on all its holders, and any other can be dropped on all. No
//! server ever waits for a client to find that out.

use super::delegation::Delegations;
use super::lock;
use super::shards::{Shards, sent_bytes};
use super::staging::{Staged, broken};
use super::store::Store;
use crate::params::protocol::{
    Action, Decision, Direct, Epoch, Event, Part, UNRESERVED_BYTES, WeightId,
};
use crate::roles::wire::TensorStream;
use crate::runtime::clock;
use crate::{Error, ErrorKind, Result, text};
use smol::lock::{Semaphore, SemaphoreGuardArc};
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(super) struct DirectPushes {
    state: Mutex<State>,
    slots: Arc<Semaphore>,
    /// Held to apply a push, and to run commands, so that no push comes between two that belong together.
    pub turn: smol::lock::Mutex<()>,
}

#[derive(Default)]
struct State {
    is_open: bool,
    epoch: Epoch,
    clients: HashMap<usize, Sender>,
    delegations: Delegations,
}

impl State {
    /// Whether `client` can stage a push, which is to a delegated table if it has that `part`.
    fn takes(&self, client: usize, part: Option<&Part>) -> bool {
        let staged = self.clients.values().flat_map(|sender| &sender.staged);
        let staged = staged.flat_map(|(event, _)| event.parts());
        self.is_open && part.is_none_or(|part| self.delegations.takes(client, part, staged))
    }
}

/// A client has one direct push under way at most.
#[derive(Default)]
struct Sender {
    slot: Option<SemaphoreGuardArc>,
    staged: Option<(Event, Staged)>,
    /// The events that have counted here, and that the ledger may not know.
    log: Vec<Event>,
    /// The serial of its latest event that is known to have counted.
    counted: u64,
    is_gone: bool,
}

impl DirectPushes {
    pub fn new(slots: usize) -> Self {
        Self {
            state: Mutex::default(),
            slots: Arc::new(Semaphore::new(slots)),
            turn: smol::lock::Mutex::new(()),
        }
    }

    fn with<R>(&self, client: usize, act: impl FnOnce(&mut Sender) -> R) -> R {
        act(lock(&self.state).clients.entry(client).or_default())
    }

    fn is_open(&self) -> bool {
        lock(&self.state).is_open
    }

    pub fn open(&self) {
        lock(&self.state).is_open = true;
    }

    pub fn delegate(&self, table: WeightId, members: Vec<usize>) {
        lock(&self.state).delegations.begin(table, members);
    }

    pub fn take_left_over(&self, table: WeightId, client: usize) -> Result<(Part, Staged)> {
        let push = lock(&self.state).delegations.take_left_over(table, client);
        push.ok_or_else(|| broken(format!("client {client} has left no push over")))
    }

    /// Begins a recall. Gives the events that have counted here, with their clients.
    pub fn close(&self) -> Vec<(usize, Event)> {
        let mut state = lock(&self.state);
        (state.is_open, state.epoch) = (false, state.epoch + 1);
        let logs = state.clients.iter_mut();
        logs.flat_map(|(&client, sender)| sender.log.drain(..).map(move |event| (client, event)))
            .collect()
    }

    /// What it has staged waits for a recall, since it may have counted elsewhere.
    pub fn depart(&self, client: usize) {
        self.with(client, |sender| {
            (sender.slot, sender.is_gone) = (None, true)
        });
    }

    pub fn arrive(&self, client: usize) {
        self.with(client, |sender| sender.is_gone = false);
    }

    /// Clients reserve on one server after another, in order, so that no two wait for each other.
    pub async fn reserve(&self, client: usize, timeout: Duration) -> Result<bool> {
        self.with(client, |sender| sender.slot = None);
        if !self.is_open() {
            return Ok(false);
        }
        let Some(slot) = clock::within(timeout, self.slots.acquire_arc()).await else {
            let waited = text::seconds(timeout);
            let message = format!("after {waited}, it still waits for the pushes ahead of it");
            return Err(Error::new(ErrorKind::Timeout, "push", message));
        };
        self.with(client, |sender| {
            sender.slot = (!sender.is_gone).then_some(slot)
        });
        Ok(true)
    }
}

impl Shards {
    pub async fn stage_direct(
        &self,
        stream: TensorStream<'_>,
        request: Direct,
    ) -> Result<Option<Epoch>> {
        self.reach(request.after).await?;
        let (client, serial) = (stream.peer.rank, request.event.serial);
        let (in_round, expected) = {
            let store = self.store.read().await;
            let in_round = check(&request.event, &store)?;
            let action = Action::Push(request.event.parts().into());
            (in_round, lock(&self.staging).expect(&action, &store))
        };
        let sent = sent_bytes(&expected, &request.pieces)?;
        let has_slot = self.direct.with(client, |sender| sender.slot.is_some());
        // A table's round keeps the rows of all its pushes anyway.
        let has_room =
            has_slot || in_round.is_some() || sent.iter().sum::<usize>() <= UNRESERVED_BYTES;
        if !has_room || !lock(&self.direct.state).takes(client, in_round.as_ref()) {
            return self.discard(stream, &sent).await.map(|()| None);
        }
        let (pieces, weight) = (self.receive(stream, expected, &request.pieces).await?, None);
        let epoch = {
            let state = &mut *lock(&self.direct.state);
            let is_taken = state.takes(client, in_round.as_ref());
            let sender = state.clients.entry(client).or_default();
            if !is_taken || sender.is_gone {
                return Ok(None);
            }
            let reported = sender
                .log
                .partition_point(|event| event.serial <= request.reported);
            sender.log.drain(..reported);
            sender.staged = Some((request.event, Staged { pieces, weight }));
            state.epoch
        };
        let commit = true;
        let stands = !request.is_alone || self.decide(client, Decision { serial, commit }).await?;
        Ok(stands.then_some(epoch))
    }

    pub async fn decide(&self, client: usize, decision: Decision) -> Result<bool> {
        let _turn = self.direct.turn.lock().await;
        // A recall that failed may have left the servers divided.
        self.reach(0).await?;
        let (_slot, staged) = self.direct.with(client, |sender| {
            let staged = sender
                .staged
                .take_if(|(event, _)| event.serial == decision.serial);
            (sender.slot.take(), staged)
        });
        if let Some((event, staged)) = staged.filter(|_| decision.commit) {
            self.apply_direct(client, &event, staged).await?;
            self.direct.with(client, |sender| {
                sender.counted = event.serial;
                sender.log.push(event);
            });
        }
        Ok(self
            .direct
            .with(client, |sender| sender.counted == decision.serial))
    }

    /// Ends a recall, given the clients and serials of all the events that any server had logged.
    pub async fn resolve(&self, counted: &BTreeSet<(usize, u64)>) -> Result<()> {
        let staged = {
            let mut state = lock(&self.direct.state);
            let senders = state.clients.iter_mut();
            Vec::from_iter(
                senders.filter_map(|(&client, sender)| Some((client, sender.staged.take()?))),
            )
        };
        for (client, (event, staged)) in staged {
            if counted.contains(&(client, event.serial)) {
                self.apply_direct(client, &event, staged).await?;
                self.direct
                    .with(client, |sender| sender.counted = event.serial);
            }
        }
        lock(&self.direct.state).delegations.end_all();
        Ok(())
    }

    /// Whether the pushes of `client` to these delegated `tables` have had their step within `patience`.
    pub async fn await_rounds(
        &self,
        client: usize,
        tables: &[WeightId],
        patience: Duration,
    ) -> Result<bool> {
        let ended = async {
            loop {
                let progressed = self.progressed.listen();
                // A round that is complete has had its step once its last push gives up the turn.
                let turn = self.direct.turn.lock().await;
                self.reach(0).await?;
                let waiting: Option<Vec<bool>> = {
                    let delegations = &lock(&self.direct.state).delegations;
                    (tables
                        .iter()
                        .map(|&table| delegations.has_pushed(table, client)))
                    .collect()
                };
                drop(turn);
                match waiting {
                    Some(waiting) if waiting.contains(&true) => progressed.await,
                    _ => return Ok(waiting.is_some()),
                }
            }
        };
        clock::within(patience, ended).await.unwrap_or(Ok(false))
    }

    async fn apply_direct(&self, client: usize, event: &Event, staged: Staged) -> Result<()> {
        let parts = event.parts();
        if parts.is_empty() {
            return Ok(());
        }
        let in_round = check(event, &*self.store.read().await)?;
        if let Some(part) = in_round {
            return self.hold(client, part, staged).await;
        }
        let mut store = self.store.write().await;
        let spares = store.apply(Action::Push(parts.into()), staged, client, 0)?;
        lock(&self.staging).keep(spares, store.slots);
        (parts.iter()).try_for_each(|part| store.end_round(part.weight, !part.is_empty, None))
    }

    /// Adds a push to the round of a delegated table, and ends the round if that was its last.
    async fn hold(&self, client: usize, part: Part, staged: Staged) -> Result<()> {
        let table = part.weight;
        let Some(round) = lock(&self.direct.state)
            .delegations
            .hold(client, part, staged)
        else {
            return Ok(());
        };
        let has_values = round.values().any(|(part, _)| !part.is_empty);
        let mut store = self.store.write().await;
        for (client, (part, staged)) in round {
            store.apply(Action::Push(vec![part]), staged, client, 0)?;
        }
        self.progressed.notify(usize::MAX);
        store.end_round(table, has_values, None)
    }
}

/// Gives the event's part if it is for the round of a delegated table. Clients check all this before
/// they send, so an error here is a broken client.
fn check(event: &Event, store: &Store) -> Result<Option<Part>> {
    let mut seen = BTreeSet::new();
    for part in event.parts() {
        let spec = &store.get(part.weight)?.saved.spec;
        spec.check_push(part).map_err(broken)?;
        if spec.can_be_delegated(store.servers) && event.parts().len() == 1 {
            return Ok(Some(part.clone()));
        } else if !spec.is_direct() || !seen.insert(part.weight) {
            return Err(broken(format!("{:?} cannot be pushed directly", spec.name)));
        }
    }
    Ok(None)
}
