//! Backends on an operating system.
//!
//! The library connects two ranks with a socket and proves the job's secret on it. A
//! [`Backend`] turns that socket into a [`Link`]. The library owns all waiting.
//!
//! ```
//! use rallier_core::{LinkError, link::{Backend, Directions, Link, LinkOptions, Reach}};
//! use std::io::{self, ErrorKind::WouldBlock, Read, Write};
//! use std::os::{fd::{AsFd, BorrowedFd, OwnedFd}, unix::net::UnixStream};
//!
//! struct Plain;
//! struct Socket { stream: UnixStream, arrived: Vec<u8> }
//!
//! fn moved(result: io::Result<usize>) -> Result<usize, LinkError> {
//!     match result {
//!         Ok(count @ 1..) => Ok(count),
//!         Err(error) if error.kind() == WouldBlock => Ok(0),
//!         _ => Err(LinkError::Closed),
//!     }
//! }
//!
//! impl Backend for Plain {
//!     fn name(&self) -> &str { "plain" }
//!     fn reach(&self) -> Reach { Reach::Host }
//!     fn open(&self, socket: OwnedFd, _: LinkOptions) -> io::Result<Box<dyn Link>> {
//!         let stream = UnixStream::from(socket);
//!         stream.set_nonblocking(true)?;
//!         Ok(Box::new(Socket { stream, arrived: Vec::new() }))
//!     }
//! }
//!
//! impl Link for Socket {
//!     fn try_send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
//!         let first = [head, body].into_iter().find(|part| !part.is_empty());
//!         first.map_or(Ok(0), |part| moved(self.stream.write(part)))
//!     }
//!     fn peek(&mut self, _wanted: usize) -> Result<&[u8], LinkError> {
//!         if self.arrived.is_empty() {
//!             let mut piece = [0; 4096];
//!             let count = moved(self.stream.read(&mut piece))?;
//!             self.arrived.extend(&piece[..count]);
//!         }
//!         Ok(&self.arrived)
//!     }
//!     fn consume(&mut self, count: usize) { self.arrived.drain(..count); }
//!     fn arm(&mut self, wanted: Directions) -> Option<Directions> {
//!         (!wanted.recv || self.arrived.is_empty()).then_some(wanted)
//!     }
//!     fn descriptor(&self) -> BorrowedFd<'_> { self.stream.as_fd() }
//! }
//!
//! let (near, far) = UnixStream::pair()?;
//! let mut near = Plain.open(near.into(), LinkOptions::default())?;
//! let mut far = Plain.open(far.into(), LinkOptions::default())?;
//! assert_eq!(near.try_send(b"hello", b""), Ok(5));
//! assert_eq!(far.peek(5), Ok(&b"hello"[..]));
//! # io::Result::Ok(())
//! ```

use crate::{LinkCost, LinkError};
use std::boxed::Box;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

/// Makes links of one kind.
pub trait Backend: Send + Sync {
    /// The name that `RALLIER_BACKEND` selects.
    fn name(&self) -> &str;

    /// Which peers it can reach, and so which kind of socket it is given.
    fn reach(&self) -> Reach;

    /// What its links can do, and what they cost. It must never change.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Checks that this host can use it, before any link is made. [`io::ErrorKind::Unsupported`]
    /// says that the host lacks its library or device, which is no cause for a warning.
    fn probe(&self) -> io::Result<()> {
        Ok(())
    }

    /// Makes one end of a link, while the peer makes the other. `socket` is connected, blocking
    /// and has timeouts, so the two ends can talk over it.
    fn open(&self, socket: OwnedFd, options: LinkOptions) -> io::Result<Box<dyn Link>>;
}

/// Which peers a [`Backend`] can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// Those on this host. It is given a Unix socket.
    Host,
    /// Any. It is given a TCP socket.
    Network,
}

/// What the links of a [`Backend`] can do, and what they cost. The costs choose the algorithms.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Capabilities {
    /// [`Link::peek`] lends bytes where the peer wrote them, at no cost of a copy.
    pub lends_in_place: bool,
    /// Collectives within a host may pass this backend by, and go through the library's own shared
    /// memory. Without it, every byte takes the backend's links.
    pub allows_segment: bool,
    /// A link may hold what it has accepted until [`Link::try_flush`] is called.
    pub needs_flush: bool,
    /// The cost of a link between two ranks of one host.
    pub local_cost: LinkCost,
    /// The cost of a link between two hosts.
    pub remote_cost: LinkCost,
}

impl Default for Capabilities {
    /// Those of a plain socket, on a local network of 10 Gbit/s.
    fn default() -> Self {
        Self {
            lends_in_place: false,
            allows_segment: false,
            needs_flush: false,
            local_cost: LinkCost::new(3_000.0, 0.25, 2_000.0),
            remote_cost: LinkCost::new(5_000.0, 0.8, 20_000.0),
        }
    }
}

/// How to make one end of a link.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct LinkOptions {
    /// True at exactly one of the two ends.
    pub dialled: bool,
    /// A hint that this link's traffic should go ahead of others'.
    pub high_priority: bool,
}

/// One stream of a [`Transport`](crate::Transport), whose methods of the same names say what
/// each must do. What `try_send` accepts must arrive with no further call, unless the backend
/// declares [`Capabilities::needs_flush`].
pub trait Link: Send {
    /// Accepts a prefix of `head` followed by `body`.
    fn try_send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, LinkError>;

    /// Lends the next bytes that have arrived.
    fn peek(&mut self, wanted: usize) -> Result<&[u8], LinkError>;

    /// Discards lent bytes.
    fn consume(&mut self, count: usize);

    /// Moves arrived bytes into `into`.
    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let arrived = self.peek(into.len())?;
        let count = arrived.len().min(into.len());
        into[..count].copy_from_slice(&arrived[..count]);
        self.consume(count);
        Ok(count)
    }

    /// Pushes out what was accepted. True once all of it will arrive with no further call; until
    /// then the library waits for room to send, and calls this again. It is called only if the
    /// backend declares [`Capabilities::needs_flush`].
    fn try_flush(&mut self) -> Result<bool, LinkError> {
        Ok(true)
    }

    /// Whether trying again is worth it. This is called in a spin loop, so a link that cannot
    /// tell without a system call says yes.
    fn looks_ready(&mut self, _wanted: Directions) -> bool {
        true
    }

    /// Prepares for sleep. Returns the events of [`descriptor`](Self::descriptor) that will
    /// signal `wanted` or the link's end, or `None` if there is no need to sleep.
    fn arm(&mut self, wanted: Directions) -> Option<Directions>;

    /// The descriptor to sleep on. It is the same for the life of the link.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Whether dropping the link now would lose nothing that was sent. A rank that leaves waits
    /// for that.
    fn is_settled(&mut self) -> bool {
        true
    }

    /// How much of what was sent is still on its way, in any unit. A rank that leaves waits for as
    /// long as this changes, and for its gang's timeout after that.
    fn in_flight(&mut self) -> u64 {
        0
    }

    /// What the last error means and what to do about it, if its [`LinkError`] does not say.
    fn failure(&self) -> Option<&str> {
        None
    }
}

/// The two directions of a link, or of a descriptor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Directions {
    /// Room to send; for a descriptor, being writable.
    pub send: bool,
    /// Bytes to receive; for a descriptor, being readable.
    pub recv: bool,
}
