//! Tables that take any 64-bit id.

use crate::job::{
    FILE, assert_fails, connect, pattern, refused, run, saving_in, serve, start, start_with,
};
use rallier::ErrorKind;
use rallier::params::{Adagrad, Asynchronous, Client, Fill, Rule, Sgd};
use std::collections::HashMap;

const FILL: Fill = Fill::Uniform {
    bound: 0.5,
    seed: 9,
};

async fn rows(client: &mut Client, ids: &[u64], width: usize) -> Vec<f32> {
    let mut rows = vec![f32::NAN; ids.len() * width];
    client.pull_rows("t", ids, &mut rows).await.unwrap();
    rows
}

fn first_row(id: u64) -> [f32; 3] {
    let mut row = [0.0; 3];
    FILL.write_row(id, &mut row);
    row
}

#[test]
fn rows_come_and_go_alike_on_any_number_of_servers_and_across_checkpoints() {
    for is_async in [false, true] {
        let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(4));
        let all = Vec::from_iter(
            [0, u64::MAX]
                .into_iter()
                .chain((0..200).map(|_| rng.u64(..))),
        );
        // Each stored row, and its momentum.
        let mut expected: HashMap<u64, [[f32; 3]; 2]> = HashMap::new();
        for servers in [3, 1, 2, 4] {
            run(async {
                let (servers, [mut client]) = start_with(servers, saving_in(folder.path())).await;
                let rule = Rule::from(Sgd::new(0.5).momentum(0.5));
                let rule = if is_async {
                    rule.mode(Asynchronous::new())
                } else {
                    rule
                };
                client
                    .init_keyed_table::<f32>("t", 3, FILL, rule)
                    .await
                    .unwrap();
                for round in 0..8 {
                    let ids = rng.choose_multiple(all.iter().copied(), 40);
                    if round % 3 == 1 {
                        client
                            .delete_rows("t", &[&ids[..], &ids].concat())
                            .await
                            .unwrap();
                        expected.retain(|id, _| !ids.contains(id));
                    } else {
                        let gradient = pattern(round, 120);
                        client.push_rows("t", &ids, &gradient).await.unwrap();
                        for (&id, gradient) in ids.iter().zip(gradient.chunks(3)) {
                            let [row, speed] =
                                expected.entry(id).or_insert([first_row(id), [0.0; 3]]);
                            for at in 0..3 {
                                speed[at] = 0.5 * speed[at] + gradient[at];
                                row[at] -= 0.5 * speed[at];
                            }
                        }
                    }
                    let row = |id: &u64| expected.get(id).map_or(first_row(*id), |row| row[0]);
                    assert_eq!(
                        rows(&mut client, &all, 3).await,
                        Vec::from_iter(all.iter().flat_map(row))
                    );
                    assert_eq!(
                        client.status("t").await.unwrap().rows,
                        expected.len() as u64
                    );
                }
                servers.finish([client]).await;
            });
        }
    }
}

#[test]
fn first_rows_are_uniform_and_differ_by_id() {
    let values = Vec::from_iter((0..10_000).flat_map(|id| first_row(id << 32)));
    assert!(values.iter().all(|value| value.abs() <= 0.5));
    assert!((7200..7800).contains(&values.iter().filter(|&&value| value > 0.25).count()));
}

#[test]
fn a_row_that_is_deleted_under_an_open_round_starts_afresh() {
    run(async {
        let (servers, [mut early, mut late]) = start(2).await;
        early
            .init_keyed_table::<f32>("t", 1, Fill::Zeros, Sgd::new(1.0))
            .await
            .unwrap();
        for client in [&mut early, &mut late] {
            client
                .push_rows("t", &[1, 2, 3, 4], &[1f32, 2.0, 3.0, 4.0])
                .await
                .unwrap();
        }
        early.push_rows("t", &[1, 4], &[20f32, 40.0]).await.unwrap();
        late.delete_rows("t", &[1, 2]).await.unwrap();
        late.push_rows::<f32>("t", &[], &[]).await.unwrap();
        assert_eq!(
            rows(&mut late, &[1, 2, 3, 4], 1).await,
            [-10.0, 0.0, -3.0, -24.0]
        );
        servers.finish([early, late]).await;
    });
}

#[test]
fn the_memory_limit_holds_and_deleted_rows_make_room() {
    const WIDTH: usize = 1000;
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let saving = saving_in(folder.path());
        let (servers, [mut client]) = start_with(2, move |s| saving(s).memory_limit(1 << 20)).await;
        client
            .init_keyed_table::<f32>("t", WIDTH, Fill::Zeros, Adagrad::new(1.0))
            .await
            .unwrap();
        let batch = |n: u64| Vec::from_iter((10 * n..10 * n + 10).map(|id| id << 20));
        let (ones, mut batches) = (vec![1f32; 10 * WIDTH], 0);
        let full = loop {
            match client.push_rows("t", &batch(batches), &ones).await {
                Ok(()) => batches += 1,
                full => break full,
            }
        };
        refused(full, "memory limit of 1.0 MiB");
        // A server has room for 129 rows with their state, and the ids spread evenly.
        assert!((22..=25).contains(&batches), "{batches}");
        assert_eq!(client.status("t").await.unwrap().rows, 10 * batches);
        assert!(rows(&mut client, &batch(batches), WIDTH).await == [0.0; 10 * WIDTH]);
        client.push_rows("t", &batch(0), &ones).await.unwrap();
        let dense = vec![0f32; 20_000];
        refused(
            client.init("w", &dense, Sgd::new(1.0)).await,
            "memory limit",
        );
        // There is no room for a snapshot.
        client.checkpoint().await.unwrap();
        let full = std::fs::read(folder.path().join(FILE)).unwrap();

        client
            .delete_rows("t", &Vec::from_iter((0..batches).flat_map(batch)))
            .await
            .unwrap();
        client.init("w", &dense, Sgd::new(1.0)).await.unwrap();
        client.push_rows("t", &batch(batches), &ones).await.unwrap();
        client.push("w", &dense).await.unwrap();
        servers.finish([client]).await;

        std::fs::write(folder.path().join(FILE), full).unwrap();
        let saving = saving_in(folder.path());
        let (servers, mut members) = serve(1, 1, move |s| saving(s).memory_limit(1 << 20));
        assert_fails(
            connect(members.remove(0)).await,
            ErrorKind::Io,
            "memory limit",
        );
        servers.failure();
    });
}

#[test]
fn a_large_table_resumes_on_other_servers() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        // More than one chunk for each server, of rows that do not divide it.
        let (ids, width) = (Vec::from_iter(0..3000), 333);
        let gradient = pattern(1, ids.len() * width);
        for (servers, steps) in [(2, 1.0), (3, 2.0)] {
            let (servers, [mut client]) = start_with(servers, saving_in(folder.path())).await;
            client
                .init_keyed_table::<f32>("t", width, Fill::Zeros, Sgd::new(1.0))
                .await
                .unwrap();
            client.push_rows("t", &ids, &gradient).await.unwrap();
            let expected = Vec::from_iter(gradient.iter().map(|g| -steps * g));
            assert!(rows(&mut client, &ids, width).await == expected);
            let other = client.init_keyed_table::<f32>("t", width, FILL, Sgd::new(1.0));
            refused(other.await, "start as Zeros");
            refused(client.pull::<f32>("t", &mut []).await, "by row");
            servers.finish([client]).await;
        }
    });
}
