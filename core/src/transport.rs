//! Byte streams between ranks: what a driver needs from the outside world.

use crate::Topology;
use core::fmt;
use core::task::{Context, Poll};

/// An ordered, reliable, bounded byte stream to each other rank.
///
/// No method blocks, and none keeps a caller's pointer, so a dropped or leaked future is
/// memory-safe. A stream may hold as little as one byte, and may split its bytes anywhere.
pub trait Transport {
    /// This rank, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks, from 1 to [`MAX_RANKS`](crate::MAX_RANKS).
    fn size(&self) -> usize;

    /// Appends a prefix of `head` followed by `body` to the stream to `peer`, and returns the
    /// length of that prefix: 0 if the stream is full.
    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<usize, LinkError>;

    /// Lends the next bytes that have arrived from `peer`: none if there are none yet.
    ///
    /// `wanted` is a hint, and the result may be shorter or longer. A stream that has ended
    /// lends all that arrived before it reports [`LinkError::Closed`].
    fn peek(&mut self, peer: usize, wanted: usize) -> Result<&[u8], LinkError>;

    /// Discards the first `count` bytes that [`peek`](Self::peek) lent, and wakes a peer that
    /// waits for room.
    fn consume(&mut self, peer: usize, count: usize);

    /// Returns `Ready` when something in `interest` may be possible, and otherwise arranges for
    /// `cx` to be woken. An early `Ready` is harmless.
    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        interest: Interest,
    ) -> Poll<Result<(), LinkError>>;

    /// Moves bytes from `peer` into `into`, and returns how many. Override it if that can skip
    /// a copy.
    fn try_recv(&mut self, peer: usize, into: &mut [u8]) -> Result<usize, LinkError> {
        let arrived = self.peek(peer, into.len())?;
        let count = arrived.len().min(into.len());
        into[..count].copy_from_slice(&arrived[..count]);
        self.consume(peer, count);
        Ok(count)
    }

    /// Pushes out what was sent. True once all of it will arrive with no further call.
    fn try_flush(&mut self) -> Result<bool, LinkError> {
        Ok(true)
    }

    /// Ends every stream, so that the peers fail instead of waiting. The driver calls it when a
    /// collective fails or is dropped unfinished.
    fn abort(&mut self) {}

    /// What the links cost, for choosing algorithms. It must never change, and every rank must
    /// give the same answer.
    fn topology(&self) -> Topology<'_> {
        Topology::default()
    }

    /// How many ranks share a [segment](crate::host) of memory with this one, itself included, or
    /// zero. Calls among them then go through it. It must never change, and they must all agree.
    #[cfg(feature = "std")]
    fn segment_ranks(&self) -> usize {
        0
    }

    /// Advances `call` on the host's segment, with an [`Exchange`](crate::host::Exchange).
    #[cfg(feature = "std")]
    fn poll_segment(
        &mut self,
        _cx: &mut Context<'_>,
        _call: &mut crate::host::HostCall<'_>,
    ) -> Poll<Result<(), crate::Error>> {
        Poll::Ready(Err(crate::Error::Backend))
    }
}

/// What a driver waits for. Any one part is enough.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interest {
    /// Room in the stream to this rank.
    pub send: Option<usize>,
    /// Bytes from this rank.
    pub recv: Option<usize>,
    /// Progress of [`Transport::try_flush`].
    pub flush: bool,
}

/// Why a stream cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkError {
    /// The peer ended the stream.
    Closed,
    /// The peer broke the link's own protocol.
    Corrupt,
    /// The transport gave up waiting, or was told to.
    Aborted,
    /// The device or the operating system failed, with this code.
    Failed(i32),
}

impl fmt::Display for LinkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed => f.write_str("the peer closed it"),
            Self::Corrupt => f.write_str("the peer broke its protocol"),
            Self::Aborted => f.write_str("the wait was given up"),
            Self::Failed(code) => write!(f, "it failed with code {code}"),
        }
    }
}

impl core::error::Error for LinkError {}
