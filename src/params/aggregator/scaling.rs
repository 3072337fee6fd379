//! Keeps a round's sum finite whenever its mean is.
//!
//! When the sum could overflow, everything in it is multiplied by a power of two, which changes no
//! digit. Ordinary rounds are never scaled.

use crate::params::Scalar;

pub(super) struct Scaling {
    factor: f64,
    /// No element of the unscaled sum is larger, in units of the type's largest value.
    bound: f64,
}

impl Scaling {
    pub fn new() -> Self {
        Self {
            factor: 1.0,
            bound: 0.0,
        }
    }

    /// Scales `sum` and `push` so that `terms` values of up to `largest` can be added.
    pub fn make_room<T: Scalar>(
        &mut self,
        sum: &mut [T],
        push: &mut [T],
        largest: f64,
        terms: f64,
    ) {
        let before = self.factor;
        self.bound += largest / T::MAX * terms;
        while self.bound * self.factor > 0.5 {
            self.factor /= 2.0;
        }
        multiply(sum, self.factor / before);
        multiply(push, self.factor);
    }

    /// Undoes the scaling of a finished `gradient`.
    pub fn restore<T: Scalar>(&self, gradient: &mut [T]) {
        if self.factor == 1.0 {
            return;
        }
        let limit = T::MAX * self.factor;
        for value in gradient {
            let mut scaled = value.to_f64();
            // Rounding can take a mean of the largest values just past them.
            if scaled.abs() <= limit * 1.0001 {
                scaled = scaled.clamp(-limit, limit);
            }
            *value = T::from_f64(scaled / self.factor);
        }
    }
}

fn multiply<T: Scalar>(values: &mut [T], factor: f64) {
    if factor != 1.0 {
        let factor = T::from_f64(factor);
        values.iter_mut().for_each(|value| *value = *value * factor);
    }
}
