//! What a started receive shares with the progress thread. Its handle can take it away at once, so
//! a receive that is made after the handle was dropped finds the message in its place.

use crate::Result;
use crate::sys::lock;
use futures::future::BoxFuture;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};

/// Puts the message of a result back in the queue.
pub(super) type GiveBack<T> = Box<dyn FnOnce(T) + Send>;
type Outcome<T> = Result<(T, GiveBack<T>)>;

enum Stage<T> {
    Running(BoxFuture<'static, Outcome<T>>),
    Finished(Outcome<T>),
    Gone,
}

/// Dropping it withdraws the receive, or gives its message back.
pub(super) struct StartedRecv<T>(Option<Arc<Mutex<Stage<T>>>>);

impl<T: Send + 'static> StartedRecv<T> {
    /// Also returns the future that moves `call`.
    pub fn new(call: BoxFuture<'static, Outcome<T>>) -> (Self, impl Future<Output = ()> + Send) {
        let shared = Arc::new(Mutex::new(Stage::Running(call)));
        let own = Self(Some(shared.clone()));
        let moving = poll_fn(move |cx| {
            let mut stage = lock(&shared);
            if let Stage::Running(call) = &mut *stage {
                *stage = Stage::Finished(ready!(call.as_mut().poll(cx)));
            }
            Poll::Ready(())
        });
        (own, moving)
    }
}

impl<T> StartedRecv<T> {
    /// The result, if there is one. Otherwise the receive is dropped.
    pub fn take(&mut self) -> Option<Outcome<T>> {
        let shared = self.0.take()?;
        let stage = std::mem::replace(&mut *lock(&shared), Stage::Gone);
        match stage {
            Stage::Finished(outcome) => Some(outcome),
            Stage::Running(_) | Stage::Gone => None,
        }
    }

    /// Lets the receive go on, and discard its message.
    pub fn detach(mut self) {
        self.0 = None;
    }
}

impl<T> Drop for StartedRecv<T> {
    fn drop(&mut self) {
        if let Some(Ok((result, give_back))) = self.take() {
            give_back(result);
        }
    }
}
