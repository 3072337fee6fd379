//! This process's shared memory: one file, which peers map, so any number of buffers take one
//! descriptor. Pages whose loan was ended early are never used again, so a late write cannot
//! reach a new buffer. Other places are, so that the file and the peers' mappings do not grow.

#![allow(unsafe_code)]

use super::Segment;
use super::fork::{self, Snapshots};
use crate::sys::mapping::{self, Mapping, page_size};
use crate::sys::{lock, memory};
use rallier_core::host::Offer;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// Reading how much memory is free takes as long as allocating this much.
const CHECKED_BYTES: usize = 1 << 20;
/// Buffers that lie a round distance apart evict each other from some processors' caches.
const STAGGER_PAGES: usize = 37;

pub(super) static ARENA: Mutex<Arena> = Mutex::new(Arena::new());
/// Spares programs that have no shared buffer the lock.
static IS_USED: AtomicBool = AtomicBool::new(false);

pub(super) struct Arena {
    file: Option<Arc<OwnedFd>>,
    end: u64,
    /// Places that can be used again, by the power of two that they hold.
    vacant: BTreeMap<usize, Vec<u64>>,
    /// By address. A buffer has one, until pages of it are replaced.
    pub extents: BTreeMap<usize, Extent>,
    loans: Vec<Loan>,
    pub snapshots: Snapshots,
}

/// Consecutive pages of a buffer, which are consecutive in the file too.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub len: usize,
    position: u64,
}

/// Pages that the peers on a segment may write. A segment has one call at a time.
struct Loan {
    pages: Range<usize>,
    segment: Arc<Segment>,
    number: u64,
}

impl Arena {
    pub const fn new() -> Self {
        Self {
            file: None,
            end: 0,
            vacant: BTreeMap::new(),
            extents: BTreeMap::new(),
            loans: Vec::new(),
            snapshots: Snapshots::new(),
        }
    }

    /// Leaves the file and the loans to the parent of a fork.
    pub fn start_anew(&mut self) {
        // Their segments are not mapped here.
        std::mem::forget(std::mem::take(&mut self.loans));
        *self = Self::new();
    }

    /// The file, and a place in it for `len` bytes.
    fn reserve(&mut self, len: usize) -> io::Result<(Arc<OwnedFd>, u64)> {
        let file = match &self.file {
            Some(file) => file,
            None => (self.file).insert(Arc::new(mapping::memory_file("rallier-buffers")?)),
        };
        let room = len.next_power_of_two();
        let position = (self.vacant.get_mut(&room).and_then(Vec::pop)).unwrap_or_else(|| {
            let end = self.end + (room + STAGGER_PAGES * page_size()) as u64;
            std::mem::replace(&mut self.end, end)
        });
        Ok((file.clone(), position))
    }

    fn vacate(&mut self, Extent { len, position }: Extent) {
        let room = len.next_power_of_two();
        self.vacant.entry(room).or_default().push(position);
    }

    /// Takes `pages` out of the extents, and gives their memory back.
    fn release(&mut self, pages: Range<usize>) {
        self.snapshots.clear();
        while let Some((&start, &extent)) = self.extents.range(..pages.end).next_back()
            && start + extent.len > pages.start
        {
            let part = |range: Range<usize>| Extent {
                len: range.len(),
                position: extent.position + (range.start - start) as u64,
            };
            let end = start + extent.len;
            let gone = part(start.max(pages.start)..end.min(pages.end));
            if let Some(file) = &self.file {
                mapping::release(file.as_fd(), gone.position, gone.len);
            }
            self.extents.remove(&start);
            for rest in [start..pages.start, pages.end..end] {
                if !rest.is_empty() {
                    self.extents.insert(rest.start, part(rest));
                }
            }
        }
    }

    /// Ends the loans that `is_due` picks, though a peer may still write: it will hit the old pages.
    fn withdraw(&mut self, is_due: impl Fn(&Loan) -> bool, keep_bytes: bool) {
        while let Some(index) = self.loans.iter().position(&is_due) {
            let Loan {
                pages,
                segment,
                number,
            } = self.loans.swap_remove(index);
            segment.withdraw(number);
            if keep_bytes && let Err(error) = self.replace(pages) {
                // The program is about to use memory that another process may be writing.
                eprintln!("rallier: cannot take back the pages of a failed call: {error}");
                std::process::abort();
            }
        }
    }

    fn replace(&mut self, pages: Range<usize>) -> io::Result<()> {
        let len = pages.len();
        let shared = (self.reserve(len))
            .and_then(|(file, position)| Ok((map_new(&file, position, len)?, Some(position))));
        // Private pages are as right, and only slower in later calls.
        let (fresh, position) = shared.or_else(|_| Mapping::private(len).map(|new| (new, None)))?;
        // SAFETY: the pages were lent, so they are mapped, and the program is not using them.
        unsafe {
            let old = std::ptr::with_exposed_provenance(pages.start);
            fresh.start().copy_from_nonoverlapping(old, len);
            fresh.move_to(pages.start)?;
        }
        self.release(pages.clone());
        (self.extents).extend(position.map(|position| (pages.start, Extent { len, position })));
        Ok(())
    }
}

/// The kernel would not refuse, but kill some process when its memory has run out.
pub(super) fn check_available(len: usize) -> io::Result<()> {
    static UNCHECKED: AtomicUsize = AtomicUsize::new(0);
    if UNCHECKED.fetch_add(len, Relaxed) + len >= CHECKED_BYTES {
        let free = memory::available().min(memory::limit());
        if (len + CHECKED_BYTES) as u64 > free {
            let message = format!("only {free} bytes of memory are available");
            UNCHECKED.store(CHECKED_BYTES, Relaxed);
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, message));
        }
        UNCHECKED.store(0, Relaxed);
    }
    Ok(())
}

fn map_new(file: &OwnedFd, position: u64, len: usize) -> io::Result<Mapping> {
    check_available(len)?;
    let pages = Mapping::shared(file.as_fd(), position, len).map_err(|error| {
        io::Error::other(format!(
            "{error}; is `ulimit -v` or vm.max_map_count too low?"
        ))
    })?;
    mapping::allocate(file.as_fd(), position, len).map(|()| pages)
}

fn addresses(pages: &Mapping) -> Range<usize> {
    let start = pages.start().expose_provenance();
    start..start + pages.len()
}

/// Zeroed pages for a buffer of `len` bytes. Give them to [`free`].
pub(super) fn allocate(len: usize) -> io::Result<Mapping> {
    fork::install_hooks();
    let len = len.next_multiple_of(page_size());
    let (file, position) = lock(&ARENA).reserve(len)?;
    let extent = Extent { len, position };
    let pages = map_new(&file, position, len).inspect_err(|_| lock(&ARENA).vacate(extent))?;
    IS_USED.store(true, Relaxed);
    let start = addresses(&pages).start;
    lock(&ARENA).extents.insert(start, extent);
    Ok(pages)
}

pub(super) fn free(pages: &Mapping) {
    let (mut arena, pages) = (lock(&ARENA), addresses(pages));
    let is_lent = |loan: &Loan| pages.contains(&loan.pages.start);
    // Only a whole extent has its place to itself, and has never had pages taken back.
    let whole = (arena.extents.get(&pages.start).copied())
        .filter(|extent| extent.len == pages.len() && !arena.loans.iter().any(is_lent));
    arena.withdraw(is_lent, false);
    arena.release(pages);
    whole.into_iter().for_each(|extent| arena.vacate(extent));
}

/// Ends the loans of a buffer's `pages`, whose futures must have been leaked.
pub(super) fn withdraw_from(pages: &Mapping) {
    let pages = addresses(pages);
    lock(&ARENA).withdraw(|loan| pages.contains(&loan.pages.start), true);
}

/// Ends the loan to the peers on `segment`, whose call has failed or was dropped.
pub(crate) fn withdraw(segment: &Arc<Segment>) {
    lock(&ARENA).withdraw(|loan| Arc::ptr_eq(&loan.segment, segment), true);
}

/// Ends the loan to the peers on `segment`, who are done.
#[inline]
pub(crate) fn end_loan(segment: &Arc<Segment>) {
    (lock(&ARENA).loans).retain(|loan| !Arc::ptr_eq(&loan.segment, segment));
}

/// The longest run of shared pages that lies wholly within `bytes`. It is lent if a loan is given.
#[inline]
pub(crate) fn offer(bytes: &[u8], loan: Option<(&Arc<Segment>, u64)>) -> Option<Offer> {
    if !IS_USED.load(Relaxed) {
        return None;
    }
    let (first, last) = (bytes.as_ptr().addr(), page_size() - 1);
    let whole = (first + last) & !last..(first + bytes.len()) & !last;
    let mut arena = lock(&ARENA);
    let (pages, position) = (arena.extents.range(..whole.end).rev())
        .take_while(|&(&start, extent)| start + extent.len > whole.start)
        .map(|(&start, extent)| {
            let pages = start.max(whole.start)..(start + extent.len).min(whole.end);
            (
                pages.clone(),
                extent.position + (pages.start - start) as u64,
            )
        })
        .max_by_key(|(pages, _)| pages.len())
        .filter(|(pages, _)| !pages.is_empty())?;
    arena.snapshots.clear();
    let range = pages.start - first..pages.end - first;
    if let Some((segment, number)) = loan {
        let segment = segment.clone();
        arena.loans.push(Loan {
            pages,
            segment,
            number,
        });
    }
    Some(Offer { position, range })
}

/// For a peer to which pages were offered.
pub(super) fn file() -> Option<Arc<OwnedFd>> {
    lock(&ARENA).file.clone()
}
