//! What `fork` and `exit` do to this process's gangs.

#![allow(unsafe_code)]

use crate::{Error, ErrorKind, Result};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// Descriptors from this number on, beyond Linux's default ceiling, stay open in a child.
const DESCRIPTORS: usize = 1 << 20;

static PRIVATE: [AtomicU64; DESCRIPTORS / 64] = [const { AtomicU64::new(0) }; DESCRIPTORS / 64];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
static EXIT_HOOKS: Mutex<Vec<fn()>> = Mutex::new(Vec::new());
static FORKED: AtomicBool = AtomicBool::new(false);

/// While this lives, a forked child does not keep a descriptor open, and so cannot hide its
/// parent's death. Drop it before the descriptor.
pub(crate) struct Private(usize);

impl Private {
    pub fn new(descriptor: BorrowedFd<'_>) -> Self {
        let number = descriptor.as_raw_fd() as usize;
        if let Some(word) = PRIVATE.get(number / 64) {
            WORDS_IN_USE.fetch_max(number / 64 + 1, SeqCst);
            word.fetch_or(1 << (number % 64), SeqCst);
        }
        Self(number)
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        if let Some(word) = PRIVATE.get(self.0 / 64) {
            word.fetch_and(!(1 << (self.0 % 64)), SeqCst);
        }
    }
}

/// Whether this is a child of the process that started the control thread.
#[inline]
pub(crate) fn is_forked() -> bool {
    FORKED.load(Relaxed)
}

#[inline]
pub(crate) fn refuse_if_forked(operation: &'static str) -> Result<()> {
    if !is_forked() {
        return Ok(());
    }
    let message = "this process was forked from one that had made a gang, and cannot use gangs; \
                   start it with spawn or exec, or fork before the first gang is made";
    Err(Error::new(ErrorKind::InvalidArgument, operation, message))
}

pub(crate) fn install_hooks() {
    // SAFETY: both are plain functions that do not unwind, and live as long as this library.
    unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
        libc::atexit(at_exit);
    }
}

/// Puts `/dev/null` in place of each private descriptor. Closing them would let their numbers be
/// reused, while the child's copies of our objects still own them.
extern "C" fn in_child() {
    FORKED.store(true, Relaxed);
    // SAFETY: `open`, `dup3` and `close` may be called after a fork. Only descriptors of this
    // library change, and the child never uses those.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for (index, word) in PRIVATE[..WORDS_IN_USE.swap(0, SeqCst)].iter().enumerate() {
            let bits = word.swap(0, SeqCst);
            for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
                libc::dup3(null, (index * 64 + bit) as libc::c_int, libc::O_CLOEXEC);
            }
        }
        libc::close(null);
    }
}

/// Runs `hook` when this process exits, unless it is a forked child. The latest runs first.
pub(crate) fn on_exit(hook: fn()) {
    super::lock(&EXIT_HOOKS).push(hook);
}

extern "C" fn at_exit() {
    if !is_forked() {
        let hooks = std::mem::take(&mut *super::lock(&EXIT_HOOKS));
        hooks
            .into_iter()
            .rev()
            .for_each(|hook| drop(std::panic::catch_unwind(hook)));
    }
}
