//! The 16-bit floats in NEON. Every 64-bit ARM server has it, so the compiler vectorises the other
//! types with no help.

use core::arch::aarch64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::format::{BLOCK, FloatFormat, Format};

/// Defines a format from its conversions of four elements.
macro_rules! format {
    ($name:ident, $plain:ty, |$bits:ident| $widen:expr, |$values:ident| $narrow:expr) => {
        pub struct $name;

        impl Format for $name {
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
                // SAFETY: this module is compiled only where the target has NEON.
                let widen = |$bits: uint16x4_t| -> float32x4_t { unsafe { $widen } };
                let [low, high] = cast::<_, [uint16x4_t; 2]>(block);
                cast([widen(low), widen(high)])
            }

            #[inline(always)]
            fn store_block(block: [f32; BLOCK]) -> [[u8; 2]; BLOCK] {
                // SAFETY: as in `load_block`.
                let narrow = |$values: float32x4_t| -> uint16x4_t { unsafe { $narrow } };
                let [low, high] = cast::<_, [float32x4_t; 2]>(block);
                cast([narrow(low), narrow(high)])
            }
        }

        impl FloatFormat for $name {
            const GREATEST: f32 = <$plain as FloatFormat>::GREATEST;
        }
    };
}

format!(
    F16,
    f16,
    |bits| vcvt_f32_f16(vreinterpret_f16_u16(bits)),
    |values| vreinterpret_u16_f16(vcvt_f16_f32(values))
);

// Rounding keeps a NaN whose low half is zero, as is the default NaN and that of any bf16 operand.
format!(
    Bf16,
    bf16,
    |bits| vreinterpretq_f32_u32(vshll_n_u16::<16>(bits)),
    |values| {
        let bits = vreinterpretq_u32_f32(values);
        let is_odd = vtstq_u32(bits, vdupq_n_u32(1 << 16));
        vaddhn_u32(vsubq_u32(bits, is_odd), vdupq_n_u32(0x7fff))
    }
);
