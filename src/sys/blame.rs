//! How ranks tell the launcher whose fault a failure is.
//!
//! The first process to exit is often not the cause: a rank that raised an error may still be
//! unwinding when a neighbour has noticed and quit, and a frozen rank never exits at all.

use super::random::{random, random_text};
use std::io;
use std::net::{IpAddr, Shutdown, TcpListener};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// Holds `PORT:TOKEN`. Any process can send to the socket, but only ranks know the token.
pub(crate) const VARIABLE: &str = "RALLIER_LAUNCHER";

/// Below the ports that Linux gives to outgoing connections, so that none of those can take the
/// port before rank 0 listens on it.
const PORTS: Range<u16> = 10_000..20_000;

/// `reporter` got an error that names `culprit`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blame {
    pub reporter: usize,
    pub culprit: usize,
    pub at: Instant,
}

/// Tells the launcher, if there is one, that a gang failed because of the process with this `RANK`.
pub(crate) fn report_blame(culprit: usize) {
    let send = || {
        let (address, rank) = (std::env::var(VARIABLE).ok()?, std::env::var("RANK").ok()?);
        let (port, token) = address.split_once(':')?;
        let socket = UnixDatagram::unbound().ok()?;
        // The launcher's queue is short, and fills when many ranks fail at once.
        socket
            .set_write_timeout(Some(Duration::from_millis(20)))
            .ok()?;
        let message = format!("{token} {rank} {culprit}");
        let launcher = socket_address(port.parse().ok()?).ok()?;
        socket.send_to_addr(message.as_bytes(), &launcher).ok()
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

    pub fn address(&self) -> String {
        format!("{}:{}", self.port, self.token)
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
        let ranks = str::from_utf8(message).ok()?.strip_prefix(&self.token)?;
        let (reporter, culprit) = ranks.trim().split_once(' ')?;
        Some(Blame {
            reporter: reporter.parse().ok()?,
            culprit: culprit.parse().ok()?,
            at: Instant::now(),
        })
    }

    pub fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        let _ = self.socket.shutdown(Shutdown::Read);
    }
}
