//! Gangs whose collectives run on a backend that brings its own, such as NCCL.
//!
//! Such a gang keeps its links. They carry its messages, the library's own calls, and before each
//! of the backend's calls a barrier that holds the call's fingerprint. So mismatches, absences and
//! deaths are found as in any gang, and a watchdog aborts the backend when the gang fails.

mod delegate;
mod enqueue;
mod opening;
mod runner;
mod wait;
mod watchdog;

pub(crate) use delegate::Delegate;
pub(super) use runner::Offload;
