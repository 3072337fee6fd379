//! The message protocol with one peer.
//!
//! A small message goes at once, on credit, into the receiver's queue. Any other is announced,
//! and its bytes go only as its receive grants them. So whoever polls can always empty the link,
//! into bounded memory, and an unmatched message never blocks those behind it.

use super::MAX_EAGER_BYTES;
use super::engine::Ready;
use super::frame::{Frame, HEADER_BYTES, MessageInfo};
use super::in_place;
use super::matching::{Body, Envelope, Matching};
use super::outbox::Outbox;
use crate::link::shared::PeerMemory;
use crate::link::{LinkTable, Port};
use rallier_core::LinkError;
use rallier_core::host::Offer;
use rallier_core::link::{Directions, Link};
use rallier_core::stream_copy;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

/// The eager messages that one peer may have waiting here, and their bytes. That is twice what
/// [`MAX_EAGER_BYTES`] promises, since credit is given back a quarter at a time.
const CREDIT: [u64; 2] = [128 << 10, 256 << 10];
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
const DEFERRALS: u32 = 8;

/// The bytes of a send, of which the first `made` have their values.
#[derive(Clone, Copy)]
pub(super) struct Payload<'a> {
    pub bytes: &'a [u8],
    pub made: usize,
}

impl<'a> Payload<'a> {
    pub fn whole(bytes: &'a [u8]) -> Self {
        let made = bytes.len();
        Self { bytes, made }
    }
}

/// A receive that is being polled: the announced message that it takes, and where.
pub(super) struct Destination<'a> {
    pub id: u64,
    pub buffer: &'a mut [u8],
    pub store: Option<Store<'a>>,
}

/// Copies a piece of a message to its place, which lies at the given offset.
pub(super) type Store<'a> = &'a mut dyn FnMut(usize, &mut [u8], &[u8]);

#[derive(Default)]
struct Inflow {
    /// The id of the receive that takes it.
    receive: u64,
    /// It is stored whole before a receive takes it, so that dropping the receive loses nothing.
    is_short: bool,
    granted: u64,
    /// The bytes in the receive's buffer. Those in `stored` come next.
    received: usize,
    stored: Vec<u8>,
    in_place: Option<in_place::Reading>,
}

#[derive(Default)]
struct Outflow {
    granted: Option<u64>,
    /// What the receiver may read in place, and whether it has.
    offered: Range<usize>,
    was_read: bool,
    /// How many bytes the receiver knows to have their values.
    made: usize,
}

enum Reading {
    Header([u8; HEADER_BYTES], usize),
    Eager(MessageInfo, Vec<u8>),
    Data { id: u64, left: usize },
}

const NEXT_HEADER: Reading = Reading::Header([0; HEADER_BYTES], 0);

pub(super) struct Channel {
    pub peer: usize,
    pub port: Option<Port>,
    /// Whether a call has served it since the progress thread last looked.
    pub was_polled: bool,
    pub outbox: Outbox,
    /// Why nothing more will arrive.
    pub ended: Option<LinkError>,
    reading: Reading,
    deferrals: u32,
    /// What this rank may still send eagerly; what the peer may; and what is to be given back.
    credit: [u64; 2],
    peers_credit: [u64; 2],
    owed: [u64; 2],
    /// This rank's announced messages.
    outflows: BTreeMap<u64, Outflow>,
    /// Those among them that found the link full.
    blocked: BTreeSet<u64>,
    /// Whether one of them has stopped writing, so that the next may.
    has_made_way: bool,
    inflows: BTreeMap<u64, Inflow>,
    /// Counts the bytes read, to show progress.
    read: u64,
    /// Those of them that were data of announced messages.
    pub data_read: u64,
    table: Option<Arc<LinkTable>>,
    memory: PeerMemory,
    /// What is offered of the message that is announced next.
    offered: Option<(u64, in_place::Reading)>,
}

impl Channel {
    pub fn new(peer: usize, table: Option<Arc<LinkTable>>) -> Self {
        Self {
            peer,
            port: None,
            was_polled: false,
            outbox: Outbox::default(),
            ended: None,
            reading: NEXT_HEADER,
            deferrals: 0,
            credit: CREDIT,
            peers_credit: CREDIT,
            owed: [0; 2],
            outflows: BTreeMap::new(),
            blocked: BTreeSet::new(),
            has_made_way: false,
            inflows: BTreeMap::new(),
            read: 0,
            data_read: 0,
            table,
            memory: PeerMemory::default(),
            offered: None,
        }
    }

    pub fn close(&mut self) {
        (self.port, self.memory) = (None, PeerMemory::default());
    }

    /// Changes whenever something moves, or somebody else should poll.
    pub fn activity(&self) -> u64 {
        self.read
            + self.outbox.sent
            + self.outbox.flushed
            + u64::from(self.deferrals)
            + u64::from(self.ended.is_some())
    }

    fn post(&mut self, frame: Frame, payload: &[u8]) {
        self.outbox.post(self.port.as_mut(), frame, payload);
    }

    pub fn has_credit_for(&self, bytes: usize) -> bool {
        spend(self.credit, bytes as u64).is_some()
    }

    /// How many of this rank's messages are announced, and not yet sent.
    pub fn announced(&self) -> usize {
        self.outflows.len()
    }

    pub fn is_blocked(&self, id: u64) -> bool {
        self.blocked.contains(&id)
    }

    /// Sends a message, or announces it. True if it was sent.
    pub fn begin_send(&mut self, id: u64, info: MessageInfo, payload: Payload<'_>) -> bool {
        let Payload {
            bytes: payload,
            made,
        } = payload;
        let left = spend(self.credit, info.bytes).filter(|_| payload.len() <= MAX_EAGER_BYTES);
        if let Some(left) = left {
            self.credit = left;
            self.post(Frame::Eager(info), payload);
        } else {
            let shares = (self.port.as_ref()).is_some_and(|port| port.capabilities.lends_in_place);
            let table = (self.table.as_ref()).filter(|_| shares && payload.len() > MAX_EAGER_BYTES);
            let mut outflow = Outflow::default();
            // It goes first, so that the receive finds it there.
            if let Some(Offer { position, range }) =
                table.and_then(|table| in_place::offer(table, self.peer, payload))
            {
                let (start, bytes) = (range.start as u32, range.len() as u64);
                self.post(
                    Frame::Offer {
                        id,
                        start,
                        position,
                        bytes,
                    },
                    &[],
                );
                if made < payload.len() {
                    let bytes = made as u64;
                    self.post(Frame::Made { id, bytes }, &[]);
                }
                (outflow.offered, outflow.made) = (range, made);
            }
            self.outflows.insert(id, outflow);
            self.post(Frame::Announce { id, info }, &[]);
        }
        left.is_some()
    }

    /// Sends what is granted of an announced message, from `*sent` on. True once all has gone.
    pub fn continue_send(&mut self, id: u64, payload: Payload<'_>, sent: &mut usize) -> bool {
        let Payload {
            bytes: payload,
            made,
        } = payload;
        if let Some(outflow) = self.outflows.get_mut(&id)
            && !outflow.offered.is_empty()
            && outflow.granted.is_none()
            && std::mem::replace(&mut outflow.made, made) < made
        {
            let bytes = made as u64;
            self.post(Frame::Made { id, bytes }, &[]);
        }
        let outflow = self.outflows.get(&id);
        if let Some(Outflow {
            offered,
            was_read: true,
            ..
        }) = outflow
            && made == payload.len()
        {
            for end in [&payload[..offered.start], &payload[offered.end..]] {
                if let bytes @ 1.. = end.len() as u64 {
                    self.post(Frame::Data { id, bytes }, end);
                }
            }
            self.post(Frame::Confirm { id }, &[]);
            return self.outflows.remove(&id).is_some();
        }
        // Even an empty message waits for its grant, so that announcements stay bounded.
        let granted = outflow.and_then(|outflow| outflow.granted);
        let (Some(granted), Some(port)) = (granted, &mut self.port) else {
            return false;
        };
        let granted = &payload[..granted.min(made as u64) as usize];
        let rest = granted.get(*sent..).unwrap_or_default();
        let most = if port.capabilities.lends_in_place {
            PIECE_IN_MEMORY
        } else {
            PIECE
        };
        for piece in rest.chunks(most).take(BYTES_PER_POLL / most) {
            let bytes = piece.len() as u64;
            if !self.outbox.offer(port, Frame::Data { id, bytes }, piece) {
                self.blocked.insert(id);
                return false;
            }
            *sent += piece.len();
        }
        self.blocked.remove(&id);
        self.has_made_way |= *sent >= granted.len();
        *sent == payload.len() && self.outflows.remove(&id).is_some()
    }

    /// An eager message has been received.
    pub fn repay(&mut self, info: MessageInfo) {
        self.owed = [self.owed[0] + 1, self.owed[1] + info.bytes];
        if self.owed[0] >= CREDIT[0] / 4 || self.owed[1] >= CREDIT[1] / 4 {
            let owed = std::mem::take(&mut self.owed);
            self.peers_credit = [0, 1].map(|index| self.peers_credit[index] + owed[index]);
            self.post(Frame::Credit(owed), &[]);
        }
    }

    /// Grants a short message that was announced for lack of credit, and gives it once it is here.
    pub fn fetch_short(&mut self, id: u64, bytes: u64, receive: u64) -> Option<Vec<u8>> {
        let inflow = self.inflows.get_mut(&id)?;
        (inflow.receive, inflow.granted) = (receive, bytes);
        let has_arrived = inflow.stored.len() as u64 == bytes;
        if !std::mem::replace(&mut inflow.is_short, true) {
            self.post(Frame::Grant { id, bytes }, &[]);
        }
        // An empty message is here at once, but its sender waits for the grant.
        let is_granted =
            bytes > 0 || self.outbox.notify_when_flushed(receive) <= self.outbox.flushed;
        (has_arrived && is_granted)
            .then(|| self.inflows.remove(&id))?
            .map(|inflow| inflow.stored)
    }

    /// Collects what was stored for a receive, and grants more. Returns the bytes that it has.
    /// The first call gives the id of the receive.
    pub fn continue_receive(
        &mut self,
        destination: &mut Destination<'_>,
        first: Option<u64>,
    ) -> usize {
        let (id, total) = (destination.id, destination.buffer.len());
        let Some(inflow) = self.inflows.get_mut(&id) else {
            return 0;
        };
        inflow.receive = first.unwrap_or(inflow.receive);
        if let (Some(reading), Some(table)) = (&mut inflow.in_place, &self.table) {
            if reading.is_copied() {
                let is_whole = reading.finish(&inflow.stored, destination.buffer);
                return if is_whole && self.inflows.remove(&id).is_some() {
                    total
                } else {
                    0
                };
            }
            let source = (&mut self.memory, &**table, self.peer);
            if let Some(count) = reading.copy(source, destination.buffer, total >= STREAMED_BYTES) {
                self.read += count as u64;
                self.data_read += count as u64;
                if reading.is_copied() {
                    (inflow.is_short, inflow.granted) =
                        (true, (total - reading.offer.range.len()) as u64);
                    self.post(Frame::Read { id }, &[]);
                }
                return 0;
            }
        }
        let is_first = inflow.in_place.take().is_some() || first.is_some();
        inflow.collect_stored(destination.buffer);
        let received = inflow.received;
        let bytes = (total as u64).min(received as u64 + WINDOW);
        if is_first
            || bytes > inflow.granted
                && (bytes == total as u64 || bytes - inflow.granted >= WINDOW / 4)
        {
            inflow.granted = bytes;
            self.post(Frame::Grant { id, bytes }, &[]);
        }
        if received == total {
            self.inflows.remove(&id);
        }
        received
    }

    /// Sends what waits, and reads what has arrived.
    pub fn pump(&mut self, matching: &mut Matching, mut destination: Option<&mut Destination<'_>>) {
        let Some(mut port) = self.port.take() else {
            return;
        };
        self.outbox.flush(&mut port);
        let enough = self.read + BYTES_PER_POLL as u64;
        while self.ended.is_none() && self.read < enough {
            match self.read_some(&mut port, matching, destination.as_deref_mut()) {
                Ok(0) => break,
                Ok(count) => {
                    (self.read, self.deferrals) =
                        (self.read + (count + DEFERRALS as usize) as u64, 0)
                }
                Err(cause) => {
                    // The buffers of a peer that has died would outlive it.
                    (self.ended, self.memory) = (Some(cause), PeerMemory::default());
                    matching.ready.push(Ready::All);
                }
            }
        }
        self.port = Some(port);
        self.report_sent(&mut matching.ready);
    }

    /// Notes the calls that writing has helped.
    pub fn report_sent(&mut self, ready: &mut Vec<Ready>) {
        self.outbox.report_flushed(ready);
        if std::mem::take(&mut self.has_made_way) {
            ready.extend(self.blocked.first().copied().map(Ready::Call));
        }
    }

    /// Lets a send that found the link full try again, if that may be worth it.
    pub fn offer_room(&mut self, ready: &mut Vec<Ready>) {
        let room = Directions {
            send: true,
            recv: false,
        };
        if let (Some(&id), Some(port)) = (self.blocked.first(), &mut self.port)
            && (self.outbox.is_empty() && port.link().looks_ready(room)
                || self.outbox.broken.is_some())
        {
            ready.push(Ready::Call(id));
        }
    }

    /// Has `waker` woken when the link can move. False if it can already. `id` is the call that
    /// sleeps: only a send that found the link full waits for room for its own sake.
    pub fn sleep(&mut self, id: u64, waker: &Waker) -> bool {
        let has_more = !self.outbox.is_empty() || self.is_blocked(id);
        let wanted = Directions {
            send: has_more && self.outbox.broken.is_none(),
            recv: true,
        };
        let port = self.port.as_mut().filter(|_| self.ended.is_none());
        port.is_none_or(|port| port.sleep(wanted, waker))
    }

    fn read_some(
        &mut self,
        port: &mut Port,
        matching: &mut Matching,
        destination: Option<&mut Destination<'_>>,
    ) -> Result<usize, LinkError> {
        let (in_memory, link) = (port.capabilities.lends_in_place, port.link());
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
            Reading::Eager(info, bytes) => append(link, bytes, info.bytes as usize - bytes.len())?,
            Reading::Data { id, left } => {
                let inflow = self.inflows.get_mut(id).ok_or(LinkError::Corrupt)?;
                let count = match destination
                    .filter(|destination| destination.id == *id && !inflow.is_short)
                {
                    Some(Destination { buffer, store, .. }) => {
                        inflow.collect_stored(buffer);
                        let streamed = in_memory && buffer.len() >= STREAMED_BYTES;
                        let into = &mut buffer[inflow.received..][..*left];
                        let count = match streamed {
                            true => stream(link, into, |into, piece| match store {
                                Some(store) => store(inflow.received, into, piece),
                                None => stream_copy(into, piece),
                            })?,
                            false => link.try_recv(into)?,
                        };
                        inflow.received += count;
                        count
                    }
                    None if !inflow.is_short && self.deferrals < DEFERRALS => {
                        self.deferrals += 1;
                        matching.ready.push(Ready::Call(inflow.receive));
                        0
                    }
                    None => {
                        let count = append(link, &mut inflow.stored, *left)?;
                        matching
                            .ready
                            .extend((count > 0).then_some(Ready::Call(inflow.receive)));
                        count
                    }
                };
                self.data_read += count as u64;
                *left -= count;
                count
            }
        };
        match std::mem::replace(&mut self.reading, NEXT_HEADER) {
            Reading::Eager(info, bytes) if bytes.len() as u64 == info.bytes => {
                matching.arrive(Envelope {
                    source: self.peer,
                    info,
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
            Frame::Eager(info) => {
                self.peers_credit = spend(self.peers_credit, info.bytes)?;
                return Some(Reading::Eager(
                    info,
                    Vec::with_capacity(info.bytes as usize),
                ));
            }
            Frame::Announce { id, info } => {
                let in_place = (self.offered.take())
                    .filter(|(offered, _)| *offered == id && info.bytes > MAX_EAGER_BYTES as u64)
                    .map(|(_, reading)| reading);
                let inflow = Inflow {
                    in_place,
                    ..Inflow::default()
                };
                let fresh = self.inflows.insert(id, inflow).is_none();
                // A message leaves the sender's count a little before it leaves this one.
                (fresh && self.inflows.len() <= 2 * MAX_ANNOUNCED).then_some(())?;
                matching.arrive(Envelope {
                    source: self.peer,
                    info,
                    body: Body::Announced(id),
                });
            }
            // A send that was dropped is no longer there.
            Frame::Grant { id, bytes } => {
                self.outflows
                    .entry(id)
                    .and_modify(|outflow| outflow.granted = Some(bytes));
                matching.ready.push(Ready::Call(id));
            }
            Frame::Offer {
                id,
                start,
                position,
                bytes,
            } => {
                let range = start as usize..(start as usize).checked_add(bytes as usize)?;
                (!range.is_empty()).then_some(())?;
                self.offered = Some((id, in_place::Reading::new(Offer { position, range })));
            }
            Frame::Made { id, bytes } => match (&mut self.offered, self.inflows.get_mut(&id)) {
                (Some((offered, reading)), _) if *offered == id => reading.made = bytes as usize,
                (
                    _,
                    Some(Inflow {
                        in_place: Some(reading),
                        receive,
                        ..
                    }),
                ) => {
                    reading.made = bytes as usize;
                    matching.ready.push(Ready::Call(*receive));
                }
                // The receive has granted it instead.
                _ => {}
            },
            Frame::Read { id } => {
                if let Some(outflow) = self.outflows.get_mut(&id) {
                    outflow.was_read = (!outflow.offered.is_empty()).then_some(true)?;
                }
                matching.ready.push(Ready::Call(id));
            }
            Frame::Confirm { id } => {
                let inflow = self.inflows.get_mut(&id)?;
                let has_ends = inflow.stored.len() as u64 == inflow.granted;
                let reading = inflow
                    .in_place
                    .as_mut()
                    .filter(|it| it.is_copied() && has_ends)?;
                reading.is_confirmed = true;
                matching.ready.push(Ready::Call(inflow.receive));
            }
            Frame::Data { id, bytes } => {
                let inflow = self.inflows.get(&id)?;
                let room = inflow.granted - (inflow.received + inflow.stored.len()) as u64;
                return (bytes <= room).then_some(Reading::Data {
                    id,
                    left: bytes as usize,
                });
            }
            Frame::Credit(repaid) => {
                for (index, credit) in self.credit.iter_mut().enumerate() {
                    *credit = credit
                        .checked_add(repaid[index])
                        .filter(|&sum| sum <= CREDIT[index])?;
                }
            }
        }
        Some(NEXT_HEADER)
    }
}

impl Inflow {
    fn collect_stored(&mut self, buffer: &mut [u8]) {
        buffer[self.received..][..self.stored.len()].copy_from_slice(&self.stored);
        self.received += self.stored.len();
        self.stored.clear();
    }
}

/// What is left of `credit` after a message of `bytes`, if it is enough.
fn spend([messages, room]: [u64; 2], bytes: u64) -> Option<[u64; 2]> {
    Some([messages.checked_sub(1)?, room.checked_sub(bytes)?])
}

/// Moves arrived bytes into `into`, past the cache.
fn stream(
    link: &mut dyn Link,
    into: &mut [u8],
    copy: impl FnOnce(&mut [u8], &[u8]),
) -> Result<usize, LinkError> {
    let arrived = link.peek(into.len())?;
    let count = arrived.len().min(into.len());
    copy(&mut into[..count], &arrived[..count]);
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
