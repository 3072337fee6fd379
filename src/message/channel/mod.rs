//! The message protocol with one peer.
//!
//! A small message goes at once, on credit, into the receiver's queue. Any other is announced,
//! and its bytes go only as its receive grants them. So whoever polls can always empty the link,
//! into bounded memory, and an unmatched message never blocks those behind it.

mod inflow;
mod outflow;
mod reader;

use super::engine::Ready;
use super::frame::{Frame, HEADER_BYTES, MessageInfo};
use super::in_place;
use super::matching::Matching;
use super::outbox::Outbox;
use crate::link::shared::PeerMemory;
use crate::link::{LinkTable, Port};
use rallier_core::LinkError;
use rallier_core::link::Directions;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

/// The eager messages that one peer may have waiting here, and their bytes. That is twice what
/// [`MAX_EAGER_BYTES`](super::MAX_EAGER_BYTES) promises, since credit is given back a quarter at a time.
const CREDIT: [u64; 2] = [128 << 10, 256 << 10];
/// The most announced messages that one peer may have in flight to another.
pub(super) const MAX_ANNOUNCED: usize = 1 << 16;
/// About the most that one poll moves, so that grants keep coming and other tasks get a turn.
const BYTES_PER_POLL: usize = 1 << 20;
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
