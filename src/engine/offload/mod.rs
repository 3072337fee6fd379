//! Gangs whose collectives run on a backend that brings its own, such as NCCL.
//!
//! Such a gang keeps its links. They carry its messages, the library's own calls, and before each
//! of the backend's calls a barrier that holds the call's fingerprint. So mismatches, absences and
//! deaths are found as in any gang, and a watchdog aborts the backend when the gang fails.
//!
//! An abort on one rank can let another's call finish on wrong bytes. So the links also carry each
//! member's count of finished calls, and a call is *confirmed* only when all have finished it.

mod delegate;
mod enqueue;
mod fallback;
mod opening;
mod reports;
mod runner;
mod wait;
mod watchdog;

pub(crate) use delegate::Delegate;
pub(super) use runner::Offload;
