//! A job whose servers are threads, so that one test can drive all its clients in a set order.

use rallier::params::{self, Client, Scalar};
use rallier::roles::{self, Member};
use rallier::{Error, ErrorKind, Gang, Result, block_on};
use smol::Timer;
use smol::future::or;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Enough `f32`s to be sharded, and a number that no count of servers here divides.
pub const LARGE: usize = 70_001;

pub const FILE: &str = "checkpoint.safetensors";

/// Runs a test's body under a time limit.
pub fn run<R>(body: impl Future<Output = R>) -> R {
    block_on(or(body, async {
        Timer::after(Duration::from_secs(120)).await;
        panic!("the test took too long");
    }))
}

/// Every member of a job, by global rank.
pub fn members(servers: usize, clients: usize) -> Vec<Member> {
    let (_reserved, port) = crate::support::reserve_port();
    LAST_PORT.set(port);
    let meet = |rank| {
        let builder = Gang::builder().rank(rank).size(servers + clients);
        let builder = builder
            .address(format!("127.0.0.1:{port}"))
            .secret("a test's secret");
        thread::spawn(move || {
            run(async { Member::new(builder.build().await?, servers).await }).unwrap()
        })
    };
    let meetings: Vec<_> = (0..servers + clients).map(meet).collect();
    meetings
        .into_iter()
        .map(|thread| thread.join().unwrap())
        .collect()
}

thread_local!(static LAST_PORT: Cell<u16> = const { Cell::new(0) });

/// A newcomer to the last job that this thread started.
pub async fn join(rank: Option<usize>) -> Result<Client> {
    let builder = Gang::builder().newcomer(true).secret("a test's secret");
    let gang = builder.address(format!("127.0.0.1:{}", LAST_PORT.get()));
    connect(Member::join(gang.build().await?, rank).await?).await
}

pub struct Servers(Vec<JoinHandle<Result<()>>>);

impl Servers {
    /// Also gives the clients' members.
    pub fn start<F: Future<Output = Result<()>>>(
        servers: usize,
        clients: usize,
        serve: impl Fn(roles::Server) -> F + Clone + Send + 'static,
    ) -> (Self, Vec<Member>) {
        let mut members = members(servers, clients);
        let start = |member| {
            let serve = serve.clone();
            thread::spawn(move || run(serve(roles::Server::new(member)?)))
        };
        (Self(members.drain(..servers).map(start).collect()), members)
    }

    pub fn outcomes(self) -> Vec<Result<()>> {
        self.0
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    }

    /// Checks that every server fails, and gives the message of server 0.
    pub fn failure(self) -> String {
        let errors = Vec::from_iter(self.outcomes().into_iter().map(Result::unwrap_err));
        errors[0].message().into()
    }

    /// Closes `clients`, and checks that the servers then end well.
    pub async fn finish(self, clients: impl IntoIterator<Item = Client>) {
        for client in clients {
            client.close().await.unwrap();
        }
        self.outcomes().into_iter().for_each(Result::unwrap);
    }
}

pub async fn connect(member: Member) -> Result<Client> {
    Client::new(roles::Client::new(member)?).await
}

pub fn serve(
    servers: usize,
    clients: usize,
    configure: impl Fn(params::Server) -> params::Server + Clone + Send + 'static,
) -> (Servers, Vec<Member>) {
    Servers::start(servers, clients, move |requests| {
        configure(params::Server::new(requests)).serve_until(std::future::pending())
    })
}

pub async fn start_with<const CLIENTS: usize>(
    servers: usize,
    configure: impl Fn(params::Server) -> params::Server + Clone + Send + 'static,
) -> (Servers, [Client; CLIENTS]) {
    let (servers, members) = serve(servers, CLIENTS, configure);
    let mut clients = Vec::new();
    for member in members {
        clients.push(connect(member).await.unwrap());
    }
    (servers, clients.try_into().ok().unwrap())
}

pub async fn start<const CLIENTS: usize>(servers: usize) -> (Servers, [Client; CLIENTS]) {
    start_with(servers, |server| server).await
}

pub fn saving_in(folder: &Path) -> impl Fn(params::Server) -> params::Server + Clone + use<> {
    let folder = folder.to_owned();
    move |server| server.checkpoint_dir(&folder)
}

/// The `f32` weights in a checkpoint, as any reader of safetensors finds them.
pub fn stored_weights(path: &Path) -> Option<BTreeMap<String, Vec<f32>>> {
    let file = std::fs::read(path).ok()?;
    let (len, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
    let header: BTreeMap<String, serde_json::Value> = serde_json::from_slice(header).unwrap();
    let weights = header.iter().filter_map(|(name, entry)| {
        let name = name.strip_prefix("weight/")?.to_owned();
        let [from, to] = [0, 1].map(|end| entry["data_offsets"][end].as_u64().unwrap() as usize);
        Some((name, bytemuck::pod_collect_to_vec(&data[from..to])))
    });
    Some(weights.collect())
}

pub async fn pull(client: &mut Client, name: &str) -> Vec<f32> {
    let shape = client.layout(name).await.unwrap().shape;
    let mut values = vec![f32::NAN; shape.iter().product()];
    client.pull(name, &mut values).await.unwrap();
    values
}

/// Values that depend on `seed` and on their place, and whose sums round.
pub fn pattern(seed: usize, len: usize) -> Vec<f32> {
    (0..len)
        .map(|i| ((i * 31 + seed * 17) % 101) as f32 / 7.0 - 5.0)
        .collect()
}

#[track_caller]
pub fn assert_near<T: Scalar>(actual: &[T], expected: &[T]) {
    assert_eq!(actual.len(), expected.len());
    for (at, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (*a - *e).to_f64().abs() < 1e-5,
            "element {at} is {a:?}, not {e:?}"
        );
    }
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = outcome
        .err()
        .unwrap_or_else(|| panic!("no error about {words:?}"));
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
    error
}

#[track_caller]
pub fn refused<T>(outcome: Result<T>, words: &str) {
    assert_fails(outcome, ErrorKind::InvalidArgument, words);
}
