//! A rank that runs out of threads, descriptors or memory is the culprit, for itself and for all.

use crate::helpers::*;
use crate::support::Job;
use rallier::{Algorithm, ErrorKind, Gang, ReduceOp, block_on};
use rustix::process::{Resource, Rlimit, geteuid, setrlimit};
use std::fs::File;

fn lower(resource: Resource, limit: u64) {
    let (current, maximum) = (Some(limit), Some(limit));
    setrlimit(resource, Rlimit { current, maximum }).unwrap();
}

#[allow(unsafe_code)]
fn allow_no_thread() {
    if geteuid().is_root() {
        // SAFETY: it takes no pointer. The limit does not hold for root.
        assert_eq!(unsafe { libc::setuid(65_534) }, 0);
    }
    lower(Resource::Nproc, 1);
}

fn use_all_descriptors() -> Vec<File> {
    lower(Resource::Nofile, 200);
    let free = || std::iter::from_fn(|| File::open("/dev/null").ok());
    let mut held = Vec::from_iter(free());
    // A thread that has just opened a link may still have a socket to close.
    pause(300);
    held.extend(free());
    held
}

/// A named algorithm opens links. Other calls on shm join the host's segment, which takes no thread.
const LINKS: Option<Algorithm> = Some(Algorithm::Ring);

/// Rank `culprit` of three does `exhaust`, and then dials its peers or else is dialled.
fn check<T>(
    algorithm: Option<Algorithm>,
    (culprit, dials): (usize, bool),
    words: &str,
    exhaust: impl Fn() -> T,
) {
    Job::new(3).env(HEARTBEAT, 600).run_owned(async |gang| {
        // Messages have links of their own, over which the others hear that it has run out.
        let hear_from_culprit = async || match gang.rank() == culprit {
            true => {
                for rank in (0..3).filter(|&rank| rank != culprit) {
                    gang.send::<u8>(&[], rank, 0).await.unwrap();
                }
            }
            false => _ = gang.recv::<u8>(&mut [], culprit, 0).await.unwrap(),
        };
        hear_from_culprit().await;
        let _held = (gang.rank() == culprit).then(&exhaust);
        hear_from_culprit().await;
        if (gang.rank() == culprit) != dials {
            pause(500);
        }
        let mut values = [0; 100];
        let error = loop {
            let call = gang.all_reduce(&mut values, ReduceOp::Sum);
            if let Err(error) = algorithm
                .into_iter()
                .fold(call, rallier::Pending::algorithm)
                .await
            {
                break error;
            }
        };
        assert_blames(&error, ErrorKind::Io, &[culprit]);
        assert_says(&error, &[words]);
    });
}

#[test]
fn a_rank_with_no_thread_for_a_link_is_blamed() {
    for who in [(0, true), (2, false)] {
        check(LINKS, who, "ulimit -u", allow_no_thread);
    }
}

#[test]
fn a_rank_with_no_descriptor_for_a_link_is_blamed() {
    for algorithm in [LINKS, None] {
        for who in [(0, false), (2, true)] {
            check(algorithm, who, "ulimit -n", use_all_descriptors);
        }
    }
}

#[test]
fn the_others_shrink_without_a_rank_that_is_at_its_limit() {
    Job::new(3).backend("tcp").run_owned(async |gang| {
        ready_for(1, &gang).await;
        if gang.rank() == 1 {
            allow_no_thread();
            gang.abort("to shrink");
            let error = gang.shrink().await.unwrap_err();
            return assert_blames(&error, ErrorKind::Io, &[1]);
        }
        sum_until_failure(&gang, 1).await;
        let shrunk = gang.shrink().await.unwrap();
        assert_eq!(shrunk.job_ranks(), [0, 2]);
        shrunk.close().await.unwrap();
    });
}

#[test]
fn a_rank_that_cannot_even_join_says_so_at_once() {
    Job::new(2).backend("tcp").run_main(|| {
        let (_held, words) = match std::env::var("RANK").unwrap().as_str() {
            "0" => (use_all_descriptors(), "ulimit -n"),
            _ => {
                allow_no_thread();
                (Vec::new(), "ulimit -u")
            }
        };
        let error = block_on(Gang::from_env()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io);
        assert_says(&error, &[words]);
    });
}

#[test]
fn a_stranger_does_not_fail_a_rank_that_needs_no_more_descriptors() {
    Job::new(2).backend("tcp").run(async |gang| {
        checked_sum(gang, 10).await.unwrap();
        let _held = (gang.rank() == 0).then(use_all_descriptors);
        gang.barrier().await.unwrap();
        let address = format!("127.0.0.1:{}", std::env::var("MASTER_PORT").unwrap());
        let _stranger = (gang.rank() == 1).then(|| std::net::TcpStream::connect(address).unwrap());
        pause(800);
        checked_sum(gang, 10).await.unwrap();
    });
}
