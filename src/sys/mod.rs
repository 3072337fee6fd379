//! What Linux gives: forks and exits, signals, the host's identity, limits and random numbers.

pub(crate) mod blame;
pub(crate) mod descriptors;
pub(crate) mod family;
pub(crate) mod host;
pub(crate) mod limits;
pub(crate) mod mapping;
pub(crate) mod memory;
pub(crate) mod process;
pub(crate) mod quota;
pub(crate) mod random;
pub(crate) mod signals;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`. A panic in a caller's waker must not turn every later call into a panic.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
