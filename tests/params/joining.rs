//! Clients that join a running job, or take the place of one that failed.

use crate::job::*;
use rallier::params::{self, Asynchronous, Client, Federated, Rule, Sgd, Synchronous};
use rallier::{ErrorKind, ReduceOp};
use std::path::Path;
use std::time::Duration;

async fn start_replacing<const CLIENTS: usize>(
    replacements: usize,
    folder: &Path,
) -> (Servers, [Client; CLIENTS]) {
    let saving = saving_in(folder);
    let (servers, members) = Servers::start(2, CLIENTS, move |requests| {
        let server = params::Server::new(requests.max_replacements(replacements));
        saving(server).serve_until(std::future::pending())
    });
    let mut clients = Vec::new();
    for member in members {
        clients.push(connect(member).await.unwrap());
    }
    (servers, clients.try_into().ok().unwrap())
}

fn rank(client: &Client) -> usize {
    client.member().context().rank()
}

async fn push(client: &mut Client, name: &str, value: f32) {
    client.push(name, &vec![value; LARGE]).await.unwrap();
}

async fn init(client: &mut Client, name: &str, first: f32, rule: impl Into<Rule>) -> u64 {
    client.init(name, &vec![first; LARGE], rule).await.unwrap()
}

#[test]
fn rounds_wait_for_a_replacement_which_goes_on_from_the_last_push() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let (servers, [mut first, mut second]) = start_replacing(2, folder.path()).await;
        init(&mut first, "w", 0.0, Sgd::new(1.0)).await;
        first.end_step().await.unwrap();
        push(&mut first, "w", 1.0).await;
        drop(first);

        // The push of round 0 has counted, though that round is still open.
        let mut first = join(Some(0)).await.unwrap();
        assert_eq!(init(&mut first, "w", 77.0, Sgd::new(1.0)).await, 1);
        push(&mut second, "w", 3.0).await;
        assert!(pull(&mut first, "w").await == [-2.0; LARGE]);
        first.abandon().await.unwrap();

        push(&mut second, "w", 5.0).await;
        second.set_timeout(Duration::from_millis(200));
        let late = second.pull("w", &mut vec![0f32; LARGE]).await;
        assert_fails(
            late,
            ErrorKind::Timeout,
            "client 0 (global rank 2), whose replacement",
        );
        second.set_timeout(Duration::from_secs(60));
        let mut first = join(None).await.unwrap();
        assert_eq!(
            (
                rank(&first),
                init(&mut first, "w", 0.0, Sgd::new(1.0)).await
            ),
            (0, 1)
        );
        push(&mut first, "w", 1.0).await;
        first.end_step().await.unwrap();
        assert!(pull(&mut second, "w").await == [-5.0; LARGE]);
        assert_eq!(second.status("w").await.unwrap().dead, [0; 0]);
        second.checkpoint().await.unwrap();
        assert!(stored_weights(&folder.path().join(FILE)).unwrap()["w"] == [-5.0; LARGE]);

        // No replacement is left for this one.
        drop(first);
        let stuck = async {
            second.push("w", &vec![0f32; LARGE]).await?;
            second.pull("w", &mut vec![0f32; LARGE]).await
        };
        assert_fails(stuck.await, ErrorKind::Left, "client 0");
        servers.finish([second]).await;
    });
}

#[test]
fn a_client_that_pushed_half_a_step_is_not_waited_for_or_replaced() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let (servers, [mut first, mut second]) = start_replacing(1, folder.path()).await;
        for name in ["a", "b"] {
            init(&mut first, name, 0.0, Sgd::new(1.0)).await;
        }
        push(&mut first, "a", 1.0).await;
        drop(first);
        let refused = join(Some(0)).await;
        assert_fails(
            refused,
            ErrorKind::Rendezvous,
            "only part of a training step",
        );
        assert_fails(
            second.push("b", &vec![0f32; LARGE]).await,
            ErrorKind::Left,
            "client 0",
        );
        second.close().await.unwrap();
        servers.outcomes();
    });
}

#[test]
fn new_clients_take_part_in_every_mode_and_begin_with_a_whole_step() {
    run(async {
        let (servers, [mut first]) = start(2).await;
        let shrinking = Rule::from(Sgd::new(1.0)).mode(Synchronous::new().shrink(true));
        let rules = [
            ("a", shrinking.clone()),
            ("b", shrinking),
            ("free", Rule::from(Sgd::new(1.0)).mode(Asynchronous::new())),
            ("model", Federated::new().into()),
        ];
        for (name, rule) in &rules {
            init(&mut first, name, 0.0, rule.clone()).await;
            push(&mut first, name, 1.0).await;
            pull(&mut first, name).await;
        }
        push(&mut first, "a", 1.0).await;

        let (second, third) = smol::future::zip(join(None), join(None)).await;
        let (mut second, third) = (second.unwrap(), third.unwrap());
        assert!(matches!([rank(&second), rank(&third)], [1, 2] | [2, 1]));
        third.close().await.unwrap();
        let gang = second.member().gang().clone();
        assert!(second.member().is_newcomer() && gang.rank() == rank(&second));
        let sum = gang.all_reduce(&mut [1u8], ReduceOp::Sum).await;
        assert_fails(sum, ErrorKind::Closed, "no gang with the other clients");
        for ((name, rule), round) in rules.iter().zip([2, 2, 1, 1]) {
            assert_eq!(init(&mut second, name, 9.0, rule.clone()).await, round);
        }
        push(&mut first, "b", 1.0).await;
        assert!(pull(&mut first, "b").await == [-2.0; LARGE]);

        for ((name, _), expected) in rules.iter().zip([-5.0, -5.0, -7.0, 3.0]) {
            push(&mut first, name, 2.0).await;
            push(&mut second, name, 4.0).await;
            assert!(pull(&mut second, name).await == [expected; LARGE], "{name}");
        }
        servers.finish([first, second]).await;
    });
}

#[test]
fn servers_wait_for_the_replacement_of_their_only_client_and_count_every_direct_push() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let (servers, [mut client]) = start_replacing(3, folder.path()).await;
        let rule = Rule::from(Sgd::new(1.0)).mode(Asynchronous::new());
        for life in 0..3 {
            assert_eq!(init(&mut client, "w", 0.0, rule.clone()).await, 2 * life);
            push(&mut client, "w", 1.0).await;
            push(&mut client, "w", 1.0).await;
            drop(client);
            client = join(None).await.unwrap();
        }
        push(&mut client, "w", 1.0).await;
        servers.finish([client]).await;
        assert!(stored_weights(&folder.path().join(FILE)).unwrap()["w"] == [-7.0; LARGE]);
    });
}
