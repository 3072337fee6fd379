//! Two jobs of one user, with one secret and one place to meet.

#![allow(unsafe_code)]

use crate::helpers::*;
use crate::support::Job;
use rallier::{ErrorKind, Gang, ReduceOp, block_on};
use std::path::PathBuf;

/// Makes this process the task that `tasks` has at its `RANK`: a Slurm job's number, and a rank of
/// two in it.
fn become_task(tasks: &[(u32, usize)]) -> (u32, usize) {
    let (job, rank) = tasks[std::env::var("RANK").unwrap().parse::<usize>().unwrap()];
    // SAFETY: no other thread runs yet.
    unsafe {
        std::env::remove_var("RANK");
        std::env::remove_var("WORLD_SIZE");
        std::env::set_var("SLURM_JOB_ID", job.to_string());
        std::env::set_var("SLURM_PROCID", rank.to_string());
        std::env::set_var("SLURM_STEP_NUM_TASKS", "2");
    }
    (job, rank)
}

fn processes(count: usize, folder: &tempfile::TempDir) -> Job {
    Job::new(count)
        .backend("tcp")
        .env("FOLDER", folder.path().display())
}

fn flag(name: &str) -> PathBuf {
    PathBuf::from(std::env::var("FOLDER").unwrap()).join(name)
}

fn raise(name: &str) {
    std::fs::write(flag(name), "").unwrap();
}

fn wait_for(name: &str) {
    while !flag(name).exists() {
        pause(5);
    }
}

async fn assert_all_are_of(job: u32, gang: &Gang) {
    let mut sum = [job];
    gang.all_reduce(&mut sum, ReduceOp::Sum).await.unwrap();
    assert_eq!(sum, [job * gang.size() as u32]);
    gang.close().await.unwrap();
}

#[test]
fn a_rank_of_another_job_is_refused_and_disturbs_nobody() {
    processes(3, &tempfile::tempdir().unwrap()).run_main(|| {
        let (job, rank) = become_task(&[(7, 0), (7, 1), (6, 1)]);
        if job == 6 {
            let error = block_on(Gang::from_env()).unwrap_err();
            assert_blames(&error, ErrorKind::Rendezvous, &[1]);
            assert_says(
                &error,
                &["SLURM_JOB_ID=6", "SLURM_JOB_ID=7", "RALLIER_JOB_ID"],
            );
            return raise("refused");
        } else if rank == 1 {
            wait_for("refused");
        }
        block_on(async { assert_all_are_of(job, &Gang::from_env().await.unwrap()).await });
    });
}

#[test]
fn two_jobs_share_a_folder_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let both = processes(4, &folder).env("RALLIER_STORE", folder.path().display());
    both.run_main(|| {
        // Rank 0 of one job and rank 1 of the other are there long before the rest.
        let (job, rank) = become_task(&[(6, 0), (7, 1), (6, 1), (7, 0)]);
        if (job == 6) != (rank == 0) {
            pause(500);
        }
        let gang = block_on(Gang::from_env()).unwrap();
        raise(&job.to_string());
        ["6", "7"].into_iter().for_each(wait_for);
        block_on(assert_all_are_of(job, &gang));
    });
}

#[test]
#[cfg(feature = "params")]
fn a_server_takes_the_clients_of_one_launch_though_another_came_first() {
    use rallier::roles::{Member, RoleContext};
    processes(4, &tempfile::tempdir().unwrap()).run_main(|| {
        let (job, rank) = become_task(&[(5, 0), (6, 1), (7, 0), (7, 1)]);
        let context = match job {
            5 => RoleContext::server(0, 1, 2),
            _ => RoleContext::client(rank, 1, 2),
        };
        if job == 7 {
            wait_for("started");
            pause(2000);
        } else if job == 6 {
            raise("started");
        }
        let address = format!("127.0.0.1:{}", std::env::var("MASTER_PORT").unwrap());
        let joined = block_on(Member::meet(context.unwrap(), &address));
        if job == 6 {
            assert_blames(&joined.err().unwrap(), ErrorKind::Rendezvous, &[2]);
            return raise("refused");
        }
        let member = joined.unwrap();
        wait_for("refused");
        let jobs = block_on(member.global().all_gather_objects(&job));
        assert_eq!(jobs.unwrap(), [5, 7, 7]);
        block_on(member.global().close()).unwrap();
    });
}
