//! Clients that die or freeze, as real processes on every backend.

use crate::freezing::{freeze, freeze_other};
use crate::job::{LARGE, assert_fails, connect, pull};
use crate::support::Job;
use rallier::params::{self, Client, Rule, Sgd, Synchronous};
use rallier::roles::{self, Member, Role};
use rallier::{ErrorKind, Gang};
use rustix::process::{Pid, Signal, getpid, kill_process};
use smol::future::poll_once;

/// Two servers and three clients. Client 1, which is global rank 3, is the one to go.
fn job() -> Job {
    Job::new(5).victim(3)
}

/// Serves, or gives the client after one whole round of a strict and a shrinking weight.
async fn after_one_round(gang: Gang) -> Option<(Client, usize)> {
    let member = Member::new(gang, 2).await.unwrap();
    if member.context().role() == Role::Server {
        let server = params::Server::new(roles::Server::new(member).unwrap());
        server.serve().await.unwrap();
        return None;
    }
    let rank = member.context().rank();
    let mut client = connect(member).await.unwrap();
    for (name, shrink) in [("strict", false), ("shrinks", true)] {
        let rule = Rule::from(Sgd::new(1.0)).mode(Synchronous::new().shrink(shrink));
        client.init(name, &vec![0.0f32; LARGE], rule).await.unwrap();
        client.push(name, &vec![rank as f32; LARGE]).await.unwrap();
        assert!(pull(&mut client, name).await == [-1.0; LARGE]);
    }
    Some((client, rank))
}

async fn server_processes(gang: &Gang) -> [Pid; 2] {
    let ids = gang.all_gather_objects(&std::process::id()).await.unwrap();
    [0, 1].map(|rank| Pid::from_raw(ids[rank] as i32).unwrap())
}

async fn go_on_without_client_1(mut client: Client, rank: usize) {
    let gradient = vec![rank as f32 * 3.0; LARGE];
    client.push("shrinks", &gradient).await.unwrap();
    assert!(pull(&mut client, "shrinks").await == [-4.0; LARGE]);
    // Client 2 gives up first, which must not make it a culprit.
    std::thread::sleep(std::time::Duration::from_millis(100 * (2 - rank as u64)));
    let named = "client 1 (global rank 3), which has died";
    let error = assert_fails(
        client.push("strict", &gradient).await,
        ErrorKind::Died,
        named,
    );
    assert_eq!(error.culprits(), [3]);
    assert!(pull(&mut client, "strict").await == [-1.0; LARGE]);
    assert_eq!(client.status("strict").await.unwrap().dead, [1]);
    client.close().await.unwrap();
}

#[test]
fn a_killed_client_is_named_and_by_option_the_quota_shrinks() {
    job().run_owned(async |gang| match after_one_round(gang).await {
        Some((_client, 1)) => kill_process(getpid(), Signal::KILL).unwrap(),
        Some((client, rank)) => go_on_without_client_1(client, rank).await,
        None => {}
    });
}

#[test]
fn a_frozen_client_counts_as_dead() {
    let job = job().backend("tcp").env("RALLIER_HEARTBEAT_TIMEOUT", 3);
    job.run_owned(async |gang| match after_one_round(gang).await {
        Some((_client, 1)) => freeze(),
        Some((client, rank)) => go_on_without_client_1(client, rank).await,
        None => {}
    });
}

#[test]
fn a_push_that_was_given_up_halfway_counts_on_no_shard() {
    job().run_owned(async |gang| {
        let servers = server_processes(&gang).await;
        match after_one_round(gang).await {
            Some((mut client, 1)) => {
                let gradient = vec![1000.0f32; LARGE];
                // It is offered, and cannot be committed while the servers are stopped.
                servers.into_iter().for_each(freeze_other);
                let pushed = poll_once(client.push("shrinks", &gradient)).await;
                for server in servers {
                    kill_process(server, Signal::CONT).unwrap();
                }
                assert!(pushed.is_none());
                assert_fails(
                    client.status("shrinks").await,
                    ErrorKind::Cancelled,
                    "gave up an unfinished call",
                );
            }
            Some((client, rank)) => go_on_without_client_1(client, rank).await,
            None => {}
        }
    });
}

#[test]
fn a_waiting_pull_learns_that_a_client_has_closed() {
    Job::new(5).backend("shm").run_owned(async |gang| {
        let Some((mut client, rank)) = after_one_round(gang).await else {
            return;
        };
        if rank == 1 {
            while client.status("strict").await.unwrap().waiting_for != [1] {}
        } else {
            let mut weight = vec![1.0f32; LARGE];
            client.push("strict", &weight).await.unwrap();
            let named = "client 1 (global rank 3), which has closed";
            assert_fails(
                client.pull("strict", &mut weight).await,
                ErrorKind::Left,
                named,
            );
        }
        client.close().await.unwrap();
    });
}

#[test]
fn a_frozen_server_is_named_and_hangs_no_client() {
    let job = Job::new(5).victim(0).victim(1).backend("tcp");
    job.env("RALLIER_HEARTBEAT_TIMEOUT", 2)
        .run_owned(async |gang| {
            let servers = server_processes(&gang).await;
            if let Some((mut client, _)) = after_one_round(gang).await {
                client.member().gang().barrier().await.unwrap();
                freeze_other(servers[1]);
                let pulled = client.pull("strict", &mut vec![0f32; LARGE]).await;
                assert_eq!(pulled.unwrap_err().culprits(), [1]);
            }
        });
}
