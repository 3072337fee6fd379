//! Seeded scenarios, and two ranks under loom, which tries the orders that the memory model allows.

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU64, Ordering, fence};
use rallier_core::host::{Board, Wait};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::*;

#[test]
fn seeded_scenarios_hold() {
    for seed in 0..3000 {
        let scenario = Scenario::from_seed(seed);
        if let Err(problem) = scenario.simulate() {
            panic!("seed {seed}: {problem}\n{scenario:?}");
        }
    }
}

/// The words that a call of one pass uses.
const WORDS: [usize; 13] = [0, 1, 2, 3, 4, 5, 6, 7, 256, 257, 258, 288, 320];

struct Shared {
    words: [[AtomicU64; WORDS.len()]; 2],
    /// Stands for each eight bytes, so that loom sees who touches them.
    cells: Vec<UnsafeCell<()>>,
    doorbells: [Notify; 2],
    machine: Mutex<Machine>,
}

#[allow(unsafe_code)]
// SAFETY: loom runs one thread at a time, and reports any access that is not ordered.
unsafe impl Sync for Shared {}

struct Loom<'a>(usize, &'a Shared);

impl Loom<'_> {
    fn word(&self, rank: usize, word: usize) -> &AtomicU64 {
        &self.1.words[rank][WORDS.binary_search(&word).unwrap()]
    }
}

impl Board for Loom<'_> {
    fn rank(&self) -> usize {
        self.0
    }

    fn size(&self) -> usize {
        2
    }

    fn load(&self, rank: usize, word: usize, order: Ordering) -> u64 {
        self.word(rank, word).load(order)
    }

    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.word(self.0, word).store(value, order);
    }

    fn take(&self, word: usize) -> u64 {
        self.word(self.0, word).swap(0, Ordering::Acquire)
    }

    fn fetch_or(&self, rank: usize, word: usize, bits: u64) {
        self.word(rank, word).fetch_or(bits, Ordering::Release);
    }

    fn fence(&self, order: Ordering) {
        fence(order);
    }

    fn wake(&self, peer: usize) {
        self.1.doorbells[peer].notify();
    }
}

impl Scheduler for Loom<'_> {
    fn access(&self, bytes: Range<usize>, writes: bool) -> bool {
        for cell in &self.1.cells[bytes.start / 8..bytes.end / 8] {
            match writes {
                true => cell.with_mut(|_| ()),
                false => cell.with(|_| ()),
            }
        }
        true
    }

    fn wait(&self, wait: Wait) -> Poll<()> {
        while wait.may_sleep(self) {
            self.1.doorbells[self.0].wait();
        }
        Poll::Ready(())
    }

    fn store_for(&self, rank: usize, word: usize, value: u64) {
        self.word(rank, word).store(value, Ordering::Relaxed);
    }
}

#[test]
fn no_order_of_two_ranks_races_or_sleeps_for_ever() {
    let place = |skew, lent| Placement {
        skews: [skew; 2],
        lent,
    };
    let (lent, plain, ordinary) = (
        place(Some(0), true),
        place(Some(1), false),
        place(None, false),
    );
    for (operation, count, placements) in [
        (Operation::AllReduce, 2, [lent, ordinary]),
        (Operation::AllReduce, 16, [ordinary, ordinary]),
        (Operation::AllReduce, 16, [lent, lent]),
        (Operation::AllReduce, 16, [lent, ordinary]),
        (Operation::Broadcast, 16, [plain, lent]),
        (Operation::AllGather, 8, [lent, place(Some(1), true)]),
        (Operation::AllToAll, 8, [lent, plain]),
    ] {
        let case = Case {
            data_type: DataType::F64,
            ..Case::new(operation, 2, count)
        };
        let scenario = Scenario {
            slot_bytes: 128,
            programs: placements
                .map(|placement| vec![(case.clone(), placement)])
                .into(),
            fault: None,
            is_mismatched: false,
            seed: 0,
        };
        let mut model = loom::model::Builder::new();
        (model.preemption_bound, model.max_duration) = (Some(2), Some(Duration::from_secs(60)));
        model.check(move || {
            let machine = Machine::new(&scenario);
            let shared = Arc::new(Shared {
                words: [(); 2].map(|()| WORDS.map(|_| AtomicU64::new(0))),
                cells: (0..machine.len() / 8)
                    .map(|_| UnsafeCell::new(()))
                    .collect(),
                doorbells: [Notify::new(), Notify::new()],
                machine: Mutex::new(machine),
            });
            let start = |(rank, program): (usize, &Vec<_>)| {
                let (shared, program) = (shared.clone(), program.clone());
                let run = move || {
                    let mut memory = Memory::new(&shared.machine, Loom(rank, &shared));
                    assert_eq!(
                        Rank::default().poll(&program, &mut memory),
                        Poll::Ready(Ok(()))
                    );
                };
                loom::thread::Builder::new()
                    .stack_size(1 << 15)
                    .spawn(run)
                    .unwrap()
            };
            let threads: Vec<_> = scenario.programs.iter().enumerate().map(start).collect();
            threads
                .into_iter()
                .for_each(|thread| thread.join().unwrap());
            assert_eq!(shared.machine.lock().unwrap().verdict, Ok(()));
        });
    }
}
