//! Which process has each client's rank, as one server sees it.

use super::wire::MAX_IN_FLIGHT;
use crate::Gang;
use rallier_core::MAX_RANKS;
use smol::lock::Semaphore;
use std::sync::{Arc, Weak};

/// Twice a client's limit, because it has a reply before this end has noted as much.
const MAX_OPEN_CALLS: usize = 2 * MAX_IN_FLIGHT;

/// One client process. Its calls keep it, so its rank is free only once they have ended.
pub(super) struct Caller {
    pub rank: usize,
    pub gang: Gang,
    pub room: Arc<Semaphore>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    /// It has failed, and a replacement is expected.
    Awaited,
    Failed,
    #[default]
    Closed,
    Present,
}

#[derive(Clone, Default)]
struct Holder {
    state: State,
    caller: Weak<Caller>,
}

pub(super) struct ClientTable {
    holders: Vec<Holder>,
    /// How many more replacements are expected.
    pub replacements: usize,
}

impl ClientTable {
    pub fn new(replacements: usize) -> Self {
        let holders = Vec::new();
        Self {
            holders,
            replacements,
        }
    }

    pub fn len(&self) -> usize {
        self.holders.len()
    }

    pub fn awaits_any(&self) -> bool {
        self.holders.iter().any(|it| it.state == State::Awaited)
    }

    /// For a newcomer that asks for none: that of a client that failed, or closed, or a new one.
    pub fn spare_rank(&self) -> usize {
        let spare = (0..self.len()).filter(|&rank| self.holders[rank].state != State::Present);
        let best = spare.min_by_key(|&rank| self.holders[rank].state);
        best.unwrap_or(self.len())
    }

    pub fn is_free(&self, rank: usize) -> bool {
        let holder = self.holders.get(rank);
        rank < MAX_RANKS && holder.is_none_or(|it| it.caller.strong_count() == 0)
    }

    pub fn insert(&mut self, rank: usize, gang: Gang) -> Arc<Caller> {
        let room = Arc::new(Semaphore::new(MAX_OPEN_CALLS));
        let caller = Arc::new(Caller { rank, gang, room });
        let len = self.len().max(rank + 1);
        self.holders.resize(len, Holder::default());
        self.holders[rank] = Holder {
            state: State::Present,
            caller: Arc::downgrade(&caller),
        };
        caller
    }

    /// Returns whether a replacement is expected.
    pub fn depart(&mut self, rank: usize, has_failed: bool) -> bool {
        let is_awaited = has_failed && self.replacements > 0;
        self.replacements -= usize::from(is_awaited);
        self.holders[rank].state = match (is_awaited, has_failed) {
            (true, _) => State::Awaited,
            (_, true) => State::Failed,
            _ => State::Closed,
        };
        is_awaited
    }
}
