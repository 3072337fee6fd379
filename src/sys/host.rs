//! Which machine this is, and which of its cores this process may use.

use super::random::digest;
use rustix::thread::{CpuSet, sched_getaffinity};
use std::fs;
use std::sync::LazyLock;

/// Names the running kernel: processes that agree on it share cores.
pub(crate) fn machine_key() -> u64 {
    static KEY: LazyLock<u64> = LazyLock::new(|| {
        let boot =
            fs::read("/proc/sys/kernel/random/boot_id").or_else(|_| fs::read("/etc/hostname"));
        digest(&[&boot.unwrap_or_default()])
    });
    *KEY
}

/// Names the machine and its network namespace: processes that agree on it share loopback and
/// abstract Unix sockets.
pub(crate) fn host_key() -> u64 {
    let namespace = fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    digest(&[
        &machine_key().to_le_bytes(),
        namespace.as_os_str().as_encoded_bytes(),
    ])
}

pub(crate) fn name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().into_owned()
}

/// The cores that this thread may run on.
pub(crate) fn cores() -> Vec<u16> {
    let allowed = sched_getaffinity(None).ok();
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_none_or(|set| set.is_set(core)));
    cores.map(|core| core as u16).collect()
}
