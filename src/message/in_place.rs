//! Long messages that the receiver reads straight from the sender's shared buffer.
//!
//! The announcement comes with an offer of the message's whole pages. The receiver copies those,
//! and says so. The sender answers from a later poll, which shows that it still holds the buffer,
//! and sends the ends. A receiver that cannot map the pages grants the message as any other.
//! If the sender is still making the message, it says how far it has got, and the receiver follows.

use crate::link::LinkTable;
use crate::link::shared::{PeerMemory, arena};
use crate::sys::mapping::page_size;
use rallier_core::host::Offer;
use std::task::{Context, Poll, Waker};

/// About the most that one poll copies, so that other tasks get a turn.
const BYTES_PER_POLL: usize = 4 << 20;

/// Whether the rest of a message of `bytes` is short enough to be stored while it arrives.
fn leaves_only_ends(offer: &Offer, bytes: usize) -> bool {
    offer.range.end <= bytes && bytes - offer.range.len() < 2 * page_size()
}

/// The pages of `payload` that the gang's rank `peer` could map.
pub(super) fn offer(links: &LinkTable, peer: usize, payload: &[u8]) -> Option<Offer> {
    let host = |rank| Some(links.members.member(rank)?.contact.host);
    arena::offer(payload, None)
        .filter(|offer| leaves_only_ends(offer, payload.len()))
        .filter(|_| host(peer).is_some_and(|theirs| Some(theirs) == host(links.members.rank)))
}

/// An offer, as its receiver takes it.
pub(super) struct Reading {
    pub offer: Offer,
    copied: usize,
    /// How many bytes of the message have their values.
    pub made: usize,
    pub is_confirmed: bool,
}

impl Reading {
    pub fn new(offer: Offer) -> Self {
        Self {
            offer,
            copied: 0,
            made: usize::MAX,
            is_confirmed: false,
        }
    }

    pub fn is_copied(&self) -> bool {
        self.copied == self.offer.range.len()
    }

    /// Copies some more into `buffer`, and returns how much. `None` if the pages cannot be read
    /// now: the first message from a peer only sends for its memory.
    pub fn copy(
        &mut self,
        (memory, links, peer): (&mut PeerMemory, &LinkTable, usize),
        buffer: &mut [u8],
        streamed: bool,
    ) -> Option<usize> {
        let (Offer { position, range }, cx) =
            (&self.offer, &mut Context::from_waker(Waker::noop()));
        let is_mapped = leaves_only_ends(&self.offer, buffer.len())
            && matches!(
                memory.poll_map(cx, (links, peer), *position, range.len()),
                Poll::Ready(Ok(()))
            );
        let rest = &mut buffer.get_mut(range.clone()).filter(|_| is_mapped)?[self.copied..];
        let made = self.made.saturating_sub(range.start + self.copied);
        let count = rest.len().min(made).min(BYTES_PER_POLL);
        memory.read(self.copied, &mut rest[..count], streamed);
        self.copied += count;
        Some(count)
    }

    /// Puts the `ends` around what was copied. False if they are not all there.
    pub fn finish(&self, ends: &[u8], buffer: &mut [u8]) -> bool {
        let range = &self.offer.range;
        let is_whole = self.is_confirmed && ends.len() + range.len() == buffer.len();
        if is_whole {
            let (before, after) = ends.split_at(range.start);
            buffer[..range.start].copy_from_slice(before);
            buffer[range.end..].copy_from_slice(after);
        }
        is_whole
    }
}
