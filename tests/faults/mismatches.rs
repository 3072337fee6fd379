//! Ranks in different calls get an error that shows both, and never each other's bytes.

use crate::helpers::*;
use crate::support::Job;
use rallier::{Algorithm, ErrorKind, Gang, ReduceOp, Result};

/// Three ranks make `call`, which is told whether it is the odd one. A rank that only sends may
/// not notice before its next call.
fn differ(shown: &[&str], call: impl AsyncFn(&Gang, bool) -> Result<()>) {
    for odd in [0, 2] {
        Job::new(3).run_owned(async |gang| {
            // Two quick ranks may clash while the third is still in here.
            let outcome = gang.barrier().await;
            let outcome = outcome.and(call(&gang, gang.rank() == odd).await);
            let error = outcome.and(gang.barrier().await).unwrap_err();
            assert_blames(&error, ErrorKind::Mismatch, &[odd]);
            assert_says(&error, shown);
        });
    }
}

async fn sum(gang: &Gang, count: usize) -> Result<()> {
    let outcome = gang.all_reduce(&mut vec![1f32; count], ReduceOp::Sum).await;
    outcome.map(|()| panic!("a mismatched all_reduce succeeded"))
}

#[test]
fn another_operation() {
    differ(&["broadcast", "all_reduce"], async |gang, odd| match odd {
        true => gang.broadcast(&mut [1f32; 4], 1).await,
        false => sum(gang, 4).await,
    });
}

#[test]
fn another_length() {
    differ(&["7 f32", "6 f32"], async |gang, odd| {
        sum(gang, 6 + usize::from(odd)).await
    });
}

#[test]
fn a_length_of_zero() {
    differ(&["0 f32", "6 f32"], async |gang, odd| {
        sum(gang, if odd { 0 } else { 6 }).await
    });
}

#[test]
fn a_length_that_takes_another_algorithm() {
    differ(&["3000000 f32", "2 f32"], async |gang, odd| {
        sum(gang, if odd { 3_000_000 } else { 2 }).await
    });
}

#[test]
fn another_type_of_the_same_size() {
    differ(&["i32", "f32"], async |gang, odd| match odd {
        true => gang.all_reduce(&mut [1i32; 4], ReduceOp::Sum).await,
        false => sum(gang, 4).await,
    });
}

#[test]
fn another_reduction() {
    differ(&["Max", "Sum"], async |gang, odd| match odd {
        true => gang.all_reduce(&mut [1f32; 4], ReduceOp::Max).await,
        false => sum(gang, 4).await,
    });
}

#[test]
fn another_root_so_that_ranks_wait_for_each_other() {
    differ(&["broadcast"], async |gang, odd| {
        // Each of the two roots waits for the other.
        let odd_rank = gang.all_sum(u64::from(odd) * gang.rank() as u64).await? as usize;
        let root = if odd { 1 } else { odd_rank };
        let outcome = gang.broadcast(&mut [0u8; 4], root).await;
        outcome.map(|()| panic!("a broadcast without a root succeeded"))
    });
}

#[test]
fn another_algorithm() {
    differ(&["algorithm"], async |gang, odd| {
        let algorithm = if odd {
            Algorithm::Ring
        } else {
            Algorithm::Direct
        };
        let values = &mut [1f32; 300];
        gang.all_reduce(values, ReduceOp::Sum)
            .algorithm(algorithm)
            .await
    });
}

#[test]
fn a_skipped_call() {
    differ(
        &["#2", "barrier", "all_reduce"],
        async |gang, odd| match odd {
            true => Ok(()),
            false => sum(gang, 4).await,
        },
    );
}

#[test]
fn the_bytes_of_a_mismatched_call_are_never_used() {
    Job::new(2).run_owned(async |gang| {
        let mut values = vec![gang.rank() as u8; 100_000 + gang.rank()];
        let outcome = gang.broadcast(&mut values, 0).await;
        assert!(outcome.is_err() || gang.rank() == 0);
        assert!(values.iter().all(|&value| value == gang.rank() as u8));
        assert_eq!(gang.close().await.unwrap_err().kind(), ErrorKind::Mismatch);
    });
}
