//! One weight's state machine. It does no I/O and reads no clock.

mod kernels;
mod rows;
mod scaling;
mod storage;
mod update;

pub use kernels::{AggregationKernel, Kernels, Mean, OptimizerKernel, Step, WeightedMean};
pub(super) use rows::{gather, scatter};
pub use update::Update;

use super::checks::{check_len, check_rate, refusal};
use super::scalar::{Scalar, check_finite, zeroed};
use crate::Result;
use crate::sys::mapping::prefer_huge_pages;
use rows::Rows;
use scaling::Scaling;
use std::collections::BTreeSet;
use std::ops::Range;
use std::{mem, slice};
use storage::Storage;

pub(super) const WEIGHT: &str = "weight";
pub(super) const GRADIENT: &str = "gradient";
pub(super) const LEARNING_RATE: &str = "learning_rate";

/// Where an [`Aggregator`] is in its round. It goes through these in order, and starts again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum State {
    /// No push has come.
    Initial,
    /// Some pushes have come, but fewer than the quota.
    Aggregating,
    /// The gradient is complete.
    Aggregated,
    /// Some optimizer kernels of the chain have run.
    Optimizing,
    /// The weight is new, and nobody has pulled it.
    Optimized,
    /// Some clients have pulled, but fewer than the quota.
    Pulling,
    /// The round is over. A reset or a push starts the next.
    Pulled,
}

/// Gathers pushes for one weight, steps its optimizer, and counts pulls.
///
/// Its named buffers are `weight`, `gradient` (the accumulator), `learning_rate` (one element) and
/// the optimizers' state. A call that fails changes nothing.
///
/// ```
/// use rallier::params::{Aggregator, Kernels, Mean, Sgd, State, Update};
///
/// let mut w = Aggregator::new(vec![1.0f32, 2.0], Kernels::new(Mean, Sgd::new(0.5)))?;
/// w.set_push_quota(2)?;
/// w.push(0, Update::dense(vec![1.0, 1.0]))?;
/// w.push(1, Update::dense(vec![3.0, 5.0]))?;
/// w.optimize()?;
/// assert_eq!(w.pull(0)?, [0.0, 0.5]);
/// assert_eq!(w.state(), State::Pulled);
/// # rallier::Result::<()>::Ok(())
/// ```
pub struct Aggregator<T: Scalar> {
    kernels: Kernels<T>,
    weight: Storage<T>,
    gradient: Vec<T>,
    /// For a table, the rows that `gradient` holds.
    rows: Option<Rows>,
    optimizer_state: Vec<(String, Vec<T>)>,
    learning_rate: T,
    state: State,
    push_quota: usize,
    pull_quota: usize,
    steps: u64,
    round: Round<T>,
}

struct Round<T> {
    pushers: BTreeSet<usize>,
    pullers: BTreeSet<usize>,
    samples: u64,
    /// Held back until the step, so that an abandoned round leaves no trace.
    learning_rate: Option<T>,
    optimizers_run: usize,
    /// How many elements the whole chain has stepped ahead of the rest.
    optimized: usize,
    scaling: Scaling,
}

impl<T> Round<T> {
    fn new() -> Self {
        Self {
            pushers: BTreeSet::new(),
            pullers: BTreeSet::new(),
            samples: 0,
            learning_rate: None,
            optimizers_run: 0,
            optimized: 0,
            scaling: Scaling::new(),
        }
    }
}

impl<T: Scalar> Aggregator<T> {
    /// An aggregator of whole gradients. Both quotas start at 1.
    pub fn new(weight: Vec<T>, kernels: Kernels<T>) -> Result<Self> {
        let gradient = zeroed(weight.len())?;
        Self::with_accumulator(weight, kernels, gradient, None)
    }

    /// An aggregator of an embedding table, whose rows have `width` elements.
    ///
    /// A step changes only the rows that were pushed, and only their optimizer state.
    pub fn table(weight: Vec<T>, width: usize, kernels: Kernels<T>) -> Result<Self> {
        if width == 0 || !weight.len().is_multiple_of(width) {
            let message = format!("{} elements make no rows of {width}", weight.len());
            return Err(refusal("init", message));
        }
        Self::with_accumulator(weight, kernels, Vec::new(), Some(Rows::new(width)))
    }

    fn with_accumulator(
        weight: Vec<T>,
        kernels: Kernels<T>,
        gradient: Vec<T>,
        rows: Option<Rows>,
    ) -> Result<Self> {
        let mut optimizer_state: Vec<(String, Vec<T>)> = Vec::new();
        let mut learning_rate = None;
        for kernel in &kernels.optimizers {
            kernel.check()?;
            learning_rate = learning_rate.or(kernel.initial_learning_rate());
            for &name in kernel.state() {
                let taken = [WEIGHT, GRADIENT, LEARNING_RATE].contains(&name)
                    || optimizer_state.iter().any(|(other, _)| other == name);
                if taken || name.contains('/') {
                    let message = format!("the buffer {name:?} needs a name of its own, with no /");
                    return Err(refusal("init", message));
                }
                optimizer_state.push((name.into(), zeroed(weight.len())?));
            }
        }
        // A table's rows take memory only once they are used.
        if rows.is_none() {
            let state = optimizer_state.iter().map(|(_, buffer)| buffer);
            state
                .chain([&weight, &gradient])
                .for_each(|buffer| prefer_huge_pages(buffer));
        }
        let learning_rate = learning_rate.unwrap_or(1.0);
        check_rate("learning rate", learning_rate, T::PRECISION).map_err(|m| refusal("init", m))?;
        Ok(Self {
            kernels,
            weight: Storage::Private(weight),
            gradient,
            rows,
            optimizer_state,
            learning_rate: T::from_f64(learning_rate),
            state: State::Initial,
            push_quota: 1,
            pull_quota: 1,
            steps: 0,
            round: Round::new(),
        })
    }

    /// Where the round stands.
    pub fn state(&self) -> State {
        self.state
    }

    /// How many clients have pushed in this round.
    pub fn pushes(&self) -> usize {
        self.round.pushers.len()
    }

    /// How many clients have pulled in this round.
    pub fn pulls(&self) -> usize {
        self.round.pullers.len()
    }

    /// How many optimizer steps have been taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Sets the count of steps, when the buffers come from a checkpoint.
    pub fn set_steps(&mut self, steps: u64) {
        self.steps = steps;
    }

    /// Sets how many pushes complete a gradient. Lowering it can complete the present one.
    pub fn set_push_quota(&mut self, quota: usize) -> Result<()> {
        if quota == 0 {
            return Err(refusal("set_push_quota", "a round needs at least 1 push"));
        }
        self.push_quota = quota;
        self.apply_quotas();
        Ok(())
    }

    /// Sets how many pulls end a round. With 0, a round ends at its step.
    pub fn set_pull_quota(&mut self, quota: usize) {
        self.pull_quota = quota;
        self.apply_quotas();
    }

    fn apply_quotas(&mut self) {
        match self.state {
            State::Aggregating if self.pushes() >= self.push_quota => {
                let pushes = self.pushes();
                for kernel in &self.kernels.aggregations {
                    kernel.finish(&mut self.gradient, pushes, self.round.samples);
                }
                self.round.scaling.restore(&mut self.gradient);
                self.state = State::Aggregated;
            }
            State::Optimized | State::Pulling if self.pulls() >= self.pull_quota => {
                self.state = State::Pulled;
            }
            _ => {}
        }
    }

    /// Adds `client`'s update. Returns false, and adds nothing, if the round already has one.
    pub fn push(&mut self, client: usize, mut update: Update<T>) -> Result<bool> {
        if self.state != State::Pulled {
            if self.round.pushers.contains(&client) {
                return Ok(false);
            }
            self.require("push", State::Initial, State::Aggregating)?;
        }
        let width = self.rows.as_ref().map(|rows| rows.width);
        let checked = update.check(self.weight.len(), width);
        let largest = checked.map_err(|message| refusal("push", message))?;
        self.add(client, &mut update, largest);
        Ok(true)
    }

    /// Adds a checked update whose `largest` magnitude is known, and leaves in it a buffer of the
    /// same length to use again.
    pub(super) fn add(&mut self, client: usize, update: &mut Update<T>, largest: f64) {
        if self.state == State::Pulled {
            self.reset();
        }
        let chain = &self.kernels.aggregations;
        let samples = update.samples;
        let prepare = |push: &mut [T]| chain.iter().for_each(|k| k.prepare(push, samples));
        let combine = |sum: &mut [T], push: &[T]| chain.iter().for_each(|k| k.combine(sum, push));
        let ids = update.ids.as_deref().unwrap_or_default();
        if chain.iter().all(|kernel| kernel.is_linear()) {
            // At worst, all of a table's rows have the same id.
            let terms = samples as f64 * ids.len().max(1) as f64;
            let scaling = &mut self.round.scaling;
            scaling.make_room(&mut self.gradient, &mut update.values, largest, terms);
        }
        match (&mut self.rows, self.state) {
            (None, State::Initial) => {
                prepare(&mut update.values);
                mem::swap(&mut self.gradient, &mut update.values);
            }
            (None, _) => {
                prepare(&mut update.values);
                combine(&mut self.gradient, &update.values);
            }
            (Some(rows), State::Initial) => {
                rows.merge(&mut self.gradient, ids, &update.values, kernels::add);
                prepare(&mut self.gradient);
            }
            (Some(rows), _) => {
                let (mut distinct, mut sums) = (Rows::new(rows.width), Vec::new());
                distinct.merge(&mut sums, ids, &update.values, kernels::add);
                prepare(&mut sums);
                rows.merge(&mut self.gradient, distinct.ids(), &sums, combine);
            }
        }
        let round = &mut self.round;
        round.pushers.insert(client);
        round.samples = round.samples.saturating_add(samples);
        round.learning_rate = update
            .learning_rate
            .map(T::from_f64)
            .or(round.learning_rate);
        self.state = State::Aggregating;
        self.apply_quotas();
    }

    /// Counts `client` as if it had pushed zeros. Some other push must follow or have come.
    pub(super) fn add_zeros(&mut self, client: usize, samples: u64, rate: Option<f64>) {
        self.round.pushers.insert(client);
        self.round.samples = self.round.samples.saturating_add(samples);
        self.round.learning_rate = rate.map(T::from_f64).or(self.round.learning_rate);
    }

    /// Puts into effect the learning rate that came with the round's pushes, if any did.
    pub(super) fn adopt_learning_rate(&mut self) {
        if let Some(rate) = self.round.learning_rate.take() {
            self.learning_rate = rate;
        }
    }

    /// The rows of a table that were pushed in this round.
    pub(super) fn pushed_rows(&self) -> &[u64] {
        self.rows.as_ref().map_or(&[], Rows::ids)
    }

    /// Gives each pushed row of a table the number that `place` makes of its id.
    pub(super) fn renumber_pushed_rows(&mut self, place: impl FnMut(u64) -> u64) {
        if let Some(rows) = &mut self.rows {
            rows.renumber(place);
        }
    }

    /// Lets the clients on this host pull a dense weight with no copy by its server.
    pub(super) fn share_weight(&mut self) {
        if self.rows.is_none() {
            self.weight.share();
        }
    }

    /// A table's weight, and then the optimizers' state. All must keep one length.
    pub(super) fn tables_mut(&mut self) -> impl Iterator<Item = &mut Vec<T>> {
        let state = self.optimizer_state.iter_mut().map(|(_, buffer)| buffer);
        self.weight.resizable().into_iter().chain(state)
    }

    /// Runs the rest of the optimizer chain on the complete gradient.
    pub fn optimize(&mut self) -> Result<()> {
        while self.optimize_next()? == State::Optimizing {}
        Ok(())
    }

    /// Runs the next kernel of the optimizer chain, and returns the state after it.
    pub fn optimize_next(&mut self) -> Result<State> {
        self.require("optimize", State::Aggregated, State::Optimizing)?;
        self.state = State::Optimizing;
        self.adopt_learning_rate();
        let rest = self.round.optimized..usize::MAX;
        self.run_optimizer(self.round.optimizers_run, rest);
        self.round.optimizers_run += 1;
        if self.round.optimizers_run == self.kernels.optimizers.len() {
            self.steps = self.steps.saturating_add(1);
            self.state = State::Optimized;
            self.apply_quotas();
        }
        Ok(self.state)
    }

    pub(super) fn can_optimize_in_pieces(&self) -> bool {
        let mut chain = self.kernels.optimizers.iter();
        self.state == State::Aggregated
            && self.rows.is_none()
            && chain.all(|kernel| kernel.is_elementwise())
    }

    /// Runs the chain on the elements before `end`, which [`Self::optimize`] then leaves out.
    pub(super) fn optimize_to(&mut self, end: usize) {
        let piece = self.round.optimized..end.min(self.weight.len());
        if !piece.is_empty() {
            self.adopt_learning_rate();
            self.round.optimized = piece.end;
            for nth in 0..self.kernels.optimizers.len() {
                self.run_optimizer(nth, piece.clone());
            }
        }
    }

    /// Runs kernel `nth` on the `elements` that there are. Those of a table are its pushed rows.
    fn run_optimizer(&mut self, nth: usize, elements: Range<usize>) {
        let (earlier, rest) = self.kernels.optimizers.split_at(nth);
        let first_buffer = earlier.iter().map(|kernel| kernel.state().len()).sum();
        let buffers = self.optimizer_state.iter_mut().skip(first_buffer);
        let mut state: Vec<_> = (buffers.take(rest[0].state().len()))
            .map(|(_, buffer)| buffer.as_mut_slice())
            .collect();
        let elements = elements.start..elements.end.min(self.gradient.len());
        let mut step = |weight: &mut [T], state: &mut [&mut [T]]| {
            let state = state.iter_mut().map(|buffer| &mut buffer[elements.clone()]);
            rest[0].step(Step {
                weight: &mut weight[elements.clone()],
                gradient: &mut self.gradient[elements.clone()],
                state: state.collect(),
                learning_rate: self.learning_rate.to_f64(),
                number: self.steps.saturating_add(1),
            });
        };
        match &self.rows {
            None => step(&mut self.weight, &mut state),
            Some(rows) => rows.edit(&mut self.weight, &mut state, step),
        }
    }

    /// The round's new weight. Each client counts once toward the pull quota.
    pub fn pull(&mut self, client: usize) -> Result<&[T]> {
        self.require("pull", State::Optimized, State::Pulled)?;
        self.round.pullers.insert(client);
        self.state = State::Pulling;
        self.apply_quotas();
        Ok(&self.weight)
    }

    /// The weight, in any state. This changes nothing.
    pub fn get(&self) -> &[T] {
        &self.weight
    }

    /// Goes back to [`State::Initial`], and forgets the round's pushes and pulls.
    pub fn reset(&mut self) {
        self.state = State::Initial;
        self.round = Round::new();
        if let Some(rows) = &mut self.rows {
            rows.clear();
            self.gradient.clear();
        }
    }

    /// Forgets the round's pulls, so that they must be made again.
    pub fn reset_pulls(&mut self) {
        self.round.pullers.clear();
        self.state = self.state.min(State::Optimized);
        self.apply_quotas();
    }

    /// The names of the buffers. A table's accumulator is sparse, and has none.
    pub fn buffer_names(&self) -> Vec<&str> {
        let mut names = vec![WEIGHT, LEARNING_RATE];
        names.extend(self.rows.is_none().then_some(GRADIENT));
        names.extend(self.optimizer_state.iter().map(|(name, _)| name.as_str()));
        names
    }

    /// The buffer called `name`.
    pub fn buffer(&self, name: &str) -> Result<&[T]> {
        let state = self.optimizer_state.iter().find(|(other, _)| other == name);
        match (name, state) {
            (WEIGHT, _) => Ok(&self.weight),
            (LEARNING_RATE, _) => Ok(slice::from_ref(&self.learning_rate)),
            (GRADIENT, _) if self.rows.is_none() => Ok(&self.gradient),
            (_, Some((_, buffer))) => Ok(buffer),
            (_, None) => Err(refusal("buffer", no_buffer(name, &self.buffer_names()))),
        }
    }

    pub(super) fn buffer_mut(&mut self, name: &str) -> Result<&mut [T]> {
        self.buffer(name)?;
        let state = self.optimizer_state.iter_mut().find(|(n, _)| n == name);
        Ok(match (name, state) {
            (_, Some((_, buffer))) => buffer,
            (WEIGHT, _) => &mut self.weight,
            (GRADIENT, _) => &mut self.gradient,
            _ => slice::from_mut(&mut self.learning_rate),
        })
    }

    /// Replaces the buffer called `name`. A round's first push overwrites `gradient`.
    pub fn set(&mut self, name: &str, values: &[T]) -> Result<()> {
        let buffer = self.buffer_mut(name)?;
        let checked = check_len(values.len(), buffer.len()).and_then(|()| match name {
            LEARNING_RATE => check_rate("learning rate", values[0].to_f64(), T::PRECISION),
            _ => check_finite(values),
        });
        checked.map_err(|message| refusal("set", format!("{name:?}: {message}")))?;
        buffer.copy_from_slice(values);
        Ok(())
    }

    fn require(&self, operation: &'static str, from: State, to: State) -> Result<()> {
        if (from..=to).contains(&self.state) {
            return Ok(());
        }
        let state = self.state;
        let message = format!("the state is {state:?}, and must be from {from:?} to {to:?}");
        Err(refusal(operation, message))
    }
}

pub(super) fn no_buffer(name: &str, names: &[impl std::fmt::Debug]) -> String {
    format!("there is no buffer {name:?}: the buffers are {names:?}")
}
