//! A failure ends the device's work, and no call that it spoilt is `Ok`.

use super::{job, size};
use crate::cuda::{delay, download, stream_for, upload};
use rallier::{ErrorKind, ReduceOp};
use std::time::{Duration, Instant};

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn a_death_aborts_the_device_and_the_survivors_shrink() {
    let victim = size() - 1;
    job().victim(victim).run_owned(async |gang| {
        let stream = stream_for(&gang);
        let buffer = upload(&vec![0f32; 1 << 18], stream);
        if gang.rank() == victim {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(100));
                rustix::process::kill_process(
                    rustix::process::getpid(),
                    rustix::process::Signal::KILL,
                )
            });
        }
        while gang
            .on(stream)
            .all_reduce(buffer, ReduceOp::Sum)
            .await
            .is_ok()
        {}
        let error = gang.synchronize().await.unwrap_err();
        assert_eq!(
            (error.kind(), error.culprit()),
            (ErrorKind::Died, Some(victim)),
            "{error}"
        );
        // The caller's stream goes on.
        download(buffer, stream);
        let shrunk = gang.shrink().await.unwrap();
        assert_eq!(
            (shrunk.device(), shrunk.all_sum(1u64).await),
            (gang.device(), Ok(victim as u64))
        );
        shrunk.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn an_abort_in_mid_call_never_gives_ok_with_a_wrong_sum() {
    const COUNT: usize = 1 << 20;
    job().run_owned(async |mut gang| {
        let stream = stream_for(&gang);
        let size = gang.size() as u32;
        for round in 0..4 {
            gang.barrier().await.unwrap();
            if gang.rank() == round % gang.size() {
                let (gang, time) = (gang.clone(), 60 + 17 * round as u64);
                std::thread::spawn(move || {
                    std::thread::sleep(Duration::from_millis(time));
                    gang.abort("enough");
                });
            }
            let error = 'failed: {
                for call in 1.. {
                    let mut values = vec![call; COUNT];
                    let outcome = if round % 2 == 0 {
                        gang.all_reduce(&mut values, ReduceOp::Sum).await
                    } else {
                        let buffer = upload(&values, stream);
                        let outcome = gang.on(stream).all_reduce(buffer, ReduceOp::Sum).await;
                        let outcome = outcome.and(gang.synchronize().await);
                        values = download(buffer, stream);
                        outcome
                    };
                    match outcome {
                        Ok(()) => assert!(values == vec![call * size; COUNT], "a wrong sum"),
                        Err(error) => break 'failed error,
                    }
                }
                unreachable!()
            };
            assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
            gang = gang.shrink().await.unwrap();
        }
        gang.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn a_calls_own_timeout_holds_on_the_host_and_on_the_device() {
    const SHORT: Duration = Duration::from_millis(500);
    const LATE: Duration = Duration::from_secs(4);
    for case in ["absent", "staged", "on a stream"] {
        job().run_owned(async |gang| {
            let (stream, is_late) = (stream_for(&gang), gang.rank() == 1);
            let (buffer, mut values) = (upload(&[1f32], stream), [1f32]);
            gang.all_sum(0f32).await.unwrap();
            match case {
                _ if !is_late => {}
                "absent" => std::thread::sleep(LATE),
                _ => delay(stream, LATE),
            }
            if case == "staged" {
                // It has the gang's timeout, and holds up the next.
                gang.on(stream)
                    .all_reduce(buffer, ReduceOp::Sum)
                    .await
                    .unwrap();
            }
            let began = Instant::now();
            let outcome = if case == "on a stream" {
                gang.on(stream)
                    .all_reduce(buffer, ReduceOp::Sum)
                    .timeout(SHORT)
                    .await
                    .and(gang.synchronize().await)
            } else {
                gang.all_reduce(&mut values, ReduceOp::Sum)
                    .timeout(SHORT)
                    .await
            };
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout, "{case}: {error}");
            assert!(began.elapsed() < LATE, "{case}");
            assert_eq!(gang.completed_calls(), 1, "{case}");
        });
    }
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn calls_on_a_stream_with_other_labels_are_a_mismatch() {
    job().run_owned(async |gang| {
        let stream = stream_for(&gang);
        let (on, buffer) = (gang.on(stream), upload(&[1f32; 8], stream));
        on.all_reduce(buffer, ReduceOp::Sum).label(7).await.unwrap();
        gang.synchronize().await.unwrap();
        // The mismatch may reach a slow rank while it is still in here.
        _ = gang.barrier().await;
        let call = on
            .all_reduce(buffer, ReduceOp::Sum)
            .label(u64::from(gang.rank() == 0));
        let error = call.await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        assert!(error.message().contains("their labels"), "{error}");
    });
}
