//! Weights of 16-bit floats and of integers.

use crate::job::{LARGE, pattern, pull, refused, run, saving_in, start, start_with};
use rallier::params::{Adam, Federated, Fill, Number, Pull, Push, Rule, Sgd};
use rallier::{bf16, f16};

/// Trains a weight and a table of `T` beside twins of `f32`, which get the same values.
async fn trains_as_its_master<T: Number + PartialEq>(narrow: fn(f32) -> T, widen: fn(T) -> f32) {
    let folder = tempfile::tempdir().unwrap();
    let values = |seed, len| Vec::from_iter(pattern(seed, len).into_iter().map(narrow));
    let wide = |values: &[T]| Vec::from_iter(values.iter().copied().map(widen));
    let (rule, ids) = (Adam::new(1e-4), [7, 39_999, 7]);
    let fill = Fill::Uniform {
        bound: 1.0,
        seed: 2,
    };
    for (round, servers) in [2, 3, 1].into_iter().enumerate() {
        let (servers, [mut client]) = start_with(servers, saving_in(folder.path())).await;
        let first = values(0, LARGE);
        client.init("w", &first, rule).await.unwrap();
        client.init("w twin", &wide(&first), rule).await.unwrap();
        client
            .init_table::<T>("t", [40_000, 2], fill, rule)
            .await
            .unwrap();
        client
            .init_table::<f32>("t twin", [40_000, 2], fill, rule)
            .await
            .unwrap();

        let gradient = values(round + 1, LARGE);
        let twin = wide(&gradient);
        let pushes = [
            Push::dense("w", &gradient),
            Push::dense("w twin", &twin),
            Push::rows("t", &ids, &gradient[..6]),
            Push::rows("t twin", &ids, &twin[..6]),
        ];
        let (mut weight, mut rows) = (first.clone(), values(0, 6));
        let mut pulls = [
            Pull::dense("w", &mut weight),
            Pull::rows("t", &ids, &mut rows),
        ];
        client.push_pull(&pushes, &mut pulls).await.unwrap();
        let (master, table) = (pull(&mut client, "w").await, pull(&mut client, "t").await);
        assert!(master == pull(&mut client, "w twin").await && master != wide(&weight));
        assert!(table == pull(&mut client, "t twin").await);
        assert!(weight == Vec::from_iter(master.into_iter().map(narrow)));
        assert!(rows[2..4] == [narrow(table[79_998]), narrow(table[79_999])]);

        let mut bad = gradient.clone();
        bad[LARGE - 1] = narrow(f32::INFINITY);
        refused(client.push("w", &bad).await, "element 70000 is inf");
        refused(client.push("w twin", &gradient).await, "it takes f32");
        refused(
            client.get_buffer("w", "exp_avg", &mut weight).await,
            "it takes f32",
        );
        servers.finish([client]).await;
    }
}

#[test]
fn bf16_trains_as_its_f32_master() {
    run(trains_as_its_master(bf16::from_f32, bf16::to_f32));
}

#[test]
fn f16_trains_as_its_f32_master() {
    run(trains_as_its_master(f16::from_f32, f16::to_f32));
}

#[test]
fn the_mean_of_integers_is_exact() {
    run(async {
        let (servers, mut clients) = start::<2>(2).await;
        let pushes = [
            [i64::MAX, i64::MIN, (1 << 60) + 1, 0, 0, 0, -3],
            [i64::MAX, i64::MIN, (1 << 60) + 5, 2, 6, -2, 0],
        ];
        for (client, (values, samples)) in clients.iter_mut().zip(pushes.iter().zip([3, 1])) {
            let values = values.repeat(10_000);
            client
                .init("n", &vec![0i64; 70_000], Federated::new())
                .await
                .unwrap();
            let push = Push::dense("n", &values).samples(samples << 38);
            client.push_pull(&[push], &mut []).await.unwrap();
        }
        let mut mean = vec![0i64; 70_000];
        clients[0].pull("n", &mut mean).await.unwrap();
        assert!(mean == [i64::MAX, i64::MIN, (1 << 60) + 2, 0, 2, 0, -2].repeat(10_000));
        refused(
            clients[0].init("m", &[1i64], Sgd::new(1.0)).await,
            "only be averaged",
        );
        clients[0]
            .init("m", &[1i64], Rule::average())
            .await
            .unwrap();
        refused(clients[0].push("m", &[1f64]).await, "it takes i64");
        servers.finish(clients).await;
    });
}

#[test]
fn a_large_push_that_is_not_finite_changes_no_shard() {
    run(async {
        let (servers, [mut client]) = start(2).await;
        let direct = Rule::from(Sgd::new(1.0)).mode(rallier::params::Asynchronous::new());
        for (name, rule) in [("rounds", Sgd::new(1.0).into()), ("direct", direct)] {
            let (mut gradient, mut out) = (vec![1f32; 4 * LARGE], vec![0f32; 4 * LARGE]);
            client.init(name, &out, rule).await.unwrap();
            for (last, is_refused) in [(f32::NAN, true), (1.0, false)] {
                gradient[4 * LARGE - 1] = last;
                let pulls = &mut [Pull::dense(name, &mut out)];
                let outcome = client
                    .push_pull(&[Push::dense(name, &gradient)], pulls)
                    .await;
                match is_refused {
                    true => refused(outcome, "element 280003 is NaN"),
                    false => outcome.unwrap(),
                }
            }
            assert!(out.iter().all(|&value| value == -1.0));
        }
        servers.finish([client]).await;
    });
}

/// A push this long is checked piece by piece while it arrives, and takes more than one message.
#[test]
fn a_value_that_is_not_finite_is_found_anywhere_in_a_very_long_push() {
    const LEN: usize = 6 << 20;
    run(async {
        let (servers, [mut client]) = start(1).await;
        let (mut gradient, mut out) = (vec![1f32; LEN], vec![0f32; LEN]);
        client.init("w", &out, Sgd::new(1.0)).await.unwrap();
        for at in [0, 1_234_567, 5 << 20, LEN - 1] {
            gradient[at] = f32::INFINITY;
            let pulls = &mut [Pull::dense("w", &mut out)];
            let outcome = client
                .push_pull(&[Push::dense("w", &gradient)], pulls)
                .await;
            refused(outcome, &format!("element {at} is inf"));
            gradient[at] = 1.0;
        }
        assert_eq!(client.status("w").await.unwrap().round, 0);
        servers.finish([client]).await;
    });
}
