//! What a process that is no rank may ask of a running job, once it has proved the key.

use super::Rendezvous;
use crate::Error;
use crate::env::JobId;
use crate::net::{self, Connection, Contact, Credentials, DialError, Key, Member, PROTOCOL};
use crate::sys::random::Token;
use serde::{Deserialize, Serialize};
use socket2::SockAddr;

/// The rank that such a process names in the handshake.
pub(crate) const VISITOR: u32 = u32::MAX;

/// A visitor's first frame.
#[derive(Serialize, Deserialize)]
pub(crate) enum Visit {
    /// To the meeting place: which member takes newcomers? The answer is a [`Location`].
    Locate,
    /// To the meeting place: this member of the job with this id does.
    Announce(u64, Contact),
    /// To that member. The answers are [`Admission`]s.
    Newcomer(JobId, Box<Member>),
    /// To any member: what are you doing?
    Status { with_members: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Location {
    /// The host that answers.
    pub host: u64,
    pub leader: Option<Contact>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Admission {
    /// Answer with an empty frame, if you are still there.
    Probe,
    Welcome(Welcome),
    Refused(Error),
}

/// Makes a newcomer a member. Ranks are the job's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub job: u64,
    pub rank: usize,
    /// The member that sends this.
    pub sponsor: usize,
    /// Those of its gang, in their order.
    pub members: Vec<(usize, Member)>,
    /// What else the gang's members have agreed on.
    pub terms: Vec<u8>,
}

impl Visit {
    /// Connects to the first of `candidates` that proves `key`, and asks this of it.
    pub async fn pay(
        &self,
        candidates: &[SockAddr],
        key: Key,
        expected: Option<Token>,
    ) -> Result<Connection, DialError> {
        let connection = dial(candidates, key, expected).await?;
        connection.send(self).await?;
        Ok(connection)
    }
}

pub(super) async fn dial(
    candidates: &[SockAddr],
    key: Key,
    expected: Option<Token>,
) -> Result<Connection, DialError> {
    let credentials = Credentials {
        key,
        rank: VISITOR,
        version: PROTOCOL,
    };
    net::dial(candidates, credentials, expected).await
}

impl Rendezvous {
    /// Where in `store` the member that takes newcomers publishes its address.
    pub(super) fn leader_key(&self, store: &dyn crate::Store) -> String {
        self.address_key(store) + "/leader"
    }
}
