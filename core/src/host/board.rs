//! The words through which the ranks of a host synchronise. Passes are numbered through all calls,
//! and every counter only grows.

use super::{MAX_HOST_RANKS, SLOTS};
use core::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

const PAGE: usize = 512;
/// The words of one rank's board.
pub const WORDS: usize = PAGE * (1 + SLOTS);

/// The passes for which this rank has read its peers' sources, and delivered its results.
pub(super) const WORKED: usize = 256;
/// The passes for which it needs nobody's slot any more.
pub(super) const FINISHED: usize = WORKED + 1;
/// The passes for which it has seen, still holding its source, that the readers were done.
pub(super) const CONFIRMED: usize = WORKED + 2;
/// Zero, or one more than the first pass of a call whose pages were taken back early.
pub const WITHDRAWN: usize = 288;
/// One bit for each peer that sleeps until this rank has come further.
const SLEEPERS: usize = 320;
/// Zero until the rank has mapped the segment, and then how to wake it.
pub const DOORBELL: usize = 352;

/// The cache line that heads the slot of `pass`: one more than the pass once it is staged, then
/// the fingerprint, then the offer or a short call's payload.
#[inline]
pub fn header(pass: u64) -> usize {
    pass as usize % SLOTS * 16
}

/// The most bytes of such a payload.
pub const HEADER_PAYLOAD: usize = 88;

/// The word at which it starts, in the header of `slot`.
#[inline]
pub fn header_payload(slot: usize) -> usize {
    header(slot as u64) + 16 - HEADER_PAYLOAD / 8
}

/// Where the blocks of an uneven all_to_all that starts with `pass` are described.
#[inline]
pub(super) fn table(pass: u64) -> usize {
    const { assert!(MAX_HOST_RANKS + 2 <= PAGE) };
    PAGE * (1 + pass as usize % SLOTS)
}

/// Every rank's words, as one rank sees them. They start at zero.
#[allow(missing_docs, reason = "most are named after what an atomic does")]
pub trait Board {
    /// This rank, within the host.
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    fn load(&self, rank: usize, word: usize, order: Ordering) -> u64;
    /// Stores in this rank's own board.
    fn store(&self, word: usize, value: u64, order: Ordering);
    /// Takes a word of this rank's own board, and leaves zero.
    fn take(&self, word: usize) -> u64;
    fn fetch_or(&self, rank: usize, word: usize, bits: u64);
    fn fence(&self, order: Ordering);
    /// Ends the sleep of `peer`, or its next one.
    fn wake(&self, peer: usize);

    /// Relaxed loads of neighbouring words.
    fn load_all<const N: usize>(&self, rank: usize, word: usize) -> [u64; N] {
        core::array::from_fn(|index| self.load(rank, word + index, Relaxed))
    }

    /// Relaxed stores to neighbouring words.
    fn store_all<const N: usize>(&self, word: usize, values: [u64; N]) {
        for (word, value) in (word..).zip(values) {
            self.store(word, value, Relaxed);
        }
    }

    /// Reads a word of this rank's own board, with no ordering.
    fn own(&self, word: usize) -> u64 {
        self.load(self.rank(), word, Relaxed)
    }

    /// Publishes a counter, and wakes those who wait for this rank. The fence pairs with that in
    /// [`Wait::may_sleep`]: they see our news, or we see their request.
    #[inline(always)]
    fn post(&self, word: usize, value: u64) {
        self.store(word, value, Release);
        self.fence(Ordering::SeqCst);
        if self.size() > 64 || self.own(SLEEPERS) != 0 {
            self.wake_sleepers();
        }
    }

    /// See [`wake_sleepers`].
    fn wake_sleepers(&self) {
        wake_sleepers(self);
    }
}

/// Wakes the peers that have asked this rank to.
#[cold]
pub fn wake_sleepers(board: &(impl Board + ?Sized)) {
    for index in 0..board.size().div_ceil(64) {
        if board.own(SLEEPERS + index) != 0 {
            let bits = board.take(SLEEPERS + index);
            (64 * index..board.size().min(64 * index + 64))
                .filter(|peer| bits >> (peer % 64) & 1 == 1)
                .for_each(|peer| board.wake(peer));
        }
    }
}

/// A wait until `word` of `peer` is at least `least`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Wait {
    pub peer: usize,
    pub word: usize,
    pub least: u64,
}

impl Wait {
    /// Whether the peer has come that far.
    #[inline(always)]
    pub fn is_over(self, board: &impl Board) -> bool {
        board.load(self.peer, self.word, Acquire) >= self.least
    }

    /// Asks the peer to wake this rank. False if the wait is over already.
    pub fn may_sleep(self, board: &impl Board) -> bool {
        let rank = board.rank();
        board.fetch_or(self.peer, SLEEPERS + rank / 64, 1 << (rank % 64));
        board.fence(Ordering::SeqCst);
        !self.is_over(board)
    }
}
