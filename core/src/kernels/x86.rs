//! The reductions compiled for AVX2, F16C and AVX-512.

use core::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::Scale;
use super::format::{BLOCK, FloatFormat, Format};
use super::reductions::Reduction;
use super::tables::Table;

cpufeatures::new!(avx2_and_f16c, "avx2", "f16c");
// The first processors with AVX-512 slow down for it. They lack VBMI2.
#[cfg(feature = "std")]
cpufeatures::new!(
    avx512,
    "avx512f",
    "avx512bw",
    "avx512dq",
    "avx512vl",
    "avx512vbmi2"
);

#[inline]
pub fn has_avx2_and_f16c() -> bool {
    avx2_and_f16c::get()
}

/// `Wide` is the same reduction, for whole blocks in AVX-512.
pub const fn table<R: Reduction, Wide: Reduction>() -> Table {
    Table {
        combine: combine::<R>,
        halve: halve::<R>,
        fold: fold::<R>,
        narrow: narrow::<R>,
        #[cfg(feature = "std")]
        merge: match R::MERGED {
            Some(_) => Some((merge::<R, Wide>, merge_few::<R>)),
            None => None,
        },
        wide_size: size_of::<R::Wide>(),
    }
}

#[target_feature(enable = "avx2,f16c")]
fn combine<R: Reduction>(into: &mut [u8], own: Option<&[u8]>, incoming: &[u8], scale: Scale) {
    R::combine(into, own, incoming, scale);
}

#[target_feature(enable = "avx2,f16c")]
fn halve<R: Reduction>(values: &mut [u8]) {
    R::halve(values);
}

#[target_feature(enable = "avx2,f16c")]
fn fold<R: Reduction>(wide: &mut [u8], incoming: &[u8], folded: u32) {
    R::fold(wide, incoming, folded);
}

#[target_feature(enable = "avx2,f16c")]
fn narrow<R: Reduction>(into: &mut [u8], wide: &[u8], ranks: u32) {
    R::narrow(into, wide, ranks);
}

#[cfg(feature = "std")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn merge_few<R: Reduction>(into: *mut u8, first: *const u8, second: *const u8, len: usize) {
    // SAFETY: the caller's promise is passed on.
    unsafe { super::merge::few::<R>(into, first, second, len) }
}

#[cfg(feature = "std")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn merge<R: Reduction, Wide: Reduction>(
    into: &[*mut u8],
    from: &[*const u8],
    len: usize,
    of: u32,
) {
    // SAFETY: the caller's promise is passed on, and the wider code runs only where it can.
    unsafe {
        match len >= 256 && avx512::get() {
            true => merge_wide::<R, Wide>(into, from, len, of),
            false => super::merge::fused::<R, R>(into, from, len, of),
        }
    }
}

#[cfg(feature = "std")]
#[inline(never)]
#[target_feature(enable = "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
unsafe fn merge_wide<R: Reduction, Wide: Reduction>(
    into: &[*mut u8],
    from: &[*const u8],
    len: usize,
    of: u32,
) {
    // SAFETY: the caller's promise is passed on.
    unsafe { super::merge::fused::<R, Wide>(into, from, len, of) }
}

/// `f16`, converted by F16C. Only a [`table`] may name it.
pub struct F16c;

impl Format for F16c {
    type Bytes = [u8; 2];
    type Value = f32;

    const BLOCKED: bool = true;

    #[inline(always)]
    fn load(bytes: [u8; 2]) -> f32 {
        Self::load_block([bytes; BLOCK])[0]
    }

    #[inline(always)]
    fn store(value: f32) -> [u8; 2] {
        Self::store_block([value; BLOCK])[0]
    }

    #[inline(always)]
    fn load_block(block: [[u8; 2]; BLOCK]) -> [f32; BLOCK] {
        // SAFETY: this runs only within a `table`, which is used only where F16C is present.
        cast(unsafe { _mm256_cvtph_ps(cast(block)) })
    }

    #[inline(always)]
    fn store_block(block: [f32; BLOCK]) -> [[u8; 2]; BLOCK] {
        // SAFETY: as in `load_block`.
        cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(block)) })
    }
}

impl FloatFormat for F16c {
    const GREATEST: f32 = <f16 as FloatFormat>::GREATEST;
}
