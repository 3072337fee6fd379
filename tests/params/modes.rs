use crate::aggregator::chained;
use crate::job::{LARGE, assert_fails, assert_near, pattern, pull, run, start, start_with};
use futures::future::join_all;
use rallier::params::{Asynchronous, Client, Federated, Pull, Push, Rule, Sgd, Synchronous};
use rallier::{ErrorKind, Result};
use smol::future::zip;
use std::time::Duration;

const BRIEF: Duration = Duration::from_millis(50);
const LONG: Duration = Duration::from_secs(100);

#[test]
fn two_clients_take_two_steps_with_momentum() {
    run(async {
        let (servers, [mut a, mut b]) = start(2).await;
        let rule = Sgd::new(0.1).momentum(0.9);
        let (first, second) = zip(
            a.init("w", &[1.0f32, 2.0], rule),
            b.init("w", &[1.0f32, 2.0], rule),
        )
        .await;
        assert_eq!((first.unwrap(), second.unwrap()), (0, 0));
        for expected in [[0.8, 1.7], [0.42, 1.13]] {
            a.push("w", &[1.0f32, 1.0]).await.unwrap();
            let push = async { b.push("w", &[3.0f32, 5.0]).await.unwrap() };
            assert_near(&zip(pull(&mut a, "w"), push).await.0, &expected);
            assert_near(&pull(&mut b, "w").await, &expected);
        }
        assert_eq!(b.init("w", &[1.0f32, 2.0], rule).await.unwrap(), 2);
        assert_near(&pull(&mut b, "w").await, &[0.42, 1.13]);
        servers.finish([a, b]).await;
    });
}

#[test]
fn pushes_are_added_in_client_order_however_they_arrive() {
    run(async {
        let (servers, mut clients) = start::<6>(3).await;
        let mut expected = pattern(9, LARGE);
        clients[0]
            .init("w", &expected, Sgd::new(1.0))
            .await
            .unwrap();
        for order in [[5, 4, 3, 2, 1, 0], [2, 5, 0, 4, 1, 3]] {
            // More come early than the servers can stage, and none of them waits.
            for rank in order {
                clients[rank]
                    .push("w", &pattern(rank, LARGE))
                    .await
                    .unwrap();
            }
            let pushes: Vec<_> = (0..6).map(|rank| pattern(rank, LARGE)).collect();
            for (at, w) in expected.iter_mut().enumerate() {
                *w -= pushes.iter().map(|push| push[at]).sum::<f32>() / 6.0;
            }
            assert!(pull(&mut clients[order[0]], "w").await == expected);
        }
        servers.finish(clients).await;
    });
}

#[test]
fn clients_may_push_their_weights_in_any_order() {
    run(async {
        let (servers, mut clients) = start_with::<3>(2, |server| server.staged_pushes(1)).await;
        let names = ["a", "b", "c", "d"];
        let train = async |(rank, client): (usize, &mut Client)| {
            for name in names {
                client.init(name, &[0.0f32], Sgd::new(1.0)).await.unwrap();
            }
            for step in 1..=10 {
                for nth in 0..4 {
                    client
                        .push(names[(nth + rank) % 4], &[rank as f32])
                        .await
                        .unwrap();
                }
                for name in names {
                    assert_eq!(pull(client, name).await, [-step as f32]);
                }
            }
        };
        join_all(clients.iter_mut().enumerate().map(train)).await;
        servers.finish(clients).await;
    });
}

#[test]
fn a_fused_call_moves_many_weights_of_both_types() {
    run(async {
        let (servers, mut clients) = start::<2>(2).await;
        let train = async |(rank, client): (usize, &mut Client)| {
            let (mut large, mut small, mut none) = (pattern(0, LARGE), [1.0f64; 3], [0.0f32; 0]);
            client.init("large", &large, Sgd::new(1.0)).await.unwrap();
            client.init("small", &small, Sgd::new(1.0)).await.unwrap();
            client.init("none", &none, Sgd::new(1.0)).await.unwrap();
            let (gradient, slope) = (pattern(1, LARGE), [rank as f64; 3]);
            let pushes = [
                Push::dense("large", &gradient),
                Push::dense("small", &slope).learning_rate(0.25),
                Push::dense::<f32>("none", &[]),
            ];
            let mut pulls = [
                Pull::dense("small", &mut small),
                Pull::dense("none", &mut none),
                Pull::dense("large", &mut large),
            ];
            client.push_pull(&pushes, &mut pulls).await.unwrap();
            assert_eq!(pulls.map(|pull| pull.round()), [1; 3]);
            assert_eq!(small, [0.875; 3]);
            let expected: Vec<_> = pattern(0, LARGE)
                .iter()
                .zip(&gradient)
                .map(|(w, g)| w - g)
                .collect();
            assert!(large == expected);
        };
        join_all(clients.iter_mut().enumerate().map(train)).await;
        servers.finish(clients).await;
    });
}

#[test]
fn a_retry_counts_once() {
    run(async {
        let (servers, [mut a, mut b]) = start(1).await;
        a.init("w", &[0.0f32], Sgd::new(1.0)).await.unwrap();
        let first = [Push::dense("w", &[2.0f32]).round(0)];
        a.push_pull(&first, &mut []).await.unwrap();
        a.push_pull(&first, &mut []).await.unwrap();
        assert_eq!(a.status("w").await.unwrap().waiting_for, [1]);
        b.push("w", &[4.0f32]).await.unwrap();
        a.push_pull(&first, &mut []).await.unwrap();
        assert_eq!(pull(&mut a, "w").await, [-3.0]);

        // The push of a call that timed out has counted. The same call again only pulls.
        let (second, mut w) = ([Push::dense("w", &[6.0f32])], [0.0f32]);
        a.set_timeout(BRIEF);
        let timed_out = a.push_pull(&second, &mut [Pull::dense("w", &mut w)]).await;
        let error = assert_fails(
            timed_out,
            ErrorKind::Timeout,
            "round 1 of \"w\" still waits for client 1",
        );
        assert_eq!(error.culprits(), [2]);
        a.get("w", &mut [0.0f32]).await.unwrap();
        a.set_timeout(LONG);
        a.push_pull(&second, &mut []).await.unwrap();
        b.push("w", &[8.0f32]).await.unwrap();
        assert_eq!((a.pull("w", &mut w).await.unwrap(), w), (2, [-10.0]));
        servers.finish([a, b]).await;
    });
}

#[test]
fn a_synchronous_mean_is_weighted_by_sample_count() {
    run(async {
        let (servers, [mut a, mut b]) = start(2).await;
        a.init("m", &vec![0f32; LARGE], Sgd::new(1.0))
            .await
            .unwrap();
        update(&mut a, 1.0, 1).await.unwrap();
        update(&mut b, 5.0, 3).await.unwrap();
        assert!(pull(&mut a, "m").await == [-4.0; LARGE]);
        servers.finish([a, b]).await;
    });
}

#[test]
fn an_empty_push_is_zeros_to_an_optimizer_and_nothing_to_an_average() {
    run(async {
        let (servers, [mut a, mut b]) = start(2).await;
        let (zeros, fours) = (vec![0f32; LARGE], vec![4f32; LARGE]);
        a.init("w", &zeros, Sgd::new(1.0).momentum(0.5))
            .await
            .unwrap();
        a.init("mean", &zeros, Rule::average()).await.unwrap();
        let (empty, full) = (
            ["w", "mean"].map(Push::empty),
            ["w", "mean"].map(|name| Push::dense(name, &fours)),
        );
        for (first, second, w) in [
            (empty, full, -2.0),
            (empty, empty, -2.0),
            (full, empty, -5.0),
        ] {
            a.push_pull(&first, &mut []).await.unwrap();
            b.push_pull(&second, &mut []).await.unwrap();
            assert!(pull(&mut a, "w").await == [w; LARGE]);
            assert!(pull(&mut a, "mean").await == fours);
        }
        let status = a.status("w").await.unwrap();
        assert_eq!((status.round, status.steps), (3, 2));
        servers.finish([a, b]).await;
    });
}

#[test]
fn the_mean_of_the_largest_values_is_finite() {
    run(async {
        let (servers, [mut a, mut b]) = start(2).await;
        a.init("m", &vec![0f32; LARGE], Federated::new())
            .await
            .unwrap();
        for client in [&mut a, &mut b] {
            update(client, f32::MAX, 1 << 40).await.unwrap();
        }
        assert!(pull(&mut a, "m").await == [f32::MAX; LARGE]);
        servers.finish([a, b]).await;
    });
}

#[test]
fn a_push_that_makes_no_step_fails_the_job_whoever_closes_first() {
    for pusher_is_last in [false, true] {
        run(async {
            let (servers, [mut pusher, other]) = start(1).await;
            pusher.init("w", &[0f32], Sgd::new(1.0)).await.unwrap();
            pusher.push("w", &[1f32]).await.unwrap();
            if pusher_is_last {
                // Its round ends when the server has seen the other client go.
                let shrinks = Rule::from(Sgd::new(1.0)).mode(Synchronous::new().shrink(true));
                pusher.init("v", &[0f32], shrinks).await.unwrap();
                pusher.push("v", &[1f32]).await.unwrap();
                other.close().await.unwrap();
                pull(&mut pusher, "v").await;
                assert_fails(pusher.close().await, ErrorKind::Left, "a push made no step");
            } else {
                pusher.close().await.unwrap();
                other.close().await.unwrap();
            }
            let words = "a push of client 0 (global rank 1) made no step";
            let error = assert_fails(servers.outcomes().remove(0), ErrorKind::Left, words);
            assert_eq!(error.culprits(), [2]);
        });
    }
}

#[test]
fn a_smaller_quota_takes_the_first_to_come() {
    run(async {
        let (servers, [mut a, mut b, mut c]) = start(2).await;
        let rule = Rule::from(Sgd::new(1.0)).mode(Synchronous::new().quota(2));
        a.init("w", &vec![0.0f32; LARGE], rule).await.unwrap();
        for (client, value) in [(&mut c, 1.0f32), (&mut b, 3.0), (&mut a, 10.0)] {
            client.push("w", &vec![value; LARGE]).await.unwrap();
        }
        assert!(pull(&mut b, "w").await == [-2.0; LARGE]);
        c.push("w", &vec![20.0f32; LARGE]).await.unwrap();
        assert!(pull(&mut a, "w").await == [-17.0; LARGE]);
        servers.finish([a, b, c]).await;
    });
}

#[test]
fn an_observer_never_reads_shards_of_two_rounds() {
    run(async {
        let (servers, [mut trainer, mut observer]) = start(3).await;
        observer.leave().await.unwrap();
        assert_fails(
            observer
                .init("w", &[0.0f32], Federated::new().quorum(3))
                .await,
            ErrorKind::InvalidArgument,
            "quorum",
        );
        trainer
            .init("w", &vec![0.0f32; LARGE], Sgd::new(1.0))
            .await
            .unwrap();
        let trainer = std::thread::spawn(move || {
            for _ in 0..30 {
                run(trainer.push("w", &vec![-1.0f32; LARGE])).unwrap();
            }
            trainer
        });
        let (mut round, mut w) = (0, vec![0.0f32; LARGE]);
        while round < 30 {
            round = observer.get("w", &mut w).await.unwrap();
            assert_eq!([w[0], w[LARGE / 2], w[LARGE - 1]], [round as f32; 3]);
        }
        servers.finish([trainer.join().unwrap(), observer]).await;
    });
}

#[test]
fn asynchronous_pushes_apply_on_arrival_within_the_bound() {
    run(async {
        let (servers, [mut fast, mut slow]) = start(1).await;
        let rule = |mode| Rule::from(Sgd::new(1.0)).mode(mode);
        fast.init("free", &[0.0f32], rule(Asynchronous::new()))
            .await
            .unwrap();
        fast.init("bound", &[0.0f32], rule(Asynchronous::new().max_lead(2)))
            .await
            .unwrap();
        for step in 1..=5 {
            fast.push("free", &[1.0f32]).await.unwrap();
            assert_eq!(pull(&mut slow, "free").await, [-step as f32]);
        }
        fast.push("bound", &[1.0f32]).await.unwrap();
        fast.push("bound", &[1.0f32]).await.unwrap();
        fast.set_timeout(BRIEF);
        assert_fails(
            fast.push("bound", &[1.0f32]).await,
            ErrorKind::Timeout,
            "client 1",
        );
        fast.set_timeout(LONG);
        let (ahead, behind) = zip(
            fast.push("bound", &[1.0f32]),
            slow.push("bound", &[10.0f32]),
        )
        .await;
        ahead.and(behind).unwrap();
        slow.close().await.unwrap();
        fast.push("bound", &[1.0f32]).await.unwrap();
        assert_eq!(pull(&mut fast, "bound").await, [-14.0]);
        servers.finish([fast]).await;
    });
}

async fn update(client: &mut Client, value: f32, samples: u64) -> Result<()> {
    let model = vec![value; LARGE];
    client
        .push_pull(&[Push::dense("m", &model).samples(samples)], &mut [])
        .await
}

#[test]
fn a_federated_round_closes_at_its_quorum() {
    run(async {
        let (servers, mut clients) = start::<3>(2).await;
        for client in &mut clients {
            client
                .init("m", &vec![0.0f32; LARGE], Federated::new().quorum(2))
                .await
                .unwrap();
        }
        let [a, b, c] = &mut clients;
        update(c, 1.0, 1).await.unwrap();
        assert_fails(update(c, 2.0, 1).await, ErrorKind::InvalidArgument, "early");
        update(a, 5.0, 3).await.unwrap();
        assert_fails(
            update(b, 9.0, 1).await,
            ErrorKind::Late,
            "round 0 is late in round 1",
        );
        assert!(pull(b, "m").await == [4.0; LARGE]);
        update(b, 6.0, 1).await.unwrap();
        update(c, 8.0, 1).await.unwrap();
        assert!(pull(b, "m").await == [7.0; LARGE]);
        servers.finish(clients).await;
    });
}

#[test]
fn a_missed_deadline_keeps_the_previous_model() {
    run(async {
        let (servers, [mut a, mut b]) = start(2).await;
        let rule = Federated::new().deadline(BRIEF);
        a.init("m", &vec![3.0f32; LARGE], rule).await.unwrap();
        b.init("m", &vec![3.0f32; LARGE], rule).await.unwrap();
        smol::Timer::after(3 * BRIEF).await;
        assert_eq!(
            a.status("m").await.unwrap().round,
            0,
            "the clock starts at the first update"
        );
        update(&mut a, 100.0, 1).await.unwrap();
        assert!(pull(&mut a, "m").await == [3.0; LARGE]);
        assert_fails(update(&mut b, 1.0, 1).await, ErrorKind::Late, "late");
        let status = a.status("m").await.unwrap();
        assert_eq!((status.round, status.steps), (1, 0));
        b.leave().await.unwrap();
        update(&mut a, 5.0, 2).await.unwrap();
        assert!(pull(&mut a, "m").await == [5.0; LARGE]);
        servers.finish([a, b]).await;
    });
}

#[test]
fn a_deadline_that_drops_the_last_updates_fails_the_job() {
    run(async {
        let (servers, [mut a, b]) = start(1).await;
        let rule = Federated::new().deadline(BRIEF);
        a.init("m", &vec![3.0f32; LARGE], rule).await.unwrap();
        update(&mut a, 5.0, 1).await.unwrap();
        pull(&mut a, "m").await;
        a.close().await.and(b.close().await).unwrap();
        assert!(servers.failure().contains("round 0 missed its deadline"));
    });
}

#[test]
fn the_same_model_counts_again_only_under_another_round() {
    run(async {
        let (servers, [mut client]) = start(1).await;
        client.init("m", &[0f32], Federated::new()).await.unwrap();
        let push = Push::dense("m", &[1f32]);
        for (push, rounds) in [(push, 1), (push, 1), (push.round(1), 2)] {
            client.push_pull(&[push], &mut []).await.unwrap();
            assert_eq!(client.status("m").await.unwrap().round, rounds);
        }
        assert_eq!(pull(&mut client, "m").await, [1.0]);
        servers.finish([client]).await;
    });
}

#[test]
fn an_empty_push_sets_the_learning_rate() {
    run(async {
        let (servers, [mut a, mut b]) = start(2).await;
        a.init("w", &vec![0f32; LARGE], Sgd::new(1.0))
            .await
            .unwrap();
        let twos = vec![2f32; LARGE];
        let (empty, full) = (Push::empty("w"), Push::dense("w", &twos));
        for (first, second, wanted) in [
            (empty.learning_rate(0.5), empty, 0.0),
            (full, full, -1.0),
            (empty.learning_rate(4.0), full, -5.0),
        ] {
            a.push_pull(&[first], &mut []).await.unwrap();
            b.push_pull(&[second], &mut []).await.unwrap();
            assert!(pull(&mut a, "w").await == [wanted; LARGE]);
        }
        servers.finish([a, b]).await;
    });
}

#[test]
fn clients_join_and_leave_between_rounds() {
    run(async {
        let (servers, [mut a, mut b, mut c]) = start(1).await;
        a.init("m", &vec![0.0f32; LARGE], Federated::new())
            .await
            .unwrap();
        c.leave().await.unwrap();
        assert_fails(
            update(&mut c, 1.0, 1).await,
            ErrorKind::InvalidArgument,
            "join",
        );
        update(&mut a, 1.0, 1).await.unwrap();
        c.join().await.unwrap();
        update(&mut b, 3.0, 1).await.unwrap();
        assert!(
            pull(&mut c, "m").await == [2.0; LARGE],
            "the open round did not wait for it"
        );
        update(&mut a, 4.0, 1).await.unwrap();
        b.close().await.unwrap();
        update(&mut c, 8.0, 1).await.unwrap();
        assert!(pull(&mut c, "m").await == [6.0; LARGE]);
        servers.finish([a, c]).await;
    });
}

#[test]
fn servers_run_the_kernels_that_they_were_given() {
    run(async {
        let (servers, [mut client]) =
            start_with(2, |server| server.kernels("clipped", chained())).await;
        let zeros = vec![0.0f32; LARGE];
        assert_fails(
            client.init("w", &[0.0f64], Rule::custom("clipped")).await,
            ErrorKind::InvalidArgument,
            "clipped (f32)",
        );
        client
            .init("w", &zeros, Rule::custom("clipped"))
            .await
            .unwrap();
        client.set("w", "total", &pattern(0, LARGE)).await.unwrap();
        client.set("w", "learning_rate", &[0.5f32]).await.unwrap();
        client.push("w", &vec![100.0f32; LARGE]).await.unwrap();
        assert!(pull(&mut client, "w").await == [-1.0; LARGE]);
        let (mut total, mut rate) = (zeros, [0.0f32]);
        client.get_buffer("w", "total", &mut total).await.unwrap();
        client
            .get_buffer("w", "learning_rate", &mut rate)
            .await
            .unwrap();
        assert!(
            total
                .iter()
                .zip(pattern(0, LARGE))
                .all(|(&after, before)| after == before - 1.0)
        );
        assert_eq!(rate, [0.5]);
        servers.finish([client]).await;
    });
}

#[test]
fn a_federated_update_that_is_sent_again_counts_once() {
    run(async {
        let (servers, [mut client]) = start(1).await;
        client.init("m", &[0f32], Federated::new()).await.unwrap();
        for _ in 0..2 {
            client.push("m", &[1f32]).await.unwrap();
        }
        assert_eq!(client.pull("m", &mut [0f32]).await, Ok(1));
        servers.finish([client]).await;
    });
}

#[test]
fn closing_before_a_pushs_turn_has_come_names_the_client_that_is_missing() {
    run(async {
        let (servers, [slow, mut hasty]) = start_with(1, |server| server.staged_pushes(1)).await;
        hasty.init("w", &[0f32], Sgd::new(1.0)).await.unwrap();
        hasty.push("w", &[1f32]).await.unwrap();
        hasty.set_timeout(Duration::from_millis(200));
        assert_fails(
            hasty.close().await,
            ErrorKind::Timeout,
            "client 0 (global rank 1)",
        );
        servers.finish([slow]).await;
    });
}
