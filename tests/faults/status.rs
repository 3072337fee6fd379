//! Asking a running job what it is doing.

use crate::helpers::*;
use crate::support::Job;
use rallier::status::{JobStatus, job_at};

async fn own_job() -> JobStatus {
    let port = std::env::var("MASTER_PORT").unwrap();
    job_at(&format!("127.0.0.1:{port}")).await.unwrap()
}

#[test]
fn it_names_the_rank_that_is_usually_last_and_what_each_waits_for() {
    let job = Job::new(3).backend("tcp").env("RALLIER_ENCRYPT", 0);
    job.run(async |gang| {
        let pair = gang.create_gang(&[2, 1]).await.unwrap();
        for _ in 0..10 {
            pause(if gang.rank() == 2 { 170 } else { 0 });
            checked_sum(gang, 4).await.unwrap();
        }
        match (gang.rank(), &pair) {
            (1, Some(pair)) => drop(pair.recv::<u8>(&mut [], 0, 0).await.unwrap()),
            (2, Some(pair)) => {
                let waits = |status: &JobStatus, rank: usize, gang: usize| {
                    status.ranks[rank].gangs[gang].waits_for.clone()
                };
                let mut status = own_job().await;
                while waits(&status, 0, 0) != [1, 2] || waits(&status, 1, 1) != [2] {
                    pause(50);
                    status = own_job().await;
                }
                assert_eq!(status.usually_last, Some(2), "{status:#?}");
                let (own, first) = (&status.ranks[2], &status.ranks[0].gangs[0]);
                assert_eq!(
                    (own.pid, own.gangs[0].is_in_call),
                    (std::process::id(), false)
                );
                assert_eq!(own.gangs[1].members, [2, 1]);
                let last_call = own.gangs[0].last_call.as_deref();
                assert_eq!(last_call, Some("all_reduce(Sum) of 4 u32"));
                assert_eq!(
                    (first.calls, first.last_call.as_deref()),
                    (12, Some("barrier"))
                );
                pair.send::<u8>(&[], 1, 0).await.unwrap();
            }
            _ => {}
        }
        gang.barrier().await.unwrap();
    });
}
