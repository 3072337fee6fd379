//! Collectives among the ranks of one host, through memory that they all map.
//!
//! Each rank has a few *slots* in the host's segment, which it writes once and all others read,
//! and a *board* of words on which it says how far it has come. As many slots again are divided
//! into a *cell* for each rank, for what only that rank reads. A buffer that lies in shared
//! memory itself is *offered*: peers read its whole pages where they are, and only its ends go
//! through the slots. If it is also *lent*, peers write results straight into those pages.
//!
//! An [`Exchange`] runs the protocol over any [`HostMemory`], so the simulator, the symbolic check
//! and loom run the code that programs do. This module may change in any release.

pub mod board;
mod exchange;
mod moves;

pub use crate::kernels::{Merge, copy_raw, prefetch_for_write};
pub use board::{Board, Wait};
pub use exchange::Exchange;

use crate::fingerprint::Fingerprint;
use crate::{Call, LinkError, Operation};
use core::ops::Range;
use core::task::{Context, Poll};

/// The most ranks that share a segment.
pub const MAX_HOST_RANKS: usize = 256;
/// How many slots a rank has. More would push the program's buffers out of the core's own cache.
pub const SLOTS: usize = 4;
/// Those, and the ones that are divided into cells.
pub const ALL_SLOTS: usize = 2 * SLOTS;
/// Among more ranks, a short call takes the links, since a tree wakes fewer of them.
pub(crate) const MAX_SHORT_RANKS: usize = 16;
/// A call that moves less is short.
pub const LEAST_BYTES: usize = 8 << 10;

/// A call, or the part of one that stays within a host. Ranks are counted within the host.
pub struct HostCall<'a> {
    pub(crate) operation: Operation,
    pub(crate) size: usize,
    pub(crate) root: usize,
    pub(crate) buffers: Buffers<'a>,
    pub(crate) output_counts: Option<&'a [usize]>,
    pub(crate) input_counts: Option<&'a [usize]>,
    /// The bytes of an element, and of the buffer or of each equal block.
    pub(crate) element: usize,
    pub(crate) bytes: usize,
    pub(crate) merge: Option<Merge>,
    /// Whether the output may be lent.
    pub(crate) lent: bool,
    pub(crate) fingerprint: &'a Fingerprint,
}

impl<'a> HostCall<'a> {
    /// All of a checked `call`, in a gang of `size` on one host.
    #[inline(always)]
    pub fn whole(call: &'a mut Call<'_>, size: usize, fingerprint: &'a Fingerprint) -> Self {
        let element = call.element_size();
        Self {
            operation: call.operation,
            size,
            root: call.root,
            output_counts: call.output_counts,
            input_counts: call.input_counts,
            element,
            bytes: fingerprint.signature.count as usize * element,
            merge: (call.kernel).map(|kernel| Merge::new(kernel, element, size as u32)),
            lent: call.lent,
            fingerprint,
            buffers: Buffers {
                output: call.output,
                input: (!call.in_place).then_some(call.input),
            },
        }
    }

    /// A reduction cannot use pages that cut an element in two.
    #[inline]
    fn is_aligned(&self, at: usize) -> bool {
        self.merge.is_none() || at & (self.element - 1) == 0
    }

    #[inline]
    fn has_counts(&self) -> bool {
        self.output_counts.is_some() || self.input_counts.is_some()
    }

    /// Only then do the blocks' lengths differ from rank to rank.
    #[inline]
    fn is_uneven_all_to_all(&self) -> bool {
        self.output_counts.is_some() && self.input_counts.is_some()
    }
}

/// This rank's own buffers.
#[allow(missing_docs)]
pub struct Buffers<'a> {
    pub output: &'a mut [u8],
    pub input: Option<&'a [u8]>,
}

/// Where some bytes start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum At {
    /// In this rank's input.
    Input(usize),
    /// In this rank's output.
    Output(usize),
    /// In the pages that this peer has offered.
    Peer(usize, usize),
    /// In the slots that lie in this rank's part of the segment, one after the other.
    Slot(usize, usize),
    /// In the few bytes beside this rank's header of this number, which saves a cache miss.
    Header(usize, usize, usize),
}

/// Where the ranks' slots lie in one pass.
///
/// Each time that all have been used, two ranks trade their slots, and more ranks trade their cells
/// in pairs. So each writes the cache lines that it read last. Those are in its own cache, where
/// others would be taken back from the peer's.
#[derive(Clone, Copy)]
pub(crate) struct Slots {
    start: usize,
    /// Where those start that are divided into cells.
    cells: usize,
    is_traded: bool,
    is_pair: bool,
}

impl Slots {
    #[inline(always)]
    fn of(memory: &impl HostMemory, pass: u64) -> Self {
        let start = pass as usize % SLOTS * memory.slot_bytes();
        Self {
            start,
            cells: start + SLOTS * memory.slot_bytes(),
            is_traded: pass / SLOTS as u64 % 2 == 1,
            is_pair: memory.size() == 2,
        }
    }

    /// Byte `at` of the slot that `writer` writes.
    #[inline(always)]
    fn at(self, writer: usize, at: usize) -> At {
        let is_traded = self.is_pair && self.is_traded;
        At::Slot(writer ^ usize::from(is_traded), self.start + at)
    }

    /// Byte `at` of the cell of `len` bytes that `writer` writes for `reader`.
    ///
    /// Cells lie apart from the other slots, and alike in every call. Otherwise a rank that is in
    /// the wrong call could overwrite a broadcast, whose readers check only its root.
    #[inline(always)]
    fn cell(self, writer: usize, reader: usize, len: usize, at: usize) -> At {
        match self.is_traded {
            true => At::Slot(reader, self.cells + writer * len + at),
            false => At::Slot(writer, self.cells + reader * len + at),
        }
    }
}

/// The whole pages of a buffer that peers can map.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// Where the first lies in the owner's shared memory. It is even.
    pub position: u64,
    /// Which of the buffer's bytes they are.
    pub range: Range<usize>,
}

/// What an [`Exchange`] needs from the operating system.
pub trait HostMemory: Board {
    /// The bytes of a slot: at least 64 for each rank.
    fn slot_bytes(&self) -> usize;

    /// A call in which a rank reads less than this is short. It is at most a slot.
    fn short_bytes(&self) -> usize;

    /// Blocks shorter than this go through the slots, wherever they lie.
    fn least_offered_block(&self) -> usize;

    /// The rank in the gang of the host's rank `peer`.
    fn gang_rank(&self, peer: usize) -> usize;

    /// Offers the pages of `bytes` that are shared, if any are. With a `loan`, they are lent until
    /// [`end_loan`](Self::end_loan). To take them back before that, store the loan in the word
    /// [`board::WITHDRAWN`], fence, and put other pages in their place.
    fn offer(&mut self, bytes: &[u8], loan: Option<u64>) -> Option<Offer>;

    /// No peer will touch the lent pages again.
    fn end_loan(&mut self);

    /// Maps what `peer` has offered, for [`At::Peer`].
    fn poll_map(
        &mut self,
        cx: &mut Context<'_>,
        peer: usize,
        offer: &Offer,
    ) -> Poll<Result<(), LinkError>>;

    /// A hint that this rank will soon write the header of `pass`, and maybe these bytes of a slot.
    fn prefetch(&self, _pass: u64, _staged: Option<(At, usize)>) {}

    /// Copies `len` bytes, past the cache if `streamed`.
    fn copy(&mut self, buffers: &mut Buffers<'_>, into: At, from: At, len: usize, streamed: bool);

    /// Reduces `len` bytes at each of `from`, and stores the result at each of `into`.
    fn merge(
        &mut self,
        buffers: &mut Buffers<'_>,
        merge: Merge,
        into: &[At],
        from: &[At],
        len: usize,
    );

    /// Returns `Ready` when `wait` may be over, and otherwise arranges for `cx` to be woken.
    /// `moved` says that the call has come further since it last waited.
    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        wait: Wait,
        moved: bool,
    ) -> Poll<Result<(), LinkError>>;
}
