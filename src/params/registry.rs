//! Turns a weight's rule into kernels.

use super::aggregator::{GRADIENT, WEIGHT};
use super::checks::refusal;
use super::rule::Optimizer;
use super::spec::{IDS, Spec};
use super::{Aggregator, Kernels, Precision, Replace, Scalar, WeightedMean};
use crate::Result;
use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

/// The kernels that a server was given by name.
#[derive(Clone, Default)]
pub(super) struct Registry(HashMap<(String, Precision), Arc<dyn Any + Send + Sync>>);

impl Registry {
    pub fn insert<T: Scalar>(&mut self, name: String, kernels: Kernels<T>) {
        self.0.insert((name, T::PRECISION), Arc::new(kernels));
    }

    /// The aggregator of `values`, which are a shard of `spec`.
    pub fn aggregator<T: Scalar>(&self, spec: &Spec, values: Vec<T>) -> Result<Aggregator<T>> {
        let kernels = match &spec.rule.optimizer {
            Optimizer::Sgd(optimizer) => Kernels::new(WeightedMean, *optimizer),
            Optimizer::Adam(optimizer) => Kernels::new(WeightedMean, *optimizer),
            Optimizer::Adagrad(optimizer) => Kernels::new(WeightedMean, *optimizer),
            Optimizer::FedAvg | Optimizer::Average => Kernels::new(WeightedMean, Replace),
            Optimizer::Custom(name) => self.custom(name)?,
        };
        match spec.is_table {
            true => Aggregator::table(values, spec.width(), kernels),
            false => Aggregator::new(values, kernels),
        }
    }

    fn custom<T: Scalar>(&self, name: &str) -> Result<Kernels<T>> {
        let found = self.0.get(&(name.into(), T::PRECISION));
        let found = found.and_then(|kernels| kernels.downcast_ref());
        found.cloned().ok_or_else(|| {
            let message = format!(
                "the servers have no {} kernels called {name:?}: they have {:?}",
                T::PRECISION,
                self.names()
            );
            refusal("init", message)
        })
    }

    pub fn names(&self) -> Vec<String> {
        let name = |(name, precision): &(String, Precision)| format!("{name} ({precision})");
        let mut names: Vec<_> = self.0.keys().map(name).collect();
        names.sort();
        names
    }

    /// The buffers that last from round to round. Fails if the rule cannot work.
    pub fn buffers(&self, spec: &Spec) -> Result<Vec<String>> {
        fn lasting<T: Scalar>(aggregator: Aggregator<T>) -> Vec<String> {
            let names = aggregator.buffer_names().into_iter();
            names
                .filter(|&name| name != GRADIENT)
                .map(String::from)
                .collect()
        }
        let buffers = match spec.precision {
            Precision::I64 => vec![WEIGHT.into()],
            Precision::F64 => lasting(self.aggregator::<f64>(spec, Vec::new())?),
            _ => lasting(self.aggregator::<f32>(spec, Vec::new())?),
        };
        if spec.keyed.is_some() && buffers.iter().any(|name| name == IDS) {
            let message = format!("a keyed table has a buffer {IDS:?} of its own");
            return Err(refusal("init", message));
        }
        Ok(buffers)
    }
}
