//! Reduces many ranks' elements in one sweep. They lie in memory that another process can change
//! under a failed call, so it is reached through raw pointers, a block at a time.

use super::reductions::Reduction;
use super::{Kernel, Scale};

/// The elements of a block that stays in registers, and of one that stays in the first cache.
const LANES: usize = 32;
const CACHED_LANES: usize = 256;
/// The most bytes of an element, and of an accumulator.
const ELEMENT: usize = 8;
const WIDE: usize = 16;

/// Merges the whole blocks of so many bytes, and returns how many bytes those are.
pub type Blocks = unsafe fn(&[*mut u8], &[*const u8], usize, u32) -> usize;

/// A reduction in rank order, with 16-bit floats summed in f32.
#[derive(Clone, Copy, Debug)]
pub struct Merge {
    pub(crate) kernel: Kernel,
    /// The bytes of an element.
    pub(crate) element: usize,
    /// What a mean divides by: the ranks, or for a partial mean the next power of two.
    pub(crate) divisor: u32,
}

impl Merge {
    /// Reduces `len` bytes at each of `from`, and stores the result at each of `into`.
    ///
    /// # Safety
    ///
    /// Each pointer is valid for `len` bytes. Any two ranges are the same or disjoint.
    #[inline]
    pub unsafe fn run(self, into: &[*mut u8], from: &[*const u8], len: usize) {
        // SAFETY: the caller's promise is passed on, and the table suits this processor.
        unsafe {
            let merge = self.kernel.0.merge;
            let done = merge.map_or(0, |blocks| blocks(into, from, len, self.divisor));
            if done < len {
                self.run_through_copies(into, from, done, len);
            }
        }
    }

    unsafe fn run_through_copies(
        self,
        into: &[*mut u8],
        from: &[*const u8],
        at: usize,
        end: usize,
    ) {
        let (mut block, mut wide) = ([0; CACHED_LANES * ELEMENT], [0; CACHED_LANES * WIDE]);
        for at in (at..end).step_by(CACHED_LANES * self.element) {
            let lanes = CACHED_LANES.min((end - at) / self.element);
            let block = &mut block[..lanes * self.element];
            let wide = &mut wide[..lanes * self.kernel.wide_size()];
            for (folded, from) in (0..).zip(from) {
                // SAFETY: the block ends within `end`.
                unsafe { from.add(at).copy_to(block.as_mut_ptr(), block.len()) };
                self.kernel.fold(wide, block, folded);
            }
            self.kernel.narrow(block, wide, self.divisor);
            for into in into {
                // SAFETY: as above.
                unsafe { into.add(at).copy_from(block.as_ptr(), block.len()) };
            }
        }
    }
}

/// See [`Blocks`], and [`Merge::run`] for what the caller promises.
#[inline(always)]
pub unsafe fn blocks<R: Reduction>(
    into: &[*mut u8],
    from: &[*const u8],
    len: usize,
    divisor: u32,
) -> usize {
    let bytes = LANES * R::MERGED.unwrap_or(1);
    let end = len - len % bytes;
    // SAFETY: both are given only the starts of blocks that end within `len`.
    let (load, store) = unsafe {
        (
            #[inline(always)]
            |from: *const u8, at: usize| {
                let mut block = [0; LANES * ELEMENT];
                (from.add(at)).copy_to_nonoverlapping(block.as_mut_ptr(), bytes);
                block
            },
            #[inline(always)]
            |into: *mut u8, at: usize, block: &[u8; LANES * ELEMENT]| {
                into.add(at).copy_from_nonoverlapping(block.as_ptr(), bytes);
            },
        )
    };
    let mut result = [0; LANES * ELEMENT];
    if let (&[first, second], &[one] | &[one, _], 2) = (from, into, divisor) {
        // Storing twice in one place is cheaper than a loop for each number of targets.
        let other = into[into.len() - 1];
        let halves = Scale {
            result: 1,
            ..Scale::default()
        };
        for at in (0..end).step_by(bytes) {
            let (first, second) = (load(first, at), load(second, at));
            let (first, second) = (&first[..bytes], &second[..bytes]);
            R::combine(&mut result[..bytes], Some(first), second, halves);
            store(one, at, &result);
            store(other, at, &result);
        }
        return end;
    }
    let Some((&first, others)) = from.split_first() else {
        return end;
    };
    for at in (0..end).step_by(bytes) {
        let wide = &mut [0; LANES * WIDE][..LANES * size_of::<R::Wide>()];
        R::fold(wide, &load(first, at)[..bytes], 0);
        for (before, &from) in others.iter().enumerate() {
            R::fold(wide, &load(from, at)[..bytes], u32::from(before as u16) + 1);
        }
        R::narrow(&mut result[..bytes], wide, divisor);
        for &into in into {
            store(into, at, &result);
        }
    }
    end
}

/// Copies `len` bytes, past the cache if `streamed`.
///
/// # Safety
///
/// As for [`core::ptr::copy_nonoverlapping`].
#[inline]
pub unsafe fn copy_raw(into: *mut u8, from: *const u8, len: usize, streamed: bool) {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        match streamed {
            #[cfg(target_arch = "x86_64")]
            true => super::x86::stream_raw(into, from, len),
            _ => into.copy_from_nonoverlapping(from, len),
        }
    }
}
