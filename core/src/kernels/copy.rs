//! Copies of payload, through the cache or past it.

use core::ops::Range;

pub(super) const LINE: usize = 64;

/// Copies `from` to `into`, which is as long.
#[inline]
pub fn cached_copy(into: &mut [u8], from: &[u8]) {
    assert_eq!(into.len(), from.len());
    // SAFETY: these are two slices of that length.
    unsafe { copy_raw(into.as_mut_ptr(), from.as_ptr(), from.len(), false) }
}

/// Whether an output of `len` bytes would only push other data out of the cache, and so is better
/// written with [`stream_copy`].
#[inline]
pub fn outgrows_cache(len: usize) -> bool {
    // AMD's third cache holds 32 MiB, and takes a copy of 8 MiB two to four times as fast as memory.
    #[cfg(target_arch = "x86_64")]
    if (8 << 20..24 << 20).contains(&len) {
        return super::x86_copy::is_intel();
    }
    len >= 8 << 20
}

/// Copies `from` to `into`, without pulling `into` through the cache where the processor allows that.
#[inline]
pub fn stream_copy(into: &mut [u8], from: &[u8]) {
    stream_copy_seeing(into, from, |_| {});
}

/// [`stream_copy`], which shows `see` each whole cache line of `into` while it waits for the stores.
/// Returns where those lie.
#[inline(always)]
pub fn stream_copy_seeing(
    into: &mut [u8],
    from: &[u8],
    see: impl FnMut([u8; LINE]),
) -> Range<usize> {
    assert_eq!(into.len(), from.len());
    let lines = whole_lines(into.as_ptr(), into.len());
    #[cfg(target_arch = "x86_64")]
    // SAFETY: these are two slices of that length.
    unsafe {
        super::x86_copy::stream_lines(into.as_mut_ptr(), from.as_ptr(), from.len(), see);
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        into.copy_from_slice(from);
        from[lines.clone()]
            .as_chunks()
            .0
            .iter()
            .copied()
            .for_each(see);
    }
    lines
}

/// A hint to bring a line as near as the second cache, which can have more misses under way than the first.
#[cfg(feature = "std")]
#[inline(always)]
pub(super) fn prefetch_line(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it never faults, and every x86-64 processor has SSE.
    unsafe {
        use core::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_line.cast());
    }
}

/// A hint to take a line from the cores that hold it, before this one writes it.
#[cfg(feature = "std")]
#[inline(always)]
pub fn prefetch_for_write(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is a hint, which never faults. The intrinsic would fetch only for reading.
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}

#[inline(always)]
pub(super) fn whole_lines(bytes: *const u8, len: usize) -> Range<usize> {
    let start = (bytes.addr().wrapping_neg() % LINE).min(len);
    start..len - (len - start) % LINE
}

/// Copies `len` bytes, past the cache if `streamed`.
///
/// # Safety
///
/// As for [`core::ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn copy_raw(into: *mut u8, from: *const u8, len: usize, streamed: bool) {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        match streamed {
            // A call of `memcpy` would take longer than these, and make the caller save its registers.
            _ if (8..=16).contains(&len) => copy_ends::<u64>(into, from, len),
            _ if (4..8).contains(&len) => copy_ends::<u32>(into, from, len),
            #[cfg(target_arch = "x86_64")]
            true => super::x86_copy::stream_pages(into, from, len),
            #[cfg(target_arch = "x86_64")]
            _ if super::x86_copy::stalls_memcpy(into, from, len) => {
                super::x86_copy::copy_forwards(into, from, len)
            }
            _ => into.copy_from_nonoverlapping(from, len),
        }
    }
}

/// Copies `len` bytes, which are at least one `T` and at most two.
#[inline(always)]
unsafe fn copy_ends<T>(into: *mut u8, from: *const u8, len: usize) {
    for at in [0, len - size_of::<T>()] {
        // SAFETY: the caller promises `len` bytes, and each `T` lies within them.
        unsafe { (into.add(at)).copy_from_nonoverlapping(from.add(at), size_of::<T>()) }
    }
}

#[test]
fn every_short_length_copies_its_bytes_alone() {
    for len in 0..40 {
        let (mut into, from) = ([0; 41], core::array::from_fn::<_, 41, _>(|at| at as u8 + 1));
        cached_copy(&mut into[..len], &from[..len]);
        assert!(into[..len] == from[..len] && into[len] == 0);
    }
}

#[test]
fn every_distance_copies_every_byte() {
    let from: [u8; 5000] = core::array::from_fn(|at| (at % 251 + 1) as u8);
    // Only some processors choose this way by themselves.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is given two slices of one length.
    let forwards = |into: &mut [u8], from: &[u8]| unsafe {
        super::x86_copy::copy_forwards(into.as_mut_ptr(), from.as_ptr(), from.len())
    };
    for skip in 0..4096 {
        for copy in [
            cached_copy,
            stream_copy,
            #[cfg(target_arch = "x86_64")]
            forwards,
        ] {
            let mut into = [0; 10_000];
            copy(&mut into[skip..][..from.len()], &from);
            let (before, rest) = into.split_at(skip);
            let (copied, after) = rest.split_at(from.len());
            assert!(copied == from && before.last() < Some(&1) && after[0] == 0);
        }
    }
}

#[test]
fn streaming_any_number_of_pages_copies_its_bytes_alone() {
    const MOST: usize = 19 * 4096;
    let from: [u8; MOST] = core::array::from_fn(|at| (at % 251 + 1) as u8);
    for (len, skip) in (0..MOST).step_by(1021).zip((1..70).cycle()) {
        let mut into = [0; MOST + 70];
        // SAFETY: both are longer than that.
        unsafe { copy_raw(into[skip..].as_mut_ptr(), from.as_ptr(), len, true) };
        assert!(into[skip..][..len] == from[..len]);
        assert_eq!(into.iter().filter(|&&byte| byte != 0).count(), len);
    }
}
