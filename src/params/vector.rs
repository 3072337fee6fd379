//! Compiles a loop for the widest vectors that the processor has.
#![allow(unsafe_code)]

/// Runs `work`, which must be `#[inline(always)]` to be compiled once for each instruction set.
///
/// Rust never fuses or reorders floating-point operations, so every version gives the same bits.
#[inline(always)]
pub(super) fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if std::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the processor has AVX2, which is all that `with_avx2` asks for.
        return unsafe { with_avx2(work) };
    }
    work()
}
