//! What follows from a call's arguments. Programs change their lengths from call to call, so this
//! is worked out anew for each, and only the choice of an algorithm is remembered.

// Without std, the sizes below are the least that they can be.
#![allow(clippy::modulo_one, clippy::absurd_extreme_comparisons)]

use super::transfer::DIRECT_BYTES;
use crate::fingerprint::Signature;
use crate::schedule::{Plan, Schedule, Step};
use crate::{Algorithm, Error};

/// Firmware would rather keep the memory.
const STEPS: usize = if cfg!(feature = "std") { 8 } else { 0 };
const CHOICES: usize = if cfg!(feature = "std") { 64 } else { 1 };
/// Up to the first length, a call's time hardly depends on it. Beyond the second, pricing the
/// algorithms takes no time worth saving.
const SHORT_BYTES: usize = 32;
const LONG_BYTES: usize = 256 << 10;

/// Every step of a call whose steps are few and short.
#[derive(Default)]
pub(super) struct ShortSteps {
    steps: [Step; STEPS],
    len: usize,
}

impl ShortSteps {
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Takes those of `schedule`, if they are such. `shift` is log₂ of an element's bytes.
    #[inline(always)]
    pub fn fill(&mut self, schedule: &Schedule<'_>, shift: u32) {
        let Some(steps) = self.steps.get_mut(..schedule.steps()) else {
            return;
        };
        for (index, step) in steps.iter_mut().enumerate() {
            *step = schedule.step(index);
            let sent = step.send.map_or(0, |send| send.from.len);
            if sent.max(step.work.map_or(0, |work| work.into.len)) >= DIRECT_BYTES >> shift {
                return;
            }
        }
        self.len = steps.len();
    }

    #[inline]
    pub fn get(&self) -> &[Step] {
        &self.steps[..self.len]
    }
}

/// Plans by the call's kind, its element's size and its count.
pub(super) struct Choices([((u64, usize), Plan); CHOICES]);

impl Choices {
    pub fn new() -> Self {
        Self([((0, 0), Plan::NONE); CHOICES])
    }

    /// The plan for `asked`, given how to `choose` one for any count. Lengths within a quarter of
    /// each other are priced as the longest of them, whatever is remembered, so all ranks agree.
    #[inline(always)]
    pub fn plan(
        &mut self,
        asked: Signature,
        element: usize,
        mut choose: impl FnMut(usize) -> Result<Plan, Error>,
    ) -> Result<Plan, Error> {
        let (kind, count) = (
            (element as u64) << 32 | u64::from(asked.kind),
            asked.count as usize,
        );
        if asked.kind & Signature::UNEVEN != 0 {
            return choose(count);
        }
        if count.saturating_mul(element) < LONG_BYTES {
            let least = SHORT_BYTES >> element.ilog2().min(SHORT_BYTES.ilog2());
            let step = (1 << (count | 4).ilog2() >> 2) - 1;
            let plan = self.recall(kind, ((count + step) & !step).max(least), &mut choose)?;
            if plan.passes == 1 {
                return Ok(plan.shortened_to(count));
            }
        }
        self.recall(kind, count, &mut choose)
    }

    #[inline(always)]
    fn recall(
        &mut self,
        kind: u64,
        count: usize,
        choose: &mut impl FnMut(usize) -> Result<Plan, Error>,
    ) -> Result<Plan, Error> {
        let hash = (kind ^ (count as u64) << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58;
        let (key, plan) = &mut self.0[hash as usize % CHOICES];
        if *key != (kind, count) {
            (*key, *plan) = ((kind, count), choose(count)?);
        }
        Ok(*plan)
    }
}

impl Plan {
    /// This plan of one pass, for fewer elements.
    #[inline]
    fn shortened_to(self, count: usize) -> Self {
        let segment = match self.segment {
            usize::MAX => usize::MAX,
            segment => segment.min(count).max(1),
        };
        Self { segment, ..self }
    }

    /// Two levels may leave the links, which the fast path cannot.
    #[inline]
    pub(super) fn may_be_short(&self) -> bool {
        self.passes <= STEPS && self.algorithm != Algorithm::TwoLevel
    }
}
