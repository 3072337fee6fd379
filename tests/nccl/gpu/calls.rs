//! Calls give the right bytes in the right order, or are refused.

use super::job;
use crate::cuda::{delay, device_count, download, driver, must, stream_for, upload, wait_for};
use crate::support::Job;
use rallier::{Device, ErrorKind, Gang, GangOptions, ReduceOp};
use std::time::Duration;

fn values(rank: usize, range: std::ops::Range<usize>) -> Vec<f32> {
    range
        .map(|at| ((at * 31 + rank * 7) % 101) as f32)
        .collect()
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn every_call_on_device_memory_is_ordered_on_the_callers_stream() {
    job().run(async |gang| {
        let (rank, size, stream) = (gang.rank(), gang.size(), stream_for(gang));
        assert_eq!(gang.device(), Device::Cuda(rank % device_count()));
        let (on, root, n) = (gang.on(stream), size - 1, 1000);
        let fresh = |count| upload(&values(rank, 0..count), stream);
        let holds = |buffer, wanted: Vec<f32>| assert!(download(buffer, stream) == wanted);
        let column = |range: std::ops::Range<usize>| {
            Vec::from_iter((0..size).flat_map(|from| values(from, range.clone())))
        };
        let sum = |range: std::ops::Range<usize>| {
            Vec::from_iter(range.map(|at| column(at..at + 1).iter().sum::<f32>()))
        };
        let (own, all, one) = (rank * n..(rank + 1) * n, fresh(size * n), fresh(n));

        on.all_gather(all, one).await.unwrap();
        holds(all, column(0..n));
        on.all_to_all(all, fresh(size * n)).await.unwrap();
        holds(all, column(own.clone()));
        on.gather(all, one, root).await.unwrap();
        holds(all, column(if rank == root { 0..n } else { own.clone() }));
        on.broadcast(one, root).await.unwrap();
        holds(one, values(root, 0..n));
        on.scatter(one, fresh(size * n), root).await.unwrap();
        holds(one, values(root, own.clone()));
        on.reduce_scatter(one, fresh(size * n), ReduceOp::Sum)
            .await
            .unwrap();
        holds(one, sum(own.clone()));

        let (one, all) = (fresh(n), fresh(size * n));
        on.reduce(one, ReduceOp::Sum, root).await.unwrap();
        holds(
            one,
            if rank == root {
                sum(0..n)
            } else {
                values(rank, 0..n)
            },
        );
        on.reduce_scatter_in_place(all, ReduceOp::Sum)
            .await
            .unwrap();
        on.all_gather_in_place(all).await.unwrap();
        on.all_reduce(all, ReduceOp::Max).await.unwrap();
        holds(all, sum(0..size * n));

        let counts = Vec::from_iter(0..size);
        let (total, first) = (counts.iter().sum(), counts[..rank].iter().sum::<usize>());
        let (part, whole, back) = (fresh(rank), fresh(total), fresh(size * rank));
        on.all_to_all_uneven(back, &vec![rank; size], whole, &counts)
            .await
            .unwrap();
        holds(back, column(first..first + rank));
        on.reduce_scatter_uneven(part, whole, &counts, ReduceOp::Sum)
            .await
            .unwrap();
        on.all_gather_uneven(whole, part, &counts).await.unwrap();
        holds(whole, sum(0..total));
        gang.synchronize().await.unwrap();
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn slices_longer_than_the_stage_are_right_in_a_sub_gang_with_priority() {
    job().run(async |gang| {
        let (backwards, count) = (Vec::from_iter((0..gang.size()).rev()), 2_500_001);
        let child = gang.create_gang_with(&backwards, GangOptions::new().high_priority(true));
        let child = child.await.unwrap().unwrap();
        let mut all = vec![0.0; gang.size() * count];
        child
            .all_gather(&mut all, &values(gang.rank(), 0..count))
            .await
            .unwrap();
        assert!(
            all.chunks(count)
                .zip(backwards)
                .all(|(block, rank)| block == values(rank, 0..count))
        );
        child.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn many_buffers_are_each_reduced_on_the_device_or_through_the_host() {
    job().run(async |gang| {
        let (size, stream) = (gang.size() as f32, stream_for(gang));
        let on = gang.on(stream);
        for (op, wanted) in [
            (ReduceOp::Sum, size * (size + 1.0) / 2.0),
            (ReduceOp::Max, size),
        ] {
            let own = gang.rank() as f32 + 1.0;
            let buffers = [5, 0, 100_000].map(|count| upload(&vec![own; count], stream));
            let twice = on.all_reduce_many(&[buffers[0]; 2], op).await.unwrap_err();
            assert!(twice.message().contains("overlap"), "{twice}");
            on.all_reduce_many::<f32>(&[], op).await.unwrap();
            on.all_reduce_many(&buffers, op).await.unwrap();
            for buffer in buffers {
                assert!(download(buffer, stream) == vec![wanted; buffer.len()]);
            }
        }
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn overlapping_buffers_are_refused_and_the_gang_goes_on() {
    job().run(async |gang| {
        let buffer = upload(&vec![0f32; gang.size()], stream_for(gang));
        let on = gang.on(rallier::Stream::DEFAULT);
        let error = on.all_to_all(buffer, buffer).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.message().contains("overlaps"), "{error}");
        assert_eq!(gang.all_sum(1).await, Ok(gang.size() as i32));
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn synchronize_needs_no_call_from_the_others_and_only_then_do_calls_count() {
    job().run(async |gang| {
        let stream = stream_for(gang);
        let buffer = upload(&[1u32; 100], stream);
        gang.all_sum(0).await.unwrap();
        if gang.rank() == gang.size() - 1 {
            delay(stream, Duration::from_secs(2));
        }
        gang.on(stream)
            .all_reduce(buffer, ReduceOp::Sum)
            .await
            .unwrap();
        if gang.rank() == 0 {
            assert_eq!(gang.completed_calls(), 1);
            gang.synchronize().await.unwrap();
            assert_eq!(gang.completed_calls(), 2);
            for peer in 1..gang.size() {
                gang.send(&[0u8], peer, 0).await.unwrap();
            }
        } else {
            gang.recv(&mut [0u8], 0, 0).await.unwrap();
        }
        assert_eq!(download(buffer, stream), [gang.size() as u32; 100]);
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn a_graph_capture_survives_calls_on_other_streams_and_refuses_those_on_its_own() {
    job().run(async |gang| {
        let (stream, capturing) = (stream_for(gang), stream_for(gang));
        let buffer = upload(&[1f32], stream);
        gang.all_sum(0f32).await.unwrap();
        // The watchdog asks about this call all through the capture.
        delay(stream, Duration::from_millis(500));
        gang.on(stream)
            .all_reduce(buffer, ReduceOp::Sum)
            .await
            .unwrap();

        let (global, mut graph) = (0, 0usize);
        must(
            "cuStreamBeginCapture_v2",
            [capturing.handle(), global, 0, 0],
        );
        std::thread::sleep(Duration::from_millis(200));
        let refused = gang.on(capturing).all_reduce(buffer, ReduceOp::Sum).await;
        let error = refused.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        assert!(
            error.message().contains("capturing a CUDA graph"),
            "{error}"
        );
        gang.synchronize().await.unwrap();
        assert_eq!(gang.all_sum(1f32).await, Ok(gang.size() as f32));
        let end = [capturing.handle(), &raw mut graph as usize, 0, 0];
        assert_eq!(driver("cuStreamEndCapture", end), 0);

        wait_for(capturing);
        assert_eq!(download(buffer, stream), [gang.size() as f32]);
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn a_gang_for_a_cuda_device_picks_nccl() {
    Job::new(1).backend("").run_main(|| {
        let on = |number| rallier::block_on(Gang::builder().device(Device::Cuda(number)).build());
        assert_eq!(on(0).unwrap().device(), Device::Cuda(0));
        assert!(on(99).unwrap_err().message().contains("no device cuda:99"));
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn settings_that_would_undermine_an_abort_are_refused_by_name() {
    let refuses = |job: Job, said: &[&str]| {
        job.backend(&crate::stand_in::nccl()).run_main(|| {
            let error = rallier::block_on(Gang::from_env()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config, "{error}");
            assert!(
                said.iter().all(|said| error.message().contains(said)),
                "{error}"
            );
        });
    };
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("site.conf");
    for name in ["NCCL_COMM_BLOCKING", "NCCL_COMM_SPLIT_SHARE_RESOURCES"] {
        refuses(Job::new(1).env(name, 1), &[name, "the environment"]);
        std::fs::write(&file, format!("# {name}=0\n{name}=1\n")).unwrap();
        let with_file = || Job::new(1).env("NCCL_CONF_FILE", file.display());
        refuses(with_file(), &[name, "site.conf"]);
        let overridden = with_file().env(name, 0).backend(&crate::stand_in::nccl());
        overridden.run(async |gang| assert_eq!(gang.all_sum(2).await, Ok(2)));
    }
}
