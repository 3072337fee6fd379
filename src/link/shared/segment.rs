//! A gang's segment on one host: a board and some slots for each rank, however many peers it has.

#![allow(unsafe_code)]

use crate::health::Members;
use crate::net::Offer;
use crate::sys::mapping::{self, Mapping};
use crate::sys::{process::Private, random::random};
use rallier_core::host::board::{
    self, DOORBELL, HEADER_PAYLOAD, WITHDRAWN, WORDS, header, header_payload,
};
use rallier_core::host::{ALL_SLOTS, At, Board, MAX_HOST_RANKS, prefetch_for_write};
use smol::Async;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::task::Context;

const BOARD_BYTES: usize = WORDS * 8;
const RANK_BYTES: usize = BOARD_BYTES + ALL_SLOTS * Segment::SLOT_BYTES;

const MOST_PREFETCHED: usize = 2048;

/// The members of a gang on this host.
#[derive(Clone)]
pub(crate) struct HostRanks {
    /// Their ranks in the gang, in order. The first makes the segment.
    pub ranks: Vec<usize>,
    /// This one's place among them.
    pub own: usize,
}

impl HostRanks {
    /// None unless there are several, and all prefer the same backend, which allows it.
    pub fn of(gang: &Members) -> Option<Self> {
        let own = gang.member(gang.rank)?;
        let is_near = |&rank: &usize| {
            gang.member(rank)
                .is_some_and(|it| it.contact.host == own.contact.host)
        };
        let ranks: Vec<_> = (0..gang.size()).filter(is_near).collect();
        let first = |rank| gang.member(rank)?.backends.first();
        let name = &own.backends.first()?.name;
        let shares = |it: &Offer| it.allows_segment && it.name == *name;
        let all_share = ranks.iter().all(|&rank| first(rank).is_some_and(shares));
        let own = ranks.binary_search(&gang.rank).ok()?;
        (all_share && (2..=MAX_HOST_RANKS).contains(&ranks.len())).then_some(Self { ranks, own })
    }
}

pub(crate) struct Segment {
    memory: Mapping,
    rank: usize,
    size: usize,
    _private: Private,
    /// Peers send it a byte to wake this rank. Anybody else could only wake it too.
    doorbell: Async<UnixDatagram>,
}

fn address(doorbell: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name([*b"rallier-", doorbell.to_le_bytes()].as_flattened())
}

/// Whether `len` bytes from `at` lie within `room`.
#[inline(always)]
pub(crate) fn fits(at: usize, len: usize, room: usize) -> bool {
    len <= room && at <= room - len
}

impl Segment {
    pub const SLOT_BYTES: usize = 64 << 10;

    /// The memory for `size` ranks. It outlives its maker, so a rank that has sent may leave.
    pub(in crate::link) fn create(size: usize) -> io::Result<OwnedFd> {
        let file = mapping::memory_file("rallier-segment")?;
        mapping::allocate(file.as_fd(), 0, size * RANK_BYTES)?;
        Ok(file)
    }

    /// Maps `file`, and tells the others that this rank has.
    pub(super) fn join(file: BorrowedFd<'_>, host: &HostRanks) -> io::Result<Self> {
        let (rank, size) = (host.own, host.ranks.len());
        if mapping::sealed_length(file)? != (size * RANK_BYTES) as u64 {
            return Err(io::Error::other("the host's segment has another layout"));
        }
        let number = u128::from_le_bytes(random()?) as u64 | 1;
        let doorbell = Async::new(UnixDatagram::bind_addr(&address(number)?)?)?;
        let segment = Self {
            memory: Mapping::shared(file, 0, size * RANK_BYTES)?.not_inherited()?,
            rank,
            size,
            _private: Private::new(doorbell.as_fd()),
            doorbell,
        };
        segment.view().post(DOORBELL, number);
        Ok(segment)
    }

    #[inline(always)]
    pub fn view(&self) -> View<'_> {
        let start = self.memory.start();
        View {
            segment: self,
            start,
            own: start.wrapping_add(self.rank * RANK_BYTES),
            rank: self.rank,
            size: self.size,
        }
    }

    /// Tells the peers that what they read of the loan `number` from now on does not count.
    pub(super) fn withdraw(&self, number: u64) {
        self.view().store(WITHDRAWN, number, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    #[cold]
    fn wake_sleepers(&self) {
        board::wake_sleepers(&self.view());
    }

    /// Has `cx` woken by the next ring of the doorbell. False if there has been one.
    pub fn listen(&self, cx: &mut Context<'_>) -> bool {
        while self.doorbell.get_ref().recv(&mut [0]).is_ok() {}
        self.doorbell.poll_readable(cx).is_pending()
    }
}

/// The addresses in a segment. As a copy it can stay in registers, where the segment's own fields
/// would be read again after every atomic access.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    segment: &'a Segment,
    start: *mut u8,
    own: *mut u8,
    rank: usize,
    size: usize,
}

impl View<'_> {
    /// Where the board and the slots of `rank` start.
    #[inline(always)]
    fn part(&self, rank: usize) -> *mut u8 {
        assert!(rank < self.size);
        self.start.wrapping_add(rank * RANK_BYTES)
    }

    /// `N` words of the board of `rank`, or of this rank's.
    #[inline(always)]
    fn words<const N: usize>(&self, rank: Option<usize>, word: usize) -> &[AtomicU64; N] {
        assert!(word <= WORDS - N);
        let board = rank.map_or(self.own, |rank| self.part(rank));
        // SAFETY: the words are aligned and inside the mapping, which outlives the reference. All
        // ranks touch them only atomically, unless they are a payload, which has a slot to itself.
        unsafe { &*board.add(word * 8).cast() }
    }

    /// Starts to take back the lines that `pass` will write. If peers have read them,
    /// writing one would wait for their cores.
    #[inline(always)]
    pub fn prefetch(&self, pass: u64, staged: Option<(At, usize)>) {
        prefetch_for_write(self.own.wrapping_add(header(pass) * 8));
        if let Some((At::Slot(rank, at), len @ ..=MOST_PREFETCHED)) = staged {
            let slot = self.slots(rank, at, len);
            (0..len.div_ceil(64)).for_each(|line| prefetch_for_write(slot.wrapping_add(64 * line)));
        }
    }

    /// Where `len` bytes start, `at` bytes into the slots of `rank`.
    #[inline(always)]
    pub fn slots(&self, rank: usize, at: usize, len: usize) -> *mut u8 {
        assert!(fits(at, len, ALL_SLOTS * Segment::SLOT_BYTES));
        self.part(rank).wrapping_add(BOARD_BYTES + at)
    }

    /// The same, for the bytes that lie beside the header of `slot`.
    #[inline(always)]
    pub fn header(&self, rank: usize, slot: usize, at: usize, len: usize) -> *mut u8 {
        assert!(fits(at, len, HEADER_PAYLOAD));
        self.part(rank).wrapping_add(header_payload(slot) * 8 + at)
    }
}

impl Board for View<'_> {
    #[inline]
    fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    fn size(&self) -> usize {
        self.size
    }

    #[inline]
    fn load(&self, rank: usize, word: usize, order: Ordering) -> u64 {
        self.words::<1>(Some(rank), word)[0].load(order)
    }

    #[inline(always)]
    fn load_all<const N: usize>(&self, rank: usize, word: usize) -> [u64; N] {
        let words = self.words::<N>(Some(rank), word);
        std::array::from_fn(|index| words[index].load(Ordering::Relaxed))
    }

    #[inline(always)]
    fn store_all<const N: usize>(&self, word: usize, values: [u64; N]) {
        for (word, value) in self.words::<N>(None, word).iter().zip(values) {
            word.store(value, Ordering::Relaxed);
        }
    }

    #[inline]
    fn own(&self, word: usize) -> u64 {
        self.words::<1>(None, word)[0].load(Ordering::Relaxed)
    }

    #[inline]
    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.words::<1>(None, word)[0].store(value, order);
    }

    fn take(&self, word: usize) -> u64 {
        self.words::<1>(None, word)[0].swap(0, Ordering::Acquire)
    }

    fn fetch_or(&self, rank: usize, word: usize, bits: u64) {
        self.words::<1>(Some(rank), word)[0].fetch_or(bits, Ordering::Release);
    }

    #[inline]
    fn fence(&self, order: Ordering) {
        fence(order);
    }

    fn wake(&self, peer: usize) {
        // A full socket will wake the peer anyway, and so would its next tick.
        let address = address(self.load(peer, DOORBELL, Ordering::Relaxed));
        let doorbell = self.segment.doorbell.get_ref();
        let _ = address.and_then(|address| doorbell.send_to_addr(&[0], &address));
    }

    #[inline(always)]
    fn wake_sleepers(&self) {
        self.segment.wake_sleepers();
    }
}
