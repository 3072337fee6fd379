//! The side of every rank but 0.

use super::{
    CARD, JoinReply, JoinRequest, Joined, Meeting, Rendezvous, failure, key_exchange, resolve,
};
use crate::logging::warn;
use crate::net::{
    self, Connection, Contact, Credentials, DialError, Key, Listener, Member, Roster, Route,
};
use crate::runtime::clock;
use crate::sys::{host::host_key, random::Token};
use crate::{Error, ErrorKind, Result, Store, text};
use smol::Timer;
use socket2::SockAddr;
use std::net::SocketAddr;
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// Rank 0 answers when an applicant's patience ends. This is how late it may be.
const ANSWER_MARGIN: Duration = Duration::from_secs(3);
const WARN_AFTER: Duration = Duration::from_secs(20);

/// Why an attempt came to nothing.
enum AttemptError {
    /// Rank 0 may not be there yet.
    Passing(String),
    Silence,
    Final(Error),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

pub(super) async fn apply(rendezvous: &Rendezvous, started: Duration) -> Result<Joined> {
    let mut applicant = Client::new(rendezvous, started);
    let (mut pause, mut warned) = (FIRST_PAUSE, false);
    let mut reason = format!("{} does not answer", applicant.place());
    loop {
        reason = match applicant.attempt().await {
            Ok(joined) => return Ok(joined),
            Err(AttemptError::Final(error)) => return Err(error),
            Err(AttemptError::Passing(reason)) => reason,
            // The last attempt has little time, so an earlier one says more.
            Err(AttemptError::Silence) => reason,
        };
        let waited = clock::since(started);
        if waited >= rendezvous.timeout {
            let time = text::seconds(rendezvous.timeout);
            let message = format!("rank 0 did not appear in {time}: {reason}");
            return Err(failure(message).blaming([0]));
        }
        if waited >= WARN_AFTER && !std::mem::replace(&mut warned, true) {
            warn!(
                "rank {} is still waiting for rank 0: {reason}",
                rendezvous.place.rank
            );
        }
        Timer::after(pause).await;
        pause = LONGEST_PAUSE.min(pause * 3 / 2);
    }
}

/// Applies as rank 0, wherever the other ranks would. Another rank 0 answers with a refusal.
/// `own_door` lets this rank's door know its own knock.
pub(super) async fn find_rival(rendezvous: &Rendezvous, own_door: Token) -> Option<Error> {
    let applicant = Client::new(rendezvous, clock::now());
    let (connection, _) = applicant.knock().await.ok()?;
    let nowhere = Contact {
        identity: own_door,
        host: 0,
        port: 0,
        addresses: Vec::new(),
        pinned: false,
    };
    let application = JoinRequest {
        size: rendezvous.place.size,
        member: Member::this_process(nowhere, Vec::new(), Duration::ZERO),
        patience: Duration::MAX,
    };
    connection.send(&application).await.ok()?;
    match connection.recv().await.ok()? {
        JoinReply::Refused(error) => Some(error),
        _ => None,
    }
}

struct Client<'a> {
    rendezvous: &'a Rendezvous,
    started: Duration,
    listening: Option<(Key, Listener, Member)>,
}

impl<'a> Client<'a> {
    fn new(rendezvous: &'a Rendezvous, started: Duration) -> Self {
        Self {
            rendezvous,
            started,
            listening: None,
        }
    }

    fn place(&self) -> String {
        match &self.rendezvous.meeting {
            Meeting::Address { host, port } => format!("port {port} of {host}"),
            Meeting::Store { .. } => "the store, or the address in it,".into(),
        }
    }

    fn patience(&self) -> Duration {
        self.rendezvous
            .timeout
            .saturating_sub(clock::since(self.started))
    }

    /// Applies once.
    async fn attempt(&mut self) -> Result<Joined, AttemptError> {
        let knocked = clock::within(self.patience().max(LONGEST_PAUSE), self.knock()).await;
        let (connection, key) = knocked.ok_or(AttemptError::Silence)??;
        let rendezvous = self.rendezvous;
        let (listener, mut member) = match self.listening.take() {
            Some((old, listener, member)) if old == key => (listener, member),
            _ => rendezvous.listen(key)?,
        };
        let route = connection.addresses();
        if let Some((own, _)) = route {
            member.contact.prefer(own);
        }
        let (size, patience) = (rendezvous.place.size, self.patience());
        let application = JoinRequest {
            size,
            member: member.clone(),
            patience,
        };
        let exchange = async {
            connection.send(&application).await?;
            connection.recv::<JoinReply>().await
        };
        let answer = clock::within(patience.saturating_add(ANSWER_MARGIN), exchange).await;
        let reason =
            match answer.ok_or_else(|| AttemptError::Passing("it has stopped answering".into()))? {
                Ok(JoinReply::Roster(mut roster)) if roster.len() == size => {
                    // The way to rank 0 is the best guess for the other ranks of its host.
                    let masters_host = roster[0].contact.host;
                    for member in roster
                        .iter_mut()
                        .filter(|each| each.contact.host == masters_host)
                    {
                        route
                            .iter()
                            .for_each(|&(_, master)| member.contact.prefer(master));
                    }
                    return Ok(Joined {
                        roster: Roster::new(rendezvous.place.rank, roster, key),
                        listener,
                        connections: vec![(0, connection)],
                        meeting_listener: None,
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
        self.listening = Some((key, listener, member));
        Err(AttemptError::Passing(reason))
    }

    /// Connects to the door, and returns the key that opened it.
    async fn knock(&self) -> Result<(Connection, Key), AttemptError> {
        let Rendezvous {
            meeting,
            secret,
            exposure,
            ..
        } = self.rendezvous;
        match meeting {
            Meeting::Address { host, port } => {
                let place = self.place();
                let ips = match exposure.only {
                    Some(loopback) => vec![loopback],
                    None => resolve(host).await.map_err(|error| {
                        AttemptError::Passing(format!(
                            "the name {host:?} does not resolve: {error}"
                        ))
                    })?,
                };
                let at = ips
                    .into_iter()
                    .map(|ip| SockAddr::from(SocketAddr::new(ip, *port)));
                let candidates: Vec<_> = at.collect();
                let dialled = net::dial(&candidates, self.credentials(secret.key), None).await;
                Ok((
                    dialled.map_err(|error| self.setback(error, &place))?,
                    secret.key,
                ))
            }
            Meeting::Store { store, host } => self.knock_by_card(&**store, host.as_deref()).await,
        }
    }

    async fn knock_by_card(
        &self,
        store: &dyn Store,
        host: Option<&str>,
    ) -> Result<(Connection, Key), AttemptError> {
        let passing = |reason: &str| AttemptError::Passing(reason.into());
        let card = store
            .get(CARD)
            .await?
            .and_then(|bytes| net::decode(&bytes).ok());
        let (mut door, shares_key): (Contact, bool) =
            card.ok_or_else(|| passing("its address is not in the store"))?;
        let here = host_key();
        if let Some(host) = host.filter(|_| door.host != here) {
            let addresses = resolve(host).await.unwrap_or_default();
            addresses.into_iter().rev().for_each(|ip| door.prefer(ip));
        }
        let candidates = door.candidates(here, Route::Best);
        let dial = |key| net::dial(&candidates, self.credentials(key), Some(door.identity));
        let secret = &self.rendezvous.secret;
        let mut key = secret.key.derive(&door.identity);
        let mut dialled = dial(key).await;
        let may_ask = shares_key && secret.file.is_some() && store.may_carry_secret();
        if may_ask && matches!(dialled, Err(DialError::Secret)) {
            let [wanted, given] = key_exchange(&door.identity);
            store.set(&wanted, b"1").await?;
            let bytes = store
                .get(&given)
                .await?
                .and_then(|bytes| bytes.try_into().ok());
            key = Key(bytes.ok_or_else(|| passing("it has not put the job's key in the store"))?);
            super::warn_of_open_store();
            dialled = dial(key).await;
        }
        let place = door.to_string();
        Ok((dialled.map_err(|error| self.setback(error, &place))?, key))
    }

    fn credentials(&self, key: Key) -> Credentials {
        let Rendezvous { place, version, .. } = *self.rendezvous;
        Credentials {
            key,
            rank: place.rank as u32,
            version,
        }
    }

    fn setback(&self, error: DialError, place: &str) -> AttemptError {
        let Rendezvous {
            place: own,
            secret,
            version,
            ..
        } = self.rendezvous;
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
            other => AttemptError::Passing(format!("{place} was tried, with this result: {other}")),
        }
    }
}
