//! The 16-bit floats in AVX-512, a cache line at a time. Each line is one value of a [`Format`],
//! since the compiler does not vectorise their conversions to that width.
//!
//! Only the wide merge of a table may name these types. It runs only where the processor has the
//! instructions, which is what makes every block here sound.

use core::arch::x86_64::*;
use core::ops::{Add, Div, Mul, Neg};

use bytemuck::{cast, must_cast};
use half::{bf16, f16};

use super::format::{FloatFormat, Format};
use super::number::{Float, Number};
use crate::ReduceOp;

/// The 32 elements of a line, as `f32`, in an order that is up to their format.
#[derive(Clone, Copy)]
pub struct Line([__m512; 2]);

/// Applies an instruction to both halves of its operands.
macro_rules! each {
    ($instruction:ident($($line:expr),*)) => {
        // SAFETY: see the module.
        Line(unsafe { [$instruction($($line.0[0]),*), $instruction($($line.0[1]),*)] })
    };
}

macro_rules! operator {
    ($trait:ident, $method:ident, $instruction:ident) => {
        impl $trait for Line {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!($instruction(self, other))
            }
        }
    };
}
operator!(Add, add, _mm512_add_ps);
operator!(Mul, mul, _mm512_mul_ps);
operator!(Div, div, _mm512_div_ps);

impl Neg for Line {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        each!(_mm512_xor_ps(self, Self::splat(-0.0)))
    }
}

impl Line {
    #[inline(always)]
    const fn splat(value: f32) -> Self {
        Self(must_cast([value; 32]))
    }
}

impl Number for Line {
    #[inline(always)]
    fn apply(self, op: ReduceOp, other: Self) -> Self {
        assert!(op == ReduceOp::Sum, "only sums and means have a merge");
        self + other
    }
}

impl Float for Line {
    #[inline(always)]
    fn halvings(exponent: u8) -> Self {
        Self::splat(f32::halvings(exponent))
    }

    #[inline(always)]
    fn from_count(count: u32) -> Self {
        Self::splat(f32::from_count(count))
    }

    #[inline(always)]
    fn magnitude(self) -> Self {
        each!(_mm512_abs_ps(self))
    }

    #[inline(always)]
    fn or_lower(self, other: Self) -> Self {
        each!(_mm512_min_ps(self, other))
    }

    #[inline(always)]
    fn or_higher(self, other: Self) -> Self {
        each!(_mm512_max_ps(self, other))
    }

    #[inline(always)]
    fn zero_if_finite(self) -> Self {
        #[inline(always)]
        unsafe fn keep_special(values: __m512) -> __m512 {
            // The classes are both kinds of NaN, and both infinities.
            // SAFETY: see the module.
            unsafe { _mm512_maskz_mov_ps(_mm512_fpclass_ps_mask::<0x99>(values), values) }
        }
        each!(keep_special(self))
    }
}

/// Defines a format from its conversions of a line.
macro_rules! format {
    ($name:ident, $plain:ty, $size:literal, |$bytes:ident| $load:expr, |$line:ident| $store:expr) => {
        impl Format for $name {
            type Bytes = [u8; $size];
            type Value = Line;

            #[inline(always)]
            fn load($bytes: Self::Bytes) -> Line {
                Line($load)
            }

            #[inline(always)]
            fn store(Line($line): Line) -> Self::Bytes {
                cast($store)
            }
        }

        impl FloatFormat for $name {
            const GREATEST: Line = Line::splat(<$plain as FloatFormat>::GREATEST);
        }
    };
}

format!(Line, f32, 128, |bytes| cast(bytes), |line| line);

pub struct F16;

format!(
    F16,
    f16,
    64,
    |bytes| {
        let [low, high] = cast(bytes);
        // SAFETY: see the module.
        unsafe { [_mm512_cvtph_ps(low), _mm512_cvtph_ps(high)] }
    },
    |line| {
        let narrow = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>;
        // SAFETY: see the module.
        unsafe { [narrow(line[0]), narrow(line[1])] }
    }
);

/// Its line holds first the even elements and then the odd, which needs no shuffle.
pub struct Bf16;

format!(
    Bf16,
    bf16,
    64,
    |bytes| {
        // SAFETY: see the module.
        cast(unsafe {
            let odd = _mm512_and_si512(cast(bytes), _mm512_set1_epi32(-1 << 16));
            [_mm512_slli_epi32::<16>(cast(bytes)), odd]
        })
    },
    |line| {
        const ODD: u32 = 0xaaaa_aaaa;
        let [even, odd] = cast(line);
        // SAFETY: see the module.
        unsafe {
            let kept = _mm512_mask_blend_epi16(ODD, _mm512_srli_epi32::<16>(even), odd);
            let lost = _mm512_mask_blend_epi16(ODD, even, _mm512_slli_epi32::<16>(odd));
            // A tie goes up if the kept bits are odd. A NaN has lost only zeros, so it stays one.
            let one = _mm512_set1_epi16(1);
            let lost = _mm512_or_si512(lost, _mm512_and_si512(kept, one));
            let goes_up = _mm512_cmpgt_epu16_mask(lost, _mm512_set1_epi16(i16::MIN));
            _mm512_mask_add_epi16(kept, goes_up, kept, one)
        }
    }
);
