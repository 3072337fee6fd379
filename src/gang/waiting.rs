//! The one policy for waiting: spin, then give way, then sleep.

use crate::job::Membership;
use std::cell::Cell;
use std::task::Context;
use std::time::{Duration, Instant};

/// Looks at the links this often before anything else may run: a few microseconds.
const SPINS: u32 = 128;
/// Until then only the executor's other tasks get a turn; afterwards other threads too.
const KEEP_THE_CORE: Duration = Duration::from_micros(30);
/// Waking from sleep takes tens of microseconds, so shorter waits stay awake.
const STAY_AWAKE: Duration = Duration::from_millis(1);

thread_local!(static IN_BACKGROUND: Cell<bool> = const { Cell::new(false) });

/// Has calls that this thread polls go to sleep early, because it shares a core with computation.
pub fn wait_without_spinning() {
    IN_BACKGROUND.set(true);
}

pub(super) struct Waiter {
    /// Whether ranks outnumber the cores, so that the peer may need this one.
    crowded: bool,
    spins: u32,
    idle_since: Option<Instant>,
}

impl Waiter {
    pub fn new(gang: &Membership) -> Self {
        let crowded = gang
            .job
            .as_ref()
            .is_some_and(|job| job.crowding(job.rank) > 1.0);
        Self {
            crowded,
            spins: 0,
            idle_since: None,
        }
    }

    /// Bytes have moved, so the next wait is a new one.
    #[inline]
    pub fn reset(&mut self) {
        (self.spins, self.idle_since) = (0, None);
    }

    /// Spins until `ready`, for as long as this wait still may.
    #[inline]
    pub fn spin(&mut self, mut ready: impl FnMut() -> bool) -> bool {
        while !self.crowded && self.spins < SPINS {
            self.spins += 1;
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    /// Gives way, and has the task polled again. False once it is time to sleep instead.
    pub fn give_way(&mut self, cx: &mut Context<'_>) -> bool {
        let now = Instant::now();
        let idle = now - *self.idle_since.get_or_insert(now);
        if idle >= STAY_AWAKE || IN_BACKGROUND.get() && (self.crowded || idle >= KEEP_THE_CORE) {
            return false;
        }
        if self.crowded || idle >= KEEP_THE_CORE {
            std::thread::yield_now();
        }
        cx.waker().wake_by_ref();
        true
    }
}
