//! Where training steps end, for clients that do not say.
//!
//! A program that pushes its weights one by one pushes each once in a step. So a step is over when
//! every weight has ended a round, or else when one is about to end a second. Asynchronous weights
//! have no rounds that the clients share, and are left out.

use crate::params::protocol::WeightId;
use std::collections::HashMap;

#[derive(Default)]
pub(super) struct StepGuess {
    /// For each weight, the last step in which it ended a round. Steps count from 1.
    reached: HashMap<WeightId, u64>,
    /// The highest of those, and how many weights have reached it.
    step: u64,
    in_step: usize,
    /// The last step that a second round has shown to be over.
    ended: u64,
    /// How many weights have ever ended a round.
    trained: usize,
}

impl StepGuess {
    pub fn add_weight(&mut self, weight: WeightId) {
        self.reached.insert(weight, 0);
    }

    pub fn has_rounds(&self, weight: WeightId) -> bool {
        self.reached.contains_key(&weight)
    }

    /// Whether another round of `weight` would be its second in the present step.
    pub fn is_repeated(&self, weight: WeightId) -> bool {
        self.reached.get(&weight) == Some(&self.step)
    }

    /// Whether `weight` has yet to end a round in the present step.
    pub fn is_behind(&self, weight: WeightId) -> bool {
        self.has_rounds(weight) && !self.is_repeated(weight)
    }

    pub fn end_step(&mut self) {
        self.ended = self.step;
    }

    pub fn end_round(&mut self, weight: WeightId) {
        let Some(reached) = self.reached.get_mut(&weight) else {
            return;
        };
        self.trained += usize::from(*reached == 0);
        *reached = self.ended.max(*reached) + 1;
        if *reached > self.step {
            (self.step, self.in_step) = (*reached, 0);
        }
        self.in_step += usize::from(*reached == self.step);
    }

    pub fn is_between_steps(&self) -> bool {
        self.step == self.ended || self.in_step == self.reached.len()
    }

    /// Whether the step lacks only weights that no earlier step had either.
    pub fn lacks_only_frozen_weights(&self) -> bool {
        self.ended > 0 && self.in_step == self.trained
    }
}
