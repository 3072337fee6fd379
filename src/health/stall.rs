//! What a call does while it gets nowhere: it asks the hub why, and in the end gives up.

use super::GangHealth;
use super::messages::{Suspicion, Urgency};
use crate::runtime::clock;
use crate::{Error, ErrorKind, text};
use std::time::Duration;

/// Ranks in different calls may each wait for the other, so only the hub can see a mismatch.
const FIRST_CHECK: Duration = Duration::from_millis(200);
const BETWEEN_CHECKS: Duration = Duration::from_millis(400);
const WARN_AFTER: Duration = Duration::from_secs(60);
/// How long the hub has for a verdict, before this rank makes its own.
const VERDICT_LIMIT: Duration = Duration::from_secs(4);

/// How long a call waits before it warns.
pub(crate) fn warn_after(timeout: Duration) -> Duration {
    WARN_AFTER.min(timeout / 2)
}

/// A collective that waits for a peer.
pub(crate) struct Stall {
    since: Duration,
    next_check: Duration,
    warned: bool,
    gave_up: bool,
}

impl Stall {
    pub fn new() -> Self {
        Self {
            since: clock::now(),
            next_check: FIRST_CHECK,
            warned: false,
            gave_up: false,
        }
    }

    /// Call this at every tick. It fails the gang if the hub does not.
    pub fn check(&mut self, gang: &GangHealth, timeout: Duration, peer: Option<usize>) {
        gang.recorder.note_sleep(peer);
        let waited = clock::since(self.since);
        if waited >= timeout.saturating_add(VERDICT_LIMIT) {
            let what = format!("has not answered for {}", text::seconds(waited));
            // The peer may only be waiting too, but the hub owes a verdict.
            let hub = Some(gang.failure.hub()).filter(|&hub| hub != gang.members.rank);
            let culprit = hub.or(peer).unwrap_or(gang.members.rank);
            return gang.blame(ErrorKind::Timeout, culprit, &what);
        }
        let overdue = waited >= timeout && !std::mem::replace(&mut self.gave_up, true);
        if overdue || waited >= self.next_check {
            self.next_check = waited + BETWEEN_CHECKS;
            let urgency =
                match waited >= warn_after(timeout) && !std::mem::replace(&mut self.warned, true) {
                    _ if self.gave_up => Urgency::GiveUp,
                    true => Urgency::Warn,
                    false => Urgency::Check,
                };
            let call = gang.recorder.completed();
            match urgency {
                Urgency::Check => gang.check_for_mismatch(waited),
                _ => gang.suspect(Suspicion::Stalled {
                    call,
                    waited,
                    urgency,
                }),
            }
        }
    }
}

/// A call that has met a broken link or a wrong fingerprint. The peer may only be a victim too,
/// so the call waits to be told the first cause.
pub(crate) struct FaultReport {
    suspicion: Suspicion,
    /// The error if no verdict comes.
    fallback: Error,
    since: Duration,
    next_report: Duration,
}

impl FaultReport {
    pub fn new(suspicion: Suspicion, fallback: Error) -> Box<Self> {
        Box::new(Self {
            suspicion,
            fallback,
            since: clock::now(),
            next_report: Duration::ZERO,
        })
    }

    pub fn lost(gang: &GangHealth, peer: usize, reason: String) -> Box<Self> {
        let fallback = gang.members.broken_link(gang.members.rank, peer, &reason);
        Self::new(Suspicion::Lost { peer, reason }, fallback)
    }

    /// Call this at every wake. True once the gang has failed.
    pub fn check(&mut self, gang: &GangHealth) -> bool {
        let waited = clock::since(self.since);
        let left =
            matches!(self.suspicion, Suspicion::Lost { peer, .. } if gang.fail_if_left(peer));
        if left || gang.failure.has_failed() {
            return true;
        }
        // If the hub or the peer is frozen, that is the first cause, and heartbeats will show it.
        let limit = gang.heartbeat_timeout().saturating_mul(2).min(gang.timeout);
        if waited >= limit.saturating_add(VERDICT_LIMIT) {
            gang.fail(self.fallback.clone());
            return true;
        }
        // Again and again, because the hub may change.
        if waited >= self.next_report {
            self.next_report = waited + FIRST_CHECK;
            gang.suspect(self.suspicion.clone());
        }
        false
    }
}
