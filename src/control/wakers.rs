//! The tasks that sleep on one gang.

use super::{clock, lock};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

/// This many tasks sleep and are woken without allocating.
const FEW: usize = 8;

/// Tasks that are woken together: by any news of their gang, and by the clock's next tick. So a
/// sleeping call checks its own time limits, and needs no timer.
pub(crate) struct Wakers(Mutex<State>);

struct State {
    asleep: Vec<Waker>,
    wakings: u64,
    awaits_tick: bool,
}

/// Where a future's waker is kept, so that registering again replaces it.
#[derive(Default)]
pub(crate) struct Registration(Option<(u64, usize)>);

impl Wakers {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            asleep: Vec::with_capacity(FEW),
            wakings: 0,
            awaits_tick: false,
        })))
    }

    /// Look at what is awaited *after* this, or news may slip between the two.
    pub fn register(self: &Arc<Self>, waker: &Waker, registration: &mut Registration) {
        let mut state = lock(&self.0);
        match registration.0 {
            Some((wakings, index)) if wakings == state.wakings => {
                state.asleep[index].clone_from(waker);
            }
            _ => {
                registration.0 = Some((state.wakings, state.asleep.len()));
                state.asleep.push(waker.clone());
            }
        }
        if !std::mem::replace(&mut state.awaits_tick, true) {
            clock::wake_at_next_tick(self.clone());
        }
    }

    pub fn wake_all(&self) {
        let mut state = lock(&self.0);
        if state.asleep.is_empty() {
            return;
        }
        state.wakings += 1;
        // A waker may poll at once, so it is called without the lock.
        let mut asleep = state.asleep.drain(..);
        let few: [_; FEW] = std::array::from_fn(|_| asleep.next());
        let rest: Vec<_> = asleep.collect();
        drop(state);
        few.into_iter().flatten().chain(rest).for_each(Waker::wake);
    }

    pub(super) fn tick(&self) {
        lock(&self.0).awaits_tick = false;
        self.wake_all();
    }
}

impl Wake for Wakers {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sleeps again while it is being woken, and is woken again by someone else.
    struct Restless(Arc<Wakers>);

    impl Wake for Restless {
        fn wake(self: Arc<Self>) {
            let sleep = || (self.0).register(Waker::noop(), &mut Registration::default());
            let taken = allocation_counter::measure(|| {
                sleep();
                self.0.wake_all();
                sleep();
            });
            assert_eq!(taken.count_total, 0);
        }
    }

    #[test]
    fn wakings_that_overlap_allocate_nothing() {
        let wakers = Wakers::new();
        let restless = Waker::from(Arc::new(Restless(wakers.clone())));
        // Keeps the clock out of it.
        lock(&wakers.0).awaits_tick = true;
        wakers.register(&restless, &mut Registration::default());
        wakers.wake_all();
        assert_eq!(lock(&wakers.0).asleep.len(), 1);
    }
}
