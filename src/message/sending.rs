//! The future of a send.

use super::Messages;
use super::engine::SendStage;
use super::frame::{ElementType, MessageInfo};
use super::request::Request;
use crate::Result;
use std::borrow::Cow;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

/// A message on its way out. Dropping it while it waits for its receive, or is partly sent, fails
/// the gang.
#[must_use = "dropping an unfinished send fails the gang"]
pub struct Sending<'a> {
    request: Request<'a, SendStage>,
    to: usize,
    payload: Cow<'a, [u8]>,
}

impl<'a> Sending<'a> {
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
        payload: &'a [u8],
        element: ElementType,
        to: usize,
        tag: u64,
    ) -> Self {
        Self::of(messages, Ok(payload.into()), element, to, tag)
    }

    /// A send of `payload`, or one that is refused with its error.
    pub(crate) fn of(
        messages: &'a Arc<Messages>,
        payload: Result<Cow<'a, [u8]>>,
        element: ElementType,
        to: usize,
        tag: u64,
    ) -> Self {
        let request = Request::new(messages, ("send", Some(to), tag), |engine| {
            let payload = payload.as_deref().map_err(Clone::clone)?;
            let bytes = payload.len() as u64;
            engine.begin_send(
                to,
                MessageInfo {
                    tag,
                    element,
                    bytes,
                },
                payload,
            )
        });
        Self {
            request,
            to,
            payload: payload.unwrap_or_default(),
        }
    }

    /// Whether it can finish with no answer from the receiver.
    pub(crate) fn needs_no_receive(&self) -> bool {
        matches!(self.request.state(), Some(SendStage::Posted(_)))
    }
}

impl Future for Sending<'_> {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self {
            request,
            to,
            payload,
        } = self.get_mut();
        ready!(request.poll(cx, |engine, progress, stage, now| {
            (engine.advance_send(progress, (*to, stage, payload), now)).then_some(Ok(()))
        }))?;
        request.trace(*to, payload.len());
        Poll::Ready(Ok(()))
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        (self.request).cancel(|engine, stage| engine.is_sent(self.to, stage));
    }
}
