use crate::job::{LARGE, assert_fails, pull, run, start, start_with};
use rallier::params::{Adam, Asynchronous, Federated, Fill, Pull, Push, Rule, Sgd, Synchronous};
use rallier::{ErrorKind, Result};
use std::time::Duration;

#[track_caller]
fn refused<T>(outcome: Result<T>, words: &str) {
    assert_fails(outcome, ErrorKind::InvalidArgument, words);
}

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
            "needs 1572864 bytes on server 0",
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
            "has 0 left",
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
