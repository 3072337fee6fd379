//! A gang's links, from their first use until a call takes them.

use super::shared::{File, HostRanks, Segment};
use super::{Connector, Port};
use crate::health::{GangHealth, Members};
use crate::logging::debug;
use crate::sys::lock;
use rallier_core::LinkError;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

/// Collectives and messages have separate links, so that neither blocks the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Lane {
    Collectives,
    Messages,
    /// On which ranks say how far their devices have got.
    Reports,
    /// These two carry only a memory file: the host's segment, or the peer's shared buffers.
    Segment,
    Buffers,
}

/// A lane, and a peer's rank in the gang.
pub(super) type LinkKey = (Lane, usize);

pub(crate) struct LinkTable {
    pub members: Arc<Members>,
    /// None for a gang that was never more than this process.
    pub connector: Option<Arc<Connector>>,
    pub(super) high_priority: bool,
    /// Its news tell when a link opens, or fails to.
    pub(super) health: GangHealth,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    slots: HashMap<LinkKey, Slot>,
    /// The message links that are ready, for a receive from any rank.
    unclaimed: Vec<usize>,
    backends: HashMap<usize, String>,
    /// At the first rank of a host.
    segment: Option<Arc<File>>,
    encrypted: HashSet<usize>,
}

enum Slot {
    Dialling,
    Accepting,
    Ready(Port),
    Taken,
    Failed(String),
}

pub(crate) enum Claim {
    Opened(Port),
    /// There is news when that changes.
    Opening,
    /// [`LinkTable::explain`] says why.
    Failed,
}

impl LinkTable {
    pub fn new(
        health: &GangHealth,
        connector: Option<Arc<Connector>>,
        high_priority: bool,
    ) -> Arc<Self> {
        let table = Arc::new(Self {
            connector: connector.filter(|_| health.members.roster.is_some()),
            members: health.members.clone(),
            high_priority,
            health: health.clone(),
            state: Mutex::default(),
        });
        if let Some(connector) = &table.connector {
            connector.register(&table);
        }
        table
    }

    /// Takes the link to `peer`, once. The first call starts to open it.
    pub fn claim(self: &Arc<Self>, lane: Lane, peer: usize) -> Claim {
        let Some(connector) = &self.connector else {
            return Claim::Failed;
        };
        let mut state = lock(&self.state);
        let slot = state.slots.entry((lane, peer)).or_insert_with(|| {
            connector.dial(self, (lane, peer));
            Slot::Dialling
        });
        let claim = match slot {
            Slot::Dialling | Slot::Accepting => Claim::Opening,
            _ => Claim::Failed,
        };
        match std::mem::replace(slot, Slot::Taken) {
            Slot::Ready(port) => return Claim::Opened(port),
            other => *slot = other,
        }
        claim
    }

    /// The peers whose message links have become ready since the last call.
    pub fn take_unclaimed(&self) -> Vec<usize> {
        std::mem::take(&mut lock(&self.state).unclaimed)
    }

    /// Waits until some message link has opened.
    pub async fn first_message_link(&self) {
        loop {
            let news = self.health.failure.news.listen();
            let is_open = |(&(lane, _), slot): (&LinkKey, &Slot)| {
                lane == Lane::Messages && matches!(slot, Slot::Ready(_) | Slot::Taken)
            };
            if lock(&self.state).slots.iter().any(is_open) {
                return;
            }
            news.await;
        }
    }

    /// Whether `peer` has opened a message link that has not been claimed.
    pub fn has_incoming(&self, peer: usize) -> bool {
        let state = lock(&self.state);
        let slot = state.slots.get(&(Lane::Messages, peer));
        matches!(slot, Some(Slot::Accepting | Slot::Ready(_)))
    }

    /// Why a link failed: in its backend's words, or the operating system's, where they have some.
    pub fn explain(&self, key: LinkKey, port: Option<&mut Port>, cause: LinkError) -> String {
        let own = port.and_then(|port| port.link().failure().map(String::from));
        own.unwrap_or_else(|| match (lock(&self.state).slots.get(&key), cause) {
            (Some(Slot::Failed(reason)), _) => reason.clone(),
            (_, LinkError::Failed(code)) => std::io::Error::from_raw_os_error(code).to_string(),
            (_, cause) => cause.to_string(),
        })
    }

    /// The backend of the link to `peer`, or the one that would be tried first.
    pub fn backend(&self, peer: usize) -> Option<String> {
        let (connector, &job_peer) = (self.connector.as_ref()?, self.members.job_ranks.get(peer)?);
        let opened = lock(&self.state).backends.get(&peer).cloned();
        let first = || Some(connector.backends_for(job_peer).next()?.name().into());
        opened.or_else(first).filter(|_| peer != self.members.rank)
    }

    /// The host's segment, which is made when this rank or a peer first needs it.
    pub(super) fn segment_file(&self) -> std::io::Result<Arc<File>> {
        let mut state = lock(&self.state);
        if let Some(file) = &state.segment {
            return Ok(file.clone());
        }
        let size = HostRanks::of(&self.members).map_or(0, |host| host.ranks.len());
        let file = Arc::new(File::new(Segment::create(size)?));
        Ok(state.segment.insert(file).clone())
    }

    /// Whether a link to `peer` has been opened with encryption.
    pub fn is_encrypted(&self, peer: usize) -> bool {
        lock(&self.state).encrypted.contains(&peer)
    }

    pub(super) fn record_encrypted(&self, (_, peer): LinkKey) {
        lock(&self.state).encrypted.insert(peer);
    }

    /// Closes the links that nobody has claimed, and refuses new ones.
    pub fn close(&self) {
        if let Some(connector) = &self.connector {
            connector.unregister(self.members.id);
        }
        let mut state = lock(&self.state);
        state.segment = None;
        state
            .slots
            .values_mut()
            .for_each(|slot| *slot = Slot::Taken);
    }

    pub(super) fn is_dialling(&self, key: LinkKey) -> bool {
        matches!(lock(&self.state).slots.get(&key), Some(Slot::Dialling))
    }

    /// Whether the peer's dial is the one to use. If both ranks dial, the lower one wins.
    pub(super) fn begin_accepting(&self, key @ (_, peer): LinkKey) -> bool {
        let mut state = lock(&self.state);
        let slot = state.slots.entry(key).or_insert(Slot::Accepting);
        let free = matches!(slot, Slot::Accepting | Slot::Failed(_));
        let accepted = free || matches!(slot, Slot::Dialling) && peer < self.members.rank;
        if accepted {
            *slot = Slot::Accepting;
        }
        accepted
    }

    /// The peer may try another backend. If it does not, this rank dials when it must.
    pub(super) fn stop_accepting(&self, key: LinkKey) {
        self.change(|state| {
            if matches!(state.slots.get(&key), Some(Slot::Accepting)) {
                state.slots.remove(&key);
            }
        });
    }

    pub(super) fn record_opened(&self, key @ (lane, peer): LinkKey, port: Port, backend: &str) {
        let rank = self.members.rank;
        debug!("rank {rank} opened a {backend} link to rank {peer} for {lane:?}");
        self.change(|state| {
            if !matches!(state.slots.get(&key), Some(Slot::Taken)) {
                state.slots.insert(key, Slot::Ready(port));
            }
            state.backends.insert(peer, backend.into());
            if lane == Lane::Messages {
                state.unclaimed.push(peer);
            }
        });
    }

    pub(super) fn record_failed(&self, key: LinkKey, reason: String) {
        self.change(|state| drop(state.slots.insert(key, Slot::Failed(reason))));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.health.failure.news.notify(usize::MAX);
    }
}
