//! The parameter server: its options, and the tasks that make it up.

mod group;
mod handle;
mod memory;
mod service;
mod shards;
mod staging;
mod store;

use super::registry::Registry;
use super::{Kernels, Scalar};
use crate::launch::Signals;
use crate::{Result, roles};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A parameter server, for programs that bring their own kernels or handlers. `rallier serve` is
/// this with neither.
///
/// Server 0 writes the checkpoints and counts the staged pushes, so its options for those hold.
pub struct Server {
    requests: roles::Server,
    options: Options,
}

struct Options {
    registry: Registry,
    memory_limit: Option<u64>,
    staged_pushes: usize,
    checkpoint_dir: Option<PathBuf>,
    checkpoint_period: Option<Duration>,
}

impl Server {
    /// Adds the parameter server's handlers to those that `requests` has.
    pub fn new(requests: roles::Server) -> Self {
        let options = Options {
            registry: Registry::default(),
            memory_limit: None,
            staged_pushes: 4,
            checkpoint_dir: None,
            checkpoint_period: None,
        };
        Self { requests, options }
    }

    /// Makes `kernels` available to [`Rule::custom`](super::Rule::custom). Every server needs them.
    pub fn kernels<T: Scalar>(mut self, name: impl Into<String>, kernels: Kernels<T>) -> Self {
        self.options.registry.insert(name.into(), kernels);
        self
    }

    /// Refuses weights that would take this server past `bytes`. By default the limit is the
    /// memory of the machine or the container.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.options.memory_limit = Some(bytes);
        self
    }

    /// How many pushes may be staged at once: from 1 to 1,024, and 4 by default.
    pub fn staged_pushes(mut self, pushes: usize) -> Self {
        self.options.staged_pushes = pushes;
        self
    }

    /// Resumes from the checkpoint in `folder`, if there is one, and keeps the newest there.
    pub fn checkpoint_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.options.checkpoint_dir = Some(folder.into());
        self
    }

    /// Takes a checkpoint between two training steps, whenever the last is `period` old.
    pub fn checkpoint_every(mut self, period: Duration) -> Self {
        self.options.checkpoint_period = Some(period);
        self
    }

    /// Serves until the last client has closed or died, or until SIGTERM or SIGINT comes, and then
    /// takes a last checkpoint. The process's signal handlers are replaced until this returns.
    ///
    /// If the servers fail, they first give the reason to every client that asks.
    pub async fn serve(self) -> Result<()> {
        self.serve_until(Signals::catch().termination()).await
    }

    /// [`Self::serve`], with `stop` in place of signals. When one server stops, all do.
    pub async fn serve_until(self, stop: impl Future<Output = ()>) -> Result<()> {
        service::run(self.requests, self.options, stop).await
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
