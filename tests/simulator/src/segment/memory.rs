//! Every rank's buffers and slots, as bytes that know where they came from.

use rallier_core::host::board::{HEADER_PAYLOAD, WITHDRAWN};
use rallier_core::host::{ALL_SLOTS, At, Board, Buffers, HostMemory, Merge, Offer, SLOTS, Wait};
use rallier_core::{Call, LinkError};
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard};
use std::task::{Context, Poll};

use super::{Placement, Scenario};
use crate::case::Origin;
use crate::symbolic::{Verdict, ensure};
use crate::{Case, values};

const PAGE: usize = 64;
const OUTPUT: usize = 0;
const INPUT: usize = 1;

/// What orders the ranks: their words, and how they sleep.
pub trait Scheduler: Board {
    /// Notes an access to these of the machine's bytes. False if it races with an earlier one.
    fn access(&self, bytes: Range<usize>, writes: bool) -> bool;
    fn wait(&self, wait: Wait) -> Poll<()>;
    /// Stores in the board of `rank`, which is not running.
    fn store_for(&self, rank: usize, word: usize, value: u64);
}

/// A byte, and which byte of which element it is. Garbage has no origin.
#[derive(Clone, Copy, Default)]
struct Byte(u8, Option<(Origin, usize)>);

struct RankCall {
    case: Case,
    placement: Placement,
    /// Where the output and the input lie.
    buffers: [Range<usize>; 2],
    offered: Range<usize>,
    loan: Option<u64>,
}

pub struct Machine {
    /// Each rank's slots and the payloads of its headers, and then the buffers.
    bytes: Vec<Byte>,
    slot_bytes: usize,
    calls: Vec<Vec<RankCall>>,
    /// The call that each rank is in, if any.
    running: Vec<Option<usize>>,
    fault: Option<(usize, usize)>,
    pub gave_up: Option<usize>,
    pub verdict: Verdict,
}

impl Machine {
    pub fn new(scenario: &Scenario) -> Self {
        let size = scenario.programs.len();
        let mut bytes = vec![
            Byte::default();
            size * (ALL_SLOTS * scenario.slot_bytes + SLOTS * HEADER_PAYLOAD)
        ];
        let mut lay_out = |rank: usize, (case, placement): &(Case, Placement)| {
            let (element, lengths) = (
                case.data_type.size(),
                [case.output_len(rank), case.input_len(rank)],
            );
            let buffers = [OUTPUT, INPUT].map(|buffer| {
                let start = bytes.len().next_multiple_of(PAGE)
                    + element * placement.skews[buffer].unwrap_or(0);
                bytes.resize(start, Byte::default());
                for index in 0..lengths[buffer] {
                    let bits = values::given(case, rank, index).to_le_bytes();
                    let origin =
                        (buffer == INPUT || case.in_place()).then_some(Origin::One { rank, index });
                    bytes.extend((0..element).map(|at| Byte(bits[at], origin.zip(Some(at)))));
                }
                start..bytes.len()
            });
            RankCall {
                case: case.clone(),
                placement: *placement,
                buffers,
                offered: 0..0,
                loan: None,
            }
        };
        let calls = (scenario.programs.iter().enumerate())
            .map(|(rank, program)| program.iter().map(|call| lay_out(rank, call)).collect())
            .collect();
        Self {
            bytes,
            slot_bytes: scenario.slot_bytes,
            calls,
            running: vec![None; size],
            fault: scenario.fault,
            gave_up: None,
            verdict: Ok(()),
        }
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Once its time has come, the victim gives up while another rank is at work, and its program
    /// reuses the pages that it has offered.
    fn strike(&mut self, scheduler: &impl Scheduler) {
        let Some((victim, copies)) = &mut self.fault else {
            return;
        };
        *copies = copies.saturating_sub(1);
        let (victim, is_due) = (*victim, *copies == 0 && *victim != scheduler.rank());
        if let Some(call) = self.running[victim].filter(|_| is_due) {
            let call = &self.calls[victim][call];
            if let Some(loan) = call.loan {
                scheduler.store_for(victim, WITHDRAWN, loan);
            }
            self.bytes[call.offered.clone()].fill(Byte::default());
            (self.fault, self.gave_up) = (None, Some(victim));
        }
    }
}

/// One rank's view of the machine.
pub struct Memory<'a, S> {
    machine: &'a Mutex<Machine>,
    scheduler: S,
    call: usize,
    /// The addresses of the call's own output and input.
    addresses: [Range<usize>; 2],
    /// What each peer has offered.
    mapped: Vec<Range<usize>>,
}

impl<'a, S: Scheduler> Memory<'a, S> {
    pub fn new(machine: &'a Mutex<Machine>, scheduler: S) -> Self {
        let mapped = vec![0..0; scheduler.size()];
        Self {
            machine,
            scheduler,
            call: 0,
            addresses: [0..0, 0..0],
            mapped,
        }
    }

    fn machine(&self) -> MutexGuard<'a, Machine> {
        self.machine.lock().expect("no rank panicked")
    }

    pub fn enter(&mut self, number: usize, call: &mut Call<'_>) {
        let (output, input) = call.buffers();
        let addresses = |bytes: &[u8]| bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
        (self.call, self.addresses) = (number, [output, input.unwrap_or_default()].map(addresses));
        self.machine().running[self.rank()] = Some(number);
    }

    /// The call has said `Ok`: its output must be right, and its buffers are the program's again.
    pub fn leave(&mut self) {
        self.mapped.fill(0..0);
        self.judge(|this, machine| {
            let (rank, call) = (this.rank(), &machine.calls[this.rank()][this.call]);
            machine.running[rank] = None;
            ensure!(call.loan.is_none(), "the loan was not ended");
            for buffer in &call.buffers {
                ensure!(
                    this.scheduler.access(buffer.clone(), true),
                    "a peer may still be at its buffer"
                );
            }
            let (case, output) = (&call.case, &machine.bytes[call.buffers[OUTPUT].clone()]);
            for (element, origin) in output.chunks(case.data_type.size()).zip(case.origins(rank)) {
                let is_whole = (0..)
                    .zip(element)
                    .all(|(at, byte)| byte.1 == Some((origin, at)));
                ensure!(is_whole, "{:?} lies where {origin:?} belongs", element[0].1);
                let found = element
                    .iter()
                    .rfold(0, |bits, byte| bits << 8 | u64::from(byte.0));
                let expected = match origin {
                    Origin::One { rank, index } => values::given(case, rank, index),
                    Origin::All { index } => values::reduced(case, case.size, index),
                    Origin::First { ranks, index } => values::reduced(case, ranks, index),
                };
                let are_nan = [found, expected].map(|bits| values::is_nan(case.data_type, bits));
                ensure!(
                    found == expected || are_nan == [true; 2],
                    "{origin:?} is {found:#x}, not {expected:#x}"
                );
            }
            Ok(())
        });
    }

    fn judge(&self, action: impl FnOnce(&Self, &mut Machine) -> Verdict) {
        let machine = &mut *self.machine();
        if let (Err(problem), Ok(())) = (action(self, machine), &machine.verdict) {
            machine.verdict = Err(format!(
                "call {} of rank {}: {problem}",
                self.call,
                self.rank()
            ));
        }
    }

    /// The bytes at `at`, if this rank may access them now.
    fn find(&self, machine: &Machine, at: At, len: usize, writes: bool) -> Verdict<Range<usize>> {
        let (own, slots) = (
            &machine.calls[self.rank()][self.call],
            ALL_SLOTS * machine.slot_bytes,
        );
        let part = slots + SLOTS * HEADER_PAYLOAD;
        let (area, offset, may_write) = match at {
            At::Output(at) => (own.buffers[OUTPUT].clone(), at, true),
            At::Input(at) => (own.buffers[INPUT].clone(), at, false),
            At::Slot(rank, at) => {
                let is_traded = self.size() == 2 || at >= SLOTS * machine.slot_bytes;
                let may_write = rank == self.rank() || is_traded;
                (rank * part..rank * part + slots, at, may_write)
            }
            At::Header(rank, slot, at) => {
                let start = rank * part + slots + slot * HEADER_PAYLOAD;
                (start..start + HEADER_PAYLOAD, at, rank == self.rank())
            }
            At::Peer(rank, at) => {
                let theirs = &machine.calls[rank][self.call];
                ensure!(
                    theirs.case == own.case || !writes,
                    "it writes {at:?} of another call"
                );
                (self.mapped[rank].clone(), at, theirs.loan.is_some())
            }
        };
        ensure!(
            offset + len <= area.len(),
            "{len} bytes at {at:?} are out of bounds"
        );
        ensure!(may_write || !writes, "it writes {at:?}");
        let bytes = area.start + offset..area.start + offset + len;
        ensure!(
            self.scheduler.access(bytes.clone(), writes),
            "it races for {at:?}"
        );
        Ok(bytes)
    }
}

impl<S: Scheduler> Board for Memory<'_, S> {
    fn rank(&self) -> usize {
        self.scheduler.rank()
    }

    fn size(&self) -> usize {
        self.mapped.len()
    }

    fn load(&self, rank: usize, word: usize, order: Ordering) -> u64 {
        self.scheduler.load(rank, word, order)
    }

    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.scheduler.store(word, value, order);
    }

    fn take(&self, word: usize) -> u64 {
        self.scheduler.take(word)
    }

    fn fetch_or(&self, rank: usize, word: usize, bits: u64) {
        self.scheduler.fetch_or(rank, word, bits);
    }

    fn fence(&self, order: Ordering) {
        self.scheduler.fence(order);
    }

    fn wake(&self, peer: usize) {
        self.scheduler.wake(peer);
    }
}

impl<S: Scheduler> HostMemory for Memory<'_, S> {
    fn slot_bytes(&self) -> usize {
        self.machine().slot_bytes
    }

    fn short_bytes(&self) -> usize {
        self.slot_bytes() / 2
    }

    fn least_offered_block(&self) -> usize {
        self.slot_bytes() / 4
    }

    fn gang_rank(&self, peer: usize) -> usize {
        peer
    }

    fn offer(&mut self, bytes: &[u8], loan: Option<u64>) -> Option<Offer> {
        let address = bytes.first().map(|_| bytes.as_ptr().addr())?;
        let buffer = self
            .addresses
            .iter()
            .position(|range| range.contains(&address))?;
        let call = &mut self.machine().calls[self.rank()][self.call];
        call.placement.skews[buffer]?;
        let start = call.buffers[buffer].start + address - self.addresses[buffer].start;
        let pages = start.next_multiple_of(PAGE)..(start + bytes.len()) / PAGE * PAGE;
        (!pages.is_empty()).then(|| {
            (call.offered, call.loan) = (pages.clone(), loan);
            Offer {
                position: pages.start as u64,
                range: pages.start - start..pages.end - start,
            }
        })
    }

    fn end_loan(&mut self) {
        self.machine().calls[self.rank()][self.call].loan = None;
    }

    fn poll_map(
        &mut self,
        _: &mut Context<'_>,
        peer: usize,
        offer: &Offer,
    ) -> Poll<Result<(), LinkError>> {
        self.mapped[peer] = offer.position as usize..offer.position as usize + offer.range.len();
        Poll::Ready(Ok(()))
    }

    fn copy(&mut self, _: &mut Buffers<'_>, into: At, from: At, len: usize, _: bool) {
        self.judge(|this, machine| {
            machine.strike(&this.scheduler);
            let (from, into) = (
                this.find(machine, from, len, false)?,
                this.find(machine, into, len, true)?,
            );
            ensure!(
                from.end <= into.start || into.end <= from.start,
                "a copy overlaps"
            );
            machine.bytes.copy_within(from, into.start);
            Ok(())
        });
    }

    fn merge(&mut self, _: &mut Buffers<'_>, merge: Merge, into: &[At], from: &[At], len: usize) {
        self.judge(|this, machine| {
            machine.strike(&this.scheduler);
            let read = |&at| Ok(machine.bytes[this.find(machine, at, len, false)?].to_vec());
            let operands = from.iter().map(read).collect::<Verdict<Vec<_>>>()?;
            let bits: Vec<Vec<u8>> = operands
                .iter()
                .map(|all| all.iter().map(|byte| byte.0).collect())
                .collect();
            let (mut result, from) = (vec![0; len], Vec::from_iter(bits.iter().map(Vec::as_ptr)));
            #[allow(unsafe_code)]
            // SAFETY: these are separate vectors of that length.
            unsafe {
                merge.run(&[result.as_mut_ptr()], &from, len)
            };
            // Only the same byte of every rank, in rank order, makes a byte of the result.
            let origin = |at: usize| {
                let (Origin::One { index, .. }, byte) = operands[0][at].1? else {
                    return None;
                };
                let is_given = |rank: usize| {
                    operands.get(rank).and_then(|all| all[at].1)
                        == Some((Origin::One { rank, index }, byte))
                };
                (operands.len() == this.size() && (0..this.size()).all(is_given))
                    .then_some((Origin::All { index }, byte))
            };
            let result: Vec<_> = (0..len).map(|at| Byte(result[at], origin(at))).collect();
            for &at in into {
                let bytes = this.find(machine, at, len, true)?;
                machine.bytes[bytes].copy_from_slice(&result);
            }
            Ok(())
        });
    }

    fn poll_wait(
        &mut self,
        _: &mut Context<'_>,
        wait: Wait,
        _: bool,
    ) -> Poll<Result<(), LinkError>> {
        self.scheduler.wait(wait).map(Ok)
    }
}
