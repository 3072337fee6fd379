//! The copies and merges of each phase of a pass.

use super::{LINE, Moves, Pass, is_sliced, reads, split};
use crate::Operation::*;
use crate::host::{At, HostCall, HostMemory};
use crate::outgrows_cache;
use core::ops::Range;

/// Joined passes are copied so many at a time. What is read twice then stays in the core's own
/// cache, and glibc keeps to its fastest copy, which it gives up for more than that cache holds.
const COPIED_TOGETHER: usize = 4;

impl Pass {
    /// Some of the passes that were taken as this one.
    #[inline]
    fn part(self, numbers: Range<usize>) -> Self {
        Self {
            number: numbers.start,
            count: numbers.len(),
            ..self
        }
    }
}

impl Moves {
    #[inline]
    pub fn stage(&self, memory: &mut impl HostMemory, call: &mut HostCall<'_>, pass: Pass) {
        if self.pushes(call, self.rank) {
            return;
        }
        for reader in self.readers() {
            let (piece, block) = self.given(call, reader, pass);
            let [before, _, after] = split(piece, &self.peers[self.rank].offered);
            for part in [before, after].into_iter().filter(|part| !part.is_empty()) {
                let slot = self.staged(call, self.rank, reader, part.start - block, pass);
                memory.copy(
                    &mut call.buffers,
                    slot,
                    self.own(part.start),
                    part.len(),
                    false,
                );
            }
            // All read the same bytes.
            if matches!(call.operation, Broadcast | AllGather) {
                break;
            }
        }
    }

    #[inline]
    pub fn work(&mut self, memory: &mut impl HostMemory, call: &mut HostCall<'_>, pass: Pass) {
        match call.operation {
            AllReduce if self.is_unsliced => {
                for worker in 0..2 {
                    self.reduce(memory, call, worker, self.slice(worker, pass), pass);
                }
            }
            AllReduce | Reduce | ReduceScatter => {
                let piece = self.piece(call, self.rank, pass);
                self.reduce(memory, call, self.rank, piece, pass);
            }
            _ => {
                let end = pass.number + pass.count;
                for number in (pass.number..end).step_by(COPIED_TOGETHER) {
                    let pass = pass.part(number..end.min(number + COPIED_TOGETHER));
                    match call.operation {
                        Broadcast => self.broadcast(memory, call, pass),
                        _ => self.copy_blocks(memory, call, pass),
                    }
                }
            }
        }
    }

    #[inline]
    fn copy_blocks(&self, memory: &mut impl HostMemory, call: &mut HostCall<'_>, pass: Pass) {
        if self.pushes(call, self.rank) {
            self.push(memory, call, pass);
        }
        let uncopied = pass.part(pass.number.max(1)..pass.number + pass.count);
        self.copy_own(memory, call, uncopied);
        for owner in self.others() {
            if reads(call, self.rank, owner) && !self.pushes(call, owner) {
                self.fetch(memory, call, owner, self.piece(call, owner, pass), pass);
            }
        }
    }

    /// Copies a window of this rank's own block to its output, in the calls that only copy blocks.
    /// The first is copied before the work, while the peers' openings are on their way.
    #[inline]
    pub fn copy_own(&self, memory: &mut impl HostMemory, call: &mut HostCall<'_>, pass: Pass) {
        let copies = matches!(call.operation, AllGather | AllToAll | Gather | Scatter);
        if copies && self.source_is_input && reads(call, self.rank, self.rank) {
            let piece = self.piece(call, self.rank, pass);
            self.fetch(memory, call, self.rank, piece, pass);
        }
    }

    /// Writes each peer's block into the pages that it has lent, and the rest into the slot.
    #[inline]
    fn push(&self, memory: &mut impl HostMemory, call: &mut HostCall<'_>, pass: Pass) {
        let (range, target) = self.delivered(call, self.rank, pass);
        let streamed = outgrows_cache(call.buffers.output.len());
        for reader in self.others() {
            let (lent, block) = (
                self.peers[reader].writable(),
                self.given(call, reader, pass).1,
            );
            for part in split(range.clone(), lent)
                .into_iter()
                .filter(|part| !part.is_empty())
            {
                let into = match lent.contains(&part.start) {
                    true => At::Peer(reader, part.start - lent.start),
                    false => self.staged(call, self.rank, reader, part.start - target, pass),
                };
                let from = self.own(block + part.start - target);
                memory.copy(&mut call.buffers, into, from, part.len(), streamed);
            }
        }
    }

    /// Copies `range` of the source of `owner` to its place in the output.
    #[inline]
    fn fetch(
        &self,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        owner: usize,
        range: Range<usize>,
        pass: Pass,
    ) {
        let (peer, streamed) = (
            &self.peers[owner],
            outgrows_cache(call.buffers.output.len()),
        );
        for part in split(range, &peer.offered) {
            if !part.is_empty() {
                let into = At::Output(peer.target + part.start - peer.block.start);
                let from = self.locate(call, owner, self.rank, part.start, pass);
                memory.copy(&mut call.buffers, into, from, part.len(), streamed);
            }
        }
    }

    /// A root that has offered its buffer must wait for the readers, so it does its share.
    #[inline]
    fn broadcast(&self, memory: &mut impl HostMemory, call: &mut HostCall<'_>, pass: Pass) {
        let window = self.piece(call, call.root, pass);
        let share = match self.peers[call.root].offered.is_empty() {
            true => 0..0,
            false => {
                let each = call.bytes.div_ceil(self.peers.len()).next_multiple_of(LINE);
                let slice = call.root * each..(call.root + 1) * each;
                split(window.clone(), &slice)[1].clone()
            }
        };
        let written = |rank: usize| split(share.clone(), self.peers[rank].writable())[1].clone();
        if self.rank != call.root {
            let [before, _, after] = split(window, &written(self.rank));
            self.fetch(memory, call, call.root, before, pass);
            return self.fetch(memory, call, call.root, after, pass);
        }
        let streamed = outgrows_cache(call.bytes);
        for (peer, range) in self.others().map(|peer| (peer, written(peer))) {
            if !range.is_empty() {
                let into = At::Peer(peer, range.start - self.peers[peer].offered.start);
                memory.copy(
                    &mut call.buffers,
                    into,
                    self.own(range.start),
                    range.len(),
                    streamed,
                );
            }
        }
    }

    /// Reduces a range of the block or slice of `worker`.
    #[inline]
    fn reduce(
        &mut self,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        worker: usize,
        Range { start: mut at, end }: Range<usize>,
        pass: Pass,
    ) {
        let Some(merge) = call.merge else { return };
        while at < end {
            // As far as every rank's bytes stay in one place.
            let (mut until, mut is_collected) = (end, false);
            self.from.clear();
            self.into.clear();
            for (rank, peer) in self.peers.iter().enumerate() {
                let from = self.locate(call, rank, worker, at, pass);
                self.from.push(from);
                if rank == self.rank {
                    if Self::wants_result(call, rank) || call.operation == ReduceScatter {
                        self.into
                            .push(At::Output(peer.target + at - peer.block.start));
                    }
                    continue;
                }
                let edges = [peer.offered.start, peer.offered.end];
                until = (edges.into_iter().filter(|&edge| edge > at)).fold(until, usize::min);
                match (
                    Self::wants_result(call, rank),
                    peer.writable().contains(&at),
                ) {
                    (true, true) => self.into.push(from),
                    (wanted, _) => is_collected |= wanted,
                }
            }
            if is_collected && !self.is_unsliced {
                let slot = self.staged(call, self.rank, self.rank, at, pass);
                self.into.push(slot);
            }
            memory.merge(&mut call.buffers, merge, &self.into, &self.from, until - at);
            at = until;
        }
    }

    /// Takes what `worker` has left in its slot for this rank.
    #[inline]
    pub fn collect(
        &self,
        memory: &mut impl HostMemory,
        call: &mut HostCall<'_>,
        worker: usize,
        pass: Pass,
    ) {
        let (range, first) = self.delivered(call, worker, pass);
        let [before, _, after] = split(range, self.peers[self.rank].writable());
        // All read one copy of a reduced slice.
        let reader = if is_sliced(call.operation) {
            worker
        } else {
            self.rank
        };
        for part in [before, after].into_iter().filter(|part| !part.is_empty()) {
            let from = self.staged(call, worker, reader, part.start - first, pass);
            memory.copy(
                &mut call.buffers,
                At::Output(part.start),
                from,
                part.len(),
                false,
            );
        }
    }
}
