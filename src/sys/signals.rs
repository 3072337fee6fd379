//! Catching the signals that the launcher passes on, and that stop a server.
#![allow(unsafe_code)]

use super::lock;
use crate::{Error, ErrorKind, Result};
use libc::{SIG_DFL, SIG_IGN, SIGCHLD, c_int};
use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use signal_hook::{flag, iterator, low_level};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};

const CAUGHT: [c_int; 7] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP];

/// The number of live [`Signals`], and whether SIGCHLD was ignored before them.
static USERS: Mutex<(usize, bool)> = Mutex::new((0, false));
/// `signal-hook` never removes its handlers. While this holds, they act as the default would.
static UNUSED: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(AtomicBool::new(true)));

fn disposition(signal: c_int) -> libc::sighandler_t {
    // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}

fn ignore_children(ignore: bool) {
    // SAFETY: neither disposition runs any code.
    unsafe { libc::signal(SIGCHLD, if ignore { SIG_IGN } else { SIG_DFL }) };
}

/// While one of these lives, the signals in [`CAUGHT`] are collected instead of ending the process.
pub(crate) struct Signals(iterator::Signals);

impl Signals {
    pub fn catch(operation: &'static str) -> Result<Self> {
        let failed = |error| {
            Error::new(
                ErrorKind::Io,
                operation,
                format!("cannot catch signals: {error}"),
            )
        };
        let (users, children_ignored) = &mut *lock(&USERS);
        for signal in CAUGHT
            .into_iter()
            .filter(|&signal| disposition(signal) == SIG_DFL)
        {
            flag::register_conditional_default(signal, UNUSED.clone()).map_err(failed)?;
        }
        // What is ignored stays so, in the ranks too: that is how `nohup` works.
        let wanted = CAUGHT
            .into_iter()
            .filter(|&signal| disposition(signal) != SIG_IGN);
        let signals = iterator::Signals::new(wanted).map_err(failed)?;
        // But then the kernel would discard the ranks' statuses.
        if disposition(SIGCHLD) == SIG_IGN {
            *children_ignored = true;
            ignore_children(false);
        }
        *users += 1;
        UNUSED.store(false, SeqCst);
        Ok(Self(signals))
    }

    /// A signal that has arrived and has not been returned yet.
    pub fn take(&mut self) -> Option<Signal> {
        self.0.pending().find_map(Signal::from_named_raw)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let (users, children_ignored) = &mut *lock(&USERS);
        *users -= 1;
        UNUSED.store(*users == 0, SeqCst);
        if *users == 0 && std::mem::take(children_ignored) {
            ignore_children(true);
        }
    }
}

#[cfg(feature = "params")]
impl Signals {
    /// Waits for a signal that asks the process to end.
    pub async fn termination(&mut self) {
        loop {
            match self.take() {
                None => drop(smol::Timer::after(std::time::Duration::from_millis(50)).await),
                Some(Signal::TSTP) => suspend_this_process(),
                Some(Signal::USR1 | Signal::USR2) => {}
                Some(_) => return,
            }
        }
    }
}

/// Stops this process, and returns once it has been continued.
pub(crate) fn suspend_this_process() {
    let _ = low_level::raise(libc::SIGSTOP);
}

pub(crate) fn name(number: c_int) -> String {
    match low_level::signal_name(number) {
        Some(name) => format!("signal {number} ({name})"),
        None => format!("signal {number}"),
    }
}
