//! A call takes its place when it is made, and dropping it fails the gang.

use crate::support::{Job, ranks};
use futures::stream::FuturesUnordered;
use futures::{TryFutureExt, TryStreamExt};
use rallier::{ErrorKind, Gang, GangOptions, Pending, ReduceOp, block_on};
use smol::future::{poll_once, zip};
use std::cell::Cell;
use std::pin::Pin;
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
            assert_eq!(gang.barrier().await.unwrap_err().message(), error.message());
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
        assert_eq!(
            gang.barrier().await.unwrap_err().kind(),
            ErrorKind::OutOfOrder
        );
        assert!(values.iter().all(|&value| value == 7.0));
    });
}

/// Rank 0 makes each of `calls` on a thread of its own, while rank 1 waits for that to fail.
fn race(calls: impl Fn(&Gang) -> rallier::Result<()> + Sync) {
    Job::new(2).run_owned(async |gang| {
        let errors = match gang.rank() {
            0 => std::thread::scope(|scope| {
                let threads = [(); 2].map(|()| scope.spawn(|| calls(&gang).unwrap_err()));
                threads.map(|thread| thread.join().unwrap()).to_vec()
            }),
            _ => vec![gang.recv(&mut [0u8], 0, 0).await.unwrap_err()],
        };
        for error in errors {
            assert_eq!(
                (error.kind(), error.culprit()),
                (ErrorKind::OutOfOrder, Some(0)),
                "{error}"
            );
            assert!(error.message().contains(".label(n)"), "{error}");
            assert!(error.message().contains("start_all_reduce"), "{error}");
        }
    });
}

#[test]
fn two_threads_that_wait_at_once_in_calls_of_one_shape_fail_the_gang() {
    race(|gang| block_on(gang.all_reduce(&mut [1f32; 9], ReduceOp::Sum)));
    race(|gang| block_on(gang.all_sum(1)).map(drop));
    race(|gang| {
        gang.start_all_reduce(vec![1f32; 9], ReduceOp::Sum)
            .wait()
            .map(drop)
    });
    race(|gang| {
        let own = gang.clone();
        block_on(gang.spawn(async move { own.all_sum(1).await })?).map(drop)
    });
    race(|gang| block_on(gang.all_gather_objects(&1u8)).map(drop));
    race(|gang| block_on(gang.create_gang(&[0, 1])).map(drop));
}

#[test]
fn threads_may_wait_at_once_in_calls_that_cannot_be_taken_for_each_other() {
    type Call = fn(&Gang, u64) -> Pin<Box<dyn Future<Output = rallier::Result<()>> + '_>>;
    let calls: [Call; 5] = [
        |gang, _| Box::pin(gang.barrier()),
        |gang, _| Box::pin(gang.all_reduce::<f32>(&mut [], ReduceOp::Sum)),
        |gang, n| Box::pin(gang.all_reduce(vec![1; 1 + n as usize].leak(), ReduceOp::Sum)),
        |gang, n| Box::pin(gang.all_reduce(vec![1].leak(), ReduceOp::Sum).label(n)),
        |gang, n| Box::pin(gang.all_sum(1).label(n).map_ok(drop)),
    ];
    ranks(2, async |gang| {
        for call in calls {
            // Rank 1 comes only when both threads of rank 0 have waited.
            if gang.rank() == 1 {
                gang.recv(&mut [0u8], 0, 0).await.unwrap();
            }
            std::thread::scope(|scope| {
                for number in 0..2 {
                    let (waits, has_waited) = std::sync::mpsc::channel();
                    scope.spawn(move || {
                        block_on(async {
                            let mut call = call(gang, number);
                            let early = poll_once(&mut call).await;
                            waits.send(()).unwrap();
                            match early {
                                Some(outcome) => outcome.unwrap(),
                                None => call.await.unwrap(),
                            }
                        });
                    });
                    has_waited.recv().unwrap();
                }
                if gang.rank() == 0 {
                    block_on(gang.send(&[0u8], 1, 0)).unwrap();
                }
            });
        }
    });
}

#[test]
fn a_queued_call_is_not_woken_by_those_before_it() {
    const CALLS: usize = 2000;
    ranks(2, async |gang| {
        let (mut values, polls) = (vec![[1u32]; CALLS], &Cell::new(0));
        let calls = values.iter_mut().enumerate().map(|(number, value)| {
            let mut call = gang.all_reduce(value, ReduceOp::Sum);
            std::future::poll_fn(move |cx| {
                polls.set(polls.get() + usize::from(gang.completed_calls() < number as u64));
                Pin::new(&mut call).poll(cx)
            })
        });
        // Each has a waker of its own, and the last is polled first.
        let calls = FuturesUnordered::from_iter(Vec::from_iter(calls).into_iter().rev());
        calls.try_collect::<()>().await.unwrap();
        assert!(values == [[2]; CALLS]);
        assert!(
            (CALLS - 1..10 * CALLS).contains(&polls.get()),
            "{} polls",
            polls.get()
        );
    });
}

#[test]
fn calls_with_other_labels_or_element_types_are_a_mismatch() {
    type Mark = for<'a> fn(Pending<'a>, usize) -> Pending<'a>;
    let marks: [(Mark, &str); 4] = [
        (
            |call, rank| call.label(rank as u64 * (1 << 40)),
            "their labels",
        ),
        (
            |call, rank| if rank == 0 { call.label(0) } else { call },
            "whether they have a label",
        ),
        (
            |call, rank| call.element_type(["bool", "float8_e5m2"][rank]),
            "their element types",
        ),
        (
            |call, rank| {
                if rank == 0 {
                    call.element_type("bool")
                } else {
                    call
                }
            },
            "their element types",
        ),
    ];
    for (mark, difference) in marks {
        Job::new(2).run_owned(async |gang| {
            let mut values = [1u8; 4];
            mark(gang.all_reduce(&mut values, ReduceOp::Max), 0)
                .await
                .unwrap();
            gang.send_recv(&[0u8], 1 - gang.rank(), &mut [0u8], 1 - gang.rank(), 0)
                .await
                .unwrap();
            let call = mark(gang.all_reduce(&mut values, ReduceOp::Max), gang.rank());
            let error = call.await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            assert!(
                error
                    .message()
                    .contains(&format!("they differ in {difference};")),
                "{error}"
            );
        });
    }
}

#[test]
fn an_option_that_is_given_after_the_first_poll_is_not_ignored() {
    type Late = for<'a> fn(Pending<'a>) -> Pending<'a>;
    let options: [(Late, ErrorKind, &str); 2] = [
        (
            |call| call.label(5),
            ErrorKind::Cancelled,
            "an option after it was first polled",
        ),
        (
            |call| call.timeout(Duration::from_millis(100)),
            ErrorKind::Timeout,
            "call #2, all_reduce(Max) of 4 u8, has waited",
        ),
    ];
    for (late, kind, text) in options {
        Job::new(2).run_owned(async |gang| {
            gang.barrier().await.unwrap();
            let mut values = [1u8; 4];
            let error = if gang.rank() == 0 {
                let mut call = gang.all_reduce(&mut values, ReduceOp::Max);
                assert!(poll_once(&mut call).await.is_none());
                late(call).await.unwrap_err()
            } else {
                let receive = gang.recv(&mut values, 0, 0);
                receive.timeout(Duration::from_secs(10)).await.unwrap_err()
            };
            assert_eq!(error.kind(), kind, "{error}");
            assert!(error.message().contains(text), "{error}");
        });
    }
}

#[test]
fn a_spawned_call_takes_its_place_before_the_next_call_of_its_thread() {
    ranks(2, async |gang| {
        for _ in 0..200 {
            let own = gang.clone();
            let spawned = gang.spawn(async move { own.all_sum(1).await }).unwrap();
            assert_eq!((gang.all_sum(10).await, spawned.await), (Ok(20), Ok(2)));
        }
    });
}

#[test]
fn a_reason_for_an_abort_cannot_steer_a_terminal() {
    Job::new(2).run_owned(async |gang| {
        if gang.rank() == 0 {
            gang.abort("é\x1b[2J\nforged\u{202e}");
        }
        let error = gang.barrier().await.unwrap_err();
        assert!(
            error
                .message()
                .contains(r"aborted the gang: é\u{1b}[2J\nforged\u{202e}"),
            "{error}"
        );
    });
}
