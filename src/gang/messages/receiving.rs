//! The future of a receive.

use super::channel::Landing;
use super::errand::Errand;
use super::frame::Label;
use super::mailroom::Mailroom;
use super::matching::{Body, Wish};
use crate::control::lock;
use crate::gang::{Inner, invalid};
use crate::{DataType, Result};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

/// What a receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The rank that sent it.
    pub source: usize,
    /// Its tag.
    pub tag: u64,
    /// Its number of elements.
    pub len: usize,
}

/// A message on its way in. Dropping it loses nothing until it has begun to take a message in
/// parts; after that it fails the gang.
#[must_use = "a receive does nothing unless it is polled"]
pub struct Receiving<'a> {
    errand: Errand<'a>,
    sink: Sink<'a>,
}

struct Sink<'a> {
    buffer: &'a mut [u8],
    data_type: DataType,
    stream: Option<Stream>,
}

/// An announced message that is arriving.
#[derive(Clone, Copy)]
struct Stream {
    source: usize,
    id: u64,
    bytes: usize,
    landed: usize,
}

impl<'a> Receiving<'a> {
    /// Gives this message another timeout than the gang's.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.errand.timeout = timeout;
        self
    }

    pub(super) fn new(
        gang: &'a Inner,
        buffer: &'a mut [u8],
        data_type: DataType,
        from: Option<usize>,
        tag: u64,
    ) -> Self {
        let mut errand = Errand::new(gang, "recv", from, tag);
        if errand.refusal.is_none() {
            let mut room = lock(&gang.mailroom);
            errand.id = room.next_id();
            room.matching.post(errand.wish());
        }
        Self {
            errand,
            sink: Sink {
                buffer,
                data_type,
                stream: None,
            },
        }
    }
}

impl Errand<'_> {
    fn wish(&self) -> Wish {
        let (id, from, tag) = (self.id, self.peer, self.tag);
        Wish { id, from, tag }
    }
}

impl Sink<'_> {
    fn advance(
        &mut self,
        errand: &mut Errand<'_>,
        room: &mut Mailroom,
    ) -> Option<Result<Received>> {
        let first = self.stream.is_none();
        if first {
            let wish = errand.wish();
            let (source, label) = room.matching.peek(wish).or_else(|| {
                room.pump(errand.peer, None);
                room.matching.peek(wish)
            })?;
            if let Err(error) = self.check(source, label) {
                room.matching.withdraw(wish);
                room.stir();
                return Some(Err(error));
            }
            let bytes = label.bytes as usize;
            match room.matching.take(wish)? {
                Body::Eager(payload) => {
                    self.buffer[..bytes].copy_from_slice(&payload);
                    room.channel(source).repay(label);
                    return Some(Ok(self.received(errand, source, bytes)));
                }
                Body::Announced(id) => {
                    self.stream = Some(Stream {
                        source,
                        id,
                        bytes,
                        landed: 0,
                    })
                }
            }
            (errand.peer, errand.idle_since) = (Some(source), None);
        }
        let stream = self.stream.as_mut()?;
        let Stream {
            source, id, bytes, ..
        } = *stream;
        if first || stream.landed < bytes {
            let landing = &mut Landing {
                id,
                buffer: &mut self.buffer[..bytes],
            };
            if !first {
                room.pump(Some(source), Some(landing));
            }
            let landed = room.channel(source).continue_receive(landing, first);
            if std::mem::replace(&mut stream.landed, landed) < landed {
                errand.idle_since = None;
            }
        } else {
            room.pump(Some(source), None);
        }
        // An empty message is complete at once, but its sender waits for the grant.
        let outbox = &room.channel(source).outbox;
        let granted = bytes > 0 || outbox.sent == outbox.posted;
        (stream.landed == bytes && granted).then(|| Ok(self.received(errand, source, bytes)))
    }

    fn check(&self, source: usize, label: Label) -> Result<()> {
        let (ours, theirs) = (self.data_type, label.data_type);
        if ours == theirs && label.bytes <= self.buffer.len() as u64 {
            return Ok(());
        }
        let (tag, sent, room) = (
            label.tag,
            label.bytes / theirs.size() as u64,
            self.buffer.len() / ours.size(),
        );
        let message = format!(
            "the message from rank {source} with tag {tag} is {sent} {theirs}, but the buffer is \
             {room} {ours}; it stays queued for a buffer that fits"
        );
        Err(invalid("recv", message).blaming([source]))
    }

    fn received(&self, errand: &Errand<'_>, source: usize, bytes: usize) -> Received {
        errand.trace(source, bytes);
        Received {
            source,
            tag: errand.tag,
            len: bytes / self.data_type.size(),
        }
    }
}

impl Future for Receiving<'_> {
    type Output = Result<Received>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Received>> {
        let Self { errand, sink } = self.get_mut();
        errand.poll(cx, |errand, room| sink.advance(errand, room))
    }
}

impl Drop for Receiving<'_> {
    fn drop(&mut self) {
        let gang = self.errand.gang;
        if !self.errand.is_under_way() {
            return;
        }
        if self.sink.stream.is_some() {
            return gang.abandon("recv");
        }
        lock(&gang.mailroom).matching.withdraw(self.errand.wish());
        gang.membership.wakers.wake_all();
    }
}
