//! The messages that wait for their links, in the order in which they must go.

use crate::driver::transfer::lost;
use crate::fingerprint::{Fingerprint, HEADER_BYTES};
use crate::{Error, Transport};
use core::ops::Range;
use std::{collections::VecDeque, sync::Arc, vec::Vec};

/// Bytes that may be on their way to several ranks.
pub(super) type Coded = Arc<Vec<u8>>;

pub(super) enum Payload {
    /// These bytes of the call's input.
    Input(Range<usize>),
    /// So many of these.
    Coded(Coded, usize),
}

#[derive(Default)]
pub(super) struct Outbox {
    messages: VecDeque<(usize, Payload)>,
    /// The bytes of the first that have gone, header included.
    sent: usize,
    /// Buffers to use again, the one that will be free first at the front.
    buffers: VecDeque<Coded>,
}

impl Outbox {
    pub fn post(&mut self, to: usize, payload: Payload) {
        self.messages.push_back((to, payload));
    }

    /// Makes `buffer` one of `length` bytes that no message refers to.
    pub fn renew<'a>(&mut self, buffer: &'a mut Coded, length: usize) -> &'a mut [u8] {
        if Arc::strong_count(buffer) > 1 {
            let free = self
                .buffers
                .pop_front_if(|oldest| Arc::strong_count(oldest) == 1);
            let busy = core::mem::replace(buffer, free.unwrap_or_default());
            self.buffers.push_back(busy);
        }
        let bytes = Arc::make_mut(buffer);
        bytes.resize(bytes.len().max(length), 0);
        &mut bytes[..length]
    }

    /// Sends what the links take. Returns the rank whose link is full, if one is.
    pub fn push(
        &mut self,
        transport: &mut impl Transport,
        fingerprint: &Fingerprint,
        input: &[u8],
    ) -> Result<Option<usize>, Error> {
        while let Some(&(to, ref payload)) = self.messages.front() {
            let payload = match payload {
                Payload::Input(range) => &input[range.clone()],
                Payload::Coded(bytes, length) => &bytes[..*length],
            };
            let header = fingerprint.encode(payload.len());
            let head = &header[self.sent.min(HEADER_BYTES)..];
            let body = &payload[self.sent.saturating_sub(HEADER_BYTES)..];
            match transport.try_send(to, head, body).map_err(lost(to))? {
                0 => return Ok(Some(to)),
                taken if taken < head.len() + body.len() => self.sent += taken,
                _ => {
                    self.sent = 0;
                    self.messages.pop_front();
                }
            }
        }
        Ok(None)
    }
}
