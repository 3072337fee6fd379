//! The ranks' processes. Each leads a process group, so that its children end with it.
#![allow(unsafe_code)]

use super::output::LINGER;
use crate::sys::family;
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, Resource, Signal, WaitId, WaitIdOptions};
use rustix::thread::{CpuSet, sched_setaffinity};
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// Reads process groups until its input ends, which happens when the launcher dies; then kills
/// them. The kernel's parent-death signal reaches only the ranks, not their children.
const GUARD_SCRIPT: &str = r#"trap '' HUP INT QUIT TERM
groups=; while read -r group; do groups="$groups -$group"; done; kill -s KILL -- $groups"#;

/// Dropping this kills whatever is left of the job.
///
/// No rank is reaped before then, so no other process can take over its group's number.
pub(super) struct Processes {
    ranks: Vec<Child>,
    /// Absent on a system without a shell.
    guard: Option<Child>,
}

impl Processes {
    pub fn new(ranks: usize) -> Self {
        make_room_for_descriptors(2 * ranks as u64 + 256);
        let guard = Command::new("/bin/sh")
            .args(["-c", GUARD_SCRIPT])
            .env_clear()
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        Self {
            ranks: Vec::new(),
            guard: guard.ok(),
        }
    }

    /// Starts the next rank, on `cpus` if there are any. It dies when the calling thread does.
    pub fn start(&mut self, command: &mut Command, cpus: &[usize]) -> io::Result<&mut Child> {
        let mut affinity = CpuSet::new();
        cpus.iter().for_each(|&cpu| affinity.set(cpu));
        let launcher = process::getpid();
        let prepare = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() != Some(launcher) {
                return Err(Errno::SRCH.into());
            }
            // An empty or refused set leaves the rank unpinned, which costs only speed.
            let _ = sched_setaffinity(None, &affinity);
            leave_terminal();
            Ok(())
        };
        // SAFETY: between fork and exec, `prepare` only makes system calls.
        let child = unsafe { command.process_group(0).pre_exec(prepare) }.spawn()?;
        if let Some(pipe) = self.guard.as_mut().and_then(|guard| guard.stdin.as_mut()) {
            let _ = pipe.write_all(format!("{}\n", child.id()).as_bytes());
        }
        Ok(self.ranks.push_mut(child))
    }

    pub fn signal(&self, rank: usize, signal: Signal) {
        let pid = Pid::from_child(&self.ranks[rank]);
        let _ = process::kill_process_group(pid, signal);
        // A program such as an interactive shell moves itself to another group.
        if process::getpgid(Some(pid)).is_ok_and(|group| group != pid) {
            let _ = process::kill_process(pid, signal);
        }
    }

    pub fn signal_all(&self, signal: Signal) {
        (0..self.ranks.len()).for_each(|rank| self.signal(rank, signal));
    }

    /// Once the ranks have ended, lets their children end too. Filters such as `tee` may hold the
    /// job's last output, so they get `limit`. Returns those that need even longer.
    pub fn wait_for_filters(&self, limit: Duration) -> Vec<Pid> {
        let groups = self.ranks.iter().map(Pid::from_child).collect();
        let start = Instant::now();
        let mut was_empty = false;
        loop {
            let mut left = family::running_in(&groups);
            // One look can miss a process that is forked meanwhile, by a parent that then ends.
            if std::mem::replace(&mut was_empty, left.is_empty()) && left.is_empty() {
                return left;
            }
            if start.elapsed() >= LINGER {
                // The others may keep a filter's input open.
                for other in left.extract_if(.., |pid| !family::reads_a_pipe(*pid)) {
                    let _ = process::kill_process(other, Signal::KILL);
                }
                if start.elapsed() >= limit {
                    return left;
                }
            }
            if !was_empty {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.signal_all(Signal::KILL);
        for child in self.guard.iter_mut().chain(&mut self.ranks) {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Waits until the child `pid` has ended, and leaves it unreaped.
pub(super) fn wait_for(pid: Pid) -> ExitStatus {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let status = retry_on_intr(|| process::waitid(WaitId::Pid(pid), options));
    let status = status.ok().flatten();
    let signal = status.and_then(|status| status.terminating_signal());
    // Without a status, because other code in this process reaped the rank, assume a failure.
    let code = status.and_then(|status| status.exit_status()).unwrap_or(1);
    ExitStatus::from_raw(signal.unwrap_or(code << 8))
}

/// A process outside the foreground group is stopped when it reads its controlling terminal.
/// Without one, rank 0 can still read what the user types.
fn leave_terminal() {
    // SAFETY: the path ends in a zero byte, the request takes no argument, and the descriptor
    // is this function's own.
    unsafe {
        let terminal = libc::open(c"/dev/tty".as_ptr(), libc::O_RDONLY | libc::O_NONBLOCK);
        if terminal >= 0 {
            libc::ioctl(terminal, libc::TIOCNOTTY);
            libc::close(terminal);
        }
    }
}

fn make_room_for_descriptors(needed: u64) {
    let mut limit = process::getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < needed) {
        limit.current = Some(needed.min(limit.maximum.unwrap_or(needed)));
        let _ = process::setrlimit(Resource::Nofile, limit);
    }
}
