//! Which bytes a rank moves in each pass of a call. Lengths and positions count bytes.
//!
//! A pass takes the next *window* of the buffer, or of each block or slice, and has three phases:
//!
//! 1. *Stage.* A rank copies into its slot what peers will read of it, unless that is offered.
//! 2. *Work.* A rank reads what it needs of every peer. In an all_reduce and a reduce that is its
//!    own slice of the buffer. It writes the result into the lent pages of those who want it, and
//!    into its slot if some are not lent. A broadcast's root writes its slice into lent pages too.
//!    A rank that *pushes* delivers its blocks in the same way, and stages nothing.
//! 3. *Collect.* A rank copies from the slots the results that were not written for it.

mod phases;

use super::{At, HostCall, Slots};
use crate::Operation::{self, *};
use core::ops::Range;
use std::vec::Vec;

const LINE: usize = 64;
/// Receivers start on a broadcast once a pass is staged, so it takes this many if they are long enough.
const PIECES: usize = 4;
const LEAST_PIECE: usize = 8 << 10;

/// What this rank knows of one rank in the running call, itself included.
#[derive(Clone, Default)]
pub(super) struct Peer {
    /// The bytes that it has offered, of its source or if it pushes of its output, and whether it
    /// has lent them.
    pub offered: Range<usize>,
    pub lent: bool,
    /// The block of its source that this rank reads, and where that belongs in the output.
    pub block: Range<usize>,
    pub target: usize,
    /// The block of this rank's source that it reads.
    pub given: Range<usize>,
}

#[derive(Default)]
pub(super) struct Moves {
    pub peers: Vec<Peer>,
    rank: usize,
    /// What peers read of this rank: a range of its input, or else of its output.
    pub source: Range<usize>,
    pub source_is_input: bool,
    pub window: usize,
    /// Whether this rank stages in cells, each of which holds a window.
    uses_cells: bool,
    /// The longest block or slice that this rank knows of.
    pub longest: usize,
    /// Whether both of two ranks reduce both slices, which moves no more bytes than one each
    /// does, and saves a wait. It is so unless one has offered pages.
    pub is_unsliced: bool,
    pub from: Vec<At>,
    into: Vec<At>,
}

/// One pass: its number within the call, and where its slots lie.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub number: usize,
    /// How many passes are taken as this one. Only those that use no slot can be.
    pub count: usize,
    pub slots: Slots,
}

/// Whether each rank reduces a slice of the buffer for the others.
#[inline]
pub(super) fn is_sliced(operation: Operation) -> bool {
    matches!(operation, AllReduce | Reduce)
}

/// Whether each peer reads a block of its own.
#[inline]
pub(super) fn has_blocks(operation: Operation) -> bool {
    matches!(operation, ReduceScatter | AllToAll | Scatter)
}

/// Whether a rank that lends its output writes its blocks into its peers' outputs, and offers no
/// input. That saves the wait for a confirmation, and an all_gather reads its block only once.
#[inline]
pub(super) fn may_push(call: &HostCall<'_>) -> bool {
    call.operation == AllGather || call.operation == AllToAll && !call.has_counts()
}

/// Whether `reader` reads the source of `owner`.
#[inline]
pub(super) fn reads(call: &HostCall<'_>, reader: usize, owner: usize) -> bool {
    reads_in(call.operation, call.root, reader, owner)
}

#[inline(always)]
pub(super) fn reads_in(operation: Operation, root: usize, reader: usize, owner: usize) -> bool {
    match operation {
        Broadcast | Scatter => owner == root,
        Gather => reader == root,
        _ => true,
    }
}

/// The parts of `range` before `inner`, within it, and after it. Any may be empty.
#[inline]
fn split(range: Range<usize>, inner: &Range<usize>) -> [Range<usize>; 3] {
    let within = |at: usize| at.max(range.start).min(range.end);
    let (start, end) = (within(inner.start), within(inner.end));
    [range.start..start, start..end, end..range.end]
}

#[inline]
fn covers(outer: &Range<usize>, range: &Range<usize>) -> bool {
    range.is_empty() || outer.start <= range.start && range.end <= outer.end
}

impl Peer {
    #[inline]
    fn writable(&self) -> &Range<usize> {
        if self.lent { &self.offered } else { &(0..0) }
    }
}

impl Moves {
    /// Lays out `call`, with nothing offered yet.
    #[inline]
    pub fn begin(&mut self, call: &HostCall<'_>, rank: usize, size: usize, slot_bytes: usize) {
        let length = |counts: Option<&[usize]>, rank: usize| {
            counts.map_or(call.bytes, |counts| counts[rank] * call.element)
        };
        let (mut given, mut target) = (0..0, 0..0);
        self.peers.resize_with(size, Peer::default);
        (self.rank, self.longest) = (rank, 0);
        for (number, peer) in self.peers.iter_mut().enumerate() {
            given = given.end..given.end + length(call.input_counts, number);
            target = target.end..target.end + length(call.output_counts, number);
            (peer.offered, peer.lent) = (0..0, false);
            (peer.given, peer.block, peer.target) = (given.clone(), 0..target.len(), target.start);
            let own = if has_blocks(call.operation) {
                &given
            } else {
                &target
            };
            self.longest = self.longest.max(own.len());
        }
        let (own, input) = (self.peers[rank].clone(), call.buffers.input);
        for peer in &mut self.peers {
            match call.operation {
                AllGather | Gather => {}
                // Where an uneven block starts is for its owner to say.
                AllToAll => peer.block = own.given.start..own.given.start + peer.block.len(),
                ReduceScatter | Scatter => {
                    peer.block = own.given.clone();
                    peer.target = if input.is_some() { 0 } else { own.given.start };
                }
                _ => peer.target = 0,
            }
        }
        self.source_is_input = input.is_some();
        self.source = match (input, call.operation) {
            (Some(input), _) => 0..input.len(),
            (None, AllGather) => self.own_block(),
            (None, _) => 0..call.buffers.output.len(),
        };
        self.uses_cells = size > 2
            && matches!(
                call.operation,
                AllReduce | Reduce | ReduceScatter | AllToAll
            );
        let window = match call.operation {
            Broadcast => (call.bytes / PIECES).max(LEAST_PIECE).min(slot_bytes),
            operation if has_blocks(operation) => {
                slot_bytes / (size - usize::from(!self.uses_cells))
            }
            operation if is_sliced(operation) => {
                self.longest = call.bytes.div_ceil(size).next_multiple_of(LINE);
                slot_bytes / size
            }
            _ => slot_bytes,
        };
        self.window = window - window % LINE;
    }

    /// A root that has offered pages stages little, so short passes would gain its readers nothing.
    /// Returns the passes of such a broadcast.
    #[inline]
    pub fn widen(&mut self, slot_bytes: usize) -> usize {
        self.window = slot_bytes - slot_bytes % LINE;
        self.passes()
    }

    #[inline]
    pub fn passes(&self) -> usize {
        self.longest.div_ceil(self.window).max(1)
    }

    /// This rank's block in the output of an all_gather.
    #[inline]
    pub fn own_block(&self) -> Range<usize> {
        let own = &self.peers[self.rank];
        own.target..own.target + own.block.len()
    }

    #[inline]
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.peers.len()).chain(0..self.rank)
    }

    #[inline]
    fn window(&self, block: &Range<usize>, pass: Pass) -> Range<usize> {
        let start = (block.start + pass.number * self.window).min(block.end);
        start..(start + pass.count * self.window).min(block.end)
    }

    /// The window of the slice of `rank`. Slices start on cache lines of their own, and are not
    /// interleaved, since a core's prefetcher would take the lines that another is writing.
    #[inline]
    fn slice(&self, rank: usize, pass: Pass) -> Range<usize> {
        let edge = |rank: usize| (rank * self.longest).min(self.peers[self.rank].block.end);
        self.window(&(edge(rank)..edge(rank + 1)), pass)
    }

    /// Those for whom this rank stages. In an unsliced call the peer reads this rank's slice too.
    #[inline]
    fn readers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.peers.len()).chain(0..self.rank + usize::from(self.is_unsliced))
    }

    /// What this rank reads of `owner`.
    #[inline]
    fn piece(&self, call: &HostCall<'_>, owner: usize, pass: Pass) -> Range<usize> {
        match is_sliced(call.operation) {
            true => self.slice(self.rank, pass),
            false => self.window(&self.peers[owner].block, pass),
        }
    }

    /// Where `owner` stages the byte that is `offset` into the block for `reader`.
    #[inline]
    fn staged(
        &self,
        call: &HostCall<'_>,
        owner: usize,
        reader: usize,
        offset: usize,
        pass: Pass,
    ) -> At {
        let (before, offset) = match call.operation {
            operation if has_blocks(operation) => (reader - usize::from(reader > owner), offset),
            operation if is_sliced(operation) => (reader, offset - reader * self.longest),
            _ => (0, offset),
        };
        let at = offset - pass.number * self.window;
        match self.uses_cells {
            true => pass.slots.cell(owner, reader, self.window, at),
            false => pass.slots.at(owner, before * self.window + at),
        }
    }

    /// Where this rank finds byte `at` of the source of `owner`, in the part for `reader`.
    #[inline]
    fn locate(
        &self,
        call: &HostCall<'_>,
        owner: usize,
        reader: usize,
        at: usize,
        pass: Pass,
    ) -> At {
        let peer = &self.peers[owner];
        if owner == self.rank {
            self.own(at)
        } else if peer.offered.contains(&at) {
            At::Peer(owner, at - peer.offered.start)
        } else {
            self.staged(call, owner, reader, at - peer.block.start, pass)
        }
    }

    #[inline]
    fn own(&self, at: usize) -> At {
        match self.source_is_input {
            true => At::Input(self.source.start + at),
            false => At::Output(self.source.start + at),
        }
    }

    /// What `reader` reads of this rank's source, and where its block starts.
    #[inline]
    fn given(&self, call: &HostCall<'_>, reader: usize, pass: Pass) -> (Range<usize>, usize) {
        let block = &self.peers[reader].given;
        match call.operation {
            _ if !reads(call, reader, self.rank) => (0..0, 0),
            operation if is_sliced(operation) => (self.slice(reader, pass), 0),
            operation if has_blocks(operation) => (self.window(block, pass), block.start),
            _ => (self.window(&self.peers[self.rank].block, pass), 0),
        }
    }

    #[inline]
    fn pushes(&self, call: &HostCall<'_>, rank: usize) -> bool {
        self.peers[rank].lent && may_push(call)
    }

    /// Whether some peer reads what this rank has not offered.
    #[inline]
    pub fn stages(&self, call: &HostCall<'_>, pass: Pass) -> bool {
        let offered = &self.peers[self.rank].offered;
        !self.pushes(call, self.rank)
            && (self.readers()).any(|reader| !covers(offered, &self.given(call, reader, pass).0))
    }

    /// Whether the work reads the slot of `owner`.
    #[inline]
    pub fn needs_staged(&self, call: &HostCall<'_>, owner: usize, pass: Pass) -> bool {
        self.is_unsliced
            || reads(call, self.rank, owner)
                && !self.pushes(call, owner)
                && !covers(&self.peers[owner].offered, &self.piece(call, owner, pass))
    }

    #[inline]
    fn wants_result(call: &HostCall<'_>, rank: usize) -> bool {
        call.operation == AllReduce || call.operation == Reduce && rank == call.root
    }

    /// What `worker` delivers to an output, and where the first such byte of the call lies there.
    #[inline]
    fn delivered(&self, call: &HostCall<'_>, worker: usize, pass: Pass) -> (Range<usize>, usize) {
        let Peer { target, block, .. } = &self.peers[worker];
        match is_sliced(call.operation) {
            true => (self.slice(worker, pass), 0),
            false => (self.window(&(*target..target + block.len()), pass), *target),
        }
    }

    /// Whether `rank` takes some of the result of `worker` from its slot.
    #[inline]
    pub fn collects(&self, call: &HostCall<'_>, rank: usize, worker: usize, pass: Pass) -> bool {
        (!self.is_unsliced && Self::wants_result(call, rank) || self.pushes(call, worker))
            && !covers(
                self.peers[rank].writable(),
                &self.delivered(call, worker, pass).0,
            )
    }

    /// Whether this rank's part in `pass` lies wholly in offered pages.
    #[inline]
    pub fn is_direct(&self, call: &HostCall<'_>, pass: Pass) -> bool {
        let uses_slot = |peer| {
            self.needs_staged(call, peer, pass)
                || self.collects(call, peer, self.rank, pass)
                || self.collects(call, self.rank, peer, pass)
        };
        !self.others().any(uses_slot) && !self.stages(call, pass)
    }
}
