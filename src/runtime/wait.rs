//! The one policy for waiting: spin, then give way, then sleep.

use super::progress;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Context;
use std::time::{Duration, Instant};

/// Looks at the links this often before anything else may run: a few microseconds.
const SPINS: u32 = 128;
/// Where ranks outnumber the cores, it looks this often instead, and yields in between.
const YIELDS: u32 = 8;
/// Until then only the executor's other tasks get a turn; afterwards other threads too.
const KEEP_THE_CORE: Duration = Duration::from_micros(30);
/// Waking from sleep takes tens of microseconds, so shorter waits stay awake.
const STAY_AWAKE: Duration = Duration::from_millis(1);
/// A yield that lasts this long has given away a whole time slice.
const TIME_SLICE: Duration = Duration::from_millis(1);
/// After two such yields in a row, a thread sleeps instead for a while. That doubles each time
/// that the core turns out to be still busy.
const FIRST_RESPITE: Duration = Duration::from_millis(10);
const LONGEST_RESPITE: Duration = Duration::from_secs(1);

/// Whether a control group limits this process's processor time.
pub(super) static HAS_QUOTA: AtomicBool = AtomicBool::new(false);

thread_local!(static BUSY_CORE: Cell<Option<BusyCore>> = const { Cell::new(None) });

/// Something that never yields shares this thread's core, such as a data loader. The scheduler
/// lets a thread that wakes from sleep in at once, but not one that has yielded.
#[derive(Clone, Copy)]
struct BusyCore {
    until: Instant,
    respite: Duration,
}

/// Lets other threads run. False if that has been costly of late, and was not done.
fn yield_core(now: Instant) -> bool {
    let busy = BUSY_CORE.get();
    if busy.is_some_and(|busy| now < busy.until) {
        return false;
    }
    std::thread::yield_now();
    let back = Instant::now();
    if back - now >= TIME_SLICE {
        let again = busy.filter(|busy| now - busy.until < FIRST_RESPITE.max(busy.respite / 4));
        let longer = |busy: BusyCore| (busy.respite * 2).clamp(FIRST_RESPITE, LONGEST_RESPITE);
        let respite = again.map_or(Duration::ZERO, longer);
        let until = back + respite;
        BUSY_CORE.set(Some(BusyCore { until, respite }));
    }
    true
}

pub(crate) struct Waiter {
    /// Whether ranks outnumber the cores, so that the peer may need this one.
    crowded: bool,
    spins: u32,
    idle_since: Option<Instant>,
}

impl Waiter {
    pub fn new(crowded: bool) -> Self {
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
        while self.crowded && self.yield_briefly() {
            if ready() {
                return true;
            }
        }
        false
    }

    /// Lets the rank that shares this core have it. Going through the executor for that would take
    /// as long as the switch itself. False once the executor's other tasks are due.
    #[cold]
    fn yield_briefly(&mut self) -> bool {
        if self.spins >= YIELDS || progress::is_in_task() {
            return false;
        }
        self.spins += 1;
        let now = Instant::now();
        now - *self.idle_since.get_or_insert(now) < KEEP_THE_CORE && yield_core(now)
    }

    /// Gives way, and has the task polled again. False once it is time to sleep instead.
    pub fn give_way(&mut self, cx: &mut Context<'_>) -> bool {
        // Its caller has other things to do. With no waker, the progress thread polls it next anyway.
        if progress::is_in_first_poll() {
            return cx.waker().data().is_null();
        }
        let now = Instant::now();
        let idle = now - *self.idle_since.get_or_insert(now);
        // The progress thread shares its core with the program's computation.
        let must_yield = self.crowded || idle >= KEEP_THE_CORE;
        // Under a quota, yielding to nobody would use up the time that the peer needs.
        let is_rationed = self.crowded && HAS_QUOTA.load(Relaxed);
        let awake = if is_rationed {
            KEEP_THE_CORE
        } else {
            STAY_AWAKE
        };
        if idle >= awake || must_yield && (progress::is_this_thread() || !yield_core(now)) {
            return false;
        }
        cx.waker().wake_by_ref();
        true
    }
}
