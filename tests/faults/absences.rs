//! A rank that is alive, but does not make its call.

use crate::helpers::*;
use crate::support::Job;
use rallier::{ErrorKind, Gang, GangOptions};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_millis(500);

/// Runs `call` in a gang of four whose ranks 0 and 2 stay away from it.
fn two_stay_away(options: GangOptions, call: impl AsyncFn(&Gang) -> rallier::Result<()>) {
    Job::new(4).run(async |parent| {
        checked_sum(parent, 1).await.unwrap();
        let gang = parent.create_gang_with(&[0, 1, 2, 3], options).await;
        let gang = gang.unwrap().unwrap();
        if gang.rank() % 2 == 1 {
            let error = call(&gang).await.unwrap_err();
            assert_blames(&error, ErrorKind::Timeout, &[0, 2]);
            assert_says(&error, &["rank 0", "rank 2", "has made no call"]);
        }
        parent.barrier().await.unwrap();
    });
}

#[test]
fn the_timeout_lists_who_is_missing() {
    two_stay_away(GangOptions::new().timeout(TIMEOUT), async |gang| {
        checked_sum(gang, 1).await
    });
}

#[test]
fn a_monitored_barrier_has_its_own_timeout() {
    two_stay_away(GangOptions::new(), async |gang| {
        gang.monitored_barrier(TIMEOUT).await
    });
}

#[test]
fn in_a_monitored_gang_even_a_root_waits_for_all() {
    let options = GangOptions::new().timeout(TIMEOUT).monitored(true);
    two_stay_away(options, async |gang| gang.broadcast(&mut [0u8], 1).await);
}

#[test]
fn the_timeout_quotes_the_missing_ranks_last_call() {
    Job::new(3).run(async |parent| {
        let gang = parent.create_gang(&[0, 1, 2]).await.unwrap().unwrap();
        checked_sum(&gang, 12).await.unwrap();
        if gang.rank() != 1 {
            let error = gang.monitored_barrier(TIMEOUT).await.unwrap_err();
            assert_blames(&error, ErrorKind::Timeout, &[1]);
            assert_says(&error, &["whose last call was #1 all_reduce", "12 u32"]);
        }
        parent.barrier().await.unwrap();
    });
}
