//! What a client gives to an aggregator.

use crate::params::checks::{check_ids, check_len, check_rate, check_samples};
use crate::params::scalar::{Scalar, largest_finite};

/// One push to an [`Aggregator`](super::Aggregator): a gradient, or a model to be averaged.
#[derive(Clone, Debug)]
pub struct Update<T> {
    pub(in crate::params) values: Vec<T>,
    pub(in crate::params) ids: Option<Vec<u64>>,
    pub(in crate::params) samples: u64,
    pub(in crate::params) learning_rate: Option<f64>,
}

impl<T: Scalar> Update<T> {
    /// A value for every element of the weight.
    pub fn dense(values: Vec<T>) -> Self {
        Self {
            values,
            ids: None,
            samples: 1,
            learning_rate: None,
        }
    }

    /// One row of `values` for each of `ids`. Rows with the same id are summed.
    pub fn rows(ids: Vec<u64>, values: Vec<T>) -> Self {
        Self {
            ids: Some(ids),
            ..Self::dense(values)
        }
    }

    /// How many samples the update stands for; 1 by default.
    pub fn samples(mut self, samples: u64) -> Self {
        self.samples = samples;
        self
    }

    /// The learning rate from this round on.
    pub fn learning_rate(mut self, rate: f64) -> Self {
        self.learning_rate = Some(rate);
        self
    }

    /// Checks it against a weight of `len` elements, which is a table if it has a `width`.
    /// Gives its largest magnitude.
    pub(super) fn check(&self, len: usize, width: Option<usize>) -> Result<f64, String> {
        match (&self.ids, width) {
            (None, None) => check_len(self.values.len(), len)?,
            (Some(ids), Some(width)) => {
                check_ids(ids, len / width)?;
                check_len(self.values.len(), ids.len().saturating_mul(width))?;
            }
            (None, Some(_)) => return Err("a table takes rows, with their ids".into()),
            (Some(_), None) => return Err("only a table takes rows".into()),
        }
        check_samples(self.samples)?;
        if let Some(rate) = self.learning_rate {
            check_rate("learning rate", rate, T::PRECISION)?;
        }
        largest_finite(&self.values)
    }
}
