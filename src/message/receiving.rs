//! The futures of receives.

use super::Messages;
#[cfg(feature = "params")]
use super::channel::Destination;
use super::engine::{RecvBuffer, RecvState};
use super::frame::{ElementType, MessageInfo};
use super::receipt::{Receipt, Taken};
use super::request::{Engine, Request};
use crate::{Pod, Result};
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

/// The longest message that a receive with no buffer of its own takes.
const MAX_VEC_BYTES: u64 = 4 << 30;

/// A message on its way in. Dropping it loses nothing until it has begun to take a message of
/// more than [`MAX_EAGER_BYTES`](crate::MAX_EAGER_BYTES); after that it fails the gang.
#[must_use = "a receive does nothing unless it is polled"]
pub struct Receiving<'a> {
    posted: Posted<'a>,
    buffer: &'a mut [u8],
}

/// A [`Receiving`] that makes its own buffer.
#[must_use = "a receive does nothing unless it is polled"]
pub struct ReceivingVec<'a, T> {
    posted: Posted<'a>,
    buffer: Vec<T>,
}

struct Posted<'a> {
    request: Request<'a, RecvState>,
    /// The bytes of one number on the link, and of one of the caller's elements.
    sizes: [usize; 2],
    type_name: Option<&'static str>,
    taken: Option<Taken>,
}

#[cfg(feature = "params")]
struct Storing<'a, F>(&'a mut [u8], F);

#[cfg(feature = "params")]
impl<F: FnMut(usize, &mut [u8], &[u8])> RecvBuffer for Storing<'_, F> {
    fn room_for(&mut self, bytes: usize) -> &mut [u8] {
        self.0.room_for(bytes)
    }

    fn destination(&mut self, id: u64, bytes: usize) -> Destination<'_> {
        Destination {
            store: Some(&mut self.1),
            ..self.0.destination(id, bytes)
        }
    }
}

impl<'a> Receiving<'a> {
    /// Gives this message another timeout than the gang's.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.posted.request.timeout = timeout;
        self
    }

    /// How long it has gone without progress, which is what its timeout counts.
    pub fn idle_time(&self) -> Duration {
        self.posted.request.idle()
    }

    /// Whether it has begun to take a long message, so that dropping it would fail the gang.
    pub fn has_begun(&self) -> bool {
        self.posted.has_begun()
    }

    /// With which its message can be given back, once it has finished.
    #[doc(hidden)]
    pub fn receipt(&self) -> Option<Receipt> {
        self.posted.receipt()
    }

    /// Has a refusal call the caller's type by this name.
    pub(crate) fn of_type(mut self, name: Option<&'static str>) -> Self {
        self.posted.type_name = name;
        self
    }

    /// Has `store` copy the pieces that go past the cache, in order and with their offsets, so that
    /// it can read them cheaply. It is not shown the rest of the message.
    #[cfg(feature = "params")]
    pub(crate) async fn stored_by(
        self,
        store: impl FnMut(usize, &mut [u8], &[u8]),
    ) -> Result<Received> {
        let Self { mut posted, buffer } = self;
        let mut buffer = Storing(buffer, store);
        std::future::poll_fn(|cx| posted.poll(cx, &mut buffer)).await
    }

    pub(crate) fn new<T: Pod>(
        messages: &'a Arc<Messages>,
        buffer: &'a mut [T],
        element: ElementType,
        from: Option<usize>,
        tag: u64,
    ) -> Self {
        Self {
            posted: Posted::new::<T>(messages, (element, size_of_val(buffer)), from, tag),
            buffer: bytemuck::cast_slice_mut(buffer),
        }
    }
}

impl<'a, T> ReceivingVec<'a, T> {
    /// Gives this message another timeout than the gang's.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.posted.request.timeout = timeout;
        self
    }

    /// See [`Receiving::idle_time`].
    pub fn idle_time(&self) -> Duration {
        self.posted.request.idle()
    }

    /// See [`Receiving::has_begun`].
    pub fn has_begun(&self) -> bool {
        self.posted.has_begun()
    }

    /// With which its message can be given back, once it has finished.
    #[doc(hidden)]
    pub fn receipt(&self) -> Option<Receipt> {
        self.posted.receipt()
    }

    /// Has a refusal call the caller's type by this name.
    pub(crate) fn of_type(mut self, name: Option<&'static str>) -> Self {
        self.posted.type_name = name;
        self
    }

    pub(crate) fn new(
        messages: &'a Arc<Messages>,
        element: ElementType,
        from: Option<usize>,
        tag: u64,
    ) -> Self {
        let room = MAX_VEC_BYTES.min(isize::MAX as u64) as usize;
        Self {
            posted: Posted::new::<T>(messages, (element, room), from, tag),
            buffer: Vec::new(),
        }
    }
}

impl Future for Receiving<'_> {
    type Output = Result<Received>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Received>> {
        let Self { posted, buffer } = self.get_mut();
        posted.poll(cx, *buffer)
    }
}

impl<T> Unpin for ReceivingVec<'_, T> {}

impl<T: Pod> Future for ReceivingVec<'_, T> {
    type Output = Result<(Vec<T>, Received)>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { posted, buffer } = self.get_mut();
        let received = ready!(posted.poll(cx, buffer))?;
        Poll::Ready(Ok((std::mem::take(buffer), received)))
    }
}

impl<'a> Posted<'a> {
    fn new<T>(
        messages: &'a Arc<Messages>,
        room: (ElementType, usize),
        from: Option<usize>,
        tag: u64,
    ) -> Self {
        let post = |engine: &mut Engine| Ok(engine.post_recv(from, tag, room));
        Self {
            request: Request::new(messages, ("recv", from, tag), post),
            sizes: [room.0.data_type.size(), size_of::<T>()],
            type_name: None,
            taken: None,
        }
    }

    fn receipt(&self) -> Option<Receipt> {
        let (taken, messages) = (self.taken?, Arc::downgrade(self.request.messages));
        Some(Receipt { messages, taken })
    }

    fn has_begun(&self) -> bool {
        (self.request.state()).is_some_and(|recv| recv.incoming.is_some())
    }

    #[inline]
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut (impl RecvBuffer + ?Sized),
    ) -> Poll<Result<Received>> {
        let mut received = ready!(self.request.poll(cx, |engine, progress, recv, now| {
            recv.type_name = self.type_name;
            let outcome = engine.advance_recv(progress, (&mut *recv, buffer), now);
            if let Some(Ok(Received { source, tag, len })) = outcome {
                let (element, arrival) = (recv.posted.element, recv.arrival);
                let bytes = (len * self.sizes[0]) as u64;
                let info = MessageInfo {
                    tag,
                    element,
                    bytes,
                };
                self.taken = Some(Taken {
                    source,
                    info,
                    arrival,
                });
            }
            outcome
        }))?;
        let [number, element] = self.sizes;
        self.request.trace(received.source, received.len * number);
        if number != element {
            received.len /= element;
        }
        Poll::Ready(Ok(received))
    }
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        self.request.cancel(|engine, recv| {
            engine.withdraw(recv.posted);
            recv.incoming.is_none()
        });
    }
}
