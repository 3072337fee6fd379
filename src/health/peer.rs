//! What one rank knows of another from its control connections, however often those are reset.
//!
//! A firewall can reset connections and refuse new ones, so neither proves that a peer has exited.
//! A refusal does when it comes from this host's kernel, or after the peer has closed a connection
//! in order.

use super::messages::{ControlMessage, Frame};
use crate::net::frame;
use crate::runtime::clock;
use std::collections::VecDeque;
use std::time::Duration;

/// After one connection has closed, an exited peer's frames can arrive on another for this long.
const LAST_FRAMES: Duration = Duration::from_secs(1);

/// It does no I/O and reads no clock.
#[derive(Default)]
pub(super) struct Peer {
    /// The last frames of those `sent`, which the next connection repeats.
    unacknowledged: VecDeque<Vec<u8>>,
    sent: u64,
    received: u64,
    /// When it closed a connection in order, unless it has been heard long after.
    closed_at: Option<Duration>,
    pub refuses: bool,
    pub has_exited: bool,
    pub heard: Duration,
}

impl Peer {
    pub fn connected(&mut self, now: Duration) {
        (self.heard, self.refuses) = (now, false);
    }

    /// Notes that it closed a connection in order. True if that is news.
    pub fn closed(&mut self, now: Duration) -> bool {
        self.closed_at.replace(now).is_none()
    }

    pub fn refused(&mut self, is_on_this_host: bool) {
        self.refuses = true;
        self.has_exited |= is_on_this_host || self.closed_at.is_some();
    }

    /// The frame to write for `message`.
    pub fn send(&mut self, gang: u64, message: ControlMessage) -> &[u8] {
        let number = self.sent;
        self.sent += 1;
        self.unacknowledged.push_back_mut(frame(&Frame::Message {
            number,
            gang,
            message,
        }))
    }

    pub fn heartbeat(&self) -> Vec<u8> {
        let received = self.received;
        frame(&Frame::Heartbeat { received })
    }

    /// The frames with which a new connection begins.
    pub fn repeats(&mut self) -> &[Vec<u8>] {
        self.unacknowledged.make_contiguous()
    }

    /// The gang and the message in `frame`, unless it has none or is a repeat.
    pub fn receive(&mut self, frame: Frame, now: Duration) -> Option<(u64, ControlMessage)> {
        self.heard = now;
        (self.closed_at).take_if(|at| clock::between(*at, now) > LAST_FRAMES);
        match frame {
            Frame::Heartbeat { received } => {
                let kept = self.sent.saturating_sub(received) as usize;
                let done = self.unacknowledged.len().saturating_sub(kept);
                self.unacknowledged.drain(..done);
                None
            }
            Frame::Message {
                number,
                gang,
                message,
            } => (number == self.received).then(|| {
                self.received += 1;
                (gang, message)
            }),
        }
    }
}
