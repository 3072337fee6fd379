//! Runs the production protocol of a host's segment over simulated memory.
//!
//! Every element carries its bits and, as in the symbolic check, where they came from. Every access
//! must be ordered after the last conflicting one by the protocol's own words, so one run finds a
//! race that only a rare timing would show. A run passes if every rank that says `Ok` has the right
//! output, nobody writes what was not lent, and nobody sleeps for ever unless a rank has given up.

mod clocks;
mod memory;
#[cfg(test)]
mod tests;

use arbitrary::Unstructured;
use rallier_core::fingerprint::Fingerprint;
use rallier_core::host::{Exchange, HostCall, Wait};
use rallier_core::{DataType, Error, Operation, ReduceOp};
use std::cell::RefCell;
use std::sync::Mutex;
use std::task::{Context, Poll, Waker};

use crate::{Buffers, Case, Layout, Trouble};
use clocks::{Clocks, Words};
use memory::{Machine, Memory, Scheduler};

/// Where one rank's buffers lie in one call.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// How many elements into a page the output and the input start, if they are shared.
    pub skews: [Option<usize>; 2],
    /// Whether the output is lent.
    pub lent: bool,
}

/// Calls on one host, and what goes wrong in them.
#[derive(Clone, Debug)]
pub struct Scenario {
    slot_bytes: usize,
    /// Each rank's calls.
    programs: Vec<Vec<(Case, Placement)>>,
    /// A rank that drops or leaks its call, after so many copies by anybody.
    fault: Option<(usize, usize)>,
    is_mismatched: bool,
    seed: u64,
}

impl Scenario {
    /// The scenario that `seed` stands for. Its remainder by 3 picks the kind of trouble.
    pub fn from_seed(seed: u64) -> Self {
        let mut bytes = [0; 1024];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        Self::from_bytes(
            &bytes,
            [Trouble::None, Trouble::Fault, Trouble::Mismatch][(seed % 3) as usize],
        )
    }

    /// A scenario that runs in milliseconds.
    pub fn from_bytes(bytes: &[u8], trouble: Trouble) -> Self {
        Self::generate(&mut Unstructured::new(bytes), trouble).expect("no choice is empty")
    }

    fn generate(u: &mut Unstructured, trouble: Trouble) -> arbitrary::Result<Self> {
        let size = u.int_in_range(2..=6)?;
        let (seed, slot_bytes) = (
            u.arbitrary::<u16>()?.into(),
            64 * u.int_in_range(size..=size + 3)?,
        );
        let fault = (u.choose_index(size)?, u.int_in_range(0..=60)?);
        let mut programs = vec![Vec::new(); size];
        for _ in 0..*u.choose(&[1, 2, 3, 5, 12])? {
            let (case, are_alike) = (case(u, size, slot_bytes)?, u.arbitrary()?);
            let mut place = placement(u)?;
            for program in &mut programs {
                program.push((case.clone(), place));
                place = if are_alike { place } else { placement(u)? };
            }
        }
        if trouble == Trouble::Mismatch {
            let (case, _) = programs[fault.0].last_mut().expect("there is a call");
            let is_other_call = case.operation != Operation::AllReduce && u.arbitrary()?;
            match &mut case.layout {
                // It checks every peer, and writes into their parts of the segment.
                _ if is_other_call => *case = Case::new(Operation::AllReduce, size, slot_bytes),
                Layout::Uneven(counts) => counts.iter_mut().for_each(|count| *count += 1),
                _ => case.count += 1,
            }
        }
        Ok(Self {
            slot_bytes,
            programs,
            fault: (trouble == Trouble::Fault).then_some(fault),
            is_mismatched: trouble == Trouble::Mismatch,
            seed,
        })
    }

    /// Runs the ranks in turns, in an order that the seed decides, and judges the outcome.
    pub fn simulate(&self) -> Result<(), String> {
        let size = self.programs.len();
        let (machine, words) = (
            Mutex::new(Machine::new(self)),
            RefCell::new(Words::new(size, self.seed)),
        );
        let mut ranks: Vec<_> = (0..size)
            .map(|rank| {
                (
                    Rank::default(),
                    Memory::new(
                        &machine,
                        Clocks {
                            rank,
                            words: &words,
                        },
                    ),
                )
            })
            .collect();
        let (mut random, mut outcomes) = (fastrand::Rng::with_seed(self.seed), vec![None; size]);
        loop {
            let gave_up = machine.lock().expect("no rank panicked").gave_up;
            let may_run = |&rank: &usize| {
                outcomes[rank].is_none() && !words.borrow().asleep[rank] && gave_up != Some(rank)
            };
            let Some(number) = random.choice((0..size).filter(may_run).collect::<Vec<_>>()) else {
                break;
            };
            let (rank, memory) = &mut ranks[number];
            if let Poll::Ready(outcome) = rank.poll(&self.programs[number], memory) {
                outcomes[number] = Some(outcome);
            }
        }
        let machine = machine.lock().expect("no rank panicked");
        machine.verdict.clone()?;
        let is_fine = |outcome: &Option<Result<(), Error>>| match outcome {
            Some(Ok(())) => true,
            Some(Err(Error::Mismatch(_))) => self.is_mismatched,
            Some(Err(_)) => machine.gave_up.is_some(),
            None => machine.gave_up.is_some() || self.is_mismatched,
        };
        let saw_mismatch = outcomes
            .iter()
            .any(|outcome| matches!(outcome, Some(Err(Error::Mismatch(_)))));
        match outcomes.iter().all(is_fine) && saw_mismatch == self.is_mismatched {
            true => Ok(()),
            false => Err(format!("the ranks ended as {outcomes:?}")),
        }
    }
}

fn placement(u: &mut Unstructured) -> arbitrary::Result<Placement> {
    let skews = [Some(0), Some(0), None, Some(1), Some(5)];
    Ok(Placement {
        skews: [*u.choose(&skews)?, *u.choose(&skews)?],
        lent: u.ratio(2, 3)?,
    })
}

fn case(u: &mut Unstructured, size: usize, slot_bytes: usize) -> arbitrary::Result<Case> {
    use Operation::*;
    let operations = [
        AllReduce,
        AllReduce,
        Broadcast,
        Reduce,
        Gather,
        Scatter,
        AllGather,
        ReduceScatter,
        AllToAll,
    ];
    let mut case = Case::new(*u.choose(&operations)?, size, 0);
    (case.data_type, case.root) = (*u.choose(DataType::ALL)?, u.choose_index(size)?);
    (case.reproducible, case.seed) = (true, u.arbitrary::<u8>()?.into());
    case.op = *u.choose(&ReduceOp::ALL[..if case.data_type.is_float() { 5 } else { 8 }])?;
    // Some calls are short, and some use every slot more than once.
    let blocks = if case.has_blocks() { size } else { 1 };
    let longest = *u.choose(&[1, 2 * size, 4 * size, 24 * size])? * slot_bytes
        / (2 * size * blocks)
        / case.data_type.size();
    case.count = u.int_in_range(0..=longest)?;
    let rows = if case.operation == AllToAll { size } else { 1 };
    case.layout = match (case.operation, u.choose_index(3)?) {
        (AllGather | ReduceScatter, 1) => Layout::InPlace,
        (Gather | Scatter | AllGather | ReduceScatter | AllToAll, 2) => {
            let counts = (0..rows * size).map(|_| u.int_in_range(0..=longest));
            Layout::Uneven(counts.collect::<arbitrary::Result<_>>()?)
        }
        _ => Layout::Even,
    };
    Ok(case)
}

#[derive(Default)]
struct Rank {
    exchange: Exchange,
    completed: usize,
}

impl Rank {
    fn poll(
        &mut self,
        program: &[(Case, Placement)],
        memory: &mut Memory<'_, impl Scheduler>,
    ) -> Poll<Result<(), Error>> {
        use rallier_core::host::Board;
        while let Some((case, placement)) = program.get(self.completed) {
            // They give the call its lengths. The elements lie in the simulated memory.
            let mut buffers = Buffers::zeroed(case, memory.rank());
            let mut call = buffers.call();
            if placement.lent {
                #[allow(unsafe_code)]
                // SAFETY: no peer can reach these buffers.
                unsafe {
                    call.lend()
                };
            }
            let fingerprint = Fingerprint {
                sequence: self.completed as u32,
                signature: call.signature(memory.rank(), memory.size())?,
                ..Fingerprint::default()
            };
            memory.enter(self.completed, &mut call);
            let call = &mut HostCall::whole(&mut call, memory.size(), &fingerprint);
            // A gang tries that before the first poll. It must leave all in order at any other too.
            let spin = |memory: &mut _, wait: Wait, _| wait.is_over(memory);
            if !self.exchange.try_short(memory, call, spin) {
                let cx = &mut Context::from_waker(Waker::noop());
                std::task::ready!(self.exchange.poll(memory, call, cx))?;
            }
            memory.leave();
            self.completed += 1;
        }
        Poll::Ready(Ok(()))
    }
}
