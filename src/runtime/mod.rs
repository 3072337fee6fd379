//! The process's two background threads, its one clock, and its one policy for waiting.
//!
//! The [`control`] thread makes connections and sends heartbeats, and never touches payload. The
//! [`progress`] thread moves the calls that no caller is polling.

pub(crate) mod clock;
pub(crate) mod control;
pub(crate) mod progress;
mod sleep;
mod wait;

pub(crate) use sleep::Sleeper;
pub(crate) use wait::Waiter;

use crate::sys::{lock, process};
use crate::{Error, ErrorKind, Result};
use std::sync::Mutex;

/// A thread that starts on first use, and runs for as long as the process.
struct LazyThread {
    name: &'static str,
    started: Mutex<bool>,
}

impl LazyThread {
    const fn new(name: &'static str) -> Self {
        let started = Mutex::new(false);
        Self { name, started }
    }

    /// Starts `body`, unless that was done before. True if it was done now.
    fn start(&self, operation: &'static str, body: fn()) -> Result<bool> {
        process::refuse_if_forked(operation)?;
        let mut started = lock(&self.started);
        if !*started {
            let thread = std::thread::Builder::new().name(self.name.into());
            thread.spawn(body).map_err(|error| {
                let message = format!("cannot start a thread: {error}");
                Error::new(ErrorKind::Io, operation, message)
            })?;
        }
        Ok(!std::mem::replace(&mut *started, true))
    }
}
