//! The boards' words, with vector clocks that say what each rank knows to have happened.

use rallier_core::host::{Board, Wait};
use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{self, Acquire, Release};
use std::task::Poll;

use super::memory::Scheduler;

type Clock = [u32; 8];

/// When each rank last wrote a byte, and last read it.
#[derive(Clone, Copy, Default)]
struct Accesses {
    written: Clock,
    read: Clock,
}

pub struct Words {
    /// By rank and word: the value, and what a rank that acquires it learns.
    words: HashMap<(usize, usize), (u64, Clock)>,
    /// Every value that was released in a word, for a rank that has yet to see the latest.
    released: HashMap<(usize, usize), Vec<(u64, Clock)>>,
    /// Whether the running rank has just fenced, so that its next load is not stale.
    has_fenced: bool,
    clocks: Vec<Clock>,
    bytes: Vec<Accesses>,
    pub asleep: Vec<bool>,
    random: fastrand::Rng,
}

impl Words {
    pub fn new(size: usize, seed: u64) -> Self {
        Self {
            words: HashMap::new(),
            released: HashMap::new(),
            has_fenced: false,
            clocks: (0..size)
                .map(|own| std::array::from_fn(|rank| (rank == own).into()))
                .collect(),
            bytes: Vec::new(),
            asleep: vec![false; size],
            random: fastrand::Rng::with_seed(!seed),
        }
    }
}

pub struct Clocks<'a> {
    pub rank: usize,
    pub words: &'a RefCell<Words>,
}

impl Board for Clocks<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.words.borrow().clocks.len()
    }

    fn load(&self, rank: usize, word: usize, order: Ordering) -> u64 {
        let all = &mut *self.words.borrow_mut();
        let (value, known) = all.words.get(&(rank, word)).copied().unwrap_or_default();
        if order == Acquire {
            // Ranks take turns, so only this makes a peer seem to move between two loads.
            if !std::mem::take(&mut all.has_fenced) && all.random.u8(..4) == 0 {
                let seen = all.clocks[self.rank][rank];
                let released = all.released.get(&(rank, word)).into_iter().flatten();
                let stale = released.rev().find(|(_, clock)| clock[rank] <= seen);
                return stale.map_or(0, |&(value, _)| value);
            }
            (all.clocks[self.rank].iter_mut().zip(known))
                .for_each(|(own, known)| *own = known.max(*own));
        }
        value
    }

    fn store(&self, word: usize, value: u64, order: Ordering) {
        let all = &mut *self.words.borrow_mut();
        let known = if order == Release {
            all.clocks[self.rank]
        } else {
            Clock::default()
        };
        if order == Release {
            (all.released.entry((self.rank, word)).or_default()).push((value, known));
        }
        all.words.insert((self.rank, word), (value, known));
        all.clocks[self.rank][self.rank] += 1;
    }

    fn take(&self, word: usize) -> u64 {
        let taken = self.words.borrow_mut().words.remove(&(self.rank, word));
        taken.map_or(0, |(value, _)| value)
    }

    fn fetch_or(&self, rank: usize, word: usize, bits: u64) {
        self.words
            .borrow_mut()
            .words
            .entry((rank, word))
            .or_default()
            .0 |= bits;
    }

    fn fence(&self, order: Ordering) {
        self.words.borrow_mut().has_fenced = order == Ordering::SeqCst;
    }

    fn wake(&self, peer: usize) {
        self.words.borrow_mut().asleep[peer] = false;
    }
}

impl Scheduler for Clocks<'_> {
    fn access(&self, bytes: Range<usize>, writes: bool) -> bool {
        let all = &mut *self.words.borrow_mut();
        let clock = all.clocks[self.rank];
        let is_known = |times: Clock| times.iter().zip(clock).all(|(&time, known)| time <= known);
        all.bytes
            .resize(all.bytes.len().max(bytes.end), Accesses::default());
        all.bytes[bytes].iter_mut().all(|byte| {
            let times = if writes {
                &mut byte.written
            } else {
                &mut byte.read
            };
            times[self.rank] = clock[self.rank];
            is_known(byte.written) && (!writes || is_known(byte.read))
        })
    }

    fn wait(&self, wait: Wait) -> Poll<()> {
        if self.words.borrow_mut().random.bool() {
            let may_sleep = wait.may_sleep(self);
            self.words.borrow_mut().asleep[self.rank] = may_sleep;
        }
        Poll::Pending
    }

    fn store_for(&self, rank: usize, word: usize, value: u64) {
        Clocks { rank, ..*self }.store(word, value, Ordering::Relaxed);
    }
}
