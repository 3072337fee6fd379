use crate::job::{
    FILE, LARGE, Servers, assert_fails, connect, pattern, pull, run, saving_in, serve, start_with,
    stored_weights,
};
use rallier::ErrorKind;
use rallier::bf16;
use rallier::params::{
    Adagrad, Adam, Asynchronous, Client, Federated, Fill, Push, Rule, Server, Sgd,
};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

const VERSION_1: &[u8] = include_bytes!("checkpoint-1.safetensors");
const VERSION_2: &[u8] = include_bytes!("checkpoint-2.safetensors");

/// Trains up to round `until`, from wherever the servers stand, and gives all the weights.
async fn train(servers: usize, folder: &Path, until: u64) -> Vec<Vec<f32>> {
    let (servers, mut clients) = start_with::<2>(servers, saving_in(folder)).await;
    let fill = Fill::Uniform {
        bound: 1.0,
        seed: 1,
    };
    let first = &mut clients[0];
    first
        .init("small", &pattern(0, 5), Sgd::new(0.1).momentum(0.9))
        .await
        .unwrap();
    first
        .init_table::<f32>(
            "table",
            [40_000, 2],
            fill,
            Adagrad::new(0.1).rate_decay(0.1),
        )
        .await
        .unwrap();
    let from = first
        .init("large", &pattern(0, LARGE), Adam::new(0.1))
        .await
        .unwrap();
    for round in from..until {
        for (rank, client) in clients.iter_mut().enumerate() {
            let (large, ids) = (
                pattern(round as usize * 2 + rank, LARGE),
                [round, 39_999, 20_000],
            );
            let mut pushes = [
                Push::dense("large", &large),
                Push::dense("small", &large[..5]),
                Push::rows("table", &ids, &large[..6]),
            ];
            if round == 1 {
                pushes = pushes.map(|push| push.learning_rate(0.03));
            }
            client.push_pull(&pushes, &mut []).await.unwrap();
        }
    }
    let mut weights = Vec::new();
    for name in ["large", "small", "table"] {
        weights.push(pull(&mut clients[1], name).await);
    }
    servers.finish(clients).await;
    weights
}

#[test]
fn a_resumed_run_ends_on_the_same_bits_with_any_number_of_servers() {
    run(async {
        let [unbroken, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let expected = train(2, unbroken.path(), 4).await;
        train(3, broken.path(), 2).await;
        train(1, broken.path(), 3).await;
        assert!(train(2, broken.path(), 4).await == expected);
        assert!(
            fs::read(broken.path().join(FILE)).unwrap()
                == fs::read(unbroken.path().join(FILE)).unwrap()
        );
    });
}

async fn init_version_1(client: &mut Client) -> [u64; 3] {
    let lead = Rule::from(Adam::adamw(0.5)).mode(Asynchronous::new().max_lead(3));
    let rounds = Federated::new().quorum(1).deadline(Duration::from_secs(60));
    client
        .init_table::<f32>("t", [2, 2], Fill::Zeros, Adagrad::new(0.5))
        .await
        .unwrap();
    [
        client
            .init("w", &[1.0f32, 2.0], Sgd::new(0.1).momentum(0.9))
            .await
            .unwrap(),
        client.init("a", &[0.0f64], lead).await.unwrap(),
        client.init("m", &[0.0f32], rounds).await.unwrap(),
    ]
}

#[test]
fn format_1_still_resumes() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(FILE), VERSION_1).unwrap();
        let (servers, [mut client]) = start_with(2, saving_in(folder.path())).await;
        assert_eq!(init_version_1(&mut client).await, [1, 0, 1]);
        client.push("w", &[2.0f32, 3.0]).await.unwrap();
        crate::job::assert_near(&pull(&mut client, "w").await, &[0.42, 1.13]);
        assert_eq!(pull(&mut client, "m").await, [4.0]);
        servers.finish([client]).await;
    });
}

/// Each of these had one push, with a gradient of 2 or a value of 2⁶².
async fn init_version_2(client: &mut Client) -> [u64; 3] {
    let (rule, first) = (Sgd::new(0.25).momentum(0.5), [bf16::from_f32(256.0)]);
    [
        client.init("half", &first, rule).await,
        client.init("count", &[0i64], Rule::average()).await,
        (client.init_keyed_table::<f32>("keyed", 1, Fill::Zeros, rule)).await,
    ]
    .map(Result::unwrap)
}

#[test]
fn format_2_still_resumes() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(FILE), VERSION_2).unwrap();
        let (servers, [mut client]) = start_with(2, saving_in(folder.path())).await;
        assert_eq!(init_version_2(&mut client).await, [1; 3]);
        client.push("half", &[2f32]).await.unwrap();
        assert_eq!(pull(&mut client, "half").await, [254.75]);
        client.push_rows("keyed", &[3], &[2f32]).await.unwrap();
        let (ids, mut rows, mut count) = ([u64::MAX, 3, 4], [1f32; 3], [0i64]);
        client.pull_rows("keyed", &ids, &mut rows).await.unwrap();
        client.pull("count", &mut count).await.unwrap();
        assert_eq!((rows, count), ([-0.5, -1.25, 0.0], [1 << 62]));
        servers.finish([client]).await;
    });
}

#[test]
fn a_damaged_checkpoint_is_refused_by_name_and_left_alone() {
    let replace = |old: &[u8], new: &[u8]| {
        let at = VERSION_1
            .windows(old.len())
            .position(|window| window == old)
            .unwrap();
        [&VERSION_1[..at], new, &VERSION_1[at + old.len()..]].concat()
    };
    for (bytes, words) in [
        (Vec::new(), "ends early"),
        (VERSION_1[..VERSION_1.len() - 1].to_vec(), "bytes, not"),
        (vec![0xff; 100], "header claims"),
        (
            replace(&4.0f32.to_le_bytes(), &5.0f32.to_le_bytes()),
            "checksum",
        ),
        (replace(b"round\\\":1", b"round\\\":7"), "checksum"),
        (
            replace(b"\"weight/w\"", b"\"weight/x\""),
            "tensors are not those",
        ),
        (
            replace(b"version\":\"1", b"version\":\"9"),
            "its format is \"9\"",
        ),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE);
        fs::write(&path, &bytes).unwrap();
        let (servers, mut members) = serve(2, 1, saving_in(folder.path()));
        let error = assert_fails(
            run(connect(members.remove(0))),
            ErrorKind::Checkpoint,
            words,
        );
        assert!(error.message().contains(path.to_str().unwrap()), "{error}");
        assert_eq!(servers.failure(), error.message());
        assert_eq!(fs::read(path).unwrap(), bytes);
    }
}

#[test]
fn a_failed_write_keeps_the_last_checkpoint_and_the_job() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let (servers, [mut client]) = start_with(2, saving_in(folder.path())).await;
        client
            .init("w", &pattern(0, LARGE), Sgd::new(1.0))
            .await
            .unwrap();
        client.checkpoint().await.unwrap();
        let last = fs::read(folder.path().join(FILE)).unwrap();

        let (other_servers, mut members) = serve(1, 1, saving_in(folder.path()));
        assert_fails(
            connect(members.remove(0)).await,
            ErrorKind::Config,
            "in use by another job",
        );
        assert!(other_servers.failure().contains("in use by another job"));

        let obstacle = folder.path().join(format!("{FILE}.partial"));
        fs::create_dir(&obstacle).unwrap();
        client.push("w", &pattern(0, LARGE)).await.unwrap();
        assert_fails(client.checkpoint().await, ErrorKind::Io, "cannot write");
        assert!(fs::read(folder.path().join(FILE)).unwrap() == last);
        assert!(pull(&mut client, "w").await == [0.0; LARGE]);
        fs::remove_dir(obstacle).unwrap();
        servers.finish([client]).await;
        assert!(fs::read(folder.path().join(FILE)).unwrap() != last);
    });
}

#[test]
fn options_that_cannot_be_honoured_are_refused_at_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_owned();
    // Not even root can write here.
    fs::create_dir(path.join(format!("{FILE}.partial"))).unwrap();
    type Configure = fn(Server, &Path) -> Server;
    let cases: [(usize, Configure, _, _); 4] = [
        (
            0,
            |s, path| s.checkpoint_dir(path),
            ErrorKind::Io,
            "cannot write",
        ),
        (
            1,
            |s, path| s.checkpoint_dir(path),
            ErrorKind::Config,
            "server 1 was given a folder",
        ),
        (
            1,
            |s, _| s.checkpoint_every(Duration::MAX),
            ErrorKind::Config,
            "a period",
        ),
        (
            1,
            |s, _| s.staged_pushes(2),
            ErrorKind::Config,
            "staged pushes",
        ),
    ];
    for (rank, configure, kind, words) in cases {
        let path = path.clone();
        let (servers, mut members) = Servers::start(2, 1, move |requests| {
            let is_chosen = requests.member().context().rank() == rank;
            let server = Server::new(requests);
            let server = if is_chosen {
                configure(server, &path)
            } else {
                server
            };
            server.serve_until(std::future::pending())
        });
        let error = assert_fails(run(connect(members.remove(0))), kind, words);
        assert_eq!(servers.failure(), error.message());
    }
}

#[test]
fn weights_that_are_not_finite_keep_the_last_checkpoint_and_fail_the_job() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let (servers, [mut client]) = start_with(2, saving_in(folder.path())).await;
        let mut values = vec![0f32; LARGE];
        client.init("w", &values, Sgd::new(10.0)).await.unwrap();
        client.checkpoint().await.unwrap();
        let last = fs::read(folder.path().join(FILE)).unwrap();
        values[LARGE - 1] = f32::MAX;
        client.push("w", &values).await.unwrap();
        let words = "the buffer \"weight\" of \"w\" is not finite";
        assert_fails(client.checkpoint().await, ErrorKind::Checkpoint, words);
        client.close().await.unwrap();
        assert_fails(servers.outcomes().remove(0), ErrorKind::Checkpoint, words);
        assert!(fs::read(folder.path().join(FILE)).unwrap() == last);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    });
}

#[test]
fn a_checkpoint_follows_a_link_and_refuses_one_that_leads_nowhere() {
    run(async {
        let [folder, elsewhere] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (link, target) = (folder.path().join(FILE), elsewhere.path().join(FILE));
        std::os::unix::fs::symlink(&target, &link).unwrap();
        let (servers, mut members) = serve(1, 1, saving_in(folder.path()));
        assert_fails(connect(members.remove(0)).await, ErrorKind::Io, "the link");
        servers.failure();
        for place in [&elsewhere, &folder] {
            let (servers, [mut client]) = start_with(1, saving_in(place.path())).await;
            client.init("w", &[0f32], Sgd::new(1.0)).await.unwrap();
            client.push("w", &[1f32]).await.unwrap();
            servers.finish([client]).await;
        }
        assert!(link.is_symlink());
        assert_eq!(stored_weights(&target).unwrap()["w"], [-2.0]);
    });
}

#[test]
fn a_new_checkpoint_has_the_permissions_of_the_last() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE);
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        let (servers, [mut client]) = start_with(1, saving_in(folder.path())).await;
        client.checkpoint().await.unwrap();
        fs::write(folder.path().join("ordinary"), "").unwrap();
        assert_eq!(mode(&path), mode(&folder.path().join("ordinary")));
        for wanted in [0o600, 0o666] {
            fs::set_permissions(&path, fs::Permissions::from_mode(wanted)).unwrap();
            client.checkpoint().await.unwrap();
            assert_eq!(mode(&path), wanted);
        }
        servers.finish([client]).await;
    });
}
