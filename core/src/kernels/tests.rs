//! Every kernel, on each instruction set, against arithmetic written the plain way.

extern crate std;

use std::{format, string::ToString, vec, vec::Vec};

use bytemuck::{bytes_of, cast_slice, pod_read_unaligned};
use half::{bf16, f16};

use super::{Kernel, Scale, stream_copy};
use crate::{DataType, Element, ReduceOp};

trait Reference: Element {
    fn special() -> Vec<Self>;

    /// `op` over `ranks` in order, in the accumulator's precision.
    fn reduce(op: ReduceOp, ranks: &[Self]) -> Self;

    fn same(self, other: Self) -> bool {
        bytes_of(&self) == bytes_of(&other)
    }

    /// Whether power-of-two scaling is exact for this value.
    fn ordinary(self) -> bool {
        true
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Reference for $type {
            fn special() -> Vec<Self> {
                vec![0, 1, 100, !0, Self::MIN, Self::MIN + 1, Self::MAX, Self::MAX - 1]
            }

            fn reduce(op: ReduceOp, ranks: &[Self]) -> Self {
                let values = ranks.iter().map(|&value| value as i128);
                let total = values.reduce(|a, b| match op {
                    ReduceOp::Sum | ReduceOp::Mean => a + b,
                    ReduceOp::Product => a.wrapping_mul(b),
                    ReduceOp::Min => a.min(b),
                    ReduceOp::Max => a.max(b),
                    ReduceOp::BitAnd => a & b,
                    ReduceOp::BitOr => a | b,
                    ReduceOp::BitXor => a ^ b,
                });
                let divisor = if op == ReduceOp::Mean { ranks.len() } else { 1 };
                (total.unwrap() / divisor as i128) as Self
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($type:ident in $wide:ident by $narrow:expr),*) => {$(
        impl Reference for $type {
            fn special() -> Vec<Self> {
                let positive = [
                    $narrow(0.0), $narrow(1.0), $narrow(3.0), $narrow(0.1), Self::EPSILON, Self::MAX,
                    Self::MIN_POSITIVE, Self::from_bits(1), Self::INFINITY, Self::NAN,
                    Self::from_bits(!0), Self::from_bits(Self::INFINITY.to_bits() + 1),
                ];
                positive.into_iter().flat_map(|value| [value, -value]).collect()
            }

            fn reduce(op: ReduceOp, ranks: &[Self]) -> Self {
                let values = ranks.iter().map(|&value| $wide::from(value));
                let total = values.reduce(|a, b| match op {
                    _ if a.is_nan() || b.is_nan() => $wide::NAN,
                    ReduceOp::Product => a * b,
                    ReduceOp::Min => core::cmp::min_by(a, b, $wide::total_cmp),
                    ReduceOp::Max => core::cmp::max_by(a, b, $wide::total_cmp),
                    _ => a + b,
                });
                let divisor = if op == ReduceOp::Mean { ranks.len() } else { 1 };
                $narrow(total.unwrap() / divisor as $wide)
            }

            fn same(self, other: Self) -> bool {
                self.to_bits() == other.to_bits() || self.is_nan() && other.is_nan()
            }

            fn ordinary(self) -> bool {
                let size = $wide::from(self).abs();
                size == 0.0
                    || !size.is_finite()
                    || ($wide::MIN_POSITIVE * 1e10..$wide::MAX / 16.0).contains(&size)
            }
        }
    )*};
}
floats!(f16 in f32 by f16::from_f32, bf16 in f32 by bf16::from_f32);
floats!(f32 in f32 by f32::from, f64 in f64 by f64::from);

/// The portable kernel and the one that this processor gets.
fn kernels<T: Element>(op: ReduceOp) -> Vec<Kernel> {
    let tables = T::tables()[op as usize].as_ref();
    let portable = tables.map(|tables| Kernel(&tables.portable));
    portable.into_iter().chain(Kernel::new::<T>(op)).collect()
}

/// Each rank's elements. Ranks 0 and 1 hold every pair of special values; the rest is random.
fn inputs<T: Reference>(ranks: usize) -> Vec<Vec<T>> {
    let special = T::special();
    let mut state = 1u64;
    let mut element = |rank: usize, i: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        let random = (state ^ (state >> 32)).to_le_bytes();
        match (rank, i / special.len()) {
            (0, row) if row < special.len() => special[row],
            (_, row) if row < special.len() => special[i * rank % special.len()],
            _ => pod_read_unaligned(&random[..size_of::<T>()]),
        }
    };
    let mut row = |rank| (0..2003).map(|i| element(rank, i)).collect();
    (0..ranks).map(&mut row).collect()
}

/// The values' bytes, from index 1.
fn misaligned<T: Element>(values: &[T]) -> Vec<u8> {
    [&[0], cast_slice(values)].concat()
}

#[track_caller]
fn assert_reduced<T: Reference>(op: ReduceOp, inputs: &[Vec<T>], result: &[u8]) {
    for (i, got) in result.chunks(size_of::<T>()).enumerate() {
        let ranks: Vec<T> = inputs.iter().map(|input| input[i]).collect();
        if op != ReduceOp::Mean || ranks.iter().all(|value| value.ordinary()) {
            let (got, expected) = (pod_read_unaligned::<T>(got), T::reduce(op, &ranks));
            assert!(
                got.same(expected),
                "{op} of {ranks:?} gave {got:?}, not {expected:?}"
            );
        }
    }
}

fn in_rank_order<T: Element>(kernel: Kernel, inputs: &[Vec<T>]) -> Vec<u8> {
    let mut wide = vec![0xA5; 1 + inputs[0].len() * kernel.wide_size()];
    for (folded, input) in inputs.iter().enumerate() {
        kernel.fold(&mut wide[1..], &misaligned(input)[1..], folded as u32);
    }
    let mut result = vec![0xA5; size_of_val(&inputs[0][..])];
    kernel.narrow(&mut result, &wide[1..], inputs.len() as u32);
    result
}

fn check<T: Reference>() {
    let pair = Scale {
        own: 0,
        incoming: 0,
        result: 1,
        mean_of: 2,
    };
    let all = inputs::<T>(7);
    for &op in ReduceOp::ALL {
        let refused = T::DATA_TYPE.is_float() && op.name().starts_with("Bit");
        assert_eq!(Kernel::of(T::DATA_TYPE, op).is_none(), refused);
        for kernel in kernels::<T>(op) {
            for ranks in [1, 2, 3, 4, 7] {
                assert_reduced(op, &all[..ranks], &in_rank_order(kernel, &all[..ranks]));
            }
            if op == ReduceOp::Mean && !T::DATA_TYPE.is_float() {
                continue;
            }
            for len in (0..70).chain([all[0].len()]) {
                let (a, b) = (misaligned(&all[0][..len]), misaligned(&all[1][..len]));
                let (mut in_place, mut swapped) = (a.clone(), vec![0xA5; a.len()]);
                kernel.combine(&mut in_place[1..], None, &b[1..], pair);
                kernel.combine(&mut swapped[1..], Some(&b[1..]), &a[1..], pair);
                assert_reduced(op, &all[..2], &in_place[1..]);
                assert_reduced(op, &all[..2], &swapped[1..]);
            }
        }
    }
}

#[test]
fn every_reduction_matches_the_reference() {
    macro_rules! each {
        ($($type:ty),*) => { $(check::<$type>();)* };
    }
    each!(i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64);
}

/// Merges `inputs` in place, into the first `targets` of them, and compares with the portable fold.
#[cfg(feature = "std")]
fn check_merge<T: Reference>(op: ReduceOp, inputs: &[Vec<T>], targets: usize) {
    let [portable, kernel] = kernels::<T>(op)[..] else {
        return;
    };
    let expected = in_rank_order(portable, inputs);
    let mut buffers: Vec<_> = inputs.iter().map(|input| misaligned(input)).collect();
    let into: Vec<_> = buffers.iter_mut().map(|it| it[1..].as_mut_ptr()).collect();
    let from: Vec<_> = into.iter().map(|it| it.cast_const()).collect();
    let merge = super::Merge::new(kernel, size_of::<T>(), inputs.len() as u32);
    // SAFETY: the buffers are that long, and apart.
    unsafe { merge.run(&into[..targets], &from, expected.len()) };
    for buffer in &buffers[..targets] {
        let pairs = (buffer[1..].chunks(size_of::<T>())).zip(expected.chunks(size_of::<T>()));
        for (i, (got, expected)) in pairs.enumerate() {
            let [got, expected] = [got, expected].map(pod_read_unaligned::<T>);
            let ranks = || inputs.iter().map(|input| input[i]).collect::<Vec<_>>();
            assert!(
                got.same(expected),
                "{op} of {:?} gave {got:?}, not {expected:?}",
                ranks()
            );
        }
    }
}

#[cfg(feature = "std")]
#[test]
fn a_merge_has_the_bits_of_a_fold_at_every_length() {
    fn check<T: Reference>() {
        let all = inputs::<T>(7);
        for (&op, ranks) in ReduceOp::ALL
            .iter()
            .flat_map(|op| [2, 3, 4, 7].map(|n| (op, n)))
        {
            for len in [0, 1, 2, 5, 31, 32, 33, 127, 128, 161, 2003] {
                let cut: Vec<_> = all[..ranks].iter().map(|it| it[..len].to_vec()).collect();
                check_merge(op, &cut, 1);
                check_merge(op, &cut, ranks);
            }
        }
    }
    macro_rules! each {
        ($($type:ty),*) => { $(check::<$type>();)* };
    }
    each!(i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64);
}

#[cfg(feature = "std")]
#[test]
fn a_merge_rounds_every_16_bit_float_as_a_fold_does() {
    fn check<T: Reference>() {
        // Near neighbours make ties, and the farther ones every other remainder.
        for step in [0, 1, 3, 127, 129, 1023, 1025, 5000, 0x7fff, 0x8000, 0x8001] {
            let row = |rank: u16| {
                let bits = |bits: u16| bits.wrapping_add(rank.wrapping_mul(step)).to_ne_bytes();
                (0..=u16::MAX)
                    .map(|it| pod_read_unaligned::<T>(&bits(it)))
                    .collect()
            };
            let all: Vec<_> = (0..4).map(row).collect();
            for ranks in 2..=4 {
                check_merge(ReduceOp::Sum, &all[..ranks], 1);
                check_merge(ReduceOp::Mean, &all[..ranks], 1);
            }
        }
    }
    check::<f16>();
    check::<bf16>();
}

/// A Mean taken one rank at a time, as a ring takes it.
fn chained_mean<T: Element>(kernel: Kernel, inputs: &[Vec<T>]) -> Vec<u8> {
    let exponent = |ranks: usize| ranks.next_power_of_two().ilog2() as u8;
    let mut partial = cast_slice(&inputs[0]).to_vec();
    for (held, input) in inputs.iter().enumerate().skip(1) {
        let mean_of = if held + 1 == inputs.len() {
            held as u32 + 1
        } else {
            0
        };
        let scale = Scale {
            own: exponent(held),
            incoming: 0,
            result: exponent(held + 1),
            mean_of,
        };
        kernel.combine(&mut partial, None, cast_slice(input), scale);
    }
    partial
}

#[test]
fn a_chained_mean_has_the_bits_of_the_sum_divided() {
    for ranks in 2..=9 {
        let inputs = inputs::<f32>(ranks);
        for kernel in kernels::<f32>(ReduceOp::Mean) {
            assert_reduced(ReduceOp::Mean, &inputs, &chained_mean(kernel, &inputs));
        }
    }
}

#[test]
fn instruction_sets_agree_on_a_mean_even_at_the_ends_of_the_range() {
    fn agree<T: Reference>() {
        let inputs = inputs::<T>(7);
        let both = kernels::<T>(ReduceOp::Mean);
        for mean in [chained_mean::<T>, in_rank_order::<T>] {
            let (portable, vector) = (mean(both[0], &inputs), mean(both[1], &inputs));
            for (a, b) in portable
                .chunks(size_of::<T>())
                .zip(vector.chunks(size_of::<T>()))
            {
                assert!(
                    T::same(pod_read_unaligned(a), pod_read_unaligned(b)),
                    "{a:?} {b:?}"
                );
            }
        }
    }
    agree::<f16>();
    agree::<bf16>();
    agree::<f32>();
    agree::<f64>();
}

#[test]
fn a_mean_of_the_greatest_floats_is_finite_and_of_infinities_is_not() {
    fn extremes<T: Element + Into<f64> + core::ops::Neg<Output = T>>(greatest: T, infinity: T) {
        let values = [greatest, -greatest, infinity, -infinity].repeat(5);
        for ranks in 2..=40 {
            let inputs = vec![values.clone(); ranks];
            for kernel in kernels::<T>(ReduceOp::Mean) {
                for mean in [
                    chained_mean(kernel, &inputs),
                    in_rank_order(kernel, &inputs),
                ] {
                    for (got, &expected) in mean.chunks(size_of::<T>()).zip(&values) {
                        let got = pod_read_unaligned::<T>(got);
                        let ratio = got.into() / expected.into();
                        assert!(
                            got == expected || (0.9..=1.0).contains(&ratio),
                            "{ranks}: {got:?}"
                        );
                    }
                }
            }
        }
    }
    extremes(f16::MAX, f16::INFINITY);
    extremes(bf16::MAX, bf16::INFINITY);
    extremes(f32::MAX, f32::INFINITY);
    extremes(f64::MAX, f64::INFINITY);
}

#[test]
fn an_integer_mean_holds_65536_ranks() {
    fn extremes<T: Reference>() {
        let kernel = Kernel::new::<T>(ReduceOp::Mean).unwrap();
        let mean = in_rank_order(kernel, &vec![T::special(); 65_536]);
        assert_eq!(mean, cast_slice::<T, u8>(&T::special()));
    }
    extremes::<i16>();
    extremes::<u16>();
    extremes::<i64>();
    extremes::<u64>();
}

#[test]
fn only_a_float_mean_halves() {
    let three = [f16::from_f32(3.0); 19];
    for (op, expected) in [(ReduceOp::Mean, 1.5), (ReduceOp::Sum, 3.0)] {
        for kernel in kernels::<f16>(op) {
            let mut values = three;
            kernel.halve(bytemuck::cast_slice_mut(&mut values));
            assert_eq!(values, [f16::from_f32(expected); 19]);
        }
    }
}

#[test]
fn stream_copy_copies_at_any_alignment_and_nothing_more() {
    let from: Vec<u8> = (1..=255).collect();
    for start in 0..65 {
        for len in [0, 1, 63, 64, 65, 128, 255] {
            let mut into = [0; 400];
            stream_copy(&mut into[start..start + len], &from[..len]);
            assert_eq!(into[start..start + len], from[..len]);
            assert_eq!(into.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }
}

#[test]
fn names_parse_in_any_case_and_lists_follow_the_discriminants() {
    for (i, &data_type) in DataType::ALL.iter().enumerate() {
        assert_eq!(data_type as usize, i);
        assert_eq!(format!("{data_type}").to_uppercase().parse(), Ok(data_type));
    }
    for (i, &op) in ReduceOp::ALL.iter().enumerate() {
        assert_eq!(op as usize, i);
        assert_eq!(format!("{op}").to_lowercase().parse(), Ok(op));
    }
    let error = "avg".parse::<ReduceOp>().unwrap_err().to_string();
    assert!(error.starts_with("expected one of Sum, Mean, "), "{error}");
}
