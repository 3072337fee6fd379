//! Calls that were made before. Training repeats a few, and checking, pricing and scheduling a
//! small one takes longer than running it.

use super::transfer::DIRECT_BYTES;
use crate::call::Key;
use crate::fingerprint::Signature;
use crate::schedule::{Plan, Schedule, Step};

/// The most steps that a compiled call holds. Firmware would rather keep the memory.
const STEPS: usize = if cfg!(feature = "std") { 8 } else { 0 };
const CACHED: usize = if cfg!(feature = "std") { 8 } else { 1 };

/// All that follows from a call's arguments.
#[derive(Clone, Copy)]
pub(super) struct CompiledCall {
    pub signature: Signature,
    /// [`Signature::digest`].
    pub digest: u32,
    pub plan: Plan,
    steps: [Step; STEPS],
    /// Zero unless the steps are few, and each is short.
    len: usize,
}

impl CompiledCall {
    /// `shift` is log₂ of an element's bytes.
    pub fn new(signature: Signature, plan: Plan, schedule: &Schedule<'_>, shift: u32) -> Self {
        let mut compiled = Self::without_steps(signature, plan);
        if let Some(steps) = compiled.steps.get_mut(..schedule.steps()) {
            for (index, step) in steps.iter_mut().enumerate() {
                *step = schedule.step(index);
            }
            let is_short = |step: &Step| {
                let sent = step.send.map_or(0, |send| send.from.len);
                sent.max(step.work.map_or(0, |work| work.into.len)) < DIRECT_BYTES >> shift
            };
            compiled.len = if steps.iter().all(is_short) {
                steps.len()
            } else {
                0
            };
        }
        compiled
    }

    fn without_steps(signature: Signature, plan: Plan) -> Self {
        Self {
            signature,
            digest: signature.digest(),
            plan,
            steps: [Step::default(); STEPS],
            len: 0,
        }
    }

    /// Every step of the call, or none.
    #[inline]
    pub fn steps(&self) -> &[Step] {
        &self.steps[..self.len]
    }
}

pub(super) struct CallCache {
    keys: [Option<Key>; CACHED],
    calls: [CompiledCall; CACHED],
    current: usize,
    oldest: usize,
}

impl CallCache {
    pub fn new() -> Self {
        Self {
            keys: [None; CACHED],
            calls: [CompiledCall::without_steps(Signature::default(), Plan::NONE); CACHED],
            current: 0,
            oldest: 0,
        }
    }

    /// That of the call that was started last.
    #[inline]
    pub fn current(&self) -> &CompiledCall {
        &self.calls[self.current]
    }

    /// Makes the call of `key` the current one, if there is one.
    #[inline]
    pub fn recall(&mut self, key: Key) -> bool {
        let found = self.keys.iter().position(|known| *known == Some(key));
        found.map(|index| self.current = index).is_some()
    }

    /// Makes `compiled` the current one, in place of the oldest.
    pub fn learn(&mut self, key: Option<Key>, compiled: CompiledCall) {
        self.current = self.oldest;
        self.oldest = if self.oldest + 1 < CACHED {
            self.oldest + 1
        } else {
            0
        };
        (self.keys[self.current], self.calls[self.current]) = (key, compiled);
    }
}
