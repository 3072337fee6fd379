//! The survivors go on.

use crate::helpers::*;
use crate::support::Job;
use rallier::{ErrorKind, Gang};
use std::time::Duration;

/// Shrinks until a gang of `size` has made a right sum.
async fn shrink_to(mut gang: Gang, size: usize) -> Gang {
    loop {
        gang = gang.shrink().await.unwrap();
        if gang.size() == size {
            checked_sum(&gang, 100_000).await.unwrap();
            return gang;
        }
        sum_until_failure(&gang, 1).await;
    }
}

#[test]
fn survivors_get_a_working_gang_with_the_map_and_the_last_common_call() {
    for (victim, survivors) in [(0, [1, 2, 3]), (2, [0, 1, 3])] {
        Job::new(4).victim(victim).run_owned(async |gang| {
            ready_for(victim, &gang).await;
            if gang.rank() == victim {
                die_after(Duration::from_millis(50));
            }
            sum_until_failure(&gang, 50_000).await;
            let shrunk = shrink_to(gang.clone(), 3).await;
            let origin = shrunk.origin().unwrap();
            assert_eq!(
                (origin.old_ranks(), shrunk.job_ranks()),
                (&survivors[..], &survivors[..])
            );
            assert_eq!(origin.new_rank(gang.rank()), Some(shrunk.rank()));
            assert_eq!(origin.new_rank(victim), None);
            let completed = shrunk.all_gather_objects(&gang.completed_calls()).await;
            assert_eq!(
                completed.unwrap().into_iter().min(),
                Some(origin.completed_calls())
            );
            shrunk.close().await.unwrap();
        });
    }
}

#[test]
fn a_second_death_during_the_shrink_is_survived() {
    // Rank 1 takes over from rank 0, and dies before it votes, as it decides, or just after.
    for microseconds in [0, 300, 1500, 5000] {
        Job::new(5).victim(0).victim(1).run_owned(async |gang| {
            ready_for(0, &gang).await;
            if gang.rank() == 0 {
                die_after(Duration::from_millis(50));
            }
            sum_until_failure(&gang, 1).await;
            if gang.rank() == 1 {
                die_after(Duration::from_micros(microseconds));
            }
            let shrunk = shrink_to(gang, 3).await;
            assert_eq!(shrunk.job_ranks(), [2, 3, 4]);
            shrunk.close().await.unwrap();
        });
    }
}

#[test]
fn ranks_that_were_seen_to_exit_need_no_majority() {
    Job::new(3).victim(0).victim(1).run_owned(async |gang| {
        // The first death may fail the other victim's barrier.
        let _ = gang.barrier().await;
        if gang.rank() < 2 {
            die();
        }
        assert_eq!(shrink_to(gang, 1).await.job_ranks(), [2]);
    });
}

#[test]
fn silence_does_not_count_as_exit() {
    Job::new(4)
        .env(HEARTBEAT, 1)
        .victim(0)
        .victim(3)
        .run_owned(async |gang| {
            gang.barrier().await.unwrap();
            if gang.rank() % 3 == 0 {
                freeze();
            }
            sum_until_failure(&gang, 1).await;
            assert_blames(
                &gang.shrink().await.unwrap_err(),
                ErrorKind::NoQuorum,
                &[0, 3],
            );
        });
}

#[test]
fn a_frozen_rank_that_wakes_is_told_that_it_was_removed() {
    for frozen in [0, 2] {
        Job::new(3).env(HEARTBEAT, 1).run_owned(async |gang| {
            ready_for(frozen, &gang).await;
            if gang.rank() == frozen {
                freeze_for(2.5);
            }
            sum_until_failure(&gang, 1).await;
            match gang.rank() == frozen {
                true => assert_blames(
                    &gang.shrink().await.unwrap_err(),
                    ErrorKind::Removed,
                    &[frozen],
                ),
                false => shrink_to(gang, 2).await.close().await.unwrap(),
            }
        });
    }
}

#[test]
fn after_a_mismatch_all_go_on_and_the_old_gang_stays_failed() {
    Job::new(3).run_owned(async |gang| {
        checked_sum(&gang, 1 + gang.rank() / 2).await.unwrap_err();
        let shrunk = shrink_to(gang.clone(), 3).await;
        assert_eq!(
            gang.barrier().await.unwrap_err().kind(),
            ErrorKind::Mismatch
        );
        assert_eq!(
            gang.shrink().await.unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
        let pair = shrunk.create_gang(&[2, 0]).await.unwrap();
        if let Some(pair) = pair {
            checked_sum(&pair, 5).await.unwrap();
        }
        shrunk.close().await.unwrap();
    });
}
