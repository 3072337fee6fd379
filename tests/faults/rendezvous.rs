//! Jobs that are set up wrongly. Here ranks are threads, since no process has to fail.

use crate::helpers::*;
use crate::support::{Job, reserve_port};
use rallier::{Builder, ErrorKind, FolderStore, Gang, Result, block_on};
use std::sync::Arc;
use std::thread::{JoinHandle, spawn};
use std::time::Duration;

pub fn rank_at(port: u16, rank: usize, size: usize) -> Builder {
    let builder = Gang::builder().rank(rank).size(size).secret("test");
    let builder = builder.timeout(Duration::from_secs(60));
    builder.address(format!("localhost:{port}"))
}

pub fn join(builder: Builder) -> JoinHandle<Result<Gang>> {
    spawn(|| block_on(builder.build()))
}

pub fn assert_works(joining: impl IntoIterator<Item = JoinHandle<Result<Gang>>>) -> Vec<Gang> {
    let sum = |joining: JoinHandle<Result<Gang>>| {
        spawn(|| {
            let gang = joining.join().unwrap().unwrap();
            block_on(checked_sum(&gang, 1000)).map(|()| gang).unwrap()
        })
    };
    let summing: Vec<_> = joining.into_iter().map(sum).collect();
    summing
        .into_iter()
        .map(|rank| rank.join().unwrap())
        .collect()
}

#[test]
fn ranks_start_in_any_order() {
    let (_reserved, port) = reserve_port();
    let late = |rank| {
        pause(100);
        join(rank_at(port, rank, 3))
    };
    assert_works([2, 0, 1].map(late));
}

#[test]
fn ranks_meet_through_a_folder_that_an_earlier_job_has_used() {
    let folder = tempfile::tempdir().unwrap();
    let store = Arc::new(FolderStore::new(folder.path()));
    for _ in 0..2 {
        let pinned = |rank| rank_at(1, rank, 3).store(store.clone()).interfaces("lo");
        assert_works([1, 2, 0].map(|rank| join(pinned(rank))));
    }
}

#[test]
fn a_rank_that_never_joins_is_named_to_all() {
    for (absent, present) in [(2, [0, 1]), (0, [1, 2])] {
        let (_reserved, port) = reserve_port();
        let with_short_timeout =
            |rank| join(rank_at(port, rank, 3).timeout(Duration::from_secs(2)));
        for joining in present.map(with_short_timeout) {
            assert_blames(
                &joining.join().unwrap().unwrap_err(),
                ErrorKind::Rendezvous,
                &[absent],
            );
        }
    }
}

#[test]
fn the_first_claimant_keeps_its_rank() {
    let (_reserved, port) = reserve_port();
    let rank_0 = join(rank_at(port, 0, 3));
    let mut claimants = vec![join(rank_at(port, 1, 3)), join(rank_at(port, 1, 3))];
    let second = loop {
        match claimants.iter().position(JoinHandle::is_finished) {
            Some(second) => break claimants.remove(second),
            None => pause(5),
        }
    };
    let error = second.join().unwrap().unwrap_err();
    assert_blames(&error, ErrorKind::Rendezvous, &[1]);
    assert_works([rank_0, claimants.remove(0), join(rank_at(port, 2, 3))]);
}

#[test]
fn a_claimant_that_comes_after_the_job_has_begun_is_refused() {
    Job::new(3).run_main(|| {
        let rank: usize = std::env::var("RANK").unwrap().parse().unwrap();
        let flag = std::env::temp_dir().join(std::env::var("RALLIER_SECRET").unwrap());
        let joining = Gang::builder().rank(rank.min(1)).size(2).build();
        if rank == 2 {
            while !flag.exists() {
                pause(5);
            }
            assert_blames(&block_on(joining).unwrap_err(), ErrorKind::Rendezvous, &[1]);
            return std::fs::remove_file(flag).unwrap();
        }
        let gang = block_on(joining).unwrap();
        if rank == 0 {
            std::fs::write(&flag, "").unwrap();
            while flag.exists() {
                pause(5);
            }
        }
        block_on(gang.close()).unwrap();
    });
}

#[test]
fn sizes_that_differ_are_shown() {
    let (_reserved, port) = reserve_port();
    for joining in [join(rank_at(port, 0, 2)), join(rank_at(port, 1, 3))] {
        let error = joining.join().unwrap().unwrap_err();
        assert_blames(&error, ErrorKind::Rendezvous, &[1]);
        assert_says(&error, &["expects 3 ranks", "expects 2"]);
    }
}

#[test]
fn a_wrong_secret_is_told_how_to_mend_it_and_the_job_goes_on() {
    let (_reserved, port) = reserve_port();
    let rank_0 = join(rank_at(port, 0, 2));
    let error = block_on(rank_at(port, 1, 2).secret("hunter2").build()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Authentication);
    assert_says(&error, &["set RALLIER_SECRET to the same value"]);
    assert!(!error.message().contains("hunter2"));
    assert_works([rank_0, join(rank_at(port, 1, 2))]);
}

#[test]
fn a_port_in_use_is_named() {
    let other_program = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = other_program.local_addr().unwrap().port();
    let error = block_on(rank_at(port, 0, 2).build()).unwrap_err();
    assert_says(&error, &[&port.to_string(), "MASTER_PORT"]);
}

#[test]
fn bad_options_say_what_would_work() {
    let good = || rank_at(1, 0, 2);
    for (builder, said) in [
        (
            good().backend("smoke"),
            "\"smoke\" is unknown to this build, which has",
        ),
        (good().backend(""), "\"\" is unknown"),
        (good().interfaces("wlan9"), "this host has only"),
        (good().rank(2), "the ranks are 0 to 1"),
        (good().size(0), "1 to 65536"),
        (good().address("localhost:http"), "localhost:http"),
        (good().secret(" "), "the secret is empty"),
        (good().heartbeat_timeout(Duration::ZERO), "the least is"),
    ] {
        assert_says(&block_on(builder.build()).unwrap_err(), &[said]);
    }
}

#[test]
fn a_malformed_variable_is_quoted() {
    for (name, value) in [
        ("RALLIER_TIMEOUT", "soon"),
        ("WORLD_SIZE", "-2"),
        ("MASTER_PORT", "70000"),
    ] {
        Job::new(1).env(name, value).run_main(|| {
            let error = block_on(Gang::from_env()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert_says(&error, &[name, value]);
        });
    }
}
