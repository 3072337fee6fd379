//! What clients and servers say to each other.
//!
//! Server 0 keeps the ledger: it decides which push counts in which round, and in what order. It
//! sends its decisions to every server as one numbered stream of commands, so all shards of a weight
//! go through the same states. Tensors never pass through it on their way to another server.
//!
//! A push is offered to the ledger, staged whole on every holder, and then committed. Until the
//! commit it has changed nothing.

use super::spec::{Origin, Spec};
use crate::Error;
use crate::roles::Method;
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub(super) const LEDGER_SERVER: usize = 0;

pub(super) const LEDGER: Method<Query, Answer> = Method::new("params.ledger");
pub(super) const STAGE: Method<Stage, ()> = Method::new("params.stage");
pub(super) const READ: Method<Read, Vec<Version>> = Method::new("params.read");

/// Weights are numbered in the order of their making.
pub(super) type WeightId = usize;
pub(super) type TransactionId = u64;

/// How many commands a server must have run before it may act.
pub(super) type Sequence = u64;

/// A change to the weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Action {
    Init { spec: Spec, origin: Origin },
    Push(Vec<Part>),
    Set { weight: WeightId, buffer: String },
}

impl Action {
    pub fn parts(&self) -> &[Part] {
        match self {
            Self::Push(parts) => parts,
            Self::Init { .. } | Self::Set { .. } => &[],
        }
    }

    pub fn operation(&self) -> &'static str {
        match self {
            Self::Init { .. } => "init",
            Self::Push(_) => "push",
            Self::Set { .. } => "set",
        }
    }
}

/// One weight's share of a push.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Part {
    pub weight: WeightId,
    pub round: u64,
    pub samples: u64,
    pub learning_rate: Option<f64>,
    /// It takes part in the round with no values.
    pub is_empty: bool,
}

/// A request to [`LEDGER`].
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Query {
    pub request: Request,
    /// How long it may wait for other clients.
    pub timeout: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Describe {
        name: String,
    },
    Offer {
        action: Action,
        may_defer: bool,
    },
    /// Waits for the grant of an offer that was answered with [`Answer::Later`].
    Turn(TransactionId),
    Commit(TransactionId),
    Cancel(TransactionId),
    /// Waits until the caller's pushes to these weights have had their step.
    Settle(Vec<WeightId>),
    /// Says that the caller's training step ends here.
    EndStep,
    /// Says that the caller's last step has ended, and that it is about to go.
    Close,
    Checkpoint,
    TakePart(bool),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Answer {
    Done,
    Described(Box<Description>),
    Granted(TransactionId, Sequence),
    /// It is not the caller's turn, and there is no room to stage its push until then.
    Later(TransactionId),
    Settled(Sequence),
    /// With an error if a push of the caller can never have its step.
    Closed(Option<Error>),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Description {
    pub id: WeightId,
    pub spec: Spec,
    pub buffers: Vec<String>,
    /// The round to give with the caller's next push.
    pub next_round: u64,
    pub status: Status,
}

/// Where a weight's training stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// How many rounds have ended.
    pub round: u64,
    /// How many of those changed the weight: all but those whose pushes were all empty, and
    /// federated ones that missed their deadline.
    pub steps: u64,
    /// How many pushes the open round has.
    pub pushes: usize,
    /// The clients that the open round expects, and has no push from.
    pub waiting_for: Vec<usize>,
    /// The clients that have died.
    pub dead: Vec<usize>,
}

/// A request to [`STAGE`]. Each piece of the action follows it: a table's ids, then the values.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Stage {
    pub transaction: TransactionId,
    pub after: Sequence,
    /// For each piece that goes to this server, how many ids it has.
    pub ids: Vec<usize>,
}

/// A request to [`READ`]. The values of each selection come back in turn.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Read {
    pub after: Sequence,
    pub selections: Vec<Selection>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Selection {
    pub weight: WeightId,
    pub buffer: String,
    pub rows: Wanted,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Wanted {
    All,
    /// This many ids follow the request.
    Listed(usize),
    /// The rows that have changed since this round. The server first sends which they are, or
    /// `None` if all follow.
    ChangedSince(u64),
}

/// Which state of a weight was read. Shards with the same version belong together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Version {
    pub changed_at: Sequence,
    pub round: u64,
}

/// What the ledger tells every server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Command {
    /// Makes room to stage an action.
    Reserve(TransactionId, Action),
    /// Forgets an action, staged or not.
    Release(TransactionId),
    Apply {
        transaction: TransactionId,
        client: usize,
    },
    /// Ends a round with an optimizer step.
    Step(WeightId),
    /// Ends a round with none.
    Skip(WeightId),
    /// A state that may be `mid_step` goes to a file that is not resumed from.
    Checkpoint {
        mid_step: bool,
    },
    Stop,
}

/// A weight as a checkpoint describes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Saved {
    pub spec: Spec,
    pub round: u64,
    pub steps: u64,
    pub buffers: Vec<String>,
}
