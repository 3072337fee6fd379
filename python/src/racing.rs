//! Notices threads that race to make collectives.
//!
//! Their calls start in another order on each rank. If the calls also look alike, no fingerprint
//! shows that each was paired with the wrong one.

use crate::progress::lock;
use rallier::{Error, ErrorKind, Gang, Result};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

/// A collective that another of its shape could be taken for.
#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    operation: &'static str,
    digest: u64,
    started_by: ThreadId,
}

impl Shape {
    pub fn new(operation: &'static str, arguments: impl Hash) -> Self {
        Self {
            operation,
            digest: BuildHasherDefault::<DefaultHasher>::new().hash_one((operation, arguments)),
            started_by: thread::current().id(),
        }
    }
}

/// The collectives of one gang that threads are blocked in.
#[derive(Default)]
pub struct Waiters(Mutex<Vec<(Shape, ThreadId)>>);

/// One of them, for as long as this lives.
pub struct Waiting(Arc<Waiters>, (Shape, ThreadId));

impl Waiters {
    /// Fails `gang` if another thread waits for a call of this shape, unless one thread made both.
    pub fn enter(self: &Arc<Self>, gang: &Gang, shape: Shape) -> Result<Waiting> {
        let (mut all, this) = (lock(&self.0), thread::current().id());
        let races = |&(other, waiter): &(Shape, ThreadId)| {
            other.digest == shape.digest && other.started_by != shape.started_by && waiter != this
        };
        if gang.size() == 1 || !all.iter().any(races) {
            all.push((shape, this));
            return Ok(Waiting(self.clone(), (shape, this)));
        }
        drop(all);
        let problem = format!(
            "two threads of rank {} wait at once in {} calls of one shape, which another rank may \
             have made in the other order; give each call a label=, make them from one thread, or \
             give each thread a group of its own",
            gang.rank(),
            shape.operation
        );
        gang.abort(&problem);
        Err(Error::new(ErrorKind::OutOfOrder, shape.operation, problem).blaming([gang.rank()]))
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let mut all = lock(&self.0.0);
        if let Some(place) = all.iter().position(|&each| each == self.1) {
            all.swap_remove(place);
        }
    }
}
