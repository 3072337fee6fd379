//! What clients and servers say to each other.
//!
//! Server 0 keeps the ledger: it decides which push counts in which round, and in what order. It
//! sends its decisions to every server as one numbered stream of commands, so all shards of a weight
//! go through the same states. Tensors never pass through it on their way to another server.
//!
//! A push is offered to the ledger, staged whole on every holder, and then committed. Until the
//! commit it has changed nothing.
//!
//! A *direct* push is one that needs no decision: it is staged and committed on its holders alone.
//! The ledger learns of it later, as an [`Event`]. When it needs to know all of them, as for a
//! checkpoint, it has the servers stop taking direct pushes and report those that they took.
//! Asynchronous pushes can be direct, and so can those to a table whose rounds are *delegated*.

use super::Precision;
use super::aggregator::LEARNING_RATE;
use super::spec::{IDS, Origin, Spec};
use crate::Error;
use crate::roles::Method;
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub(super) const LEDGER_SERVER: usize = 0;

pub(super) const LEDGER: Method<Query, Answer> = Method::new("params.ledger");
pub(super) const STAGE: Method<Stage, ()> = Method::new("params.stage");
pub(super) const READ: Method<Read, Vec<Version>> = Method::new("params.read");
/// Waits up to a time for room to stage a large direct push. False if none are being taken.
pub(super) const RESERVE: Method<Duration, bool> = Method::new("params.reserve");
/// Gives the server's epoch, unless it takes no direct pushes now.
pub(super) const DIRECT: Method<Direct, Option<Epoch>> = Method::new("params.direct");
/// Says whether the event has counted. All its holders give the same answer.
pub(super) const DECIDE: Method<Decision, bool> = Method::new("params.decide");
/// Waits up to a time until the caller's pushes to these delegated tables have had their step. False
/// if the ledger must be asked.
pub(super) const AWAIT: Method<(Vec<WeightId>, Duration), bool> = Method::new("params.await");

/// An asynchronous direct push of more bytes than this, on any one server, reserves room first.
pub(super) const UNRESERVED_BYTES: usize = 256 << 10;

/// How often the servers have stopped taking direct pushes. None outlasts that undecided.
pub(super) type Epoch = u64;

/// Weights are numbered in the order of their making.
pub(super) type WeightId = usize;
pub(super) type TransactionId = u64;

/// How many commands a server must have run before it may act.
pub(super) type Sequence = u64;

/// A change to the weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Action {
    Init {
        spec: Spec,
        origin: Origin,
    },
    Push(Vec<Part>),
    Set {
        weight: WeightId,
        buffer: String,
    },
    /// Removes rows of a keyed table.
    Delete(WeightId),
}

impl Action {
    pub fn parts(&self) -> &[Part] {
        match self {
            Self::Push(parts) => parts,
            Self::Init { .. } | Self::Set { .. } | Self::Delete(_) => &[],
        }
    }

    /// The weights that it changes, of those that exist.
    pub fn weights(&self) -> impl Iterator<Item = WeightId> {
        let other = match self {
            Self::Set { weight, .. } | Self::Delete(weight) => Some(*weight),
            Self::Init { .. } | Self::Push(_) => None,
        };
        self.parts().iter().map(|part| part.weight).chain(other)
    }

    pub fn operation(&self) -> &'static str {
        match self {
            Self::Init { .. } => "init",
            Self::Push(_) => "push",
            Self::Set { .. } => "set",
            Self::Delete(_) => "delete_rows",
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

/// Something that a client has done without the ledger.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Event {
    /// It grows with each of the client's events, from 1.
    pub serial: u64,
    pub kind: EventKind,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum EventKind {
    Push(Vec<Part>),
    /// With the time that the step took.
    EndStep(Duration),
}

impl Event {
    pub fn parts(&self) -> &[Part] {
        match &self.kind {
            EventKind::Push(parts) => parts,
            EventKind::EndStep(_) => &[],
        }
    }
}

/// A request to [`DIRECT`]. Its pieces follow it, as for [`Stage`].
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Direct {
    pub event: Event,
    pub after: Sequence,
    pub pieces: Vec<PieceHead>,
    /// The ledger has the client's events up to this serial.
    pub reported: u64,
    /// No other server has a part in it, so it counts at once.
    pub is_alone: bool,
}

/// A request to [`DECIDE`].
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Decision {
    pub serial: u64,
    pub commit: bool,
}

/// A request to [`LEDGER`].
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Query {
    pub request: Request,
    /// How long it may wait for other clients.
    pub timeout: Duration,
    /// What the caller has done since its last query.
    pub history: Vec<Event>,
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
    /// With the delegated tables that the caller can push to.
    Settled(Sequence, Vec<WeightId>),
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
    pub after: Sequence,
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
    /// How many rows a keyed table holds. It is 0 for any other weight.
    pub rows: u64,
}

/// A request to [`STAGE`]. Each piece of the action follows it: a table's ids, then the values.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Stage {
    pub transaction: TransactionId,
    pub after: Sequence,
    pub pieces: Vec<PieceHead>,
}

/// What a server must know to receive a piece.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct PieceHead {
    pub ids: usize,
    pub precision: Precision,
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
    pub precision: Precision,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Wanted {
    All,
    /// This many ids follow the request.
    Listed(usize),
    /// The rows that have changed since this round. The server first sends which they are, or
    /// `None` if all follow.
    ChangedSince(u64),
    /// Only the version.
    Nothing,
}

/// Which state of a weight was read. Shards that changed at the same command belong together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Version {
    pub changed_at: Sequence,
    pub counts: Counts,
}

/// Where one shard of a weight stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Counts {
    pub round: u64,
    pub steps: u64,
    /// Of a keyed table.
    pub rows: u64,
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
    /// Starts taking direct pushes.
    Open,
    /// Has the holders of a table end each of its rounds when all these clients have pushed.
    Delegate(WeightId, Vec<usize>),
    /// Stops taking direct pushes, decides those that are staged, reports all to the ledger, and ends
    /// every delegation.
    Recall,
    /// Makes a staged transaction of a push whose delegated round had not ended at the recall.
    Adopt {
        transaction: TransactionId,
        client: usize,
        weight: WeightId,
    },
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
    /// Of a keyed table.
    #[serde(default)]
    pub rows: u64,
}

impl Saved {
    /// Whether `buffer` has a row for each id of a keyed table.
    pub fn is_keyed(&self, buffer: &str) -> bool {
        self.spec.keyed.is_some() && buffer != LEARNING_RATE
    }

    /// The type of `buffer`. Ids pass for `i64`.
    pub fn precision(&self, buffer: &str) -> Precision {
        match buffer {
            IDS if self.is_keyed(buffer) => Precision::I64,
            _ => self.spec.precision.master(),
        }
    }

    pub fn shape(&self, buffer: &str) -> Vec<usize> {
        match (buffer, self.is_keyed(buffer)) {
            (LEARNING_RATE, _) => vec![1],
            (IDS, true) => vec![self.rows as usize],
            (_, true) => vec![self.rows as usize, self.spec.width()],
            (_, false) => self.spec.shape.clone(),
        }
    }

    pub fn bytes(&self, buffer: &str) -> usize {
        self.shape(buffer).iter().product::<usize>() * self.precision(buffer).bytes()
    }
}
