//! Asynchronous calls. The library's progress thread moves them, unless a caller is waiting anyway.
//!
//! That thread never takes the GIL. Python threads collect what has finished, for callbacks.

use crate::blocking::poll_for_a_slice;
use crate::errors::refuse;
use pyo3::prelude::*;
use rallier::{Error, ErrorKind, Gang, Received};
use smol::future;
use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

pub type Outcome = rallier::Result<Option<Received>>;
pub type Call = Pin<Box<dyn Future<Output = Outcome> + Send>>;

/// How long leaving, or exiting, waits for calls that nobody has waited for.
const LAST_CALLS: Duration = Duration::from_secs(10);
const LONGEST_POLL: Duration = Duration::from_secs(1);

/// The tasks that may be unfinished, each with a number that tells its gang.
static TASKS: Mutex<Vec<(usize, Weak<Task>)>> = Mutex::new(Vec::new());
/// The tokens of finished calls; `None` once Python is exiting.
static FINISHED: Mutex<Option<VecDeque<u64>>> = Mutex::new(Some(VecDeque::new()));
static NEWLY_FINISHED: Condvar = Condvar::new();

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
pub struct Task {
    /// Locked while it is polled, which can take milliseconds.
    call: Mutex<Option<Call>>,
    /// How many polls have left it unfinished.
    polls: AtomicU64,
    outcome: OnceLock<Outcome>,
    watchers: Mutex<Watchers>,
    is_receive: bool,
}

#[derive(Default)]
struct Watchers {
    /// How many callers poll it themselves.
    callers: usize,
    /// Those that have stepped aside for another poller.
    asleep: Vec<Waker>,
    on_finish: Vec<Box<dyn FnOnce() + Send>>,
}

impl Task {
    /// With `eager`, `call` is polled once here first.
    pub fn start(
        call: Call,
        gang: &Gang,
        is_receive: bool,
        eager: bool,
    ) -> rallier::Result<Arc<Self>> {
        let task = Arc::new(Self {
            call: Mutex::new(Some(call)),
            is_receive,
            ..Self::default()
        });
        if eager {
            let _ = task.poll(&mut Context::from_waker(Waker::noop()));
        }
        if !task.is_finished() {
            let moved = task.clone();
            let behind = async move {
                // `spawn` polls once here, which is only wanted of a short call.
                future::yield_now().await;
                future::poll_fn(|cx| moved.poll_behind(cx, 0)).await;
            };
            match gang.spawn(behind) {
                Ok(background) => background.detach(),
                // A forked child has no such thread. There the call is run, or refused, by its wait.
                Err(error) if error.kind() == ErrorKind::InvalidArgument => {}
                Err(error) => return Err(error),
            }
        }
        Ok(task)
    }

    /// Has [`end_tasks`] see to it.
    pub fn register(self: &Arc<Self>, gang: usize) {
        let mut tasks = lock(&TASKS);
        if tasks.len() == tasks.capacity() {
            tasks.retain(|(_, task)| task.upgrade().is_some_and(|task| !task.is_finished()));
            // So that it is not searched again at the next call.
            let kept = tasks.len();
            tasks.reserve(kept);
        }
        tasks.push((gang, Arc::downgrade(self)));
    }

    pub fn is_finished(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// The same, once a poll that is under way has ended. A call lets the next one run before its
    /// last poll returns, and must not look unfinished after that one.
    pub fn is_finished_after_poll(&self) -> bool {
        // In a forked child that poll never ends.
        let (polls, deadline) = (self.polls.load(Relaxed), Instant::now() + LONGEST_POLL);
        while !self.is_finished()
            && self.call.try_lock().is_err()
            && self.polls.load(Relaxed) == polls
            && Instant::now() < deadline
        {
            std::thread::yield_now();
        }
        self.is_finished()
    }

    fn poll(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut call = lock(&self.call);
        if let Some(running) = &mut *call {
            let Poll::Ready(outcome) = running.as_mut().poll(cx) else {
                self.polls.fetch_add(1, Relaxed);
                return Poll::Pending;
            };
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
        watchers.on_finish.drain(..).for_each(|tell| tell());
    }

    /// Drops the call. Unless it is a receive that has not begun, that fails its gang.
    pub fn cancel(&self, why: &str) {
        self.cancel_if(why, || true);
    }

    /// Drops the call if it is unfinished and `may` says so, which is asked while nobody polls it.
    pub fn cancel_if(&self, why: &str, may: impl FnOnce() -> bool) -> bool {
        let call = lock(&self.call);
        let drops = call.is_some() && may();
        if drops {
            self.finish(call, Err(Error::new(ErrorKind::Cancelled, "wait", why)));
        }
        drops
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.get()
    }

    /// Moves the call on the calling thread, which spares it two hand-overs. False if
    /// `is_late` comes first.
    pub fn wait(&self, py: Python<'_>, is_late: impl Fn() -> bool + Sync) -> PyResult<bool> {
        // It is polled in every slice, so being late needs no timer.
        let mut ended = pin!(future::poll_fn(|cx| {
            match self.poll_behind(cx, usize::MAX) {
                Poll::Pending if !is_late() => Poll::Pending,
                _ => Poll::Ready(()),
            }
        }));
        while !self.is_finished() {
            // The progress thread has the call meanwhile, so a handler may wait for a later one.
            py.check_signals()?;
            lock(&self.watchers).callers += 1;
            let has_ended = py.detach(|| poll_for_a_slice(ended.as_mut())).is_some();
            let mut watchers = lock(&self.watchers);
            watchers.callers -= 1;
            watchers.asleep.drain(..).for_each(Waker::wake);
            if has_ended {
                break;
            }
        }
        Ok(self.is_finished())
    }

    /// Runs `tell` once the call has finished, on any thread.
    pub fn on_finish(&self, tell: impl FnOnce() + Send + 'static) {
        let mut watchers = lock(&self.watchers);
        match self.is_finished() {
            true => tell(),
            false => watchers.on_finish.push(Box::new(tell)),
        }
    }
}

/// Waits a while for the calls of one gang or of all, which peers may need, and drops the rest.
#[pyfunction]
#[pyo3(signature = (gang=None))]
pub fn end_tasks(py: Python<'_>, gang: Option<usize>) -> PyResult<()> {
    let is_meant = |(owner, _): &mut (usize, Weak<Task>)| gang.is_none_or(|gang| gang == *owner);
    let tasks = Vec::from_iter(lock(&TASKS).extract_if(.., is_meant));
    let deadline = Instant::now() + LAST_CALLS;
    for task in tasks.iter().filter_map(|(_, task)| task.upgrade()) {
        if task.is_receive || !task.wait(py, || Instant::now() >= deadline)? {
            py.detach(|| task.cancel("this rank left the gang before the call had finished"));
        }
    }
    Ok(())
}

/// Has `next_finished` give `token`.
pub fn report(token: u64) {
    if let Some(tokens) = &mut *lock(&FINISHED) {
        tokens.push_back(token);
        NEWLY_FINISHED.notify_one();
    }
}

/// The token of a call that has finished; `None` after `seconds` without one, or at exit.
#[pyfunction]
pub fn next_finished(py: Python<'_>, seconds: f64) -> Option<u64> {
    py.detach(|| {
        let is_empty =
            |tokens: &mut Option<VecDeque<u64>>| tokens.as_ref().is_some_and(VecDeque::is_empty);
        let waited = NEWLY_FINISHED.wait_timeout_while(
            lock(&FINISHED),
            Duration::from_secs_f64(seconds),
            is_empty,
        );
        let (mut tokens, _) = waited.unwrap_or_else(PoisonError::into_inner);
        tokens.as_mut()?.pop_front()
    })
}

#[pyfunction]
pub fn stop_reporting() {
    *lock(&FINISHED) = None;
    NEWLY_FINISHED.notify_all();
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
