//! The protocol of one line: go-back-N with a window. It does no I/O, and reads no clock.
//!
//! A line may damage and lose frames, and repeat them at any later time. So a `Hello` that comes after
//! the greeting is answered by a probe, and only the answer to that shows that the peer has restarted.

use super::frame::{Header, Kind, PAYLOAD_BYTES, Route};
use crate::LinkError;
use crate::ring::Ring;

/// The most bytes of a ring. A header tells of its room in 16 bits.
pub const MOST_RING_BYTES: usize = 1 << 14;
/// The most ticks between two tries.
const MOST_PATIENCE: u8 = 8;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    New,
    Greeted,
    Open,
    Ended(LinkError),
}

pub struct Line<'s> {
    route: Route,
    phase: Phase,
    /// What the peer has yet to acknowledge, and what the driver has yet to take.
    outgoing: (Ring, &'s mut [u8]),
    incoming: (Ring, &'s mut [u8]),
    /// The position of `outgoing`, how much of it is sent, and how much the peer has room for.
    acknowledged: u64,
    sent: usize,
    room: usize,
    /// The position after `incoming`, and the limit that the peer was last told.
    received: u64,
    told: u64,
    owes_frame: bool,
    probes: bool,
    /// While it is new: how far a peer that knew its predecessor says it has received.
    heard: Option<u64>,
    /// The ticks since the last try or the last progress, and how many may pass.
    ticks: u8,
    patience: u8,
}

impl<'s> Line<'s> {
    pub fn new(route: Route, storage: &'s mut [u8]) -> Self {
        let (outgoing, incoming) = storage.split_at_mut(storage.len() / 2);
        Self {
            route,
            phase: Phase::New,
            outgoing: (Ring::default(), outgoing),
            incoming: (Ring::default(), incoming),
            acknowledged: 0,
            sent: 0,
            room: 0,
            received: 0,
            told: 0,
            owes_frame: true,
            probes: false,
            heard: None,
            ticks: 0,
            patience: 1,
        }
    }

    fn check(&self) -> Result<(), LinkError> {
        match self.phase {
            Phase::Ended(cause) => Err(cause),
            _ => Ok(()),
        }
    }

    pub fn end(&mut self, cause: LinkError) {
        if self.check().is_ok() {
            (self.phase, self.owes_frame) = (Phase::Ended(cause), true);
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<usize, LinkError> {
        self.check()?;
        Ok(self.outgoing.0.push(self.outgoing.1, bytes))
    }

    pub fn read(&self, into: &mut [u8]) -> Result<usize, LinkError> {
        match self.incoming.0.len() {
            0 => self.check().map(|()| 0),
            _ => Ok(self.incoming.0.copy(self.incoming.1, 0, into)),
        }
    }

    pub fn discard(&mut self, count: usize) {
        self.incoming.0.discard(self.incoming.1, count);
        let untold = (self.limit() - self.told) as usize;
        self.owes_frame |= 2 * untold >= self.incoming.1.len();
    }

    pub fn is_flushed(&self) -> Result<bool, LinkError> {
        match self.outgoing.0.len() {
            0 => Ok(true),
            _ => self.check().map(|()| false),
        }
    }

    pub fn is_full(&self) -> bool {
        self.outgoing.0.len() == self.outgoing.1.len() && self.check().is_ok()
    }

    fn limit(&self) -> u64 {
        let room = self.incoming.1.len() - self.incoming.0.len();
        self.received + room as u64
    }

    /// Takes in a frame, and says whether the driver has something new to see.
    pub fn receive(&mut self, header: Header, payload: &[u8]) -> bool {
        let Route { from, to, size } = header.route;
        // A two-wire bus hands a sender its own frames.
        if header.route == self.route {
            return false;
        }
        if (to, from, size) != (self.route.from, self.route.to, self.route.size) {
            self.end(LinkError::Corrupt);
            return true;
        }
        match (self.phase, header.kind) {
            // A new end has no streams with the peer that has ended.
            (Phase::New | Phase::Ended(_), Kind::End) => {}
            (Phase::New, Kind::Data | Kind::Probe) => {
                (self.heard, self.owes_frame) = (Some(header.received), true);
            }
            (Phase::Ended(_), _) => self.owes_frame = true,
            (Phase::New | Phase::Greeted, Kind::Hello | Kind::Restarted) => {
                (self.phase, self.owes_frame) = (Phase::Greeted, true);
            }
            (Phase::Open, Kind::Hello | Kind::Restarted) => {
                let is_answer = header.kind == Kind::Restarted && header.position == self.received;
                // Until the peer has acknowledged a byte, a `Welcome` may be on its way to it. One
                // that had restarted would take that for its own, and never answer the probe.
                if is_answer || self.acknowledged == 0 {
                    self.end(LinkError::Closed);
                    return true;
                }
                (self.probes, self.owes_frame) = (true, true);
            }
            (_, kind) => {
                self.phase = Phase::Open;
                self.owes_frame |= kind != Kind::Data || !payload.is_empty();
                let moved = self.acknowledge(header) | self.accept(header.position, payload);
                if kind == Kind::End {
                    self.end(LinkError::Closed);
                }
                return moved || self.check().is_err();
            }
        }
        false
    }

    fn acknowledge(&mut self, header: Header) -> bool {
        // A frame that the line has repeated may be behind.
        let Some(count) = header.received.checked_sub(self.acknowledged) else {
            return false;
        };
        let count = usize::try_from(count).unwrap_or(usize::MAX);
        if count > self.outgoing.0.len() {
            self.end(LinkError::Corrupt);
            return false;
        }
        self.outgoing.0.discard(self.outgoing.1, count);
        self.acknowledged = header.received;
        self.sent = self.sent.saturating_sub(count);
        self.room = header.room.into();
        if count > 0 {
            (self.ticks, self.patience) = (0, 1);
        }
        count > 0
    }

    fn accept(&mut self, position: u64, payload: &[u8]) -> bool {
        // After a gap, this is far beyond the payload's end.
        let known = usize::try_from(self.received.wrapping_sub(position)).unwrap_or(usize::MAX);
        let new = payload.get(known..).unwrap_or_default();
        let count = self.incoming.0.push(self.incoming.1, new);
        self.received += count as u64;
        count > 0
    }

    /// The next frame to send, if there is one, and how much of `payload` it has filled.
    pub fn transmit(&mut self, payload: &mut [u8; PAYLOAD_BYTES]) -> Option<(Header, usize)> {
        let kind = match self.phase {
            Phase::New if self.heard.is_some() => Kind::Restarted,
            Phase::New => Kind::Hello,
            Phase::Greeted => Kind::Welcome,
            Phase::Open if self.probes => Kind::Probe,
            Phase::Open => Kind::Data,
            Phase::Ended(_) => Kind::End,
        };
        let most = match self.phase {
            Phase::Open => self.room.saturating_sub(self.sent).min(PAYLOAD_BYTES),
            _ => 0,
        };
        let (ring, space) = &self.outgoing;
        let count = ring.copy(space, self.sent, &mut payload[..most]);
        if count == 0 && !self.owes_frame {
            return None;
        }
        (self.owes_frame, self.probes, self.told) = (false, false, self.limit());
        let header = Header {
            kind,
            route: self.route,
            position: (self.heard.filter(|_| kind == Kind::Restarted))
                .unwrap_or(self.acknowledged + self.sent as u64),
            received: self.received,
            room: (self.told - self.received) as u16,
        };
        if count > 0 {
            (self.sent, self.ticks) = (self.sent + count, 0);
        }
        Some((header, count))
    }

    /// Goes back to the first unacknowledged byte if the peer has been silent for too long.
    pub fn tick(&mut self) {
        if self.is_flushed() != Ok(false) {
            return;
        }
        self.ticks += 1;
        if self.ticks > self.patience {
            // A slow line must not be flooded.
            (self.ticks, self.patience) = (0, (2 * self.patience).min(MOST_PATIENCE));
            (self.sent, self.probes, self.owes_frame) = (0, true, true);
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use super::super::frame::{Decoder, FRAME_BYTES, encode};
    use super::*;
    use std::vec::Vec;

    fn line(from: u8, storage: &mut [u8]) -> Line<'_> {
        Line::new(
            Route {
                from,
                to: 1 - from,
                size: 2,
            },
            storage,
        )
    }

    fn deliver(wire: &[u8], to: &mut Line<'_>) {
        let mut decoder = Decoder::new();
        for &byte in wire {
            if let Some((header, payload)) = decoder.push(byte) {
                to.receive(header, payload);
            }
        }
    }

    /// Moves frames both ways for a few turns, and adds them to the logs of their receivers.
    fn exchange(lines: &mut [Line<'_>; 2], logs: &mut [Vec<u8>; 2]) {
        let (mut payload, mut frame) = ([0; PAYLOAD_BYTES], [0; FRAME_BYTES]);
        for from in [0, 1, 0, 1, 0, 1] {
            while let Some((header, count)) = lines[from].transmit(&mut payload) {
                let wire = encode(header, &payload[..count], &mut frame);
                logs[1 - from].extend_from_slice(wire);
                deliver(wire, &mut lines[1 - from]);
            }
        }
    }

    #[test]
    fn old_frames_change_nothing_and_a_restart_is_still_seen() {
        let [mut first, mut second, mut third] = [[0; 512]; 3];
        let mut lines = [line(0, &mut first), line(1, &mut second)];
        let (mut old, mut got) = ([Vec::new(), Vec::new()], [0; 256]);
        // The first frames come again at every distance up to 75 KiB, exactly 64 KiB among them.
        for round in 0..300u32 {
            let bytes = [(round % 251) as u8; 256];
            for line in &mut lines {
                assert_eq!(line.write(&bytes), Ok(256));
            }
            match round {
                0 => exchange(&mut lines, &mut old),
                _ => exchange(&mut lines, &mut Default::default()),
            }
            for (line, old) in lines.iter_mut().zip(&old) {
                assert_eq!((line.read(&mut got), got), (Ok(256), bytes));
                line.discard(256);
                deliver(old, line);
                assert_eq!(line.read(&mut got), Ok(0), "round {round}");
            }
            exchange(&mut lines, &mut Default::default());
        }
        lines[1] = line(1, &mut third);
        exchange(&mut lines, &mut old);
        assert_eq!(lines[0].read(&mut got), Err(LinkError::Closed));
    }
}
