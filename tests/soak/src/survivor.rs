//! One rank. It prints each event as a line: the time in microseconds, a word, and details.

use rallier::{Gang, ReduceOp, Result, SharedBuffer};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const COUNTS: [usize; 4] = [1, 100, 10_000, 300_000];

pub fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros()
}

/// The ranks say when they have agreed on a new length of this file, which shows that they work.
pub fn mark_file(stop: &Path) -> PathBuf {
    stop.with_extension("mark")
}

pub fn survive(stop: &Path) {
    rallier::block_on(async {
        let mut gang = Gang::from_env().await.unwrap();
        println!("{} joined {}", now(), gang.job_ranks()[gang.rank()]);
        let mut shared = SharedBuffer::zeroed(2 * COUNTS[3]).unwrap();
        loop {
            let error = match work(&gang, &mut shared, stop).await {
                Ok(None) => return println!("{} finished {:?}", now(), gang.job_ranks()),
                Ok(Some(grown)) => {
                    gang = grown;
                    println!("{} grown {:?}", now(), gang.job_ranks());
                    continue;
                }
                Err(error) => error,
            };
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
    });
}

/// Sums until the gang grows, or until `stop` exists.
async fn work(gang: &Gang, shared: &mut SharedBuffer<u64>, stop: &Path) -> Result<Option<Gang>> {
    let own = gang.job_ranks()[gang.rank()] + 1;
    let sum: usize = gang.job_ranks().iter().map(|rank| rank + 1).sum();
    let mut last_mark = 0;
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
        if round < COUNTS.len() {
            continue;
        } else if round == COUNTS.len() {
            println!("{} running {:?}", now(), gang.job_ranks());
        }
        let mark = mark_file(stop).metadata().map_or(0, |file| file.len());
        let mut orders = [u64::from(stop.exists()), mark];
        gang.all_reduce(&mut orders, ReduceOp::Min).await?;
        let [stops, mark] = orders;
        if std::mem::replace(&mut last_mark, mark) != mark {
            println!("{} marked {mark} {:?}", now(), gang.job_ranks());
        }
        if stops == 1 {
            break;
        } else if let Some(grown) = gang.grow().await? {
            return Ok(Some(grown));
        }
    }
    gang.close().await.map(|()| None)
}
