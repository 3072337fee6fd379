//! Asynchronous calls. A thread of their own moves them, unless a caller is waiting anyway.
//!
//! That thread never takes the GIL. Python threads collect what has finished, for callbacks.

use crate::blocking::block_on;
use crate::errors::{exception, refuse};
use async_executor::Executor;
use futures_lite::future;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use rallier::{Error, ErrorKind, Received};
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

pub type Outcome = rallier::Result<Option<Received>>;
type Call = Pin<Box<dyn Future<Output = Outcome> + Send>>;

static URGENT: Executor<'static> = Executor::new();
static BULK: Executor<'static> = Executor::new();
/// The tokens of finished calls; `None` once Python is exiting.
static ANNOUNCED: Mutex<Option<VecDeque<u64>>> = Mutex::new(Some(VecDeque::new()));
static ANNOUNCEMENT: Condvar = Condvar::new();

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the thread, once. False in a forked child, which has not got it.
fn has_thread() -> PyResult<bool> {
    static OWNER: OnceLock<Option<u32>> = OnceLock::new();
    let owner = OWNER.get_or_init(|| {
        let thread = std::thread::Builder::new().name("rallier-progress".into());
        let started = thread.spawn(|| {
            future::block_on(async {
                loop {
                    future::or(URGENT.tick(), BULK.tick()).await;
                }
            })
        });
        started.ok().map(|_| std::process::id())
    });
    let owner = owner.ok_or_else(|| std::io::Error::other("cannot start a thread"))?;
    Ok(owner == std::process::id())
}

#[derive(Default)]
pub struct Job {
    /// Locked while it is polled, which can take milliseconds.
    call: Mutex<Option<Call>>,
    outcome: OnceLock<Outcome>,
    watchers: Mutex<Watchers>,
    pub is_receive: bool,
}

#[derive(Default)]
struct Watchers {
    /// How many callers poll it themselves.
    callers: usize,
    /// Those that have stepped aside for another poller.
    asleep: Vec<Waker>,
    tokens: Vec<u64>,
}

impl Job {
    /// Polls `call` once here, which gives it its place in the gang's order.
    pub fn start(call: Call, is_receive: bool, urgent: bool) -> PyResult<Arc<Self>> {
        let job = Arc::new(Self {
            call: Mutex::new(Some(call)),
            is_receive,
            ..Self::default()
        });
        if job
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
            && has_thread()?
        {
            let moved = job.clone();
            let executor = if urgent { &URGENT } else { &BULK };
            executor
                .spawn(future::poll_fn(move |cx| moved.poll_behind(cx, 0)))
                .detach();
        }
        Ok(job)
    }

    pub fn is_finished(&self) -> bool {
        self.outcome.get().is_some()
    }

    fn poll(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut call = lock(&self.call);
        if let Some(running) = &mut *call {
            let outcome = std::task::ready!(running.as_mut().poll(cx));
            self.finish(call, outcome);
        }
        Poll::Ready(())
    }

    /// Polls the call, unless more than `callers` callers do.
    fn poll_behind(&self, cx: &mut Context<'_>, callers: usize) -> Poll<()> {
        let mut watchers = lock(&self.watchers);
        if self.is_finished() {
            return Poll::Ready(());
        }
        // The call keeps only its last poller's waker, so this one may need waking by hand.
        if !watchers
            .asleep
            .iter()
            .any(|waker| waker.will_wake(cx.waker()))
        {
            watchers.asleep.push(cx.waker().clone());
        }
        if watchers.callers > callers {
            return Poll::Pending;
        }
        drop(watchers);
        self.poll(cx)
    }

    fn finish(&self, mut call: MutexGuard<'_, Option<Call>>, outcome: Outcome) {
        *call = None;
        let mut watchers = lock(&self.watchers);
        let _ = self.outcome.set(outcome);
        watchers.asleep.drain(..).for_each(Waker::wake);
        watchers.tokens.drain(..).for_each(announce);
    }

    /// Drops the call. Unless it is a receive that has not begun, that fails its gang.
    pub fn cancel(&self, why: &str) {
        let call = lock(&self.call);
        if call.is_some() {
            self.finish(call, Err(Error::new(ErrorKind::Cancelled, "wait", why)));
        }
    }

    /// Moves the call on the calling thread, which spares it two hand-overs. False if `deadline`
    /// comes first.
    pub fn help(&self, py: Python<'_>, deadline: Option<Instant>) -> PyResult<bool> {
        struct Helping<'a>(&'a Job);
        impl Drop for Helping<'_> {
            fn drop(&mut self) {
                let mut watchers = lock(&self.0.watchers);
                watchers.callers -= 1;
                watchers.asleep.drain(..).for_each(Waker::wake);
            }
        }
        if self.is_finished() {
            return Ok(true);
        }
        lock(&self.watchers).callers += 1;
        let _helping = Helping(self);
        // A waiting call is woken many times a second, so the deadline needs no timer.
        let finished = future::poll_fn(|cx| match self.poll_behind(cx, usize::MAX) {
            Poll::Ready(()) => Poll::Ready(true),
            Poll::Pending if deadline.is_some_and(|end| end <= Instant::now()) => {
                Poll::Ready(false)
            }
            Poll::Pending => Poll::Pending,
        });
        block_on(py, finished)
    }
}

fn announce(token: u64) {
    if let Some(tokens) = &mut *lock(&ANNOUNCED) {
        tokens.push_back(token);
        ANNOUNCEMENT.notify_one();
    }
}

/// The token of a call that has finished; `None` after `seconds` without one, or at exit.
#[pyfunction]
pub fn next_announcement(py: Python<'_>, seconds: f64) -> Option<u64> {
    py.detach(|| {
        let is_empty =
            |tokens: &mut Option<VecDeque<u64>>| tokens.as_ref().is_some_and(VecDeque::is_empty);
        let waited = ANNOUNCEMENT.wait_timeout_while(
            lock(&ANNOUNCED),
            Duration::from_secs_f64(seconds),
            is_empty,
        );
        let (mut tokens, _) = waited.unwrap_or_else(PoisonError::into_inner);
        tokens.as_mut()?.pop_front()
    })
}

#[pyfunction]
pub fn stop_announcing() {
    *lock(&ANNOUNCED) = None;
    ANNOUNCEMENT.notify_all();
}

/// An asynchronous call. Dropping this does not stop it.
#[pyclass(frozen, module = "rallier._native")]
pub struct Handle {
    pub job: Arc<Job>,
    /// For a message, whose time counts only while it is waited for: the limit, and its error.
    pub patience: Option<(Duration, Error)>,
}

impl Handle {
    pub fn finished(received: Option<Received>) -> Self {
        let job = Arc::new(Job {
            outcome: Ok(received).into(),
            ..Job::default()
        });
        Self {
            job,
            patience: None,
        }
    }
}

#[pymethods]
impl Handle {
    fn done(&self) -> bool {
        self.job.is_finished()
    }

    /// Raises the call's error. A receive gives its source and its number of elements.
    #[pyo3(signature = (seconds=None))]
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<(usize, usize)>> {
        let patience = self.patience.as_ref().filter(|_| seconds.is_none());
        let limit = seconds
            .map(duration)
            .transpose()?
            .or(patience.map(|&(limit, _)| limit));
        self.job.help(
            py,
            limit.and_then(|limit| Instant::now().checked_add(limit)),
        )?;
        match self.job.outcome.get() {
            Some(Ok(received)) => Ok(received.map(|received| (received.source, received.len))),
            Some(Err(error)) => Err(exception(py, error.clone())),
            None => Err(match patience {
                Some((_, error)) => exception(py, error.clone()),
                None => PyTimeoutError::new_err("the call has not finished, and goes on"),
            }),
        }
    }

    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.job.cancel("the wait for it was interrupted"));
    }

    /// Has `next_announcement` give `token` once the call has finished.
    fn announce(&self, token: u64) {
        let mut watchers = lock(&self.job.watchers);
        match self.job.is_finished() {
            true => announce(token),
            false => watchers.tokens.push(token),
        }
    }
}

/// Infinity is a time that never ends.
pub fn duration(seconds: f64) -> PyResult<Duration> {
    match seconds >= 0.0 {
        true => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        false => Err(refuse(format!(
            "a time must be 0 seconds or more, not {seconds}"
        ))),
    }
}
