//! What collectives take from the allocator, and buffers whose bytes no 32-bit number can count.

use crate::support::{Job, ranks};
use rallier::{Algorithm, Gang, ReduceOp};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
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

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// A link allocates when it is first slept on. Each root waits until the others are asleep on it.
async fn sleep_on_every_link(gang: &Gang) {
    let others = || (0..gang.size()).filter(|&rank| rank != gang.rank());
    for root in 0..gang.size() {
        let mut byte = [0u8];
        let mut call = gang.broadcast(&mut byte, root).algorithm(Algorithm::Naive);
        if root == gang.rank() {
            for rank in others() {
                gang.recv::<u8>(&mut [], rank, 0).await.unwrap();
            }
        } else {
            let woken = Arc::new(Woken(AtomicBool::new(true)));
            let waker = Waker::from(woken.clone());
            while woken.0.swap(false, SeqCst) {
                let polled = std::pin::Pin::new(&mut call).poll(&mut Context::from_waker(&waker));
                assert!(polled.is_pending());
            }
            gang.send::<u8>(&[], root, 0).await.unwrap();
        }
        call.await.unwrap();
    }
}

#[test]
fn collectives_allocate_nothing_once_their_links_are_in_use() {
    Job::new(3).run_main(|| {
        let gang = rallier::block_on(Gang::from_env()).unwrap();
        let mut buffers = [1, 3, 3].map(|blocks| vec![0f32; blocks * 100_000]);
        let mut round = |late: usize| {
            // So that the others sleep, and once for long enough to ask the hub why.
            if gang.rank() == late % 3 {
                std::thread::sleep(Duration::from_millis(if late == 5 { 400 } else { 30 }));
            }
            for count in [0, 2, 100_000] {
                let [block, all, other] = &mut buffers;
                let (all, other) = (&mut all[..3 * count], &mut other[..3 * count]);
                rallier::block_on(every_operation(&gang, &mut block[..count], all, other));
            }
        };
        round(0);
        // The second time, no link opens meanwhile.
        (0..2).for_each(|_| rallier::block_on(sleep_on_every_link(&gang)));
        let taken = allocation_counter::measure(|| (0..6).for_each(&mut round));
        assert_eq!(taken.count_total, 0);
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
