//! These use only the real interfaces, with one rank on each device, up to four.

use crate::cuda::{device_count, download, stream_for, upload};
use crate::support::Job;
use rallier::{Algorithm, Device, ErrorKind, Gang, GangOptions, ReduceOp};
use std::time::Duration;

fn job() -> Job {
    Job::new(device_count().min(4)).backend(&crate::stand_in::nccl())
}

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
        assert_eq!(gang.device(), Device::Cuda(rank));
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
fn what_nccl_lacks_is_refused_by_name_and_the_gang_goes_on() {
    job().run(async |gang| {
        let (stream, on) = (stream_for(gang), rallier::Stream::DEFAULT);
        let buffer = upload(&[0f32; 8], stream);
        for (outcome, said) in [
            (
                gang.all_reduce(&mut [1i16], ReduceOp::Sum).await,
                "nccl has no Sum of i16",
            ),
            (
                gang.all_reduce(&mut [1u8], ReduceOp::BitOr).await,
                "nccl has no BitOr of u8",
            ),
            (
                gang.all_reduce(&mut [1i32], ReduceOp::Mean).await,
                "nccl has no Mean of i32",
            ),
            (
                gang.barrier().algorithm(Algorithm::Dissemination).await,
                "its own algorithms",
            ),
            (
                gang.on(on)
                    .all_to_all(
                        buffer.get(0..gang.size()).unwrap(),
                        buffer.get(0..gang.size()).unwrap(),
                    )
                    .await,
                "overlaps",
            ),
        ] {
            let error = outcome.unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidArgument && error.message().contains(said),
                "{error}"
            );
        }
        assert_eq!(gang.all_sum(1).await, Ok(gang.size() as i32));
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn a_death_aborts_the_device_and_the_survivors_shrink() {
    let victim = device_count().min(4) - 1;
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
fn a_gang_for_a_cuda_device_picks_nccl() {
    Job::new(1).backend("").run_main(|| {
        let on = |number| rallier::block_on(Gang::builder().device(Device::Cuda(number)).build());
        assert_eq!(on(0).unwrap().device(), Device::Cuda(0));
        assert!(on(99).unwrap_err().message().contains("no device cuda:99"));
    });
}
