//! The two rings of a link, in one sealed `memfd`.

#![allow(unsafe_code)]

use crate::ring::{LINE, Shared, Word};
use memmap2::{MmapOptions, MmapRaw};
use rallier_core::Stores;
use rustix::fs::{MemfdFlags, SealFlags};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering, fence};

/// The first page of a ring holds its credit and flags, far enough apart not to be prefetched
/// together.
const PAGE: usize = 4096;
const APART: usize = 4 * LINE;
const FRAMES: usize = Mapped::CELLS * LINE + Mapped::DATA;
/// Rounded so that the second ring can be mapped alone, whatever the page size.
const RING: usize = (PAGE + FRAMES).next_multiple_of(64 << 10);

/// Makes the memory of a link. It has no name, so it ends with its last user.
pub(crate) fn create() -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let memory = rustix::fs::memfd_create("rallier", flags)?;
    rustix::fs::ftruncate(&memory, 2 * RING as u64)?;
    rustix::fs::fcntl_add_seals(
        &memory,
        SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
    )?;
    Ok(memory)
}

/// One ring, mapped.
pub(crate) struct Mapped {
    map: MmapRaw,
    stores: Stores,
}

impl Mapped {
    /// Maps the first or the second ring of `memory`.
    pub fn new(memory: &OwnedFd, second: bool) -> io::Result<Self> {
        // Touching a page that is not there would raise SIGBUS.
        let sealed = rustix::fs::fcntl_get_seals(memory)?.contains(SealFlags::SHRINK);
        if !sealed || rustix::fs::fstat(memory)?.st_size as u64 != 2 * RING as u64 {
            return Err(io::Error::other(
                "the peer's shared memory has another layout",
            ));
        }
        let offset = if second { RING as u64 } else { 0 };
        MmapOptions::new()
            .offset(offset)
            .len(RING)
            .map_raw(memory)
            .map(|map| Self {
                map,
                stores: Stores::default(),
            })
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        let offset = match word {
            Word::Stamp(cell) => PAGE + cell % Self::CELLS * LINE,
            Word::Credit => 0,
            Word::ReaderAsleep => APART,
            Word::WriterAsleep => 2 * APART,
        };
        // SAFETY: the offset is aligned and inside the mapping, which outlives the reference.
        // Both ends touch these words only atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    #[inline]
    fn bytes(&self, at: usize, len: usize) -> *mut u8 {
        assert!(
            at <= FRAMES && len <= FRAMES - at,
            "a frame lies inside its ring"
        );
        self.map.as_mut_ptr().wrapping_add(PAGE + at)
    }
}

impl Shared for Mapped {
    const CELLS: usize = 512;
    // Both ends' caches hold a ring of this size.
    const DATA: usize = 512 << 10;
    const PIECE: usize = 64 << 10;

    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    #[inline]
    fn write(&mut self, at: usize, bytes: &[u8]) {
        // SAFETY: the range is inside the mapping. The ring writes only where the reader has
        // given credit, so nobody else refers to it.
        let into =
            unsafe { std::slice::from_raw_parts_mut(self.bytes(at, bytes.len()), bytes.len()) };
        self.stores.copy(into, bytes);
    }

    #[inline]
    fn read(&self, at: usize, len: usize) -> &[u8] {
        // SAFETY: the range is inside the mapping. The ring reads only published frames, which
        // the writer leaves alone until `consume`, and that needs this borrow to have ended.
        unsafe { std::slice::from_raw_parts(self.bytes(at, len), len) }
    }
}
