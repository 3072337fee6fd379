//! Notices threads that race to make collectives.
//!
//! Their calls start in another order on each rank. If the calls also look alike, no fingerprint
//! shows that each was paired with the wrong one.

use rallier::{Error, ErrorKind, Gang};
use rustc_hash::FxBuildHasher;
use std::hash::{BuildHasher, Hash};
use std::thread::{self, ThreadId};

thread_local!(static THIS_THREAD: ThreadId = thread::current().id());

/// A collective that another of its shape could be taken for.
#[derive(Clone, Copy)]
pub struct Shape {
    operation: &'static str,
    digest: u64,
    pub started_by: ThreadId,
}

impl Shape {
    pub fn new(operation: &'static str, arguments: impl Hash) -> Self {
        Self {
            operation,
            digest: FxBuildHasher.hash_one((operation, arguments)),
            started_by: THIS_THREAD.with(|&id| id),
        }
    }

    pub fn races(self, other: Self) -> bool {
        self.digest == other.digest && self.started_by != other.started_by
    }

    /// Fails `gang`, because another thread has a call of this shape under way.
    pub fn fail(self, gang: &Gang) -> Error {
        let problem = format!(
            "two threads of rank {} have {} calls of one shape under way at once, which another rank \
             may have made in the other order; give each call a label=, make them from one thread, \
             or give each thread a group of its own",
            gang.rank(),
            self.operation
        );
        gang.abort(&problem);
        Error::new(ErrorKind::OutOfOrder, self.operation, problem).blaming([gang.rank()])
    }
}
