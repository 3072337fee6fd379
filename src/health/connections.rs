//! A job's control connections. Ranks here are the job's.
//!
//! A peer's exit is proved by an orderly close. The kernel resets a killed process's connection
//! instead if it holds unread bytes, so ranks on two hosts also keep one that carries nothing.

use super::dialling::{dial, dial_anew, read};
use super::failure::{FailureState, Scope};
use super::io::ControlIo;
use super::job::JobControl;
use super::messages::{ControlMessage, Frame};
use super::peer::Peer;
use super::task::Event;
use crate::net::{Connection, Contact, Route};
use crate::runtime::{clock, control};
use smol::Task;
use smol::Timer;
use socket2::SockAddr;
use std::collections::{HashMap, VecDeque};
use std::io::ErrorKind::WouldBlock;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// Messages to a peer that has this much unread are dropped. It is soon found silent.
const MAX_UNSENT: usize = 16 << 20;
/// After a death, running calls have this long to finish with what the dead rank sent. So a rank
/// that is killed just after its last call seldom fails those who are a moment behind.
const LAST_CALLS: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Control,
    Idle,
}

/// A connection, and the task that reads it.
type Open = (Arc<Connection>, Task<()>);

pub(super) struct Connections {
    job: Arc<JobControl>,
    peers: HashMap<usize, PeerState>,
    /// Messages from this rank to itself.
    pub own: VecDeque<(u64, ControlMessage)>,
}

/// Two ranks that dial each other at once have two connections. Each reads both and writes to its
/// first, so messages stay in order. Neither is closed for silence, which would look like an exit,
/// but both are reset once a new one has been made.
#[derive(Default)]
struct PeerState {
    connections: Vec<Open>,
    dialling: Option<Task<()>>,
    /// While it is silent, to replace those.
    dialling_anew: Option<Task<()>>,
    idle: Vec<Open>,
    dialling_idle: Option<Task<()>>,
    unsent: Vec<u8>,
    awaiting_room: Option<Task<()>>,
    /// Where it listens, at an address that has reached it.
    listener: Option<SockAddr>,
    /// Whether a connection has come from another host, whatever its host key says. Virtual
    /// machines that were cloned while running have the same.
    is_remote: bool,
    known: Peer,
}

impl ControlIo for Connections {
    fn now(&self) -> Duration {
        clock::now()
    }

    fn connect(&mut self, rank: usize) {
        let job = &self.job;
        self.peers.entry(rank).or_insert_with(|| {
            let mut known = Peer::default();
            known.heard = clock::now();
            PeerState {
                dialling: Some(control::spawn(dial(job.clone(), rank, Kind::Control, None))),
                known,
                ..PeerState::default()
            }
        });
    }

    fn knows(&self, rank: usize) -> bool {
        self.peers.contains_key(&rank)
    }

    fn has_exited(&self, rank: usize) -> bool {
        let exited = |peer: &PeerState| peer.known.has_exited && peer.connections.is_empty();
        self.peers.get(&rank).is_some_and(exited)
    }

    fn refuses(&self, rank: usize) -> bool {
        self.peers
            .get(&rank)
            .is_some_and(|peer| peer.known.refuses && peer.connections.is_empty())
    }

    fn silence(&self, rank: usize) -> Duration {
        self.peers
            .get(&rank)
            .map_or(Duration::ZERO, |peer| clock::since(peer.known.heard))
    }

    /// Writes at once where it can, so that a verdict is out before any caller can exit on it.
    fn send(&mut self, rank: usize, gang: u64, message: ControlMessage) {
        if rank == self.job.roster.rank {
            return self.own.push_back((gang, message));
        }
        self.connect(rank);
        let peer = self.peers.entry(rank).or_default();
        if peer.unsent.len() < MAX_UNSENT && !peer.known.has_exited {
            peer.unsent.extend(peer.known.send(gang, message));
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
        }
    }

    fn is_on_this_host(&self, rank: usize) -> bool {
        let roster = &self.job.roster;
        roster.member(rank).contact.host == roster.own().contact.host
            && self.peers.get(&rank).is_none_or(|peer| !peer.is_remote)
    }

    pub fn dialled(&mut self, rank: usize, kind: Kind, connection: Connection) {
        let peer = self.peers.entry(rank).or_default();
        match kind {
            Kind::Control => peer.dialling = None,
            Kind::Idle => peer.dialling_idle = None,
        }
        self.add(rank, kind, connection);
    }

    /// Dials the peers on other hosts that have been silent for half of the time that they may.
    pub fn dial_the_silent(&mut self) {
        let own = self.job.roster.own();
        let overdue = own.heartbeat_timeout / 2..own.heartbeat_timeout;
        for (&rank, peer) in &mut self.peers {
            let is_wanted = !peer.connections.is_empty() || peer.dialling.is_some();
            if !is_wanted || !overdue.contains(&clock::since(peer.known.heard)) {
                peer.dialling_anew = None;
            } else if peer.dialling_anew.is_none()
                && let contact = &self.job.roster.member(rank).contact
                && contact.host != own.contact.host
            {
                let mut others = contact.candidates(own.contact.host, Route::Tcp).into_iter();
                let start = |listener| control::spawn(dial_anew(self.job.clone(), rank, listener));
                peer.dialling_anew = peer.listener.clone().or(others.next()).map(start);
            }
        }
    }

    /// Both ranks repeat on `connection` what the other has not acknowledged.
    pub fn replace(&mut self, rank: usize, connection: Connection) {
        let peer = self.peers.entry(rank).or_default();
        for (stalled, _) in peer.connections.drain(..) {
            stalled.reset_when_dropped();
        }
        peer.unsent = peer.known.repeats().concat();
        (peer.awaiting_room, peer.dialling_anew) = (None, None);
        self.dialled(rank, Kind::Control, connection);
    }

    pub fn refused(&mut self, rank: usize) {
        let is_local = self.is_on_this_host(rank);
        let peer = self.peers.entry(rank).or_default();
        peer.known.refused(is_local);
        if peer.known.has_exited {
            (peer.dialling, peer.dialling_idle) = (None, None);
        }
    }

    pub fn add(&mut self, rank: usize, kind: Kind, connection: Connection) {
        self.peers.entry(rank).or_default().is_remote = connection.crosses_hosts();
        let (is_local, connection) = (self.is_on_this_host(rank), Arc::new(connection));
        let peer = self.peers.entry(rank).or_default();
        let reader = control::spawn(read(self.job.clone(), rank, connection.clone()));
        peer.known.connected(clock::now());
        let contact = &self.job.roster.member(rank).contact;
        // It may have dialled from an address on which it does not listen.
        let reached = connection
            .addresses()
            .filter(|(_, ip)| contact.addresses.contains(ip));
        peer.listener = match is_local {
            true => Contact::unix_address(&contact.identity).ok(),
            false => reached.map(|(_, ip)| SocketAddr::new(ip, contact.port).into()),
        };
        if kind == Kind::Idle {
            connection.keep_alive();
            peer.idle.push((connection, reader));
        } else {
            peer.connections.push((connection, reader));
            self.job.roster.set_connected(rank, true);
            self.flush(rank);
        }
        self.dial_what_is_missing(rank);
    }

    pub fn ended(&mut self, rank: usize, connection: &Arc<Connection>, closed_by_peer: bool) {
        let Some(peer) = self.peers.get_mut(&rank) else {
            return;
        };
        let is_it = |(each, _): &Open| Arc::ptr_eq(each, connection);
        if peer.connections.first().is_some_and(is_it) {
            peer.unsent = peer.known.repeats().concat();
            peer.awaiting_room = None;
        }
        peer.connections.retain(|each| !is_it(each));
        peer.idle.retain(|each| !is_it(each));
        if closed_by_peer && peer.known.closed(clock::now()) {
            // The refusal that must follow is asked for now, not after a pause.
            peer.dialling = None;
        }
        self.job
            .roster
            .set_connected(rank, !peer.connections.is_empty());
        self.flush(rank);
        self.dial_what_is_missing(rank);
    }

    fn dial_what_is_missing(&mut self, rank: usize) {
        let dials_idle = !self.is_on_this_host(rank) && rank < self.job.roster.rank;
        let Some(peer) = self
            .peers
            .get_mut(&rank)
            .filter(|peer| !peer.known.has_exited)
        else {
            return;
        };
        let start = |kind, listener| control::spawn(dial(self.job.clone(), rank, kind, listener));
        if peer.connections.is_empty() {
            peer.dialling
                .get_or_insert_with(|| start(Kind::Control, peer.listener.clone()));
        } else if dials_idle && peer.idle.is_empty() {
            peer.dialling_idle
                .get_or_insert_with(|| start(Kind::Idle, None));
        }
    }

    /// Stops trying to reach the ranks that are in none of this one's gangs any more.
    pub fn give_up_on(&mut self, is_stranger: impl Fn(usize) -> bool) {
        for (&rank, peer) in &mut self.peers {
            if peer.connections.is_empty() && peer.dialling.is_some() && is_stranger(rank) {
                (peer.dialling, peer.dialling_idle) = (None, None);
            }
        }
    }

    /// The gang and the message in `frame`, unless it has none or is a repeat.
    pub fn receive(&mut self, rank: usize, frame: Frame) -> Option<(u64, ControlMessage)> {
        self.peers
            .get_mut(&rank)?
            .known
            .receive(frame, clock::now())
    }

    /// Whether the kernel has all the messages for `rank`, or they cannot be delivered.
    pub fn is_flushed(&self, rank: usize) -> bool {
        self.refuses(rank)
            || self
                .peers
                .get(&rank)
                .is_none_or(|peer| peer.unsent.is_empty())
    }

    pub fn send_heartbeats(&mut self) {
        for (&rank, peer) in &mut self.peers {
            if !peer.connections.is_empty() && peer.unsent.is_empty() {
                peer.unsent = peer.known.heartbeat();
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
            let readers = peer
                .connections
                .into_iter()
                .chain(peer.idle)
                .map(|(_, reader)| reader);
            let others = [
                peer.dialling,
                peer.dialling_anew,
                peer.dialling_idle,
                peer.awaiting_room,
            ];
            for task in readers.chain(others.into_iter().flatten()) {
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
