//! What collectives take from the allocator, and buffers whose bytes no 32-bit number can count.

use crate::support::{Job, ranks};
use rallier::{Gang, ReduceOp};
use std::time::Duration;

async fn every_operation(gang: &Gang, block: &mut [f32], all: &mut [f32], other: &mut [f32]) {
    gang.barrier().await.unwrap();
    gang.broadcast(all, 1).await.unwrap();
    gang.all_reduce(all, ReduceOp::Mean).await.unwrap();
    gang.reduce(all, ReduceOp::Max, 2).await.unwrap();
    gang.all_gather(all, block).await.unwrap();
    gang.gather(all, block, 0).await.unwrap();
    gang.scatter(block, all, 0).await.unwrap();
    gang.reduce_scatter(block, all, ReduceOp::Sum)
        .await
        .unwrap();
    gang.all_to_all(other, all).await.unwrap();
    gang.all_sum(1u64).await.unwrap();
}

#[test]
fn collectives_allocate_nothing_in_steady_state() {
    Job::new(3).run_main(|| {
        let gang = rallier::block_on(Gang::from_env()).unwrap();
        let mut buffers = [1, 3, 3].map(|blocks| vec![0f32; blocks * 100_000]);
        let mut round = |late: usize| {
            // So that the others sleep, on each of their links.
            if gang.rank() == late % 3 {
                std::thread::sleep(Duration::from_millis(30));
            }
            for count in [0, 2, 100_000] {
                let [block, all, other] = &mut buffers;
                let (all, other) = (&mut all[..3 * count], &mut other[..3 * count]);
                rallier::block_on(every_operation(&gang, &mut block[..count], all, other));
            }
        };
        // The first sleep on each link allocates, and so does asking why a call has stalled. When
        // those happen is up to the scheduler.
        let is_steady = |_| {
            let taken = allocation_counter::measure(|| (0..6).for_each(&mut round));
            rallier::block_on(gang.all_sum(taken.count_total)).unwrap() == 0
        };
        assert!((0..12).any(is_steady));
        let control = allocation_counter::measure(|| drop(std::hint::black_box(vec![1])));
        assert_eq!(control.count_total, 1);
        rallier::block_on(gang.close()).unwrap();
    });
}

#[test]
#[ignore = "needs 10 GiB of memory: tests/run huge"]
fn buffers_beyond_four_gibibytes_give_the_reference() {
    const PAGE: usize = 4096;
    const BYTES: usize = (4 << 30) + 2 * 77 * PAGE;
    // Every page of every rank differs, so a wrapped offset shows.
    let mark = |rank: usize, page: usize| ((page * (rank + 2) + rank) % 127) as u8;
    ranks(2, async |gang| {
        let rank = gang.rank();
        let fill = |buffer: &mut [u8]| {
            let pages = buffer.chunks_mut(PAGE).enumerate();
            pages.for_each(|(page, bytes)| bytes.fill(mark(rank, page)));
        };
        let holds = |buffer: &[u8], wanted: &dyn Fn(usize) -> u8| {
            let mut pages = buffer.chunks(PAGE).enumerate();
            pages.all(|(page, bytes)| bytes == [wanted(page); PAGE])
        };
        let sum = |page| mark(0, page) + mark(1, page);
        let mut buffer = vec![0u8; BYTES];

        fill(&mut buffer);
        gang.all_reduce(&mut buffer, ReduceOp::Sum).await.unwrap();
        assert!(holds(&buffer, &sum));

        fill(&mut buffer);
        gang.broadcast(&mut buffer, 1).await.unwrap();
        assert!(holds(&buffer, &|page| mark(1, page)));

        fill(&mut buffer);
        let scattered = gang.reduce_scatter_in_place(&mut buffer, ReduceOp::Sum);
        scattered.await.unwrap();
        gang.all_gather_in_place(&mut buffer).await.unwrap();
        assert!(holds(&buffer, &sum));
    });
}
