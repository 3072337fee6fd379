//! The built-in optimizers. Their defaults and their results are those of `torch.optim`.

use super::checks::{check_rate, refusal};
use super::vector::vectorised;
use super::{OptimizerKernel, Scalar, Step};
use crate::Result;
use serde::{Deserialize, Serialize};

/// Stochastic gradient descent. With momentum, its state buffer is `momentum`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sgd {
    learning_rate: f64,
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
}

impl Sgd {
    /// With no momentum and no weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self {
            learning_rate,
            momentum: 0.0,
            nesterov: false,
            weight_decay: 0.0,
        }
    }

    /// The share of the last step's direction that is kept.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Whether the momentum is Nesterov's.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// The multiple of the weight that is added to the gradient.
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.weight_decay = decay;
        self
    }
}

impl<T: Scalar> OptimizerKernel<T> for Sgd {
    fn state(&self) -> &[&str] {
        if self.momentum == 0.0 {
            &[]
        } else {
            &["momentum"]
        }
    }

    fn initial_learning_rate(&self) -> Option<f64> {
        Some(self.learning_rate)
    }

    fn check(&self) -> Result<()> {
        if self.nesterov && self.momentum == 0.0 {
            return Err(refusal("init", "nesterov needs a momentum above 0"));
        }
        check_rates::<T>(&[
            ("momentum", self.momentum),
            ("weight decay", self.weight_decay),
        ])
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn step(&self, mut step: Step<'_, T>) {
        let [rate, momentum, decay] =
            [step.learning_rate, self.momentum, self.weight_decay].map(T::from_f64);
        let nesterov = self.nesterov;
        let elements = step.weight.iter_mut().zip(&*step.gradient);
        vectorised(
            #[inline(always)]
            move || match step.state.pop() {
                None => {
                    for (w, &g) in elements {
                        *w = *w - rate * (g + decay * *w);
                    }
                }
                Some(velocities) => {
                    for ((w, &g), v) in elements.zip(velocities) {
                        let g = g + decay * *w;
                        *v = momentum * *v + g;
                        *w = *w - rate * if nesterov { g + momentum * *v } else { *v };
                    }
                }
            },
        );
    }
}

/// Adam or AdamW. Its state buffers are `exp_avg` and `exp_avg_sq`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adam {
    learning_rate: f64,
    betas: [f64; 2],
    epsilon: f64,
    weight_decay: f64,
    decoupled: bool,
}

impl Adam {
    /// Adam, with betas of 0.9 and 0.999, an epsilon of 1e-8 and no weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self {
            learning_rate,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: 0.0,
            decoupled: false,
        }
    }

    /// AdamW: its weight decay, 0.01 by default, shrinks the weight and bypasses the averages.
    pub fn adamw(learning_rate: f64) -> Self {
        Self {
            weight_decay: 0.01,
            decoupled: true,
            ..Self::new(learning_rate)
        }
    }

    /// How much of the averages of the gradient and of its square each step keeps.
    pub fn betas(mut self, first: f64, second: f64) -> Self {
        self.betas = [first, second];
        self
    }

    /// What is added to the divisor.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The strength of the weight decay.
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.weight_decay = decay;
        self
    }
}

impl<T: Scalar> OptimizerKernel<T> for Adam {
    fn state(&self) -> &[&str] {
        &["exp_avg", "exp_avg_sq"]
    }

    fn initial_learning_rate(&self) -> Option<f64> {
        Some(self.learning_rate)
    }

    fn check(&self) -> Result<()> {
        if !self.betas.iter().all(|beta| (0.0..1.0).contains(beta)) {
            let message = format!("the betas are {:?}, and must be in [0, 1)", self.betas);
            return Err(refusal("init", message));
        }
        check_epsilon::<T>(self.epsilon)?;
        check_rates::<T>(&[("weight decay", self.weight_decay)])
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn step(&self, mut step: Step<'_, T>) {
        let [averages, squares] = &mut step.state[..] else {
            return;
        };
        let [first, second] = self.betas;
        let [first_bias, second_bias] = self.betas.map(|b| 1.0 - b.powf(step.number as f64));
        let (decay, kept) = match self.decoupled {
            true => (0.0, 1.0 - step.learning_rate * self.weight_decay),
            false => (self.weight_decay, 1.0),
        };
        let [decay, kept, epsilon] = [decay, kept, self.epsilon].map(T::from_f64);
        let [new_first, second, new_second] = [1.0 - first, second, 1.0 - second].map(T::from_f64);
        let rate = T::from_f64(step.learning_rate / first_bias);
        let root_bias = T::from_f64(second_bias.sqrt());
        let elements = step.weight.iter_mut().zip(&*step.gradient);
        vectorised(
            #[inline(always)]
            move || {
                for (((w, &g), m), v) in elements.zip(&mut **averages).zip(&mut **squares) {
                    let g = g + decay * *w;
                    *m = *m + new_first * (g - *m);
                    *v = second * *v + new_second * g * g;
                    *w = kept * *w - rate * *m / (v.sqrt() / root_bias + epsilon);
                }
            },
        );
    }
}

/// Adagrad. Its state buffer is `sum`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adagrad {
    learning_rate: f64,
    rate_decay: f64,
    epsilon: f64,
    weight_decay: f64,
}

impl Adagrad {
    /// With an epsilon of 1e-10, and no decay of either kind.
    pub fn new(learning_rate: f64) -> Self {
        Self {
            learning_rate,
            rate_decay: 0.0,
            epsilon: 1e-10,
            weight_decay: 0.0,
        }
    }

    /// Divides the learning rate by `1 + rate_decay × steps taken`.
    pub fn rate_decay(self, rate_decay: f64) -> Self {
        Self { rate_decay, ..self }
    }

    /// What is added to the divisor.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The multiple of the weight that is added to the gradient.
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.weight_decay = decay;
        self
    }
}

impl<T: Scalar> OptimizerKernel<T> for Adagrad {
    fn state(&self) -> &[&str] {
        &["sum"]
    }

    fn initial_learning_rate(&self) -> Option<f64> {
        Some(self.learning_rate)
    }

    fn check(&self) -> Result<()> {
        check_epsilon::<T>(self.epsilon)?;
        check_rates::<T>(&[
            ("learning rate decay", self.rate_decay),
            ("weight decay", self.weight_decay),
        ])
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn step(&self, mut step: Step<'_, T>) {
        let Some(sums) = step.state.pop() else { return };
        let rate = step.learning_rate / (1.0 + (step.number - 1) as f64 * self.rate_decay);
        let [rate, epsilon, decay] = [rate, self.epsilon, self.weight_decay].map(T::from_f64);
        vectorised(
            #[inline(always)]
            move || {
                for ((w, &g), sum) in step.weight.iter_mut().zip(&*step.gradient).zip(sums) {
                    let g = g + decay * *w;
                    *sum = *sum + g * g;
                    *w = *w - rate * g / (sum.sqrt() + epsilon);
                }
            },
        );
    }
}

/// Makes the aggregated pushes the new weight, as federated averaging does.
#[derive(Clone, Copy, Debug)]
pub struct Replace;

impl<T: Scalar> OptimizerKernel<T> for Replace {
    fn is_elementwise(&self) -> bool {
        true
    }

    fn step(&self, step: Step<'_, T>) {
        step.weight.copy_from_slice(step.gradient);
    }
}

fn check_rates<T: Scalar>(rates: &[(&str, f64)]) -> Result<()> {
    let checked = |&(what, rate): &(&str, f64)| check_rate(what, rate, T::PRECISION);
    rates
        .iter()
        .try_for_each(checked)
        .map_err(|message| refusal("init", message))
}

/// With an epsilon of 0, a gradient of 0 would make the weight NaN.
fn check_epsilon<T: Scalar>(epsilon: f64) -> Result<()> {
    if T::from_f64(epsilon).to_f64() == 0.0 {
        let message = format!(
            "epsilon is {epsilon:?}, and must be above 0 as {}",
            T::PRECISION
        );
        return Err(refusal("init", message));
    }
    check_rates::<T>(&[("epsilon", epsilon)])
}
