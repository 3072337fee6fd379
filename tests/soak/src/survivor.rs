//! One rank. It prints each event as a line: the time in microseconds, a word, and details.

use rallier::{Gang, ReduceOp, Result, SharedBuffer};
use std::path::Path;
use std::time::SystemTime;

const COUNTS: [usize; 4] = [1, 100, 10_000, 300_000];

pub fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros()
}

pub fn survive(stop: &Path) {
    rallier::block_on(async {
        let mut gang = Gang::from_env().await.unwrap();
        let mut shared = SharedBuffer::zeroed(2 * COUNTS[3]).unwrap();
        while let Err(error) = work(&gang, &mut shared, stop).await {
            // A frozen peer that wakes must not reach it.
            shared.fill(0);
            let culprits = error.culprits().iter().map(|&rank| gang.job_ranks()[rank]);
            let (kind, culprits) = (error.kind(), Vec::from_iter(culprits));
            println!("{} error {kind:?} {culprits:?} {error}", now());
            gang = match gang.shrink().await {
                Ok(shrunk) => shrunk,
                Err(error) => return println!("{} refused {:?} {error}", now(), error.kind()),
            };
            assert!(shared.iter().all(|&value| value == 0), "a wrong sum");
            println!("{} shrunk {:?}", now(), gang.job_ranks());
        }
        println!("{} finished {:?}", now(), gang.job_ranks());
    });
}

async fn work(gang: &Gang, shared: &mut SharedBuffer<u64>, stop: &Path) -> Result<()> {
    let own = gang.job_ranks()[gang.rank()] + 1;
    let sum: usize = gang.job_ranks().iter().map(|rank| rank + 1).sum();
    for round in 1.. {
        let count = COUNTS[round % COUNTS.len()];
        let mut values = vec![(own * round) as u64; count];
        gang.all_reduce(&mut values, ReduceOp::Sum).await?;
        assert!(values == vec![(sum * round) as u64; count], "a wrong sum");
        // Anywhere in a buffer that outlives the gang.
        let start = round * own * 1001 % COUNTS[3];
        shared[start..][..count].fill((own * round) as u64);
        let part = shared.part(start..start + count);
        gang.shared().all_reduce(part, ReduceOp::Sum).await?;
        assert!(shared[start..][..count] == values, "a wrong sum");
        if round == COUNTS.len() {
            println!("{} running {:?}", now(), gang.job_ranks());
        }
        if round >= COUNTS.len() && gang.broadcast_flag(stop.exists(), 0).await? {
            break;
        }
    }
    gang.close().await
}
