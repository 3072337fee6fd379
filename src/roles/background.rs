//! A client's work that no caller waits on.

use crate::runtime::progress;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// Runs `work` on the caller's thread, and finishes it on the progress thread if the caller gives
/// up. A half-sent request would break its link, and an unread reply would fill it.
pub(super) fn to_the_end<F: Future<Output: Send> + Send + 'static>(work: F) -> ToTheEnd<F> {
    ToTheEnd(Some(Box::pin(work)))
}

pub(super) struct ToTheEnd<F: Future<Output: Send> + Send + 'static>(Option<Pin<Box<F>>>);

impl<F: Future<Output: Send> + Send + 'static> Future for ToTheEnd<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Some(work) = &mut self.0 else {
            return Poll::Pending;
        };
        let output = ready!(work.as_mut().poll(cx));
        self.0 = None;
        Poll::Ready(output)
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for ToTheEnd<F> {
    fn drop(&mut self) {
        if let Some(Ok(task)) = self
            .0
            .take()
            .map(|work| progress::spawn("call", false, work))
        {
            task.detach();
        }
    }
}
