//! What each rank of a pipeline does, and in which order. Nothing here communicates.

mod check;
mod orders;
mod timeline;

use super::{MAX_STAGES, invalid};
use crate::{Error, Result};
use std::fmt;
pub use timeline::{Costs, Timeline};

/// The most stages times micro-batches in one schedule.
const MAX_PASSES: usize = 1 << 22;

/// The built-in orders. Idle times are for P ranks; see [`Costs`] for F, B and W.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScheduleKind {
    /// Every forward, then every backward. Idle for (P−1)(F+B).
    GPipe,
    /// 1F1B: as idle as GPipe, but stage s holds at most P−s activations.
    OneForwardOneBackward,
    /// 1F1B with v stages on each rank, which divides the idle time by v.
    /// The micro-batches must be a multiple of P.
    Interleaved,
    /// 1F1B with weight gradients put off into the gaps. Idle for (P−1)(F+B−2W).
    ZeroBubble,
    /// No backward pass, for inference.
    ForwardOnly,
}

/// A kind of [`Action`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Work {
    /// The forward pass.
    Forward,
    /// The whole backward pass.
    Backward,
    /// The part of the backward pass that earlier stages wait for.
    BackwardInputs,
    /// The rest of it: the gradients of the weights.
    BackwardWeights,
}

/// One stage's work on one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Action {
    /// What is computed.
    pub work: Work,
    /// Stage s runs on rank s mod P.
    pub stage: usize,
    /// Counted from 0.
    pub micro_batch: usize,
}

impl Action {
    /// `work` of `stage` on `micro_batch`.
    pub fn new(work: Work, stage: usize, micro_batch: usize) -> Self {
        Self {
            work,
            stage,
            micro_batch,
        }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::BackwardInputs => "input gradients",
            Self::BackwardWeights => "weight gradients",
        })
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            work,
            stage,
            micro_batch,
        } = self;
        write!(f, "{work} of micro-batch {micro_batch} in stage {stage}")
    }
}

/// A list of actions for each rank of a pipeline, known to be complete and free of deadlock.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    stages: usize,
    micro_batches: usize,
    trains: bool,
    actions: Vec<Vec<Action>>,
}

impl Schedule {
    /// A built-in schedule of `stages` stages on `ranks` ranks.
    ///
    /// Only the interleaved and the forward-only kind take several stages on a rank.
    pub fn new(
        kind: ScheduleKind,
        stages: usize,
        ranks: usize,
        micro_batches: usize,
    ) -> Result<Self> {
        check_sizes(stages, ranks, micro_batches)?;
        let actions = orders::actions(kind, stages, ranks, micro_batches)?;
        Self::from_actions(stages, micro_batches, actions)
    }

    /// A schedule of your own, with a list for each rank.
    ///
    /// The error names an action that is missing, repeated, misplaced or deadlocked.
    pub fn from_actions(
        stages: usize,
        micro_batches: usize,
        actions: Vec<Vec<Action>>,
    ) -> Result<Self> {
        check_sizes(stages, actions.len(), micro_batches)?;
        let trains = actions
            .iter()
            .flatten()
            .any(|action| action.work != Work::Forward);
        let schedule = Self {
            stages,
            micro_batches,
            trains,
            actions,
        };
        schedule.check_complete()?;
        schedule.simulate(|_| 1.0, 0.0)?;
        Ok(schedule)
    }

    /// The number of stages, on all ranks together.
    pub fn stages(&self) -> usize {
        self.stages
    }

    /// The number of micro-batches in a step.
    pub fn micro_batches(&self) -> usize {
        self.micro_batches
    }

    /// Whether it has a backward pass.
    pub fn trains(&self) -> bool {
        self.trains
    }

    /// Each rank's actions, in order.
    pub fn actions(&self) -> &[Vec<Action>] {
        &self.actions
    }

    /// For each rank, the most forward passes whose activations it holds at once.
    pub fn peak_activations(&self) -> Vec<usize> {
        let peak = |actions: &Vec<Action>| {
            let held = actions.iter().scan(0, |held, action| {
                match action.work {
                    Work::Forward if self.trains => *held += 1,
                    Work::Backward | Work::BackwardWeights => *held -= 1,
                    Work::Forward | Work::BackwardInputs => {}
                }
                Some(*held)
            });
            held.fold(1, usize::max)
        };
        self.actions.iter().map(peak).collect()
    }
}

fn check_sizes(stages: usize, ranks: usize, micro_batches: usize) -> Result<()> {
    if !(1..=MAX_STAGES).contains(&stages) {
        return Err(refuse(format!(
            "{stages} stages were given; 1 to {MAX_STAGES} would work"
        )));
    }
    if !stages.is_multiple_of(ranks) {
        return Err(refuse(format!(
            "{stages} stages do not divide among {ranks} ranks"
        )));
    }
    let most = MAX_PASSES / stages;
    if !(1..=most).contains(&micro_batches) {
        return Err(refuse(format!(
            "{micro_batches} micro-batches were given; with {stages} stages, 1 to {most} would work"
        )));
    }
    Ok(())
}

fn refuse(problem: String) -> Error {
    invalid("schedule", problem)
}
