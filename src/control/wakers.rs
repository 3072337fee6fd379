//! The tasks that sleep on one gang.

use super::{clock, lock};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

/// Tasks that are woken together: by any news of their gang, and by the clock's next tick. So a
/// sleeping call checks its own time limits, and needs no timer.
pub(crate) struct Wakers(Mutex<State>);

struct State {
    asleep: Vec<Waker>,
    /// Storage that takes turns with `asleep`, so that sleeping allocates nothing.
    spare: Vec<Waker>,
    wakings: u64,
    awaits_tick: bool,
}

/// Where a future's waker is kept, so that registering again replaces it.
#[derive(Default)]
pub(crate) struct Registration(Option<(u64, usize)>);

impl Wakers {
    pub fn new() -> Arc<Self> {
        let (asleep, spare) = (Vec::with_capacity(4), Vec::with_capacity(4));
        Arc::new(Self(Mutex::new(State {
            asleep,
            spare,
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
        let spare = std::mem::take(&mut state.spare);
        let mut woken = std::mem::replace(&mut state.asleep, spare);
        drop(state);
        woken.drain(..).for_each(Waker::wake);
        lock(&self.0).spare = woken;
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
