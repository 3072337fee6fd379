//! What `/proc` says about other processes: those that started this one, those that it started, and
//! the rest of its user's.

use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;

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

/// The abstract Unix sockets on which this user's processes listen, with the process of each.
pub(crate) fn own_abstract_listeners(is_wanted: impl Fn(&str) -> bool) -> Vec<(u32, String)> {
    const LISTENING: &str = "00010000";
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let listener = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, _, _, LISTENING, _, _, inode, name] => {
            let name = name.strip_prefix('@').filter(|name| is_wanted(name))?;
            Some((format!("socket:[{inode}]"), name.to_owned()))
        }
        _ => None,
    };
    let mut names: HashMap<_, _> = String::from_utf8_lossy(&table)
        .lines()
        .filter_map(listener)
        .collect();
    let (user, mut found) = (rustix::process::geteuid().as_raw(), Vec::new());
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = process.file_name().to_string_lossy().parse().ok();
        let is_own = process.metadata().is_ok_and(|it| it.uid() == user);
        let Some(pid) = pid.filter(|_| is_own && !names.is_empty()) else {
            continue;
        };
        let descriptors = fs::read_dir(process.path().join("fd"))
            .into_iter()
            .flatten();
        for target in descriptors
            .flatten()
            .flat_map(|each| each.path().read_link())
        {
            found.extend(
                names
                    .remove(&*target.to_string_lossy())
                    .map(|name| (pid, name)),
            );
        }
    }
    found
}

/// A variable as it was when the process started.
pub(crate) fn variable_of(pid: u32, name: &str) -> Option<String> {
    let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let mut entries = environment
        .split(|&byte| byte == 0)
        .flat_map(str::from_utf8);
    entries.find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.into()))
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
