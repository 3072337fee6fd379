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

use crate::LinkError;
use std::boxed::Box;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

/// Makes links of one kind.
pub trait Backend: Send + Sync {
    /// The name that `RALLIER_BACKEND` selects.
    fn name(&self) -> &str;

    /// Which peers it can reach, and so which kind of socket it is given.
    fn reach(&self) -> Reach;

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
/// each must do. What `try_send` accepts must arrive with no further call.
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

    /// Whether dropping the link now would lose nothing that was sent.
    fn is_settled(&mut self) -> bool {
        true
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
