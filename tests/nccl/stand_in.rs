//! What only the stand-in can show.

use crate::cuda::{driver, stream_for, upload};
use crate::support::Job;
use rallier::{Device, ErrorKind, Gang, GangOptions, ReduceOp, block_on};
use std::time::Duration;

/// The backend, or its plugin.
pub fn nccl() -> String {
    std::env::var("RALLIER_TEST_BACKENDS").unwrap_or("nccl".into())
}

fn job(size: usize) -> Job {
    Job::new(size).backend(&nccl())
}

#[test]
#[ignore = "needs the stand-in: tests/run nccl"]
fn an_asynchronous_error_fails_every_rank_in_nccls_words() {
    job(3).run_owned(async |gang| {
        if gang.rank() == 1 {
            // SAFETY: only the stand-in's stream reads variables now, and it is idle.
            #[allow(unsafe_code)]
            unsafe {
                std::env::set_var("STAND_IN_FAILS_AFTER", "0")
            };
        }
        let error = gang.all_sum(1f32).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.culprit()),
            (ErrorKind::Backend, Some(1)),
            "{error}"
        );
        assert!(
            error
                .message()
                .contains("the stand-in's network has failed"),
            "{error}"
        );
    });
}

#[test]
#[ignore = "needs the stand-in: tests/run nccl"]
fn a_device_that_is_stuck_times_out() {
    job(2).run(async |parent| {
        let options = GangOptions::new().timeout(Duration::from_secs(2));
        let gang = parent
            .create_gang_with(&[0, 1], options)
            .await
            .unwrap()
            .unwrap();
        let stream = stream_for(&gang);
        let buffer = upload(&[0f32], stream);
        let mut call = Box::pin(gang.on(stream).all_reduce(buffer, ReduceOp::Sum));
        if parent.rank() == 0 {
            call.await.unwrap();
            let error = gang.synchronize().await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
        } else {
            // It agrees to the call, and never gets it onto the device.
            while gang.completed_calls() == 0 {
                assert!(futures_lite::future::poll_once(&mut call).await.is_none());
            }
            std::mem::forget(call);
        }
        parent.barrier().await.unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in: tests/run nccl"]
fn two_ranks_on_one_device_get_nccls_error() {
    job(2).run_main(|| {
        let error = block_on(Gang::builder().device(Device::Cuda(0)).build()).unwrap_err();
        assert!(error.message().contains("Duplicate GPU"), "{error}");
    });
}

#[test]
#[ignore = "needs the stand-in: tests/run nccl"]
fn priority_takes_the_highest_stream_and_gangs_release_all_that_they_took() {
    job(2).run_owned(async |gang| {
        let count = |name| driver(name, [0; 4]);
        assert_eq!(count("standInUrgentStreams"), 0);
        let urgent = gang.create_gang_with(&[1, 0], GangOptions::new().high_priority(true));
        let urgent = urgent.await.unwrap().unwrap();
        assert_eq!(
            (count("standInUrgentStreams"), urgent.all_sum(1).await),
            (1, Ok(2))
        );
        drop(urgent);
        gang.close().await.unwrap();
        assert_eq!(count("standInLiveObjects"), 0);
    });
}

#[test]
#[ignore = "needs the stand-in: tests/run nccl"]
fn min_drops_a_nan_as_nccl_does() {
    job(2).run(async |gang| {
        let mut value = [[f32::NAN, 1.0][gang.rank()]];
        gang.all_reduce(&mut value, ReduceOp::Min).await.unwrap();
        assert_eq!(value, [1.0]);
    });
}

#[test]
#[ignore = "needs the stand-in: tests/run nccl"]
fn the_stand_in_rejects_a_forbidden_use() {
    let this_test = "stand_in::the_stand_in_rejects_a_forbidden_use";
    if std::env::var_os("FORBIDDEN_USE").is_some() {
        driver("cuMemFree_v2", [8, 0, 0, 0]);
        return;
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    let ended = again
        .args([this_test, "--ignored"])
        .env("FORBIDDEN_USE", "1")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&ended.stderr).contains("FORBIDDEN"));
}
