//! The sends and receives that sleep.
//!
//! A link that can move wakes only the few that slept on it last. Whichever of them runs first
//! moves the bytes, and wakes those that this helps. So a step costs the same however many wait.

use super::engine::Ready;
use crate::sys::lock;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

/// How many calls spin at once, and how many a link wakes. More than one, because a future may be
/// kept without being polled.
pub(super) const POLLERS: usize = 4;

/// A peer, or none for a receive from any rank; and a number that rises with each sleep.
type Place = (Option<usize>, u64);

#[derive(Default)]
pub(super) struct Sleepers(Mutex<State>);

#[derive(Default)]
struct State {
    calls: BTreeMap<Place, Sleeping>,
    places: HashMap<u64, Place>,
    sleeps: u64,
    /// A link has room for one waker, which must stay the same.
    link_wakers: HashMap<usize, Waker>,
}

struct Sleeping {
    id: u64,
    waker: Waker,
    /// When it has to look at its time limits.
    due: Duration,
}

impl Sleepers {
    pub fn insert(&self, id: u64, peer: Option<usize>, waker: &Waker, due: Duration) {
        let mut state = lock(&self.0);
        state.take(id);
        state.sleeps += 1;
        let (place, waker) = ((peer, state.sleeps), waker.clone());
        state.places.insert(id, place);
        state.calls.insert(place, Sleeping { id, waker, due });
    }

    /// Forgets a call that has slept on `peer`'s link, and has another watch the link instead.
    pub fn hand_over(&self, id: u64, peer: Option<usize>) {
        self.wake_some(|state| {
            state.take(id);
            let successor = state.latest(peer).next();
            successor
                .or(state.latest(None).next())
                .into_iter()
                .collect()
        });
    }

    /// The peers that calls sleep on, each once.
    pub fn peers(&self) -> Vec<Option<usize>> {
        let mut peers = Vec::from_iter(lock(&self.0).calls.keys().map(|&(peer, _)| peer));
        peers.dedup();
        peers
    }

    pub fn wake(&self, ready: Ready) {
        match ready {
            Ready::Call(id) => {
                let waker = lock(&self.0).take(id);
                waker.into_iter().for_each(Waker::wake);
            }
            Ready::All => self.wake_due(Duration::MAX),
        }
    }

    pub fn wake_due(&self, now: Duration) {
        self.wake_some(|state| {
            let due = state.calls.values().filter(|call| call.due <= now);
            due.map(|call| call.id).collect()
        });
    }

    /// What the link to `peer` wakes.
    pub fn link_waker(self: &Arc<Self>, peer: usize) -> Waker {
        let new = || Arc::new(LinkWaker(Arc::downgrade(self), peer)).into();
        lock(&self.0)
            .link_wakers
            .entry(peer)
            .or_insert_with(new)
            .clone()
    }

    fn wake_some(&self, choose: impl FnOnce(&mut State) -> Vec<u64>) {
        let mut state = lock(&self.0);
        let chosen = choose(&mut state).into_iter();
        let wakers: Vec<_> = chosen.filter_map(|id| state.take(id)).collect();
        // A waker may poll at once, so it is called without the lock.
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl State {
    fn take(&mut self, id: u64) -> Option<Waker> {
        let place = self.places.remove(&id)?;
        self.calls.remove(&place).map(|call| call.waker)
    }

    fn latest(&self, peer: Option<usize>) -> impl Iterator<Item = u64> {
        let calls = self.calls.range((peer, 0)..=(peer, u64::MAX));
        calls.rev().take(POLLERS).map(|(_, call)| call.id)
    }
}

struct LinkWaker(Weak<Sleepers>, usize);

impl Wake for LinkWaker {
    fn wake(self: Arc<Self>) {
        if let Some(sleepers) = self.0.upgrade() {
            sleepers.wake_some(|state| {
                state
                    .latest(Some(self.1))
                    .chain(state.latest(None))
                    .collect()
            });
        }
    }
}
