//! Telling this process's own limits from a peer's faults.

use super::descriptors;
use std::{fmt, io};

/// What this process has run out of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Limit {
    Descriptors,
    Threads,
    Memory,
}

impl Limit {
    /// The one that `error` reports, if it does.
    pub fn of(error: &io::Error) -> Option<Self> {
        match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => Some(Self::Descriptors),
            _ if error.kind() == io::ErrorKind::OutOfMemory => Some(Self::Memory),
            _ => error.get_ref()?.downcast_ref().copied(),
        }
    }

    /// The same, for an error of code that may have hidden its cause.
    pub fn behind(error: &io::Error) -> Option<Self> {
        Self::of(error).or_else(|| descriptors::are_used_up().then_some(Self::Descriptors))
    }
}

/// What a rank did, after its name.
impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Descriptors => "has run out of file descriptors: raise `ulimit -n`",
            Self::Threads => {
                "cannot start a thread: raise `ulimit -u` and `ulimit -v`, or its container's \
                 limit on processes"
            }
            Self::Memory => "has run out of memory: raise `ulimit -v`, or its container's limit",
        })
    }
}

impl std::error::Error for Limit {}
