//! A job's control connections. Ranks here are the job's.

use super::failure::{FailureState, Scope};
use super::io::ControlIo;
use super::job::JobControl;
use super::messages::{ControlMessage, Frame};
use super::task::Event;
use crate::net::{Connection, Hello, Route, frame};
use crate::runtime::{clock, control};
use smol::Task;
use smol::Timer;
use std::collections::{HashMap, VecDeque};
use std::io::ErrorKind::{ConnectionRefused, UnexpectedEof, WouldBlock};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// Messages to a peer that has this much unread are dropped. It is soon found silent.
const MAX_UNSENT: usize = 16 << 20;
/// After a death, running calls have this long to finish with what the dead rank sent. So a rank
/// that is killed just after its last call seldom fails those who are a moment behind.
const LAST_CALLS: Duration = Duration::from_millis(20);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Connections {
    job: Arc<JobControl>,
    peers: HashMap<usize, PeerState>,
    /// Messages from this rank to itself.
    pub own: VecDeque<(u64, ControlMessage)>,
    heartbeat: Vec<u8>,
}

/// Two ranks that dial each other at once have two connections. Each reads both and writes to its
/// first, so messages stay in order. Neither is ever closed for silence, which would look like an exit.
#[derive(Default)]
struct PeerState {
    connections: Vec<(Arc<Connection>, Task<()>)>,
    unsent: Vec<u8>,
    awaiting_room: Option<Task<()>>,
    dialling: Option<Task<()>>,
    /// Where it listens, at an address that has reached it.
    listener: Option<SocketAddr>,
    hung_up: bool,
    heard: Duration,
}

impl ControlIo for Connections {
    fn now(&self) -> Duration {
        clock::now()
    }

    fn connect(&mut self, rank: usize) {
        let job = &self.job;
        self.peers.entry(rank).or_insert_with(|| PeerState {
            dialling: Some(control::spawn(dial(job.clone(), rank, None))),
            heard: clock::now(),
            ..PeerState::default()
        });
    }

    fn knows(&self, rank: usize) -> bool {
        self.peers.contains_key(&rank)
    }

    fn has_exited(&self, rank: usize) -> bool {
        let exited = |peer: &PeerState| peer.hung_up && peer.connections.is_empty();
        self.peers.get(&rank).is_some_and(exited)
    }

    fn silence(&self, rank: usize) -> Duration {
        self.peers
            .get(&rank)
            .map_or(Duration::ZERO, |peer| clock::since(peer.heard))
    }

    /// Writes at once where it can, so that a verdict is out before any caller can exit on it.
    fn send(&mut self, rank: usize, gang: u64, message: ControlMessage) {
        if rank == self.job.roster.rank {
            return self.own.push_back((gang, message));
        }
        self.connect(rank);
        let peer = self.peers.entry(rank).or_default();
        if peer.unsent.len() < MAX_UNSENT && !peer.hung_up {
            peer.unsent.extend(frame(&Frame::Some((gang, message))));
            self.flush(rank);
        }
    }

    fn end_last_calls(&mut self, gang: Arc<FailureState>) {
        control::spawn(async move {
            Timer::after(LAST_CALLS).await;
            gang.record_failure(None, Scope::CallsThatWait);
        })
        .detach();
    }
}

impl Connections {
    pub fn new(job: Arc<JobControl>) -> Self {
        Self {
            job,
            peers: HashMap::new(),
            own: VecDeque::new(),
            heartbeat: frame(&Frame::None),
        }
    }

    /// The outcome of this rank's dial: no connection if nobody listens any more.
    pub fn dialled(&mut self, rank: usize, connection: Option<Connection>) {
        let peer = self.peers.entry(rank).or_default();
        peer.dialling = None;
        match connection {
            Some(connection) => self.add(rank, connection),
            None => peer.hung_up = true,
        }
    }

    pub fn add(&mut self, rank: usize, connection: Connection) {
        let (peer, connection) = (self.peers.entry(rank).or_default(), Arc::new(connection));
        let contact = &self.job.roster.members[rank].contact;
        // It may have dialled from an address on which it does not listen.
        let reached = connection
            .addresses()
            .filter(|(_, ip)| contact.addresses.contains(ip));
        peer.listener = reached.map(|(_, ip)| (ip, contact.port).into());
        let reader = control::spawn(read(self.job.clone(), rank, connection.clone()));
        peer.connections.push((connection, reader));
        peer.heard = clock::now();
        self.job.roster.set_connected(rank, true);
        self.flush(rank);
    }

    /// Only the peer itself hangs up. A reset may come from the network, and so proves no exit
    /// until a new connection is refused.
    pub fn ended(&mut self, rank: usize, connection: &Arc<Connection>, hung_up: bool) {
        let Some(peer) = self.peers.get_mut(&rank) else {
            return;
        };
        let is_it = |(each, _): &(Arc<Connection>, Task<()>)| Arc::ptr_eq(each, connection);
        if peer.connections.first().is_some_and(is_it) {
            // The rest of a frame would only confuse the next connection.
            (peer.unsent, peer.awaiting_room) = (Vec::new(), None);
        }
        peer.connections.retain(|each| !is_it(each));
        peer.hung_up |= hung_up;
        if peer.connections.is_empty() {
            self.job.roster.set_connected(rank, false);
            let dial = || control::spawn(dial(self.job.clone(), rank, peer.listener));
            peer.dialling = (!peer.hung_up).then(dial);
        }
    }

    pub fn heard(&mut self, rank: usize) {
        if let Some(peer) = self.peers.get_mut(&rank) {
            peer.heard = clock::now();
        }
    }

    /// Whether the kernel has all the messages for `rank`, or it will never read them.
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

impl PeerState {
    fn flush(&mut self, job: &Arc<JobControl>, rank: usize) {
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
async fn dial(job: Arc<JobControl>, rank: usize, listener: Option<SocketAddr>) {
    let mut pause = FIRST_PAUSE;
    loop {
        // A whole dial would first wait for every address that leads nowhere.
        if let Some(listener) = listener
            && let Some(Err(error)) =
                clock::within(LONGEST_PAUSE, Connection::connect(&listener.into())).await
            && error.kind() == ConnectionRefused
        {
            return job.notify(Event::Dialled(rank, None));
        }
        match job.roster.dial(rank, Route::Best, Hello::Control).await {
            Ok(connection) => return job.notify(Event::Dialled(rank, Some(connection))),
            Err(error) if error.is_absence() => return job.notify(Event::Dialled(rank, None)),
            Err(_) => Timer::after(pause).await,
        };
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn read(job: Arc<JobControl>, rank: usize, connection: Arc<Connection>) {
    let error = loop {
        match connection.recv::<Frame>().await {
            Ok(Some((gang, message))) => job.notify(Event::Message(rank, gang, message)),
            Ok(None) => job.notify(Event::Heartbeat(rank)),
            Err(error) => break error,
        }
        // The events are handled before more are read, which bounds their queue.
        smol::future::yield_now().await;
    };
    let hung_up = error.kind() == UnexpectedEof;
    job.notify(Event::Ended {
        rank,
        connection,
        hung_up,
    });
}
