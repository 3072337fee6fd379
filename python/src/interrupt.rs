//! Notices Ctrl-C while the main thread waits inside PyTorch, where Python's handler cannot run.

#![allow(unsafe_code)]

use pyo3::prelude::*;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

static COUNT: AtomicUsize = AtomicUsize::new(0);
static PYTHONS_HANDLER: AtomicUsize = AtomicUsize::new(0);

extern "C" fn on_interrupt(signal: libc::c_int) {
    COUNT.fetch_add(1, SeqCst);
    // SAFETY: this runs only after the address of a handler of this type was stored.
    let next = unsafe {
        std::mem::transmute::<usize, extern "C" fn(libc::c_int)>(PYTHONS_HANDLER.load(SeqCst))
    };
    next(signal);
}

/// How many interrupts have been counted. It also makes sure that the next one is: every call of
/// `signal.signal` replaces the counter.
#[pyfunction]
pub fn count_interrupts() -> usize {
    let ours = on_interrupt as *const () as usize;
    // SAFETY: zeros are a valid `sigaction`, and the GIL keeps Python from changing the handler
    // between the two calls. Only Python's own handler is wrapped, which never calls this one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, std::ptr::null(), &mut action);
        let (found, known) = (action.sa_sigaction, PYTHONS_HANDLER.load(SeqCst));
        let is_plain = action.sa_flags & libc::SA_SIGINFO == 0
            && ![libc::SIG_DFL, libc::SIG_IGN].contains(&found);
        if is_plain && [0, found].contains(&known) {
            PYTHONS_HANDLER.store(found, SeqCst);
            action.sa_sigaction = ours;
            libc::sigaction(libc::SIGINT, &action, std::ptr::null_mut());
        }
    }
    COUNT.load(SeqCst)
}
