//! How long a collective waits for a peer, over a link or on the host's segment.

use crate::health::{GangHealth, Stall};
use crate::runtime::{Sleeper, Waiter, clock};
use rallier_core::LinkError;
use std::task::{Context, Poll};
use std::time::Duration;

pub(super) struct Waiting {
    pub waiter: Waiter,
    /// The running call's.
    pub timeout: Duration,
    /// Whether the peer was tried again after the gang failed.
    has_retried: bool,
    stall: Option<Stall>,
    sleeper: Sleeper,
    pub health: GangHealth,
}

impl Waiting {
    pub fn new(health: GangHealth) -> Self {
        Self {
            waiter: Waiter::new(health.members.is_crowded()),
            timeout: health.timeout,
            has_retried: false,
            stall: None,
            sleeper: Sleeper::default(),
            health,
        }
    }

    /// The call has moved, so the next wait is a new one.
    #[inline]
    pub fn reset(&mut self) {
        self.waiter.reset();
        (self.stall, self.has_retried) = (None, false);
    }

    /// Has the task woken by news of the gang, and at the next tick. Do this before [`Self::sleep`].
    pub fn arm(&mut self, cx: &mut Context<'_>) {
        self.sleeper.arm(&self.health.failure.news, clock::TICK, cx);
    }

    /// `Pending` unless the gang has failed, which it does if `peer` takes too long.
    pub fn sleep(&mut self, peer: Option<usize>) -> Poll<Result<(), LinkError>> {
        let gang = &self.health;
        (self.stall.get_or_insert_with(Stall::new)).check(gang, self.timeout, peer);
        if gang.failure.is_alarmed() && (gang.failure.stops_waiting() || gang.misses_a_member()) {
            // What a peer sent before the failure may have arrived since the last look.
            return Poll::Ready(match std::mem::replace(&mut self.has_retried, true) {
                true => Err(LinkError::Aborted),
                false => Ok(()),
            });
        }
        Poll::Pending
    }
}
