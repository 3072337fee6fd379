//! Catching the signals that the launcher passes on, and putting the old handlers back.
#![allow(unsafe_code)]

use libc::c_int;
use rustix::process::Signal;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

const CAUGHT: [Signal; 7] = [
    Signal::INT,
    Signal::TERM,
    Signal::HUP,
    Signal::QUIT,
    Signal::USR1,
    Signal::USR2,
    Signal::TSTP,
];

/// How often each of [`CAUGHT`] has arrived. Counts let several launches in one process each
/// see every signal.
static ARRIVALS: [AtomicUsize; CAUGHT.len()] = [const { AtomicUsize::new(0) }; CAUGHT.len()];

/// The number of live [`Signals`], and the handlers that the first one replaced.
static INSTALLED: Mutex<(usize, Vec<(Signal, libc::sigaction)>)> = Mutex::new((0, Vec::new()));

extern "C" fn count(number: c_int) {
    if let Some(index) = CAUGHT.iter().position(|signal| signal.as_raw() == number) {
        ARRIVALS[index].fetch_add(1, Ordering::Relaxed);
    }
}

fn action(handler: libc::sighandler_t) -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`: the default handler and an empty mask.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    action.sa_sigaction = handler;
    action.sa_flags = libc::SA_RESTART;
    action
}

/// Returns the signal's action, and replaces it if there is a `new` one.
fn exchange(signal: Signal, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = action(libc::SIG_DFL);
    let new = new.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: both pointers are valid or null. A new handler is the default, one that was
    // installed before, or `count`, which touches only atomics.
    unsafe { libc::sigaction(signal.as_raw(), new, &mut old) };
    old
}

/// While one of these lives, the signals in [`CAUGHT`] are counted instead of acted on.
pub(crate) struct Signals {
    seen: [usize; CAUGHT.len()],
}

impl Signals {
    pub fn catch() -> Self {
        let seen = ARRIVALS
            .each_ref()
            .map(|count| count.load(Ordering::Relaxed));
        let (users, replaced) = &mut *INSTALLED.lock().unwrap_or_else(PoisonError::into_inner);
        *users += 1;
        if *users == 1 {
            let is_ignored = |signal| exchange(signal, None).sa_sigaction == libc::SIG_IGN;
            let counting = action(count as extern "C" fn(c_int) as libc::sighandler_t);
            // What is ignored stays so, in the ranks too: that is how `nohup` works.
            for signal in CAUGHT.into_iter().filter(|&signal| !is_ignored(signal)) {
                replaced.push((signal, exchange(signal, Some(&counting))));
            }
            // Ignoring this one would make the kernel discard the ranks' statuses.
            if is_ignored(Signal::CHILD) {
                let default = action(libc::SIG_DFL);
                replaced.push((Signal::CHILD, exchange(Signal::CHILD, Some(&default))));
            }
        }
        Self { seen }
    }

    /// A signal that has arrived and has not been returned yet.
    pub fn take(&mut self) -> Option<Signal> {
        let is_new = |&index: &usize| ARRIVALS[index].load(Ordering::Relaxed) != self.seen[index];
        let index = (0..CAUGHT.len()).find(is_new)?;
        self.seen[index] += 1;
        Some(CAUGHT[index])
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let (users, replaced) = &mut *INSTALLED.lock().unwrap_or_else(PoisonError::into_inner);
        *users -= 1;
        if *users == 0 {
            for (signal, old) in replaced.drain(..) {
                exchange(signal, Some(&old));
            }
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
    // SAFETY: `raise` has no preconditions. Unlike `kill`, it acts before it returns.
    unsafe { libc::raise(libc::SIGSTOP) };
}

pub(crate) fn name(number: c_int) -> String {
    let name = match number {
        libc::SIGABRT => "SIGABRT",
        libc::SIGBUS => "SIGBUS",
        libc::SIGFPE => "SIGFPE",
        libc::SIGHUP => "SIGHUP",
        libc::SIGILL => "SIGILL",
        libc::SIGINT => "SIGINT",
        libc::SIGKILL => "SIGKILL",
        libc::SIGPIPE => "SIGPIPE",
        libc::SIGQUIT => "SIGQUIT",
        libc::SIGSEGV => "SIGSEGV",
        libc::SIGTERM => "SIGTERM",
        libc::SIGUSR1 => "SIGUSR1",
        libc::SIGUSR2 => "SIGUSR2",
        _ => return format!("signal {number}"),
    };
    format!("signal {number} ({name})")
}
