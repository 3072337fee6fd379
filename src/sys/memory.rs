//! How much memory this process may have.

use std::fs;
use std::path::{Path, PathBuf};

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

/// For each control group, the file of its limit, and the statistic of what its processes hold.
fn groups() -> Vec<(PathBuf, &'static str)> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"));
    let (root, own) = (Path::new("/sys/fs/cgroup"), own.unwrap_or_default());
    let unified = Path::new(own).ancestors();
    let unified = unified.map(|group| (root.join(group).join("memory.max"), "anon "));
    let legacy = (root.join("memory/memory.limit_in_bytes"), "total_rss ");
    unified.chain([legacy]).collect()
}

/// The machine's memory, or the lowest limit of this process's control groups.
pub(crate) fn limit() -> u64 {
    let limits = groups().into_iter();
    let limits = limits.filter_map(|(file, _)| number(&fs::read_to_string(file).ok()?));
    (limits.chain(meminfo(&["MemTotal:"])).min()).unwrap_or(u64::MAX)
}

/// What the machine and the control groups could give now. Their cache of files can be dropped.
pub(crate) fn available() -> u64 {
    let left = |(file, field): (PathBuf, &str)| {
        let limit = number(&fs::read_to_string(&file).ok()?)?;
        let statistics = fs::read_to_string(file.with_file_name("memory.stat")).ok()?;
        let used = statistics.lines().find_map(|line| line.strip_prefix(field));
        Some(limit.saturating_sub(number(used?)?))
    };
    let left = groups().into_iter().filter_map(left);
    (left.chain(meminfo(&["MemAvailable:", "SwapFree:"])).min()).unwrap_or(u64::MAX)
}
