//! A gang's communicator, which its calls share with its watchdog.

use super::reports::Reports;
use crate::health::GangHealth;
use crate::link::{LinkTable, Port, drain::lock_briefly};
use crate::runtime::clock;
use crate::sys::lock;
use crate::{Device, Error, ErrorKind, text};
use rallier_core::communicator::{CollectiveBackend, Communicator};
use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

pub(crate) struct Delegate {
    pub backend: Arc<dyn CollectiveBackend>,
    pub device: Device,
    /// How many of the gang's calls served to open it.
    pub opening_calls: u64,
    pub(super) gang: GangHealth,
    pub(super) state: Mutex<State>,
    /// Signals `State::ended`.
    pub(super) ending: Condvar,
}

pub(super) struct State {
    /// The watchdog takes it, to end it.
    pub communicator: Option<Box<dyn Communicator>>,
    /// The backend's first error, and when it came.
    pub trouble: Option<(String, Duration)>,
    /// How many calls the communicator has enqueued, and how many of those it has finished.
    pub enqueued: u64,
    dequeued: u64,
    /// The calls that have begun and are not confirmed, the oldest first.
    unconfirmed: VecDeque<Unconfirmed>,
    /// How many calls came before those.
    confirmed: u64,
    /// The number of a call that runs on the host, and whose result is not on the device yet.
    awaiting_upload: Option<u64>,
    /// When a call last finished here or was confirmed, or began with none before it.
    pub progressed: Instant,
    progressed_on_clock: Duration,
    pub reports: Reports,
    /// How long an orderly end may take. With none, the communicator is aborted.
    pub closing: Option<Duration>,
    pub ended: bool,
}

struct Unconfirmed {
    /// Its place among all of the gang's calls.
    number: u64,
    /// None while its caller is still doing the work.
    issued: Option<Issued>,
}

struct Issued {
    /// It has finished here when this many enqueued calls have.
    after: u64,
    timeout: Duration,
}

impl Delegate {
    /// Runs `act` on the communicator. `None` means that the gang has failed, or soon will.
    pub(super) fn with<T>(
        &self,
        act: impl FnOnce(&mut dyn Communicator) -> io::Result<T>,
    ) -> Option<T> {
        lock(&self.state).with(act)
    }

    /// Keeps the gang's running call from counting as completed, until it is confirmed.
    pub(super) fn begin(&self) {
        let (mut state, number) = (lock(&self.state), self.gang.recorder.completed());
        if state.unconfirmed.is_empty() {
            state.note_progress();
        }
        let issued = None;
        state.unconfirmed.push_back(Unconfirmed { number, issued });
        state.withhold(&self.gang);
    }

    /// Keeps the gang's next call from counting as completed until its result is on the device,
    /// or lets it count. It runs on the host, so the other members have nothing to report.
    pub(super) fn await_upload(&self, awaits: bool) {
        let mut state = lock(&self.state);
        state.awaiting_upload = awaits.then(|| self.gang.recorder.completed());
        state.withhold(&self.gang);
    }

    /// The call that began last needs only the device now, and the other members' reports. True if
    /// no earlier call is unconfirmed.
    pub(super) fn issue(&self, timeout: Duration) -> bool {
        let mut state = lock(&self.state);
        let after = state.enqueued;
        if let Some(call) = state.unconfirmed.back_mut() {
            call.issued = Some(Issued { after, timeout });
        }
        let is_first = state.unconfirmed.len() == 1;
        if is_first {
            state.note_progress();
        }
        is_first
    }

    /// Confirms the calls that can be, and says whether none is left. Fails the gang if the oldest
    /// has waited for its timeout.
    pub(super) fn confirm(&self) -> bool {
        let (gang, state) = (&self.gang, &mut *lock(&self.state));
        if state.unconfirmed.is_empty() || gang.failure.stops_waiting() {
            return state.unconfirmed.is_empty();
        }
        if state.dequeued < state.enqueued
            && let Some(unfinished) = state.with(|communicator| communicator.unfinished())
            && state.dequeued + (unfinished as u64) < state.enqueued
        {
            state.dequeued = state.enqueued - unfinished as u64;
            state.note_progress();
        }
        let finished = state.unconfirmed.partition_point(|call| {
            (call.issued.as_ref()).is_some_and(|issued| issued.after <= state.dequeued)
        });
        let [begun, finished] =
            [state.unconfirmed.len(), finished].map(|calls| state.confirmed + calls as u64);
        let reported = state.reports.exchange(gang, begun, finished);
        if reported > state.confirmed {
            (state.unconfirmed).drain(..(reported - state.confirmed) as usize);
            state.confirmed = reported;
            state.note_progress();
            state.withhold(gang);
        }
        let Some(oldest) = state.unconfirmed.front() else {
            return true;
        };
        let waited = clock::since(state.progressed_on_clock);
        if (oldest.issued.as_ref()).is_some_and(|issued| waited >= issued.timeout) {
            let error = self.overdue(&format!("call #{}", oldest.number + 1), waited);
            gang.fail(error);
        }
        false
    }

    /// The error of `what`, which has waited too long for the backend.
    pub(super) fn overdue(&self, what: &str, waited: Duration) -> Error {
        let message = format!(
            "{what} has waited {} for {} on {}, though every rank has made the call: a device or \
             its network is stuck, or a rank has stopped polling",
            text::seconds(waited),
            self.backend.name(),
            self.gang.members.name(self.gang.members.rank),
        );
        Error::new(ErrorKind::Timeout, "gang", message)
    }

    /// Visits the links of the reports, each with its peer.
    pub fn visit_ports(&self, visit: &mut dyn FnMut(usize, &mut Port)) {
        if let Some(mut state) = lock_briefly(&self.state) {
            state
                .reports
                .ports()
                .for_each(|(peer, port)| visit(peer, port));
        }
    }

    pub fn close_links(&self) {
        lock(&self.state).reports.close();
    }
}

impl State {
    pub fn new(links: Arc<LinkTable>, communicator: Box<dyn Communicator>) -> Self {
        Self {
            communicator: Some(communicator),
            trouble: None,
            enqueued: 0,
            dequeued: 0,
            unconfirmed: VecDeque::new(),
            confirmed: 0,
            awaiting_upload: None,
            progressed: Instant::now(),
            progressed_on_clock: clock::now(),
            reports: Reports::new(links),
            closing: None,
            ended: false,
        }
    }

    fn withhold(&self, gang: &GangHealth) {
        let oldest = self.unconfirmed.front().map(|call| call.number);
        gang.recorder.withhold_from(oldest.or(self.awaiting_upload));
    }

    fn note_progress(&mut self) {
        (self.progressed, self.progressed_on_clock) = (Instant::now(), clock::now());
    }

    pub fn with<T>(
        &mut self,
        act: impl FnOnce(&mut dyn Communicator) -> io::Result<T>,
    ) -> Option<T> {
        let communicator = self.communicator.as_deref_mut();
        act(communicator.filter(|_| self.trouble.is_none())?)
            .map_err(|error| self.trouble = Some((error.to_string(), clock::now())))
            .ok()
    }
}

/// The gang's failure, after `backend` has failed on this rank.
pub(super) fn failure(gang: &GangHealth, backend: &dyn CollectiveBackend, text: &str) -> Error {
    let what = format!("met an error in {}: {text}", backend.name());
    gang.members
        .blame(ErrorKind::Backend, gang.members.rank, &what)
}
