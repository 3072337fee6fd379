//! Shares out a server's memory limit.

use crate::{Error, ErrorKind, Result};
use bytesize::ByteSize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone)]
pub(super) struct Budget {
    limit: u64,
    left: Arc<AtomicU64>,
}

/// A share, which goes back when it is dropped.
pub(super) struct Claim {
    budget: Budget,
    bytes: u64,
}

impl Budget {
    pub fn new(limit: u64) -> Self {
        let left = Arc::new(limit.into());
        Self { limit, left }
    }

    pub fn claim(&self, bytes: u64) -> Result<Claim> {
        let budget = self.clone();
        let mut claim = Claim { budget, bytes: 0 };
        claim.grow_to(bytes).map(|()| claim)
    }
}

impl Claim {
    pub fn grow_to(&mut self, bytes: u64) -> Result<()> {
        let more = bytes.saturating_sub(self.bytes);
        let taken =
            (self.budget.left).fetch_update(Relaxed, Relaxed, |left| left.checked_sub(more));
        taken.map(|_| self.bytes += more).map_err(|left| {
            let [more, left, limit] = [more, left, self.budget.limit].map(ByteSize);
            let message =
                format!("it needs {more}, and {left} is left of the memory limit of {limit}");
            Error::new(ErrorKind::Io, "allocate", message)
        })
    }

    pub fn shrink_to(&mut self, bytes: u64) {
        let less = self.bytes.saturating_sub(bytes);
        self.budget.left.fetch_add(less, Relaxed);
        self.bytes -= less;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
