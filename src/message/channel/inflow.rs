//! A channel's side of this rank's receives: what it grants, and the credit that it gives back.

use super::{CREDIT, Channel, Destination};
use crate::message::frame::{Frame, MessageInfo};
use rallier_core::outgrows_cache;

/// How far a receive's grants run ahead of it.
const WINDOW: u64 = 4 << 20;

impl Channel {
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
            if let Some(count) = reading.copy(source, destination.buffer, outgrows_cache(total)) {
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
}
