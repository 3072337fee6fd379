//! The sending half of a message link.

use super::engine::Ready;
use super::frame::Frame;
use crate::link::Port;
use rallier_core::LinkError;
use std::collections::VecDeque;

/// Keeps what the link has not taken of a frame, so that a future that is no longer polled never
/// leaves half a frame in the way of the others.
#[derive(Default)]
pub(super) struct Outbox {
    unsent: VecDeque<u8>,
    /// The bytes that the link has taken, and those that were ever put here.
    pub sent: u64,
    posted: u64,
    /// Those of the sent that will arrive with no further call.
    pub flushed: u64,
    /// The calls that wait until `flushed` has reached some count.
    flushing: VecDeque<(u64, u64)>,
    /// Reading goes on after this, to drain what the peer sent.
    pub broken: Option<LinkError>,
}

impl Outbox {
    fn write(&mut self, port: &mut Port, head: &[u8], body: &[u8]) -> usize {
        let written = port.link().try_send(head, body).unwrap_or_else(|cause| {
            self.broken = Some(cause);
            0
        });
        self.sent += written as u64;
        written
    }

    /// Sends what was kept, and has the link push out what it holds.
    pub fn flush(&mut self, port: &mut Port) {
        self.send_kept(port);
        if self.flushed < self.sent && self.broken.is_none() {
            match port.try_flush() {
                Ok(true) => self.flushed = self.sent,
                Ok(false) => {}
                Err(cause) => self.broken = Some(cause),
            }
        }
    }

    fn send_kept(&mut self, port: &mut Port) {
        while !self.unsent.is_empty() && self.broken.is_none() {
            let unsent = std::mem::take(&mut self.unsent);
            let written = self.write(port, &[], unsent.as_slices().0);
            self.unsent = unsent;
            self.unsent.drain(..written);
            if written == 0 {
                break;
            }
        }
    }

    /// Sends a frame now or later.
    pub fn post(&mut self, port: Option<&mut Port>, frame: Frame, payload: &[u8]) {
        if !port.is_some_and(|port| self.offer(port, frame, payload)) {
            self.keep(&frame.encode(), payload, 0);
        }
    }

    /// Sends a frame if the link takes some of it now.
    pub fn offer(&mut self, port: &mut Port, frame: Frame, payload: &[u8]) -> bool {
        self.send_kept(port);
        if !self.unsent.is_empty() || self.broken.is_some() {
            return false;
        }
        let (padding, header) = (frame.padding(), frame.encode());
        let padded = [padding.map_or(header, Frame::encode), header];
        let head = padded[usize::from(padding.is_none())..].as_flattened();
        let mut written = self.write(port, head, payload);
        // A link may take a long frame in parts, and what is kept is copied twice.
        while let Some(rest @ [_, ..]) = written
            .checked_sub(head.len())
            .map(|start| &payload[start..])
        {
            match self.write(port, &[], rest) {
                0 => break,
                more => written += more,
            }
        }
        if written > 0 {
            self.keep(head, payload, written);
        }
        // Also when it took nothing, since what it holds may be why.
        self.flush(port);
        written > 0
    }

    fn keep(&mut self, head: &[u8], payload: &[u8], written: usize) {
        self.posted += (head.len() + payload.len()) as u64;
        if self.broken.is_none() && written < head.len() + payload.len() {
            self.unsent.extend(&head[written.min(head.len())..]);
            self.unsent
                .extend(&payload[written.saturating_sub(head.len())..]);
        }
    }

    /// The count that `flushed` reaches when all so far has gone. Call `id` is then reported as ready.
    pub fn notify_when_flushed(&mut self, id: u64) -> u64 {
        if self.flushed < self.posted && self.flushing.back() != Some(&(self.posted, id)) {
            self.flushing.push_back((self.posted, id));
        }
        self.posted
    }

    pub fn report_flushed(&mut self, ready: &mut Vec<Ready>) {
        let is_over = |&mut (end, _): &mut (u64, u64)| end <= self.flushed || self.broken.is_some();
        while let Some((_, id)) = self.flushing.pop_front_if(is_over) {
            ready.push(Ready::Call(id));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.flushed == self.posted
    }
}
