//! A link from a rank to itself.

use rallier_core::LinkError;
use rallier_core::link::{Directions, Link};
use rustix::event::EventfdFlags;
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// It takes no more once it holds this much.
const ROOM: usize = 256 << 10;

/// Whoever writes to it wakes the readers.
pub(super) struct Loopback {
    bytes: VecDeque<u8>,
    never_ready: OwnedFd,
}

impl Loopback {
    pub fn new() -> std::io::Result<Self> {
        let never_ready = rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?;
        Ok(Self {
            bytes: VecDeque::new(),
            never_ready,
        })
    }
}

impl Link for Loopback {
    fn try_send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        if self.bytes.len() >= ROOM {
            return Ok(0);
        }
        self.bytes.extend(head);
        self.bytes.extend(body);
        Ok(head.len() + body.len())
    }

    fn peek(&mut self, _wanted: usize) -> Result<&[u8], LinkError> {
        Ok(self.bytes.as_slices().0)
    }

    fn consume(&mut self, count: usize) {
        self.bytes.drain(..count);
    }

    fn arm(&mut self, _wanted: Directions) -> Option<Directions> {
        self.bytes.is_empty().then(Directions::default)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.never_ready.as_fd()
    }
}
