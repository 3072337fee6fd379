//! A short call, which takes one slot and one wait: each rank stages all that its peers read, and
//! works out its own result alone. Nothing is offered.

use super::{Exchange, FINGERPRINT, Step, Stop, others};
use crate::Error;
use crate::Operation::{AllGather, AllToAll, Barrier, Gather, Reduce};
use crate::host::board::{self, FINISHED, HEADER_PAYLOAD};
use crate::host::moves::{has_blocks, reads};
use crate::host::{At, HostCall, HostMemory, MAX_SHORT_RANKS};
use core::sync::atomic::Ordering::Relaxed;
use core::task::{Context, Poll, ready};

/// The bytes that a rank stages if `call` is short. That follows from its signature.
#[inline(always)]
pub(super) fn staged_bytes(memory: &impl HostMemory, call: &HostCall<'_>) -> Option<usize> {
    let size = memory.size();
    let blocks = if has_blocks(call.operation) { size } else { 1 };
    let is_even = call.output_counts.is_none() && call.input_counts.is_none();
    let (most, bytes) = (memory.short_bytes(), call.bytes);
    (is_even && size <= MAX_SHORT_RANKS && bytes < most && bytes * blocks * (size - 1) < most)
        .then(|| bytes * blocks)
}

#[inline(always)]
fn is_reading(call: &HostCall<'_>, reader: usize, owner: usize) -> bool {
    reads(call, reader, owner) && (call.operation != Reduce || reader == call.root)
}

impl Exchange {
    #[inline(always)]
    pub(super) fn poll_short(
        &mut self,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        staged: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        loop {
            match self.advance_short(memory, call, staged) {
                Ok(()) => return Poll::Ready(Ok(())),
                Err(Stop::Wait(wait)) => ready!(self.wait(memory, wait, cx))?,
                Err(Stop::Failed(error)) => return Poll::Ready(Err(error)),
                Err(Stop::Pending) => return Poll::Pending,
            }
        }
    }

    #[inline(always)]
    fn advance_short(
        &mut self,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        staged: usize,
    ) -> Step {
        let (rank, size, bytes) = (memory.rank(), memory.size(), call.bytes);
        let (pass, overall) = self.pass(memory, 0);
        let slot = |rank, at| match staged <= HEADER_PAYLOAD {
            true => At::Header(rank, pass.slot + at),
            false => At::Slot(rank, pass.slot + at),
        };
        let (has_input, operation) = (call.buffers.input.is_some(), call.operation);
        let own = |at| match operation {
            _ if has_input => At::Input(at),
            AllGather => At::Output(rank * bytes + at),
            _ => At::Output(at),
        };
        if self.short_met.is_none() {
            self.reserve(memory, overall)?;
            if staged > 0 && others(memory).any(|peer| is_reading(call, peer, rank)) {
                memory.copy(&mut call.buffers, slot(rank, 0), own(0), staged, false);
            }
            let header = board::header(overall);
            for (index, word) in call.fingerprint.words(0).into_iter().enumerate() {
                memory.store(header + FINGERPRINT + index, word, Relaxed);
            }
            memory.post(header, overall + 1);
            (self.short_met, self.moved) = (Some(0), true);
        }
        let mut has_met_all = true;
        for peer in (0..size).filter(|&peer| peer != rank) {
            if !is_reading(call, rank, peer) {
                has_met_all = false;
            } else if Some(peer) >= self.short_met {
                Self::check(memory, call, peer, overall)?;
                (self.short_met, self.moved) = (Some(peer + 1), true);
            }
        }
        if has_met_all {
            // Whoever has opened this call has finished the earlier ones.
            self.released = self.released.max(overall);
        }

        let block = if has_blocks(operation) {
            rank * bytes
        } else {
            0
        };
        let source = |owner| {
            if owner == rank {
                own(block)
            } else {
                slot(owner, block)
            }
        };
        match call.merge {
            _ if operation == Barrier || operation == Reduce && rank != call.root => {}
            Some(merge) => {
                let into = [At::Output(if has_input { 0 } else { block })];
                if size == 2 {
                    memory.merge(
                        &mut call.buffers,
                        merge,
                        &into,
                        &[source(0), source(1)],
                        bytes,
                    );
                } else {
                    let from = &mut self.moves.from;
                    from.clear();
                    from.extend((0..size).map(source));
                    memory.merge(&mut call.buffers, merge, &into, from, bytes);
                }
            }
            None => {
                let is_joined = matches!(operation, AllGather | Gather | AllToAll);
                for owner in 0..size {
                    if reads(call, rank, owner) && (owner != rank || has_input) {
                        let into = At::Output(if is_joined { owner * bytes } else { 0 });
                        memory.copy(&mut call.buffers, into, source(owner), bytes, false);
                    }
                }
            }
        }
        (self.first, self.short_met) = (overall + 1, None);
        memory.post(FINISHED, overall + 1);
        Ok(())
    }
}
