//! The processes that met at one rendezvous, as the control thread sees them.
//!
//! Each gang has a *hub*: its lowest rank that is not gone. The hub and each member watch each
//! other over a control connection, so everybody learns of a death in two hops, and a rank holds
//! few connections. When calls stall or clash, the hub asks every member what it has called,
//! and announces one verdict.

mod actor;
mod agreement;
mod diagnosis;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod inquiry;
mod membership;
mod notes;
mod opening;
mod peers;
mod port;
mod post;
mod recorder;
#[cfg(test)]
mod simulation;
mod watch;
mod watches;

pub(crate) use membership::Membership;
pub(crate) use notes::{Decision, Suspicion, Urgency};
pub(crate) use opening::{Claim, Lane};
pub(crate) use port::Port;

use crate::control::{self, clock, lock};
use crate::net::{self, Contact, Credentials, DialError, Key, Listener, Route, Stream};
use crate::rendezvous::Door;
use actor::Event;
use rallier_core::link::Backend;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, Weak, mpsc};
use std::time::Duration;

/// The longest that leaving a gang waits for its goodbyes to be sent.
const LINGER: Duration = Duration::from_secs(2);
/// For this long an error explains why its caller leaves. After that the caller has got over it.
const AFTERMATH: Duration = Duration::from_secs(60);

static JOBS: Mutex<Vec<Weak<Job>>> = Mutex::new(Vec::new());

/// What a job knows about one of its ranks.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Member {
    pub contact: Contact,
    pub backends: Vec<String>,
    /// Tells processes apart.
    pub process: u64,
    /// "pid 12 on alpha".
    pub name: String,
    /// Its `RANK`, which differs from its rank here if the job is a part of a larger one.
    launched_as: Option<usize>,
    machine: u64,
    /// The cores that it may run on.
    cores: Vec<u16>,
    heartbeat_timeout: Duration,
}

impl Member {
    pub fn this_process(
        contact: Contact,
        backends: &[Arc<dyn Backend>],
        heartbeat_timeout: Duration,
    ) -> Self {
        static PROCESS: LazyLock<u64> =
            LazyLock::new(|| net::digest(&[&net::random().unwrap_or_default()]));
        let allowed = rustix::thread::sched_getaffinity(None);
        let cores = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| {
            allowed
                .as_ref()
                .map_or(true, |allowed| allowed.is_set(core))
        });
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        Self {
            contact,
            backends: backends
                .iter()
                .map(|backend| backend.name().into())
                .collect(),
            process: *PROCESS,
            name: format!("pid {} on {host}", std::process::id()),
            launched_as: std::env::var("RANK")
                .ok()
                .and_then(|rank| rank.trim().parse().ok()),
            machine: net::machine_key(),
            cores: cores.map(|core| core as u16).collect(),
            heartbeat_timeout,
        }
    }

    /// Whether this rank's `backend`, which may be for one host only, can reach `peer`.
    pub fn can_link(&self, peer: &Self, backend: &str, one_host_only: bool) -> bool {
        peer.backends.iter().any(|name| name == backend)
            && (!one_host_only || self.contact.host == peer.contact.host)
    }
}

/// What a rendezvous gives one rank.
pub(crate) struct Founding {
    pub rank: usize,
    pub roster: Vec<Member>,
    pub key: Key,
    pub backends: Vec<Arc<dyn Backend>>,
    pub listener: Listener,
    /// The control connections that exist already.
    pub connections: Vec<(usize, Stream)>,
    pub door: Option<Arc<Door>>,
}

pub(crate) struct Job {
    pub rank: usize,
    pub roster: Vec<Member>,
    /// For each machine, the job's ranks on it over the cores that they have.
    crowding: HashMap<u64, f32>,
    key: Key,
    backends: Vec<Arc<dyn Backend>>,
    events: async_channel::Sender<Event>,
    /// This rank's gangs, by id. One that it has left is empty.
    gangs: Mutex<HashMap<u64, Weak<Membership>>>,
    /// Which ranks have a control connection to this one.
    connected: Vec<AtomicBool>,
    /// Until a shrink has got over it.
    first_failure: Mutex<Option<(Duration, notes::Cause)>>,
}

impl Job {
    /// Starts watching the job, and returns the membership of its root gang.
    pub fn found(founding: Founding, timeout: Duration, high_priority: bool) -> Arc<Membership> {
        let Founding {
            rank,
            roster,
            key,
            backends,
            listener,
            connections,
            door,
        } = founding;
        let mut machines: HashMap<u64, (usize, BTreeSet<u16>)> = HashMap::new();
        for member in &roster {
            let (ranks, cores) = machines.entry(member.machine).or_default();
            *ranks += 1;
            cores.extend(&member.cores);
        }
        let per_core =
            |(ranks, cores): (usize, BTreeSet<u16>)| ranks as f32 / cores.len().max(1) as f32;
        let (events, inbox) = async_channel::unbounded();
        let job = Arc::new(Self {
            rank,
            crowding: machines
                .into_iter()
                .map(|(key, load)| (key, per_core(load)))
                .collect(),
            connected: roster.iter().map(|_| AtomicBool::new(rank == 0)).collect(),
            roster,
            key,
            backends,
            events,
            gangs: Mutex::default(),
            first_failure: Mutex::default(),
        });
        let mut jobs = lock(&JOBS);
        if jobs.is_empty() {
            control::process::on_exit(leave_every_gang);
        }
        jobs.retain(|job| job.strong_count() > 0);
        jobs.push(Arc::downgrade(&job));
        drop(jobs);
        if let Some(door) = &door {
            door.serve(&job);
        }
        let everyone = (0..job.roster.len()).collect();
        let root = Membership::new(Some(job.clone()), 0, rank, everyone, timeout, high_priority);
        control::spawn(actor::run(job, inbox, listener, connections, door)).detach();
        root
    }

    /// The member that holds `rank`, if it is known to be running.
    pub fn connected_member(&self, rank: usize) -> Option<&Member> {
        self.connected
            .get(rank)?
            .load(Relaxed)
            .then(|| &self.roster[rank])
    }

    /// How many of the job's ranks there are for each core on the machine of `rank`.
    pub fn crowding(&self, rank: usize) -> f32 {
        self.crowding[&self.roster[rank].machine]
    }

    /// This rank's part of its machine's cores, unless it is alone there.
    pub fn core_share(&self) -> Option<usize> {
        let own = &self.roster[self.rank];
        let neighbours = self
            .roster
            .iter()
            .filter(|each| each.machine == own.machine);
        let share = (self.crowding(self.rank).recip() + 1e-3) as usize;
        (neighbours.count() > 1).then(|| share.min(own.cores.len()).max(1))
    }

    /// Notes an error that a caller was given.
    fn note_failure(&self, cause: notes::Cause) {
        if self.recent_failure().is_none() {
            *lock(&self.first_failure) = Some((clock::now(), cause));
        }
    }

    fn recent_failure(&self) -> Option<notes::Cause> {
        let (at, cause) = lock(&self.first_failure).clone()?;
        (clock::since(at) < AFTERMATH).then_some(cause)
    }

    /// The first error that this process was given: in this job, or else in another of its jobs.
    fn first_cause(&self) -> Option<notes::Cause> {
        self.recent_failure().or_else(|| {
            let jobs: Vec<_> = lock(&JOBS).iter().filter_map(Weak::upgrade).collect();
            jobs.iter().find_map(|job| {
                let notes::Cause { culprit, text } = job.recent_failure()?;
                let process = culprit.map(|rank| job.roster[rank].process);
                let culprit = self
                    .roster
                    .iter()
                    .position(|each| Some(each.process) == process);
                // A process that is several ranks has as many callers.
                let is_one_rank = |job: &Self| {
                    let own = job.roster[job.rank].process;
                    job.roster.iter().filter(|each| each.process == own).count() == 1
                };
                (is_one_rank(job) && is_one_rank(self)).then_some(notes::Cause { culprit, text })
            })
        })
    }

    fn notify(&self, event: Event) {
        // The control task ends only after the last gang has been left.
        let _ = self.events.try_send(event);
    }

    /// Leaves one gang, or all, and waits briefly for the others to be told.
    fn leave(&self, gang: Option<u64>, closed: bool) {
        // Unlike a future, this channel still works while the process exits.
        let (done, told) = mpsc::channel();
        self.notify(Event::Leave { gang, closed, done });
        let _ = told.recv_timeout(LINGER + LINGER / 2);
    }

    async fn dial(&self, peer: usize, route: Route) -> Result<Stream, DialError> {
        let (own, contact) = (&self.roster[self.rank].contact, &self.roster[peer].contact);
        let credentials = Credentials {
            key: self.key,
            rank: self.rank as u32,
            version: net::PROTOCOL,
        };
        net::dial(
            &contact.candidates(own.host, route),
            credentials,
            Some(contact.identity),
        )
        .await
    }
}

/// A process that exits without dropping its gangs has still left them, not died.
fn leave_every_gang() {
    let jobs: Vec<_> = lock(&JOBS).iter().filter_map(Weak::upgrade).collect();
    jobs.iter().for_each(|job| job.leave(None, false));
}
