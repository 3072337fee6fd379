//! Chooses how payload is stored into memory that a peer will read: through the cache, or past it.
//!
//! Between cores that share a cache, cached stores are twice as fast. Between cores that do not,
//! as on most AMD processors, taking each line back from the reader costs more than going through
//! memory. A virtual machine hides which holds, and moves its cores, so both ways are timed.

use crate::kernels::{cached_copy, stream_copy};
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Instant;

/// Shorter copies are always cached, and too short to time.
const LEAST_BYTES: usize = 512;
/// One copy in this many goes the other way. It is prime, so that every part of a call has a turn.
const PERIOD: u32 = 509;
const LAST: u32 = PERIOD - 1;
/// A trial that speaks for a change is repeated after this many copies.
const SOON: u32 = 21;
/// Streaming also slows the reader, so the writer must gain this much by it.
const MARGIN: f32 = 1.4;
/// Seconds that the reader waits for the start of a streamed copy.
const DELAY: f32 = 300e-9;
/// One trial may have been interrupted, so this many in a row must speak for a change.
const TRIALS: u8 = 3;

/// Copies bytes for one reader, in the way that has been faster of late.
#[derive(Debug, Default)]
pub struct Stores {
    streamed: bool,
    copies: u32,
    /// Seconds for each byte of the last timed copy that was cached.
    cached_cost: f32,
    trials_against: u8,
}

impl Stores {
    /// Copies `from` to `into`, which is as long.
    #[inline]
    pub fn copy(&mut self, into: &mut [u8], from: &[u8]) {
        if from.len() < LEAST_BYTES {
            return into.copy_from_slice(from);
        }
        self.copy_long(into, from);
    }

    #[inline(never)]
    fn copy_long(&mut self, into: &mut [u8], from: &[u8]) {
        self.copies = (self.copies + 1) % PERIOD;
        match self.copies {
            LAST => self.cached_cost = cost(cached_copy, into, from),
            0 => self.judge(cost(stream_copy, into, from) + DELAY / from.len() as f32),
            _ if self.streamed => stream_copy(into, from),
            _ => cached_copy(into, from),
        }
    }

    fn judge(&mut self, streamed_cost: f32) {
        let streaming_wins = streamed_cost * MARGIN < self.cached_cost;
        self.trials_against = match streaming_wins == self.streamed {
            true => 0,
            false => self.trials_against + 1,
        };
        if self.trials_against == TRIALS {
            (self.streamed, self.trials_against) = (streaming_wins, 0);
        } else if self.trials_against > 0 {
            self.copies = PERIOD - SOON;
        }
    }
}

fn cost(copy: fn(&mut [u8], &[u8]), into: &mut [u8], from: &[u8]) -> f32 {
    let start = Instant::now();
    copy(into, from);
    // Otherwise a short copy would still lie in the store buffer.
    fence(SeqCst);
    start.elapsed().as_secs_f32() / from.len() as f32
}

#[test]
fn only_a_lasting_and_clear_gain_changes_the_way() {
    let mut stores = Stores {
        cached_cost: 1.0,
        ..Stores::default()
    };
    let mut after = |costs: &[f32]| {
        costs.iter().for_each(|&cost| stores.judge(cost));
        stores.streamed
    };
    assert!(!after(&[0.9, 0.9, 0.9, 0.5, 0.5, 2.0, 0.5, 0.5]));
    assert!(after(&[0.5]));
    assert!(after(&[9.0, 0.5, 9.0, 9.0]));
    assert!(!after(&[0.9]));
}

#[test]
fn every_way_copies_every_byte() {
    let from: std::vec::Vec<u8> = (0..LEAST_BYTES + 200)
        .map(|i| (i % 251 + 1) as u8)
        .collect();
    for streamed in [false, true] {
        let mut stores = Stores {
            streamed,
            ..Stores::default()
        };
        for skip in 0..200 {
            let mut into = std::vec![0; from.len()];
            stores.copy(&mut into[skip..], &from[skip..]);
            assert!(into[skip..] == from[skip..] && into[..skip].iter().all(|&byte| byte == 0));
        }
    }
}
