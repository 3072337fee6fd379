//! The processes that met at one rendezvous, and how to reach them.

use super::{Connection, Contact, Credentials, DialError, Key, PROTOCOL, Route};
use crate::sys::random::{digest, random};
use crate::sys::{blame, host};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

/// What a job knows about one of its ranks.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Member {
    pub contact: Contact,
    pub backends: Vec<Offer>,
    /// Tells processes apart.
    pub process: u64,
    /// "pid 12 on alpha".
    pub name: String,
    /// Its `RANK`, which differs from its rank here if the job is a part of a larger one.
    pub launched_as: Option<usize>,
    pub slot: Option<blame::Slot>,
    machine: u64,
    /// The cores that it may run on.
    cores: Vec<u16>,
    pub heartbeat_timeout: Duration,
}

/// A backend that a rank has. Every rank prices the links from these, so all choose alike.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub name: String,
    pub lends_in_place: bool,
    /// The fields of a `LinkCost`: within a host, and between hosts if it reaches that far.
    pub local_cost: [f32; 3],
    pub remote_cost: Option<[f32; 3]>,
}

impl Member {
    pub fn this_process(
        contact: Contact,
        backends: Vec<Offer>,
        heartbeat_timeout: Duration,
    ) -> Self {
        static PROCESS: LazyLock<u64> = LazyLock::new(|| digest(&[&random().unwrap_or_default()]));
        Self {
            contact,
            backends,
            process: *PROCESS,
            name: format!("pid {} on {}", std::process::id(), host::name()),
            launched_as: std::env::var("RANK")
                .ok()
                .and_then(|rank| rank.trim().parse().ok()),
            slot: blame::own_slot(),
            machine: host::machine_key(),
            cores: host::cores(),
            heartbeat_timeout,
        }
    }

    /// Whether this rank's `backend`, which may be for one host only, can reach `peer`.
    pub fn can_link(&self, peer: &Self, backend: &str, one_host_only: bool) -> bool {
        peer.backends.iter().any(|offer| offer.name == backend)
            && (!one_host_only || self.contact.host == peer.contact.host)
    }
}

pub(crate) struct Roster {
    /// This process's rank in the job.
    pub rank: usize,
    pub members: Vec<Member>,
    /// For each machine, the job's ranks on it over the cores that they have.
    crowding: HashMap<u64, f32>,
    key: Key,
    /// Which ranks have a control connection to this one.
    connected: Vec<AtomicBool>,
}

impl Roster {
    pub fn new(rank: usize, members: Vec<Member>, key: Key) -> Arc<Self> {
        let mut machines: HashMap<u64, (usize, BTreeSet<u16>)> = HashMap::new();
        for member in &members {
            let (ranks, cores) = machines.entry(member.machine).or_default();
            *ranks += 1;
            cores.extend(&member.cores);
        }
        let per_core = |(machine, (ranks, cores)): (u64, (usize, BTreeSet<u16>))| {
            (machine, ranks as f32 / cores.len().max(1) as f32)
        };
        Arc::new(Self {
            rank,
            crowding: machines.into_iter().map(per_core).collect(),
            connected: members.iter().map(|_| AtomicBool::new(rank == 0)).collect(),
            members,
            key,
        })
    }

    pub fn own(&self) -> &Member {
        &self.members[self.rank]
    }

    /// The member that holds `rank`, if it is known to be running.
    pub fn connected_member(&self, rank: usize) -> Option<&Member> {
        let connected = self.connected.get(rank)?.load(Relaxed);
        connected.then(|| &self.members[rank])
    }

    pub fn set_connected(&self, rank: usize, connected: bool) {
        self.connected[rank].store(connected, Relaxed);
    }

    /// How many of the job's ranks there are for each core on the machine of `rank`.
    pub fn crowding(&self, rank: usize) -> f32 {
        self.crowding[&self.members[rank].machine]
    }

    /// This rank's part of its machine's cores, unless it is alone there.
    pub fn core_share(&self) -> Option<usize> {
        let own = self.own();
        let neighbours = (self.members.iter()).filter(|each| each.machine == own.machine);
        let share = (self.crowding(self.rank).recip() + 1e-3) as usize;
        (neighbours.count() > 1).then(|| share.min(own.cores.len()).max(1))
    }

    /// Connects to `peer`, and says what the connection is for.
    pub async fn dial(
        &self,
        peer: usize,
        route: Route,
        hello: Hello,
    ) -> Result<Connection, DialError> {
        let credentials = Credentials {
            key: self.key,
            rank: self.rank as u32,
            version: PROTOCOL,
        };
        let contact = &self.members[peer].contact;
        let candidates = contact.candidates(self.own().contact.host, route);
        let connection = super::dial(&candidates, credentials, Some(contact.identity)).await?;
        connection.send(&hello).await?;
        Ok(connection)
    }
}

/// The first frame after the handshake between two members.
#[derive(Serialize, Deserialize)]
pub(crate) enum Hello {
    Control,
    /// Nothing follows. How the connection ends tells whether the peer has exited.
    Idle,
    Link,
}
