//! The limit on this process's open descriptors.

use super::lock;
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::os::fd::OwnedFd;
use std::sync::Mutex;

/// For each peer: a control connection, an idle one, two lanes, and one that is being opened.
const FOR_EACH_PEER: u64 = 5;
/// Left for the program's own files.
const SPARE: u64 = 256;

/// What opening one link takes at once: its socket, its memory, and the peer's.
const FOR_A_LINK: usize = 3;

/// Given up when there is no other, so that a listener can still learn who is calling.
static RESERVE: Mutex<Option<OwnedFd>> = Mutex::new(None);

fn any_descriptor() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

pub(crate) fn are_used_up() -> bool {
    [(); FOR_A_LINK]
        .map(|()| any_descriptor())
        .iter()
        .any(Option::is_none)
}

/// Sets one aside, unless one is.
pub(crate) fn keep_reserve() {
    let mut reserve = lock(&RESERVE);
    *reserve = reserve.take().or_else(any_descriptor);
}

/// False if there is none to free.
pub(crate) fn free_reserve() -> bool {
    lock(&RESERVE).take().is_some()
}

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
