//! How a weight is trained: its optimizer and its mode.

use super::protocol::Part;
use super::{Adagrad, Adam, Sgd};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// An optimizer and a mode. An optimizer alone converts to a synchronous rule, and [`Federated`]
/// to federated averaging.
///
/// ```
/// use rallier::params::{Adam, Asynchronous, Rule};
///
/// let rule = Rule::from(Adam::new(1e-3)).mode(Asynchronous::new().max_lead(4));
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub(super) optimizer: Optimizer,
    pub(super) mode: Mode,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Optimizer {
    Sgd(Sgd),
    Adam(Adam),
    Adagrad(Adagrad),
    FedAvg,
    Custom(String),
    Average,
}

impl Rule {
    /// A synchronous rule with the kernels that the servers were given under `name`.
    pub fn custom(name: impl Into<String>) -> Self {
        Self::synchronous(Optimizer::Custom(name.into()))
    }

    /// A synchronous rule with no optimizer: the mean of a round's pushes replaces the weight. It
    /// suits state that has no gradient, such as the running statistics of batch normalisation.
    pub fn average() -> Self {
        Self::synchronous(Optimizer::Average)
    }

    /// The same optimizer in another mode.
    pub fn mode(mut self, mode: impl Into<Mode>) -> Self {
        self.mode = mode.into();
        self
    }

    fn synchronous(optimizer: Optimizer) -> Self {
        let mode = Synchronous::new().into();
        Self { optimizer, mode }
    }

    /// Refuses arguments that would have no effect under this rule.
    pub(super) fn check_push(&self, part: &Part) -> Result<(), String> {
        let is_custom = matches!(self.optimizer, Optimizer::Custom(_));
        if part.samples != 1 && matches!(self.mode, Mode::Asynchronous(_)) && !is_custom {
            return Err(
                "an asynchronous push is averaged with no other, and takes no sample count".into(),
            );
        }
        part.learning_rate
            .map_or(Ok(()), |_| self.check_has_learning_rate())
    }

    pub(super) fn check_has_learning_rate(&self) -> Result<(), String> {
        match self.is_average() {
            true => Err("an average has no learning rate".into()),
            false => Ok(()),
        }
    }

    pub(super) fn is_average(&self) -> bool {
        matches!(self.optimizer, Optimizer::FedAvg | Optimizer::Average)
    }

    pub(super) fn check(&self, clients: usize) -> Result<(), String> {
        let within_clients = |what: &str, count: Option<usize>| match count {
            Some(n) if n == 0 || n > clients => Err(format!(
                "the {what} is {n}, and must be from 1 to the number of clients, {clients}"
            )),
            _ => Ok(()),
        };
        match (self.mode, &self.optimizer) {
            (
                Mode::Federated(mode),
                Optimizer::FedAvg | Optimizer::Average | Optimizer::Custom(_),
            ) => {
                if mode.deadline == Some(Duration::ZERO) {
                    return Err("a round's deadline must be above 0".into());
                }
                within_clients("quorum", mode.quorum)
            }
            (Mode::Federated(_), _) => {
                Err("a federated weight is an average of models, and takes no optimizer".into())
            }
            (_, Optimizer::FedAvg) => Err("only a federated weight needs no optimizer".into()),
            (Mode::Synchronous(mode), _) => within_clients("quota", mode.quota),
            (Mode::Asynchronous(mode), _) if mode.max_lead == Some(0) => {
                Err("max_lead must be 1 or more, or no client could push first".into())
            }
            (Mode::Asynchronous(_), _) => Ok(()),
        }
    }
}

/// When pushes take effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mode {
    /// One step for each round of pushes.
    Synchronous(Synchronous),
    /// One step for each push.
    Asynchronous(Asynchronous),
    /// Rounds of federated averaging.
    Federated(Federated),
}

/// The mean of a round's pushes, weighted by sample count and added in client order, makes one
/// optimizer step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Synchronous {
    pub(super) quota: Option<usize>,
    pub(super) shrink: bool,
}

impl Synchronous {
    /// Rounds that need every client.
    pub fn new() -> Self {
        Self::default()
    }

    /// A round takes the first `pushes` to come. Later ones go to the next round.
    pub fn quota(mut self, pushes: usize) -> Self {
        self.quota = Some(pushes);
        self
    }

    /// Whether rounds go on without clients that died or closed. By default they fail.
    pub fn shrink(self, shrink: bool) -> Self {
        Self { shrink, ..self }
    }
}

/// Each push makes an optimizer step as it arrives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Asynchronous {
    pub(super) max_lead: Option<u64>,
}

impl Asynchronous {
    /// With no bound on how far a client runs ahead.
    pub fn new() -> Self {
        Self::default()
    }

    /// A push waits if it would put its client more than `pushes` ahead of the slowest.
    pub fn max_lead(mut self, pushes: u64) -> Self {
        self.max_lead = Some(pushes);
        self
    }
}

/// Clients push whole models, and their mean, weighted by sample count, replaces the weight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Federated {
    pub(super) quorum: Option<usize>,
    pub(super) deadline: Option<Duration>,
    pub(super) shrink: bool,
}

impl Federated {
    /// Rounds with no deadline, which need every client that still takes part.
    pub fn new() -> Self {
        Self::default()
    }

    /// A round closes at its first `updates`. Later ones are refused.
    pub fn quorum(mut self, updates: usize) -> Self {
        self.quorum = Some(updates);
        self
    }

    /// A round that lacks its quorum this long after its first update ends, and changes nothing.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Whether the quorum falls when too few clients are left to reach it.
    pub fn shrink(self, shrink: bool) -> Self {
        Self { shrink, ..self }
    }
}

macro_rules! conversions {
    ($($optimizer:ident),*; $($mode:ident),*) => {
        $(impl From<$optimizer> for Rule {
            fn from(optimizer: $optimizer) -> Self {
                Self::synchronous(Optimizer::$optimizer(optimizer))
            }
        })*
        $(impl From<$mode> for Mode {
            fn from(mode: $mode) -> Self {
                Self::$mode(mode)
            }
        })*
    };
}

conversions!(Sgd, Adam, Adagrad; Synchronous, Asynchronous, Federated);

impl From<Federated> for Rule {
    fn from(mode: Federated) -> Self {
        Self::synchronous(Optimizer::FedAvg).mode(mode)
    }
}
