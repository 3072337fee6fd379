//! A short call, which takes one slot and one wait: each rank stages all that its peers read, and
//! works out its own result alone. Nothing is offered.

use super::{Exchange, FINGERPRINT, Stop, mismatch};
use crate::Error;
use crate::Operation::{self, *};
use crate::host::board::{self, FINISHED, HEADER_PAYLOAD, Wait};
use crate::host::moves::{has_blocks, reads_in};
use crate::host::{At, HostCall, HostMemory, MAX_SHORT_RANKS, SLOTS};
use core::task::{Context, Poll, ready};

/// What decides the moves of a short call. Where it is constant, most branches fall away.
#[derive(Clone, Copy)]
struct Form {
    operation: Operation,
    size: usize,
}

impl Form {
    /// The bytes that a rank stages if `call` is short. That follows from its signature.
    #[inline(always)]
    fn staged_bytes(self, memory: &impl HostMemory, call: &HostCall<'_>) -> Option<usize> {
        let (size, most, bytes) = (self.size, memory.short_bytes(), call.bytes);
        let blocks = if has_blocks(self.operation) { size } else { 1 };
        let is_even = self.is_in_place() || !call.has_counts();
        (is_even && size <= MAX_SHORT_RANKS && bytes < most && bytes * blocks * (size - 1) < most)
            .then(|| bytes * blocks)
    }

    #[inline(always)]
    fn is_in_place(self) -> bool {
        matches!(self.operation, AllReduce | Broadcast)
    }

    #[inline(always)]
    fn has_input(self, call: &HostCall<'_>) -> bool {
        self.operation != Broadcast && call.buffers.input.is_some()
    }

    #[inline(always)]
    fn reads(self, call: &HostCall<'_>, reader: usize, owner: usize) -> bool {
        reads_in(self.operation, call.root, reader, owner)
            && (self.operation != Reduce || reader == call.root)
    }

    /// The `index`th rank that is not `rank`.
    #[inline(always)]
    fn peer(self, rank: usize, index: usize) -> usize {
        index + usize::from(index >= rank)
    }

    /// Where byte `at` of this rank's source lies.
    #[inline(always)]
    fn own(self, call: &HostCall<'_>, rank: usize, at: usize) -> At {
        match self.operation {
            _ if self.has_input(call) => At::Input(at),
            AllGather => At::Output(rank * call.bytes + at),
            _ => At::Output(at),
        }
    }

    /// Works out the result from the peers' bytes, which `slot` finds.
    #[inline(always)]
    fn finish(
        self,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        from: &mut std::vec::Vec<At>,
        slot: impl Fn(usize, usize) -> At,
    ) {
        let (rank, bytes, operation) = (memory.rank(), call.bytes, self.operation);
        let block = if has_blocks(operation) {
            rank * bytes
        } else {
            0
        };
        let (own, has_input) = (self.own(call, rank, block), self.has_input(call));
        let source = |owner| {
            if owner == rank {
                own
            } else {
                slot(owner, block)
            }
        };
        if operation == Barrier || operation == Reduce && rank != call.root {
        } else if let (Some(merge), true) = (call.merge, operation.reduces()) {
            let (into, buffers) = (
                [At::Output(if has_input { 0 } else { block })],
                &mut call.buffers,
            );
            match (self.size, rank) {
                (2, 0) => memory.merge(buffers, merge, &into, &[own, slot(1, block)], bytes),
                (2, _) => memory.merge(buffers, merge, &into, &[slot(0, block), own], bytes),
                (size, _) => {
                    from.clear();
                    from.extend((0..size).map(source));
                    memory.merge(buffers, merge, &into, from, bytes);
                }
            }
        } else {
            let is_joined = matches!(operation, AllGather | Gather | AllToAll);
            let into = |owner| At::Output(if is_joined { owner * bytes } else { 0 });
            for index in 0..self.size - 1 {
                let peer = self.peer(rank, index);
                if self.reads(call, rank, peer) {
                    let from = slot(peer, block);
                    memory.copy(&mut call.buffers, into(peer), from, bytes, false);
                }
            }
            if has_input && self.reads(call, rank, rank) {
                memory.copy(&mut call.buffers, into(rank), own, bytes, false);
            }
        }
    }
}

impl Exchange {
    /// Advances `call`, which is the same at every poll until it is done.
    #[inline(always)]
    pub fn poll(
        &mut self,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        // Between two ranks, the instructions of a short call take as long as its cache misses.
        let poll = match (memory.size(), call.operation) {
            (2, AllReduce) => Self::poll_pair::<_, { AllReduce as usize }>,
            (2, Broadcast) => Self::poll_pair::<_, { Broadcast as usize }>,
            (2, AllGather) => Self::poll_pair::<_, { AllGather as usize }>,
            (2, ReduceScatter) => Self::poll_pair::<_, { ReduceScatter as usize }>,
            (2, AllToAll) => Self::poll_pair::<_, { AllToAll as usize }>,
            _ => Self::poll_any,
        };
        poll(self, memory, call, cx)
    }

    fn poll_pair<M: HostMemory, const OPERATION: usize>(
        &mut self,
        memory: &mut M,
        call: &mut HostCall<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let operation = const { Operation::ALL[OPERATION] };
        self.poll_as(Form { operation, size: 2 }, memory, call, cx)
    }

    fn poll_any(
        &mut self,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let (operation, size) = (call.operation, memory.size());
        self.poll_as(Form { operation, size }, memory, call, cx)
    }

    #[inline(always)]
    fn poll_as(
        &mut self,
        form: Form,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let Some(staged) = form.staged_bytes(memory, call) else {
            return self.poll_long(memory, call, cx);
        };
        let (rank, pass) = (memory.rank(), self.first);
        let (header, start) = (
            board::header(pass),
            pass as usize % SLOTS * memory.slot_bytes(),
        );
        let (words, in_header) = (call.fingerprint.words(0), staged <= HEADER_PAYLOAD);
        if !self.has_staged {
            if self.released + SLOTS as u64 <= pass {
                ready!(self.poll_reserve(memory, pass, cx))?;
            }
            let is_read = |index| form.reads(call, form.peer(rank, index), rank);
            if staged > 0 && (0..form.size - 1).any(is_read) {
                let (own, buffers) = (form.own(call, rank, 0), &mut call.buffers);
                match in_header {
                    true => memory.copy(buffers, At::Header(rank, start), own, staged, false),
                    false => memory.copy(buffers, At::Slot(rank, start), own, staged, false),
                }
            }
            memory.store_all(header + FINGERPRINT, words);
            memory.post(header, pass + 1);
            memory.prefetch(pass + 1, staged);
            (self.has_staged, self.moved) = (true, true);
        }
        let mut has_met_all = true;
        for index in 0..form.size - 1 {
            let (peer, word, least) = (form.peer(rank, index), header, pass + 1);
            if !form.reads(call, rank, peer) {
                has_met_all = false;
                continue;
            }
            while !(Wait { peer, word, least }).is_over(memory) {
                // Peers are met in order, so a later one shows that the call has moved.
                self.moved |= core::mem::replace(&mut self.awaited, peer) != peer;
                ready!(self.wait(memory, Wait { peer, word, least }, cx))?;
            }
            let theirs = memory.load_all(peer, header + FINGERPRINT);
            if (0..4).any(|index| words[index] != theirs[index]) {
                return Poll::Ready(Err(mismatch(memory, peer, call.fingerprint, 0, theirs)));
            }
        }
        if has_met_all {
            // Whoever has opened this call has finished the earlier ones.
            self.released = pass;
        }
        let from = &mut self.moves.from;
        match in_header {
            true => form.finish(memory, call, from, |rank, at| At::Header(rank, start + at)),
            false => form.finish(memory, call, from, |rank, at| At::Slot(rank, start + at)),
        }
        (self.first, self.has_staged) = (pass + 1, false);
        memory.post(FINISHED, pass + 1);
        Poll::Ready(Ok(()))
    }

    #[inline(never)]
    fn poll_reserve(
        &mut self,
        memory: &mut impl HostMemory,
        pass: u64,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        while let Err(Stop::Wait(wait)) = self.reserve(memory, pass) {
            ready!(self.wait(memory, wait, cx))?;
        }
        Poll::Ready(Ok(()))
    }
}
