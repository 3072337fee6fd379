//! What only the stand-in can show.

use crate::cuda::{delay, download, driver, stream_for, upload};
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
fn an_abort_on_one_rank_fails_the_calls_that_it_lets_finish_on_the_others() {
    for case in ["staged", "synchronize", "close"] {
        job(3).run_owned(async |gang| {
            let stream = stream_for(&gang);
            let buffer = upload(&[1f32], stream);
            gang.all_sum(1f32).await.unwrap();
            if gang.rank() == 1 {
                // SAFETY: only the stand-in's stream reads variables now, and it is idle.
                #[allow(unsafe_code)]
                unsafe {
                    std::env::set_var("STAND_IN_FAILS_AFTER", "0")
                };
            }
            let enqueue = || gang.on(stream).all_reduce(buffer, ReduceOp::Sum);
            let outcome = match case {
                "staged" => gang.all_sum(1f32).await.map(drop),
                "synchronize" => enqueue().await.and(gang.synchronize().await),
                _ => enqueue().await.and(gang.close().await),
            };
            let error = outcome.unwrap_err();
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
            assert_eq!(gang.completed_calls(), 1);
            if case != "staged" {
                assert_ne!(download(buffer, stream), [3.0]);
            }
            // SAFETY: as above.
            #[allow(unsafe_code)]
            unsafe {
                std::env::remove_var("STAND_IN_FAILS_AFTER")
            };
            let shrunk = gang.shrink().await.unwrap();
            assert_eq!(shrunk.origin().unwrap().completed_calls(), 1);
            shrunk.close().await.unwrap();
        });
    }
}

#[test]
#[ignore = "needs the stand-in: tests/run nccl"]
fn a_death_in_a_split_is_an_error_also_on_a_rank_with_no_colour() {
    job(3).victim(1).run_owned(async |gang| {
        if gang.rank() == 1 {
            // SAFETY: the stand-in has no work, and so reads no variable now.
            #[allow(unsafe_code)]
            unsafe {
                std::env::set_var("STAND_IN_DIES_IN_SPLIT", "1")
            };
        }
        let error = gang.create_gang(&[0, 1]).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.culprit()),
            (ErrorKind::Died, Some(1)),
            "{error}"
        );
        gang.shrink().await.unwrap().close().await.unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in: tests/run nccl"]
fn a_rank_that_exits_before_it_has_reported_is_named() {
    job(3).victim(2).run_owned(async |gang| {
        let stream = stream_for(&gang);
        let buffer = upload(&[1f32], stream);
        gang.barrier().await.unwrap();
        if gang.rank() == 2 {
            delay(stream, Duration::from_secs(60));
        }
        let outcome = gang.on(stream).broadcast(buffer, 0).await;
        if gang.rank() == 2 {
            std::process::exit(0);
        }
        let error = outcome.and(gang.synchronize().await).unwrap_err();
        assert_eq!(
            (error.kind(), error.culprit()),
            (ErrorKind::Left, Some(2)),
            "{error}"
        );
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
        drop(gang.create_gang(&[0]).await.unwrap());
        gang.close().await.unwrap();
        assert_eq!(count("standInLiveObjects"), 0);
    });
}

#[test]
#[ignore = "needs the stand-in: tests/run nccl"]
fn many_buffers_go_as_one_group_and_only_once_their_fingerprints_match() {
    job(3).run_owned(async |gang| {
        let (stream, groups) = (stream_for(&gang), || driver("standInGroups", [0; 4]));
        let on = gang.on(stream);
        let mut buffers = Vec::from_iter((0..200).map(|count| upload(&vec![1f32; count], stream)));
        on.all_reduce_many(&buffers, ReduceOp::Sum).await.unwrap();
        gang.synchronize().await.unwrap();
        // Each call that the gang counts is one exchange of fingerprints.
        assert_eq!((groups(), gang.completed_calls()), (1, 1));
        let slices = &mut [&mut [1; 3][..], &mut vec![1; 100_000], &mut [1; 2]];
        gang.all_reduce_many(slices, ReduceOp::Sum).await.unwrap();
        assert_eq!((groups(), gang.completed_calls()), (2, 2));
        assert!(slices.concat() == [3; 100_005]);

        if gang.rank() == 2 {
            buffers.swap(198, 199);
        }
        let error = on
            .all_reduce_many(&buffers, ReduceOp::Sum)
            .await
            .unwrap_err();
        assert_eq!(
            (error.kind(), groups()),
            (ErrorKind::Mismatch, 2),
            "{error}"
        );
        for buffer in buffers {
            assert_eq!(download(buffer, stream), vec![3.0; buffer.len()]);
        }
    });
}

#[test]
#[ignore = "needs the stand-in: tests/run nccl"]
fn threads_of_one_process_take_a_device_each() {
    job(1).run_main(|| {
        let gangs = Gang::builder().backend(nccl()).build_local(2).unwrap();
        std::thread::scope(|scope| {
            for (rank, gang) in gangs.into_iter().enumerate() {
                scope.spawn(move || {
                    assert_eq!(gang.device(), Device::Cuda(rank));
                    let stream = stream_for(&gang);
                    let buffer = upload(&[1f32], stream);
                    block_on(gang.on(stream).all_reduce(buffer, ReduceOp::Sum)).unwrap();
                    block_on(gang.close()).unwrap();
                    assert_eq!(download(buffer, stream), [2.0]);
                });
            }
        });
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
