//! Calls that move while their caller does something else.

use super::Gang;
use crate::Result;
use crate::runtime::progress;
use smol::Task;
use smol::future::FutureExt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

/// A future that runs on the library's progress thread. Awaiting this gives its output, and
/// dropping this drops it.
#[derive(Debug)]
#[must_use = "dropping it drops the future, and an unfinished call fails its gang"]
pub struct Background<T>(Task<T>);

impl Gang {
    /// Runs `calls` on the library's progress thread, so that they move while this thread computes.
    /// For a single call, [`start_all_reduce`](Self::start_all_reduce) and the like are simpler.
    /// It is polled once here first, so what it calls before it first waits has its place in the
    /// gang's order when this returns.
    ///
    /// That thread serves the whole process, so `calls` must not block or compute for long. Those of
    /// a [high-priority](crate::GangOptions::high_priority) gang are polled first.
    ///
    /// ```
    /// # rallier::block_on(async {
    /// # let gang = rallier::Gang::fake(0, 2)?;
    /// let (own, mut bucket) = (gang.clone(), vec![1f32; 1000]);
    /// let reducing = gang.spawn(async move {
    ///     own.all_reduce(&mut bucket, rallier::ReduceOp::Sum).await.map(|()| bucket)
    /// })?;
    /// // Compute the next bucket here.
    /// assert_eq!(reducing.await?[0], 2.0);
    /// # Ok::<_, rallier::Error>(()) }).unwrap();
    /// ```
    pub fn spawn<T: Send + 'static>(
        &self,
        calls: impl Future<Output = T> + Send + 'static,
    ) -> Result<Background<T>> {
        let mut calls = Box::pin(calls);
        let first =
            progress::first_poll(|| calls.as_mut().poll(&mut Context::from_waker(Waker::noop())));
        let rest = async move {
            match first {
                Poll::Ready(output) => output,
                Poll::Pending => calls.await,
            }
        };
        progress::spawn("spawn", self.is_high_priority(), rest).map(Background)
    }
}

impl<T> Background<T> {
    /// Whether awaiting it would give its output at once.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    /// Lets it run to its end with nobody waiting.
    pub fn detach(self) {
        self.0.detach();
    }
}

impl<T> Future for Background<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        self.0.poll(cx)
    }
}
