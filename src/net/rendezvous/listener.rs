//! Where ranks apply to rank 0.

use super::client::find_rival;
use super::{JoinReply, JoinRequest, Meeting, Rendezvous, failure};
use crate::net::{Exposure, Inbound, Key, Listener, Member, PROTOCOL, Roster};
use crate::runtime::{clock, control};
use crate::sys::{lock, random::Token};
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

/// This process's doors at given ports. A later rendezvous at the same port takes its door over.
static DOORS: Mutex<Vec<Weak<MeetingListener>>> = Mutex::new(Vec::new());

/// Stays open while its job lives, so that a second claimant of a rank is told, however late.
pub(crate) struct MeetingListener {
    pub(super) listener: Listener,
    pub(super) key: Key,
    exposure: Exposure,
    state: Arc<Mutex<State>>,
    _greeting: Task<()>,
}

/// An applicant, with its application unless it speaks another protocol.
pub(super) type Arrival = (Inbound, Option<JoinRequest>);

#[derive(Default)]
struct State {
    /// To the rendezvous that is going on, if one is.
    arrivals: Option<Sender<Arrival>>,
    job: Weak<Roster>,
}

impl MeetingListener {
    fn open(rendezvous: &Rendezvous, port: Option<u16>) -> io::Result<Arc<Self>> {
        let mut key = rendezvous.secret.key;
        let exposure = rendezvous.exposure.clone();
        let mut doors = lock(&DOORS);
        doors.retain(|door| door.strong_count() > 0);
        let ours = |door: &Arc<Self>| {
            Some(door.listener.contact.port) == port && door.key == key && door.exposure == exposure
        };
        if let Some(door) = doors.iter().filter_map(Weak::upgrade).find(ours) {
            return Ok(door);
        }
        let listener = Listener::open(&exposure, port, |identity| {
            key = if port.is_some() {
                key
            } else {
                key.derive(identity)
            };
            key
        })?;
        let (inbound, state) = (listener.inbound.clone(), Arc::<Mutex<State>>::default());
        let shared = state.clone();
        let _greeting = control::spawn(async move {
            while let Ok(dialler) = inbound.recv().await {
                control::spawn(clock::within(
                    EXCHANGE_LIMIT,
                    greet(dialler, shared.clone()),
                ))
                .detach();
            }
        });
        let door = Arc::new(Self {
            listener,
            key,
            exposure,
            state,
            _greeting,
        });
        doors.push(Arc::downgrade(&door));
        Ok(door)
    }

    /// Begins a rendezvous, unless one is going on.
    fn begin(&self) -> Option<Receiver<Arrival>> {
        let mut state = lock(&self.state);
        state
            .arrivals
            .as_ref()
            .is_none_or(Sender::is_closed)
            .then(|| {
                let (sender, receiver) = smol::channel::unbounded();
                state.arrivals = Some(sender);
                receiver
            })
    }

    /// From now on, the ranks of `job` are taken.
    pub(super) fn serve(&self, job: &Arc<Roster>) {
        lock(&self.state).job = Arc::downgrade(job);
    }

    /// Returns once the port is free, unless another job shares the door.
    pub async fn close(self: Arc<Self>) {
        if let Some(door) = Arc::into_inner(self) {
            door.listener.close().await;
        }
    }
}

async fn greet(dialler: Inbound, state: Arc<Mutex<State>>) -> io::Result<()> {
    let understood = dialler.version == PROTOCOL;
    let application = if understood {
        Some(dialler.connection.recv().await?)
    } else {
        None
    };
    let (arrivals, job) = {
        let state = lock(&state);
        (state.arrivals.clone(), state.job.upgrade())
    };
    let unwanted = match arrivals {
        Some(arrivals) => arrivals
            .try_send((dialler, application))
            .err()
            .map(|full| full.into_inner()),
        None => Some((dialler, application)),
    };
    let Some((
        Inbound {
            connection, rank, ..
        },
        Some(application),
    )) = unwanted
    else {
        return Ok(());
    };
    let holder = job.as_ref().and_then(|job| job.connected_member(rank));
    let answer = match holder.filter(|holder| holder.process != application.member.process) {
        Some(holder) => JoinReply::Refused(duplicate(rank, holder, &application.member)),
        None => JoinReply::Later(job.map(|job| job.members.len())),
    };
    connection.send(&answer).await
}

pub(super) fn duplicate(rank: usize, first: &Member, second: &Member) -> Error {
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

/// Opens the door, or learns why that cannot be.
pub(super) async fn open(
    rendezvous: &Rendezvous,
    started: Duration,
) -> Result<(Arc<MeetingListener>, Receiver<Arrival>)> {
    let port = match rendezvous.meeting {
        Meeting::Address { port, .. } => Some(port),
        Meeting::Store { .. } => None,
    };
    // Where there is a rank 0 already, applying to it gets the clearest refusal.
    let rival = async |limit| {
        let refusal = clock::within(limit, find_rival(rendezvous, Token::default())).await;
        refusal.flatten().map_or(Ok(()), Err)
    };
    if port.is_none() {
        rival(PORT_GRACE).await?;
    }
    loop {
        let error = match MeetingListener::open(rendezvous, port).map(|door| (door.begin(), door)) {
            Ok((Some(arrivals), door)) => return Ok((door, arrivals)),
            Ok((None, _)) => io::ErrorKind::AddrInUse.into(),
            Err(error) => error,
        };
        let taken = error.kind() == io::ErrorKind::AddrInUse;
        if taken && port.is_some() {
            rival(3 * PORT_GRACE).await?;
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
