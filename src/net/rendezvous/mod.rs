//! How processes become a job.
//!
//! Rank 0 listens at the address that everybody was given, or on any port, which it publishes in
//! a [`Store`](crate::Store). The others ask there to join, and each gets the roster. The connection
//! on which a rank joined stays, as its control connection to rank 0.
//!
//! A newcomer asks at the same place which member lets it in, and waits at that one.

mod admissions;
mod client;
mod listener;
mod local;
mod newcomer;
mod server;
mod visit;

pub(crate) use admissions::{Admissions, Newcomer};
use listener::MeetingListener;
pub(crate) use local::join_locally;
pub(crate) use newcomer::Admitted;
pub(crate) use visit::{Admission, Location, VISITOR, Visit, Welcome};

use super::store::{FolderStore, Store, TorchStore};
use super::{Connection, Exposure, Listener, Member, Roster, Secret};
use crate::env::{JobId, MeetingPlace, Place};
use crate::runtime::{clock, control};
use crate::sys::{descriptors, random::digest};
use crate::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

/// Where the ranks find each other.
#[derive(Clone)]
pub(crate) enum Meeting {
    /// Rank 0 listens on one of `hosts`. An IPv6 address has no brackets.
    Address { hosts: Vec<String>, port: u16 },
    /// Rank 0 publishes its address in `store`. `host` is `MASTER_ADDR`, if that is set.
    Store {
        store: Arc<dyn Store>,
        host: Option<String>,
    },
}

impl Meeting {
    /// Rank 0's host, as far as it is known.
    pub fn host(&self) -> Option<&str> {
        match self {
            Self::Address { hosts, .. } => hosts.first().map(String::as_str),
            Self::Store { host, .. } => host.as_deref(),
        }
    }
}

impl From<MeetingPlace> for Meeting {
    fn from(place: MeetingPlace) -> Self {
        match place {
            MeetingPlace::Address { hosts, port } => Self::Address { hosts, port },
            MeetingPlace::Folder { path, host } => Self::Store {
                store: Arc::new(FolderStore::new(path)),
                host,
            },
            MeetingPlace::TorchStore { host, port, prefix } => Self::Store {
                store: Arc::new(TorchStore::new(host.clone(), port, prefix)),
                host: Some(host),
            },
        }
    }
}

/// What a rendezvous gives one rank.
pub(crate) struct Joined {
    pub roster: Arc<Roster>,
    pub listener: Listener,
    /// The control connections that exist already.
    pub connections: Vec<(usize, Connection)>,
    pub admissions: Arc<Admissions>,
}

/// All that one rank brings to a rendezvous.
pub(crate) struct Rendezvous {
    pub place: Place,
    pub job: JobId,
    pub meeting: Meeting,
    pub secret: Secret,
    pub exposure: Exposure,
    pub backends: Vec<super::Offer>,
    pub timeout: Duration,
    pub heartbeat_timeout: Duration,
    /// The protocol that this rank claims to speak.
    pub version: u32,
}

/// What a client sends, once it has proved the key and named its rank.
#[derive(Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    job: JobId,
    size: usize,
    member: Member,
    /// How much longer it will wait.
    time_left: Duration,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum JoinReply {
    Roster(Vec<Member>),
    Refused(Error),
    /// The listener still belongs to an earlier job, of this size, and rank 0 has yet to begin the next.
    Later(Option<usize>),
}

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Rendezvous, "rendezvous", message)
}

pub(crate) async fn resolve(host: &str) -> std::io::Result<Vec<IpAddr>> {
    if let Ok(literal) = host.parse() {
        return Ok(vec![literal]);
    }
    let host = host.to_owned();
    crate::runtime::unblock(move || Ok((host, 0).to_socket_addrs()?.map(|at| at.ip()).collect()))
        .await
}

impl Rendezvous {
    pub async fn meet(&self) -> Result<Joined> {
        control::start("rendezvous")?;
        descriptors::make_room_for(self.place.size);
        let started = clock::now();
        match self.place.rank {
            0 => server::serve(self, started).await,
            _ => client::join(self, started).await,
        }
    }

    /// Where in `store` rank 0 publishes its address. A store that one of the job's hosts serves
    /// is the job's own, so there a rank of another job finds rank 0, and is told why it is refused.
    fn address_key(&self, store: &dyn Store) -> String {
        let is_shared = store.host().is_none();
        let name = self.job.shared_name().filter(|_| is_shared);
        format!(
            "rallier/address/{:x}",
            digest(&[name.unwrap_or_default().as_bytes()])
        )
    }

    /// Opens the port on which this rank takes its peers' connections.
    fn listen(&self) -> Result<(Listener, Member)> {
        let listener = Listener::open(&self.exposure, None, self.secret.key).map_err(|error| {
            let ports = self.exposure.ports.as_ref().map_or(String::new(), |ports| {
                format!(
                    " on ports {} to {} (each rank needs one, and rank 0 two if they meet through a store)",
                    ports.start(),
                    ports.end()
                )
            });
            Error::new(
                ErrorKind::Io,
                "rendezvous",
                format!("cannot listen{ports}: {error}"),
            )
        })?;
        let contact = listener.contact.clone();
        Ok((
            listener,
            Member::this_process(contact, self.backends.clone(), self.heartbeat_timeout),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::PROTOCOL;

    #[test]
    fn protocol_versions_that_differ_are_shown_to_both_ranks() {
        let folder = tempfile::tempdir().unwrap();
        let meet = async |rank, version| {
            let store = Arc::new(FolderStore::new(folder.path()));
            let rendezvous = Rendezvous {
                place: Place { rank, size: 2 },
                job: JobId::default(),
                meeting: Meeting::Store { store, host: None },
                secret: Secret::load(Some("test")).unwrap(),
                exposure: Exposure::new(Some("localhost"), None, None).unwrap(),
                backends: Vec::new(),
                timeout: Duration::from_secs(60),
                heartbeat_timeout: Duration::from_secs(60),
                version,
            };
            rendezvous.meet().await
        };
        let both = smol::future::zip(meet(0, PROTOCOL), meet(1, 77));
        for outcome in <[_; 2]>::from(crate::block_on(both)) {
            let error = outcome.err().unwrap();
            let said =
                format!("rank 1 speaks protocol version 77, but rank 0 speaks version {PROTOCOL}");
            assert!(error.message().contains(&said), "{error}");
        }
    }
}
