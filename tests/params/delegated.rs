//! Synchronous tables whose holders end the rounds, and all that brings the ledger back in.

use crate::job::{
    FILE, assert_fails, connect, join, pattern, refused, run, saving_in, serve, start, start_with,
    stored_weights,
};
use rallier::ErrorKind;
use rallier::params::{Adam, Client, Fill, Push, Rule, Sgd, Synchronous};
use smol::future::poll_once;
use std::time::Duration;

/// More than it takes for a table to be delegated.
const ROUNDS: usize = 6;
/// Enough for each server to hold some.
const IDS: [u64; 12] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11];

async fn init(client: &mut Client, rule: impl Into<Rule>) {
    let made = client.init_keyed_table::<f32>("t", 1, Fill::Zeros, rule);
    made.await.unwrap();
}

async fn push(client: &mut Client, value: f32) {
    client.push_rows("t", &IDS, &[value; 12]).await.unwrap();
}

async fn rows(client: &mut Client) -> rallier::Result<[f32; 12]> {
    let mut rows = [f32::NAN; 12];
    client.pull_rows("t", &IDS, &mut rows).await.map(|_| rows)
}

/// The one value of all rows.
async fn value(client: &mut Client) -> f32 {
    let rows = rows(client).await.unwrap();
    assert_eq!(rows, [rows[0]; 12]);
    rows[0]
}

/// With SGD at a rate of 1, this lowers every row by `ROUNDS`.
async fn delegate(clients: &mut [&mut Client]) {
    for _ in 0..ROUNDS {
        for client in clients.iter_mut() {
            push(client, 1.0).await;
        }
        for client in clients.iter_mut() {
            value(client).await;
        }
    }
}

#[test]
fn any_number_of_servers_and_recalls_gives_the_same_bits() {
    const STEPS: usize = 300;
    let train = |servers, period| {
        let folder = tempfile::tempdir().unwrap();
        let saving = saving_in(folder.path());
        let (servers, members) = serve(servers, 3, move |s| saving(s).checkpoint_every(period));
        let train = async |member| {
            let mut client = connect(member).await.unwrap();
            let rank = client.member().context().rank();
            init(&mut client, Adam::new(0.1)).await;
            for step in 0..STEPS {
                // Each gradient depends on the pull, so that a stale one shows.
                let mut gradient = rows(&mut client).await.unwrap();
                let noise = pattern(3 * step + rank, 12);
                gradient.iter_mut().zip(noise).for_each(|(g, n)| *g += n);
                let ids = &IDS[..(step + 5 * rank) % 13];
                let push = match ids {
                    [] => Push::empty("t"),
                    _ => Push::rows("t", ids, &gradient[..ids.len()]),
                };
                let push = push.learning_rate(1.0 / (10 + step) as f64);
                client.push_pull(&[push], &mut []).await.unwrap();
                client.end_step().await.unwrap();
                if step % 97 == 20 * rank {
                    client.status("t").await.unwrap();
                }
            }
            let last = rows(&mut client).await.unwrap();
            assert_eq!(client.status("t").await.unwrap().round, STEPS as u64);
            client.close().await.unwrap();
            last
        };
        let results = std::thread::scope(|scope| {
            let threads = members.into_iter().map(|it| scope.spawn(|| run(train(it))));
            let threads = Vec::from_iter(threads).into_iter();
            Vec::from_iter(threads.map(|thread| thread.join().unwrap()))
        });
        servers.outcomes().into_iter().for_each(Result::unwrap);
        results
    };
    let (never, often) = (Duration::from_secs(1000), Duration::from_millis(20));
    let through_the_ledger = train(1, never);
    assert_eq!(train(3, never), through_the_ledger);
    assert_eq!(train(2, often), through_the_ledger);
}

#[test]
fn an_unfinished_round_outlasts_whatever_needs_the_ledger() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let (servers, [mut a, mut b]) = start_with(3, saving_in(folder.path())).await;
        init(&mut a, Sgd::new(1.0)).await;
        let mut expected = 0.0;
        for case in 0..6 {
            delegate(&mut [&mut a, &mut b]).await;
            expected -= ROUNDS as f32;
            let first = Push::rows("t", &IDS, &[1f32; 12]).learning_rate(1.0);
            b.push_pull(&[first], &mut []).await.unwrap();
            match case {
                0 => assert_eq!(a.status("t").await.unwrap().waiting_for, [0]),
                1 => {
                    b.set_timeout(Duration::from_millis(200));
                    assert_fails(rows(&mut b).await, ErrorKind::Timeout, "client 0");
                    b.set_timeout(Duration::from_secs(60));
                }
                2 => {
                    let other = Push::rows("t", &IDS, &[9f32; 12]).learning_rate(0.5);
                    refused(a.push_pull(&[other], &mut []).await, "learning rate");
                }
                3 => {
                    a.checkpoint().await.unwrap();
                    let saved = stored_weights(&folder.path().join(FILE)).unwrap();
                    assert_eq!(saved["t"], [expected; 12]);
                }
                4 => {
                    a.delete_rows("t", &IDS).await.unwrap();
                    expected = 0.0;
                }
                _ => {
                    push(&mut b, 2.0).await;
                    push(&mut a, 3.0).await;
                    expected -= 2.5;
                }
            }
            push(&mut a, 3.0).await;
            expected -= 2.0;
            assert_eq!([value(&mut a).await, value(&mut b).await], [expected; 2]);
        }
        servers.finish([a, b]).await;
    });
}

#[test]
fn clients_leave_and_join_between_delegated_rounds() {
    run(async {
        let (servers, [mut a, mut b]) = start(2).await;
        init(&mut a, Sgd::new(1.0)).await;
        delegate(&mut [&mut a, &mut b]).await;
        push(&mut a, 1.0).await;
        b.leave().await.unwrap();
        assert_eq!(value(&mut a).await, -7.0);
        delegate(&mut [&mut a]).await;
        assert_eq!(value(&mut b).await, -13.0);
        push(&mut a, 1.0).await;
        let mut c = join(None).await.unwrap();
        push(&mut a, 1.0).await;
        push(&mut c, 3.0).await;
        assert_eq!([value(&mut a).await, value(&mut c).await], [-16.0; 2]);
        servers.finish([a, b, c]).await;
    });
}

#[test]
fn a_death_fails_a_round_that_may_not_shrink() {
    run(async {
        let (servers, [mut a, mut b]) = start(2).await;
        init(&mut a, Sgd::new(1.0)).await;
        delegate(&mut [&mut a, &mut b]).await;
        push(&mut a, 1.0).await;
        drop(b);
        let error = rows(&mut a).await.unwrap_err();
        assert_eq!(error.culprit(), Some(3), "{error}");
        a.close().await.unwrap();
        servers.outcomes();
    });
}

#[test]
fn a_push_that_is_cut_off_at_any_point_counts_on_all_shards_or_none() {
    run(async {
        let mut outcomes = Vec::new();
        for polls in [0, 1, 2, 3, 4, 6, 9, 1000] {
            let (servers, [mut survivor, mut victim]) = start(3).await;
            let rule = Rule::from(Sgd::new(1.0)).mode(Synchronous::new().shrink(true));
            init(&mut survivor, rule).await;
            delegate(&mut [&mut survivor, &mut victim]).await;
            push(&mut survivor, 1.0).await;
            let mut cut = Box::pin(push(&mut victim, 3.0));
            for _ in 0..polls {
                if poll_once(&mut cut).await.is_some() {
                    break;
                }
                std::thread::sleep(Duration::from_millis(2));
            }
            drop(cut);
            drop(victim);
            outcomes.push(value(&mut survivor).await);
            servers.finish([survivor]).await;
        }
        assert!(outcomes.iter().all(|value| [-7.0, -8.0].contains(value)));
        assert_eq!([outcomes[0], outcomes[7]], [-7.0, -8.0]);
    });
}
