//! Heartbeats tell a frozen rank from a busy one.

use crate::helpers::*;
use crate::support::Job;
use rallier::ErrorKind;
use std::time::{Duration, Instant};

#[test]
fn a_frozen_rank_is_named_after_the_heartbeat_timeout() {
    for victim in [0, 2] {
        let job = Job::new(4).env(HEARTBEAT, 1).victim(victim);
        job.run_owned(async |gang| {
            let began = Instant::now();
            ready_for(victim, &gang).await;
            if gang.rank() == victim {
                freeze();
            }
            let error = sum_until_failure(&gang, 300_000).await;
            assert_blames(&error, ErrorKind::Unresponsive, &[victim]);
            assert!(began.elapsed() > Duration::from_millis(700), "{error}");
        });
    }
}

#[test]
fn a_busy_rank_is_not_dead() {
    Job::new(3).env(HEARTBEAT, 1).run(async |gang| {
        if gang.rank() == 0 {
            pause(2200);
        }
        checked_sum(gang, 10).await.unwrap();
    });
}

#[test]
fn a_job_that_is_suspended_as_a_whole_carries_on() {
    let job = Job::new(3).env(HEARTBEAT, 1).env("RALLIER_TIMEOUT", 2);
    job.run(async |gang| {
        gang.barrier().await.unwrap();
        // Rank 0 is inside a call when it stops, and the others are between calls.
        std::thread::scope(|scope| {
            if gang.rank() == 0 {
                scope.spawn(|| freeze_for(2.5));
            } else {
                freeze_for(2.5);
            }
            rallier::block_on(checked_sum(gang, 10)).unwrap();
        });
        pause(300);
    });
}
