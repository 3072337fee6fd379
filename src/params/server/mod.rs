//! The parameter server: its options, and the tasks that make it up.

mod budget;
mod changes;
mod delegation;
mod direct;
mod group;
mod handle;
mod integers;
mod keys;
mod largest;
mod loading;
mod service;
mod shards;
mod snapshot;
mod staging;
mod state;
mod stepping;
mod store;
mod weight;

use super::registry::Registry;
use super::{Kernels, Scalar};
use crate::sys::signals::Signals;
use crate::{Result, roles};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A parameter server, for programs that bring their own kernels or handlers. `rallier serve` is
/// this with neither.
///
/// Server 0 writes the checkpoints and counts the staged pushes. Another server may leave those
/// options out or repeat them, and the job is refused if it gives others.
pub struct Server {
    requests: roles::Server,
    options: Options,
}

struct Options {
    registry: Registry,
    memory_limit: Option<u64>,
    ledger: LedgerOptions,
}

/// The options that only server 0 acts on.
#[derive(Clone, Default, Serialize, Deserialize)]
struct LedgerOptions {
    staged_pushes: Option<usize>,
    /// A `PathBuf` would be encoded only if it is UTF-8.
    checkpoint_dir: Option<OsString>,
    checkpoint_period: Option<Duration>,
}

impl Server {
    /// Adds the parameter server's handlers to those that `requests` has.
    pub fn new(requests: roles::Server) -> Self {
        let options = Options {
            registry: Registry::default(),
            memory_limit: None,
            ledger: LedgerOptions::default(),
        };
        Self { requests, options }
    }

    /// Makes `kernels` available to [`Rule::custom`](super::Rule::custom). Every server needs them.
    pub fn kernels<T: Scalar>(mut self, name: impl Into<String>, kernels: Kernels<T>) -> Self {
        self.options.registry.insert(name.into(), kernels);
        self
    }

    /// Refuses weights, and rows of keyed tables, that would take this server past `bytes`. By default the limit is the
    /// memory of the machine or the container.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.options.memory_limit = Some(bytes);
        self
    }

    /// How many pushes may be staged at once: from 1 to 1,024, and 4 by default.
    pub fn staged_pushes(mut self, pushes: usize) -> Self {
        self.options.ledger.staged_pushes = Some(pushes);
        self
    }

    /// Resumes from the checkpoint in `folder`, if there is one, and keeps the newest there.
    pub fn checkpoint_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.options.ledger.checkpoint_dir = Some(folder.into().into());
        self
    }

    /// Takes a checkpoint between two training steps, whenever the last is `period` old.
    pub fn checkpoint_every(mut self, period: Duration) -> Self {
        self.options.ledger.checkpoint_period = Some(period);
        self
    }

    /// Serves until the last client has closed or died, or until SIGTERM or SIGINT comes, and then
    /// takes a last checkpoint. Until it returns, those signals do not end the process.
    ///
    /// Server 0 fails if that checkpoint cannot be written, or if a push that it accepted never made
    /// a step. If the servers fail earlier, they first give the reason to every client that asks.
    pub async fn serve(self) -> Result<()> {
        self.serve_until(Signals::catch("serve")?.termination())
            .await
    }

    /// [`Self::serve`], with `stop` in place of signals. When one server stops, all do.
    pub async fn serve_until(self, stop: impl Future<Output = ()>) -> Result<()> {
        service::run(self.requests, self.options, stop).await
    }
}

impl LedgerOptions {
    fn staged_pushes(&self) -> usize {
        self.staged_pushes.unwrap_or(4)
    }

    /// Checks server 0's options, and that they honour those of `all` the servers.
    fn check(&self, all: &[Self]) -> Result<(), String> {
        const MAX_STAGED_PUSHES: usize = 1024;
        let pushes = self.staged_pushes();
        for (rank, other) in all.iter().enumerate() {
            let ignored = [
                (
                    "folder for checkpoints",
                    differs(&other.checkpoint_dir, &self.checkpoint_dir),
                ),
                (
                    "period of checkpoints",
                    differs(&other.checkpoint_period, &self.checkpoint_period),
                ),
                (
                    "number of staged pushes",
                    differs(&other.staged_pushes, &Some(pushes)),
                ),
            ];
            if let Some((option, _)) = ignored.iter().find(|(_, differs)| *differs) {
                return Err(format!(
                    "server {rank} was given a {option} that is not server 0's: server 0 acts on it \
                     for all, so give both the same, or give it to server 0 alone"
                ));
            }
        }
        if !(1..=MAX_STAGED_PUSHES).contains(&pushes) {
            return Err(format!(
                "{pushes} staged pushes: give from 1 to {MAX_STAGED_PUSHES}"
            ));
        } else if self.checkpoint_period.is_some() && self.checkpoint_dir.is_none() {
            return Err("a period for checkpoints needs a folder for them".into());
        }
        Ok(())
    }
}

fn differs<T: PartialEq>(given: &Option<T>, used: &Option<T>) -> bool {
    given.is_some() && given != used
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
