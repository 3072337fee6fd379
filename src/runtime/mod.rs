//! The process's two background threads, its one clock, and its one policy for waiting.
//!
//! The [`control`] thread makes connections and sends heartbeats, and never touches payload. The
//! [`progress`] thread moves the calls that no caller is polling.

mod blocking;
pub(crate) mod clock;
pub(crate) mod control;
pub(crate) mod progress;
mod sleep;
mod wait;

pub(crate) use blocking::unblock;
pub(crate) use sleep::Sleeper;
pub(crate) use wait::Waiter;

use crate::sys::{descriptors, limits::Limit, lock, process};
use crate::{Error, ErrorKind, Result};
use std::sync::Mutex;

/// The error of a process that cannot go on, and has no gang to tell.
pub(crate) fn at_limit(operation: &'static str, limit: Limit) -> Error {
    Error::new(ErrorKind::Io, operation, format!("this process {limit}"))
}

/// Starts smol's reactor. Left to itself it would panic on one of our threads if it could not.
fn start_reactor() -> Result<(), Limit> {
    let start = || {
        let mut timer = smol::Timer::after(clock::TICK);
        smol::future::block_on(smol::future::poll_once(&mut timer));
    };
    std::panic::catch_unwind(start).map_err(|_| match descriptors::are_used_up() {
        true => Limit::Descriptors,
        false => Limit::Threads,
    })
}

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
            let spawned = start_reactor().and_then(|()| thread.spawn(body).or(Err(Limit::Threads)));
            spawned.map_err(|limit| at_limit(operation, limit))?;
        }
        Ok(!std::mem::replace(&mut *started, true))
    }
}
