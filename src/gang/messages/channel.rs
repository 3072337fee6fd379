//! The message protocol with one peer.
//!
//! A small message goes at once, on credit, into the receiver's queue. Any other is announced,
//! and its bytes go only as its receive grants them. So whoever polls can always empty the link,
//! into bounded memory, and an unmatched message never blocks those behind it.

use super::MAX_EAGER_BYTES;
use super::frame::{Frame, HEADER_BYTES, Label};
use super::matching::{Body, Envelope, Matching};
use super::outbox::Outbox;
use crate::job::Port;
use rallier_core::LinkError;
use rallier_core::kernels::stream_copy;
use rallier_core::link::Link;
use std::collections::BTreeMap;

/// The cost of the eager messages that one peer may have waiting here.
const CREDIT: u64 = 256 << 10;
/// What a message costs beside its bytes.
const ENVELOPE_COST: u64 = 64;
/// The most announced messages that one peer may have in flight to another.
pub(super) const MAX_ANNOUNCED: usize = 1 << 16;
/// How far a receive's grants run ahead of it.
const WINDOW: u64 = 4 << 20;
/// The bytes of a frame of data: one frame of a ring, or one system call's worth.
const PIECE_IN_MEMORY: usize = 64 << 10;
const PIECE: usize = 256 << 10;
/// About the most that one poll moves, so that grants keep coming and other tasks get a turn.
const BYTES_PER_POLL: usize = 1 << 20;
/// A message this long would only push everything else out of the cache.
const STREAMED_BYTES: usize = 8 << 20;
/// How often bytes are left in the link for their own receive, before another poller stores them.
const COURTESIES: u32 = 8;

/// A receive that is being polled: the announced message that it takes, and where.
pub(super) struct Landing<'a> {
    pub id: u64,
    pub buffer: &'a mut [u8],
}

#[derive(Default)]
struct Inflow {
    granted: u64,
    /// The bytes in the receive's buffer. Those in `stored` come next.
    landed: usize,
    stored: Vec<u8>,
}

enum Reading {
    Header([u8; HEADER_BYTES], usize),
    Eager(Label, Vec<u8>),
    Data { id: u64, left: usize },
}

const NEXT_HEADER: Reading = Reading::Header([0; HEADER_BYTES], 0);

pub(super) struct Channel {
    peer: usize,
    pub port: Option<Port>,
    /// Whether the link lends bytes where the peer wrote them.
    pub in_memory: bool,
    pub outbox: Outbox,
    /// Why nothing more will arrive.
    pub ended: Option<LinkError>,
    reading: Reading,
    courtesies: u32,
    /// What this rank may still send eagerly; what the peer may; and what is to be given back.
    credit: u64,
    peers_credit: u64,
    owed: u64,
    /// This rank's announced messages, with the bytes granted.
    pub outflows: BTreeMap<u64, Option<u64>>,
    inflows: BTreeMap<u64, Inflow>,
    /// Counts the bytes read, to show progress.
    read: u64,
}

impl Channel {
    pub fn new(peer: usize) -> Self {
        Self {
            peer,
            port: None,
            in_memory: false,
            outbox: Outbox::default(),
            ended: None,
            reading: NEXT_HEADER,
            courtesies: 0,
            credit: CREDIT,
            peers_credit: CREDIT,
            owed: 0,
            outflows: BTreeMap::new(),
            inflows: BTreeMap::new(),
            read: 0,
        }
    }

    /// Changes whenever something moves, or somebody else should poll.
    pub fn activity(&self) -> u64 {
        self.read + self.outbox.sent + u64::from(self.courtesies) + u64::from(self.ended.is_some())
    }

    fn post(&mut self, frame: Frame, payload: &[u8]) {
        let link = self.port.as_mut().map(Port::link);
        self.outbox
            .post(link.map(|link| link as &mut dyn Link), frame, payload);
    }

    pub fn has_credit_for(&self, bytes: usize) -> bool {
        bytes as u64 + ENVELOPE_COST <= self.credit
    }

    /// Sends a message, or announces it. True if it was sent.
    pub fn begin_send(&mut self, id: u64, label: Label, payload: &[u8]) -> bool {
        let eager = payload.len() <= MAX_EAGER_BYTES && self.has_credit_for(payload.len());
        if eager {
            self.credit -= label.bytes + ENVELOPE_COST;
            self.post(Frame::Eager(label), payload);
        } else {
            self.outflows.insert(id, None);
            self.post(Frame::Announce { id, label }, &[]);
        }
        eager
    }

    /// Sends what is granted of an announced message, from `*sent` on. True once all has gone.
    pub fn continue_send(&mut self, id: u64, payload: &[u8], sent: &mut usize) -> bool {
        // Even an empty message waits for its grant, so that announcements stay bounded.
        let granted = self.outflows.get(&id).copied().flatten();
        let (Some(granted), Some(port)) = (granted, &mut self.port) else {
            return false;
        };
        let granted = &payload[..granted.min(payload.len() as u64) as usize];
        let rest = granted.get(*sent..).unwrap_or_default();
        let most = if self.in_memory {
            PIECE_IN_MEMORY
        } else {
            PIECE
        };
        for piece in rest.chunks(most).take(BYTES_PER_POLL / most) {
            let bytes = piece.len() as u64;
            if !self
                .outbox
                .offer(port.link(), Frame::Data { id, bytes }, piece)
            {
                return false;
            }
            *sent += piece.len();
        }
        *sent == payload.len() && self.outflows.remove(&id).is_some()
    }

    /// An eager message has been received.
    pub fn repay(&mut self, label: Label) {
        self.owed += label.bytes + ENVELOPE_COST;
        if self.owed >= CREDIT / 4 {
            let owed = std::mem::take(&mut self.owed);
            self.peers_credit += owed;
            self.post(Frame::Credit(owed), &[]);
        }
    }

    /// Collects what was stored for a receive, and grants more. Returns the bytes that it has.
    pub fn continue_receive(&mut self, landing: &mut Landing<'_>, first: bool) -> usize {
        let (id, total) = (landing.id, landing.buffer.len());
        let Some(inflow) = self.inflows.get_mut(&id) else {
            return 0;
        };
        inflow.land_stored(landing.buffer);
        let landed = inflow.landed;
        let bytes = (total as u64).min(landed as u64 + WINDOW);
        if first
            || bytes > inflow.granted
                && (bytes == total as u64 || bytes - inflow.granted >= WINDOW / 4)
        {
            inflow.granted = bytes;
            self.post(Frame::Grant { id, bytes }, &[]);
        }
        if landed == total {
            self.inflows.remove(&id);
        }
        landed
    }

    /// Sends what waits, and reads what has arrived.
    pub fn pump(&mut self, matching: &mut Matching, mut landing: Option<&mut Landing<'_>>) {
        let Some(mut port) = self.port.take() else {
            return;
        };
        self.outbox.flush(port.link());
        let enough = self.read + BYTES_PER_POLL as u64;
        while self.ended.is_none() && self.read < enough {
            match self.read_some(port.link(), matching, landing.as_deref_mut()) {
                Ok(0) => break,
                Ok(count) => {
                    (self.read, self.courtesies) =
                        (self.read + (count + COURTESIES as usize) as u64, 0)
                }
                Err(cause) => self.ended = Some(cause),
            }
        }
        self.port = Some(port);
    }

    fn read_some(
        &mut self,
        link: &mut dyn Link,
        matching: &mut Matching,
        landing: Option<&mut Landing<'_>>,
    ) -> Result<usize, LinkError> {
        let count = match &mut self.reading {
            Reading::Header(header, filled) => {
                let arrived = link.peek(HEADER_BYTES - *filled)?;
                let count = arrived.len().min(HEADER_BYTES - *filled);
                header[*filled..][..count].copy_from_slice(&arrived[..count]);
                link.consume(count);
                *filled += count;
                if *filled == HEADER_BYTES {
                    let frame = Frame::decode(*header);
                    let next = frame.and_then(|frame| self.accept(frame, matching));
                    self.reading = next.ok_or(LinkError::Corrupt)?;
                }
                count
            }
            Reading::Eager(label, bytes) => {
                append(link, bytes, label.bytes as usize - bytes.len())?
            }
            Reading::Data { id, left } => {
                let inflow = self.inflows.get_mut(id).ok_or(LinkError::Corrupt)?;
                let count = match landing.filter(|landing| landing.id == *id) {
                    Some(Landing { buffer, .. }) => {
                        inflow.land_stored(buffer);
                        let streamed = self.in_memory && buffer.len() >= STREAMED_BYTES;
                        let into = &mut buffer[inflow.landed..][..*left];
                        let count = match streamed {
                            true => stream(link, into)?,
                            false => link.try_recv(into)?,
                        };
                        inflow.landed += count;
                        count
                    }
                    None if self.courtesies < COURTESIES => {
                        self.courtesies += 1;
                        0
                    }
                    None => append(link, &mut inflow.stored, *left)?,
                };
                *left -= count;
                count
            }
        };
        match std::mem::replace(&mut self.reading, NEXT_HEADER) {
            Reading::Eager(label, bytes) if bytes.len() as u64 == label.bytes => {
                matching.arrive(Envelope {
                    source: self.peer,
                    label,
                    body: Body::Eager(bytes),
                });
            }
            Reading::Data { left: 0, .. } => {}
            unfinished => self.reading = unfinished,
        }
        Ok(count)
    }

    /// Acts on a header. `None` if the peer had no right to send it.
    fn accept(&mut self, frame: Frame, matching: &mut Matching) -> Option<Reading> {
        match frame {
            Frame::Eager(label) => {
                let cost = label.bytes.checked_add(ENVELOPE_COST)?;
                self.peers_credit = self.peers_credit.checked_sub(cost)?;
                return Some(Reading::Eager(
                    label,
                    Vec::with_capacity(label.bytes as usize),
                ));
            }
            Frame::Announce { id, label } => {
                let fresh = self.inflows.insert(id, Inflow::default()).is_none();
                // A message leaves the sender's count a little before it leaves this one.
                (fresh && self.inflows.len() <= 2 * MAX_ANNOUNCED).then_some(())?;
                matching.arrive(Envelope {
                    source: self.peer,
                    label,
                    body: Body::Announced(id),
                });
            }
            // A send that was dropped is no longer there.
            Frame::Grant { id, bytes } => {
                self.outflows
                    .entry(id)
                    .and_modify(|granted| *granted = Some(bytes));
            }
            Frame::Data { id, bytes } => {
                let inflow = self.inflows.get(&id)?;
                let room = inflow.granted - (inflow.landed + inflow.stored.len()) as u64;
                return (bytes <= room).then_some(Reading::Data {
                    id,
                    left: bytes as usize,
                });
            }
            Frame::Credit(cost) => {
                self.credit = self.credit.checked_add(cost).filter(|&sum| sum <= CREDIT)?
            }
        }
        Some(NEXT_HEADER)
    }
}

impl Inflow {
    fn land_stored(&mut self, buffer: &mut [u8]) {
        buffer[self.landed..][..self.stored.len()].copy_from_slice(&self.stored);
        self.landed += self.stored.len();
        self.stored.clear();
    }
}

/// Moves arrived bytes into `into`, past the cache.
fn stream(link: &mut dyn Link, into: &mut [u8]) -> Result<usize, LinkError> {
    let arrived = link.peek(into.len())?;
    let count = arrived.len().min(into.len());
    stream_copy(&mut into[..count], &arrived[..count]);
    link.consume(count);
    Ok(count)
}

/// Moves up to `most` arrived bytes to the end of `bytes`.
fn append(link: &mut dyn Link, bytes: &mut Vec<u8>, most: usize) -> Result<usize, LinkError> {
    let arrived = link.peek(most)?;
    let count = arrived.len().min(most);
    bytes.extend_from_slice(&arrived[..count]);
    link.consume(count);
    Ok(count)
}
