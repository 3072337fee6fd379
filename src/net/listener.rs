//! Accepts connections, and passes on those that prove the key.

use super::{Contact, Exposure, Guest, Key, Stream, Token, handshake, host_key, random};
use crate::control::{self, clock, process::Private};
use crate::logging::warn;
use async_executor::Task;
use async_io::{Async, Timer};
use socket2::{SockAddr, Socket, Type};
use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The most connections of one socket that have not proved the key yet. The oldest makes way.
const MAX_UNPROVED: usize = 64;
/// A connection is safe from that for this long, which is enough for an honest one.
const FAIR_CHANCE: Duration = Duration::from_millis(100);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

/// A TCP port and a Unix socket. Dropping it closes both.
pub(crate) struct Listener {
    pub contact: Contact,
    /// Those who proved the key.
    pub guests: async_channel::Receiver<Guest>,
    wrong_secrets: Arc<AtomicUsize>,
    accepting: Vec<Task<()>>,
}

impl Listener {
    /// Listens on `port`, or else on any that `exposure` allows. `key` is given the identity.
    pub fn open(
        exposure: &Exposure,
        port: Option<u16>,
        key: impl FnOnce(&Token) -> Key,
    ) -> io::Result<Self> {
        let identity = random()?;
        let ports = port
            .map(|port| port..=port)
            .or(exposure.ports.clone())
            .unwrap_or(0..=0);
        let taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let mut attempts = ports.map(|port| bind_tcp(exposure.only, port));
        let tcp = attempts.find(|attempt| !attempt.as_ref().is_err_and(taken));
        let tcp = tcp.unwrap_or(Err(io::ErrorKind::AddrInUse.into()))?;
        let port = tcp
            .local_addr()?
            .as_socket()
            .map_or(0, |address| address.port());
        let unix = bind(&Contact::unix_address(&identity)?)?;

        let (sender, guests) = async_channel::unbounded();
        let wrong_secrets = Arc::new(AtomicUsize::new(0));
        let gate = Gate {
            key: key(&identity),
            identity,
            sender,
            wrong_secrets: wrong_secrets.clone(),
        };
        let accept = |socket: Socket| {
            let guarded = (Private::new(socket.as_fd()), Async::new(socket)?);
            let gate = gate.clone();
            Ok(control::spawn(async move {
                let guarded = guarded;
                gate.accept(&guarded.1).await;
            }))
        };
        let accepting = [tcp, unix]
            .into_iter()
            .map(accept)
            .collect::<io::Result<_>>()?;
        let Exposure {
            addresses, pinned, ..
        } = exposure.clone();
        let contact = Contact {
            identity,
            host: host_key(),
            port,
            addresses,
            pinned,
        };
        Ok(Self {
            contact,
            guests,
            wrong_secrets,
            accepting,
        })
    }

    /// How many connections have failed to prove the key.
    pub fn wrong_secrets(&self) -> usize {
        self.wrong_secrets.load(Relaxed)
    }

    /// Returns once the port is free again.
    pub async fn close(self) {
        for task in self.accepting {
            task.cancel().await;
        }
    }
}

fn bind_tcp(only: Option<IpAddr>, port: u16) -> io::Result<Socket> {
    let at = |ip: IpAddr| bind(&SocketAddr::new(ip, port).into());
    match only.map_or_else(|| at(Ipv6Addr::UNSPECIFIED.into()), at) {
        Err(error) if only.is_none() && error.kind() != io::ErrorKind::AddrInUse => {
            at(Ipv4Addr::UNSPECIFIED.into())
        }
        bound => bound,
    }
}

fn bind(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(address)?;
    socket.listen(i32::MAX)?;
    Ok(socket)
}

#[derive(Clone)]
struct Gate {
    key: Key,
    identity: Token,
    sender: async_channel::Sender<Guest>,
    wrong_secrets: Arc<AtomicUsize>,
}

impl Gate {
    async fn accept(&self, socket: &Async<Socket>) {
        let mut unproved: VecDeque<(Instant, Task<()>)> = VecDeque::new();
        loop {
            let accepted = socket.read_with(Socket::accept).await;
            let Ok(stream) = accepted.and_then(|(socket, _)| Stream::new(socket)) else {
                // Most likely out of descriptors.
                unproved.pop_front();
                Timer::after(FAIR_CHANCE).await;
                continue;
            };
            loop {
                unproved.retain(|(_, task)| !task.is_finished());
                match unproved.front().filter(|_| unproved.len() >= MAX_UNPROVED) {
                    Some((since, _)) if since.elapsed() > FAIR_CHANCE => drop(unproved.pop_front()),
                    Some(_) => drop(Timer::after(FAIR_CHANCE / 20).await),
                    None => break,
                }
            }
            unproved.push_back((Instant::now(), control::spawn(self.clone().admit(stream))));
            futures_lite::future::yield_now().await;
        }
    }

    async fn admit(self, stream: Stream) {
        let from = stream
            .addresses()
            .map_or("this host".into(), |(_, peer)| peer.to_string());
        let handshake = handshake::challenge(stream, self.key, self.identity);
        match clock::within(HANDSHAKE_LIMIT, handshake).await {
            Some(Ok(guest)) => drop(self.sender.try_send(guest)),
            Some(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                let is_first = self.wrong_secrets.fetch_add(1, Relaxed) == 0;
                if is_first {
                    warn!(
                        "refused a connection from {from}, which does not hold this job's secret"
                    );
                }
            }
            _ => {}
        }
    }
}
