//! The future of a receive.

use super::Messages;
use super::engine::RecvState;
use super::frame::ElementType;
use super::request::{Engine, Request};
use crate::Result;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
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

/// A message on its way in. Dropping it loses nothing until it has begun to take a message of
/// more than [`MAX_EAGER_BYTES`](crate::MAX_EAGER_BYTES); after that it fails the gang.
#[must_use = "a receive does nothing unless it is polled"]
pub struct Receiving<'a> {
    request: Request<'a, RecvState>,
    buffer: &'a mut [u8],
    element_bytes: usize,
}

impl<'a> Receiving<'a> {
    /// Gives this message another timeout than the gang's.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout = timeout;
        self
    }

    /// How long it has gone without progress, which is what its timeout counts.
    pub fn idle_time(&self) -> Duration {
        self.request.idle()
    }

    pub(crate) fn new(
        messages: &'a Arc<Messages>,
        buffer: &'a mut [u8],
        element: ElementType,
        from: Option<usize>,
        tag: u64,
    ) -> Self {
        let post = |engine: &mut Engine| Ok(engine.post_recv(from, tag, (element, buffer.len())));
        Self {
            request: Request::new(messages, ("recv", from, tag), post),
            buffer,
            element_bytes: element.data_type.size(),
        }
    }
}

impl Future for Receiving<'_> {
    type Output = Result<Received>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Received>> {
        let Self {
            request,
            buffer,
            element_bytes,
        } = self.get_mut();
        let received = ready!(request.poll(cx, |engine, progress, recv, now| {
            engine.advance_recv(progress, (recv, buffer), now)
        }))?;
        request.trace(received.source, received.len * *element_bytes);
        Poll::Ready(Ok(received))
    }
}

impl Drop for Receiving<'_> {
    fn drop(&mut self) {
        self.request.cancel(|engine, recv| {
            engine.withdraw(recv.posted);
            recv.incoming.is_none()
        });
    }
}
