//! What `/proc` says about the processes that started this one, and those that it started.

use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;
use std::collections::HashSet;
use std::fs;

/// The nearest process, from this one upwards, that runs one of these programs.
pub(crate) fn ancestor(programs: &[&str]) -> Option<u32> {
    let mut pid = std::process::id();
    // The first process has the parent 0, which has no entry.
    loop {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        if programs.contains(&field("Name:")?.trim()) {
            return Some(pid);
        }
        pid = field("PPid:")?.trim().parse().ok()?;
    }
}

/// The processes of these groups that have not ended.
pub(crate) fn running_in(groups: &HashSet<Pid>) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        .filter(|&pid| group_if_running(pid).is_some_and(|group| groups.contains(&group)))
        .collect()
}

fn group_if_running(pid: Pid) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // After the name in brackets come the state, the parent and the group.
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| !["Z", "X"].contains(state))?;
    Pid::from_raw(fields.nth(1)?.parse().ok()?)
}

/// Whether its standard input is a pipe, and not the one that this process has.
pub(crate) fn reads_a_pipe(pid: Pid) -> bool {
    fs::read_link(format!("/proc/{pid}/fd/0")).is_ok_and(|input| {
        input.to_string_lossy().starts_with("pipe:")
            && fs::read_link("/proc/self/fd/0").ok() != Some(input)
    })
}

/// Whether bytes wait in the pipe that is its standard input.
pub(crate) fn has_unread_input(pid: Pid) -> bool {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let pipe = rustix::fs::open(format!("/proc/{pid}/fd/0"), flags, Mode::empty());
    pipe.and_then(rustix::io::ioctl_fionread)
        .is_ok_and(|bytes| bytes > 0)
}
