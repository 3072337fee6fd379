//! Calls that own their buffers, and move by themselves.

use crate::support::{Job, ranks};
use futures::{TryStreamExt, stream::FuturesUnordered};
use rallier::{ErrorKind, ReduceOp::Sum};
use std::sync::Arc;
use std::time::Duration;

#[test]
fn started_calls_finish_with_nobody_polling_and_are_taken_in_any_order() {
    ranks(2, async |gang| {
        let start = |value| gang.start_all_reduce(vec![value; 1 << 20], Sum);
        let mut calls = Vec::from_iter((0..4u32).map(start).enumerate());
        while !calls.iter().all(|(_, call)| call.is_finished()) {
            std::thread::sleep(Duration::from_millis(1));
        }
        calls.rotate_left(gang.rank() + 1);
        for (value, call) in calls {
            let sums = std::thread::spawn(|| call.wait()).join().unwrap().unwrap();
            assert!(sums == vec![2 * value as u32; 1 << 20]);
        }
    });
}

#[test]
fn each_kind_of_call_can_be_started_and_keeps_its_place_among_others() {
    ranks(2, async |gang| {
        let (rank, other) = (gang.rank(), 1 - gang.rank());
        let own = || vec![rank + 1, 10 * (rank + 1)];
        let received = gang.start_recv(vec![0usize; 3], None, 1);
        let object = gang.start_recv_object::<String>(other, 2);
        let broadcast = gang.start_broadcast(own().into_boxed_slice(), 1);
        let gathered = gang.start_all_gather(vec![0; 4], Arc::<[usize]>::from(own()));
        let scattered = gang.start_scatter_uneven(vec![0; 2 * rank], own(), vec![0, 2], 0);
        assert_eq!(gang.all_sum(1).await, Ok(2));
        let scanned = gang.start_exclusive_scan(own(), Sum);
        let last = gang.start_all_reduce_with(own(), |left, right| *left = *right);
        let many = gang.start_all_reduce_many(vec![own(), vec![1]], Sum);
        let exchanged = gang.start_all_to_all_vecs(vec![vec![rank], vec![]]);
        gang.start_barrier().detach();
        gang.start_send_object(rank.to_string(), other, 2)
            .await
            .unwrap();
        assert_eq!(gang.start_send(own(), other, 1).await, Ok(own()));

        assert_eq!(exchanged.await.unwrap().concat(), [&[0, 1][..], &[]][rank]);
        assert_eq!(many.await.unwrap(), [&[3, 30][..], &[2]]);
        assert_eq!(last.await.unwrap(), [2, 20]);
        assert_eq!(scanned.await.unwrap(), [rank, 10 * rank]);
        assert_eq!(scattered.await.unwrap().0, [1, 10][..2 * rank]);
        assert_eq!(gathered.await.unwrap().0, [1, 10, 2, 20]);
        assert_eq!(*broadcast.await.unwrap(), [2, 20]);
        assert_eq!(object.await.unwrap().0, other.to_string());
        let (buffer, received) = received.await.unwrap();
        assert_eq!(buffer[..received.len], [other + 1, 10 * (other + 1)]);
    });
}

/// As one task of a runtime that steals work does.
#[test]
fn a_caller_that_moves_between_threads_is_not_taken_for_a_race() {
    ranks(2, async |gang| {
        if gang.rank() == 1 {
            gang.recv(&mut [0u8], 0, 0).await.unwrap();
        }
        let start = || gang.start_all_reduce(vec![1], Sum);
        let elsewhere = std::thread::scope(|scope| scope.spawn(start).join().unwrap());
        let calls = FuturesUnordered::from_iter([elsewhere, start(), start()]);
        let release = async {
            if gang.rank() == 0 {
                gang.send(&[0u8], 1, 0).await.unwrap();
            }
        };
        let (sums, ()) = smol::future::zip(calls.try_concat(), release).await;
        assert_eq!(sums.unwrap(), [2; 3]);
    });
}

#[test]
fn a_started_call_takes_options_and_fails_as_any_other() {
    Job::new(2).run_owned(async |gang| {
        let error = gang.start_broadcast(vec![1], 2).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        let pair = async || gang.create_gang(&[0, 1]).await.unwrap().unwrap();
        let (labelled, hurried, dropped) = (pair().await, pair().await, pair().await);
        if gang.rank() == 0 {
            drop(dropped.start_all_reduce(vec![1], Sum));
        }
        let error = dropped.recv_any(&mut [0], 0).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.culprit()),
            (ErrorKind::Cancelled, Some(0))
        );
        let call = labelled.starting().label(gang.rank() as u64);
        let error = call.all_reduce(vec![1], Sum).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        if gang.rank() == 0 {
            let call = hurried.starting().timeout(Duration::from_millis(100));
            assert_eq!(call.barrier().await.unwrap_err().kind(), ErrorKind::Timeout);
        }
        gang.close().await.unwrap();
    });
}

#[test]
fn dropped_receives_give_their_messages_back_in_order() {
    ranks(2, async |gang| {
        let lengths = [1, 0, 100_000, 3];
        let values = |index: usize| vec![index as u64; lengths[index]];
        if gang.rank() == 1 {
            for index in 0..4 {
                gang.send(&values(index), 0, 0).await.unwrap();
            }
            return gang.send_object("kept", 0, 1).await.unwrap();
        }
        let first = gang.start_recv(vec![9u64; 5], 1, 0);
        let others = [(); 2].map(|()| gang.start_recv_vec::<u64>(None, 0));
        let object = gang.start_recv_object::<String>(1, 1);
        while !(first.is_finished() && object.is_finished())
            || others.iter().any(|call| !call.is_finished())
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        drop((first, others, object));
        for index in 0..4 {
            assert!(gang.recv_vec::<u64>(1, 0).await.unwrap().0 == values(index));
        }
        assert_eq!(gang.recv_object::<String>(1, 1).await.unwrap().0, "kept");
        // Whatever the progress thread has done by then.
        for number in 0..500u32 {
            let dropped = gang.start_recv_vec::<u32>(0, 2);
            for each in [number, !number] {
                gang.send(&[each], 0, 2).await.unwrap();
            }
            drop(dropped);
            for each in [number, !number] {
                assert_eq!(gang.recv_vec::<u32>(0, 2).await.unwrap().0, [each]);
            }
        }
    });
}

#[test]
fn a_wait_in_a_spawned_future_is_an_error_and_the_gang_goes_on() {
    ranks(2, async |gang| {
        let [first, second] = [(); 2].map(|()| gang.start_all_reduce(vec![1u8; 900_000], Sum));
        let waits = gang.spawn(async move {
            let first = first.wait();
            smol::future::yield_now().await;
            [first, second.wait()]
        });
        for outcome in waits.unwrap().await {
            assert!(outcome.unwrap_err().message().contains("await the call"));
        }
        assert_eq!(gang.start_all_reduce(vec![1], Sum).wait(), Ok(vec![2]));
    });
}
