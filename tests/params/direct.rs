//! Asynchronous pushes that go straight to their holders, and checkpoints that are written meanwhile.

use crate::job::{FILE, LARGE, connect, pull, run, saving_in, serve, start_with, stored_weights};
use rallier::params::{Asynchronous, Client, Fill, Push, Rule, Sgd};
use smol::future::poll_once;
use std::time::Duration;

/// Large enough to reserve room on each of three servers.
const LEN: usize = 3 * LARGE;

async fn init(client: &mut Client) {
    let rule = Rule::from(Sgd::new(1.0)).mode(Asynchronous::new());
    for (name, len) in [("large", LEN), ("medium", LARGE), ("small", 1)] {
        client
            .init(name, &vec![0f32; len], rule.clone())
            .await
            .unwrap();
    }
}

/// The one value that all of `weights` hold.
#[track_caller]
fn common_value<'a>(weights: impl IntoIterator<Item = &'a Vec<f32>>) -> f32 {
    let mut values = weights.into_iter().flatten();
    let first = *values.next().unwrap();
    assert_eq!(
        values.find(|&&value| value != first),
        None,
        "beside {first}"
    );
    first
}

#[test]
fn every_push_counts_once_and_checkpoints_hold_whole_steps() {
    const STEPS: usize = 12;
    let folder = tempfile::tempdir().unwrap();
    let (saving, file) = (saving_in(folder.path()), folder.path().join(FILE));
    let period = Duration::from_millis(30);
    let (servers, members) = serve(3, 3, move |s| {
        saving(s).staged_pushes(1).checkpoint_every(period)
    });
    let train = async |member| {
        let (mut client, ones) = (connect(member).await.unwrap(), vec![1f32; LEN]);
        init(&mut client).await;
        client.end_step().await.unwrap();
        for step in 0..STEPS {
            for (name, len) in [("medium", LARGE), ("large", LEN), ("small", 1)] {
                client.push(name, &ones[..len]).await.unwrap();
            }
            client.end_step().await.unwrap();
            if step % 4 == client.member().context().rank() {
                client.checkpoint().await.unwrap();
                assert!(common_value(stored_weights(&file).unwrap().values()) < -(step as f32));
            }
        }
        client.close().await.unwrap();
    };
    std::thread::scope(|scope| {
        for member in members {
            scope.spawn(|| run(train(member)));
        }
    });
    servers.outcomes().into_iter().for_each(Result::unwrap);
    assert_eq!(
        common_value(stored_weights(&file).unwrap().values()),
        -3.0 * STEPS as f32
    );
}

#[test]
fn a_push_that_is_cut_off_at_any_point_counts_on_all_shards_or_none() {
    const VICTIMS: usize = 12;
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let (servers, mut members) = serve(3, VICTIMS + 1, saving_in(folder.path()));
        let mut survivor = connect(members.remove(0)).await.unwrap();
        init(&mut survivor).await;
        let (ones, mut counted) = (vec![1f32; LARGE], Vec::new());
        for (polls, member) in members.into_iter().enumerate() {
            let mut victim = connect(member).await.unwrap();
            init(&mut victim).await;
            let pushes = [
                Push::dense("medium", &ones),
                Push::dense("small", &ones[..1]),
            ];
            let mut push = Box::pin(victim.push_pull(&pushes, &mut []));
            for _ in 0..polls * polls {
                if poll_once(&mut push).await.is_some() {
                    break;
                }
                std::thread::sleep(Duration::from_millis(2));
            }
            drop(push);
            drop(victim);
            // This recalls the pushes, whether or not the servers have seen the client go.
            survivor.checkpoint().await.unwrap();
            let weights = [
                pull(&mut survivor, "medium").await,
                pull(&mut survivor, "small").await,
            ];
            counted.push(-common_value(&weights));
        }
        let last = counted[VICTIMS - 1];
        assert!(counted[0] == 0.0 && last > 0.0, "{counted:?}");
        assert_eq!(survivor.status("medium").await.unwrap().round, last as u64);
        servers.finish([survivor]).await;
    });
}

#[test]
fn a_long_run_keeps_its_count_of_rounds() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let rule = Rule::from(Sgd::new(1.0)).mode(Asynchronous::new());
        for (servers, before) in [(3, 0), (2, 300)] {
            let (servers, [mut client]) = start_with(servers, saving_in(folder.path())).await;
            for name in ["a", "b", "c"] {
                assert_eq!(
                    client.init(name, &[0f32], rule.clone()).await.unwrap(),
                    before
                );
            }
            for _ in 0..300 {
                let pushes = ["a", "b", "c"].map(|name| Push::dense(name, &[1f32]));
                client.push_pull(&pushes, &mut []).await.unwrap();
            }
            // A retry of the last one counts once.
            let retry = Push::dense("a", &[1f32]).round(299);
            client.push_pull(&[retry], &mut []).await.unwrap();
            assert_eq!(pull(&mut client, "a").await, [-300.0 - before as f32]);
            servers.finish([client]).await;
        }
    });
}

#[test]
fn training_goes_on_while_a_checkpoint_is_written() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let (servers, [mut saver, mut trainer]) = start_with(2, saving_in(folder.path())).await;
        let rule = Rule::from(Sgd::new(1.0)).mode(Asynchronous::new());
        trainer.init("w", &[0f32], rule.clone()).await.unwrap();
        trainer
            .init_table::<f32>("t", [1 << 20, 8], Fill::Zeros, rule)
            .await
            .unwrap();
        let partial = folder.path().join(format!("{FILE}.partial"));
        let mut steps_while_writing = 0;
        std::thread::scope(|scope| {
            let saving = scope.spawn(|| run(saver.checkpoint()).unwrap());
            while !saving.is_finished() {
                let was_writing = partial.exists();
                run(trainer.push("w", &[1f32])).unwrap();
                steps_while_writing += usize::from(was_writing && partial.exists());
            }
        });
        let saved = stored_weights(&folder.path().join(FILE)).unwrap()["w"][0];
        let since = saved - pull(&mut trainer, "w").await[0];
        assert!(steps_while_writing > 0 && since >= steps_while_writing as f32);
        servers.finish([saver, trainer]).await;
    });
}
