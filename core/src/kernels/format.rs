//! How elements are stored, and the loops that load, compute and store them.

use core::marker::PhantomData;

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use half::{bf16, f16};

/// The elements in one step of a [`Format::BLOCKED`] loop.
pub const BLOCK: usize = 8;

/// A way to store values. `Bytes` is a byte array, so a slice of any alignment casts to it.
pub trait Format {
    type Bytes: Pod;
    type Value: Copy;

    /// Whether loops should go by blocks, because the compiler cannot vectorise `load` and `store`.
    const BLOCKED: bool = false;

    /// Whether loops should take two 16-bit elements as one `u32`, which needs no shuffles.
    const PAIRED: bool = false;

    fn load(bytes: Self::Bytes) -> Self::Value;

    fn store(value: Self::Value) -> Self::Bytes;

    #[inline(always)]
    fn load_block(block: [Self::Bytes; BLOCK]) -> [Self::Value; BLOCK] {
        lanes(|i| Self::load(block[i]))
    }

    #[inline(always)]
    fn store_block(block: [Self::Value; BLOCK]) -> [Self::Bytes; BLOCK] {
        lanes(|i| Self::store(block[i]))
    }
}

/// A format of floats.
pub trait FloatFormat: Format {
    /// The greatest finite value that it stores.
    const GREATEST: Self::Value;
}

/// Unlike `array::from_fn`, this always inlines, which vectorising needs.
#[inline(always)]
fn lanes<T>(f: impl Fn(usize) -> T) -> [T; BLOCK] {
    [f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)]
}

/// Sets each element of `into` to `f` of the elements of `own` (or `into`) and of `other`.
#[inline(always)]
pub fn zip<Out: Format, In: Format>(
    into: &mut [u8],
    own: Option<&[u8]>,
    other: &[u8],
    f: impl Fn(Out::Value, In::Value) -> Out::Value,
) {
    let mut into: &mut [Out::Bytes] = cast_slice_mut(into);
    let mut own: Option<&[Out::Bytes]> = own.map(cast_slice);
    let mut other: &[In::Bytes] = cast_slice(other);
    if Out::BLOCKED || In::BLOCKED {
        each_block::<_, _, BLOCK>(
            (&mut into, &mut own, &mut other),
            #[inline(always)]
            |a, b| {
                let (a, b) = (Out::load_block(a), In::load_block(b));
                Out::store_block(lanes(|i| f(a[i], b[i])))
            },
        );
    } else if Out::PAIRED && In::PAIRED {
        each_block::<_, _, 2>(
            (&mut into, &mut own, &mut other),
            #[inline(always)]
            |a, b| {
                let (a, b): (u32, u32) = (cast(a), cast(b));
                let half = |shift: u32| {
                    let (a, b) = (cast((a >> shift) as u16), cast((b >> shift) as u16));
                    let result: u16 = cast(Out::store(f(Out::load(a), In::load(b))));
                    u32::from(result) << shift
                };
                cast(half(0) | half(16))
            },
        );
    }
    each(
        into,
        own,
        other,
        #[inline(always)]
        |a, b| Out::store(f(Out::load(a), In::load(b))),
    );
}

/// Runs [`each`] on the whole blocks of `N` elements, and leaves the slices at what remains.
#[inline(always)]
fn each_block<A: Copy, B: Copy, const N: usize>(
    (into, own, other): (&mut &mut [A], &mut Option<&[A]>, &mut &[B]),
    f: impl Fn([A; N], [B; N]) -> [A; N],
) {
    let (into_blocks, own_blocks, other_blocks);
    (into_blocks, *into) = core::mem::take(into).as_chunks_mut();
    (own_blocks, *own) = own.map(<[_]>::as_chunks).unzip();
    (other_blocks, *other) = other.as_chunks();
    each(into_blocks, own_blocks, other_blocks, f);
}

#[inline(always)]
fn each<A: Copy, B: Copy>(into: &mut [A], own: Option<&[A]>, other: &[B], f: impl Fn(A, B) -> A) {
    match own {
        None => {
            for (into, other) in into.iter_mut().zip(other) {
                *into = f(*into, *other);
            }
        }
        Some(own) => {
            for ((into, own), other) in into.iter_mut().zip(own).zip(other) {
                *into = f(*own, *other);
            }
        }
    }
}

/// Replaces each element of `values` with `f` of it.
#[inline(always)]
pub fn map<F: Format>(values: &mut [u8], f: impl Fn(F::Value) -> F::Value) {
    let mut values: &mut [F::Bytes] = cast_slice_mut(values);
    if F::BLOCKED {
        let blocks;
        (blocks, values) = values.as_chunks_mut();
        for block in blocks {
            let loaded = F::load_block(*block);
            *block = F::store_block(lanes(|i| f(loaded[i])));
        }
    }
    for value in values {
        *value = F::store(f(F::load(*value)));
    }
}

/// Implements [`Format`] for a `$stored` that is computed on as a `$value`.
macro_rules! format_of {
    ($format:ty: $stored:ty as $value:ty, $load:expr, $store:expr $(, $flag:ident)?) => {
        impl Format for $format {
            type Bytes = [u8; size_of::<$stored>()];
            type Value = $value;
            $(const $flag: bool = true;)?

            #[inline(always)]
            fn load(bytes: Self::Bytes) -> $value {
                $load(<$stored>::from_ne_bytes(bytes))
            }

            #[inline(always)]
            fn store(value: $value) -> Self::Bytes {
                <$stored>::to_ne_bytes($store(value))
            }
        }
    };
}

macro_rules! native {
    ($($type:ty),*) => {$(format_of!($type: $type as $type, cast, cast);)*};
}
native!(i8, i16, i32, i64, i128, u8, u16, u32, u64, u128, f32, f64);

/// An integer that is computed on in a type that holds the sum of 65,536 of them.
pub struct Widened<T>(PhantomData<T>);

macro_rules! widened {
    ($($type:ty as $wide:ty),*) => {$(
        format_of!(Widened<$type>: $type as $wide, <$wide>::from, |wide| wide as $type);
    )*};
}
widened!(i8 as i32, i16 as i32, i32 as i64, i64 as i128);
widened!(u8 as u32, u16 as u32, u32 as u64, u64 as u128);

format_of!(f16: f16 as f32, f16::to_f32, f16::from_f32);
format_of!(bf16: u16 as f32, widen_bf16, round_to_bf16, PAIRED);

// The conversions of the `half` crate branch, so loops over them do not vectorise well.
#[inline(always)]
fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
fn round_to_bf16(value: f32) -> u16 {
    // Rounding keeps a NaN whose low half is zero. On x86 every NaN here is such a one, since it
    // is either the default NaN or has the payload of a bf16 operand.
    if !cfg!(target_arch = "x86_64") && value.is_nan() {
        return bf16::NAN.to_bits();
    }
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff).wrapping_add((bits >> 16) & 1) >> 16) as u16
}

impl FloatFormat for f16 {
    const GREATEST: f32 = f16::MAX.to_f32_const();
}

impl FloatFormat for bf16 {
    const GREATEST: f32 = bf16::MAX.to_f32_const();
}

impl FloatFormat for f32 {
    const GREATEST: f32 = f32::MAX;
}

impl FloatFormat for f64 {
    const GREATEST: f64 = f64::MAX;
}
