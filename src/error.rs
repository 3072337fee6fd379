//! The library's one error type.

use crate::text::{printable, read_printable};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::fmt;

/// The result of a call into this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in which operation, and whose fault it is.
///
/// The text names the operation, and the culprit as `rank N`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    #[serde(deserialize_with = "read_printable")]
    operation: Cow<'static, str>,
    culprits: Vec<usize>,
    #[serde(deserialize_with = "read_printable")]
    message: String,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument was refused before any byte moved. The gang still works.
    InvalidArgument,
    /// A variable or an option is malformed, or names something that is not there.
    Config,
    /// The ranks could not form a gang.
    Rendezvous,
    /// A peer does not hold the job's secret.
    Authentication,
    /// The operating system refused something.
    Io,
    /// A member's process ended without leaving the gang.
    Died,
    /// A member stopped sending heartbeats: it is frozen or cut off.
    Unresponsive,
    /// A member left the gang before a call that needs it.
    Left,
    /// A link between two living members broke, or could not be opened.
    Link,
    /// A peer sent bytes that break the protocol.
    Protocol,
    /// Members made different calls at the same place in the gang's order.
    Mismatch,
    /// A member is alive, but did not make its call in time.
    Timeout,
    /// A member dropped an unfinished call, or aborted the gang.
    Cancelled,
    /// A call was awaited behind an earlier one that nobody polls, or two callers waited at once
    /// in calls that could be taken for each other.
    OutOfOrder,
    /// The other members went on without this one.
    Removed,
    /// Too few members are left to be sure that no other part of the gang goes on.
    NoQuorum,
    /// This rank has closed the gang.
    Closed,
    /// A stage of a pipeline failed.
    Stage,
    /// A server's handler failed on a request.
    Handler,
    /// A federated update came after its round had ended. Pull, and go on.
    Late,
    /// A checkpoint is damaged, or does not fit this job.
    Checkpoint,
    /// A backend that brings its own collectives, such as NCCL, reported an error.
    Backend,
}

impl Error {
    /// An error of `operation`. Stores, handlers and stages report their own failures with it.
    pub fn new(
        kind: ErrorKind,
        operation: impl Into<Cow<'static, str>>,
        message: impl Into<String>,
    ) -> Self {
        Self(Box::new(Details {
            kind,
            operation: operation.into(),
            culprits: Vec::new(),
            message: printable(message.into()),
        }))
    }

    /// Which kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The operation that failed, such as `all_reduce`.
    pub fn operation(&self) -> &str {
        &self.0.operation
    }

    /// The first rank at fault, counted within the gang that reported the error.
    pub fn culprit(&self) -> Option<usize> {
        self.0.culprits.first().copied()
    }

    /// Every rank at fault, counted within the gang that reported the error.
    pub fn culprits(&self) -> &[usize] {
        &self.0.culprits
    }

    /// The same error, with `ranks` at fault. The message should name them too.
    pub fn blaming(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.0.culprits = ranks.into_iter().collect();
        self
    }

    /// The text, without the operation.
    pub fn message(&self) -> &str {
        &self.0.message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.0.operation, self.0.message)
    }
}

// `main` prints a returned error with `Debug`, so that has to read well too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} [{:?}]", self.0.kind)
    }
}

impl std::error::Error for Error {}

/// An argument was refused.
pub(crate) fn invalid(operation: &'static str, message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, operation, message)
}

pub(crate) fn check_rank(operation: &'static str, rank: usize, size: usize) -> Result<()> {
    if rank < size {
        return Ok(());
    }
    Err(invalid(
        operation,
        format!(
            "rank {rank} is out of range: the ranks are 0 to {}",
            size - 1
        ),
    ))
}
