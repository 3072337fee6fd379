//! The future of a send.

use super::Messages;
use super::channel::BYTES_PER_POLL;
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

/// How much a source makes at a time, so that it is still in the core's cache when it is sent.
#[cfg(feature = "params")]
const FRESH_BYTES: usize = 128 << 10;

/// Bytes that are made from the front to the back. They must not lie in a shared buffer, all of
/// which a receiver would read at once.
#[cfg(feature = "params")]
pub(crate) trait Source {
    /// Lends all the bytes to `read`. Those before `end` have their final values.
    fn lend<R>(&self, end: usize, read: impl FnOnce(&[u8]) -> R) -> R;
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
        let given = payload.as_deref().map_err(Clone::clone);
        let request = begin(messages, given, element, to, tag);
        Self {
            request,
            to,
            payload: payload.unwrap_or_default(),
        }
    }

    /// Sends a `range` of the bytes of `source`, and asks it for them only as the link takes them.
    #[cfg(feature = "params")]
    pub(crate) async fn from_source(
        messages: &'a Arc<Messages>,
        source: &impl Source,
        range: std::ops::Range<usize>,
        to: usize,
        tag: u64,
    ) -> Result<()> {
        let (element, start) = (ElementType::of::<u8>(None), range.start);
        let request = source.lend(start + super::MAX_EAGER_BYTES, |all| {
            begin(messages, Ok(&all[range.clone()]), element, to, tag)
        });
        let payload = Cow::default();
        let mut sending = Self {
            request,
            to,
            payload,
        };
        let sent = |sending: &Self| match sending.request.state() {
            Some(&SendStage::Announced(sent)) => sent,
            _ => range.len(),
        };
        std::future::poll_fn(|cx| {
            for _ in 0..BYTES_PER_POLL / FRESH_BYTES {
                let end = sent(&sending) + FRESH_BYTES;
                let outcome = source.lend(start + end, |all| {
                    advance(
                        &mut sending.request,
                        (to, &all[range.clone()]),
                        FRESH_BYTES,
                        cx,
                    )
                });
                if outcome.is_ready() || sent(&sending) < end {
                    return outcome;
                }
            }
            // It has moved, and so has asked to be polled again.
            Poll::Pending
        })
        .await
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
        advance(request, (*to, payload), BYTES_PER_POLL, cx)
    }
}

fn begin<'a>(
    messages: &'a Arc<Messages>,
    payload: Result<&[u8]>,
    element: ElementType,
    to: usize,
    tag: u64,
) -> Request<'a, SendStage> {
    Request::new(messages, ("send", Some(to), tag), |engine| {
        let payload = payload?;
        let bytes = payload.len() as u64;
        let info = MessageInfo {
            tag,
            element,
            bytes,
        };
        engine.begin_send(to, info, payload)
    })
}

fn advance(
    request: &mut Request<'_, SendStage>,
    (to, payload): (usize, &[u8]),
    most: usize,
    cx: &mut Context<'_>,
) -> Poll<Result<()>> {
    ready!(request.poll(cx, |engine, progress, stage, now| {
        (engine.advance_send(progress, (to, stage, payload), most, now)).then_some(Ok(()))
    }))?;
    request.trace(to, payload.len());
    Poll::Ready(Ok(()))
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        (self.request).cancel(|engine, stage| engine.is_sent(self.to, stage));
    }
}
