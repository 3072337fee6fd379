//! A thread for a client's work that no caller waits on. It starts on first use.

use crate::{Error, ErrorKind, Result, block_on};
use async_channel::Sender;
use async_executor::{Executor, Task};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::thread;

#[derive(Default)]
pub(super) struct Background {
    executor: Arc<Executor<'static>>,
    /// Dropping the sender ends the thread.
    thread: OnceLock<Result<Sender<()>>>,
}

impl Background {
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<Task<T>> {
        let started = self.thread.get_or_init(|| {
            let (keep, ended) = async_channel::bounded(1);
            let executor = self.executor.clone();
            let thread = thread::Builder::new().name("rallier-client".into());
            let spawned = thread.spawn(move || block_on(executor.run(ended.recv())));
            spawned.map(|_| keep).map_err(|error| {
                Error::new(
                    ErrorKind::Io,
                    "call",
                    format!("cannot start a thread: {error}"),
                )
            })
        });
        started.as_ref().map_err(Error::clone)?;
        Ok(self.executor.spawn(work))
    }

    /// Runs `work` on the caller's thread, and finishes it here if the caller gives up.
    ///
    /// A half-sent request would break its link, and an unread reply would fill it.
    pub fn to_the_end<F>(&self, work: F) -> ToTheEnd<'_, F>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        ToTheEnd(self, Some(Box::pin(work)))
    }
}

pub(super) struct ToTheEnd<'a, F: Future<Output: Send> + Send + 'static>(
    &'a Background,
    Option<Pin<Box<F>>>,
);

impl<F: Future<Output: Send> + Send + 'static> Future for ToTheEnd<'_, F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Some(work) = &mut self.1 else {
            return Poll::Pending;
        };
        let output = ready!(work.as_mut().poll(cx));
        self.1 = None;
        Poll::Ready(output)
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for ToTheEnd<'_, F> {
    fn drop(&mut self) {
        if let Some(Ok(task)) = self.1.take().map(|work| self.0.spawn(work)) {
            task.detach();
        }
    }
}
