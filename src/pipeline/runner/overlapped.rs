//! A transfer that moves on the progress thread while a stage computes.
//!
//! Waking a thread takes longer than a small send, and may take the stage's core. So unlike a
//! spawned task, this starts on its caller's thread, involves the other only once it is woken,
//! and comes back to the thread that waits for it.

use super::OPERATION;
use crate::runtime::progress;
use crate::sys::lock;
use crate::{Gang, Result};
use futures::future::{BoxFuture, FutureExt};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

/// Dropping it drops the work.
pub(super) struct Overlapped<T>(Arc<Shared<T>>);

struct Shared<T> {
    state: Mutex<State<T>>,
    is_scheduled: AtomicBool,
    is_urgent: bool,
}

enum State<T> {
    Running(BoxFuture<'static, Result<T>>),
    Ended(Result<T>),
    Taken,
}

impl<T: Send + 'static> Overlapped<T> {
    pub fn start(
        gang: &Gang,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Self> {
        progress::start(OPERATION)?;
        let shared = Arc::new(Shared {
            state: Mutex::new(State::Running(work.boxed())),
            is_scheduled: AtomicBool::new(false),
            is_urgent: gang.is_high_priority(),
        });
        progress::first_poll(|| shared.poll());
        Ok(Self(shared))
    }

    /// It does not wait for a poll that is under way.
    pub fn is_finished(&self) -> bool {
        (self.0.state.try_lock()).is_ok_and(|state| matches!(*state, State::Ended(_)))
    }

    pub async fn finish(self) -> Result<T> {
        match self.take() {
            State::Running(work) => work.await,
            State::Ended(outcome) => outcome,
            State::Taken => unreachable!("only this call and the drop take it"),
        }
    }
}

impl<T> Overlapped<T> {
    fn take(&self) -> State<T> {
        std::mem::replace(&mut lock(&self.0.state), State::Taken)
    }
}

impl<T> Drop for Overlapped<T> {
    fn drop(&mut self) {
        self.take();
    }
}

impl<T: Send + 'static> Shared<T> {
    fn poll(self: &Arc<Self>) {
        let (mut state, waker) = (lock(&self.state), Waker::from(self.clone()));
        if let State::Running(work) = &mut *state
            && let Poll::Ready(outcome) = work.poll_unpin(&mut Context::from_waker(&waker))
        {
            *state = State::Ended(outcome);
        }
    }
}

impl<T: Send + 'static> Wake for Shared<T> {
    fn wake(self: Arc<Self>) {
        if !self.is_scheduled.swap(true, SeqCst) {
            let is_urgent = self.is_urgent;
            let poll = async move {
                self.is_scheduled.store(false, SeqCst);
                self.poll();
            };
            // The thread runs already. If not, as after a fork, `finish` moves the rest.
            if let Ok(task) = progress::spawn(OPERATION, is_urgent, poll) {
                task.detach();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures::channel::oneshot;
    use std::sync::mpsc;
    use std::time::Duration;

    #[test]
    fn it_starts_here_goes_on_elsewhere_when_woken_and_ends_with_its_handle() {
        let gang = Gang::fake(0, 1).unwrap();
        let ((wake, woken), (report, reports)) = (oneshot::channel(), mpsc::channel());
        let transfer = Overlapped::<()>::start(&gang, async move {
            report.send(progress::is_this_thread()).unwrap();
            woken.await.unwrap();
            report.send(progress::is_this_thread()).unwrap();
            std::future::pending().await
        });
        assert_eq!(reports.try_recv(), Ok(false));
        wake.send(()).unwrap();
        assert_eq!(reports.recv_timeout(Duration::from_secs(20)), Ok(true));
        drop(transfer);
        assert_eq!(reports.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}
