//! The processes of one job that this one knows of, and how to reach them.

use super::{Connection, Contact, Credentials, DialError, Key, PROTOCOL, Route};
use crate::env::network::Network;
use crate::sys::random::{digest, random};
use crate::sys::{blame, host, lock, quota::Quota};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};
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
    pub pid: u32,
    pub host_name: String,
    /// Its `RANK`, which differs from its rank here if the job is a part of a larger one.
    pub launched_as: Option<usize>,
    pub slot: Option<blame::Slot>,
    pub(super) machine: u64,
    /// The cores that it may run on.
    pub(super) cores: Vec<u16>,
    pub(super) quota: Option<Quota>,
    pub heartbeat_timeout: Duration,
}

/// A backend that a rank has. Every rank prices the links from these, so all choose alike.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub name: String,
    pub lends_in_place: bool,
    pub allows_segment: bool,
    /// The fields of a `LinkCost`: within a host, and between hosts if it reaches that far.
    pub local_cost: [f32; 3],
    pub remote_cost: Option<[f32; 3]>,
    /// What the user says of the links between hosts, which goes before that.
    pub network: Option<Network>,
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
            pid: std::process::id(),
            host_name: host::name(),
            launched_as: std::env::var("RANK")
                .ok()
                .and_then(|rank| rank.trim().parse().ok()),
            slot: blame::own_slot(),
            machine: host::machine_key(),
            cores: host::cores(),
            quota: Quota::of_this_process(),
            heartbeat_timeout,
        }
    }

    /// Whether this rank's `backend`, which may be for one host only, can reach `peer`.
    pub fn can_link(&self, peer: &Self, backend: &str, one_host_only: bool) -> bool {
        peer.backends.iter().any(|offer| offer.name == backend)
            && (!one_host_only || self.contact.host == peer.contact.host)
    }
}

/// Ranks are added as gangs grow, and no number is ever used twice. A newcomer knows only the
/// members of the gang that it joined.
pub(crate) struct Roster {
    /// Tells this job from any other.
    pub job: u64,
    /// This process's rank in the job.
    pub rank: usize,
    own: Member,
    entries: Mutex<BTreeMap<usize, Entry>>,
    key: Key,
}

struct Entry {
    member: Arc<Member>,
    /// Whether it has a control connection to this rank.
    is_connected: bool,
}

impl Roster {
    /// That of the processes that met at a rendezvous.
    pub fn of_new_job(rank: usize, members: Vec<Member>, key: Key) -> Arc<Self> {
        let job = digest(&[&members[0].contact.identity]);
        Self::new(job, rank, members.into_iter().enumerate(), key)
    }

    /// `rank` must be among `members`.
    pub fn new(
        job: u64,
        rank: usize,
        members: impl IntoIterator<Item = (usize, Member)>,
        key: Key,
    ) -> Arc<Self> {
        let entry = |(each, member)| {
            let (member, is_connected) = (Arc::new(member), rank == 0);
            let entry = Entry {
                member,
                is_connected,
            };
            (each, entry)
        };
        let entries = BTreeMap::from_iter(members.into_iter().map(entry));
        Arc::new(Self {
            job,
            rank,
            own: Member::clone(&entries[&rank].member),
            entries: Mutex::new(entries),
            key,
        })
    }

    pub fn own(&self) -> &Member {
        &self.own
    }

    /// It must be [known](Self::knows).
    pub fn member(&self, rank: usize) -> Arc<Member> {
        lock(&self.entries)[&rank].member.clone()
    }

    /// All of them, living or not, with their ranks.
    pub fn members(&self) -> Vec<(usize, Arc<Member>)> {
        let entries = lock(&self.entries);
        Vec::from_iter((entries.iter()).map(|(&rank, entry)| (rank, entry.member.clone())))
    }

    pub fn knows(&self, rank: usize) -> bool {
        lock(&self.entries).contains_key(&rank)
    }

    pub fn len(&self) -> usize {
        lock(&self.entries).len()
    }

    /// The rank after the highest.
    pub fn next_rank(&self) -> usize {
        let entries = lock(&self.entries);
        entries.last_key_value().map_or(0, |(rank, _)| rank + 1)
    }

    /// False if one of the ranks is taken.
    pub fn add(&self, members: impl IntoIterator<Item = (usize, Member)>) -> bool {
        let mut entries = lock(&self.entries);
        members.into_iter().all(|(rank, member)| {
            let member = Arc::new(member);
            let entry = entries.entry(rank).or_insert(Entry {
                member: member.clone(),
                is_connected: false,
            });
            Arc::ptr_eq(&entry.member, &member)
        })
    }

    /// The member that holds `rank`, if it is known to be running.
    pub fn connected_member(&self, rank: usize) -> Option<Arc<Member>> {
        let entries = lock(&self.entries);
        let entry = entries.get(&rank)?;
        entry.is_connected.then(|| entry.member.clone())
    }

    pub fn set_connected(&self, rank: usize, is_connected: bool) {
        if let Some(entry) = lock(&self.entries).get_mut(&rank) {
            entry.is_connected = is_connected;
        }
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
        let contact = &self.member(peer).contact;
        let candidates = contact.candidates(self.own().contact.host, route);
        let connection = match self.own().contact.port {
            0 => super::local::dial(&contact.identity, self.rank)?,
            _ => super::dial(&candidates, credentials, Some(contact.identity)).await?,
        };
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
