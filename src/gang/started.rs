//! The handle of a call that owns its buffers, and moves by itself.

use super::started_recv::StartedRecv;
use super::{Background, Gang, invalid};
use crate::engine::RaceWatch;
use crate::runtime::progress;
use crate::{Call, Pending, Result};
use std::ops::DerefMut;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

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
/// Dropping it drops the call, so an unfinished collective or send fails the gang. A receive leaves
/// its message to the next one, unless it is in the middle of a long message: see
/// [`Receiving`](crate::Receiving).
#[must_use = "dropping an unfinished call fails the gang: await it, wait for it or detach it"]
pub struct Started<T> {
    call: Result<Running<T>>,
    race: Option<RaceWatch>,
}

enum Running<T> {
    Recv(StartedRecv<T>, Background<()>),
    Other(Background<Result<T>>),
}

impl<T> Started<T> {
    pub(super) fn new(call: Result<Background<Result<T>>>, race: Option<RaceWatch>) -> Self {
        let call = call.map(Running::Other);
        Self { call, race }
    }

    pub(super) fn of_recv(recv: StartedRecv<T>, moving: Result<Background<()>>) -> Self {
        let call = moving.map(|moving| Running::Recv(recv, moving));
        Self { call, race: None }
    }

    /// Blocks this thread until the call has finished. It needs no executor.
    ///
    /// In a future that was given to [`Gang::spawn`] it is an error, because it would block the thread
    /// that moves the call. A receive is then dropped, and any other call is detached.
    pub fn wait(self) -> Result<T> {
        if !progress::is_in_task() {
            return crate::block_on(self);
        }
        if let Running::Other(call) = self.call? {
            call.detach();
        }
        let problem = "a future that is given to spawn must not block: await the call instead";
        Err(invalid("wait", problem))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        match &self.call {
            Ok(Running::Recv(_, moving)) => moving.is_finished(),
            Ok(Running::Other(call)) => call.is_finished(),
            Err(_) => true,
        }
    }

    /// Lets the call run to its end with nobody waiting. A failure shows at the gang's next call,
    /// but a refused argument goes unseen. A receive discards its message.
    pub fn detach(self) {
        match self.call {
            Ok(Running::Recv(recv, moving)) => {
                recv.detach();
                moving.detach();
            }
            Ok(Running::Other(call)) => call.detach(),
            Err(_) => {}
        }
    }
}

impl<T> Future for Started<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let outcome = match self.call.as_mut().map_err(|error| error.clone())? {
            Running::Recv(recv, moving) => {
                ready!(Pin::new(moving).poll(cx));
                let again = || Err(invalid("recv", "it was polled again after it had finished"));
                return Poll::Ready(recv.take().unwrap_or_else(again).map(|(result, _)| result));
            }
            Running::Other(call) => Pin::new(call).poll(cx),
        };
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
