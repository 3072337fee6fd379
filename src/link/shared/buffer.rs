//! The program's shared buffers, and the borrows through which they are lent.

#![allow(unsafe_code)]

use super::arena;
use crate::sys::mapping::Mapping;
use crate::{Error, ErrorKind, Result};
use bytemuck::Pod;
use std::fmt;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// No call reads a shorter buffer in place, so those lie on the heap.
const LEAST_BYTES: usize = 4 << 10;

/// A slice in memory that the other ranks of this host can map, so that calls need not copy it.
///
/// Peers read it in place wherever it, or any part of it, is given to a call. Through
/// [`Gang::shared`](crate::Gang::shared) they write their results into it too, which is what makes
/// an all_reduce or a broadcast several times faster.
///
/// ```
/// use rallier::{Gang, ReduceOp, SharedBuffer};
///
/// # rallier::block_on(async {
/// let gang = Gang::from_env().await?;
/// let mut gradients = SharedBuffer::<f32>::zeroed(1 << 20)?;
/// gradients.fill(1.0);
/// gang.shared().all_reduce(&mut gradients, ReduceOp::Mean).await?;
/// gang.shared().broadcast(gradients.part(..1000), 0).await?;
/// assert_eq!(gradients[0], 1.0);
/// # Ok::<_, rallier::Error>(()) }).unwrap();
/// ```
///
/// It belongs to no gang. A forked child gets a private copy, as of any other memory.
pub struct SharedBuffer<T: Pod> {
    memory: Memory<T>,
    /// Whether a [`Part`] was made since the program last looked, whose call may have been leaked.
    may_be_lent: AtomicBool,
}

enum Memory<T> {
    Heap(Vec<T>),
    Shared { pages: Mapping, len: usize },
}

impl<T: Pod> SharedBuffer<T> {
    /// `len` zeros. Their memory is taken at once, so it is an error if that is not available.
    pub fn zeroed(len: usize) -> Result<Self> {
        let size = size_of::<T>();
        let refuse = |cause: &dyn fmt::Display| {
            let message = format!(
                "cannot allocate {} bytes: {cause}",
                len as u128 * size as u128
            );
            Error::new(ErrorKind::Io, "shared buffer", message)
        };
        let memory = match len.saturating_mul(size) {
            bytes if bytes < LEAST_BYTES || align_of::<T>() > LEAST_BYTES => {
                Memory::Heap(vec![T::zeroed(); len])
            }
            bytes if bytes >= 1 << 47 => {
                return Err(refuse(&"no machine has that much memory"));
            }
            bytes => {
                let pages = arena::allocate(bytes).map_err(|error| refuse(&error))?;
                Memory::Shared { pages, len }
            }
        };
        let may_be_lent = AtomicBool::new(false);
        Ok(Self {
            memory,
            may_be_lent,
        })
    }

    /// The elements in `range`, to lend to a call.
    ///
    /// # Panics
    ///
    /// If `range` is out of bounds, as indexing does.
    #[inline]
    pub fn part(&mut self, range: impl RangeBounds<usize>) -> Part<'_, T> {
        self.end_leaked_loans();
        *self.may_be_lent.get_mut() = true;
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        Part(&mut self.elements()[range])
    }

    #[inline]
    fn end_leaked_loans(&self) {
        if self.may_be_lent.load(Acquire) {
            if let Memory::Shared { pages, .. } = &self.memory {
                arena::withdraw_from(pages);
            }
            self.may_be_lent.store(false, Release);
        }
    }

    #[inline]
    fn elements(&mut self) -> &mut [T] {
        match &mut self.memory {
            Memory::Heap(elements) => elements,
            // SAFETY: the pages are aligned and hold `len` elements, for which any bits will do.
            Memory::Shared { pages, len } => unsafe {
                std::slice::from_raw_parts_mut(pages.start().cast(), *len)
            },
        }
    }
}

impl<T: Pod> Deref for SharedBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        self.end_leaked_loans();
        match &self.memory {
            Memory::Heap(elements) => elements,
            // SAFETY: as in `elements`, and no peer can write there now.
            Memory::Shared { pages, len } => unsafe {
                std::slice::from_raw_parts(pages.start().cast(), *len)
            },
        }
    }
}

impl<T: Pod> DerefMut for SharedBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        self.end_leaked_loans();
        self.elements()
    }
}

impl<T: Pod> AsRef<[T]> for SharedBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for SharedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: Pod> Drop for SharedBuffer<T> {
    fn drop(&mut self) {
        if let Memory::Shared { pages, .. } = &self.memory {
            arena::free(pages);
        }
    }
}

/// Some of a [`SharedBuffer`], to lend to one call. `&mut buffer` converts into all of it.
///
/// It shows no elements: those are reached through the buffer, which first makes sure that no peer
/// can write them.
pub struct Part<'a, T>(&'a mut [T]);

impl<'a, T> Part<'a, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The elements before `middle` and the others, for calls that are under way at once.
    ///
    /// # Panics
    ///
    /// If `middle` is beyond the end.
    pub fn split_at(self, middle: usize) -> (Self, Self) {
        let (before, after) = self.0.split_at_mut(middle);
        (Self(before), Self(after))
    }

    /// Parts of `len` elements. The last may be shorter.
    ///
    /// # Panics
    ///
    /// If `len` is zero.
    pub fn chunks(self, len: usize) -> impl ExactSizeIterator<Item = Self> + DoubleEndedIterator {
        self.0.chunks_mut(len).map(Self)
    }

    #[inline]
    pub(crate) fn into_elements(self) -> &'a mut [T] {
        self.0
    }
}

impl<'a, T: Pod> From<&'a mut SharedBuffer<T>> for Part<'a, T> {
    #[inline]
    fn from(buffer: &'a mut SharedBuffer<T>) -> Self {
        buffer.part(..)
    }
}

impl<T> fmt::Debug for Part<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Part").field("len", &self.len()).finish()
    }
}
