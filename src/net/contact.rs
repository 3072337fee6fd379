//! Where a listener can be reached, and reaching it.

use super::exposure::{MAX_ADDRESSES, interfaces};
use super::{Connection, Credentials, Disagreement, handshake};
use crate::runtime::clock;
use crate::sys::{limits::Limit, random::Token};
use crate::text;
use futures::stream::{FuturesUnordered, StreamExt};
use serde::{Deserialize, Serialize};
use smol::{Timer, future};
use socket2::SockAddr;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{fmt, io};

/// How long an address has to answer before the next one is tried beside it.
const HEAD_START: Duration = Duration::from_millis(200);
/// How long all of a rank's addresses have to answer.
const DIAL_LIMIT: Duration = Duration::from_secs(10);

/// Where one listener is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Contact {
    /// What it answers to. It names its Unix socket too.
    pub identity: Token,
    pub host: u64,
    /// Zero in a job whose ranks are all in one process.
    pub port: u16,
    /// The likeliest first.
    pub addresses: Vec<IpAddr>,
    pub pinned: bool,
}

/// How to reach a contact.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Unix,
    Tcp,
    Best,
}

impl Contact {
    pub fn unix_address(identity: &Token) -> io::Result<SockAddr> {
        SockAddr::unix(format!("\0rallier-{:032x}", u128::from_le_bytes(*identity)))
    }

    /// Tries `address` first, because it is known to lead somewhere. The user's choice stands.
    pub fn prefer(&mut self, address: IpAddr) {
        if !address.is_loopback() && (!self.pinned || self.addresses.contains(&address)) {
            self.addresses.retain(|&other| other != address);
            self.addresses.insert(0, address);
        }
    }

    /// The addresses to try from the host `from`, in order.
    pub fn candidates(&self, from: u64, route: Route) -> Vec<SockAddr> {
        let local = self.host == from;
        let unix = Self::unix_address(&self.identity)
            .ok()
            .filter(|_| local && route != Route::Tcp);
        let mut ips = self.addresses.clone();
        ips.retain(|ip| route != Route::Unix && (local || !ip.is_loopback()));
        if !local && ips.len() > 1 {
            // Many hosts have a bridge with the same address. Its refusal would look like an exit.
            let own = interfaces();
            ips.retain(|&ip| own.iter().all(|each| each.ip() != ip));
        }
        ips.sort_by_key(|ip| !ip.is_loopback());
        let tcp = ips.into_iter().take(MAX_ADDRESSES);
        unix.into_iter()
            .chain(tcp.map(|ip| SocketAddr::new(ip, self.port).into()))
            .collect()
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ips = self.addresses.clone();
        if !ips.iter().all(IpAddr::is_loopback) {
            ips.retain(|ip| !ip.is_loopback());
        }
        let ips = text::list(ips.iter().map(IpAddr::to_string));
        write!(f, "port {} of {ips}", self.port)
    }
}

/// Why a dial failed.
#[derive(Debug)]
pub(crate) enum DialError {
    /// Something else listens there.
    WrongListener,
    Secret,
    Version(u32),
    Encryption(Disagreement),
    Io(io::Error),
}

impl DialError {
    pub fn into_io(self) -> std::io::Error {
        match self {
            Self::Io(error) => error,
            other => std::io::Error::other(other.to_string()),
        }
    }

    /// Whether the connection was refused: nobody listens, or a firewall says so.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused)
    }
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl fmt::Display for DialError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WrongListener => f.write_str("another program answers there"),
            Self::Secret => f.write_str("it holds another secret"),
            Self::Version(version) => write!(f, "it speaks protocol version {version}"),
            Self::Encryption(cause) => f.write_str(&cause.describe("this rank", "its peer")),
            Self::Io(error) => error.fmt(f),
        }
    }
}

/// Connects to the first of `candidates` that proves the key. On failure it tells of a listener
/// that refused the handshake, or else of the first candidate.
pub(crate) async fn dial(
    candidates: &[SockAddr],
    credentials: Credentials,
    expected: Option<Token>,
) -> Result<Connection, DialError> {
    let attempt = async |index: usize| {
        let connection = async {
            let mut connection = Connection::connect(&candidates[index]).await?;
            handshake::initiate(&mut connection, credentials, expected).await?;
            Ok(connection)
        };
        (index, connection.await)
    };
    let mut first_error = None;
    let race = async {
        let (mut running, mut untried) = (FuturesUnordered::new(), 0..candidates.len());
        let mut head_start = Timer::never();
        loop {
            let due = async {
                (&mut head_start).await;
                None
            };
            match future::or(running.next(), due).await {
                Some((
                    _,
                    outcome @ (Ok(_)
                    | Err(
                        DialError::Secret | DialError::Version(_) | DialError::Encryption(_),
                    )),
                )) => {
                    return Some(outcome);
                }
                Some((0, Err(error))) => first_error = Some(error),
                Some(_) => {}
                None => match untried.next() {
                    Some(index) => {
                        running.push(attempt(index));
                        // Where a local socket is slow, the listener is, and other ways would be too.
                        let at = candidates[index].as_socket();
                        let remote = at.is_some_and(|at| !at.ip().is_loopback());
                        head_start.set_after(if remote { HEAD_START } else { DIAL_LIMIT * 2 });
                    }
                    None if running.is_empty() => return None,
                    None => {}
                },
            }
        }
    };
    let outcome = clock::within(DIAL_LIMIT, race).await.flatten();
    outcome.unwrap_or_else(|| {
        let none = || io::Error::other("it offers no address that this host can use");
        let unreached = if candidates.is_empty() {
            none()
        } else {
            io::ErrorKind::TimedOut.into()
        };
        let error = first_error.unwrap_or(DialError::Io(unreached));
        Err(
            match (error, candidates.first().and_then(SockAddr::as_socket)) {
                (DialError::Io(error), Some(at)) if Limit::of(&error).is_none() => {
                    io::Error::new(error.kind(), format!("{at}: {error}")).into()
                }
                (error, _) => error,
            },
        )
    })
}
