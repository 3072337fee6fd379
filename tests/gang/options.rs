use crate::support::{Job, ranks};
use rallier::{Algorithm, Element, ErrorKind, Gang, GangOptions, Operation, ReduceOp, bf16, f16};
use std::os::fd::BorrowedFd;

async fn with(gang: &Gang, options: GangOptions) -> Gang {
    let everyone = Vec::from_iter(0..gang.size());
    let made = gang.create_gang_with(&everyone, options).await;
    made.unwrap().unwrap()
}

/// Of many magnitudes, so that the order of a sum shows in its bits.
fn awkward(rank: usize, index: usize) -> f32 {
    let hash = ((rank * 1009 + index) as u32).wrapping_mul(0x9e37_79b9) >> 8;
    (hash as f32 / (1 << 23) as f32 - 1.0) * [0.001, 1.0, 300.0][hash as usize / 7 % 3]
}

async fn sums_in_rank_order<T: Element + Into<f32>>(gang: &Gang, round: fn(f32) -> T) {
    let (rank, size, sum) = (gang.rank(), gang.size(), ReduceOp::Sum);
    let (block, count) = (401, 401 * size);
    let own = Vec::from_iter((0..count).map(|index| round(awkward(rank, index))));
    let terms = |index| (0..size).map(move |rank| round(awkward(rank, index)).into());
    let wanted = Vec::from_iter((0..count).map(|index| round(terms(index).sum())));
    let same =
        |a: &[T], b: &[T]| bytemuck::cast_slice::<T, u8>(a) == bytemuck::cast_slice::<T, u8>(b);
    let stepwise = |index| round(terms(index).rev().fold(0.0, |a, b| round(a + b).into()));
    let otherwise = Vec::from_iter((0..count).map(stepwise));
    assert!(!same(&otherwise, &wanted), "the data must show the order");

    for &algorithm in Operation::AllReduce.algorithms() {
        let mut values = own.clone();
        let call = gang.all_reduce(&mut values, sum).algorithm(algorithm);
        call.await.unwrap();
        assert!(same(&values, &wanted), "{algorithm}");
    }
    for &algorithm in Operation::Reduce.algorithms() {
        let mut values = own.clone();
        let call = gang.reduce(&mut values, sum, 2).algorithm(algorithm);
        call.await.unwrap();
        assert!(rank != 2 || same(&values, &wanted), "{algorithm}");
    }
    for &algorithm in Operation::ReduceScatter.algorithms() {
        let mut values = own[..block].to_vec();
        let call = gang.reduce_scatter(&mut values, &own, sum);
        call.algorithm(algorithm).await.unwrap();
        assert!(
            same(&values, &wanted[rank * block..][..block]),
            "{algorithm}"
        );
    }
    let mut apart = own.clone();
    for tensor in apart.chunks_mut(333) {
        gang.all_reduce(tensor, sum).await.unwrap();
    }
    assert!(same(&apart, &wanted));
    let mut fused = own.repeat(70);
    gang.all_reduce(&mut fused, sum).await.unwrap();
    assert!(same(&fused, &wanted.repeat(70)));
    assert!(same(&[gang.all_sum(own[5]).await.unwrap()], &wanted[5..6]));
}

#[test]
fn compression_changes_nothing_on_one_host_and_is_refused_with_reproducible() {
    ranks(2, async |gang| {
        let options = GangOptions::new().compression(rallier::Compression::Int8);
        let child = gang
            .create_gang_with(&[0, 1], options)
            .await
            .unwrap()
            .unwrap();
        let mut values = Vec::from_iter((0..100_000).map(|at| at as f32));
        child.all_reduce(&mut values, ReduceOp::Sum).await.unwrap();
        assert!(
            values
                .iter()
                .zip(0..)
                .all(|(&sum, at)| sum == 2.0 * at as f32)
        );
        let exact = GangOptions::new().reproducible(true);
        let error = child.create_gang_with(&[0, 1], exact).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        let exact = exact.compression(rallier::Compression::None);
        child.create_gang_with(&[0, 1], exact).await.unwrap();
    });
}

#[test]
fn reproducible_sums_have_the_same_bits_whatever_the_backend_algorithm_or_fusion() {
    ranks(4, async |gang| {
        let parent = with(gang, GangOptions::new().reproducible(true)).await;
        let gang = with(&parent, GangOptions::new()).await;
        sums_in_rank_order(&gang, |value| value).await;
        sums_in_rank_order(&gang, f16::from_f32).await;
        sums_in_rank_order(&gang, bf16::from_f32).await;
    });
}

#[test]
fn ranks_that_choose_differently_are_a_mismatch() {
    for by_name in [false, true] {
        Job::new(2).run_owned(async |gang| {
            let (odd, mut values) = (gang.rank() == 1, [1f32; 8]);
            let own = with(&gang, GangOptions::new().reproducible(odd && !by_name)).await;
            let name = if odd && by_name { "direct" } else { "ring" };
            let call = own.all_reduce(&mut values, ReduceOp::Sum);
            let error = call.algorithm(name.parse().unwrap()).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        });
    }
}

#[test]
fn an_algorithm_that_cannot_run_the_call_is_refused_with_those_that_can() {
    ranks(2, async |gang| {
        let error = gang
            .barrier()
            .algorithm(Algorithm::Bruck)
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains("dissemination"), "{error}");
    });
    assert_eq!("Binomial-Tree".parse(), Ok(Algorithm::BinomialTree));
    let unknown = "fastest".parse::<Algorithm>().unwrap_err();
    assert!(unknown.to_string().contains("circulant"));
}

/// How many of this process's sockets have a priority.
#[allow(unsafe_code)]
fn marked_sockets() -> usize {
    let marked = |&number: &i32| {
        // SAFETY: only an option is read, which fails harmlessly if nothing has this number.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        let priority = socket2::SockRef::from(&descriptor).priority();
        priority.is_ok_and(|priority| priority > 0)
    };
    (0..256).filter(marked).count()
}

#[test]
fn high_priority_marks_the_gangs_own_sockets() {
    Job::new(2).backend("tcp").run(async |gang| {
        let urgent = with(gang, GangOptions::new().high_priority(true)).await;
        assert_eq!(marked_sockets(), 0);
        gang.barrier().await.unwrap();
        urgent.barrier().await.unwrap();
        let peer = 1 - gang.rank();
        let mut byte = [0u8];
        urgent
            .send_recv(&[1u8], peer, &mut byte, peer, 0)
            .await
            .unwrap();
        assert_eq!(marked_sockets(), 2);
    });
}
