//! What the tests' ranks do, and what they check of an error.

pub use crate::freezing::{freeze, freeze_other};
use rallier::{Error, ErrorKind, Gang, ReduceOp, Result};
use rustix::process::{Signal, getpid, kill_process};
use std::process::{Command, Stdio};
use std::time::Duration;

pub const HEARTBEAT: &str = "RALLIER_HEARTBEAT_TIMEOUT";

pub fn die() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!()
}

pub fn die_after(delay: Duration) {
    std::thread::spawn(move || {
        std::thread::sleep(delay);
        die()
    });
}

pub fn freeze_for(seconds: f32) {
    let script = format!("sleep {seconds}; kill -CONT {}", std::process::id());
    let mut waker = Command::new("sh");
    let waker = waker.args(["-c", &script]).stdin(Stdio::null());
    let mut waker = waker.spawn().unwrap();
    freeze();
    waker.wait().unwrap();
}

pub fn pause(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

/// Opens the links. `victim` returns only when all others are through, so its fault hits none here.
pub async fn ready_for(victim: usize, gang: &Gang) {
    gang.barrier().await.unwrap();
    if gang.rank() != victim {
        return gang.send::<u8>(&[], victim, u64::MAX).await.unwrap();
    }
    for _ in 1..gang.size() {
        gang.recv_any::<u8>(&mut [], u64::MAX).await.unwrap();
    }
}

/// One all_reduce of `count` elements, which is right if it is `Ok`.
pub async fn checked_sum(gang: &Gang, count: usize) -> Result<()> {
    let mut values = vec![gang.job_ranks()[gang.rank()] as u32 + 1; count];
    gang.all_reduce(&mut values, ReduceOp::Sum).await?;
    let sum: u32 = gang.job_ranks().iter().map(|&rank| rank as u32 + 1).sum();
    assert!(values == vec![sum; count], "a wrong sum");
    Ok(())
}

pub async fn sum_until_failure(gang: &Gang, count: usize) -> Error {
    loop {
        if let Err(error) = checked_sum(gang, count).await {
            return error;
        }
    }
}

#[track_caller]
pub fn assert_blames(error: &Error, kind: ErrorKind, culprits: &[usize]) {
    assert_eq!(
        (error.kind(), error.culprits()),
        (kind, culprits),
        "{error}"
    );
    assert!(error.to_string().starts_with(error.operation()), "{error}");
    if let [culprit] = culprits {
        assert_says(error, &[&format!("rank {culprit}")]);
    }
}

#[track_caller]
pub fn assert_says(error: &Error, parts: &[&str]) {
    for part in parts {
        assert!(error.message().contains(part), "no {part:?} in: {error}");
    }
}
