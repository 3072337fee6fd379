//! The side of rank 0.

use super::applicant::{Applicant, Setback};
use super::{Answer, Application, CARD, Rendezvous, failure, key_exchange};
use crate::control::{self, clock, lock};
use crate::env::Meeting;
use crate::job::{Founding, Job, Member};
use crate::logging::warn;
use crate::net::{Exposure, Guest, Key, Listener, PROTOCOL, Stream, frame};
use crate::{Error, ErrorKind, Result, text};
use async_channel::{Receiver, Sender};
use async_executor::Task;
use async_io::Timer;
use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// How long a port may stay taken, by a job that is just ending, before that is an error.
const PORT_GRACE: Duration = Duration::from_secs(1);
/// How long a failed rendezvous goes on telling ranks that arrive late.
const REFUSING: Duration = Duration::from_secs(2);
const EXCHANGE_LIMIT: Duration = Duration::from_secs(10);
const WARN_AFTER: Duration = Duration::from_secs(60);

/// This process's doors at given ports. A later rendezvous at the same port takes its door over.
static DOORS: Mutex<Vec<Weak<Door>>> = Mutex::new(Vec::new());

/// Stays open while its job lives, so that a second claimant of a rank is told, however late.
pub(crate) struct Door {
    listener: Listener,
    key: Key,
    exposure: Exposure,
    state: Arc<Mutex<State>>,
    _greeting: Task<()>,
}

/// An applicant, with its application unless it speaks another protocol.
type Arrival = (Guest, Option<Application>);

#[derive(Default)]
struct State {
    /// To the rendezvous that is going on, if one is.
    arrivals: Option<Sender<Arrival>>,
    job: Weak<Job>,
}

impl Door {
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
        let (guests, state) = (listener.guests.clone(), Arc::<Mutex<State>>::default());
        let shared = state.clone();
        let _greeting = control::spawn(async move {
            while let Ok(guest) = guests.recv().await {
                control::spawn(clock::within(EXCHANGE_LIMIT, greet(guest, shared.clone())))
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
                let (sender, receiver) = async_channel::unbounded();
                state.arrivals = Some(sender);
                receiver
            })
    }

    /// From now on, the ranks of `job` are taken.
    pub fn serve(&self, job: &Arc<Job>) {
        lock(&self.state).job = Arc::downgrade(job);
    }

    /// Returns once the port is free, unless another job shares the door.
    pub async fn close(self: Arc<Self>) {
        if let Some(door) = Arc::into_inner(self) {
            door.listener.close().await;
        }
    }
}

async fn greet(guest: Guest, state: Arc<Mutex<State>>) -> io::Result<()> {
    let understood = guest.version == PROTOCOL;
    let application = if understood {
        Some(guest.stream.recv().await?)
    } else {
        None
    };
    let (arrivals, job) = {
        let state = lock(&state);
        (state.arrivals.clone(), state.job.upgrade())
    };
    let unwanted = match arrivals {
        Some(arrivals) => arrivals
            .try_send((guest, application))
            .err()
            .map(|full| full.into_inner()),
        None => Some((guest, application)),
    };
    let Some((Guest { stream, rank, .. }, Some(application))) = unwanted else {
        return Ok(());
    };
    let holder = job.as_ref().and_then(|job| job.connected_member(rank));
    let answer = match holder.filter(|holder| holder.process != application.member.process) {
        Some(holder) => Answer::Refused(duplicate(rank, holder, &application.member)),
        None => Answer::Later,
    };
    stream.send(&answer).await
}

fn duplicate(rank: usize, first: &Member, second: &Member) -> Error {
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
async fn open(
    rendezvous: &Rendezvous,
    started: Duration,
) -> Result<(Arc<Door>, Receiver<Arrival>)> {
    let port = match rendezvous.meeting {
        Meeting::Address { port, .. } => Some(port),
        Meeting::Store { .. } => None,
    };
    // Where there is a rank 0 already, applying to it gets the clearest refusal.
    let rival = async || {
        let attempt = async { Applicant::new(rendezvous, started).attempt().await.err() };
        match clock::within(PORT_GRACE, attempt).await.flatten() {
            Some(Setback::Final(error)) if error.kind() == ErrorKind::Rendezvous => Err(error),
            _ => Ok(()),
        }
    };
    if port.is_none() {
        rival().await?;
    }
    loop {
        let error = match Door::open(rendezvous, port).map(|door| (door.begin(), door)) {
            Ok((Some(arrivals), door)) => return Ok((door, arrivals)),
            Ok((None, _)) => io::ErrorKind::AddrInUse.into(),
            Err(error) => error,
        };
        let taken = error.kind() == io::ErrorKind::AddrInUse;
        if taken && port.is_some() {
            rival().await?;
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

pub(super) async fn host(rendezvous: &Rendezvous, started: Duration) -> Result<Founding> {
    let (door, arrivals) = open(rendezvous, started).await?;
    let (listener, own) = rendezvous.listen(door.key)?;
    let mut hall = Hall {
        rendezvous,
        door: &door,
        own,
        seats: (0..rendezvous.place.size).map(|_| None).collect(),
        empty_seats: rendezvous.place.size - 1,
        contested: BTreeSet::new(),
        started,
        limit: rendezvous.timeout,
    };
    if let Err(error) = hall.fill(&arrivals).await {
        hall.refuse_all(&arrivals, &error).await;
        return Err(error);
    }
    // Whoever applies from now on is a duplicate, or early for the next rendezvous.
    drop(arrivals);
    let seated = (0..)
        .zip(hall.seats)
        .filter_map(|(rank, seat)| seat.map(|seat| (rank, seat)));
    let (connections, others): (Vec<_>, Vec<_>) = seated
        .map(|(rank, (stream, member))| ((rank, stream), member))
        .unzip();
    let roster = [vec![hall.own], others].concat();
    let answer = frame(&Answer::Roster(roster.clone()));
    for (_, stream) in &connections {
        // A rank that cannot take it is soon found dead or silent.
        clock::within(EXCHANGE_LIMIT, stream.write(&answer)).await;
    }
    let (key, backends) = (door.key, rendezvous.backends.clone());
    Ok(Founding {
        rank: 0,
        roster,
        key,
        backends,
        listener,
        connections,
        door: Some(door),
    })
}

/// Where the applicants wait.
struct Hall<'a> {
    rendezvous: &'a Rendezvous,
    door: &'a Door,
    own: Member,
    seats: Vec<Option<(Stream, Member)>>,
    empty_seats: usize,
    contested: BTreeSet<usize>,
    started: Duration,
    /// When the least patient rank gives up, from `started`.
    limit: Duration,
}

impl Hall<'_> {
    async fn fill(&mut self, arrivals: &Receiver<Arrival>) -> Result<()> {
        let Rendezvous {
            meeting, secret, ..
        } = self.rendezvous;
        let contact = &self.door.listener.contact;
        let mut may_share_key = None;
        if let Meeting::Store { store, .. } = meeting {
            may_share_key =
                Some(store).filter(|store| store.may_carry_secret() && secret.file.is_some());
            let card = frame(&(contact, may_share_key.is_some()));
            let silent = || failure("the store does not answer");
            clock::within(self.limit, store.set(CARD, &card[4..]))
                .await
                .ok_or_else(silent)??;
        }
        let mut warned = false;
        while self.empty_seats > 0 {
            if let Some(Ok(arrival)) = clock::within(clock::TICK, arrivals.recv()).await {
                self.seat(arrival).await?;
                continue;
            }
            let waited = clock::since(self.started);
            if waited >= self.limit {
                return Err(self.absence(waited));
            }
            if waited >= WARN_AFTER && !std::mem::replace(&mut warned, true) {
                warn!("{}", self.absence(waited));
            }
            if let Some(store) = may_share_key.filter(|_| self.door.listener.wrong_secrets() > 0) {
                let [wanted, given] = key_exchange(&contact.identity);
                if store.get(&wanted).await?.is_some() {
                    super::warn_of_open_store();
                    store.set(&given, &self.door.key.0).await?;
                    may_share_key = None;
                }
            }
        }
        Ok(())
    }

    async fn seat(&mut self, (guest, application): Arrival) -> Result<()> {
        let Guest {
            stream,
            rank,
            version,
        } = guest;
        let Some(Application {
            size,
            member,
            patience,
        }) = application
        else {
            return Err(version_failure(rank, version, PROTOCOL));
        };
        let ours = self.seats.len();
        if size != ours || rank >= size {
            let message = format!(
                "rank {rank} ({}) expects {size} ranks, but rank 0 expects {ours}; \
                 give every rank the same WORLD_SIZE",
                member.name
            );
            let error = failure(message).blaming([rank]);
            refuse(&stream, &error).await;
            return Err(error);
        }
        // A rank that was restarted may take the seat of its dead self.
        let seated = self.seats[rank]
            .as_ref()
            .filter(|(stream, _)| !stream.has_ended());
        if let Some(first) = if rank == 0 {
            Some(&self.own)
        } else {
            seated.map(|seat| &seat.1)
        } {
            let error = duplicate(rank, first, &member);
            warn!("{error}");
            refuse(&stream, &error).await;
            self.contested.insert(rank);
            return Ok(());
        }
        self.limit = self
            .limit
            .min(clock::since(self.started).saturating_add(patience));
        self.empty_seats -= usize::from(self.seats[rank].replace((stream, member)).is_none());
        Ok(())
    }

    fn absence(&self, waited: Duration) -> Error {
        let absent: Vec<_> = (1..self.seats.len())
            .filter(|&rank| self.seats[rank].is_none())
            .collect();
        let (names, size) = (text::ranks(&absent), self.seats.len());
        let mut message = format!(
            "{names} of {size} did not join in {}",
            text::seconds(waited)
        );
        if !self.contested.is_empty() {
            let contested: Vec<_> = self.contested.iter().copied().collect();
            message += &format!("; two processes claimed {}", text::ranks(&contested));
        }
        if self.door.listener.wrong_secrets() > 0 {
            let advice = self.rendezvous.secret.advice();
            message += &format!("; a process with another secret was refused: {advice}");
        }
        failure(message).blaming(absent)
    }

    async fn refuse_all(&self, arrivals: &Receiver<Arrival>, error: &Error) {
        for (stream, _) in self.seats.iter().flatten() {
            refuse(stream, error).await;
        }
        // One of those who are missing is the culprit, and knows.
        let latecomers = async {
            for _ in 1..self.empty_seats {
                let Ok((guest, _)) = arrivals.recv().await else {
                    return;
                };
                refuse(&guest.stream, error).await;
            }
        };
        if clock::since(self.started) < self.limit {
            clock::within(REFUSING, latecomers).await;
        }
    }
}

async fn refuse(stream: &Stream, error: &Error) {
    clock::within(REFUSING, stream.send(&Answer::Refused(error.clone()))).await;
}
