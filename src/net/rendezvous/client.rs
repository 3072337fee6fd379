//! The side of every rank but 0.

use super::{Admissions, JoinReply, JoinRequest, Joined, Meeting, Rendezvous, failure, resolve};
use crate::logging::warn;
use crate::net::{
    self, Connection, Contact, Credentials, DialError, Listener, Member, Roster, Route,
};
use crate::runtime::{at_limit, clock};
use crate::sys::{host::host_key, limits::Limit, random::Token};
use crate::{Error, ErrorKind, Result, Store, text};
use smol::Timer;
use socket2::SockAddr;
use std::net::SocketAddr;
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// Rank 0 answers when a client's time is up. This is how late it may be.
const ANSWER_MARGIN: Duration = Duration::from_secs(3);
const WARN_AFTER: Duration = Duration::from_secs(20);

/// Why an attempt came to nothing.
pub(super) enum AttemptError {
    /// Rank 0 may not be there yet.
    Transient(String),
    TimedOut,
    Fatal(Error),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

pub(super) async fn join(rendezvous: &Rendezvous, started: Duration) -> Result<Joined> {
    let mut client = Client::new(rendezvous, started);
    let late = |reason| {
        let time = text::seconds(rendezvous.timeout);
        failure(format!("rank 0 did not appear in {time}: {reason}")).blaming([0])
    };
    let waiting = format!("rank {} is still waiting for rank 0", rendezvous.place.rank);
    let mut attempts = Attempts::new(rendezvous, started, waiting);
    loop {
        match client.attempt().await {
            Ok(joined) => return Ok(joined),
            Err(error) => attempts.pause_after(error, late).await?,
        }
    }
}

/// Paces the attempts to join, until the timeout.
pub(super) struct Attempts {
    started: Duration,
    timeout: Duration,
    pause: Duration,
    /// What to warn of, until that is done.
    waiting: Option<String>,
    reason: String,
}

impl Attempts {
    pub fn new(rendezvous: &Rendezvous, started: Duration, waiting: String) -> Self {
        Self {
            started,
            timeout: rendezvous.timeout,
            pause: FIRST_PAUSE,
            waiting: Some(waiting),
            reason: format!("{} does not answer", rendezvous.place()),
        }
    }

    /// Returns when the next one is due. `late` makes the error at the timeout, from its reason.
    pub async fn pause_after(
        &mut self,
        error: AttemptError,
        late: impl FnOnce(String) -> Error,
    ) -> Result<()> {
        match error {
            AttemptError::Fatal(error) => return Err(error),
            AttemptError::Transient(reason) => self.reason = reason,
            // The last attempt has little time, so an earlier one says more.
            AttemptError::TimedOut => {}
        }
        let waited = clock::since(self.started);
        if waited >= self.timeout {
            return Err(late(self.reason.clone()));
        }
        if let Some(waiting) = self.waiting.take_if(|_| waited >= WARN_AFTER) {
            warn!("{waiting}: {}", self.reason);
        }
        Timer::after(self.pause).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 3 / 2);
        Ok(())
    }
}

/// Asks to join as rank 0, wherever the other ranks would. Another rank 0 answers with a refusal.
/// By `own_identity`, this rank's own listener knows the request.
pub(super) async fn find_other_rank_0(
    rendezvous: &Rendezvous,
    own_identity: Token,
) -> Option<Error> {
    let client = Client::new(rendezvous, clock::now());
    let connection = client.connect().await.ok()?;
    let contact = Contact {
        identity: own_identity,
        ..Contact::default()
    };
    let request = JoinRequest {
        job: rendezvous.job.clone(),
        size: rendezvous.place.size,
        member: Member::this_process(contact, Vec::new(), Duration::ZERO),
        time_left: Duration::MAX,
    };
    connection.send(&request).await.ok()?;
    match connection.recv().await.ok()? {
        JoinReply::Refused(error) => Some(error),
        _ => None,
    }
}

struct Client<'a> {
    rendezvous: &'a Rendezvous,
    started: Duration,
    listening: Option<(Listener, Member)>,
}

impl<'a> Client<'a> {
    fn new(rendezvous: &'a Rendezvous, started: Duration) -> Self {
        Self {
            rendezvous,
            started,
            listening: None,
        }
    }

    fn time_left(&self) -> Duration {
        self.rendezvous.time_left(self.started)
    }

    /// Asks once to join.
    async fn attempt(&mut self) -> Result<Joined, AttemptError> {
        let connected = clock::within(self.time_left().max(LONGEST_PAUSE), self.connect()).await;
        let connection = connected.ok_or(AttemptError::TimedOut)??;
        let rendezvous = self.rendezvous;
        let (listener, mut member) = match self.listening.take() {
            Some(listening) => listening,
            None => rendezvous.listen()?,
        };
        let route = connection.addresses();
        if let Some((own, _)) = route {
            member.contact.prefer(own);
        }
        let (size, time_left) = (rendezvous.place.size, self.time_left());
        let request = JoinRequest {
            job: rendezvous.job.clone(),
            size,
            member: member.clone(),
            time_left,
        };
        let exchange = async {
            connection.send(&request).await?;
            connection.recv::<JoinReply>().await
        };
        let answer = clock::within(time_left.saturating_add(ANSWER_MARGIN), exchange).await;
        let reason = match answer
            .ok_or_else(|| AttemptError::Transient("it has stopped answering".into()))?
        {
            Ok(JoinReply::Roster(mut roster)) if roster.len() == size => {
                // The way to rank 0 is the best guess for the other ranks of its host.
                let rank_0s_host = roster[0].contact.host;
                for member in roster
                    .iter_mut()
                    .filter(|each| each.contact.host == rank_0s_host)
                {
                    route
                        .iter()
                        .for_each(|&(_, master)| member.contact.prefer(master));
                }
                let roster =
                    Roster::of_new_job(rendezvous.place.rank, roster, rendezvous.secret.key);
                return Ok(Joined {
                    admissions: Admissions::new(&rendezvous.job, &roster, None),
                    roster,
                    listener,
                    connections: vec![(0, connection)],
                });
            }
            Ok(JoinReply::Refused(error)) => return Err(error.into()),
            Ok(JoinReply::Later(Some(running))) if running != size => {
                format!("it is in a job of {running} ranks, and this rank expects {size}")
            }
            Ok(JoinReply::Later(_)) => "it has not begun this rendezvous".into(),
            Ok(JoinReply::Roster(_)) => "it sent a roster of another size".into(),
            Err(error) => format!("it hung up: {error}"),
        };
        self.listening = Some((listener, member));
        Err(AttemptError::Transient(reason))
    }

    /// Connects to rank 0.
    async fn connect(&self) -> Result<Connection, AttemptError> {
        let rendezvous @ Rendezvous {
            meeting,
            secret,
            place: own,
            version,
            ..
        } = self.rendezvous;
        let (candidates, identity, place) = match meeting {
            Meeting::Address { hosts, port } => (
                rendezvous.addresses(hosts, *port).await?,
                None,
                rendezvous.place(),
            ),
            Meeting::Store { store, host } => {
                let key = rendezvous.address_key(&**store);
                let contact = rendezvous
                    .published_contact(&**store, &key, host.as_deref())
                    .await?;
                let candidates = contact.candidates(host_key(), Route::Best);
                (candidates, Some(contact.identity), contact.to_string())
            }
        };
        let credentials = Credentials {
            key: secret.key,
            rank: own.rank as u32,
            version: *version,
        };
        let dialled = net::dial(&candidates, credentials, identity).await;
        dialled.map_err(|error| rendezvous.explain(error, &place))
    }
}

/// Finding the meeting place.
impl Rendezvous {
    pub(super) fn place(&self) -> String {
        match &self.meeting {
            Meeting::Address { hosts, port } => {
                format!("port {port} of {}", text::list(hosts.iter().cloned()))
            }
            Meeting::Store { .. } => "the store, or the address in it,".into(),
        }
    }

    pub(super) fn time_left(&self, started: Duration) -> Duration {
        self.timeout.saturating_sub(clock::since(started))
    }

    pub(super) async fn addresses(
        &self,
        hosts: &[String],
        port: u16,
    ) -> Result<Vec<SockAddr>, AttemptError> {
        let mut ips = Vec::from_iter(self.exposure.only);
        for host in hosts.iter().filter(|_| self.exposure.only.is_none()) {
            ips.extend(resolve(host).await.map_err(|error| {
                let unknown = format!("the name {host:?} does not resolve: {error}");
                Limit::of(&error).map_or(AttemptError::Transient(unknown), |limit| {
                    self.at_limit(limit)
                })
            })?);
        }
        Ok(Vec::from_iter(
            ips.into_iter().map(|ip| SocketAddr::new(ip, port).into()),
        ))
    }

    pub(super) async fn published_contact(
        &self,
        store: &dyn Store,
        key: &str,
        host: Option<&str>,
    ) -> Result<Contact, AttemptError> {
        let published = store.get(key).await?;
        let Some(mut contact) = published.and_then(|bytes| net::decode::<Contact>(&bytes).ok())
        else {
            return Err(AttemptError::Transient(format!(
                "the store has no address for {}; if rank 0 has another launcher, set \
                 RALLIER_JOB_ID to the same value on every rank",
                self.job
            )));
        };
        if let Some(host) = host.filter(|_| contact.host != host_key()) {
            let addresses = resolve(host).await.unwrap_or_default();
            addresses
                .into_iter()
                .rev()
                .for_each(|ip| contact.prefer(ip));
        }
        Ok(contact)
    }

    fn at_limit(&self, limit: Limit) -> AttemptError {
        at_limit("rendezvous", limit)
            .blaming([self.place.rank])
            .into()
    }

    pub(super) fn explain(&self, error: DialError, place: &str) -> AttemptError {
        let Rendezvous {
            place: own,
            secret,
            version,
            ..
        } = self;
        match error {
            DialError::Secret => {
                let message = format!(
                    "rank 0 at {place} holds another secret: {}",
                    secret.advice()
                );
                Error::new(ErrorKind::Authentication, "rendezvous", message)
                    .blaming([0])
                    .into()
            }
            DialError::Version(theirs) => {
                super::listener::version_failure(own.rank, *version, theirs).into()
            }
            DialError::Encryption(cause) => cause.at_rendezvous(own.rank).into(),
            DialError::Io(error) if let Some(limit) = Limit::of(&error) => self.at_limit(limit),
            other => {
                AttemptError::Transient(format!("{place} was tried, with this result: {other}"))
            }
        }
    }
}
