//! Rallier's TCP backend: one non-blocking socket for each link.

mod queue;

use rallier_core::LinkError;
use rallier_core::link::{Backend, Directions, Link, LinkOptions, Reach};
use std::io::{self, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The most that one system call moves, so that sending and reducing take turns in the cache.
const PIECE: usize = 256 << 10;
/// The least that is asked of the kernel at once, so that small messages arrive in one call.
const LEAST_READ: usize = 4 << 10;
/// A message up to this long is joined to its header first, which is cheaper than a gather.
const JOINED: usize = 2 << 10;
const LINE: usize = 64;
/// `TC_PRIO_INTERACTIVE`: the highest socket priority that needs no privilege.
const HIGH_PRIORITY: u32 = 6;

/// The backend named `tcp`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl Backend for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn reach(&self) -> Reach {
        Reach::Network
    }

    fn open(&self, socket: OwnedFd, options: LinkOptions) -> io::Result<Box<dyn Link>> {
        let stream = TcpStream::from(socket);
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        if options.high_priority {
            socket2::SockRef::from(&stream).set_priority(HIGH_PRIORITY)?;
        }
        Ok(Box::new(TcpLink {
            stream,
            staged: Vec::new(),
            start: 0,
            end: 0,
            joined: Vec::new(),
        }))
    }
}

struct TcpLink {
    stream: TcpStream,
    /// Bytes `start..end` have arrived and are not consumed. It grows to the largest piece read.
    staged: Vec<u8>,
    start: usize,
    end: usize,
    joined: Vec<u8>,
}

/// The bytes that a system call moved: none if it would have had to wait.
fn moved(result: io::Result<usize>) -> Result<usize, LinkError> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, Interrupted, WouldBlock};
    match result {
        Ok(0) => Err(LinkError::Closed),
        Ok(count) => Ok(count),
        Err(error) => match error.kind() {
            WouldBlock | Interrupted => Ok(0),
            BrokenPipe | ConnectionReset => Err(LinkError::Closed),
            _ => Err(LinkError::Failed(error.raw_os_error().unwrap_or(0))),
        },
    }
}

impl Link for TcpLink {
    fn try_send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        let body = &body[..body.len().min(PIECE)];
        match head.len() + body.len() {
            0 => Ok(0),
            _ if head.is_empty() => moved(self.stream.write(body)),
            1..=JOINED => {
                self.joined.clear();
                self.joined.reserve(JOINED);
                self.joined.extend_from_slice(head);
                self.joined.extend_from_slice(body);
                moved(self.stream.write(&self.joined))
            }
            // Not `writev`, which raises SIGPIPE.
            _ => moved(
                socket2::SockRef::from(&self.stream).send_vectored_with_flags(
                    &[IoSlice::new(head), IoSlice::new(body)],
                    libc::MSG_NOSIGNAL,
                ),
            ),
        }
    }

    fn peek(&mut self, wanted: usize) -> Result<&[u8], LinkError> {
        if self.start == self.end {
            let room = wanted.clamp(LEAST_READ, PIECE);
            if self.staged.len() < LINE + room {
                let most = if room > LEAST_READ { PIECE } else { room };
                self.staged.resize(LINE + most, 0);
            }
            // On Zen 3, the kernel copies ten times slower to where a large `Vec` starts.
            let start = self.staged.as_ptr().addr().wrapping_neg() % LINE;
            let count = moved(self.stream.read(&mut self.staged[start..][..room]))?;
            (self.start, self.end) = (start, start + count);
        }
        Ok(&self.staged[self.start..self.end])
    }

    fn consume(&mut self, count: usize) {
        self.start = self.end.min(self.start.saturating_add(count));
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        if self.start == self.end && !into.is_empty() {
            let room = into.len().min(PIECE);
            return moved(self.stream.read(&mut into[..room]));
        }
        let count = into.len().min(self.end - self.start);
        into[..count].copy_from_slice(&self.staged[self.start..][..count]);
        self.start += count;
        Ok(count)
    }

    fn arm(&mut self, wanted: Directions) -> Option<Directions> {
        (!wanted.recv || self.start == self.end).then_some(wanted)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    /// Closing a socket that has unread bytes resets it, and drops what is not acknowledged.
    fn is_settled(&mut self) -> bool {
        let reset = self.stream.peer_addr().is_err();
        reset || self.in_flight() == 0
    }

    fn in_flight(&mut self) -> u64 {
        queue::unacknowledged(&self.stream) as u64
    }
}
