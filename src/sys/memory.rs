//! How much memory this process may have.

use std::fs;
use std::path::Path;

fn number(text: &str) -> Option<u64> {
    text.trim().parse().ok()
}

/// The sum of these fields of `/proc/meminfo`, in bytes.
fn meminfo(fields: &[&str]) -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let kib = |field: &&str| {
        let value = |line| str::strip_prefix(line, field)?.strip_suffix("kB");
        number(text.lines().find_map(value)?)
    };
    Some(fields.iter().map(kib).sum::<Option<u64>>()? << 10)
}

/// The machine's memory, or the lowest limit of this process's control groups.
pub(crate) fn limit() -> u64 {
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
    (limits.chain(meminfo(&["MemTotal:"])).min()).unwrap_or(u64::MAX)
}

/// What the machine could give now.
pub(crate) fn available() -> u64 {
    meminfo(&["MemAvailable:", "SwapFree:"]).unwrap_or(u64::MAX)
}
