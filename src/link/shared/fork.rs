//! Gives a forked child a private copy of the shared buffers, as it has of all other memory.
//!
//! The copy is made before the fork, since the parent may change its buffers right after. It is
//! kept for a moment, and only brought up to date for a further fork.
//! So the workers of a data loader share one copy.

#![allow(unsafe_code)]

use super::arena::{ARENA, Arena, check_available};
use crate::sys::lock;
use crate::sys::mapping::{Mapping, page_size};
use std::cell::Cell;
use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::{MutexGuard, Once};
use std::time::Duration;

/// The parent drops its copy when it has not forked for this long.
const KEPT: Duration = Duration::from_secs(1);

thread_local!(static HELD: Cell<Option<MutexGuard<'static, Arena>>> = const { Cell::new(None) });

/// The extents' bytes at the last fork.
pub(super) struct Snapshots {
    by_address: BTreeMap<usize, Mapping>,
    /// How many forks there have been since the thread that drops them last looked, if it runs.
    forks: Option<usize>,
}

impl Snapshots {
    pub const fn new() -> Self {
        Self {
            by_address: BTreeMap::new(),
            forks: None,
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        if !self.by_address.is_empty() {
            self.by_address.clear();
        }
    }
}

pub(super) fn install_hooks() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: these are plain functions that do not unwind, and live as long as this library.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
}

extern "C" fn before() {
    let mut guard = lock(&ARENA);
    let (arena, page) = (&mut *guard, page_size());
    for (&address, extent) in &arena.extents {
        let snapshot = match arena.snapshots.by_address.entry(address) {
            Entry::Occupied(kept) => kept.into_mut(),
            Entry::Vacant(place) => {
                match check_available(extent.len).and_then(|()| Mapping::private(extent.len)) {
                    Ok(snapshot) => place.insert(snapshot),
                    Err(_) => continue,
                }
            }
        };
        let shared = std::ptr::with_exposed_provenance::<u8>(address);
        for at in (0..extent.len).step_by(page) {
            // SAFETY: both are mapped for the extent's length while the lock is held. What other
            // threads write meanwhile may or may not reach the child, as with any memory.
            unsafe {
                let (from, into) = (shared.add(at), snapshot.start().add(at));
                if libc::memcmp(from.cast(), into.cast(), page) != 0 {
                    into.copy_from_nonoverlapping(from, page);
                }
            }
        }
    }
    HELD.set(Some(guard));
}

extern "C" fn in_parent() {
    let Some(mut arena) = HELD.take() else { return };
    let snapshots = &mut arena.snapshots;
    let thread = std::thread::Builder::new().name("rallier-fork".into());
    match &mut snapshots.forks {
        Some(forks) => *forks += 1,
        None if snapshots.by_address.is_empty() => {}
        None if thread.spawn(drop_when_idle).is_ok() => snapshots.forks = Some(0),
        None => snapshots.clear(),
    }
}

fn drop_when_idle() {
    loop {
        std::thread::sleep(KEPT);
        let snapshots = &mut lock(&ARENA).snapshots;
        if snapshots.forks.replace(0) == Some(0) {
            return *snapshots = Snapshots::new();
        }
    }
}

extern "C" fn in_child() {
    let Some(mut arena) = HELD.take() else { return };
    while let Some((address, _)) = arena.extents.pop_first() {
        // SAFETY: the snapshot is as long as the extent, and holds the same bytes.
        let moved = (arena.snapshots.by_address.remove(&address))
            .map(|copy| unsafe { copy.move_to(address) });
        if !matches!(moved, Some(Ok(()))) {
            let message =
                b"rallier: a forked child has no memory for its copy of the shared buffers\n";
            // SAFETY: both may be called after a fork.
            unsafe {
                libc::write(2, message.as_ptr().cast(), message.len());
                libc::_exit(1);
            }
        }
    }
    arena.start_anew();
}
