//! Whether a gang has failed and who has left it: what the control thread tells the calls.

use super::messages::Departure;
use crate::Error;
use crate::sys::lock;
use event_listener::Event;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

#[derive(Default)]
pub(crate) struct FailureState {
    /// Tells sleeping calls of every change here, and of every link that opens.
    pub news: Arc<Event>,
    /// Set once anything has gone wrong, so that a healthy call need not take the lock.
    alarm: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The first cause. It never changes.
    failure: Option<Error>,
    scope: Scope,
    /// With each one's goodbye, unless that was lost.
    departures: BTreeMap<usize, Option<Departure>>,
    /// The first call that a departed member did not make, and that member.
    first_missed: Option<(u64, usize)>,
    reported: bool,
    /// Why the others go on without this rank.
    removal: Option<Error>,
    hub: usize,
}

/// Which calls a failure ends.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) enum Scope {
    /// A member has just died. It may have done its part of the calls that are running.
    #[default]
    NoCallYet,
    /// Calls may still finish with what has arrived.
    CallsThatWait,
    EveryCall,
}

impl FailureState {
    #[inline]
    pub fn is_alarmed(&self) -> bool {
        self.alarm.load(Acquire)
    }

    /// Whether the gang has failed in a way that stops a call from starting. One that receives
    /// may still drain what a dead member sent.
    pub fn stops_start(&self, receives: bool) -> bool {
        self.holds(|state| {
            state.failure.is_some() && (state.scope == Scope::EveryCall || !receives)
        })
    }

    /// Whether the gang has failed in a way that ends every wait.
    pub fn stops_waiting(&self) -> bool {
        self.holds(|state| state.scope >= Scope::CallsThatWait)
    }

    pub fn has_failed(&self) -> bool {
        self.holds(|state| state.failure.is_some())
    }

    pub fn has_left(&self, rank: usize) -> bool {
        self.holds(|state| state.departures.contains_key(&rank))
    }

    /// Why the others go on without this rank, if they do.
    pub fn removal(&self) -> Option<Error> {
        lock(&self.state).removal.clone()
    }

    /// The member that looks into suspicions.
    pub fn hub(&self) -> usize {
        lock(&self.state).hub
    }

    /// `Some` if `rank` has left, with its goodbye unless that was lost.
    pub(super) fn departure(&self, rank: usize) -> Option<Option<Departure>> {
        lock(&self.state).departures.get(&rank).cloned()
    }

    /// The first call that a departed member did not make, and that member.
    pub(super) fn first_missed(&self) -> Option<(u64, usize)> {
        lock(&self.state).first_missed
    }

    /// The failure, and whether no caller has been given it before.
    pub(super) fn report(&self) -> (Option<Error>, bool) {
        let mut state = lock(&self.state);
        let is_first = !std::mem::replace(&mut state.reported, true);
        (state.failure.clone(), is_first)
    }

    /// Records a failure, or widens the scope of the known one.
    pub(super) fn record_failure(&self, error: Option<Error>, scope: Scope) {
        self.change(|state| {
            state.failure = state.failure.take().or(error);
            if scope > state.scope {
                state.scope = scope;
            }
        });
    }

    pub(super) fn record_removal(&self, error: Error) {
        lock(&self.state).removal = Some(error.clone());
        self.record_failure(Some(error), Scope::EveryCall);
    }

    pub(super) fn note_hub(&self, hub: usize) {
        lock(&self.state).hub = hub;
    }

    pub(super) fn note_departure(&self, rank: usize, departure: Option<Departure>) {
        self.change(|state| {
            if let Some(Departure { calls, .. }) = departure
                && state.first_missed.is_none_or(|(call, _)| calls < call)
            {
                state.first_missed = Some((calls, rank));
            }
            state.departures.insert(rank, departure);
        });
    }

    fn holds(&self, test: impl FnOnce(&State) -> bool) -> bool {
        self.is_alarmed() && test(&lock(&self.state))
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        self.alarm.store(true, Release);
        drop(state);
        self.news.notify(usize::MAX);
    }
}
