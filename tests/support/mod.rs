//! Runs a test's body as the ranks of a job, each a real process.
//!
//! A rank is this test binary again, running only the calling test. There the test function
//! skips every job but its own, so it must reach its jobs in the same order each time.

#![allow(dead_code, reason = "each test binary uses a part")]

use rallier::Gang;
use socket2::{Domain, Socket, Type};
use std::cell::Cell;
use std::io::{Read, Seek};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const JOB_NUMBER: &str = "RALLIER_TEST_JOB";

thread_local!(static JOBS_REACHED: Cell<usize> = const { Cell::new(0) });

/// Runs `body` on `size` ranks over every backend.
pub fn ranks(size: usize, body: impl AsyncFn(&Gang)) {
    Job::new(size).run(body);
}

/// Those that jobs run on: this host's, or the names and plugins in `RALLIER_TEST_BACKENDS`.
pub fn backends() -> Vec<String> {
    let given = std::env::var("RALLIER_TEST_BACKENDS");
    given.map_or_else(
        |_| rallier::backends(),
        |given| given.split(' ').map(Into::into).collect(),
    )
}

/// Whether this process is a rank, and not the test that started it.
pub fn is_rank() -> bool {
    std::env::var_os(JOB_NUMBER).is_some()
}

/// A port that nothing else will be given while the socket lives, but on which rank 0 can listen.
pub fn reserve_port() -> (Socket, u16) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket
        .bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())
        .unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    (socket, port)
}

pub struct Job {
    size: usize,
    backends: Vec<String>,
    variables: Vec<(String, String)>,
    victims: Vec<usize>,
    hosts: Vec<String>,
    limit: Duration,
}

impl Job {
    pub fn new(size: usize) -> Self {
        let (backends, limit) = (backends(), Duration::from_secs(120));
        Self {
            size,
            backends,
            variables: Vec::new(),
            victims: Vec::new(),
            hosts: Vec::new(),
            limit,
        }
    }

    /// A rank on each of these hosts, such as `"a b b"`, which `tests/network/hosts.sh` has made.
    pub fn on_hosts(hosts: &str) -> Self {
        let hosts = Vec::from_iter(hosts.split(' ').map(String::from));
        let job = Self::new(hosts.len()).env("MASTER_ADDR", &hosts[0]);
        Self { hosts, ..job }.backend("shm,tcp")
    }

    /// Runs over this backend alone.
    pub fn backend(mut self, name: &str) -> Self {
        self.backends = vec![name.into()];
        self
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.into(), value.to_string()));
        self
    }

    /// This rank may end in any way. It is killed if it outlives the others.
    pub fn victim(mut self, rank: usize) -> Self {
        self.victims.push(rank);
        self
    }

    pub fn limit(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Runs `body` on each rank's gang, which must then close without an error.
    pub fn run(&self, body: impl AsyncFn(&Gang)) {
        self.start(test_name(&body), || {
            rallier::block_on(async {
                let gang = Gang::from_env().await.unwrap();
                body(&gang).await;
                gang.close().await.unwrap();
            });
        });
    }

    /// Runs `body` on each rank's gang, which is its to close, break or drop.
    pub fn run_owned(&self, body: impl AsyncFn(Gang)) {
        let main = || rallier::block_on(async { body(Gang::from_env().await.unwrap()).await });
        self.start(test_name(&body), main);
    }

    /// Runs `main` in each process, with the variables that `Gang::from_env` reads.
    pub fn run_main(&self, main: impl Fn()) {
        self.start(test_name(&main), main);
    }

    fn start(&self, test: &str, main: impl Fn()) {
        let number = JOBS_REACHED.replace(JOBS_REACHED.get() + 1).to_string();
        match std::env::var(JOB_NUMBER) {
            Ok(wanted) if wanted == number => {
                main();
                println!("{JOB_NUMBER} finished");
                std::process::exit(0);
            }
            Ok(_) => {}
            Err(_) => self
                .backends
                .iter()
                .for_each(|backend| self.supervise(test, &number, backend)),
        }
    }

    fn supervise(&self, test: &str, number: &str, backend: &str) {
        let (_reserved, port) = reserve_port();
        let start = |rank: usize| {
            let log = tempfile::tempfile().unwrap();
            let program = std::env::current_exe().unwrap();
            // An emulator, for a program of another architecture.
            let runner = std::env::var_os("RALLIER_TEST_RUNNER");
            let mut command = Command::new(runner.as_deref().unwrap_or(program.as_ref()));
            command.args(runner.map(|_| &program));
            if let Some(host) = self.hosts.get(rank) {
                command = Command::new("on");
                command.arg(host).arg(program);
            }
            command
                .args([
                    test,
                    "--exact",
                    "--include-ignored",
                    "--nocapture",
                    "--quiet",
                ])
                .envs([
                    (JOB_NUMBER, number),
                    ("RALLIER_BACKEND", backend),
                    ("MASTER_ADDR", "127.0.0.1"),
                ])
                .envs(
                    [
                        ("RANK", rank),
                        ("LOCAL_RANK", rank),
                        ("WORLD_SIZE", self.size),
                        ("MASTER_PORT", port.into()),
                    ]
                    .map(|(name, value)| (name, value.to_string())),
                )
                .env(
                    "RALLIER_SECRET",
                    format!("test-{}-{port}", std::process::id()),
                )
                // Ranks can share a GPU if NCCL takes each for a host of its own.
                .envs(
                    std::env::var("NCCL_HOSTID").map(|id| ("NCCL_HOSTID", format!("{id}-{rank}"))),
                )
                .envs(self.variables.iter().cloned())
                .stdin(Stdio::null())
                .stdout(log.try_clone().unwrap())
                .stderr(log.try_clone().unwrap());
            Rank {
                process: command.spawn().unwrap(),
                log,
            }
        };
        let mut ranks: Vec<_> = (0..self.size).map(start).collect();
        let judged: Vec<_> = (0..self.size)
            .filter(|rank| !self.victims.contains(rank))
            .collect();
        let deadline = Instant::now() + self.limit;
        let problem = loop {
            let statuses: Vec<_> = judged
                .iter()
                .map(|&rank| ranks[rank].process.try_wait().unwrap())
                .collect();
            if let Some(failed) = statuses
                .iter()
                .position(|status| status.is_some_and(|status| !status.success()))
            {
                break format!("rank {} failed", judged[failed]);
            } else if statuses.iter().all(Option::is_some) {
                match judged
                    .iter()
                    .find(|&&rank| !ranks[rank].output().contains(JOB_NUMBER))
                {
                    Some(rank) => break format!("rank {rank} never finished the test's body"),
                    None => return,
                }
            } else if Instant::now() > deadline {
                break format!("the job did not end in {:?}", self.limit);
            }
            std::thread::sleep(Duration::from_millis(5));
        };
        let show =
            |(number, rank): (usize, &mut Rank)| format!("--- rank {number}\n{}", rank.output());
        let outputs: String = ranks.iter_mut().enumerate().map(show).collect();
        panic!(
            "{} ranks over {backend}, job {number}: {problem}\n{outputs}",
            self.size
        );
    }
}

struct Rank {
    process: Child,
    log: std::fs::File,
}

impl Rank {
    /// Ends the process, and returns all that it printed.
    fn output(&mut self) -> String {
        let _ = self.process.kill();
        let _ = self.process.wait();
        let mut bytes = Vec::new();
        self.log
            .rewind()
            .and_then(|()| self.log.read_to_end(&mut bytes))
            .unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.output();
    }
}

/// The name of the test in which `closure` was written, or else of the thread's.
fn test_name<T>(closure: &T) -> &'static str {
    match std::thread::current().name() {
        Some(name) if name != "main" => String::leak(name.into()),
        _ => {
            let path = std::any::type_name_of_val(closure);
            path.split_once("::")
                .unwrap()
                .1
                .trim_end_matches("::{{closure}}")
        }
    }
}
