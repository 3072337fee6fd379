//! A job's control connections. Ranks here are the job's.

use super::actor::Event;
use super::membership::Reach;
use super::notes::{Frame, Hello, Note};
use super::post::Post;
use super::{Job, Membership};
use crate::control::{self, clock};
use crate::net::{DialError, Route, Stream, frame};
use async_executor::Task;
use async_io::Timer;
use std::collections::{HashMap, VecDeque};
use std::io::ErrorKind::{ConnectionRefused, UnexpectedEof, WouldBlock};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Notes to a peer that has this much unread are dropped. It is soon found silent.
const MAX_UNSENT: usize = 16 << 20;
/// After a death, running calls have this long to finish with what the dead rank sent. So a rank
/// that is killed just after its last call seldom fails those who are a moment behind.
const LAST_CALLS: Duration = Duration::from_millis(20);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Peers {
    job: Arc<Job>,
    peers: HashMap<usize, Peer>,
    /// Notes from this rank to itself.
    pub own: VecDeque<(u64, Note)>,
    heartbeat: Vec<u8>,
}

/// Two ranks that dial each other at once have two connections. Each reads both and writes to its
/// first, so notes stay in order. Neither is ever closed for silence, which would look like an exit.
#[derive(Default)]
struct Peer {
    connections: Vec<(Arc<Stream>, Task<()>)>,
    unsent: Vec<u8>,
    awaiting_room: Option<Task<()>>,
    dialling: Option<Task<()>>,
    /// Where it listens, at an address that has reached it.
    listener: Option<SocketAddr>,
    hung_up: bool,
    heard: Duration,
}

impl Post for Peers {
    fn now(&self) -> Duration {
        clock::now()
    }

    fn connect(&mut self, rank: usize) {
        let job = &self.job;
        self.peers.entry(rank).or_insert_with(|| Peer {
            dialling: Some(control::spawn(dial(job.clone(), rank, None))),
            heard: clock::now(),
            ..Peer::default()
        });
    }

    fn knows(&self, rank: usize) -> bool {
        self.peers.contains_key(&rank)
    }

    fn has_exited(&self, rank: usize) -> bool {
        let exited = |peer: &Peer| peer.hung_up && peer.connections.is_empty();
        self.peers.get(&rank).is_some_and(exited)
    }

    fn silence(&self, rank: usize) -> Duration {
        self.peers
            .get(&rank)
            .map_or(Duration::ZERO, |peer| clock::since(peer.heard))
    }

    /// Writes at once where it can, so that a verdict is out before any caller can exit on it.
    fn send(&mut self, rank: usize, gang: u64, note: Note) {
        if rank == self.job.rank {
            return self.own.push_back((gang, note));
        }
        self.connect(rank);
        let peer = self.peers.entry(rank).or_default();
        if peer.unsent.len() < MAX_UNSENT && !peer.hung_up {
            peer.unsent.extend(frame(&Frame::Some((gang, note))));
            self.flush(rank);
        }
    }

    fn end_last_calls(&mut self, gang: Arc<Membership>) {
        control::spawn(async move {
            Timer::after(LAST_CALLS).await;
            gang.suffer(None, Reach::CallsThatWait);
        })
        .detach();
    }
}

impl Peers {
    pub fn new(job: Arc<Job>) -> Self {
        Self {
            job,
            peers: HashMap::new(),
            own: VecDeque::new(),
            heartbeat: frame(&Frame::None),
        }
    }

    /// The outcome of this rank's dial: no stream if nobody listens any more.
    pub fn dialled(&mut self, rank: usize, stream: Option<Stream>) {
        let peer = self.peers.entry(rank).or_default();
        peer.dialling = None;
        match stream {
            Some(stream) => self.add(rank, stream),
            None => peer.hung_up = true,
        }
    }

    pub fn add(&mut self, rank: usize, stream: Stream) {
        let (peer, stream) = (self.peers.entry(rank).or_default(), Arc::new(stream));
        let contact = &self.job.roster[rank].contact;
        // It may have dialled from an address on which it does not listen.
        let reached = stream
            .addresses()
            .filter(|(_, ip)| contact.addresses.contains(ip));
        peer.listener = reached.map(|(_, ip)| (ip, contact.port).into());
        let reader = control::spawn(read(self.job.clone(), rank, stream.clone()));
        peer.connections.push((stream, reader));
        peer.heard = clock::now();
        self.job.connected[rank].store(true, Relaxed);
        self.flush(rank);
    }

    /// Only the peer itself hangs up. A reset may come from the network, and so proves no exit
    /// until a new connection is refused.
    pub fn ended(&mut self, rank: usize, stream: &Arc<Stream>, hung_up: bool) {
        let Some(peer) = self.peers.get_mut(&rank) else {
            return;
        };
        let is_it = |(each, _): &(Arc<Stream>, Task<()>)| Arc::ptr_eq(each, stream);
        if peer.connections.first().is_some_and(is_it) {
            // The rest of a frame would only confuse the next connection.
            (peer.unsent, peer.awaiting_room) = (Vec::new(), None);
        }
        peer.connections.retain(|each| !is_it(each));
        peer.hung_up |= hung_up;
        if peer.connections.is_empty() {
            self.job.connected[rank].store(false, Relaxed);
            let dial = || control::spawn(dial(self.job.clone(), rank, peer.listener));
            peer.dialling = (!peer.hung_up).then(dial);
        }
    }

    pub fn heard(&mut self, rank: usize) {
        if let Some(peer) = self.peers.get_mut(&rank) {
            peer.heard = clock::now();
        }
    }

    /// Whether the kernel has all the notes for `rank`, or it will never read them.
    pub fn is_flushed(&self, rank: usize) -> bool {
        self.peers
            .get(&rank)
            .is_none_or(|peer| peer.unsent.is_empty() || peer.hung_up)
    }

    pub fn send_heartbeats(&mut self) {
        for (&rank, peer) in &mut self.peers {
            if !peer.connections.is_empty() && peer.unsent.is_empty() {
                peer.unsent.extend_from_slice(&self.heartbeat);
                peer.flush(&self.job, rank);
            }
        }
    }

    pub fn flush(&mut self, rank: usize) {
        if let Some(peer) = self.peers.get_mut(&rank) {
            peer.flush(&self.job, rank);
        }
    }

    /// Returns once every connection is closed.
    pub async fn close(self) {
        for peer in self.peers.into_values() {
            let readers = peer.connections.into_iter().map(|(_, reader)| reader);
            for task in readers.chain(peer.dialling).chain(peer.awaiting_room) {
                task.cancel().await;
            }
        }
    }
}

impl Peer {
    fn flush(&mut self, job: &Arc<Job>, rank: usize) {
        let Some((writer, _)) = self.connections.first().filter(|_| !self.unsent.is_empty()) else {
            return;
        };
        let written = match writer.try_write(&self.unsent) {
            Ok(written) => written,
            Err(error) if error.kind() == WouldBlock => 0,
            // The reader will find that the connection has ended.
            Err(_) => self.unsent.len(),
        };
        self.unsent.drain(..written);
        self.awaiting_room = (!self.unsent.is_empty()).then(|| {
            let (job, writer) = (job.clone(), writer.clone());
            control::spawn(async move {
                let _ = writer.writable().await;
                job.notify(Event::Room(rank));
            })
        });
    }
}

/// Dials until it is through or nobody listens. Meanwhile the peer counts as silent.
async fn dial(job: Arc<Job>, rank: usize, listener: Option<SocketAddr>) {
    let mut pause = FIRST_PAUSE;
    loop {
        // A whole dial would first wait for every address that leads nowhere.
        if let Some(listener) = listener
            && let Some(Err(error)) =
                clock::within(LONGEST_PAUSE, Stream::connect(&listener.into())).await
            && error.kind() == ConnectionRefused
        {
            return job.notify(Event::Dialled(rank, None));
        }
        let attempt = async {
            let stream = job.dial(rank, Route::Best).await?;
            stream.send(&Hello::Control).await?;
            Ok::<_, DialError>(stream)
        };
        match attempt.await {
            Ok(stream) => return job.notify(Event::Dialled(rank, Some(stream))),
            Err(error) if error.is_absence() => return job.notify(Event::Dialled(rank, None)),
            Err(_) => Timer::after(pause).await,
        };
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn read(job: Arc<Job>, rank: usize, stream: Arc<Stream>) {
    let error = loop {
        match stream.recv::<Frame>().await {
            Ok(Some((gang, note))) => job.notify(Event::Note(rank, gang, note)),
            Ok(None) => job.notify(Event::Heartbeat(rank)),
            Err(error) => break error,
        }
        // The events are handled before more are read, which bounds their queue.
        futures_lite::future::yield_now().await;
    };
    let hung_up = error.kind() == UnexpectedEof;
    job.notify(Event::Ended {
        rank,
        stream,
        hung_up,
    });
}
