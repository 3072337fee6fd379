//! A shared buffer is the program's again once its call has failed, or was dropped or leaked.

use crate::helpers::*;
use crate::support::Job;
use rallier::{ErrorKind, Gang, ReduceOp, SharedBuffer};
use smol::future::poll_once;

const LEN: usize = 300_001;

fn filled(value: u32) -> SharedBuffer<u32> {
    let mut buffer = SharedBuffer::zeroed(LEN).unwrap();
    buffer.fill(value);
    buffer
}

async fn tell(gang: &Gang, peer: usize) {
    gang.send::<u8>(&[], peer, 0).await.unwrap();
}

async fn hear(gang: &Gang, peer: usize) {
    gang.recv::<u8>(&mut [], peer, 0).await.unwrap();
}

#[test]
fn a_peer_that_comes_late_neither_writes_nor_trusts_a_buffer_that_was_taken_back() {
    let ways = ["dropped", "leaked", "leaked slice"];
    for (way, gathers) in ways.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        Job::new(2).backend("shm").run_owned(async |job| {
            let (gang, mut buffer) = (job.split(Some(0), 0).await.unwrap().unwrap(), filled(1));
            let range = 3..LEN - 6;
            gang.shared()
                .all_reduce(buffer.part(range.clone()), ReduceOp::Max)
                .await
                .unwrap();
            tell(&job, 1 - job.rank()).await;
            hear(&job, 1 - job.rank()).await;
            let lend = |part| match gathers {
                true => gang.shared().all_gather_in_place(part),
                false => gang.shared().all_reduce(part, ReduceOp::Sum),
            };
            if job.rank() == 1 {
                // It opens the call while the gang still works, and goes on when it is too late.
                let call = lend(buffer.part(range.clone()));
                let mut call = call.timeout(std::time::Duration::from_millis(500));
                assert!(poll_once(&mut call).await.is_none());
                tell(&job, 0).await;
                hear(&job, 0).await;
                call.await.unwrap_err();
                tell(&job, 0).await;
            } else {
                hear(&job, 1).await;
                let mut call = match way {
                    "leaked slice" if gathers => {
                        gang.all_gather_in_place(&mut buffer[range.clone()])
                    }
                    "leaked slice" => gang.all_reduce(&mut buffer[range.clone()], ReduceOp::Sum),
                    _ => lend(buffer.part(range.clone())),
                };
                assert!(poll_once(&mut call).await.is_none());
                match way {
                    "dropped" => drop(call),
                    _ => std::mem::forget(call),
                }
                assert!(buffer[..3] == [1; 3] && buffer[LEN - 6..] == [1; 6]);
                buffer.fill(50);
                tell(&job, 1).await;
                hear(&job, 1).await;
                assert!(buffer[..] == [50; LEN], "{way}");
            }
            buffer.fill(job.rank() as u32 + 1);
            job.shared()
                .all_reduce(&mut buffer, ReduceOp::Sum)
                .await
                .unwrap();
            assert!(buffer[..] == [3; LEN]);
        });
    }
}

#[test]
fn a_frozen_rank_that_wakes_changes_nothing() {
    let job = Job::new(3).backend("shm").env(HEARTBEAT, 1).victim(2);
    job.run_owned(async |gang| {
        let mut buffer = filled(1);
        gang.shared()
            .all_reduce(&mut buffer, ReduceOp::Max)
            .await
            .unwrap();
        ready_for(2, &gang).await;
        if gang.rank() == 2 {
            let mut call = gang.shared().all_reduce(&mut buffer, ReduceOp::Sum);
            assert!(poll_once(&mut call).await.is_none());
            (0..2).for_each(|peer| rallier::block_on(tell(&gang, peer)));
            freeze_for(2.5);
            return drop(call.await);
        }
        hear(&gang, 2).await;
        let error = gang
            .shared()
            .all_reduce(&mut buffer, ReduceOp::Sum)
            .await
            .unwrap_err();
        assert_blames(&error, ErrorKind::Unresponsive, &[2]);
        let gang = gang.shrink().await.unwrap();
        buffer.fill(20);
        gang.shared()
            .all_reduce(&mut buffer, ReduceOp::Sum)
            .await
            .unwrap();
        pause(2500);
        assert!(buffer[..] == [40; LEN]);
    });
}

#[test]
fn a_call_that_differs_touches_no_buffer() {
    Job::new(2).backend("shm").run_owned(async |gang| {
        let (mut buffer, rank) = (filled(gang.rank() as u32 + 1), gang.rank());
        let call = gang.shared().all_reduce(buffer.part(rank..), ReduceOp::Sum);
        assert_eq!(call.await.unwrap_err().kind(), ErrorKind::Mismatch);
        assert!(buffer[..] == [rank as u32 + 1; LEN]);
    });
}
