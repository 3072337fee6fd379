//! The future of a send.

use super::Messages;
use super::channel::Payload;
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

/// Bytes that are made from the front to the back.
#[cfg(feature = "params")]
pub(crate) trait Source {
    /// Lends all the bytes to `read`, with the number that have their values: `end` or more, or all.
    fn lend<R>(&self, end: usize, read: impl FnOnce(&[u8], usize) -> R) -> R;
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
        let given = payload.as_deref().map(Payload::whole).map_err(Clone::clone);
        let request = begin(messages, given, element, to, tag);
        Self {
            request,
            to,
            payload: payload.unwrap_or_default(),
        }
    }

    /// Sends a `range` of the bytes of `source`, which makes each while the earlier ones leave.
    #[cfg(feature = "params")]
    pub(crate) async fn from_source(
        messages: &'a Arc<Messages>,
        source: &impl Source,
        range: std::ops::Range<usize>,
        to: usize,
        tag: u64,
    ) -> Result<()> {
        /// It is more than an eager message, which leaves at once.
        const PIECE: usize = 256 << 10;
        const PIECES_PER_POLL: usize = 4;
        let mut end = range.start;
        let mut next_piece = |send: &mut dyn FnMut(Payload<'_>)| {
            source.lend(end + PIECE, |all, made| {
                end = made.min(range.end);
                let (bytes, made) = (&all[range.clone()], end - range.start);
                send(Payload { bytes, made });
            });
            end == range.end
        };
        let (element, mut request) = (ElementType::of::<u8>(None), None);
        next_piece(&mut |payload| request = Some(begin(messages, Ok(payload), element, to, tag)));
        let (request, payload) = (request.expect("it was lent"), Cow::default());
        let mut sending = Self {
            request,
            to,
            payload,
        };
        std::future::poll_fn(|cx| {
            let mut outcome = Poll::Pending;
            for _ in 0..PIECES_PER_POLL {
                let send = &mut |payload: Payload<'_>| {
                    outcome = advance(&mut sending.request, to, payload, cx)
                };
                if next_piece(send) || outcome.is_ready() {
                    return outcome;
                }
            }
            cx.waker().wake_by_ref();
            outcome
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
        advance(request, *to, Payload::whole(payload), cx)
    }
}

fn begin<'a>(
    messages: &'a Arc<Messages>,
    payload: Result<Payload<'_>>,
    element: ElementType,
    to: usize,
    tag: u64,
) -> Request<'a, SendStage> {
    Request::new(messages, ("send", Some(to), tag), |engine| {
        let payload = payload?;
        let bytes = payload.bytes.len() as u64;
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
    to: usize,
    payload: Payload<'_>,
    cx: &mut Context<'_>,
) -> Poll<Result<()>> {
    ready!(request.poll(cx, |engine, progress, stage, now| {
        (engine.advance_send(progress, (to, stage, payload), now)).then_some(Ok(()))
    }))?;
    request.trace(to, payload.bytes.len());
    Poll::Ready(Ok(()))
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        (self.request).cancel(|engine, stage| engine.is_sent(self.to, stage));
    }
}
