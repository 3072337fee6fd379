//! The arithmetic that an aggregator runs, as traits.

use crate::Result;
use crate::params::Scalar;
use crate::params::vector::vectorised;
use std::sync::Arc;

/// Turns a round's pushes into one gradient.
///
/// Every push is [prepared](Self::prepare). The first then becomes the accumulator, and each later
/// one is [combined](Self::combine) with it. In a chain, each method runs on every kernel in order.
pub trait AggregationKernel<T: Scalar>: Send + Sync {
    /// Changes one push, which stands for `samples` samples, before it is combined.
    fn prepare(&self, push: &mut [T], samples: u64) {
        let _ = (push, samples);
    }

    /// Takes `push` into `accumulator`. In a chain, one kernel does this and the others do nothing.
    fn combine(&self, accumulator: &mut [T], push: &[T]);

    /// Turns the accumulator into the gradient, given the round's totals.
    fn finish(&self, accumulator: &mut [T], pushes: usize, samples: u64) {
        let _ = (accumulator, pushes, samples);
    }

    /// Whether multiplying every push by a factor multiplies the gradient by that factor.
    ///
    /// If every kernel of a chain says so, pushes whose sum would overflow are scaled down first,
    /// and the gradient is scaled back.
    fn is_linear(&self) -> bool {
        false
    }
}

/// Changes a weight, given its gradient.
///
/// A kernel keeps what it must remember in [state buffers](Self::state), so that checkpoints hold
/// it. On a server it sees one shard of a weight, and of a table only the rows that were pushed.
pub trait OptimizerKernel<T: Scalar>: Send + Sync {
    /// The names of this kernel's state buffers. Each is as long as the weight, and starts at zero.
    fn state(&self) -> &[&str] {
        &[]
    }

    /// The learning rate to start with. The first kernel of a chain that has one decides.
    fn initial_learning_rate(&self) -> Option<f64> {
        None
    }

    /// Refuses settings that cannot work.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Whether each element's result depends on no other element.
    ///
    /// If every kernel of a chain says so, a server steps a long weight in pieces, and sends each to
    /// the clients that wait for it while it steps the next.
    fn is_elementwise(&self) -> bool {
        false
    }

    /// Takes one step.
    fn step(&self, step: Step<'_, T>);
}

/// What an [`OptimizerKernel`] works on. All the slices have one length.
#[derive(Debug)]
#[non_exhaustive]
pub struct Step<'a, T> {
    /// The weight.
    pub weight: &'a mut [T],
    /// The aggregated pushes. Later kernels of the chain see changes to it.
    pub gradient: &'a mut [T],
    /// This kernel's state buffers, in the order in which it named them.
    pub state: Vec<&'a mut [T]>,
    /// The present learning rate.
    pub learning_rate: f64,
    /// Which step this is, counted from 1.
    pub number: u64,
}

/// A chain of aggregation kernels, and a chain of optimizer kernels.
#[derive(Clone)]
pub struct Kernels<T: Scalar> {
    pub(super) aggregations: Vec<Arc<dyn AggregationKernel<T>>>,
    pub(super) optimizers: Vec<Arc<dyn OptimizerKernel<T>>>,
}

impl<T: Scalar> Kernels<T> {
    /// Chains of one kernel each.
    pub fn new(
        aggregation: impl AggregationKernel<T> + 'static,
        optimizer: impl OptimizerKernel<T> + 'static,
    ) -> Self {
        Self {
            aggregations: vec![Arc::new(aggregation)],
            optimizers: vec![Arc::new(optimizer)],
        }
    }

    /// Adds `kernel` to the end of the aggregation chain.
    pub fn then_aggregate(mut self, kernel: impl AggregationKernel<T> + 'static) -> Self {
        self.aggregations.push(Arc::new(kernel));
        self
    }

    /// Adds `kernel` to the end of the optimizer chain.
    pub fn then_optimize(mut self, kernel: impl OptimizerKernel<T> + 'static) -> Self {
        self.optimizers.push(Arc::new(kernel));
        self
    }
}

/// The mean of a round's pushes.
#[derive(Clone, Copy, Debug)]
pub struct Mean;

impl<T: Scalar> AggregationKernel<T> for Mean {
    fn combine(&self, accumulator: &mut [T], push: &[T]) {
        add(accumulator, push);
    }

    fn finish(&self, accumulator: &mut [T], pushes: usize, _: u64) {
        scale(accumulator, pushes as u64, T::div);
    }

    fn is_linear(&self) -> bool {
        true
    }
}

/// The mean of a round's pushes, each weighted by its sample count.
#[derive(Clone, Copy, Debug)]
pub struct WeightedMean;

impl<T: Scalar> AggregationKernel<T> for WeightedMean {
    fn prepare(&self, push: &mut [T], samples: u64) {
        scale(push, samples, T::mul);
    }

    fn combine(&self, accumulator: &mut [T], push: &[T]) {
        add(accumulator, push);
    }

    fn finish(&self, accumulator: &mut [T], _: usize, samples: u64) {
        scale(accumulator, samples, T::div);
    }

    fn is_linear(&self) -> bool {
        true
    }
}

pub(super) fn add<T: Scalar>(sums: &mut [T], values: &[T]) {
    vectorised(
        #[inline(always)]
        || {
            for (sum, &value) in sums.iter_mut().zip(values) {
                *sum = *sum + value;
            }
        },
    );
}

fn scale<T: Scalar>(values: &mut [T], count: u64, operation: impl Fn(T, T) -> T) {
    if count == 1 {
        return;
    }
    let count = T::from_f64(count as f64);
    vectorised(
        #[inline(always)]
        || {
            for value in values {
                *value = operation(*value, count);
            }
        },
    );
}
