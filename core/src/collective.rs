//! Whole operations, and the future that runs one.

use crate::{Call, Error};
use core::pin::Pin;
use core::task::{Context, Poll};

/// Something that runs collective calls, one at a time.
///
/// [`Driver`](crate::Driver) is one, over any transport. A library that brings its own
/// algorithms is another. The trait is poll-based so that it works as `dyn`, and the call is
/// lent anew to each poll so that no pointer into it is kept.
pub trait Collective {
    /// This rank, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Checks `call`, and gives it the next place in the order of calls. A call that is refused
    /// as [`Error::Invalid`] takes no place.
    fn start(&mut self, call: &mut Call<'_>) -> Result<(), Error>;

    /// Advances the call that was started last. `Ok` means that its output is complete, and
    /// that the peers need nothing more from this rank for it.
    fn poll_call(&mut self, cx: &mut Context<'_>, call: &mut Call<'_>) -> Poll<Result<(), Error>>;

    /// Gives up the call that was started last. Every later call fails, here and at the peers.
    fn cancel(&mut self);

    /// Starts `call`, and returns the future that finishes it.
    fn run<'a>(&'a mut self, call: Call<'a>) -> Running<'a, Self>
    where
        Self: Sized,
    {
        Running::new(self, call)
    }
}

/// A call under way. Dropping it unfinished cancels it, and leaves its buffers unspecified.
#[must_use = "dropping an unfinished call cancels it"]
pub struct Running<'a, C: Collective + ?Sized> {
    collective: &'a mut C,
    call: Call<'a>,
    outcome: Option<Result<(), Error>>,
}

impl<'a, C: Collective + ?Sized> Running<'a, C> {
    /// [`Collective::run`], also for a `dyn Collective`.
    pub fn new(collective: &'a mut C, mut call: Call<'a>) -> Self {
        let outcome = collective.start(&mut call).err().map(Err);
        Self {
            collective,
            call,
            outcome,
        }
    }
}

impl<C: Collective + ?Sized> Future for Running<'_, C> {
    type Output = Result<(), Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let outcome = match this.outcome {
            Some(outcome) => outcome,
            None => core::task::ready!(this.collective.poll_call(cx, &mut this.call)),
        };
        Poll::Ready(*this.outcome.insert(outcome))
    }
}

impl<C: Collective + ?Sized> Drop for Running<'_, C> {
    fn drop(&mut self) {
        if self.outcome.is_none() {
            self.collective.cancel();
        }
    }
}
