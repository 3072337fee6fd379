//! What a rank has sent arrives, though it leaves at once and its receiver is slow.

use crate::messages::bytes;
use crate::support::Job;
use rallier::{Algorithm, ErrorKind, Gang, GangOptions};
use std::time::{Duration, Instant};

/// More than a socket takes in unread, and less than its sender's holds.
const BYTES: usize = 1 << 20;

async fn pair(gang: &Gang, timeout: Duration) -> Gang {
    let pair = gang.create_gang_with(&[0, 1], GangOptions::new().timeout(timeout));
    let pair = pair.await.unwrap().unwrap();
    pair.barrier().await.unwrap();
    pair
}

#[test]
fn a_rank_that_leaves_waits_until_its_last_bytes_are_taken() {
    Job::new(2).backend("tcp").run(async |gang| {
        let (pair, mut got) = (pair(gang, Duration::MAX).await, bytes(gang.rank(), BYTES));
        if gang.rank() == 1 {
            gang.recv::<u8>(&mut [], 0, 0).await.unwrap();
            std::thread::sleep(Duration::from_millis(2500));
        }
        pair.broadcast(&mut got, 0)
            .algorithm(Algorithm::Naive)
            .await
            .unwrap();
        assert!(got == bytes(0, BYTES));
        if gang.rank() == 0 {
            let began = Instant::now();
            gang.send::<u8>(&[], 1, 0).await.unwrap();
            drop(pair);
            assert!(began.elapsed() >= Duration::from_millis(2500));
        }
    });
}

#[test]
fn bytes_that_are_never_taken_fail_the_gang_at_its_timeout() {
    Job::new(2).backend("tcp").run(async |gang| {
        let timeout = [Duration::from_secs(2), Duration::MAX][gang.rank()];
        let pair = pair(gang, timeout).await;
        if gang.rank() == 0 {
            let mut sent = bytes(0, BYTES);
            return pair
                .broadcast(&mut sent, 0)
                .algorithm(Algorithm::Naive)
                .await
                .unwrap();
        }
        let error = pair.recv(&mut [0u8], 0, 0).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.culprit()),
            (ErrorKind::Timeout, Some(1)),
            "{error}"
        );
        assert!(error.message().contains("may be lost"), "{error}");
    });
}
