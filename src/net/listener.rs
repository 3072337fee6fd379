//! Accepts connections, and passes on those that prove the key.

use super::{Connection, Contact, Exposure, Inbound, Key, handshake};
use crate::logging::warn;
use crate::runtime::{clock, control};
use crate::sys::random::{Token, random};
use crate::sys::{descriptors, host::host_key, limits::Limit, process::Private};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smol::Task;
use smol::future;
use smol::{Async, Timer};
use socket2::{SockAddr, Socket, Type};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

/// The most connections of one listener that have not proved the key yet. The oldest makes way.
const MAX_UNAUTHENTICATED: u64 = 64;
/// A silent connection is safe from that for this long: an honest one speaks at once.
const SILENT_GRACE: Duration = Duration::from_millis(50);
/// One that has begun the handshake is safe for longer, since its host may be busy.
const HANDSHAKE_GRACE: Duration = Duration::from_secs(2);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// A process that can accept nothing for this long is not just short of descriptors for a moment.
const STARVED_AFTER: Duration = Duration::from_millis(300);
/// How often the kernel is asked for a port that is free on each of several addresses.
const FREE_PORT_TRIES: usize = 16;

/// A TCP port and a Unix socket. Dropping it closes both.
pub(crate) struct Listener {
    pub contact: Contact,
    /// Those who proved the key.
    pub inbound: smol::channel::Receiver<Inbound>,
    wrong_secrets: Arc<AtomicUsize>,
    is_starved: Arc<AtomicBool>,
    accepting: Task<()>,
}

impl Listener {
    /// Listens on `port`, or else on any that `exposure` allows.
    pub fn open(exposure: &Exposure, port: Option<u16>, key: Key) -> io::Result<Self> {
        let identity = random()?;
        // A given port is where ranks meet, by whichever address they were told.
        let ips = match exposure.only.is_some() || exposure.pinned && port.is_none() {
            true => &exposure.addresses[..],
            false => &[],
        };
        let ports = port.map(|port| port..=port).or(exposure.ports.clone());
        let ports = ports.map_or(vec![0; FREE_PORT_TRIES], Iterator::collect);
        let taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let mut attempts = ports.into_iter().map(|port| bind_tcp(ips, port));
        let bound = attempts.find(|attempt| !attempt.as_ref().is_err_and(taken));
        let (mut sockets, port) = bound.unwrap_or(Err(io::ErrorKind::AddrInUse.into()))?;
        sockets.push(bind(&Contact::unix_address(&identity)?)?);

        let (sender, inbound) = smol::channel::unbounded();
        let wrong_secrets = Arc::new(AtomicUsize::new(0));
        let is_starved = Arc::new(AtomicBool::new(false));
        descriptors::keep_reserve();
        let acceptor = Acceptor {
            is_starved: is_starved.clone(),
            key,
            identity,
            sender,
            wrong_secrets: wrong_secrets.clone(),
        };
        let guard = |socket: Socket| Ok((Private::new(socket.as_fd()), Async::new(socket)?));
        let sockets = sockets.into_iter().map(guard).collect::<io::Result<_>>()?;
        let accepting = control::spawn(acceptor.accept(sockets));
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
            inbound,
            wrong_secrets,
            is_starved,
            accepting,
        })
    }

    /// One that only this process can reach. It has no port.
    pub(super) fn local() -> io::Result<Self> {
        let (identity, (sender, inbound)) = (random()?, smol::channel::unbounded());
        let registration = super::local::Registration::new(identity, sender);
        let contact = Contact {
            identity,
            host: host_key(),
            port: 0,
            addresses: Vec::new(),
            pinned: false,
        };
        Ok(Self {
            contact,
            inbound,
            wrong_secrets: Arc::default(),
            is_starved: Arc::default(),
            accepting: control::spawn(async move {
                let _registration = registration;
                future::pending().await
            }),
        })
    }

    /// How many connections have failed to prove the key.
    pub fn wrong_secrets(&self) -> usize {
        self.wrong_secrets.load(Relaxed)
    }

    /// Whether callers have been waiting for a while, because this process has no descriptor left.
    pub fn is_starved(&self) -> bool {
        self.is_starved.load(Relaxed)
    }

    /// Returns once the port is free again.
    pub async fn close(self) {
        self.accepting.cancel().await;
    }
}

/// Listens on one port of each of `ips`, or with none, of every address. Port 0 is any.
fn bind_tcp(ips: &[IpAddr], mut port: u16) -> io::Result<(Vec<Socket>, u16)> {
    let everywhere = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let (mut sockets, mut problem) = (Vec::new(), None);
    for &ip in if ips.is_empty() { &everywhere } else { ips } {
        match bind(&SocketAddr::new(ip, port).into()) {
            Ok(socket) => {
                port = socket.local_addr()?.as_socket().map_or(0, |at| at.port());
                sockets.push(socket);
                // An IPv6 socket on every address takes IPv4 too.
                if ip.is_unspecified() {
                    break;
                }
            }
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            // The host may lack IPv6, or an address may not be usable yet.
            Err(error) => problem = Some(error),
        }
    }
    match problem {
        Some(error) if sockets.is_empty() => Err(error),
        _ => Ok((sockets, port)),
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
struct Acceptor {
    key: Key,
    identity: Token,
    sender: smol::channel::Sender<Inbound>,
    wrong_secrets: Arc<AtomicUsize>,
    is_starved: Arc<AtomicBool>,
}

struct Unauthenticated {
    since: Instant,
    is_dialler: Arc<AtomicBool>,
    handshake: Task<()>,
}

impl Unauthenticated {
    fn is_past_its_grace(&self) -> bool {
        let is_dialler = self.is_dialler.load(Relaxed);
        self.since.elapsed()
            > if is_dialler {
                HANDSHAKE_GRACE
            } else {
                SILENT_GRACE
            }
    }
}

fn has_caller(socket: &Socket) -> bool {
    let mut watched = [PollFd::new(socket, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())) != Ok(0)
}

/// The next connection to any of `sockets`, which take turns.
async fn next(sockets: &mut [(Private, Async<Socket>)]) -> io::Result<Connection> {
    sockets.rotate_left(1);
    let accepted = future::poll_fn(|cx| {
        for (_, socket) in &*sockets {
            loop {
                match socket.get_ref().accept() {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    // The kernel looks for a free descriptor before it looks for a caller.
                    Err(_) if !has_caller(socket.get_ref()) => {}
                    accepted => return Poll::Ready(accepted),
                }
                if socket.poll_readable(cx)?.is_pending() {
                    break;
                }
            }
        }
        Poll::Pending
    });
    Connection::new(accepted.await?.0)
}

impl Acceptor {
    async fn accept(self, mut sockets: Vec<(Private, Async<Socket>)>) {
        let room = (descriptors::limit() / 16).clamp(2, MAX_UNAUTHENTICATED) as usize;
        let (mut unauthenticated, mut full_since) = (Vec::<Unauthenticated>::new(), None);
        loop {
            let connection = match next(&mut sockets).await {
                Ok(connection) => connection,
                Err(error) => {
                    let is_full = Limit::of(&error) == Some(Limit::Descriptors);
                    if is_full && descriptors::free_reserve() {
                        continue;
                    }
                    unauthenticated
                        .retain(|each| !each.handshake.is_finished() && !each.is_past_its_grace());
                    if is_full && unauthenticated.is_empty() {
                        let since = *full_since.get_or_insert_with(clock::now);
                        self.is_starved
                            .store(clock::since(since) >= STARVED_AFTER, Relaxed);
                    }
                    Timer::after(SILENT_GRACE).await;
                    continue;
                }
            };
            full_since = None;
            self.is_starved.store(false, Relaxed);
            descriptors::keep_reserve();
            loop {
                unauthenticated.retain(|each| !each.handshake.is_finished());
                if unauthenticated.len() < room {
                    break;
                }
                match unauthenticated
                    .iter()
                    .position(Unauthenticated::is_past_its_grace)
                {
                    Some(oldest) => drop(unauthenticated.remove(oldest)),
                    None => drop(Timer::after(SILENT_GRACE / 10).await),
                }
            }
            let is_dialler = Arc::new(AtomicBool::new(false));
            let handshake = self.clone().authenticate(connection, is_dialler.clone());
            unauthenticated.push(Unauthenticated {
                since: Instant::now(),
                is_dialler,
                handshake: control::spawn(async {
                    clock::within(HANDSHAKE_LIMIT, handshake).await;
                }),
            });
            future::yield_now().await;
        }
    }

    async fn authenticate(self, connection: Connection, is_dialler: Arc<AtomicBool>) {
        if !handshake::is_dialler(&connection).await {
            return;
        }
        is_dialler.store(true, Relaxed);
        let from = connection
            .addresses()
            .map_or("this host".into(), |(_, peer)| peer.to_string());
        match handshake::accept(connection, self.key, self.identity).await {
            Ok(dialler) => drop(self.sender.try_send(dialler)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let is_first = self.wrong_secrets.fetch_add(1, Relaxed) == 0;
                if is_first {
                    warn!(
                        "refused a connection from {from}, which does not hold this job's secret; \
                         if it is a rank, set RALLIER_SECRET to the same value on every rank"
                    );
                }
            }
            Err(_) => {}
        }
    }
}
