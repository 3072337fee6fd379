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
