//! What the launcher makes of ranks that fail.

use crate::helpers::*;
use rallier::{Gang, Launch, Outcome, block_on};
use std::process::{Command, Stdio};
use std::time::Duration;

/// Runs the calling test again as each process of `launch`, where this runs `body` and exits.
fn launch(launch: Launch, test: &str, body: impl AsyncFn()) -> Outcome {
    if std::env::var_os("LAUNCHED_TEST").is_some() {
        block_on(body());
        std::process::exit(0);
    }
    let (done, outcome) = std::sync::mpsc::channel();
    let test = format!("launcher::{test}");
    std::thread::spawn(move || {
        let outcome = launch.grace(Duration::ZERO).pin(false).run(|_| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args([&test, "--exact"]).stdin(Stdio::null());
            command.envs([
                ("LAUNCHED_TEST", "1"),
                (HEARTBEAT, "2"),
                ("RALLIER_TIMEOUT", "8"),
            ]);
            command
        });
        done.send(outcome).ok();
    });
    outcome
        .recv_timeout(Duration::from_secs(120))
        .unwrap()
        .unwrap()
}

#[test]
fn a_job_ends_without_its_frozen_and_stuck_ranks_but_waits_for_a_slow_one() {
    let name = "a_job_ends_without_its_frozen_and_stuck_ranks_but_waits_for_a_slow_one";
    let outcome = launch(Launch::new(5).min_ranks(2), name, async || {
        let gang = Gang::from_env().await.unwrap();
        gang.barrier().await.unwrap();
        match gang.rank() {
            3 => freeze(),
            4 => pause(3_600_000),
            _ => {}
        }
        gang.barrier().await.unwrap_err();
        gang.shrink().await.unwrap().close().await.unwrap();
        if gang.rank() == 0 {
            pause(1500);
        }
    });
    assert!(outcome.success(), "{outcome}");
    let succeeded = outcome.statuses().iter().map(|status| status.success());
    assert_eq!(Vec::from_iter(succeeded), [true, true, true, false, false]);
}

#[test]
#[cfg(feature = "params")]
fn with_servers_the_first_cause_is_named_too() {
    let name = "with_servers_the_first_cause_is_named_too";
    let outcome = launch(Launch::new(2).servers(1), name, async || {
        let member = rallier::roles::Member::from_env().await.unwrap();
        ready_for(2, member.global()).await;
        if member.global().rank() == 2 {
            freeze();
            pause(3_600_000);
        }
        member.global().barrier().await.unwrap();
    });
    assert_eq!(outcome.culprit(), Some(2));
    assert!(outcome.to_string().contains("client 1"), "{outcome}");
}

fn is_replacement() -> bool {
    std::env::var_os("RALLIER_JOIN").is_some()
}

#[test]
fn killed_and_frozen_ranks_are_replaced_and_count_as_living() {
    let name = "killed_and_frozen_ranks_are_replaced_and_count_as_living";
    let outcome = launch(Launch::new(3).max_replacements(2), name, async || {
        let mut gang = Gang::from_env().await.unwrap();
        assert_eq!(gang.newcomers().contains(&gang.rank()), is_replacement());
        loop {
            let step = async {
                checked_sum(&gang, 10).await?;
                match (gang.job_ranks(), gang.rank()) {
                    ([0, 1, 2], 0) => die(),
                    ([1, 2, 3], 0) => freeze(),
                    ([2, 3, 4], _) => return gang.close().await.map(|()| None),
                    _ => pause(5),
                }
                gang.grow().await.map(Some)
            };
            gang = match step.await {
                Ok(None) => return,
                Ok(Some(grown)) => grown.unwrap_or(gang),
                Err(_) => gang.shrink().await.unwrap(),
            };
        }
    });
    assert!(outcome.success(), "{outcome}");
    let succeeded = outcome.statuses().iter().map(|status| status.success());
    assert_eq!(Vec::from_iter(succeeded), [true; 3]);
}

#[test]
fn a_rank_that_is_lost_before_the_ranks_meet_is_started_again() {
    let name = "a_rank_that_is_lost_before_the_ranks_meet_is_started_again";
    let outcome = launch(Launch::new(2).max_replacements(1), name, async || {
        // The variable ends in the index of the process.
        if std::env::var("RALLIER_LAUNCHER").unwrap().ends_with(":0") {
            die();
        }
        let gang = Gang::from_env().await.unwrap();
        checked_sum(&gang, 10).await.unwrap();
        assert_eq!(gang.job_ranks(), [0, 1]);
        gang.close().await.unwrap();
    });
    assert!(outcome.success(), "{outcome}");
}

#[test]
fn a_replacement_that_comes_too_late_excuses_only_a_rank_that_the_others_went_on_without() {
    let name =
        "a_replacement_that_comes_too_late_excuses_only_a_rank_that_the_others_went_on_without";
    // Two ranks shrink after the loss. Three have made their last call by then.
    for (ranks, culprit) in [(2, None), (3, Some(1))] {
        let outcome = launch(Launch::new(ranks).max_replacements(1), name, async || {
            let gang = Gang::from_env().await.unwrap();
            ready_for(1, &gang).await;
            if gang.size() == 3 {
                gang.close().await.unwrap();
            }
            if gang.rank() == 1 {
                std::process::exit(7);
            } else if gang.size() == 2 {
                sum_until_failure(&gang, 1).await;
                gang.shrink().await.unwrap();
            }
            pause(1000);
        });
        assert_eq!(outcome.culprit(), culprit, "{outcome}");
        assert_eq!(outcome.code(), culprit.map_or(0, |_| 7));
    }
}

#[test]
fn a_loss_that_the_job_got_over_is_not_the_cause_of_a_later_failure() {
    let name = "a_loss_that_the_job_got_over_is_not_the_cause_of_a_later_failure";
    let outcome = launch(Launch::new(3).min_ranks(2), name, async || {
        let gang = Gang::from_env().await.unwrap();
        ready_for(0, &gang).await;
        if gang.rank() == 0 {
            die();
        }
        sum_until_failure(&gang, 1).await;
        let shrunk = gang.shrink().await.unwrap();
        ready_for(1, &shrunk).await;
        if shrunk.rank() == 1 {
            std::process::exit(9);
        }
        sum_until_failure(&shrunk, 1).await;
        std::process::exit(1);
    });
    assert_eq!((outcome.culprit(), outcome.code()), (Some(2), 9));
}

#[test]
fn a_job_that_needed_its_frozen_rank_fails_and_does_not_wait_for_it() {
    let name = "a_job_that_needed_its_frozen_rank_fails_and_does_not_wait_for_it";
    let outcome = launch(Launch::new(3), name, async || {
        let gang = Gang::from_env().await.unwrap();
        ready_for(2, &gang).await;
        if gang.rank() == 2 {
            freeze();
            pause(3_600_000);
        }
        sum_until_failure(&gang, 1).await;
        gang.shrink().await.unwrap().close().await.unwrap();
    });
    assert_eq!(outcome.culprit(), Some(2), "{outcome}");
}
