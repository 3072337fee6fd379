//! `rallier serve` and `rallier run --servers`. The servers are real processes, and the clients
//! live in the test.

use crate::support::{Running, finish, rallier, start, wait_until};
use rallier::params::{Adam, Client, Fill, Sgd};
use rallier::roles::{self, Member, RoleContext};
use rallier::{Error, ErrorKind, Gang, Result, block_on};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use std::fs;

use std::path::Path;
use std::thread;
use std::time::Duration;

const SECRET: &str = "the secret of the tests of serve";

/// Enough `f32`s to be sharded.
const LARGE: usize = 70_001;

fn job(servers: usize, clients: usize, options: &str) -> (Vec<Running>, Vec<Client>) {
    let (_reserved, port) = crate::jobs::reserve_port();
    let address = &format!("127.0.0.1:{port}");
    let serve = |rank| {
        let place = format!("--rank {rank} --servers {servers} --clients {clients}");
        start(
            rallier(&format!("serve --address {address} {place} {options}"))
                .env("RALLIER_SECRET", SECRET),
        )
    };
    let running = (0..servers).map(serve).collect();
    let connect = async |rank| {
        let context = RoleContext::client(rank, servers, clients)?;
        let builder = Gang::builder()
            .rank(context.global_rank())
            .size(context.global_size());
        let builder = builder
            .address(address)
            .secret(SECRET)
            .timeout(Duration::from_secs(60));
        Client::new(roles::Client::new(
            Member::new(builder.build().await?, servers).await?,
        )?)
        .await
    };
    (
        running,
        in_threads(0..clients, |rank| block_on(connect(rank)).unwrap()),
    )
}

fn in_threads<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items
            .into_iter()
            .map(|item| scope.spawn(|| work(item)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

fn close(servers: Vec<Running>, clients: Vec<Client>) {
    in_threads(clients, |client| block_on(client.close()).unwrap());
    for server in servers {
        server.finish().expect(0, "");
    }
}

/// Two weights that are pushed one by one, and whose gradients each depend on the other.
async fn train(client: &mut Client, until: u64) -> Result<(u64, [Vec<f32>; 2])> {
    let rank = client.member().context().rank() as f32;
    let mut weights = [vec![0.5f32; LARGE], vec![0.25f32; 3]];
    let from = client.init("large", &weights[0], Adam::new(0.01)).await?;
    let other = client
        .init("small", &weights[1], Sgd::new(0.01).momentum(0.9))
        .await?;
    for round in from..=until {
        client.pull("large", &mut weights[0]).await?;
        client.pull("small", &mut weights[1]).await?;
        if round < until {
            client
                .push("large", &vec![weights[1][0] + rank; LARGE])
                .await?;
            client
                .push("small", &[weights[0][LARGE - 1] - rank; 3])
                .await?;
        }
    }
    assert_eq!(from, other, "the checkpoint lies between two steps");
    Ok((from, weights))
}

fn train_all(servers: usize, options: &str, until: u64) -> (u64, [Vec<f32>; 2]) {
    let (servers, mut clients) = job(servers, 2, options);
    let mut results = in_threads(&mut clients, |client| {
        block_on(train(client, until)).unwrap()
    });
    close(servers, clients);
    results.remove(0)
}

/// The round of the checkpoint in `folder`, or 0.
fn saved_round(folder: &Path) -> u64 {
    let file = fs::read(folder.join("checkpoint.safetensors")).unwrap_or_default();
    let header = String::from_utf8_lossy(&file[..file.len().min(4096)]);
    let digits = header
        .split_once("round\\\":")
        .and_then(|(_, rest)| rest.split(',').next());
    digits.map_or(0, |digits| digits.parse().unwrap())
}

/// Trains until `interrupt` has made every client fail, and gives their errors.
fn train_until_failure(clients: &mut [Client], interrupt: impl FnOnce() + Send) -> Vec<Error> {
    thread::scope(|scope| {
        scope.spawn(interrupt);
        in_threads(clients, |client| {
            block_on(train(client, u64::MAX)).unwrap_err()
        })
    })
}

#[test]
fn a_killed_server_is_named_and_leaves_a_checkpoint_that_resumes_exactly() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let saving = format!("--checkpoint-dir {}", folder.display());
    // With this period, the servers are nearly always writing.
    let always = format!("{saving} --checkpoint-every 0.001");
    for (count, victim) in [(2, 0), (3, 2), (2, 1)] {
        let before = saved_round(folder);
        let (mut servers, mut clients) = job(count, 2, &always);
        let doomed = servers.remove(victim);
        let kill = move || {
            wait_until("it saves", || saved_round(folder) > before);
            drop(doomed);
        };
        let named = format!("server {victim} (global rank {victim}) has died");
        for error in train_until_failure(&mut clients, kill) {
            assert_eq!(
                (error.kind(), error.culprit()),
                (ErrorKind::Died, Some(victim)),
                "{error}"
            );
            assert!(error.message().contains(&named), "{error}");
        }
        drop(clients);
        for server in servers {
            server.finish().expect(1, &named);
        }
    }
    let saved = saved_round(folder);
    let (from, resumed) = train_all(1, &saving, saved + 2);
    assert!(from == saved && resumed == train_all(2, "", saved + 2).1);
}

#[test]
fn sigterm_to_any_server_saves_and_stops_them_all() {
    for told in [0, 1] {
        let folder = tempfile::tempdir().unwrap();
        let (servers, mut clients) = job(
            2,
            1,
            &format!("--checkpoint-dir {}", folder.path().display()),
        );
        block_on(train(&mut clients[0], 2)).unwrap();
        assert_eq!(saved_round(folder.path()), 0);
        servers[told].signal(Signal::TERM);
        for server in servers {
            server.finish().expect(0, "");
        }
        assert_eq!(saved_round(folder.path()), 2);
        let error = block_on(clients[0].status("small")).unwrap_err();
        assert!(
            error
                .message()
                .contains("server 0 (global rank 0) has stopped"),
            "{error}"
        );
    }
}

#[test]
fn an_overdue_checkpoint_is_reported_and_a_last_one_that_fails_fails_the_server() {
    let folder = tempfile::tempdir().unwrap();
    let options = format!(
        "--checkpoint-dir {} --checkpoint-every 0.1",
        folder.path().display()
    );
    let (mut servers, mut clients) = job(1, 1, &options);
    let mut client = clients.remove(0);
    block_on(async {
        client.init("w", &[0f32], Sgd::new(1.0)).await?;
        client.end_step().await?;
        client.push("w", &[1f32]).await
    })
    .unwrap();
    thread::sleep(Duration::from_secs(3));
    fs::create_dir(folder.path().join("checkpoint.safetensors.partial")).unwrap();
    block_on(client.close()).unwrap();
    let finished = servers.remove(0).finish();
    finished
        .expect(1, "a checkpoint is overdue")
        .expect(1, "cannot write");
}

/// A size that the kernel gives in the server's `/proc/PID/status`, in bytes.
fn memory_of(server: &Running, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let kib = status
        .split_once(field)
        .unwrap()
        .1
        .split_whitespace()
        .next();
    kib.unwrap().parse::<usize>().unwrap() << 10
}

#[test]
fn memory_that_cannot_be_had_refuses_the_call_and_the_server_lives_on() {
    const WIDTH: usize = 1 << 10;
    let (servers, mut clients) = job(1, 1, "");
    let (client, sgd) = (&mut clients[0], Sgd::new(1.0));
    block_on(async {
        let (mut values, ids) = (vec![0f32; 20_000 * WIDTH], vec![0; 20_000]);
        client.init("w", &[0f32], sgd).await.unwrap();
        client
            .init_table::<f32>("t", [1, WIDTH], Fill::Zeros, sgd)
            .await
            .unwrap();
        let bytes = Some(memory_of(&servers[0], "VmSize:") as u64 + (40 << 20));
        let limit = Rlimit {
            current: bytes,
            maximum: bytes,
        };
        prlimit(
            Some(Pid::from_child(&servers[0].child)),
            Resource::As,
            limit,
        )
        .unwrap();
        let outcomes = [
            client
                .init_table::<f32>("u", [ids.len(), WIDTH], Fill::Zeros, sgd)
                .await
                .map(drop),
            client.push_rows("t", &ids, &values).await,
            client.pull_rows("t", &ids, &mut values).await.map(drop),
        ];
        for error in outcomes.map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
            assert!(
                error
                    .message()
                    .contains("server 0 (global rank 0), the system refuses")
            );
        }
        client.push("w", &[1f32]).await.unwrap();
        client.pull("w", &mut values[..1]).await.unwrap();
        assert_eq!(values[0], -1.0);
    });
    close(servers, clients);
}

#[test]
fn thirty_two_clients_cost_the_server_no_copy_each() {
    const LEN: usize = 1 << 18;
    let (servers, mut clients) = job(1, 32, "");
    let private_bytes = || memory_of(&servers[0], "RssAnon:");
    let mut step = |name: &str, len: usize| {
        block_on(clients[0].init(name, &vec![0.0f32; len], Sgd::new(1.0))).unwrap();
        // Client 0 comes last, so every other push has to wait somewhere.
        for (rank, client) in clients.iter_mut().enumerate().skip(1).rev() {
            block_on(client.push(name, &vec![rank as f32; len])).unwrap();
        }
        let waiting = private_bytes();
        block_on(clients[0].push(name, &vec![0.0f32; len])).unwrap();
        in_threads(&mut clients, |client| {
            let mut weight = vec![0.0f32; len];
            block_on(client.pull(name, &mut weight)).unwrap();
            assert_eq!([weight[0], weight[len - 1]], [-15.5; 2]);
        });
        waiting.max(private_bytes())
    };
    let (before, after) = (step("opens the links", 1), step("w", LEN));
    let copies = after.saturating_sub(before) as f64 / (LEN * 4) as f64;
    assert!(
        copies < 8.0,
        "the weight, its accumulator and 4 staged pushes took {copies} copies"
    );
    close(servers, clients);
}

#[test]
fn under_run_the_ranks_count_clients_only() {
    let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $RALLIER_SERVERS";
    let finished = finish(rallier("run --servers 2 -n 3 -- sh -c").arg(script));
    assert_eq!(
        finished.expect(0, "").sorted_lines(),
        ["0 3 0 2", "1 3 1 2", "2 3 2 2"]
    );
    let failing = finish(rallier("run --servers 2 -n 2 -- sh -c").arg("exit $((RANK * 7))"));
    failing.expect(7, "client 1 (global rank 3) exited with status 7");
}

/// Runs as the clients of the next test.
#[test]
fn a_client_joins_the_servers_in_its_environment() {
    match block_on(Client::from_env()) {
        Ok(mut client) => block_on(async {
            let from = train(&mut client, 2).await.unwrap().0;
            // The clients also have a job of their own, such as torch.distributed would join.
            let own = Gang::from_env().await.unwrap();
            println!(
                "\nclient {} of {} began at round {from}",
                own.rank(),
                own.size()
            );
            own.close().await.and(client.close().await).unwrap();
        }),
        Err(error) => {
            assert!(std::env::var_os("RALLIER_SERVERS").is_none(), "{error}");
            assert!(error.message().contains("rallier run --servers"), "{error}");
        }
    }
}

#[test]
fn run_starts_servers_with_their_options() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().join("a folder");
    for round in [0, 2] {
        let mut command = rallier(
            "run --servers 2 -n 2 --memory-limit 1G --checkpoint-every 15m --checkpoint-dir",
        );
        command
            .arg(&folder)
            .arg("--")
            .arg(std::env::current_exe().unwrap());
        command.args([
            "--nocapture",
            "a_client_joins_the_servers_in_its_environment",
        ]);
        let lines = finish(&mut command).expect(0, "").lines;
        assert!(
            lines.contains(&format!("client 1 of 2 began at round {round}")),
            "{lines:?}"
        );
    }
}

#[test]
fn bad_options_are_explained() {
    for (words, reason) in [
        ("serve --clients 1", "--address"),
        ("serve --address nowhere --clients 1", "HOST:PORT"),
        (
            "serve --address localhost:1 --clients 0",
            "needs one of each",
        ),
        (
            "serve --address localhost:1 --clients 1 --rank 2 --servers 2",
            "no server 2",
        ),
        (
            "serve --address localhost:1 --clients 1 --checkpoint-every 5",
            "--checkpoint-dir",
        ),
        ("run -n 1 --memory-limit 1G true", "--servers"),
        ("run -n 1 --servers 1 --staged-pushes 0 true", "1..=1024"),
    ] {
        finish(&mut rallier(words)).expect(2, reason);
    }
}
