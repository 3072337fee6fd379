//! A gang's communicator, which its calls share with its watchdog.

use crate::health::GangHealth;
use crate::runtime::clock;
use crate::sys::lock;
use crate::{Device, Error, ErrorKind};
use rallier_core::communicator::{CollectiveBackend, Communicator};
use std::io;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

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

#[derive(Default)]
pub(super) struct State {
    /// The watchdog takes it, to end it.
    pub communicator: Option<Box<dyn Communicator>>,
    /// The backend's first error, and when it came.
    pub trouble: Option<(String, Duration)>,
    /// The stream-ordered calls that were enqueued, and that were seen to finish.
    pub enqueued: u64,
    pub finished: u64,
    /// How long an orderly end may take. With none, the communicator is aborted.
    pub closing: Option<Duration>,
    pub ended: bool,
}

impl Delegate {
    /// Runs `act` on the communicator. `None` means that the gang has failed, or soon will.
    pub(super) fn with<T>(
        &self,
        act: impl FnOnce(&mut dyn Communicator) -> io::Result<T>,
    ) -> Option<T> {
        lock(&self.state).with(act)
    }

    /// How many stream-ordered calls the device has yet to finish.
    pub(super) fn unfinished(&self) -> Option<usize> {
        let mut state = lock(&self.state);
        if state.finished == state.enqueued {
            return Some(0);
        }
        let unfinished = state.with(|communicator| communicator.unfinished())?;
        state.finished = state.enqueued.saturating_sub(unfinished as u64);
        Some(unfinished)
    }
}

impl State {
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
