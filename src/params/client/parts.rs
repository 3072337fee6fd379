//! The parts of a fused call.

use crate::params::aggregator::WEIGHT;
use crate::params::{Number, Precision};

/// One weight's gradient, or in federated mode its new value.
#[derive(Clone, Copy)]
pub struct Push<'a> {
    pub(super) name: &'a str,
    pub(super) ids: Option<&'a [u64]>,
    pub(super) precision: Precision,
    pub(super) bytes: &'a [u8],
    pub(super) samples: Option<u64>,
    pub(super) learning_rate: Option<f64>,
    pub(super) round: Option<u64>,
    pub(super) is_empty: bool,
}

impl<'a> Push<'a> {
    /// A value for every element of the weight.
    pub fn dense<T: Number>(name: &'a str, values: &'a [T]) -> Self {
        Self {
            name,
            ids: None,
            precision: T::TYPE,
            bytes: bytemuck::cast_slice(values),
            samples: None,
            learning_rate: None,
            round: None,
            is_empty: false,
        }
    }

    /// One row of `values` for each of `ids`, to a table. Rows with the same id are summed.
    pub fn rows<T: Number>(name: &'a str, ids: &'a [u64], values: &'a [T]) -> Self {
        Self {
            ids: Some(ids),
            ..Self::dense(name, values)
        }
    }

    /// Takes part in the round with no gradient, as for a weight that this batch did not use.
    ///
    /// It counts as zeros beside other clients' gradients, and is left out of an average of models. A
    /// round whose pushes are all empty changes only the learning rate, if one of them gives it.
    pub fn empty(name: &'a str) -> Self {
        Self {
            is_empty: true,
            ..Self::dense::<f32>(name, &[])
        }
    }

    /// How many samples it stands for, which is its weight in the round's mean; 1 by default.
    pub fn samples(mut self, samples: u64) -> Self {
        self.samples = Some(samples);
        self
    }

    /// The learning rate from this round on. The clients that give one for a round must agree.
    pub fn learning_rate(mut self, rate: f64) -> Self {
        self.learning_rate = Some(rate);
        self
    }

    /// The round that it is for; by default, the one after this client's last push.
    ///
    /// A retry of one of this client's last 64 pushes counts once. Other values for a round that it
    /// has pushed to are refused, and so is a round that has not come.
    pub fn round(mut self, round: u64) -> Self {
        self.round = Some(round);
        self
    }
}

/// Where to put one weight.
pub struct Pull<'a> {
    pub(super) name: &'a str,
    pub(super) buffer: &'a str,
    pub(super) ids: Option<&'a [u64]>,
    pub(super) precision: Precision,
    pub(super) bytes: &'a mut [u8],
    pub(super) round: u64,
    pub(super) changed_since: Option<u64>,
}

impl<'a> Pull<'a> {
    /// The whole weight, or a whole table.
    pub fn dense<T: Number>(name: &'a str, out: &'a mut [T]) -> Self {
        Self {
            name,
            buffer: WEIGHT,
            ids: None,
            precision: T::TYPE,
            bytes: bytemuck::cast_slice_mut(out),
            round: 0,
            changed_since: None,
        }
    }

    /// One row of a table for each of `ids`.
    pub fn rows<T: Number>(name: &'a str, ids: &'a [u64], out: &'a mut [T]) -> Self {
        Self {
            ids: Some(ids),
            ..Self::dense(name, out)
        }
    }

    /// Brings `copy` of a whole table up to date, and moves only the rows that have changed.
    ///
    /// `copy` is what an earlier pull left in it, and `round` is that pull's [round](Self::round).
    pub fn changed_rows<T: Number>(name: &'a str, copy: &'a mut [T], round: u64) -> Self {
        Self {
            changed_since: Some(round),
            ..Self::dense(name, copy)
        }
    }

    /// After the call, how many rounds had ended when the values were read.
    pub fn round(&self) -> u64 {
        self.round
    }
}
