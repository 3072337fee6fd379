//! The limit on this process's open descriptors.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For each peer: a control connection, an idle one, two lanes, and one that is being opened.
const FOR_EACH_PEER: u64 = 5;
/// Left for the program's own files.
const SPARE: u64 = 256;

pub(crate) fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Raises the soft limit if a job of `size` could reach it. It is raised no further, because
/// programs that use `select` break on high descriptors.
pub(crate) fn make_room_for(size: usize) {
    let wanted = FOR_EACH_PEER * size as u64 + SPARE;
    if limit() < wanted {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let current = Some(wanted.min(maximum.unwrap_or(u64::MAX)));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}
