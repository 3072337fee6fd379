//! A short call, which takes one slot and one wait: each rank stages all that its peers read, and
//! works out its own result alone. Nothing is offered.

use super::{Exchange, FINGERPRINT, mismatch, prefetch};
use crate::Operation::{self, *};
use crate::fingerprint::Fingerprint;
use crate::host::board::{self, FINISHED, HEADER_PAYLOAD, Wait};
use crate::host::moves::{has_blocks, reads_in};
use crate::host::{At, HostCall, HostMemory, MAX_SHORT_RANKS, SLOTS, Slots};
use crate::{Error, LinkError};
use core::task::{Context, Poll, ready};

/// What decides the moves of a short call. Where it is constant, most branches fall away.
#[derive(Clone, Copy)]
struct Form {
    operation: Operation,
    size: usize,
}

/// An [`Error`] is too large to pass through every step.
struct Fault {
    peer: usize,
    /// None if its fingerprint differs.
    cause: Option<LinkError>,
}

#[cold]
#[inline(never)]
fn failure(
    peer: usize,
    cause: Option<LinkError>,
    ours: &Fingerprint,
    theirs: [u64; 4],
) -> Poll<Result<(), Error>> {
    Poll::Ready(Err(match cause {
        Some(cause) => Error::link(peer, cause),
        None => mismatch(peer, ours, 0, theirs),
    }))
}

impl HostCall<'_> {
    /// Whether it takes one slot and one wait. That follows from its signature.
    #[inline(always)]
    fn is_short(&self, memory: &impl HostMemory) -> bool {
        let (form, most, bytes) = (self.form(), memory.short_bytes(), self.bytes);
        (form.is_in_place() || !self.has_counts())
            && form.size <= MAX_SHORT_RANKS
            && bytes < most
            && bytes * form.blocks() * (form.size - 1) < most
    }

    /// Whether a short call's bytes lie beside its header.
    #[inline(always)]
    fn fits_header(&self) -> bool {
        self.bytes * self.form().blocks() <= HEADER_PAYLOAD
    }

    #[inline(always)]
    fn form(&self) -> Form {
        let (operation, size) = (self.operation, self.size);
        Form { operation, size }
    }
}

impl Form {
    /// How many blocks a rank stages.
    #[inline(always)]
    fn blocks(self) -> usize {
        match has_blocks(self.operation) {
            true => self.size,
            false => 1,
        }
    }

    #[inline(always)]
    fn is_in_place(self) -> bool {
        matches!(self.operation, AllReduce | Broadcast)
    }

    #[inline(always)]
    fn has_input(self, call: &HostCall<'_>) -> bool {
        !self.is_in_place() && call.buffers.input.is_some()
    }

    #[inline(always)]
    fn reads(self, call: &HostCall<'_>, reader: usize, owner: usize) -> bool {
        reads_in(self.operation, call.root, reader, owner)
            && (self.operation != Reduce || reader == call.root)
    }

    /// The `index`th rank that is not `rank`.
    #[inline(always)]
    fn peer(self, rank: usize, index: usize) -> usize {
        match self.size {
            2 => rank ^ 1,
            _ => index + usize::from(index >= rank),
        }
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
                    for owner in 0..size {
                        from.push(if owner == rank {
                            own
                        } else {
                            slot(owner, block)
                        });
                    }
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
        match call.is_short(memory) {
            true => self.poll_short(memory, call, cx),
            false => self.poll_long(memory, call, cx),
        }
    }

    /// Advances a call that is short, for as long as `spin` says that each wait is over. True if
    /// it is done; otherwise [`poll`](Self::poll) goes on with it, and reports what is wrong.
    #[inline(always)]
    pub fn try_short<M: HostMemory>(
        &mut self,
        memory: &mut M,
        call: &mut HostCall<'_>,
        mut spin: impl FnMut(&mut M, Wait, bool) -> bool,
    ) -> bool {
        if !call.is_short(memory) {
            return false;
        }
        // Each case gets code of its own, which asks no more which it is.
        let outcome = match call.fits_header() {
            true => self.spin_short(memory, call, true, &mut spin),
            false => self.spin_short(memory, call, false, &mut spin),
        };
        matches!(outcome, Poll::Ready(Ok(())))
    }

    #[inline(always)]
    fn spin_short<M: HostMemory>(
        &mut self,
        memory: &mut M,
        call: &mut HostCall<'_>,
        in_header: bool,
        spin: &mut impl FnMut(&mut M, Wait, bool) -> bool,
    ) -> Poll<Result<(), Fault>> {
        self.advance_short(
            memory,
            call,
            in_header,
            #[inline(always)]
            |this, memory, wait| match spin(memory, wait, core::mem::take(&mut this.moved)) {
                true => Poll::Ready(Ok(())),
                false => Poll::Pending,
            },
        )
    }

    #[inline(always)]
    fn poll_short<M: HostMemory>(
        &mut self,
        memory: &mut M,
        call: &mut HostCall<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let in_header = call.fits_header();
        let outcome = self.advance_short(
            memory,
            call,
            in_header,
            #[inline(always)]
            |this, memory, wait| {
                this.wait(memory, wait, cx).map_err(|cause| Fault {
                    peer: wait.peer,
                    cause: Some(cause),
                })
            },
        );
        match outcome {
            Poll::Pending => Poll::Pending,
            Poll::Ready(Ok(())) => Poll::Ready(Ok(())),
            Poll::Ready(Err(Fault { peer, cause })) => {
                let theirs = memory.load_all(peer, board::header(self.first) + FINGERPRINT);
                failure(memory.gang_rank(peer), cause, call.fingerprint, theirs)
            }
        }
    }

    #[inline(always)]
    fn advance_short<M: HostMemory>(
        &mut self,
        memory: &mut M,
        call: &mut HostCall<'_>,
        in_header: bool,
        mut wait_for: impl FnMut(&mut Self, &mut M, Wait) -> Poll<Result<(), Fault>>,
    ) -> Poll<Result<(), Fault>> {
        let ours = call.fingerprint.words(0);
        let (form, staged) = (call.form(), call.bytes * call.form().blocks());
        // This lets the compiler drop later checks.
        assert!(memory.size() == form.size && memory.rank() < form.size);
        let (rank, pass) = (memory.rank(), self.first);
        let header = board::header(pass);
        let beside_header = |rank, at| At::Header(rank, pass as usize % SLOTS, at);
        if !self.has_staged {
            if self.released + SLOTS as u64 <= pass {
                while let Err(wait) = self.reserve(memory, pass) {
                    ready!(wait_for(self, memory, wait))?;
                }
            }
            let mut is_read = false;
            for index in 0..form.size - 1 {
                is_read |= form.reads(call, form.peer(rank, index), rank);
            }
            if staged > 0 && is_read {
                let (own, buffers) = (form.own(call, rank, 0), &mut call.buffers);
                match in_header {
                    true => memory.copy(buffers, beside_header(rank, 0), own, staged, false),
                    false => {
                        let slot = Slots::of(memory, pass).at(rank, 0);
                        memory.copy(buffers, slot, own, staged, false);
                    }
                }
            }
            memory.store_all(header + FINGERPRINT, ours);
            memory.post(header, pass + 1);
            prefetch(memory, pass + 1, if in_header { 0 } else { staged });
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
                ready!(wait_for(self, memory, Wait { peer, word, least }))?;
            }
            let theirs: [_; 4] = memory.load_all(peer, header + FINGERPRINT);
            // Comparing the arrays would first put both in memory.
            let differs = |index: usize| ours[index] != theirs[index];
            if differs(0) || differs(1) || differs(2) || differs(3) {
                return Poll::Ready(Err(Fault { peer, cause: None }));
            }
        }
        if has_met_all {
            // Whoever has opened this call has finished the earlier ones.
            self.released = pass;
        }
        let from = &mut self.moves.from;
        match in_header {
            true => form.finish(memory, call, from, beside_header),
            false => {
                let slots = Slots::of(memory, pass);
                form.finish(memory, call, from, |rank, at| slots.at(rank, at));
            }
        }
        (self.first, self.has_staged) = (pass + 1, false);
        memory.post(FINISHED, pass + 1);
        Poll::Ready(Ok(()))
    }
}
