//! A coarse clock that stands still while the process does.
//!
//! Every limit is measured on it, so a job that is suspended and resumed as a whole carries on.

use smol::Timer;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub(crate) const TICK: Duration = Duration::from_millis(50);
/// A gap between two ticks counts for no more than this.
pub(crate) const LONGEST_GAP: Duration = Duration::from_millis(200);

static MICROSECONDS: AtomicU64 = AtomicU64::new(0);

/// How long the process has been running since the control thread started.
pub(crate) fn now() -> Duration {
    Duration::from_micros(MICROSECONDS.load(Relaxed))
}

/// The time between two readings. It errs low by up to a tick, so that no limit is reached early.
pub(crate) fn between(earlier: Duration, later: Duration) -> Duration {
    later.saturating_sub(earlier + TICK)
}

pub(crate) fn since(earlier: Duration) -> Duration {
    between(earlier, now())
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
    smol::future::or(async { Some(future.await) }, late).await
}

pub(super) async fn run() {
    let mut last = Instant::now();
    loop {
        let tick = Timer::after(TICK).await.max(Instant::now());
        MICROSECONDS.fetch_add((tick - last).min(LONGEST_GAP).as_micros() as u64, Relaxed);
        last = tick;
    }
}
