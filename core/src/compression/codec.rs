//! Codes f32 in fewer bytes. Every processor gives the same bits.

#![allow(unsafe_code)]

use super::Compression;

/// The elements that share a scale. Rounding them costs at most √64 / (127 √12), or 1.8%, of
/// their length on average, however heavy their tail.
const BLOCK: usize = 64;
/// A scale, then the codes. A negative scale says that some are special.
const CODED_BLOCK: usize = 4 + BLOCK;
/// In a special block, these stand for a NaN and, with either sign, an infinity.
const NAN: i8 = -128;
const INFINITE: i8 = 127;

const MAGNITUDE: u32 = 0x7fff_ffff;
const INFINITY: u32 = 0x7f80_0000;
/// Adding it leaves a small number, rounded to a whole one, in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// Runs `work`, which must inline, with the widest vectors that this processor has.
#[inline(always)]
fn vectorized(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: this processor has AVX2.
        return unsafe { with_avx2(work) };
    }
    work();
}

/// Adds `part`, which holds f32, times `factor` to `sum`, or starts the sum with it.
pub(super) fn gather(sum: &mut [f32], part: &[u8], factor: f32, is_first: bool) {
    let pairs = sum.iter_mut().zip(part.as_chunks().0);
    vectorized(
        #[inline(always)]
        || {
            for (sum, &bytes) in pairs {
                let value = f32::from_ne_bytes(bytes) * factor;
                *sum = if is_first { value } else { *sum + value };
            }
        },
    );
}

/// Multiplies by `factor`. What rounding has pushed out of range stays finite.
pub(super) fn rescale(values: &mut [f32], factor: f32) {
    vectorized(
        #[inline(always)]
        || {
            for value in values {
                let limit = if value.is_finite() {
                    f32::MAX
                } else {
                    f32::INFINITY
                };
                *value = f32::from_bits(keep_within((*value * factor).to_bits(), limit.to_bits()));
            }
        },
    );
}

/// The bits of a float, with its magnitude at most `limit` unless it is a NaN.
#[inline(always)]
fn keep_within(bits: u32, limit: u32) -> u32 {
    match bits & MAGNITUDE {
        magnitude @ ..=INFINITY => bits & !MAGNITUDE | magnitude.min(limit),
        _ => bits,
    }
}

impl Compression {
    pub(super) fn coded_bytes(self, count: usize) -> usize {
        match self {
            Self::Int8 => count.div_ceil(BLOCK) * CODED_BLOCK,
            _ => 2 * count,
        }
    }

    pub(super) fn encode(self, coded: &mut [u8], values: &[f32]) {
        vectorized(
            #[inline(always)]
            || match self {
                Self::Int8 => {
                    let ((blocks, rest), coded) = (values.as_chunks(), coded.as_chunks_mut().0);
                    for (coded, block) in coded.iter_mut().zip(blocks) {
                        encode_block(coded, block);
                    }
                    if let Some(coded) = coded.get_mut(blocks.len()) {
                        let mut padded = [0.0; BLOCK];
                        padded[..rest.len()].copy_from_slice(rest);
                        encode_block(coded, &padded);
                    }
                }
                _ => {
                    for (coded, &value) in coded.as_chunks_mut().0.iter_mut().zip(values) {
                        *coded = to_bf16(value).to_le_bytes();
                    }
                }
            },
        );
    }

    /// Writes what `coded` stands for to `values`, as f32.
    pub(super) fn decode(self, values: &mut [u8], coded: &[u8]) {
        let values = values.as_chunks_mut().0;
        self.decode_with(
            values,
            coded,
            #[inline(always)]
            |into, value| *into = value.to_ne_bytes(),
        );
    }

    pub(super) fn add(self, sum: &mut [f32], coded: &[u8]) {
        self.decode_with(
            sum,
            coded,
            #[inline(always)]
            |sum, value| *sum += value,
        );
    }

    #[inline(always)]
    fn decode_with<T>(self, into: &mut [T], coded: &[u8], put: impl Fn(&mut T, f32)) {
        vectorized(
            #[inline(always)]
            || match self {
                Self::Int8 => {
                    let ((blocks, rest), coded) =
                        (into.as_chunks_mut::<BLOCK>(), coded.as_chunks().0);
                    for (block, coded) in blocks.iter_mut().zip(coded) {
                        decode_block(block, *coded, &put);
                    }
                    if let Some(coded) = coded.get(blocks.len()) {
                        decode_block(rest, *coded, &put);
                    }
                }
                _ => {
                    for (into, &coded) in into.iter_mut().zip(coded.as_chunks().0) {
                        put(
                            into,
                            f32::from_bits(u32::from(u16::from_le_bytes(coded)) << 16),
                        );
                    }
                }
            },
        );
    }
}

/// Rounds to the nearest, but never to an infinity.
#[inline(always)]
fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let magnitude = bits & MAGNITUDE;
    let rounded = match magnitude {
        ..INFINITY => (magnitude + 0x7fff + (magnitude >> 16 & 1)).min(INFINITY - 1),
        INFINITY => INFINITY,
        _ => MAGNITUDE,
    };
    ((bits & !MAGNITUDE | rounded) >> 16) as u16
}

/// A scale at which `largest` is `steps`, and of which that many stay finite.
#[inline(always)]
fn scale_for(largest: u32, steps: i8) -> f32 {
    let largest = f32::from_bits(largest.min(f32::MAX.to_bits() - 2));
    (largest / f32::from(steps)).max(f32::MIN_POSITIVE)
}

#[inline(always)]
fn encode_block(coded: &mut [u8; CODED_BLOCK], block: &[f32; BLOCK]) {
    let magnitudes = block.iter().map(|value| value.to_bits() & MAGNITUDE);
    let largest = magnitudes.fold(0, u32::max);
    if largest >= INFINITY {
        return encode_special_block(coded, block);
    }
    let scale = scale_for(largest, i8::MAX);
    let (head, codes, inverse) = (scale.to_le_bytes(), &mut coded[4..], scale.recip());
    for (code, value) in codes.iter_mut().zip(block) {
        *code = (value * inverse + ROUNDER).to_bits() as u8;
    }
    coded[..4].copy_from_slice(&head);
}

#[cold]
fn encode_special_block(coded: &mut [u8; CODED_BLOCK], block: &[f32; BLOCK]) {
    let finite = block.iter().filter(|value| value.is_finite());
    let largest = finite
        .map(|value| value.to_bits() & MAGNITUDE)
        .fold(0, u32::max);
    let scale = scale_for(largest, INFINITE - 1);
    coded[..4].copy_from_slice(&(-scale).to_le_bytes());
    for (code, &value) in coded[4..].iter_mut().zip(block) {
        *code = match value {
            f32::INFINITY => INFINITE,
            f32::NEG_INFINITY => -INFINITE,
            _ if value.is_nan() => NAN,
            _ => (value / scale + ROUNDER).to_bits() as i8,
        } as u8;
    }
}

#[inline(always)]
fn decode_block<T>(into: &mut [T], coded: [u8; CODED_BLOCK], put: &impl Fn(&mut T, f32)) {
    let [a, b, c, d, codes @ ..] = coded;
    let (scale, pairs) = (
        f32::from_le_bytes([a, b, c, d]),
        into.iter_mut().zip(&codes),
    );
    if scale > 0.0 {
        for (into, &code) in pairs {
            put(into, f32::from(code as i8) * scale);
        }
        return;
    }
    for (into, &code) in pairs {
        let value = match code as i8 {
            NAN => f32::NAN,
            code if code.abs() == INFINITE => f32::from(code) * f32::INFINITY,
            code => f32::from(code) * -scale,
        };
        put(into, value);
    }
}
