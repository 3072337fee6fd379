//! Reductions of device memory follow the same rules as those on the host.

use super::job;
use crate::cuda::{download, stream_for, upload};
use rallier::{Element, Gang, GangOptions, ReduceOp, Stream, bf16, f16};

/// Reduces `given` in every form on the device, and compares with the library's own algorithm.
async fn check<T: Element>(gang: &Gang, stream: Stream, op: ReduceOp, given: &[T]) {
    let (rank, size, on) = (gang.rank(), gang.size(), gang.on(stream));
    let given = given.repeat(size);
    let mut wanted = given.clone();
    let on_host = gang.all_reduce(&mut wanted, op);
    on_host
        .algorithm(rallier::Algorithm::RankOrder)
        .await
        .unwrap();
    let case = format!("{op} of {} on {size} ranks", T::DATA_TYPE);
    // As text, so that NaNs are equal and the two zeros are not.
    let holds = |buffer, wanted: &[T]| {
        assert_eq!(
            format!("{:?}", download(buffer, stream)),
            format!("{wanted:?}"),
            "{case}"
        );
    };
    let (fresh, block) = (|| upload(&given, stream), given.len() / size);
    let own = rank * block..(rank + 1) * block;

    let (all, rooted, in_place, part) = (fresh(), fresh(), fresh(), fresh().get(0..block).unwrap());
    on.all_reduce(all, op).await.unwrap();
    on.reduce(rooted, op, size - 1).await.unwrap();
    on.reduce_scatter_in_place(in_place, op).await.unwrap();
    on.reduce_scatter(part, fresh(), op).await.unwrap();
    gang.synchronize().await.unwrap();
    holds(all, &wanted);
    holds(rooted, if rank == size - 1 { &wanted } else { &given });
    holds(part, &wanted[own.clone()]);
    let mut mixed = given.clone();
    mixed[own.clone()].copy_from_slice(&wanted[own]);
    holds(in_place, &mixed);
}

async fn check_floats<T: Element>(gang: &Gang, stream: Stream, from: fn(f64) -> T, greatest: T) {
    let odd = |odd, usual| from(if gang.rank() == 1 { odd } else { usual });
    let edges = [
        odd(f64::NAN, 1.0),
        odd(-0.0, 0.0),
        odd(0.0, -0.0),
        odd(2.0, -1.0),
    ];
    check(gang, stream, ReduceOp::Min, &edges).await;
    check(gang, stream, ReduceOp::Max, &edges).await;
    let least_f16 = from(0.5f64.powi(24));
    check(
        gang,
        stream,
        ReduceOp::Mean,
        &[edges[0], greatest, least_f16, from(7.0)],
    )
    .await;
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn a_nan_wins_and_a_mean_neither_overflows_nor_loses_small_values() {
    job().run(async |whole| {
        let stream = stream_for(whole);
        let pair = whole
            .split((whole.rank() < 2).then_some(0), 0)
            .await
            .unwrap();
        for gang in pair.iter().chain([whole]) {
            check_floats(gang, stream, f16::from_f64, f16::MAX).await;
            check_floats(gang, stream, bf16::from_f64, bf16::MAX).await;
            check_floats(gang, stream, |value| value as f32, f32::MAX).await;
            check_floats(gang, stream, |value| value, f64::MAX).await;
        }
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn what_nccl_lacks_goes_through_the_host() {
    job().run(async |gang| {
        let (stream, rank) = (stream_for(gang), gang.rank());
        check(gang, stream, ReduceOp::Sum, &[i16::MAX, rank as i16]).await;
        check(gang, stream, ReduceOp::BitOr, &[1u8 << rank]).await;
        check(gang, stream, ReduceOp::Mean, &[i32::MAX, -(rank as i32)]).await;
        check::<u16>(gang, stream, ReduceOp::Sum, &[]).await;

        // On the host it does not matter where each rank's values lie.
        let (mut slice, buffer) = ([rank as i16], upload(&[rank as i16], stream));
        match rank {
            0 => gang.all_reduce(&mut slice, ReduceOp::Min).await.unwrap(),
            _ => gang
                .on(stream)
                .all_reduce(buffer, ReduceOp::Min)
                .await
                .unwrap(),
        }
        assert_eq!(download(buffer, stream), [0]);

        // Longer than the stage.
        let values = |rank| (0..2_500_001u32).map(move |at| (at % 1009) as u16 + rank as u16);
        let buffer = upload(&Vec::from_iter(values(rank)), stream);
        gang.on(stream)
            .all_reduce(buffer, ReduceOp::Max)
            .await
            .unwrap();
        assert!(
            download(buffer, stream)
                .into_iter()
                .eq(values(gang.size() - 1))
        );

        let (all, options) = (
            Vec::from_iter(0..gang.size()),
            GangOptions::new().reproducible(true),
        );
        let reproducible = gang.create_gang_with(&all, options).await.unwrap().unwrap();
        // Summed in f16, the ones would be lost.
        let given = [f16::from_f32(if rank == 0 { 2048.0 } else { 1.0 })];
        check(&reproducible, stream, ReduceOp::Sum, &given).await;
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn native_reductions_are_nccls_own() {
    job().run(async |gang| {
        let stream = stream_for(gang);
        let on = gang.on(stream).native_reductions();
        let with_nan = upload(&[if gang.rank() == 0 { f32::NAN } else { 1.0 }], stream);
        let small = upload(&[f16::from_bits(1)], stream);
        on.all_reduce(with_nan, ReduceOp::Min).await.unwrap();
        on.all_reduce(small, ReduceOp::Mean).await.unwrap();
        assert_eq!(download(with_nan, stream), [1.0]);
        assert_eq!(download(small, stream), [f16::ZERO]);
    });
}

#[test]
#[ignore = "needs GPUs, or tests/run nccl"]
fn every_rank_ends_a_sum_with_the_same_bits() {
    job().run(async |gang| {
        let (stream, mut random) = (
            stream_for(gang),
            fastrand::Rng::with_seed(gang.rank() as u64),
        );
        // NCCL changes its algorithm and its protocol with the length.
        for count in [7, 20_001, 1_000_003] {
            let buffer = upload(
                &Vec::from_iter((0..count).map(|_| random.f32() - 0.5)),
                stream,
            );
            gang.on(stream)
                .all_reduce(buffer, ReduceOp::Sum)
                .await
                .unwrap();
            let own = Vec::from_iter(download(buffer, stream).into_iter().map(f32::to_bits));
            let mut first = own.clone();
            gang.broadcast(&mut first, 0).await.unwrap();
            assert!(own == first, "{count}");
        }
    });
}
