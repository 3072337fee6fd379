//! Newcomers join a job that runs.

use crate::helpers::*;
use crate::support::Job;
use rallier::{ErrorKind, Gang, Result, block_on};
use rustix::process::{Pid, Signal, kill_process};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

fn job(size: usize) -> Job {
    Job::new(size).env("RALLIER_TIMEOUT", 60)
}

fn is_newcomer() -> bool {
    std::env::var_os("RALLIER_JOIN").is_some()
}

/// Starts this same test as a newcomer, which no launcher gives a rank.
fn start_newcomer(variables: &[(&str, &str)]) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(std::env::args_os().skip(1));
    command.env_remove("RANK").env_remove("WORLD_SIZE");
    command.env("RALLIER_JOIN", "1").envs(variables.to_vec());
    command.stdout(Stdio::null()).spawn().unwrap()
}

fn expect_success(newcomers: impl IntoIterator<Item = Child>) {
    for mut newcomer in newcomers {
        assert!(newcomer.wait().unwrap().success());
    }
}

async fn next_growth(gang: &Gang) -> Result<Gang> {
    loop {
        match gang.grow().await? {
            Some(grown) => return Ok(grown),
            None => pause(5),
        }
    }
}

/// The loop of an elastic program, until `is_final` holds for the job's ranks in a working gang.
async fn settle(mut gang: Gang, is_final: impl Fn(&[usize]) -> bool) -> Gang {
    loop {
        let step = async {
            checked_sum(&gang, 1000).await?;
            match is_final(gang.job_ranks()) {
                true => gang.close().await.map(|()| None),
                false => next_growth(&gang).await.map(Some),
            }
        };
        gang = match step.await {
            Ok(None) => return gang,
            Ok(Some(grown)) => grown,
            Err(_) => gang.shrink().await.unwrap(),
        };
    }
}

#[test]
fn a_newcomer_follows_the_members_and_the_old_gang_still_works() {
    job(3).run_owned(async |first| {
        let mut newcomer = None;
        let grown = if is_newcomer() {
            first
        } else {
            assert!(first.grow().await.unwrap().is_none());
            assert!(first.newcomers().is_empty());
            first.barrier().await.unwrap();
            newcomer = (first.rank() == 1).then(|| start_newcomer(&[]));
            let grown = next_growth(&first).await.unwrap();
            assert_eq!(grown.rank(), first.rank());
            checked_sum(&first, 10).await.unwrap();
            first.close().await.unwrap();
            grown
        };
        assert_eq!(grown.job_ranks(), [0, 1, 2, 3]);
        assert_eq!((grown.newcomers(), grown.completed_calls()), (3..4, 0));
        assert_eq!(grown.rank() == 3, is_newcomer());
        checked_sum(&grown, 100_000).await.unwrap();
        if let Some(pair) = grown.create_gang(&[3, 1]).await.unwrap() {
            checked_sum(&pair, 5).await.unwrap();
        }
        grown.close().await.unwrap();
        expect_success(newcomer);
    });
}

#[test]
fn newcomers_find_the_job_after_rank_0_has_died_even_with_one_rank_left() {
    let folder = tempfile::tempdir().unwrap();
    for (size, store) in [(3, "".as_ref()), (2, "".as_ref()), (2, folder.path())] {
        let job = job(size).env("RALLIER_STORE", store.display());
        job.victim(0).run_owned(async |gang| {
            let mut newcomer = None;
            if !is_newcomer() {
                ready_for(0, &gang).await;
                if gang.rank() == 0 {
                    die();
                }
                sum_until_failure(&gang, 1).await;
                newcomer = (gang.rank() == 1).then(|| start_newcomer(&[]));
            }
            settle(gang, |ranks| ranks == Vec::from_iter(1..=size)).await;
            expect_success(newcomer);
        });
    }
}

#[test]
fn a_job_of_one_process_grows_and_a_newcomer_that_came_first_gives_the_port_up() {
    job(1).run_main(|| {
        let newcomer = (!is_newcomer()).then(|| {
            let newcomer = start_newcomer(&[]);
            pause(1500);
            newcomer
        });
        block_on(async {
            settle(Gang::from_env().await.unwrap(), |ranks| ranks == [0, 1]).await;
        });
        expect_success(newcomer);
    });
}

#[test]
fn a_part_of_a_job_grows_again_and_again_without_the_rest() {
    job(3).backend("tcp").run_owned(async |gang| {
        if is_newcomer() {
            assert_eq!(gang.job_ranks()[..2], [2, 1]);
            checked_sum(&gang, 10).await.unwrap();
            return gang.close().await.unwrap();
        }
        if let Some(part) = gang.create_gang(&[2, 1]).await.unwrap() {
            for job_rank in [3, 4] {
                let newcomer = (part.rank() == 0).then(|| start_newcomer(&[]));
                let grown = next_growth(&part).await.unwrap();
                assert_eq!(grown.job_ranks(), [2, 1, job_rank]);
                checked_sum(&grown, 10).await.unwrap();
                grown.close().await.unwrap();
                expect_success(newcomer);
            }
        }
        gang.close().await.unwrap();
    });
}

#[test]
fn a_newcomer_needs_the_secret_and_the_name_of_a_job_that_still_runs() {
    let job = job(2).backend("tcp").env("RALLIER_JOB_ID", "ours");
    job.run_main(|| {
        let joined = block_on(Gang::from_env());
        if let Ok(expected) = std::env::var("EXPECTED") {
            let error = joined.unwrap_err();
            return assert!(format!("{error:?}").contains(&expected), "{error:?}");
        }
        let gang = joined.unwrap();
        let late = (gang.rank() == 0).then(|| {
            expect_success([
                start_newcomer(&[
                    ("RALLIER_SECRET", "other"),
                    ("EXPECTED", "[Authentication]"),
                ]),
                start_newcomer(&[("RALLIER_JOB_ID", "other"), ("EXPECTED", "ours] runs here")]),
                start_newcomer(&[("RALLIER_TIMEOUT", "2"), ("EXPECTED", "not called grow")]),
            ]);
        });
        block_on(gang.barrier()).unwrap();
        assert!(block_on(gang.grow()).unwrap().is_none());
        block_on(gang.barrier()).unwrap();
        let late = late.map(|()| start_newcomer(&[("EXPECTED", "[Closed]")]));
        pause(2000);
        block_on(gang.close()).unwrap();
        expect_success(late);
    });
}

#[test]
fn a_frozen_newcomer_does_not_hold_the_job_up_and_joins_once_it_wakes() {
    job(2).backend("tcp").run_owned(async |gang| {
        let newcomer = (gang.rank() == 0).then(|| start_newcomer(&[]));
        let process = newcomer.as_ref().map(Pid::from_child);
        if !is_newcomer() {
            pause(1000);
            process.inspect(|&process| freeze_other(process));
            assert!(gang.grow().await.unwrap().is_none());
            process.inspect(|&process| kill_process(process, Signal::CONT).unwrap());
        }
        settle(gang, |ranks| ranks == [0, 1, 2]).await;
        expect_success(newcomer);
    });
}

#[test]
fn a_death_at_any_moment_of_a_grow_leaves_the_others_in_one_gang() {
    // Rank 0 lets the newcomer in, so its death is the hardest.
    for (victim, microseconds) in [0, 2].into_iter().cycle().zip((0..12).map(|n| n * n * 150)) {
        let job = job(3).backend(["shm", "tcp"][microseconds as usize / 150 % 3 % 2]);
        job.victim(victim).run_owned(async |gang| {
            if is_newcomer() {
                settle(gang, |ranks| ranks.len() == 3 && !ranks.contains(&victim)).await;
                return;
            }
            let newcomer = (gang.rank() == 1).then(|| start_newcomer(&[]));
            pause(150);
            ready_for(victim, &gang).await;
            if gang.rank() == victim {
                die_after(Duration::from_micros(microseconds));
            }
            settle(gang, |ranks| ranks.len() == 3 && !ranks.contains(&victim)).await;
            expect_success(newcomer);
        });
    }
}

#[test]
fn a_newcomer_that_dies_as_it_is_let_in_fails_no_gang_but_its_own() {
    job(2).run_main(|| {
        if let Ok(delay) = std::env::var("DIES_AFTER") {
            die_after(Duration::from_micros(delay.parse().unwrap()));
            let _gang = block_on(Gang::from_env());
            return pause(60_000);
        }
        block_on(async {
            let gang = Gang::from_env().await.unwrap();
            for delay in (0..12).map(|n| (1000 + n * n * 200).to_string()) {
                let start = || start_newcomer(&[("DIES_AFTER", &delay)]);
                let mut newcomer = (gang.rank() == 0).then(start);
                let mut has_died = || newcomer.as_mut().map(|each| each.try_wait().unwrap());
                while !(gang.broadcast_flag(has_died().flatten().is_some(), 0).await).unwrap() {
                    if let Some(grown) = gang.grow().await.unwrap() {
                        let error = sum_until_failure(&grown, 1).await;
                        assert_blames(&error, ErrorKind::Died, &[2]);
                    }
                }
            }
            checked_sum(&gang, 10).await.unwrap();
            gang.close().await.unwrap();
        });
    });
}
