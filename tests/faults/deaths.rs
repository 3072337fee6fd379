//! A rank that is killed, crashes or leaves is named by every other member.

use crate::helpers::*;
use crate::support::Job;
use rallier::{ErrorKind, ReduceOp};
use std::time::Duration;

#[test]
fn a_rank_killed_in_mid_call_is_named_by_all_and_no_neighbour_is() {
    for (victim, count) in [(0, 2), (0, 1 << 20), (2, 2), (4, 1 << 20)] {
        Job::new(5).victim(victim).run_owned(async |gang| {
            ready_for(victim, &gang).await;
            if gang.rank() == victim {
                die_after(Duration::from_millis(50));
            }
            let error = sum_until_failure(&gang, count).await;
            assert_blames(&error, ErrorKind::Died, &[victim]);
            assert_eq!(error.operation(), "all_reduce");
            assert_blames(&gang.close().await.unwrap_err(), ErrorKind::Died, &[victim]);
        });
    }
}

#[test]
fn a_rank_that_dies_before_any_link_is_open_is_named() {
    for victim in [0, 2] {
        Job::new(3).victim(victim).run_owned(async |gang| {
            if gang.rank() == victim {
                die();
            }
            assert_blames(
                &gang.barrier().await.unwrap_err(),
                ErrorKind::Died,
                &[victim],
            );
        });
    }
}

#[test]
fn a_panic_or_an_abort_is_told_to_the_others() {
    for said in ["panicked", "out of disk"] {
        Job::new(3).victim(1).run_owned(async |gang| {
            ready_for(1, &gang).await;
            if gang.rank() == 1 {
                assert_ne!(said, "panicked");
                return gang.abort(said);
            }
            let error = gang.barrier().await.unwrap_err();
            assert_blames(&error, ErrorKind::Cancelled, &[1]);
            assert_says(&error, &[said]);
        });
    }
}

#[test]
fn a_rank_that_leaves_early_is_named_though_its_last_call_succeeds() {
    for (leaver, exits) in [(0, false), (0, true), (2, false), (2, true)] {
        Job::new(3).victim(leaver).run_owned(async |gang| {
            let mut values = vec![gang.rank() as u8; 100_000];
            gang.broadcast(&mut values, leaver).await.unwrap();
            assert!(values == vec![leaver as u8; 100_000]);
            match gang.rank() == leaver {
                true if exits => std::process::exit(0),
                true => {}
                false => {
                    // The barrier fails the gang, which would end the other's broadcast too.
                    let other = 3 - leaver - gang.rank();
                    gang.send_recv(&[0u8], other, &mut [0u8], other, 0)
                        .await
                        .unwrap();
                    assert_blames(
                        &gang.barrier().await.unwrap_err(),
                        ErrorKind::Left,
                        &[leaver],
                    );
                }
            }
        });
    }
}

#[test]
fn a_rank_that_ends_while_none_watches_it_is_named() {
    for is_killed in [false, true] {
        let job = Job::new(3).victim(2).env("RALLIER_TIMEOUT", 20);
        job.run_owned(async |gang| {
            gang.barrier().await.unwrap();
            if gang.rank() == 2 {
                // Rank 0 has left by then, and no rank has waited long enough to take its place.
                pause(80);
                if is_killed {
                    die();
                }
                return;
            }
            let outcome = gang.reduce(&mut [1u8], ReduceOp::Sum, 1).await;
            if gang.rank() == 1 {
                let error = outcome.unwrap_err();
                let is_gone = matches!(error.kind(), ErrorKind::Left | ErrorKind::Died);
                assert!(is_gone && error.culprit() == Some(2), "{error}");
            }
        });
    }
}

#[test]
fn waiting_sends_and_receives_learn_of_a_death() {
    Job::new(4).victim(3).run_owned(async |gang| {
        ready_for(3, &gang).await;
        let error = match gang.rank() {
            0 => gang.recv(&mut [0u8], 3, 0).await.unwrap_err(),
            1 => gang.send(&vec![0u8; 1 << 20], 3, 0).await.unwrap_err(),
            2 => gang.recv_any(&mut [0u8], 0).await.unwrap_err(),
            _ => {
                pause(200);
                die()
            }
        };
        assert_blames(&error, ErrorKind::Died, &[3]);
    });
}

#[test]
fn the_first_cause_is_named_across_gangs() {
    Job::new(3).victim(2).run_owned(async |gang| {
        let near = gang.create_gang(&[1, 2]).await.unwrap();
        let far = gang.create_gang(&[0, 1]).await.unwrap();
        ready_for(2, &gang).await;
        match gang.rank() {
            0 => {
                let error = far.unwrap().barrier().await.unwrap_err();
                assert_says(
                    &error,
                    &["having met an error", "rank 2 of the job", "died"],
                );
            }
            1 => assert_blames(
                &near.unwrap().barrier().await.unwrap_err(),
                ErrorKind::Died,
                &[1],
            ),
            _ => {
                pause(200);
                die()
            }
        }
    });
}

#[test]
fn an_error_that_a_rank_has_got_over_does_not_explain_why_it_leaves() {
    for goes_on in [false, true] {
        Job::new(3).backend("tcp").run_owned(async |gang| {
            let pair = gang.create_gang(&[1, 2]).await.unwrap();
            if let Some(pair) = pair {
                if gang.rank() == 2 {
                    pair.abort("a failure of its own");
                }
                pair.barrier().await.unwrap_err();
            }
            if goes_on {
                gang.barrier().await.unwrap();
            }
            if gang.rank() != 1 {
                let error = sum_until_failure(&gang, 1).await;
                assert_eq!(
                    error.culprit(),
                    Some(if goes_on { 1 } else { 2 }),
                    "{error}"
                );
            }
        });
    }
}
