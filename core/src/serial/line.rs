//! The protocol of one line: go-back-N with a window. It does no I/O, and reads no clock.
//!
//! A line may damage, lose and repeat frames, but it keeps their order. So a `Hello` that comes after the
//! greeting means that the peer has restarted.

use super::frame::{Header, Kind, PAYLOAD_BYTES, Route};
use crate::LinkError;
use crate::ring::Ring;

/// The most bytes of a ring: few enough that wrapped positions can be compared.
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
    acknowledged: u16,
    sent: usize,
    room: usize,
    /// The position after `incoming`, and the limit that the peer was last told.
    received: u16,
    told: u16,
    owes_frame: bool,
    probes: bool,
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
        let untold = usize::from(self.limit().wrapping_sub(self.told));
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

    fn limit(&self) -> u16 {
        let room = self.incoming.1.len() - self.incoming.0.len();
        self.received.wrapping_add(room as u16)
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
            (Phase::New, Kind::Data | Kind::Probe) | (Phase::Ended(_), _) => self.owes_frame = true,
            (Phase::New | Phase::Greeted, Kind::Hello) => {
                (self.phase, self.owes_frame) = (Phase::Greeted, true);
            }
            (Phase::Open, Kind::Hello) => {
                self.end(LinkError::Closed);
                return true;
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
        let Ok(count) = usize::try_from(header.received.wrapping_sub(self.acknowledged) as i16)
        else {
            return false;
        };
        if count > self.outgoing.0.len() {
            self.end(LinkError::Corrupt);
            return false;
        }
        self.outgoing.0.discard(self.outgoing.1, count);
        self.acknowledged = header.received;
        self.sent = self.sent.saturating_sub(count);
        self.room = header.limit.wrapping_sub(header.received).into();
        if count > 0 {
            (self.ticks, self.patience) = (0, 1);
        }
        count > 0
    }

    fn accept(&mut self, position: u16, payload: &[u8]) -> bool {
        // After a gap, this is far beyond the payload's end.
        let known = usize::from(self.received.wrapping_sub(position));
        let new = payload.get(known..).unwrap_or_default();
        let count = self.incoming.0.push(self.incoming.1, new);
        self.received = self.received.wrapping_add(count as u16);
        count > 0
    }

    /// The next frame to send, if there is one, and how much of `payload` it has filled.
    pub fn transmit(&mut self, payload: &mut [u8; PAYLOAD_BYTES]) -> Option<(Header, usize)> {
        let kind = match self.phase {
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
            position: self.acknowledged.wrapping_add(self.sent as u16),
            received: self.received,
            limit: self.told,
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
