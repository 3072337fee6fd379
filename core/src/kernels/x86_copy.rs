//! Copies on x86-64: non-temporal ones, and one for where `memcpy` is slow.

use super::copy::{LINE, whole_lines};
use core::arch::x86_64::*;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

const PAGE: usize = 4096;
/// glibc copies more than this with `rep movsb`.
const VECTOR_COPY: usize = 2048;

/// On Zen 3 that instruction runs ten times slower if the target lies just above the source within
/// a page, as a large `Vec` does beside memory that is aligned. On Intel's it stays the fastest.
#[inline(always)]
pub fn stalls_memcpy(into: *mut u8, from: *const u8, len: usize) -> bool {
    len > VECTOR_COPY
        && (1..32).contains(&(into.addr().wrapping_sub(from.addr()) % PAGE))
        && !is_intel()
}

#[inline(never)]
pub fn is_intel() -> bool {
    // In a virtual machine, each `cpuid` is a trap of many microseconds.
    static VENDOR: AtomicU32 = AtomicU32::new(0);
    if VENDOR.load(Relaxed) == 0 {
        VENDOR.store(__cpuid(0).ebx, Relaxed);
    }
    VENDOR.load(Relaxed).to_le_bytes() == *b"Genu"
}

/// Short calls of `memcpy` would not do: at such a distance each runs backwards, which defeats the
/// processor's prefetching.
///
/// # Safety
///
/// As for [`core::ptr::copy_nonoverlapping`].
#[inline(never)]
pub unsafe fn copy_forwards(into: *mut u8, from: *const u8, len: usize) {
    type Block = [__m128i; 8];
    let end = len - len % size_of::<Block>();
    // SAFETY: every access lies within `len`.
    unsafe {
        for at in (0..end).step_by(size_of::<Block>()) {
            let (into, from) = (
                into.add(at).cast::<__m128i>(),
                from.add(at).cast::<__m128i>(),
            );
            let block: Block = core::array::from_fn(|i| from.add(i).read_unaligned());
            // Keeps the loads before the stores, and the loop from becoming a `memcpy`.
            core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
            for (i, part) in block.into_iter().enumerate() {
                into.add(i).write_unaligned(part);
            }
        }
        (into.add(end)).copy_from_nonoverlapping(from.add(end), len - end);
    }
}

/// Streams from several pages in turn. The processor fetches ahead within each, so that keeps more
/// reads from memory under way: a core of Intel's copies up to twice as fast.
///
/// # Safety
///
/// As for [`core::ptr::copy_nonoverlapping`].
pub unsafe fn stream_pages(into: *mut u8, from: *const u8, len: usize) {
    const MOST_PAGES: usize = 8;
    let Range { mut start, end } = whole_lines(into, len);
    // SAFETY: every access lies within `len`, and the streamed lines are aligned. `stream_lines`
    // ends with the fence.
    unsafe {
        into.copy_from_nonoverlapping(from, start);
        while let pages @ 2.. = MOST_PAGES.min((end - start) / PAGE) {
            for first in (start..start + PAGE).step_by(2 * LINE) {
                for at in (0..pages).map(|page| first + page * PAGE) {
                    stream_line(into.add(at), from.add(at));
                    stream_line(into.add(at + LINE), from.add(at + LINE));
                }
            }
            start += pages * PAGE;
        }
        stream_lines(into.add(start), from.add(start), len - start, |_| {});
    }
}

/// Streams from start to end, and shows `see` each whole line.
///
/// # Safety
///
/// As for [`core::ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn stream_lines(
    into: *mut u8,
    from: *const u8,
    len: usize,
    mut see: impl FnMut([u8; LINE]),
) {
    // Only whole cache lines are streamed: a partial one costs a read as well.
    let Range { start, end } = whole_lines(into, len);
    // SAFETY: every access lies within `len`, and the streamed ones are aligned. The fence comes
    // before any other access to them, and every x86-64 processor has SSE.
    unsafe {
        into.copy_from_nonoverlapping(from, start);
        (into.add(end)).copy_from_nonoverlapping(from.add(end), len - end);
        for at in (start..end).step_by(LINE) {
            see(from.add(at).cast::<[u8; LINE]>().read());
            stream_line(into.add(at), from.add(at));
        }
        _mm_sfence();
    }
}

#[inline(always)]
unsafe fn stream_line(into: *mut u8, from: *const u8) {
    // SAFETY: the caller promises a line at each, of which `into` is aligned, and a later fence.
    unsafe {
        let parts = from.cast::<[__m128i; 4]>().read_unaligned();
        for (i, part) in parts.into_iter().enumerate() {
            _mm_stream_si128(into.cast::<__m128i>().add(i), part);
        }
    }
}
