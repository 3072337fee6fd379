//! A channel's side of this rank's sends.

use super::{BYTES_PER_POLL, Channel, Outflow, Payload, spend};
use crate::message::engine::Ready;
use crate::message::frame::{Frame, MessageInfo};
use crate::message::{MAX_EAGER_BYTES, in_place};
use rallier_core::host::Offer;
use rallier_core::link::Directions;

/// The bytes of a frame of data: one frame of a ring, or one system call's worth.
const PIECE_IN_MEMORY: usize = 64 << 10;
const PIECE: usize = 256 << 10;

impl Channel {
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
}
