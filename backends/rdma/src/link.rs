//! A byte stream each way, as RDMA writes into the peer's ring.
//!
//! Each frame is one write, whose immediate carries this end's credit: the count of the peer's
//! frames that it has consumed. An empty write carries credit alone. The socket stays, because
//! verbs do not tell an idle end that its peer has gone.

use crate::handshake::Peer;
use crate::queue::Queue;
use crate::ring::{FRAME, Frames, RING};
use crate::sys::IBV_WC_RECV_RDMA_WITH_IMM;
use rallier_core::LinkError;
use rallier_core::link::{Directions, Link};
use rustix::event::epoll;
use rustix::io::Errno;
use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub const MOST_FRAMES: usize = 64;

/// Room for the frames, for as many credits, and for those that await a signal.
pub fn depth_for(frames: usize) -> usize {
    3 * frames
}

pub struct RdmaLink {
    queue: Queue,
    peer: Peer,
    socket: TcpStream,
    /// An epoll set of the completion channel and the socket.
    events: OwnedFd,
    outgoing: Frames,
    /// For each outgoing frame, the number of its write.
    writes: VecDeque<u64>,
    /// The writes that were posted, that are followed by a signal, and that are known to be done.
    posted: u64,
    signalled: u64,
    completed: u64,
    unsignalled_bytes: usize,
    /// The peer's last credit.
    credit: u32,
    /// The length of the frame that last found no room.
    refused: usize,
    incoming: Frames,
    /// What has been consumed of the oldest incoming frame.
    consumed: usize,
    /// The frames and the bytes for which credit has gone back.
    credited: (u32, u64),
    /// Once the socket has ended: how many frames the peer has delivered, if it could say.
    goodbye: Option<Option<u32>>,
    broken: Option<(LinkError, String)>,
}

impl RdmaLink {
    pub fn new(queue: Queue, peer: Peer, socket: TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for source in [queue.descriptor(), socket.as_fd()] {
            epoll::add(
                &events,
                source,
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            )?;
        }
        Ok(Self {
            outgoing: Frames::with_capacity(peer.frames),
            writes: VecDeque::with_capacity(peer.frames),
            incoming: Frames::with_capacity(peer.frames),
            queue,
            peer,
            socket,
            events,
            posted: 0,
            signalled: 0,
            completed: 0,
            unsignalled_bytes: 0,
            credit: 0,
            refused: 1,
            consumed: 0,
            credited: (0, 0),
            goodbye: None,
            broken: None,
        })
    }

    fn note(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            let cause = match error.kind() {
                io::ErrorKind::InvalidData => LinkError::Corrupt,
                _ => LinkError::Failed(Errno::IO.raw_os_error()),
            };
            self.broken.get_or_insert((cause, error.to_string()));
        }
    }

    /// Takes all completions, and returns the credit that is due.
    fn advance(&mut self) {
        if self.broken.is_none() {
            let outcome = self.take_completions().and_then(|()| self.return_credit());
            self.note(outcome);
        }
    }

    fn take_completions(&mut self) -> io::Result<()> {
        while let Some(done) = self.queue.poll()? {
            if done.opcode != IBV_WC_RECV_RDMA_WITH_IMM {
                self.completed = done.wr_id;
                continue;
            }
            let (length, credit) = (done.byte_len as usize, u32::from_be(done.imm_data));
            let has_room = self.incoming.len() < self.peer.frames && self.incoming.fits(length);
            if credit.wrapping_sub(self.outgoing.released) as usize > self.outgoing.len()
                || length > 0 && !has_room
            {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    "the peer overran its credit",
                ));
            }
            self.credit = credit;
            if length > 0 {
                self.incoming.push(length);
            }
            self.queue.post_receive()?;
        }
        // The device may read a frame again until its write has completed.
        while self.outgoing.released != self.credit
            && self
                .writes
                .pop_front_if(|write| *write <= self.completed)
                .is_some()
        {
            self.outgoing.release_oldest();
        }
        Ok(())
    }

    /// Credit goes back in batches. What is held back still leaves room for any frame.
    fn return_credit(&mut self) -> io::Result<()> {
        let frames = self.incoming.released.wrapping_sub(self.credited.0) as usize;
        let is_due = frames >= self.peer.frames / 4
            || self.incoming.position() - self.credited.1 >= RING as u64 / 4;
        match is_due && self.may_post(0) && self.goodbye.is_none() {
            true => self.post(0..0),
            false => Ok(()),
        }
    }

    /// Whether the send queue takes a write, with `spare` places left over.
    fn may_post(&self, spare: usize) -> bool {
        (self.posted - self.completed) as usize + spare < depth_for(self.peer.frames)
    }

    fn post(&mut self, part: Range<usize>) -> io::Result<()> {
        self.posted += 1;
        self.unsignalled_bytes += part.len();
        let unsignalled = (self.posted - self.signalled) as usize;
        let signals = unsignalled >= self.peer.frames / 4 || self.unsignalled_bytes >= RING / 8;
        if signals {
            (self.signalled, self.unsignalled_bytes) = (self.posted, 0);
        }
        self.credited = (self.incoming.released, self.incoming.position());
        self.queue.post_write(
            part,
            self.peer.target,
            Some(self.credited.0),
            signals.then_some(self.posted),
        )
    }

    fn has_room(&self, length: usize) -> bool {
        self.outgoing.len() < self.peer.frames
            && self.outgoing.fits(length)
            && self.may_post(self.peer.frames)
    }

    fn look_for_goodbye(&mut self) {
        let mut count = [0; 4];
        if self.goodbye.is_some() {
            return;
        }
        match self.socket.read(&mut count) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) => {}
            read => {
                self.goodbye = Some(matches!(read, Ok(4)).then(|| u32::from_le_bytes(count)));
                let _ = epoll::delete(&self.events, &self.socket);
            }
        }
    }

    fn received(&self) -> u32 {
        self.incoming
            .released
            .wrapping_add(self.incoming.len() as u32)
    }

    /// Why nothing more will arrive. A goodbye can overtake the last completions.
    fn end(&self) -> Option<LinkError> {
        match (self.goodbye, &self.broken) {
            (Some(Some(frames)), None) if frames != self.received() => None,
            (Some(_), _) => Some(LinkError::Closed),
            (None, broken) => broken.as_ref().map(|&(cause, _)| cause),
        }
    }

    fn is_possible(&self, wanted: Directions) -> bool {
        self.end().is_some()
            || wanted.recv && self.incoming.len() > 0
            || wanted.send && (self.goodbye.is_some() || self.has_room(self.refused))
    }
}

impl Link for RdmaLink {
    fn try_send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        let head = &head[..head.len().min(FRAME)];
        // A multiple of 64 bytes, so that a frame ends between elements.
        let body = &body[..body.len().min((FRAME - head.len()) / 64 * 64)];
        let length = head.len() + body.len();
        if !self.has_room(length) {
            self.advance();
        }
        if let Some(cause) = self.goodbye.map(|_| LinkError::Closed).or(self.end()) {
            return Err(cause);
        } else if length == 0 || !self.has_room(length) {
            self.refused = length;
            return Ok(0);
        }
        let place = self.outgoing.push(length);
        let (first, rest) = self.queue.outgoing(place.clone()).split_at_mut(head.len());
        first.copy_from_slice(head);
        rest.copy_from_slice(body);
        let outcome = self.post(place);
        self.writes.push_back(self.posted);
        self.note(outcome);
        self.end().map_or(Ok(length), Err)
    }

    fn peek(&mut self, _wanted: usize) -> Result<&[u8], LinkError> {
        if self.incoming.len() == 0 {
            self.advance();
        }
        match self.incoming.oldest() {
            Some(frame) => Ok(&self.queue.incoming(frame)[self.consumed..]),
            None => self.end().map_or(Ok(&[]), Err),
        }
    }

    fn consume(&mut self, count: usize) {
        let Some(frame) = self.incoming.oldest() else {
            return;
        };
        self.consumed = self.consumed.saturating_add(count);
        if self.consumed >= frame.len() {
            self.consumed = 0;
            self.incoming.release_oldest();
            self.advance();
        }
    }

    fn looks_ready(&mut self, wanted: Directions) -> bool {
        self.advance();
        self.is_possible(wanted)
    }

    fn arm(&mut self, wanted: Directions) -> Option<Directions> {
        let armed = self.queue.arm();
        self.note(armed);
        self.look_for_goodbye();
        (!self.looks_ready(wanted)).then_some(Directions {
            send: false,
            recv: true,
        })
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    fn is_settled(&mut self) -> bool {
        self.look_for_goodbye();
        self.advance();
        let is_over = self.goodbye.is_some() || self.broken.is_some();
        if !is_over && self.signalled < self.posted && self.may_post(0) {
            // A write without an immediate takes none of the peer's receives.
            self.posted += 1;
            self.signalled = self.posted;
            let outcome = self
                .queue
                .post_write(0..0, self.peer.target, None, Some(self.posted));
            self.note(outcome);
        }
        is_over || self.completed == self.posted
    }

    fn in_flight(&mut self) -> u64 {
        self.posted - self.completed
    }

    fn failure(&self) -> Option<&str> {
        let broken = self.broken.as_ref().filter(|_| self.goodbye.is_none());
        broken.map(|(_, text)| text.as_str())
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        if self.completed == self.posted {
            let sent = self
                .outgoing
                .released
                .wrapping_add(self.outgoing.len() as u32);
            let _ = self.socket.write(&sent.to_le_bytes());
        }
        // A forked child may hold the socket too.
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}
