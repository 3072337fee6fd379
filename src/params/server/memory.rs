//! The memory limit of a server that was given none.

use std::fs;
use std::path::Path;

/// The machine's memory, or the lowest limit of this process's control groups.
pub(super) fn available() -> u64 {
    let number = |text: &str| text.trim().parse::<u64>().ok();
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let total = meminfo
        .lines()
        .find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"));
    let machine = total.and_then(number).map(|kib| kib << 10);

    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))
        .unwrap_or_default();
    let root = Path::new("/sys/fs/cgroup");
    let files = Path::new(own)
        .ancestors()
        .map(|group| root.join(group).join("memory.max"));
    let files = files.chain([root.join("memory/memory.limit_in_bytes")]);
    let limits = files.filter_map(|file| number(&fs::read_to_string(file).ok()?));
    limits.chain(machine).min().unwrap_or(u64::MAX)
}
