use crate::job::{pattern, pull, run, start};
use rallier::params::{Adagrad, Adam, Aggregator, Fill, Kernels, Mean, Sgd, Update};

#[test]
fn a_sharded_table_trains_like_a_whole_one() {
    run(async {
        let fill = Fill::Uniform {
            bound: 0.5,
            seed: 3,
        };
        let mut first_values = Vec::new();
        for servers in [1, 3] {
            let (servers, mut clients) = start::<2>(servers).await;
            clients[0]
                .init_table::<f32>("t", [20_000, 4], fill, Adam::new(0.1))
                .await
                .unwrap();
            let values = pull(&mut clients[0], "t").await;
            let mut whole =
                Aggregator::table(values.clone(), 4, Kernels::new(Mean, Adam::new(0.1))).unwrap();
            whole.set_push_quota(2).unwrap();
            first_values.push(values);

            // Some shards get no rows in some rounds, and their count of steps must still go on.
            let rounds: [[&[u64]; 2]; 3] = [
                [&[5, 0, 5], &[]],
                [&[19_999, 7000, 5], &[7000, 6666, 6667]],
                [&[], &[]],
            ];
            for (round, ids) in rounds.into_iter().enumerate() {
                for (rank, ids) in ids.into_iter().enumerate() {
                    let rows = pattern(round + rank, ids.len() * 4);
                    clients[rank].push_rows("t", ids, &rows).await.unwrap();
                    whole.push(rank, Update::rows(ids.into(), rows)).unwrap();
                }
                whole.optimize().unwrap();
                whole.reset();
            }
            let (ids, mut rows) = ([7000, 5, 19_999, 5, 1], [0.0f32; 20]);
            clients[1].pull_rows("t", &ids, &mut rows).await.unwrap();
            assert_eq!(
                rows[..],
                ids.map(|id| &whole.get()[id as usize * 4..][..4]).concat()
            );
            assert!(pull(&mut clients[0], "t").await == whole.get());
            servers.finish(clients).await;
        }
        assert!(first_values[0] == first_values[1]);
        let within = |low, high| {
            first_values[0]
                .iter()
                .filter(|x| (low..high).contains(*x))
                .count()
        };
        assert_eq!(within(-0.5, 0.5001), 80_000);
        assert!((19_000..21_000).contains(&within(0.25, 0.5)));
    });
}

#[test]
fn duplicate_ids_are_summed() {
    run(async {
        let (servers, [mut client]) = start(2).await;
        client
            .init_table::<f32>("t", [3, 2], Fill::Zeros, Sgd::new(1.0))
            .await
            .unwrap();
        client
            .push_rows("t", &[2, 0, 2], &[1.0f32, 2.0, 3.0, 4.0, 10.0, 20.0])
            .await
            .unwrap();
        assert_eq!(
            pull(&mut client, "t").await,
            [-3.0, -4.0, 0.0, 0.0, -11.0, -22.0]
        );
        servers.finish([client]).await;
    });
}

#[test]
fn a_table_has_ten_million_rows() {
    run(async {
        let (servers, [mut client]) = start(2).await;
        client
            .init_table::<f32>("t", [10_000_000, 16], Fill::Zeros, Adagrad::new(0.5))
            .await
            .unwrap();
        let ids: Vec<u64> = (0..1000).map(|n| 9_999_999 - n * 10_007).collect();
        let signs: Vec<f32> = (0..16_000)
            .map(|i| if i % 7 < 3 { 1.0 } else { -1.0 })
            .collect();
        client.push_rows("t", &ids, &signs).await.unwrap();
        let mut rows = vec![f32::NAN; 16_016];
        client
            .pull_rows("t", &[&ids[..], &[5_000_000]].concat(), &mut rows)
            .await
            .unwrap();
        assert!(rows.iter().zip(signs).all(|(&w, sign)| w == -0.5 * sign));
        assert_eq!(rows[16_000..], [0.0; 16]);
        servers.finish([client]).await;
    });
}

#[test]
fn a_copy_of_a_table_catches_up_by_its_changed_rows() {
    const ROWS: u64 = 40_000;
    run(async {
        let (servers, [mut client]) = start(3).await;
        let (mut copy, mut round) = (crate::job::pattern(0, 2 * ROWS as usize), 0);
        let made = client.init_table_from("t", [ROWS as usize, 2], &copy, Sgd::new(1.0));
        made.await.unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        // Few rows; a replaced table; more rows than a server remembers; few again.
        for (pushes, rows, replace) in [
            (2, 5, false),
            (0, 0, true),
            (1, 5, false),
            (3, 30_000, false),
            (1, 5, false),
        ] {
            if replace {
                client
                    .set("t", "weight", &vec![1f32; copy.len()])
                    .await
                    .unwrap();
            }
            for _ in 0..pushes {
                let ids = Vec::from_iter((0..rows).map(|_| rng.u64(1..ROWS)));
                client
                    .push_rows("t", &ids, &vec![1f32; 2 * rows])
                    .await
                    .unwrap();
            }
            // Row 0 is never pushed, so this mark stays unless its whole shard is sent.
            copy[0] = f32::MAX;
            let mut pulls = [rallier::params::Pull::changed_rows("t", &mut copy, round)];
            client.push_pull(&[], &mut pulls).await.unwrap();
            let before = std::mem::replace(&mut round, pulls[0].round());
            assert_eq!(
                copy[0] == f32::MAX,
                rows == 5 && before != 2,
                "in round {round}"
            );
            assert!(
                copy[1..] == pull(&mut client, "t").await[1..],
                "in round {round}"
            );
        }
        servers.finish([client]).await;
    });
}
