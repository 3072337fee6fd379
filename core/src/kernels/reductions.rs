//! The three kinds of reduction, generic over the element's format.
//!
//! Everything here inlines, so that it compiles to the instructions of the table that names it.

use core::marker::PhantomData;

use super::Scale;
use super::format::{FloatFormat, Format, map, zip};
use super::number::{Float, Number, Total};
use crate::ReduceOp;

/// The methods of [`Kernel`](super::Kernel), for one format and operation.
pub trait Reduction {
    /// An accumulator of `fold`.
    type Wide;
    /// The bytes of an element, if the reduction is common enough for a `merge` of its own.
    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    const MERGED: Option<usize> = None;

    fn combine(into: &mut [u8], own: Option<&[u8]>, incoming: &[u8], scale: Scale);

    #[inline(always)]
    fn halve(_values: &mut [u8]) {}

    fn fold(wide: &mut [u8], incoming: &[u8], folded: u32);

    fn narrow(into: &mut [u8], wide: &[u8], ranks: u32);
}

/// Converts elements between two formats of the same values.
#[inline(always)]
fn convert<Out: Format, In: Format<Value = Out::Value>>(into: &mut [u8], from: &[u8]) {
    if size_of::<Out::Bytes>() == size_of::<In::Bytes>() {
        into.copy_from_slice(from);
    } else {
        zip::<Out, In>(into, None, from, |_, value| value);
    }
}

/// Any reduction but `Mean`. `OP` is a [`ReduceOp`]'s discriminant.
pub struct Plain<F, const OP: usize>(PhantomData<F>);

impl<F: Format<Value: Number>, const OP: usize> Reduction for Plain<F, OP> {
    type Wide = F::Value;
    const MERGED: Option<usize> = match OP == ReduceOp::Sum as usize {
        true => Some(size_of::<F::Bytes>()),
        false => None,
    };

    #[inline(always)]
    fn combine(into: &mut [u8], own: Option<&[u8]>, incoming: &[u8], _: Scale) {
        zip::<F, F>(into, own, incoming, |a, b| {
            a.apply(const { ReduceOp::ALL[OP] }, b)
        });
    }

    #[inline(always)]
    fn fold(wide: &mut [u8], incoming: &[u8], folded: u32) {
        if folded == 0 {
            return convert::<F::Value, F>(wide, incoming);
        }
        zip::<F::Value, F>(wide, None, incoming, |a, b| {
            a.apply(const { ReduceOp::ALL[OP] }, b)
        });
    }

    #[inline(always)]
    fn narrow(into: &mut [u8], wide: &[u8], _: u32) {
        convert::<F, F::Value>(into, wide);
    }
}

/// `Mean` on integers: a sum in a wider type, and one division.
pub struct IntegerMean<F>(PhantomData<F>);

impl<F: Format<Value: Total>> Reduction for IntegerMean<F> {
    type Wide = F::Value;

    fn combine(_: &mut [u8], _: Option<&[u8]>, _: &[u8], _: Scale) {
        unreachable!("an integer Mean is folded in rank order");
    }

    #[inline(always)]
    fn fold(wide: &mut [u8], incoming: &[u8], folded: u32) {
        Plain::<F, { ReduceOp::Sum as usize }>::fold(wide, incoming, folded);
    }

    #[inline(always)]
    fn narrow(into: &mut [u8], wide: &[u8], ranks: u32) {
        zip::<F, F::Value>(into, None, wide, |_, total| total.divide(ranks));
    }
}

/// `Mean` on floats: a sum that powers of two keep in range (see [`Scale`]), and one division.
pub struct FloatMean<F>(PhantomData<F>);

impl<V, F> Reduction for FloatMean<F>
where
    V: Float + FloatFormat,
    F: FloatFormat<Value = V>,
{
    type Wide = V;
    const MERGED: Option<usize> = Some(size_of::<F::Bytes>());

    #[inline(always)]
    fn combine(into: &mut [u8], own: Option<&[u8]>, incoming: &[u8], scale: Scale) {
        add_scaled::<V, F, F>(into, own, incoming, scale);
    }

    #[inline(always)]
    fn halve(values: &mut [u8]) {
        map::<F>(values, |value| value * V::halvings(1));
    }

    #[inline(always)]
    fn fold(wide: &mut [u8], incoming: &[u8], folded: u32) {
        if folded == 0 {
            return convert::<V, F>(wide, incoming);
        }
        let scale = Scale {
            own: exponent_for(folded),
            incoming: 0,
            result: exponent_for(folded.saturating_add(1)),
            mean_of: 0,
        };
        add_scaled::<V, V, F>(wide, None, incoming, scale);
    }

    #[inline(always)]
    fn narrow(into: &mut [u8], wide: &[u8], ranks: u32) {
        let divisor = V::from_count(ranks) * V::halvings(exponent_for(ranks));
        let is_exact = ranks.is_power_of_two();
        zip::<F, V>(
            into,
            None,
            wide,
            #[inline(always)]
            |_, sum| {
                // A finite accumulator may itself exceed a narrower format's range.
                let operand = sum.zero_if_finite();
                keep_finite::<V, F>(if is_exact { sum } else { sum / divisor }, operand, operand)
            },
        );
    }
}

/// The least exponent that keeps the sum of `ranks` in range: ⌈log₂ ranks⌉.
#[inline(always)]
fn exponent_for(ranks: u32) -> u8 {
    (u32::BITS - ranks.saturating_sub(1).leading_zeros()) as u8
}

#[inline(always)]
fn add_scaled<V: Float, Out: FloatFormat<Value = V>, In: Format<Value = V>>(
    into: &mut [u8],
    own: Option<&[u8]>,
    incoming: &[u8],
    scale: Scale,
) {
    let own_factor = V::halvings(scale.result.saturating_sub(scale.own));
    let incoming_factor = V::halvings(scale.result.saturating_sub(scale.incoming));
    let add = |a: V, b: V| a * own_factor + b * incoming_factor;
    if scale.mean_of != 0 && Some(scale.mean_of) != 1u32.checked_shl(scale.result.into()) {
        let divisor = V::from_count(scale.mean_of) * V::halvings(scale.result);
        zip::<Out, In>(into, own, incoming, |a, b| {
            keep_finite::<V, Out>(add(a, b) / divisor, a, b)
        });
    } else if scale.result > scale.own.max(scale.incoming) {
        // Both operands are at least halved, so their sum cannot overflow.
        zip::<Out, In>(into, own, incoming, add);
    } else {
        zip::<Out, In>(into, own, incoming, |a, b| {
            keep_finite::<V, Out>(add(a, b), a, b)
        });
    }
}

/// Clamps a `result` that rounding pushed out of `F`'s range. An infinite operand lifts the limit.
#[inline(always)]
fn keep_finite<V: Float, F: FloatFormat<Value = V>>(result: V, a: V, b: V) -> V {
    let limit = a
        .magnitude()
        .or_higher(b.magnitude())
        .or_higher(F::GREATEST);
    (-limit).or_higher(limit.or_lower(result))
}
