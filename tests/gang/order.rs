//! A call takes its place when it is made, and dropping it fails the gang.

use crate::support::{Job, ranks};
use futures_lite::future::{poll_once, zip};
use rallier::{ErrorKind, Gang, GangOptions, ReduceOp};
use std::time::Duration;

#[test]
fn calls_run_in_the_order_they_were_made_whatever_order_they_are_polled_in() {
    ranks(2, async |gang| {
        let (mut ones, mut tens) = (vec![1u32; 300_000], vec![10u32; 300_000]);
        let first = gang.all_reduce(&mut ones, ReduceOp::Sum);
        let second = gang.all_reduce(&mut tens, ReduceOp::Sum);
        let outcomes = match gang.rank() {
            0 => zip(first, second).await,
            _ => zip(second, first).await,
        };
        assert_eq!(outcomes, (Ok(()), Ok(())));
        assert!(ones.iter().all(|&sum| sum == 2) && tens.iter().all(|&sum| sum == 20));
    });
}

#[test]
fn calls_may_be_awaited_on_other_threads() {
    ranks(2, async |gang| {
        let mut values: Vec<[u64; 1]> = (0..200).map(|number| [number]).collect();
        let mut calls: [Vec<_>; 3] = Default::default();
        for (number, value) in values.iter_mut().enumerate() {
            calls[(number + gang.rank()) % 3].push(gang.all_reduce(value, ReduceOp::Sum));
        }
        std::thread::scope(|scope| {
            for calls in calls {
                let finish = |call| rallier::block_on::<rallier::Result<()>>(call).unwrap();
                scope.spawn(move || calls.into_iter().for_each(finish));
            }
        });
        assert!(values.into_iter().eq((0..200).map(|number| [2 * number])));
    });
}

#[test]
fn awaiting_a_call_behind_one_that_nobody_polls_is_an_error() {
    // The grace period is the timeout, where that is short.
    let gang = Gang::builder().rank(0).size(1);
    let gang = gang.timeout(Duration::from_millis(300));
    rallier::block_on(async {
        let gang = gang.build().await.unwrap();
        let _neglected = gang.barrier();
        let error = gang.all_sum(1).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfOrder, "{error}");
        assert!(error.message().contains("nobody polls"), "{error}");
    });
}

#[test]
fn dropping_an_unfinished_call_fails_the_gang_on_every_member() {
    for polled in [false, true] {
        Job::new(3).run_owned(async |gang| {
            let mut values = vec![1f32; 8 << 20];
            let mut call = gang.all_reduce(&mut values, ReduceOp::Sum);
            let error = if gang.rank() == 1 {
                assert!(!polled || poll_once(&mut call).await.is_none());
                drop(call);
                gang.barrier().await.unwrap_err()
            } else {
                call.await.unwrap_err()
            };
            assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
            assert_eq!(error.culprits(), [1], "{error}");
            assert!(error.message().contains("all_reduce"), "{error}");
            assert!(gang.barrier().await.is_err());
        });
    }
}

#[test]
fn a_leaked_call_fails_the_next_one_and_its_buffer_is_left_alone() {
    ranks(2, async |parent| {
        let patience = Duration::from_millis([100_000, 300][parent.rank()]);
        let gang = parent.create_gang_with(&[0, 1], GangOptions::new().timeout(patience));
        let gang = gang.await.unwrap().unwrap();
        let mut values = vec![1f32; 8 << 20];
        let mut call = gang.all_reduce(&mut values, ReduceOp::Sum);
        if gang.rank() == 0 {
            return assert_eq!(call.await.unwrap_err().culprits(), [1]);
        }
        assert!(poll_once(&mut call).await.is_none());
        std::mem::forget(call);
        values.fill(7.0);
        assert!(gang.barrier().await.is_err());
        assert!(values.iter().all(|&value| value == 7.0));
    });
}
