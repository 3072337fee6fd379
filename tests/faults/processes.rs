//! Descriptors, children, and many processes.

#![allow(unsafe_code)]

use crate::helpers::*;
use crate::support::Job;
use rallier::{ErrorKind, Gang, block_on};
use rustix::io::FdFlags;
use socket2::SockRef;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

pub fn descriptors() -> Vec<BorrowedFd<'static>> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap();
    let number = |entry: std::fs::DirEntry| entry.file_name().to_str().unwrap().parse().unwrap();
    // SAFETY: they are only asked about, so one that has been closed since gives an error.
    let borrow = |number| unsafe { BorrowedFd::borrow_raw(number) };
    entries.flatten().map(number).map(borrow).collect()
}

pub fn listening_addresses() -> Vec<SocketAddr> {
    let address = |descriptor: &BorrowedFd| {
        let socket = SockRef::from(descriptor);
        socket.is_listener().ok().filter(|&listens| listens)?;
        socket.local_addr().ok()?.as_socket()
    };
    descriptors().iter().filter_map(address).collect()
}

/// Runs `body` in a forked child, and returns the child's id.
fn fork(body: impl FnOnce() -> bool) -> libc::pid_t {
    // SAFETY: the child runs `body`, which takes no lock that another thread may hold.
    match unsafe { libc::fork() } {
        0 => std::process::exit(i32::from(!body())),
        child => child,
    }
}

#[test]
fn every_descriptor_is_closed_on_exec() {
    Job::new(3).run_main(|| {
        let inherited = || {
            let flags = descriptors().into_iter().flat_map(rustix::io::fcntl_getfd);
            flags
                .filter(|flags| !flags.contains(FdFlags::CLOEXEC))
                .count()
        };
        let before = inherited();
        let gang = block_on(Gang::from_env()).unwrap();
        block_on(checked_sum(&gang, 1)).unwrap();
        block_on(gang.send_recv(
            &[0u8],
            (gang.rank() + 1) % 3,
            &mut [0u8],
            (gang.rank() + 2) % 3,
            0,
        ))
        .unwrap();
        assert_eq!(inherited(), before);
        block_on(gang.close()).unwrap();
    });
}

#[test]
fn a_forked_child_is_refused_and_its_exit_breaks_nothing() {
    Job::new(2).run(async |gang| {
        checked_sum(gang, 1).await.unwrap();
        let child = fork(|| {
            let refusal = smol::future::poll_once(gang.barrier());
            let refusal = std::thread::scope(|scope| scope.spawn(|| block_on(refusal)).join());
            matches!(refusal, Ok(Some(Err(error))) if error.message().contains("forked"))
        });
        let child = rustix::process::Pid::from_raw(child);
        let ended = rustix::process::waitpid(child, rustix::process::WaitOptions::empty());
        assert_eq!(ended.unwrap().unwrap().1.exit_status(), Some(0));
        checked_sum(gang, 100_000).await.unwrap();
    });
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    // Were the death hidden, the silence would be noticed before the child ends.
    Job::new(3)
        .env(HEARTBEAT, 2)
        .victim(1)
        .run_owned(async |gang| {
            ready_for(1, &gang).await;
            if gang.rank() == 1 {
                fork(|| {
                    pause(4000);
                    true
                });
                die_after(std::time::Duration::from_millis(50));
            }
            assert_blames(&sum_until_failure(&gang, 1).await, ErrorKind::Died, &[1]);
        });
}

#[test]
fn after_a_launch_signals_end_the_process_again() {
    Job::new(2)
        .backend("tcp")
        .victim(1)
        .run_owned(async |gang| {
            ready_for(1, &gang).await;
            if gang.rank() == 1 {
                let outcome = rallier::Launch::new(1).run(|_| std::process::Command::new("true"));
                assert!(outcome.unwrap().success());
                rustix::process::kill_process(
                    rustix::process::getpid(),
                    rustix::process::Signal::TERM,
                )
                .unwrap();
                return pause(5000);
            }
            assert_blames(&gang.barrier().await.unwrap_err(), ErrorKind::Died, &[1]);
        });
}

#[test]
fn in_a_job_of_128_a_rank_holds_only_the_links_that_it_uses() {
    Job::new(128).run(async |gang| {
        checked_sum(gang, 2).await.unwrap();
        // Rank 0 also has a control connection to each of the others.
        let (held, control) = (descriptors().len(), if gang.rank() == 0 { 127 } else { 1 });
        assert!(held < control + 30, "{held} descriptors");
    });
}
