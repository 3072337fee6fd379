//! Reduces many ranks' elements in one sweep. They lie in memory that another process can change
//! under a failed call, so it is reached through raw pointers, a block at a time.

use super::copy::{LINE, prefetch_for_write, prefetch_line};
use super::reductions::Reduction;
use super::{Kernel, Scale};

/// The elements of a block that stays in registers, and of one that stays in the first cache.
const LANES: usize = 32;
const CACHED_LANES: usize = 256;
/// The most bytes of an element, and of an accumulator.
const ELEMENT: usize = 8;
const WIDE: usize = 16;

/// How far ahead lines are fetched. Those that another core holds take long to come, and stores
/// wait for theirs one after the other. The processor's own prefetcher starts anew on every page.
const PREFETCHED: usize = 2048;

/// [`Merge::run`] for one reduction, given its divisor.
pub type Fused = unsafe fn(&[*mut u8], &[*const u8], usize, u32);
/// The same for a few bytes of two ranks, where setting up [`Fused`] would take longer.
pub type Few = unsafe fn(*mut u8, *const u8, *const u8, usize);
const FEW_BYTES: usize = 16;

/// A reduction in rank order, with 16-bit floats summed in f32.
#[derive(Clone, Copy, Debug)]
pub struct Merge {
    kernel: Kernel,
    /// The bytes of an element. With so narrow a type, all of this is passed in registers.
    element: u32,
    /// What a mean divides by: the ranks, or for a partial mean the next power of two.
    divisor: u32,
}

impl Merge {
    /// For elements of `element` bytes. A mean divides by `divisor`.
    #[inline(always)]
    pub fn new(kernel: Kernel, element: usize, divisor: u32) -> Self {
        Self {
            kernel,
            element: element as u32,
            divisor,
        }
    }

    /// Reduces `len` bytes at each of `from`, and stores the result at each of `into`.
    ///
    /// # Safety
    ///
    /// Each pointer is valid for `len` bytes. Any two ranges are the same or disjoint.
    #[inline(always)]
    pub unsafe fn run(self, into: &[*mut u8], from: &[*const u8], len: usize) {
        // SAFETY: the caller's promise is passed on, and the table suits this processor.
        unsafe {
            match (self.kernel.0.merge, into, from) {
                (Some((_, few)), &[into], &[first, second])
                    if len <= FEW_BYTES && self.divisor == 2 =>
                {
                    few(into, first, second, len)
                }
                (Some((fused, _)), ..) => fused(into, from, len, self.divisor),
                // Clearing the room for long blocks would take longer than a short call.
                _ if len <= LANES * self.element as usize => {
                    self.run_through_copies::<LANES>(into, from, len)
                }
                _ => self.run_through_copies::<CACHED_LANES>(into, from, len),
            }
        }
    }

    #[inline(never)]
    unsafe fn run_through_copies<const LANES: usize>(
        self,
        into: &[*mut u8],
        from: &[*const u8],
        end: usize,
    ) {
        let element = self.element as usize;
        let (mut block, mut wide) = ([[0; ELEMENT]; LANES], [[0; WIDE]; LANES]);
        let (block, wide) = (block.as_flattened_mut(), wide.as_flattened_mut());
        for at in (0..end).step_by(LANES * element) {
            let lanes = LANES.min((end - at) / element);
            let block = &mut block[..lanes * element];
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

/// See [`Fused`], and [`Merge::run`] for what the caller promises. `Whole` is the same reduction
/// for whole blocks, and may take one as a single value.
#[inline(always)]
pub unsafe fn fused<R: Reduction, Whole: Reduction>(
    into: &[*mut u8],
    from: &[*const u8],
    len: usize,
    divisor: u32,
) {
    let element = R::MERGED.unwrap_or(1);
    let whole = len - len % (LANES * element);
    // SAFETY: the caller's promise is passed on, for each part.
    unsafe {
        if whole > 0 {
            blocks::<Whole>(into, from, 0..whole, LANES * element, divisor);
        }
        blocks::<R>(into, from, whole..len, element, divisor);
    }
}

/// See [`Few`].
#[inline(always)]
pub unsafe fn few<R: Reduction>(into: *mut u8, first: *const u8, second: *const u8, len: usize) {
    let (range, element) = (0..len.min(FEW_BYTES), R::MERGED.unwrap_or(1));
    // SAFETY: the caller's promise is passed on.
    unsafe { blocks::<R>(&[into], &[first, second], range, element, 2) }
}

/// `range` holds whole blocks of `bytes`, which is a constant once this is inlined.
#[inline(always)]
unsafe fn blocks<R: Reduction>(
    into: &[*mut u8],
    from: &[*const u8],
    range: core::ops::Range<usize>,
    bytes: usize,
    divisor: u32,
) {
    let values = bytes / R::MERGED.unwrap_or(1);
    let starts = (0..range.len() / bytes).map(|block| range.start + block * bytes);
    // SAFETY: both are given only the starts of blocks that end within `range`.
    let (load, store) = unsafe {
        (
            #[inline(always)]
            |from: *const u8, at: usize| {
                let mut block = [[0u8; ELEMENT]; LANES];
                (from.add(at)).copy_to_nonoverlapping(block.as_mut_ptr().cast(), bytes);
                block
            },
            #[inline(always)]
            |into: *mut u8, at: usize, block: &[u8]| {
                into.add(at).copy_from_nonoverlapping(block.as_ptr(), bytes);
            },
        )
    };
    let has_more = |at: usize| bytes >= LINE && at + PREFETCHED < range.end;
    let lines = |at: usize| (0..bytes / LINE).map(move |line| at + line * LINE);
    let result = &mut [[0; ELEMENT]; LANES];
    let result = &mut result.as_flattened_mut()[..bytes];
    if let (&[first, second], &[one] | &[one, _], 2) = (from, into, divisor) {
        let other = into.get(1).copied();
        let halves = Scale {
            result: 1,
            ..Scale::default()
        };
        let only_read = |from: *const u8| from != one && Some(from.cast_mut()) != other;
        let (reads_first, reads_second) = (only_read(first), only_read(second));
        let prefetch = |at: usize| {
            for at in lines(at) {
                prefetch_for_write(one.wrapping_add(at));
                if let Some(other) = other {
                    prefetch_for_write(other.wrapping_add(at));
                }
                if reads_first {
                    prefetch_line(first.wrapping_add(at));
                }
                if reads_second {
                    prefetch_line(second.wrapping_add(at));
                }
            }
        };
        if has_more(range.start) {
            starts.clone().take(PREFETCHED / bytes).for_each(prefetch);
        }
        for at in starts {
            if has_more(at) {
                prefetch(at + PREFETCHED);
            }
            let (first, second) = (load(first, at), load(second, at));
            let (first, second) = (
                &first.as_flattened()[..bytes],
                &second.as_flattened()[..bytes],
            );
            R::combine(result, Some(first), second, halves);
            store(one, at, result);
            if let Some(other) = other {
                store(other, at, result);
            }
        }
        return;
    }
    let Some((&first, others)) = from.split_first() else {
        return;
    };
    for at in starts {
        if has_more(at) {
            for into in into {
                lines(at + PREFETCHED).for_each(|at| prefetch_for_write(into.wrapping_add(at)));
            }
        }
        let wide = &mut [[0; WIDE]; LANES];
        let wide = &mut wide.as_flattened_mut()[..values * size_of::<R::Wide>()];
        R::fold(wide, &load(first, at).as_flattened()[..bytes], 0);
        for (before, &from) in others.iter().enumerate() {
            let folded = u32::from(before as u16) + 1;
            R::fold(wide, &load(from, at).as_flattened()[..bytes], folded);
        }
        R::narrow(result, wide, divisor);
        for &into in into {
            store(into, at, result);
        }
    }
}
