//! How ranks tell the launcher whose fault a failure is.
//!
//! The first process to exit is often not the cause: a rank that raised an error may still be
//! unwinding when a neighbour has noticed and quit, and a frozen rank never exits at all.

use super::random::{digest, random, random_text};
use serde::{Deserialize, Serialize};
use std::io;
use std::net::{IpAddr, Shutdown, TcpListener};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// Holds `PORT:TOKEN:INDEX`. Any process can send to the socket, but only ranks know the token.
pub(crate) const VARIABLE: &str = "RALLIER_LAUNCHER";

/// Below the ports that Linux gives to outgoing connections, so that none of those can take the
/// port before rank 0 listens on it.
const PORTS: Range<u16> = 10_000..20_000;

/// `reporter` got an error that names `culprit`, or has given it up. Both are indices of a [`Slot`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blame {
    pub reporter: usize,
    pub culprit: usize,
    pub verdict: Verdict,
    pub at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    /// The culprit made a gang fail.
    Failed,
    /// It may be running, but nobody waits for it any more.
    Removed,
    /// The others have made a working gang without it.
    LeftBehind,
    /// The reporter has got over its errors so far.
    Recovered,
    /// The reporter is a newcomer, and has been let in.
    Joined,
    /// The reporter has met the job's other first ranks.
    Met,
}

/// Which of a launcher's processes this is. Unlike `RANK`, the index counts servers and clients
/// together, and each replacement has a new one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Slot {
    /// Names the launcher, without giving its token away.
    pub launcher: u64,
    index: usize,
}

/// The port, the token and the slot in a value of [`VARIABLE`].
pub(crate) fn parse_variable(value: &str) -> Option<(u16, &str, Slot)> {
    let (port, rest) = value.split_once(':')?;
    let (token, index) = rest.split_once(':')?;
    let slot = Slot {
        launcher: digest(&[token.as_bytes()]),
        index: index.parse().ok()?,
    };
    Some((port.parse().ok()?, token, slot))
}

pub(crate) fn own_slot() -> Option<Slot> {
    Some(parse_variable(&std::env::var(VARIABLE).ok()?)?.2)
}

/// Tells this process's launcher, if it also started `culprit`.
pub(crate) fn report_blame(culprit: Option<Slot>, verdict: Verdict) {
    let send = || {
        let variable = std::env::var(VARIABLE).ok()?;
        let (port, token, own) = parse_variable(&variable)?;
        let culprit = culprit.filter(|culprit| culprit.launcher == own.launcher)?;
        let socket = UnixDatagram::unbound().ok()?;
        // The launcher's queue is short, and fills when many ranks fail at once.
        socket
            .set_write_timeout(Some(Duration::from_millis(20)))
            .ok()?;
        let message = postcard::to_stdvec(&(token, own.index, culprit.index, verdict)).ok()?;
        socket
            .send_to_addr(&message, &socket_address(port).ok()?)
            .ok()
    };
    send();
}

fn socket_address(port: u16) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("rallier-launcher-{port}"))
}

/// The launcher's end. Its name also keeps other launchers off the job's port.
pub(crate) struct Inbox {
    socket: UnixDatagram,
    port: u16,
    token: String,
    closed: AtomicBool,
}

impl Inbox {
    pub fn on_free_port(host: IpAddr) -> io::Result<Self> {
        let start = PORTS.start + (u128::from_le_bytes(random()?) % PORTS.len() as u128) as u16;
        for port in (start..PORTS.end).chain(PORTS.start..start) {
            let claim = UnixDatagram::bind_addr(&socket_address(port)?);
            match claim.and_then(|socket| TcpListener::bind((host, port)).map(|_| socket)) {
                Ok(socket) => {
                    let token = random_text()?;
                    return Ok(Self {
                        socket,
                        port,
                        token,
                        closed: AtomicBool::new(false),
                    });
                }
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other(format!("all of {PORTS:?} are in use")))
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The value of [`VARIABLE`] for the process with this index.
    pub fn variable(&self, index: usize) -> String {
        format!("{}:{}:{index}", self.port, self.token)
    }

    /// Waits for the next report. `None` once the inbox is closed and empty.
    pub fn receive(&self) -> Option<Blame> {
        let mut message = [0; 128];
        loop {
            let length = match self.socket.recv(&mut message) {
                Ok(0) if self.closed.load(Ordering::SeqCst) => return None,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received.ok()?,
            };
            if let Some(blame) = self.parse(&message[..length]) {
                return Some(blame);
            }
        }
    }

    fn parse(&self, message: &[u8]) -> Option<Blame> {
        let (token, reporter, culprit, verdict): (&str, _, _, _) =
            postcard::from_bytes(message).ok()?;
        (token == self.token).then(|| Blame {
            reporter,
            culprit,
            verdict,
            at: Instant::now(),
        })
    }

    pub fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        let _ = self.socket.shutdown(Shutdown::Read);
    }
}
