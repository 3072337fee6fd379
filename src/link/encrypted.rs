//! Carries a TLS session over any backend's link.

use crate::net::tls::{RECORD, Session};
use rallier_core::LinkError;
use rallier_core::link::{Capabilities, Directions, Link};
use std::os::fd::BorrowedFd;

/// The most text that goes to the link in one call. More would save few system calls, and leave the cache.
const BATCH: usize = 16 * RECORD;
/// The least that is asked of the link at once, so that small messages arrive in one call.
const LEAST_READ: usize = 4 << 10;
/// A message up to this long shares a record with its header.
const JOINED: usize = 4 << 10;
/// Not `Corrupt`, which would blame the peer for what was done on the way.
const REFUSED: LinkError = LinkError::Failed(libc::EBADMSG);

pub(super) struct Encrypted {
    link: Box<dyn Link>,
    link_needs_flush: bool,
    session: Session,
    joined: Vec<u8>,
}

impl Encrypted {
    /// `link` under `session`, and what that can do.
    pub fn wrap(
        link: Box<dyn Link>,
        mut capabilities: Capabilities,
        session: Session,
    ) -> (Box<dyn Link>, Capabilities) {
        let this = Self {
            link,
            link_needs_flush: capabilities.needs_flush,
            session,
            joined: Vec::new(),
        };
        (capabilities.needs_flush, capabilities.lends_in_place) = (true, false);
        (Box::new(this), capabilities)
    }

    /// True once the link has taken every record.
    fn send_records(&mut self) -> Result<bool, LinkError> {
        let outgoing = &mut self.session.outgoing;
        while !outgoing.is_empty() {
            match self.link.try_send(&[], outgoing.filled())? {
                0 => return Ok(false),
                sent => outgoing.consume(sent),
            }
        }
        Ok(true)
    }

    /// Whether a whole record is there, after reading up to about `wanted` bytes if none was.
    fn fetch(&mut self, wanted: usize) -> Result<bool, LinkError> {
        while let missing @ 1.. = self.session.missing() {
            let room = wanted.min(BATCH).max(missing) + LEAST_READ;
            let incoming = &mut self.session.incoming;
            if incoming.fill(room, |room| self.link.try_recv(room))? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn decrypt(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        self.session.decrypt(into).or(Err(REFUSED))
    }

    /// Whether reading can go on without the link.
    fn has_input(&self) -> bool {
        !self.session.plain.is_empty() || self.session.missing() == 0
    }
}

impl Link for Encrypted {
    fn try_send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        if !self.send_records()? {
            return Ok(0);
        }
        let head = &head[..head.len().min(BATCH)];
        let body = &body[..body.len().min(if head.len() < BATCH { BATCH } else { 0 })];
        let encrypted = if head.len() + body.len() <= JOINED {
            self.joined.clear();
            self.joined.extend_from_slice(head);
            self.joined.extend_from_slice(body);
            self.session.encrypt(&self.joined)
        } else {
            (self.session.encrypt(head)).and_then(|()| self.session.encrypt(body))
        };
        encrypted.or(Err(REFUSED))?;
        self.send_records()?;
        Ok(head.len() + body.len())
    }

    fn peek(&mut self, wanted: usize) -> Result<&[u8], LinkError> {
        // One record at a time, so that the caller finds it in the nearest cache.
        while self.session.plain.is_empty() && self.fetch(wanted)? {
            self.decrypt(&mut [])?;
        }
        Ok(self.session.plain.filled())
    }

    fn consume(&mut self, count: usize) {
        self.session.plain.consume(count);
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let mut count = self.session.plain.pop(into);
        // The link is asked only while there is nothing to return, so its end comes after its bytes.
        while count < into.len()
            && (self.session.missing() == 0 || count == 0 && self.fetch(into.len())?)
        {
            count += self.decrypt(&mut into[count..])?;
        }
        Ok(count)
    }

    fn try_flush(&mut self) -> Result<bool, LinkError> {
        let is_sent = self.send_records()?;
        Ok((!self.link_needs_flush || self.link.try_flush()?) && is_sent)
    }

    fn looks_ready(&mut self, wanted: Directions) -> bool {
        wanted.recv && self.has_input() || self.link.looks_ready(wanted)
    }

    fn arm(&mut self, wanted: Directions) -> Option<Directions> {
        match wanted.recv && self.has_input() {
            true => None,
            false => self.link.arm(wanted),
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.link.descriptor()
    }

    fn is_settled(&mut self) -> bool {
        // Nothing more can be saved of a link that has failed.
        self.try_flush() != Ok(false) && self.link.is_settled()
    }

    fn in_flight(&mut self) -> u64 {
        let held = self.session.outgoing.filled().len() as u64;
        self.link.in_flight().wrapping_add(held)
    }

    fn failure(&self) -> Option<&str> {
        self.session.refusal().or(self.link.failure())
    }
}
