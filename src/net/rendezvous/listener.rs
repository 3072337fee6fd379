//! The port on which rank 0 takes requests to join, and at which newcomers ask for the way.

use super::client::find_other_rank_0;
use super::visit::Location;
use super::{JoinReply, JoinRequest, Meeting, Rendezvous, VISITOR, Visit, failure};
use crate::net::{Connection, Contact, Exposure, Inbound, Key, Listener, Member, Roster};
use crate::runtime::{clock, control};
use crate::sys::{host::host_key, lock, random::Token};
use crate::{Error, ErrorKind, Result};
use smol::Task;
use smol::Timer;
use smol::channel::{Receiver, Sender};
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// How long a port may stay taken, by a job that is just ending, before that is an error.
const PORT_GRACE: Duration = Duration::from_secs(1);
pub(super) const EXCHANGE_LIMIT: Duration = Duration::from_secs(10);

/// This process's own. A later rendezvous at the same port takes the listener over.
static LISTENERS: Mutex<Vec<Weak<MeetingListener>>> = Mutex::new(Vec::new());

/// Stays open while its job lives, so that a second claimant of a rank is told, however late.
pub(crate) struct MeetingListener {
    pub(super) listener: Listener,
    key: Key,
    exposure: Exposure,
    state: Arc<Mutex<State>>,
    _accepting: Task<()>,
}

/// A client, with its request unless its connection is unusable.
pub(super) type Arrival = (Inbound, Option<JoinRequest>);

#[derive(Default)]
struct State {
    /// To the rendezvous that is going on, if one is.
    arrivals: Option<Sender<Arrival>>,
    job: Weak<Roster>,
    /// The member that takes newcomers.
    leader: Option<Contact>,
    /// Whether the rank 0 of a new job has asked for this port.
    is_wanted: bool,
}

impl MeetingListener {
    /// With `arrivals`, a rendezvous begins before any client is heard. A client of another version
    /// or encryption does not ask twice, so rank 0 must not miss it.
    pub(super) fn open(
        rendezvous: &Rendezvous,
        port: Option<u16>,
        arrivals: Option<Sender<Arrival>>,
    ) -> io::Result<Arc<Self>> {
        let key = rendezvous.secret.key;
        let exposure = rendezvous.exposure.clone();
        let mut listeners = lock(&LISTENERS);
        listeners.retain(|meeting| meeting.strong_count() > 0);
        let ours = |meeting: &Arc<Self>| {
            Some(meeting.listener.contact.port) == port
                && meeting.key == key
                && meeting.exposure == exposure
        };
        if let Some(meeting) = listeners.iter().filter_map(Weak::upgrade).find(ours) {
            arrivals.map_or(Ok(()), |arrivals| meeting.begin(arrivals))?;
            return Ok(meeting);
        }
        let listener = Listener::open(&exposure, port, key)?;
        let state = Arc::new(Mutex::new(State {
            arrivals,
            ..State::default()
        }));
        let (inbound, shared) = (listener.inbound.clone(), state.clone());
        let _accepting = control::spawn(async move {
            while let Ok(inbound) = inbound.recv().await {
                control::spawn(clock::within(
                    EXCHANGE_LIMIT,
                    receive_request(inbound, shared.clone()),
                ))
                .detach();
            }
        });
        let meeting = Arc::new(Self {
            listener,
            key,
            exposure,
            state,
            _accepting,
        });
        listeners.push(Arc::downgrade(&meeting));
        Ok(meeting)
    }

    /// Begins a rendezvous, unless one is going on.
    fn begin(&self, arrivals: Sender<Arrival>) -> io::Result<()> {
        let mut state = lock(&self.state);
        if !state.arrivals.as_ref().is_none_or(Sender::is_closed) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        (state.arrivals, state.leader) = (Some(arrivals), None);
        Ok(())
    }

    /// From now on, the ranks of `job` are taken.
    pub(super) fn set_running_job(&self, job: &Arc<Roster>) {
        lock(&self.state).job = Arc::downgrade(job);
    }

    pub(super) fn set_leader(&self, leader: &Contact) {
        let known = &mut lock(&self.state).leader;
        if known.as_ref().map(|known| known.identity) != Some(leader.identity) {
            *known = Some(leader.clone());
        }
    }

    pub(super) fn is_wanted(&self) -> bool {
        lock(&self.state).is_wanted
    }

    /// Returns once the port is free, unless another job shares the listener.
    pub async fn close(self: Arc<Self>) {
        if let Some(meeting) = Arc::into_inner(self) {
            meeting.listener.close().await;
        }
    }
}

async fn receive_request(inbound: Inbound, state: Arc<Mutex<State>>) -> io::Result<()> {
    if inbound.rank == VISITOR as usize {
        return match inbound.is_usable() {
            true => answer_visitor(inbound.connection, &state).await,
            false => Ok(()),
        };
    }
    let request = if inbound.is_usable() {
        Some(inbound.connection.recv().await?)
    } else {
        None
    };
    let (arrivals, job) = {
        let mut state = lock(&state);
        state.is_wanted |= inbound.rank == 0;
        (state.arrivals.clone(), state.job.upgrade())
    };
    let unwanted = match arrivals {
        Some(arrivals) => arrivals
            .try_send((inbound, request))
            .err()
            .map(|full| full.into_inner()),
        None => Some((inbound, request)),
    };
    let Some((
        Inbound {
            connection, rank, ..
        },
        Some(request),
    )) = unwanted
    else {
        return Ok(());
    };
    let holder = job.as_ref().and_then(|job| job.connected_member(rank));
    let answer = match holder.filter(|holder| holder.process != request.member.process) {
        Some(holder) => JoinReply::Refused(duplicate_rank(rank, &holder, &request.member)),
        None => JoinReply::Later(job.map(|job| job.len())),
    };
    connection.send(&answer).await
}

async fn answer_visitor(connection: Connection, state: &Mutex<State>) -> io::Result<()> {
    let visit = connection.recv().await?;
    let leader = {
        let mut state = lock(state);
        if let Visit::Announce(job, mut leader) = visit
            && state.job.upgrade().is_none_or(|ours| ours.job == job)
            && state.arrivals.as_ref().is_none_or(Sender::is_closed)
        {
            if let Some((_, from)) = connection.addresses() {
                leader.prefer(from);
            }
            state.leader = Some(leader);
        }
        state.leader.clone()
    };
    let host = host_key();
    connection.send(&Location { host, leader }).await
}

pub(super) fn duplicate_rank(rank: usize, first: &Member, second: &Member) -> Error {
    let (first, second) = (&first.name, &second.name);
    let message = format!(
        "rank {rank} is claimed twice: {first} keeps it, and {second} is refused; \
         give each process its own rank, and each job its own port"
    );
    failure(message).blaming([rank])
}

pub(super) fn version_failure(rank: usize, its: u32, rank_0s: u32) -> Error {
    let message = format!(
        "rank {rank} speaks protocol version {its}, but rank 0 speaks version {rank_0s}; \
         use one release of Rallier on every rank"
    );
    failure(message).blaming([rank])
}

/// Opens the listener, or learns why that cannot be.
pub(super) async fn open(
    rendezvous: &Rendezvous,
    started: Duration,
) -> Result<(Arc<MeetingListener>, Receiver<Arrival>)> {
    let port = match rendezvous.meeting {
        Meeting::Address { port, .. } => Some(port),
        Meeting::Store { .. } => None,
    };
    // Where there is a rank 0 already, asking to join it gets the clearest refusal.
    let refuse_if_second = async |limit| {
        let refusal = clock::within(limit, find_other_rank_0(rendezvous, Token::default())).await;
        refusal.flatten().map_or(Ok(()), Err)
    };
    if port.is_none() {
        refuse_if_second(PORT_GRACE).await?;
    }
    loop {
        let (sender, arrivals) = smol::channel::unbounded();
        let error = match MeetingListener::open(rendezvous, port, Some(sender)) {
            Ok(meeting) => return Ok((meeting, arrivals)),
            Err(error) => error,
        };
        let taken = error.kind() == io::ErrorKind::AddrInUse;
        if taken && port.is_some() {
            refuse_if_second(3 * PORT_GRACE).await?;
        }
        if !taken || clock::since(started) >= PORT_GRACE.min(rendezvous.timeout) {
            let message = match port {
                Some(port) => format!(
                    "rank 0 cannot listen on port {port}: {error}; set MASTER_PORT to a free one"
                ),
                None => format!("rank 0 cannot listen on any allowed port: {error}"),
            };
            return Err(Error::new(ErrorKind::Io, "rendezvous", message));
        }
        Timer::after(clock::TICK).await;
    }
}
