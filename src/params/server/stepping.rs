//! An optimizer step that is made piece by piece, so that a pull can send the start of a weight
//! while the rest is still to come.
//!
//! Nothing sees a piece before its step: whatever needs the whole shard finishes the step first.

use super::lock;
use super::state::ShardState;
use crate::Result;
use crate::message::Source;
use crate::params::aggregator::WEIGHT;
use std::sync::{Mutex, OnceLock};

/// What the server steps in one turn, between its requests.
const PIECE_BYTES: usize = 256 << 10;

/// Exactly one of its fields holds the state.
pub(super) struct Stepping {
    whole: OnceLock<Box<dyn ShardState>>,
    /// With the bytes of the weight that have had their step.
    in_step: Mutex<Option<(Box<dyn ShardState>, usize)>>,
}

impl Stepping {
    pub fn new(state: Box<dyn ShardState>) -> Self {
        Self {
            whole: state.into(),
            in_step: Mutex::new(None),
        }
    }

    pub fn whole(&self) -> &dyn ShardState {
        let finish = || {
            let (mut state, _) = lock(&self.in_step).take().expect("it is in a step");
            state.end_round(true).expect("its step has begun");
            state
        };
        &**self.whole.get_or_init(finish)
    }

    pub fn whole_mut(&mut self) -> &mut dyn ShardState {
        self.whole();
        &mut **self.whole.get_mut().expect("its step is over")
    }

    /// Returns whether some of the step is left for [`Self::advance`].
    pub fn end_round(&mut self, step: bool) -> Result<bool> {
        let state = self.whole_mut();
        let is_long = state.bytes(WEIGHT)?.len() > PIECE_BYTES;
        if !(step && is_long && state.begin_step()?) {
            return state.end_round(step).map(|()| false);
        }
        *lock(&self.in_step) = self.whole.take().map(|state| (state, 0));
        Ok(true)
    }

    /// Steps one more piece. Returns whether any are left.
    pub fn advance(&self) -> bool {
        if let Some((state, done)) = &mut *lock(&self.in_step) {
            *done += PIECE_BYTES;
            if state.step_to(*done).len() > *done {
                return true;
            }
        }
        self.whole();
        false
    }
}

/// The bytes of the weight.
impl Source for Stepping {
    fn lend<R>(&self, end: usize, read: impl FnOnce(&[u8], usize) -> R) -> R {
        if let Some((state, done)) = &mut *lock(&self.in_step) {
            *done = end.max(*done);
            return read(state.step_to(*done), *done);
        }
        let bytes = self.whole().bytes(WEIGHT).unwrap_or_default();
        read(bytes, bytes.len())
    }
}
