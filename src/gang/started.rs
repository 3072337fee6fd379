//! The handle of a call that owns its buffers, and moves by itself.

use super::{Background, Gang};
use crate::engine::RaceWatch;
use crate::{Call, Pending, Result};
use std::ops::DerefMut;
use std::pin::Pin;
use std::task::{Context, Poll};

/// Elements that a [started](Gang::start_all_reduce) call can own.
pub trait OwnedBuffer<T>: DerefMut<Target = [T]> + Send + 'static {
    /// Makes the call that `call` describes, with these elements as its output.
    #[doc(hidden)]
    fn lend<'a>(
        &'a mut self,
        gang: &'a Gang,
        call: impl FnOnce(&'a mut [T]) -> Call<'a>,
    ) -> Pending<'a>
    where
        T: 'a,
    {
        gang.call(call(self))
    }
}

impl<T: Send + 'static> OwnedBuffer<T> for Vec<T> {}

impl<T: Send + 'static> OwnedBuffer<T> for Box<[T]> {}

/// A call that the progress thread moves. It gives its buffers back when it is awaited, on any
/// thread and in any order.
///
/// Dropping it drops the call. So an unfinished collective or send fails the gang, and a message
/// that a receive has taken is lost.
#[must_use = "dropping an unfinished call fails the gang: await it, wait for it or detach it"]
pub struct Started<T> {
    call: Result<Background<Result<T>>>,
    race: Option<RaceWatch>,
}

impl<T> Started<T> {
    pub(super) fn new(call: Result<Background<Result<T>>>, race: Option<RaceWatch>) -> Self {
        Self { call, race }
    }

    /// Blocks this thread until the call has finished. It needs no executor.
    pub fn wait(self) -> Result<T> {
        crate::block_on(self)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.call.as_ref().map_or(true, Background::is_finished)
    }

    /// Lets the call run to its end with nobody waiting. A failure shows at the gang's next call,
    /// but a refused argument goes unseen.
    pub fn detach(self) {
        self.call.into_iter().for_each(Background::detach);
    }
}

impl<T> Future for Started<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let call = self.call.as_mut().map_err(|error| error.clone())?;
        let outcome = Pin::new(call).poll(cx);
        match &self.race {
            Some(race) if outcome.is_pending() => race.check(cx)?,
            _ => self.race = None,
        }
        outcome
    }
}

impl<T> std::fmt::Debug for Started<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut started = f.debug_struct("Started");
        started.field("is_finished", &self.is_finished()).finish()
    }
}
