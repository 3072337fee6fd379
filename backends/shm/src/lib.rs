//! Rallier's shared-memory backend: two lock-free rings for each link.
//!
//! The rings lie in `memfd` memory that one end hands to the other over a Unix socket, so a kill
//! leaves nothing behind and the size of `/dev/shm` does not matter. The socket stays, as a
//! doorbell for an end that sleeps, and its closing tells of the peer's end.

mod handover;
mod memory;
mod ring;
#[cfg(test)]
mod tests;

use memory::Mapped;
use rallier_core::link::{Backend, Capabilities, Directions, Link, LinkOptions, Reach};
use rallier_core::{LinkCost, LinkError};
use ring::{Reader, Writer};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The backend named `shm`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shm;

impl Backend for Shm {
    fn name(&self) -> &str {
        "shm"
    }

    fn reach(&self) -> Reach {
        Reach::Host
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        (capabilities.lends_in_place, capabilities.allows_segment) = (true, true);
        capabilities.local_cost = LinkCost::new(60.0, 0.08, 120.0);
        capabilities
    }

    fn open(&self, socket: OwnedFd, options: LinkOptions) -> io::Result<Box<dyn Link>> {
        let memory = if options.dialled {
            memory::create()?
        } else {
            handover::receive(&socket)?
        };
        let writer = Writer::new(Mapped::new(&memory, options.dialled)?);
        let reader = Reader::new(Mapped::new(&memory, !options.dialled)?);
        if options.dialled {
            handover::send(&socket, &memory)?;
            handover::await_confirmation(&socket)?;
        } else {
            handover::confirm(&socket)?;
        }
        Ok(Box::new(ShmLink {
            writer,
            reader,
            doorbell: socket,
            closed: false,
        }))
    }
}

struct ShmLink {
    writer: Writer<Mapped>,
    reader: Reader<Mapped>,
    doorbell: OwnedFd,
    /// Whether the peer's end of the doorbell was seen closed.
    closed: bool,
}

impl ShmLink {
    #[cold]
    fn ring_doorbell(&self) {
        // A full socket will wake the peer anyway, and a closed one is noticed in `arm`.
        let _ = rustix::net::send(
            &self.doorbell,
            &[0],
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        );
    }
}

impl Link for ShmLink {
    fn try_send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        if self.closed {
            return Err(LinkError::Closed);
        }
        let (written, wake) = self.writer.write(head, body);
        if wake {
            self.ring_doorbell();
        }
        Ok(written)
    }

    fn peek(&mut self, _wanted: usize) -> Result<&[u8], LinkError> {
        match self.reader.peek()? {
            [] if self.closed => Err(LinkError::Closed),
            arrived => Ok(arrived),
        }
    }

    fn consume(&mut self, count: usize) {
        if self.reader.consume(count) {
            self.ring_doorbell();
        }
    }

    fn looks_ready(&mut self, wanted: Directions) -> bool {
        wanted.recv && self.reader.has_bytes() || wanted.send && self.writer.has_room()
    }

    fn arm(&mut self, wanted: Directions) -> Option<Directions> {
        // Old rings go first: one that comes after this belongs to the sleep that follows.
        while !self.closed {
            match rustix::net::recv(&self.doorbell, &mut [0; 64], RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Ok(_) | Err(_) => self.closed = true,
            }
        }
        let may_sleep = !self.closed
            && (!wanted.recv || self.reader.may_sleep())
            && (!wanted.send || self.writer.may_sleep());
        may_sleep.then_some(Directions {
            send: false,
            recv: true,
        })
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}
