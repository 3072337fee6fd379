//! Why a collective was refused, or failed.

use crate::fingerprint::Fingerprint;
use crate::{Algorithm, DataType, LinkError, MAX_RANKS, Operation, ReduceOp};
use core::fmt;

/// Why a collective did not finish. After any but [`Error::Invalid`], no later one can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The call was refused before any byte moved.
    Invalid(Invalid),
    /// A peer is in a different call. None of its bytes were used.
    Mismatch(Mismatch),
    /// A stream failed.
    #[non_exhaustive]
    Link {
        /// The rank at its other end, if the failure belongs to one stream.
        peer: Option<usize>,
        /// What happened to it.
        cause: LinkError,
    },
    /// An earlier call failed, or was dropped unfinished.
    Poisoned,
    /// A backend that brings its own collectives has failed, and holds the reason.
    Backend,
}

/// Two ranks in different calls. Its text shows both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch {
    pub(crate) peer: usize,
    pub(crate) ours: Fingerprint,
    pub(crate) theirs: Fingerprint,
}

impl Mismatch {
    /// The other rank.
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// What this rank expected, and what arrived.
    pub fn fingerprints(&self) -> (Fingerprint, Fingerprint) {
        (self.ours, self.theirs)
    }
}

/// What is wrong with a call's arguments. Its text says what would work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Invalid(pub(crate) Problem);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Problem {
    Place {
        rank: usize,
        size: usize,
    },
    Root {
        root: usize,
        size: usize,
    },
    Length {
        buffer: &'static str,
        given: usize,
        needed: usize,
        rule: &'static str,
    },
    Indivisible {
        given: usize,
        size: usize,
    },
    Counts {
        given: usize,
        size: usize,
    },
    OwnCount {
        sent: usize,
        received: usize,
    },
    Bitwise(ReduceOp, DataType),
    ScanOfMeans,
    Algorithm(Algorithm, Operation),
    Uneven(Algorithm),
    Scratch {
        given: usize,
        needed: usize,
    },
    NotStarted,
    Address(&'static str, u64, DataType),
    Overlap,
    Unsupported(Operation, DataType, Option<ReduceOp>),
}

impl Error {
    /// The link to `peer` has failed.
    pub fn link(peer: usize, cause: LinkError) -> Self {
        let peer = Some(peer);
        Self::Link { peer, cause }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Invalid(Invalid(problem))
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Problem::Place { rank, size } => write!(
                f,
                "the transport is rank {rank} of {size}; the size must be from 1 to {MAX_RANKS}, \
                 and the rank below it"
            ),
            Problem::Root { root, size } => {
                write!(
                    f,
                    "root {root} is out of range: the ranks are 0 to {}",
                    size - 1
                )
            }
            Problem::Length {
                buffer,
                given,
                needed,
                rule,
            } => {
                write!(
                    f,
                    "the {buffer} has {given} elements, but needs {needed}: {rule}"
                )
            }
            Problem::Indivisible { given, size } => write!(
                f,
                "{given} elements do not make {size} equal blocks: pass a multiple of {size}"
            ),
            Problem::Counts { given, size } => {
                write!(
                    f,
                    "{given} counts were given, but {size} are needed: one for each rank"
                )
            }
            Problem::OwnCount { sent, received } => write!(
                f,
                "this rank sends itself {sent} elements but receives {received}: they must agree"
            ),
            Problem::Bitwise(op, data_type) => write!(
                f,
                "{op} needs integers, not {data_type}: floats take Sum, Mean, Product, Min and Max"
            ),
            Problem::ScanOfMeans => f.write_str("a scan has no Mean: take the Sum, and divide it"),
            Problem::Algorithm(algorithm, operation) => {
                write!(f, "{algorithm} cannot run {operation}; these can:")?;
                operation
                    .algorithms()
                    .iter()
                    .try_for_each(|each| write!(f, " {each}"))
            }
            Problem::Uneven(algorithm) => {
                write!(
                    f,
                    "{algorithm} needs equal blocks: leave the algorithm to the default"
                )
            }
            Problem::Scratch { given, needed } => {
                write!(
                    f,
                    "the scratch space has {given} bytes, but this call needs {needed}"
                )
            }
            Problem::Address(buffer, address, data_type) => write!(
                f,
                "the {buffer} cannot lie at {address:#x}: {data_type} needs a multiple of {} above 0",
                data_type.size()
            ),
            Problem::Overlap => {
                f.write_str("the output overlaps the input: keep them apart, or work in place")
            }
            Problem::Unsupported(operation, data_type, op) => match op {
                Some(op) => write!(f, "the backend has no {operation}({op}) of {data_type}"),
                None => write!(f, "the backend has no {operation} of {data_type}"),
            },
            Problem::NotStarted => f.write_str("this call is not the one that was started"),
        }
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peer, ours, theirs } = self;
        let number = |print: &Fingerprint| print.sequence.wrapping_add(1);
        write!(
            f,
            "call {} of rank {peer} is {}, ",
            number(theirs),
            theirs.signature
        )?;
        write!(
            f,
            "but call {} of this rank is {}",
            number(ours),
            ours.signature
        )?;
        if (ours.sequence, ours.signature) != (theirs.sequence, theirs.signature) {
            match ours.signature.hidden_difference(theirs.signature) {
                Some(what) => write!(f, "; they differ in {what}"),
                None => Ok(()),
            }
        } else if ours.history != theirs.history {
            f.write_str("; they differ in an earlier call")
        } else {
            write!(
                f,
                "; it sends {} bytes where {} are expected",
                theirs.bytes, ours.bytes
            )
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(invalid) => invalid.fmt(f),
            Self::Mismatch(mismatch) => mismatch.fmt(f),
            Self::Link {
                peer: Some(peer),
                cause,
            } => {
                write!(f, "the link to rank {peer} ended: {cause}")
            }
            Self::Link { peer: None, cause } => write!(f, "a link ended: {cause}"),
            Self::Backend => f.write_str("the backend failed"),
            Self::Poisoned => f.write_str("an earlier call failed or was dropped unfinished"),
        }
    }
}

impl core::error::Error for Error {}
