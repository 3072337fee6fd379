//! A connected socket that carries control frames: a length, then postcard. It may be encrypted.

use super::tls::{RECORD, Session};
use crate::sys::{lock, process::Private};
use serde::{Serialize, de::DeserializeOwned};
use smol::Async;
use smol::io::AsyncReadExt;
use socket2::{SockAddr, Socket, TcpKeepalive, Type};
use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// The longest frame: a roster of the most ranks fits, each with hundreds of cores.
const MAX_FRAME: usize = 128 << 20;
const KEEPALIVE: Duration = Duration::from_secs(30);

pub(crate) struct Connection {
    _private: Private,
    socket: Async<Socket>,
    /// Whether both ends see the same endpoints, so that no proxy or NAT stands between them.
    pub is_direct: bool,
    /// The kernel reports a reset only once. After a write has had it, a read sees a plain end.
    write_failed: AtomicBool,
    tls: Option<Box<Mutex<Tls>>>,
}

struct Tls {
    session: Session,
    /// The bytes of text whose records the kernel has not wholly taken.
    unreported: usize,
}

/// `value` as a frame.
pub(crate) fn frame(value: &impl Serialize) -> Vec<u8> {
    // Our own types always serialise; an empty frame would only be refused.
    let mut bytes = postcard::to_extend(value, vec![0; 4]).unwrap_or_else(|_| vec![0; 4]);
    let length = (bytes.len() - 4) as u32;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes
}

/// Reads the body of a frame.
pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// Reads and decrypts one record, and not a byte more.
fn read_record(mut socket: &Socket, session: &mut Session) -> io::Result<()> {
    while let missing @ 1.. = session.missing() {
        if session.incoming.fill(missing, |room| socket.read(room))? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    session.decrypt(&mut []).map(drop)
}

impl Connection {
    pub fn new(socket: Socket) -> io::Result<Self> {
        // This fails on a Unix socket, which does not need it.
        let _ = socket.set_tcp_nodelay(true);
        Ok(Self {
            _private: Private::new(socket.as_fd()),
            socket: Async::new(socket)?,
            is_direct: false,
            write_failed: AtomicBool::new(false),
            tls: None,
        })
    }

    pub async fn connect(address: &SockAddr) -> io::Result<Self> {
        let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
        match socket.connect(address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let connection = Self::new(socket)?;
        connection.socket.writable().await?;
        let socket = connection.socket.get_ref();
        if let Some(error) = socket.take_error()? {
            return Err(error);
        }
        // Dialling a local port on which nobody listens can connect a socket to itself.
        if address.as_socket().is_some() && socket.local_addr()? == *address {
            socket.set_linger(Some(Duration::ZERO))?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(connection)
    }

    /// This end's address and port, and the peer's, unless it is a Unix socket.
    pub fn endpoints(&self) -> Option<[(IpAddr, u16); 2]> {
        let endpoint = |address: io::Result<SockAddr>| {
            let address = address.ok()?.as_socket()?;
            Some((address.ip().to_canonical(), address.port()))
        };
        let socket = self.socket.get_ref();
        Some([
            endpoint(socket.local_addr())?,
            endpoint(socket.peer_addr())?,
        ])
    }

    /// [`Self::endpoints`], without the ports.
    pub fn addresses(&self) -> Option<(IpAddr, IpAddr)> {
        self.endpoints().map(|[own, peer]| (own.0, peer.0))
    }

    /// Whether this end sees the connection go to another host.
    pub fn crosses_hosts(&self) -> bool {
        (self.addresses()).is_some_and(|(own, peer)| own != peer && !peer.is_loopback())
    }

    /// Keeps firewalls from forgetting a connection that carries nothing.
    pub fn keep_alive(&self) {
        let probes = TcpKeepalive::new().with_time(KEEPALIVE);
        let _ = self.socket.get_ref().set_tcp_keepalive(&probes);
    }

    /// Whether `error`, from a read, shows that the peer's own kernel closed the connection in
    /// order. A proxy would turn a reset on its far side into such a close.
    pub fn was_closed_by_peer(&self, error: &io::Error) -> bool {
        error.kind() == io::ErrorKind::UnexpectedEof
            && self.is_direct
            && !self.write_failed.load(Relaxed)
    }

    /// Shakes hands for `session`, which carries all that follows.
    pub(super) async fn encrypt(&mut self, mut session: Session) -> io::Result<()> {
        loop {
            self.write(session.outgoing.filled()).await?;
            session.outgoing.consume(usize::MAX);
            if !session.is_handshaking() {
                let unreported = 0;
                self.tls = Some(Box::new(Mutex::new(Tls {
                    session,
                    unreported,
                })));
                return Ok(());
            }
            (self
                .socket
                .read_with(|socket| read_record(socket, &mut session)))
            .await?;
        }
    }

    /// So that the peer does not take the end for this process's exit.
    pub fn reset_when_dropped(&self) {
        let _ = self.socket.get_ref().set_linger(Some(Duration::ZERO));
    }

    /// Makes sure that nothing more is sent.
    pub(super) fn stop_sending(&self) {
        let _ = self.socket.get_ref().shutdown(std::net::Shutdown::Write);
    }

    /// How many of `bytes` the kernel has taken. The next call must begin with the rest of them.
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &self.tls else {
            return self.try_write_raw(bytes);
        };
        let Tls {
            session,
            unreported,
        } = &mut *lock(tls);
        if *unreported == 0 {
            session.encrypt(&bytes[..bytes.len().min(RECORD)])?;
            *unreported = bytes.len().min(RECORD);
        }
        while !session.outgoing.is_empty() {
            let written = self.try_write_raw(session.outgoing.filled())?;
            session.outgoing.consume(written);
        }
        // A write that was given up is owed by the next, which may be shorter.
        let reported = bytes.len().min(*unreported);
        *unreported -= reported;
        Ok(reported)
    }

    fn try_write_raw(&self, bytes: &[u8]) -> io::Result<usize> {
        let written = self
            .socket
            .get_ref()
            .send_with_flags(bytes, libc::MSG_NOSIGNAL);
        written.inspect_err(|error| {
            self.write_failed
                .fetch_or(error.kind() != io::ErrorKind::WouldBlock, Relaxed);
        })
    }

    pub async fn writable(&self) -> io::Result<()> {
        self.socket.writable().await
    }

    pub async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.socket.write_with(|_| self.try_write(bytes)).await?..];
        }
        Ok(())
    }

    async fn read_exact(&self, mut into: &mut [u8]) -> io::Result<()> {
        let Some(tls) = &self.tls else {
            return (&self.socket).read_exact(into).await;
        };
        let read = |socket: &Socket| loop {
            let session = &mut lock(tls).session;
            let count = session.plain.pop(into);
            into = &mut std::mem::take(&mut into)[count..];
            if into.is_empty() {
                return Ok(());
            }
            read_record(socket, session)?;
        };
        self.socket.read_with(read).await
    }

    pub async fn read<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).await?;
        Ok(bytes)
    }

    pub async fn send(&self, value: &(impl Serialize + Sync)) -> io::Result<()> {
        self.write(&frame(value)).await
    }

    /// Reads one frame and not a byte more, so a backend can take the socket over afterwards.
    pub async fn recv<T: DeserializeOwned>(&self) -> io::Result<T> {
        let length = u32::from_le_bytes(self.read().await?) as usize;
        if length > MAX_FRAME {
            let message = format!("a frame of {length} bytes is over the limit of {MAX_FRAME}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        // The buffer grows with what arrives, not with what is announced.
        let mut body = Vec::new();
        while body.len() < length {
            let filled = body.len();
            body.resize(length.min(2 * filled + (64 << 10)), 0);
            self.read_exact(&mut body[filled..]).await?;
        }
        decode(&body)
    }

    /// Whether the peer has closed its end, with nothing left to read.
    pub fn has_ended(&self) -> bool {
        let peeked = self
            .socket
            .get_ref()
            .peek(&mut [std::mem::MaybeUninit::uninit()]);
        peeked.map_or_else(
            |error| error.kind() != io::ErrorKind::WouldBlock,
            |count| count == 0,
        )
    }

    /// For passing descriptors over a Unix socket, which is never encrypted.
    pub fn socket(&self) -> &Async<Socket> {
        &self.socket
    }

    /// The socket, blocking for at most `limit` in each call, and the session, which goes on.
    pub fn into_blocking(self, limit: Duration) -> io::Result<(OwnedFd, Option<Session>)> {
        let tls = self
            .tls
            .map(|tls| tls.into_inner().unwrap_or_else(PoisonError::into_inner));
        let socket = self.socket.into_inner()?;
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(limit))?;
        socket.set_write_timeout(Some(limit))?;
        Ok((socket.into(), tls.map(|tls| tls.session)))
    }
}
