//! The simulator's calls over the in-memory transport, and shm and tcp links, also as plugins.

#![no_main]

use std::cell::RefCell;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::task::{Context, Poll};
use std::time::Duration;

use rallier_core::link::{Backend, Link, LinkOptions, Reach};
use rallier_core::memory::{MemoryNetwork, raw::NoopRawMutex};
use rallier_core::{Interest, LinkError, Transport};
use rallier_plugin::abi::{RallierError, RallierHost, RallierPlugin};
use rallier_plugin::{Exported, Exports, Plugin};
use rallier_simulator::{Scenario, Trouble};

const MOST_RANKS: usize = 5;

/// Each rank's link to each other.
type Mesh = Vec<Vec<Option<Box<dyn Link>>>>;

/// The backend as a host sees its plugin. `export!` itself can stand only once in a program.
macro_rules! through_the_abi {
    ($backend:expr) => {{
        unsafe extern "C" fn entry(
            host: *const RallierHost,
            error: *mut RallierError,
        ) -> *const RallierPlugin {
            static EXPORTED: Exported = Exported::new();
            // SAFETY: the loader passes its table, and lends an error.
            unsafe { EXPORTED.enter(host, error, || Exports::new().transport($backend)) }
        }
        // SAFETY: `Exported` keeps the ABI.
        unsafe { Plugin::from_entry(entry) }
            .unwrap()
            .transport()
            .unwrap()
    }};
}

thread_local! {
    // Kept from run to run, so that rings wrap at ever new places and no ports are used up.
    static MESHES: RefCell<[Mesh; 4]> = RefCell::new([
        mesh(&rallier_shm::Shm),
        mesh(&rallier_tcp::Tcp),
        mesh(&*through_the_abi!(rallier_shm::Shm)),
        mesh(&*through_the_abi!(rallier_tcp::Tcp)),
    ]);
}

fn sockets(reach: Reach) -> std::io::Result<(OwnedFd, OwnedFd)> {
    if reach == Reach::Host {
        return UnixStream::pair().map(|(one, other)| (one.into(), other.into()));
    }
    let listener = TcpListener::bind("127.0.0.1:0")?;
    Ok((
        TcpStream::connect(listener.local_addr()?)?.into(),
        listener.accept()?.0.into(),
    ))
}

fn mesh(backend: &dyn Backend) -> Mesh {
    let open = |socket, dialled| {
        let mut options = LinkOptions::default();
        options.dialled = dialled;
        Some(backend.open(socket, options).unwrap())
    };
    let mut mesh: Mesh = (0..MOST_RANKS)
        .map(|_| (0..MOST_RANKS).map(|_| None).collect())
        .collect();
    for (low, high) in (0..MOST_RANKS).flat_map(|high| (0..high).map(move |low| (low, high))) {
        let (one, other) = sockets(backend.reach()).unwrap();
        std::thread::scope(|scope| {
            let dialler = scope.spawn(|| open(one, true));
            mesh[high][low] = open(other, false);
            mesh[low][high] = dialler.join().unwrap();
        });
    }
    mesh
}

struct Links<'a> {
    rank: usize,
    links: &'a mut [Option<Box<dyn Link>>],
}

impl Links<'_> {
    fn to(&mut self, peer: usize) -> &mut dyn Link {
        self.links[peer].as_deref_mut().unwrap()
    }
}

impl Transport for Links<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.links.len()
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        self.to(peer).try_send(head, body)
    }

    fn peek(&mut self, peer: usize, wanted: usize) -> Result<&[u8], LinkError> {
        self.to(peer).peek(wanted)
    }

    fn consume(&mut self, peer: usize, count: usize) {
        self.to(peer).consume(count);
    }

    fn try_recv(&mut self, peer: usize, into: &mut [u8]) -> Result<usize, LinkError> {
        self.to(peer).try_recv(into)
    }

    fn poll_wait(&mut self, cx: &mut Context<'_>, _: Interest) -> Poll<Result<(), LinkError>> {
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn abort(&mut self) {
        panic!("a call failed at rank {}", self.rank);
    }
}

fn check(name: &str, scenario: &Scenario, transports: impl Iterator<Item = impl Transport>) {
    if let Err(problem) = scenario.run_over(transports, Duration::ZERO) {
        panic!("over {name}: {problem}\n{scenario:?}");
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let scenario = Scenario::from_bytes(data, Trouble::None, MOST_RANKS);
    let size = scenario.cluster.size;

    let mut storage = vec![0; scenario.conditions.capacity.min(1 << 16) * size * (size - 1)];
    let network = MemoryNetwork::<NoopRawMutex>::new(size, &mut storage).unwrap();
    check(
        "memory",
        &scenario,
        (0..size).map(|rank| network.transport(rank).unwrap()),
    );

    MESHES.with_borrow_mut(|meshes| {
        for (name, mesh) in ["shm", "tcp", "the shm plugin", "the tcp plugin"]
            .into_iter()
            .zip(meshes)
        {
            let ranks = mesh[..size].iter_mut().enumerate();
            check(
                name,
                &scenario,
                ranks.map(|(rank, links)| Links {
                    rank,
                    links: &mut links[..size],
                }),
            );
        }
    });
});
