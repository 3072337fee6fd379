//! The flight recorder: a gang's latest calls, which the control thread can read at any time.

use super::messages::{Report, Suspicion, pack};
use crate::sys::lock;
use rallier_core::fingerprint::Signature;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, OnceLock};

/// A rank that only sends can be hundreds of calls ahead of the one that finds a mismatch.
const KEPT: usize = 1024;
/// A report has this many of the latest calls, and of those up to the call in question.
const REPORTED: u64 = 24;

/// Only the call whose turn it is records.
pub(crate) struct Recorder {
    started: AtomicU64,
    completed: AtomicU64,
    /// The first call that a device has yet to be seen to finish on every member, or `u64::MAX`.
    withheld: AtomicU64,
    ring: [[AtomicU64; 2]; KEPT],
    /// Left here for the control thread's next tick, since sending it would allocate.
    stall: Mutex<Option<Suspicion>>,
    /// The last call that slept, and the peer on whose link it did.
    sleep: Mutex<Option<(u64, usize)>>,
    message_waits: OnceLock<MessageWaits>,
}

/// Gives the peers of the sends and receives that sleep. None is any.
type MessageWaits = Box<dyn Fn() -> Vec<Option<usize>> + Send + Sync>;

impl Recorder {
    pub fn new() -> Self {
        let ring = [const { [const { AtomicU64::new(0) }; 2] }; KEPT];
        Self {
            started: AtomicU64::new(0),
            completed: AtomicU64::new(0),
            withheld: AtomicU64::new(u64::MAX),
            ring,
            stall: Mutex::default(),
            sleep: Mutex::default(),
            message_waits: OnceLock::new(),
        }
    }

    /// How many calls have completed, which is the number of the one that runs or comes next.
    #[inline]
    pub fn completed(&self) -> u64 {
        self.completed.load(Relaxed)
    }

    /// How many calls have results that can be trusted. Only a gang on a device has fewer than
    /// have completed.
    pub fn confirmed(&self) -> u64 {
        (self.completed.load(Acquire)).min(self.withheld.load(Acquire))
    }

    /// Leaves call `number`, and those after it, out of the confirmed ones.
    pub fn withhold_from(&self, number: Option<u64>) {
        self.withheld.store(number.unwrap_or(u64::MAX), Release);
    }

    #[inline]
    pub fn start(&self, signature: Signature) {
        let number = self.completed();
        for (word, value) in self.ring[number as usize % KEPT]
            .iter()
            .zip(pack(signature))
        {
            word.store(value, Release);
        }
        self.started.store(number + 1, Release);
    }

    #[inline]
    pub fn complete(&self) {
        self.completed.store(self.completed() + 1, Release);
    }

    /// How many calls have started, and how many have completed.
    pub(super) fn counts(&self) -> (u64, u64) {
        let completed = self.completed.load(Acquire);
        (self.started.load(Acquire), completed)
    }

    /// Whether a call after the first `started` has completed. One that closes does not count.
    pub(super) fn has_gone_on_from(&self, started: u64) -> bool {
        let closes = |report: Report| {
            let next = report.calls().find(|&(number, _)| number == started);
            next.is_some_and(|(_, call)| call.name() == "close")
        };
        self.completed.load(Acquire) > started && !closes(self.report(started))
    }

    pub(super) fn note_sleep(&self, peer: Option<usize>) {
        *lock(&self.sleep) = peer.map(|peer| (self.completed(), peer));
    }

    /// The peer on whose link the running call last slept.
    pub(super) fn sleeps_on(&self) -> Option<usize> {
        lock(&self.sleep).and_then(|(call, peer)| (call == self.completed()).then_some(peer))
    }

    pub fn watch_messages(&self, waits: MessageWaits) {
        let _ = self.message_waits.set(waits);
    }

    pub(super) fn message_waits(&self) -> Vec<Option<usize>> {
        self.message_waits.get().map_or(Vec::new(), |waits| waits())
    }

    pub(super) fn note_stall(&self, stall: Suspicion) {
        *lock(&self.stall) = Some(stall);
    }

    pub(super) fn take_stall(&self) -> Option<Suspicion> {
        lock(&self.stall).take()
    }

    pub(super) fn report(&self, in_question: u64) -> Report {
        let completed = self.completed.load(Acquire);
        let started = self.started.load(Acquire);
        let before = |end: u64| end.saturating_sub(REPORTED)..end;
        let (latest, earlier) = (before(started), before(in_question.saturating_add(1)));
        let earlier = earlier.start..earlier.end.min(latest.start);
        let read = |number: u64| {
            let words = self.ring[number as usize % KEPT].each_ref();
            (number, words.map(|word| word.load(Acquire)))
        };
        let mut recent: Vec<_> = earlier.chain(latest).rev().map(read).collect();
        // Calls that started meanwhile, or are starting, have overwritten the oldest.
        let oldest = (self.started.load(Acquire) + 1).saturating_sub(KEPT as u64);
        recent.retain(|&(number, _)| number >= oldest);
        Report {
            started,
            completed,
            recent,
        }
    }
}
