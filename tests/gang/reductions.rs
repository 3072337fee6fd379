//! Every element type under every reduction, and the values at their edges.

use crate::support::ranks;
use rallier::{Algorithm, Element, Gang, Operation, ReduceOp, bf16, f16};
use std::fmt::Debug;

const COUNT: usize = 301;

fn noise(rank: usize, index: usize) -> u64 {
    let seed = (rank as u64 + 1) << 32 | index as u64;
    let mixed = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 1 ^ mixed
}

/// Reduces `given(rank, index)` in all three ways, and compares with `wanted` of each column.
async fn check<T: Element + PartialEq + Debug>(
    gang: &Gang,
    op: ReduceOp,
    given: impl Fn(usize, usize) -> T,
    wanted: impl Fn(Vec<T>) -> T,
) {
    let (rank, size) = (gang.rank(), gang.size());
    let column = |index| wanted((0..size).map(|rank| given(rank, index)).collect());
    let own = Vec::from_iter((0..size * COUNT).map(|index| given(rank, index)));
    let wanted = Vec::from_iter((0..size * COUNT).map(column));
    let case = format!("{op} of {}", T::DATA_TYPE);

    let mut all = own.clone();
    gang.all_reduce(&mut all, op).await.unwrap();
    assert_eq!(all, wanted, "{case}");

    let mut block = own[..COUNT].to_vec();
    gang.reduce_scatter(&mut block, &own, op).await.unwrap();
    assert_eq!(block, wanted[rank * COUNT..][..COUNT], "{case}");

    let mut all = own.clone();
    gang.reduce(&mut all, op, 1).await.unwrap();
    assert_eq!(all, if rank == 1 { wanted } else { own }, "{case}");
}

#[test]
fn integers_wrap_and_their_mean_rounds_toward_zero() {
    macro_rules! check_types {
        ($gang:ident: $($type:ty)*) => {$(
            let pairwise: [(ReduceOp, fn($type, $type) -> $type); 7] = [
                (ReduceOp::Sum, <$type>::wrapping_add),
                (ReduceOp::Product, <$type>::wrapping_mul),
                (ReduceOp::Min, Ord::min),
                (ReduceOp::Max, Ord::max),
                (ReduceOp::BitAnd, |a, b| a & b),
                (ReduceOp::BitOr, |a, b| a | b),
                (ReduceOp::BitXor, |a, b| a ^ b),
            ];
            let given = |rank, index| noise(rank, index) as $type;
            for (op, combine) in pairwise {
                check($gang, op, given, |all| all.into_iter().reduce(combine).unwrap()).await;
            }
            let mean = |all: Vec<$type>| {
                (all.iter().map(|&each| each as i128).sum::<i128>() / all.len() as i128) as $type
            };
            check($gang, ReduceOp::Mean, given, mean).await;
            for extreme in [<$type>::MIN, <$type>::MAX, 100] {
                check($gang, ReduceOp::Mean, |_, _| extreme, |_| extreme).await;
            }
        )*};
    }
    for size in [2, 3] {
        ranks(size, async |gang| {
            check_types!(gang: i8 i16 i32 i64 u8 u16 u32 u64);
        });
    }
}

async fn check_float<T>(gang: &Gang, from: fn(f64) -> T, greatest: T)
where
    T: Element + PartialEq + Debug + Into<f64>,
{
    // Small enough that every order of combining them is exact, in bf16 too.
    let given = |rank, index| from((noise(rank, index) % 7) as f64 - 3.0);
    type Reference = fn(&[f64]) -> f64;
    let exact: [(ReduceOp, Reference); 5] = [
        (ReduceOp::Sum, |all| all.iter().sum()),
        (ReduceOp::Product, |all| all.iter().product()),
        (ReduceOp::Min, |all| all.iter().copied().fold(9.0, f64::min)),
        (ReduceOp::Max, |all| {
            all.iter().copied().fold(-9.0, f64::max)
        }),
        (ReduceOp::Mean, |all| {
            all.iter().sum::<f64>() / all.len() as f64
        }),
    ];
    for (op, reduce) in exact {
        let wanted = |all: Vec<T>| from(reduce(&Vec::from_iter(all.into_iter().map(T::into))));
        check(gang, op, given, wanted).await;

        for owner in 0..gang.size() {
            let own = if gang.rank() == owner { f64::NAN } else { 1.0 };
            let mut values = [from(own); 37];
            gang.all_reduce(&mut values, op).await.unwrap();
            assert!(values.iter().all(|&value| value.into().is_nan()), "{op}");
        }
    }
    for &algorithm in Operation::AllReduce.algorithms() {
        let mut values = [greatest; 37];
        let mean = gang.all_reduce(&mut values, ReduceOp::Mean);
        mean.algorithm(algorithm).await.unwrap();
        let near = |&value: &T| (0.98..=1.0).contains(&(value.into() / greatest.into()));
        assert!(values.iter().all(near), "{algorithm}: {values:?}");
    }
}

#[test]
fn floats_give_the_exact_result_keep_nan_and_never_overflow_in_a_mean() {
    for size in [2, 3, 4] {
        ranks(size, async |gang| {
            check_float(gang, f16::from_f64, f16::MAX).await;
            check_float(gang, bf16::from_f64, bf16::MAX).await;
            check_float(gang, |value| value as f32, f32::MAX).await;
            check_float(gang, |value| value, f64::MAX).await;
        });
    }
}

async fn assert_same_bits(gang: &Gang, op: ReduceOp, algorithm: Algorithm) {
    let mut values = Vec::from_iter((0..COUNT).map(|index| {
        let noise = noise(gang.rank(), index);
        match index % 2 {
            0 => [0.0, -0.0][noise as usize >> 9 & 1],
            _ => noise as i32 as f32 / 7e8,
        }
    }));
    let call = gang.all_reduce(&mut values, op);
    call.algorithm(algorithm).await.unwrap();
    let bits = Vec::from_iter(values.iter().map(|value| value.to_bits()));
    let mut everyones = vec![0; gang.size() * COUNT];
    gang.all_gather(&mut everyones, &bits).await.unwrap();
    let same = everyones.chunks(COUNT).all(|theirs| theirs == bits);
    assert!(same, "{op} by {algorithm}");
}

#[test]
fn every_rank_ends_with_the_same_bits() {
    use ReduceOp::{Max, Mean, Min, Product, Sum};
    for size in [2, 5] {
        ranks(size, async |gang| {
            for &algorithm in Operation::AllReduce.algorithms() {
                for op in [Sum, Mean, Product, Min, Max] {
                    assert_same_bits(gang, op, algorithm).await;
                }
            }
        });
    }
}
