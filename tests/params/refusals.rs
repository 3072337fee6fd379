use crate::job::{LARGE, pull, refused, run, start, start_with};
use rallier::params::{Adam, Asynchronous, Federated, Fill, Pull, Push, Rule, Sgd, Synchronous};

use std::time::Duration;

#[test]
fn a_refused_call_changes_nothing() {
    run(async {
        let (servers, [mut client]) = start(2).await;
        let (ones, sgd) = (vec![1.0f32; LARGE], Sgd::new(1.0));
        client.init("w", &ones, sgd).await.unwrap();
        client
            .init_table::<f32>("t", [50_000, 2], Fill::Zeros, sgd)
            .await
            .unwrap();
        let mut poisoned = ones.clone();
        poisoned[LARGE - 1] = f32::INFINITY;

        refused(
            client.push("x", &ones).await,
            "push: there is no weight \"x\"",
        );
        refused(
            client.pull("x", &mut [0.0f32]).await,
            "pull: there is no weight \"x\"",
        );
        refused(
            client.push("w", &ones[1..]).await,
            "70000 elements were given, and it takes 70001",
        );
        refused(client.pull("w", &mut [0.0f32]).await, "it takes 70001");
        refused(
            client.push("w", &vec![1.0f64; LARGE]).await,
            "is f64, and it takes f32",
        );
        refused(client.push("w", &poisoned).await, "element 70000 is inf");
        refused(client.push_rows("w", &[0], &[1.0f32]).await, "only a table");
        refused(client.push("t", &vec![1.0f32; 100_000]).await, "takes rows");
        refused(
            client.push_rows("t", &[0, 50_000], &[1.0f32; 4]).await,
            "row 50000 is out of range",
        );
        refused(
            client.pull_rows("t", &[u64::MAX], &mut [1.0f32; 2]).await,
            "out of range",
        );
        refused(
            client.push_rows("t", &[0], &[1.0f32; 3]).await,
            "it takes 2",
        );
        refused(client.set("w", "weight", &poisoned).await, "inf");
        refused(
            client.set("w", "momentum", &ones).await,
            "no buffer \"momentum\"",
        );
        refused(
            client.set("w", "learning_rate", &[-1.0f32]).await,
            "learning rate",
        );
        refused(client.checkpoint().await, "--checkpoint-dir");

        let good = Push::rows("t", &[1], &[1.0f32, 1.0]);
        let whole = Push::dense("w", &ones);
        for (bad, words) in [
            (whole.samples(0), "sample count is 0"),
            (whole.learning_rate(f64::NAN), "learning rate is NaN"),
            (Push::dense("w", &poisoned), "inf"),
            (good, "only once"),
        ] {
            refused(client.push_pull(&[good, bad], &mut []).await, words);
        }
        refused(
            client
                .push_pull(&[good], &mut [Pull::dense("w", &mut [0.0f32])])
                .await,
            "it takes",
        );

        assert!(pull(&mut client, "t").await == [0.0; 100_000]);
        client.push("w", &ones).await.unwrap();
        assert!(pull(&mut client, "w").await == [0.0; LARGE]);
        servers.finish([client]).await;
    });
}

#[test]
fn an_init_that_conflicts_or_cannot_work_is_refused() {
    run(async {
        let (servers, [mut a, mut b]) = start(1).await;
        let (w, sgd) = ([1.0f32, 2.0], Sgd::new(1.0));
        a.init("w", &w, sgd).await.unwrap();
        refused(
            b.init("w", &[1.0f32], sgd).await,
            "shape [2], not an array of f32 with shape [1]",
        );
        refused(b.init("w", &[1.0f64, 2.0], sgd).await, "f64");
        refused(b.init("w", &w, Sgd::new(0.5)).await, "learning_rate: 0.5");
        refused(b.init("w", &[1.0f32, 3.0], sgd).await, "other first values");
        refused(b.init("", &w, sgd).await, "name has 0 bytes");
        refused(
            b.init(&"n".repeat(513), &w, sgd).await,
            "name has 513 bytes",
        );
        refused(b.init("v", &[f32::NAN], sgd).await, "NaN");
        refused(b.init_shaped("v", &[2, 2], &w, sgd).await, "it takes 4");
        for (rule, words) in [
            (Rule::from(Sgd::new(-1.0)), "learning rate"),
            (
                Rule::from(sgd).mode(Synchronous::new().quota(3)),
                "quota is 3",
            ),
            (
                Rule::from(sgd).mode(Synchronous::new().quota(0)),
                "quota is 0",
            ),
            (
                Rule::from(sgd).mode(Asynchronous::new().max_lead(0)),
                "max_lead",
            ),
            (Rule::from(sgd).mode(Federated::new()), "no optimizer"),
            (
                Rule::from(Federated::new().deadline(Duration::ZERO)),
                "deadline",
            ),
            (Rule::custom("lion"), "no f32 kernels called \"lion\""),
        ] {
            refused(b.init("v", &w, rule).await, words);
        }
        let noise = Fill::Uniform {
            bound: f64::NAN,
            seed: 0,
        };
        refused(b.init_table::<f32>("v", [2, 2], noise, sgd).await, "bound");
        refused(
            b.init_table::<f32>("v", [2, 0], Fill::Zeros, sgd).await,
            "one column",
        );
        refused(
            b.init_table::<f32>("v", [usize::MAX, 2], Fill::Zeros, sgd)
                .await,
            "limit",
        );
        refused(
            b.init_table::<f32>("v", [1 << 37, 128], Fill::Zeros, sgd)
                .await,
            "memory limit",
        );
        refused(
            b.init_table::<f32>("v", [2, 2], Fill::Zeros, Federated::new())
                .await,
            "federated",
        );
        refused(b.status("v").await, "no weight");
        assert_eq!(pull(&mut b, "w").await, w);
        servers.finish([a, b]).await;
    });
}

#[test]
fn the_memory_limit_counts_each_shard_and_its_state() {
    run(async {
        let (servers, [mut client]) = start_with(2, |server| server.memory_limit(1 << 20)).await;
        let (mebibyte, zeros) = ([1 << 16, 4], Fill::Zeros);
        refused(
            client
                .init_table::<f32>("a", mebibyte, zeros, Adam::new(0.1))
                .await,
            "needs 1.5 MiB on server 0",
        );
        client
            .init_table::<f32>("a", mebibyte, zeros, Sgd::new(0.1))
            .await
            .unwrap();
        client
            .init_table::<f32>("b", mebibyte, zeros, Sgd::new(0.1))
            .await
            .unwrap();
        refused(
            client.init("c", &[0.0f32], Sgd::new(0.1)).await,
            "has 0 B left",
        );
        servers.finish([client]).await;
    });
}

#[test]
fn small_weights_are_spread_over_the_servers() {
    run(async {
        // A server has room for 30 of these, so 40 fit only if both take a fair share.
        let (servers, [mut client]) = start_with(2, |server| server.memory_limit(30 * 400)).await;
        for layer in 0..40 {
            let name = format!("layers.{layer}.bias");
            client
                .init_table::<f32>(&name, [10, 10], Fill::Zeros, Sgd::new(0.1))
                .await
                .unwrap();
        }
        servers.finish([client]).await;
    });
}

#[test]
fn an_argument_that_would_have_no_effect_is_refused() {
    run(async {
        let (servers, [mut client]) = start(1).await;
        let sgd = Rule::from(Sgd::new(1.0));
        let eager = sgd.clone().mode(Asynchronous::new());
        for (name, rule) in [("w", sgd), ("eager", eager), ("m", Federated::new().into())] {
            client.init(name, &[0f32], rule).await.unwrap();
        }
        let one = |name| Push::dense(name, &[1f32]);
        for push in [one("w").round(0), one("eager").round(5), one("w").round(0)] {
            client.push_pull(&[push], &mut []).await.unwrap();
        }
        for (push, words) in [
            (one("m").learning_rate(0.1), "has no learning rate"),
            (one("eager").samples(2), "takes no sample count"),
            (one("eager").round(4), "round 4 is over"),
            (one("w").round(2), "would count in round 1"),
            (
                Push::dense("w", &[2f32]).round(0),
                "other values for round 0",
            ),
        ] {
            refused(client.push_pull(&[push], &mut []).await, words);
        }
        refused(
            client.set("m", "learning_rate", &[1f32]).await,
            "has no learning rate",
        );
        for (name, value) in [("w", -1.0), ("eager", -1.0), ("m", 0.0)] {
            assert_eq!(pull(&mut client, name).await, [value]);
        }
        servers.finish([client]).await;
    });
}

#[test]
fn the_learning_rates_of_a_round_must_agree() {
    run(async {
        let (servers, [mut a, mut b]) = start(1).await;
        a.init("w", &[0f32], Sgd::new(1.0)).await.unwrap();
        let at = |rate| [Push::dense("w", &[1f32]).learning_rate(rate)];
        // The second waits for the next round, and binds only that.
        a.push_pull(&at(0.1), &mut []).await.unwrap();
        a.push_pull(&at(0.5), &mut []).await.unwrap();
        for (wrong, right) in [(0.5, 0.1f32), (0.1, 0.5)] {
            let words = format!("client 0 (global rank 1) gave {right} for the same round");
            refused(b.push_pull(&at(wrong), &mut []).await, &words);
            b.push_pull(&at(right.into()), &mut []).await.unwrap();
        }
        assert_eq!(pull(&mut b, "w").await, [-0.6]);
        servers.finish([a, b]).await;
    });
}
