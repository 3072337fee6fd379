//! Memory files, and mappings of them.

#![allow(unsafe_code)]

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[inline]
pub(crate) fn page_size() -> usize {
    rustix::param::page_size()
}

/// A file that has no name, so it ends with its last user, and that can only grow, so no mapping
/// of it can raise SIGBUS.
pub(crate) fn memory_file(name: &str) -> io::Result<OwnedFd> {
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// The bytes that a peer's [`memory_file`] has, and will keep.
pub(crate) fn sealed_length(file: BorrowedFd<'_>) -> io::Result<u64> {
    match rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
        true => Ok(rustix::fs::fstat(file)?.st_size as u64),
        false => Err(io::Error::other("the peer's memory is not sealed")),
    }
}

/// Gives a [`memory_file`] zeroed pages at `position`.
pub(crate) fn allocate(file: BorrowedFd<'_>, position: u64, len: usize) -> io::Result<()> {
    // A signal undoes a whole call, so a long one might never end under a profiler.
    const PIECE: usize = 1 << 20;
    let end = position + len as u64;
    if getrlimit(Resource::Fsize)
        .current
        .is_some_and(|limit| end > limit)
    {
        return Err(io::Error::other("`ulimit -f` is too low"));
    }
    (position..end).step_by(PIECE).try_for_each(|at| {
        let len = (end - at).min(PIECE as u64);
        rustix::io::retry_on_intr(|| rustix::fs::fallocate(file, FallocateFlags::empty(), at, len))
            .inspect_err(|_| release(file, position, (at - position) as usize))
    })?;
    Ok(())
}

/// Gives pages back, in every process that maps them.
pub(crate) fn release(file: BorrowedFd<'_>, position: u64, len: usize) {
    let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let _ = rustix::fs::fallocate(file, hole, position, len as u64);
}

/// For a `buffer` that is always used whole. Passes over it then miss the TLB less often.
#[cfg(feature = "params")]
pub(crate) fn prefer_huge_pages<T>(buffer: &[T]) {
    const LEAST_BYTES: usize = 8 << 20;
    let (start, len) = (buffer.as_ptr().cast::<u8>(), size_of_val(buffer));
    if len >= LEAST_BYTES {
        let before = start.addr() % page_size();
        let first_page = start.wrapping_sub(before).cast_mut().cast();
        // SAFETY: these pages hold `buffer`, so they are mapped, and the advice changes no byte.
        let _ = unsafe { mm::madvise(first_page, before + len, Advice::LinuxHugepage) };
    }
}

/// Whole pages that can be read and written, until this is dropped.
pub(crate) struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: it only owns an address range, and gives out nothing but raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn shared(file: BorrowedFd<'_>, position: u64, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an address that is free.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                len,
                ACCESS,
                MapFlags::SHARED,
                file,
                position,
            )
        };
        Ok(Self {
            start: start?.cast(),
            len,
        })
    }

    pub fn private(len: usize) -> io::Result<Self> {
        // SAFETY: as in `shared`.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ACCESS, MapFlags::PRIVATE) };
        Ok(Self {
            start: start?.cast(),
            len,
        })
    }

    /// Keeps it out of forked children, which would keep its memory alive, and out of core dumps.
    pub fn not_inherited(self) -> io::Result<Self> {
        for advice in [Advice::LinuxDontFork, Advice::LinuxDontDump] {
            // SAFETY: this changes no byte, and a forked child never uses or drops a gang.
            unsafe { mm::madvise(self.start.cast(), self.len, advice) }?;
        }
        Ok(self)
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Puts these pages in place of those at `address`, in one step.
    ///
    /// # Safety
    ///
    /// As many bytes there belong to a mapping whose owner expects that.
    pub unsafe fn move_to(self, address: usize) -> io::Result<()> {
        let (from, to) = (self.start.cast(), ptr::without_provenance_mut(address));
        // SAFETY: the caller's promise.
        unsafe { mm::mremap_fixed(from, self.len, self.len, MremapFlags::MAYMOVE, to) }?;
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
