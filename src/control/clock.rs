//! A coarse clock that stands still while the process does.
//!
//! Every limit is measured on it, so a job that is suspended and resumed as a whole carries on.

use super::{Wakers, lock};
use async_io::Timer;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub(crate) const TICK: Duration = Duration::from_millis(50);
/// A gap between two ticks counts for no more than this.
const LONGEST_GAP: Duration = Duration::from_millis(200);

static MICROSECONDS: AtomicU64 = AtomicU64::new(0);
static SLEEPERS: Mutex<Vec<Arc<Wakers>>> = Mutex::new(Vec::new());

/// How long the process has been running since the control thread started.
pub(crate) fn now() -> Duration {
    Duration::from_micros(MICROSECONDS.load(Relaxed))
}

/// The time since `earlier`. It errs low by up to a tick, so that no limit is reached early.
pub(crate) fn since(earlier: Duration) -> Duration {
    now().saturating_sub(earlier + TICK)
}

/// Waits until `limit` has passed.
pub(crate) async fn sleep(limit: Duration) {
    let start = now();
    while since(start) < limit {
        Timer::after(TICK).await;
    }
}

/// The output of `future`, unless `limit` passes first.
pub(crate) async fn within<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    let late = async {
        sleep(limit).await;
        None
    };
    futures_lite::future::or(async { Some(future.await) }, late).await
}

pub(super) fn wake_at_next_tick(wakers: Arc<Wakers>) {
    lock(&SLEEPERS).push(wakers);
}

pub(super) async fn run() {
    const ROOM: usize = 64;
    lock(&SLEEPERS).reserve(ROOM);
    let (mut last, mut due) = (Instant::now(), Vec::with_capacity(ROOM));
    loop {
        let tick = Timer::after(TICK).await.max(Instant::now());
        MICROSECONDS.fetch_add((tick - last).min(LONGEST_GAP).as_micros() as u64, Relaxed);
        last = tick;
        std::mem::swap(&mut due, &mut lock(&SLEEPERS));
        due.drain(..).for_each(|wakers| wakers.tick());
    }
}
