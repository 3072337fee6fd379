//! A transport between tasks, threads or cores that share an address space.
//!
//! ```
//! use rallier_core::memory::{MemoryNetwork, raw::NoopRawMutex};
//! use rallier_core::{Collective, Driver};
//!
//! let mut storage = [0; 768];
//! let network = MemoryNetwork::<NoopRawMutex>::new(4, &mut storage)?;
//! // One for each task.
//! let driver = Driver::new(network.transport(2)?, [0; 64]);
//! assert_eq!((driver.rank(), driver.size()), (2, 4));
//! # Ok::<(), rallier_core::memory::SetupError>(())
//! ```

use core::cell::RefCell;
use core::fmt;
use core::task::{Context, Poll};

use embassy_sync::blocking_mutex::Mutex;
/// The locks that a [`MemoryNetwork`] can use, from `embassy-sync`.
pub use embassy_sync::blocking_mutex::raw;
use embassy_sync::waitqueue::WakerRegistration;
use heapless::Vec;

use self::raw::RawMutex;
use crate::ring::Ring;
use crate::{Interest, LinkCost, LinkError, Topology, Transport};

/// The most ranks that a [`MemoryNetwork`] joins.
pub const MAX_RANKS: usize = 16;
/// The most bytes that `peek` copies out from under the lock.
const WINDOW: usize = 64;

/// A bounded stream from each rank to each other, in storage that the caller owns.
///
/// `M` is the lock: `NoopRawMutex` for tasks of one executor, and `CriticalSectionRawMutex` for
/// threads, interrupts or cores.
pub struct MemoryNetwork<'s, M: RawMutex> {
    size: usize,
    streams: Mutex<M, RefCell<Streams<'s>>>,
}

struct Streams<'s> {
    storage: &'s mut [u8],
    /// The bytes of one ring.
    capacity: usize,
    rings: Vec<Ring, { MAX_RANKS * (MAX_RANKS - 1) }>,
    ranks: Vec<RankState, MAX_RANKS>,
}

#[derive(Default)]
struct RankState {
    waker: WakerRegistration,
    taken: bool,
    ended: bool,
}

impl<'s, M: RawMutex> MemoryNetwork<'s, M> {
    /// Divides `storage` among the `size * (size - 1)` streams. A byte for each is enough, and
    /// each uses at most 65,535.
    pub fn new(size: usize, storage: &'s mut [u8]) -> Result<Self, SetupError> {
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(SetupError::Size { size });
        }
        let (given, needed) = (storage.len(), size * (size - 1));
        if given < needed {
            return Err(SetupError::Storage { given, needed });
        }
        let streams = Streams {
            storage,
            capacity: (given / needed.max(1)).min(u16::MAX.into()),
            rings: (0..needed).map(|_| Ring::default()).collect(),
            ranks: (0..size).map(|_| RankState::default()).collect(),
        };
        Ok(Self {
            size,
            streams: Mutex::new(RefCell::new(streams)),
        })
    }

    /// The transport of `rank`, which is handed out once.
    pub fn transport(&self, rank: usize) -> Result<MemoryTransport<'_, 's, M>, SetupError> {
        let take = |state: &mut RankState| core::mem::replace(&mut state.taken, true);
        match self.with(|streams| streams.ranks.get_mut(rank).map(take)) {
            None => Err(SetupError::Rank {
                rank,
                size: self.size,
            }),
            Some(true) => Err(SetupError::Taken { rank }),
            Some(false) => Ok(MemoryTransport {
                network: self,
                rank,
                window: [0; WINDOW],
            }),
        }
    }

    fn with<R>(&self, f: impl FnOnce(&mut Streams<'s>) -> R) -> R {
        self.streams.lock(|streams| f(&mut streams.borrow_mut()))
    }
}

impl Streams<'_> {
    fn ring(&mut self, from: usize, to: usize) -> (&mut Ring, &mut [u8]) {
        let size = self.ranks.len();
        assert!(from != to && from.max(to) < size, "there is no such stream");
        let index = from * (size - 1) + to - usize::from(to > from);
        (
            &mut self.rings[index],
            &mut self.storage[index * self.capacity..][..self.capacity],
        )
    }

    fn write(&mut self, from: usize, to: usize, bytes: &[u8]) -> usize {
        let (ring, space) = self.ring(from, to);
        let count = ring.push(space, bytes);
        if count > 0 {
            self.ranks[to].waker.wake();
        }
        count
    }

    /// Copies arrived bytes, as far as the end of the ring, and leaves them there.
    fn read(&mut self, from: usize, to: usize, into: &mut [u8]) -> Result<usize, LinkError> {
        let ended = self.has_ended(from, to);
        let (ring, space) = self.ring(from, to);
        if ring.len() == 0 && ended {
            return Err(LinkError::Closed);
        }
        Ok(ring.copy(space, 0, into))
    }

    fn discard(&mut self, from: usize, to: usize, count: usize) {
        let (ring, space) = self.ring(from, to);
        ring.discard(space, count);
        if count > 0 {
            self.ranks[from].waker.wake();
        }
    }

    fn has_ended(&self, a: usize, b: usize) -> bool {
        self.ranks[a].ended || self.ranks[b].ended
    }

    fn end(&mut self, rank: usize) {
        self.ranks[rank].ended = true;
        self.ranks.iter_mut().for_each(|state| state.waker.wake());
    }
}

/// One rank's end of a [`MemoryNetwork`]. Dropping it ends its streams.
pub struct MemoryTransport<'n, 's, M: RawMutex> {
    network: &'n MemoryNetwork<'s, M>,
    rank: usize,
    window: [u8; WINDOW],
}

impl<M: RawMutex> Transport for MemoryTransport<'_, '_, M> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.network.size
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        self.network
            .with(|streams| match streams.has_ended(self.rank, peer) {
                true => Err(LinkError::Closed),
                // If the head does not fit, the ring is full, and takes none of the body.
                false => {
                    Ok(streams.write(self.rank, peer, head) + streams.write(self.rank, peer, body))
                }
            })
    }

    fn peek(&mut self, peer: usize, _wanted: usize) -> Result<&[u8], LinkError> {
        let count = self
            .network
            .with(|streams| streams.read(peer, self.rank, &mut self.window))?;
        Ok(&self.window[..count])
    }

    fn consume(&mut self, peer: usize, count: usize) {
        self.network
            .with(|streams| streams.discard(peer, self.rank, count));
    }

    fn try_recv(&mut self, peer: usize, into: &mut [u8]) -> Result<usize, LinkError> {
        self.network.with(|streams| {
            let count = streams.read(peer, self.rank, into)?;
            streams.discard(peer, self.rank, count);
            Ok(count)
        })
    }

    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        interest: Interest,
    ) -> Poll<Result<(), LinkError>> {
        let rank = self.rank;
        self.network.with(|streams| {
            let full = streams.capacity;
            let mut is_ready = |from, to, blocked_at: usize| {
                streams.has_ended(from, to) || streams.ring(from, to).0.len() != blocked_at
            };
            if interest.send.is_some_and(|peer| is_ready(rank, peer, full))
                || interest.recv.is_some_and(|peer| is_ready(peer, rank, 0))
            {
                return Poll::Ready(Ok(()));
            }
            streams.ranks[rank].waker.register(cx.waker());
            Poll::Pending
        })
    }

    fn abort(&mut self) {
        self.network.with(|streams| streams.end(self.rank));
    }

    fn topology(&self) -> Topology<'_> {
        // Only the ratio matters: a message costs about as much as copying a few hundred bytes.
        Topology::uniform(LinkCost::new(200.0, 1.0, 0.0))
    }
}

impl<M: RawMutex> Drop for MemoryTransport<'_, '_, M> {
    fn drop(&mut self) {
        self.abort();
    }
}

/// Why a [`MemoryNetwork`] or one of its transports could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum SetupError {
    /// The size is 0, or above [`MAX_RANKS`].
    Size { size: usize },
    /// The storage has less than a byte for each stream.
    Storage { given: usize, needed: usize },
    /// The rank is not below the size.
    Rank { rank: usize, size: usize },
    /// The rank's transport was handed out before.
    Taken { rank: usize },
}

impl fmt::Display for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Size { size } => write!(
                f,
                "a memory network joins 1 to {MAX_RANKS} ranks, not {size}"
            ),
            Self::Storage { given, needed } => {
                write!(
                    f,
                    "the storage has {given} bytes, but needs {needed}: one for each stream"
                )
            }
            Self::Rank { rank, size } => {
                write!(f, "rank {rank} is out of range: it must be below {size}")
            }
            Self::Taken { rank } => write!(f, "the transport of rank {rank} was handed out before"),
        }
    }
}

impl core::error::Error for SetupError {}
