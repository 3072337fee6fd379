//! One survivor's process, as the soak sees it.

use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix};
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags, Signal};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

/// A rank that says nothing for this long hangs.
const PATIENCE: Duration = Duration::from_secs(60);

/// What a rank printed, and when.
pub type Event = (u128, String);

pub struct Rank {
    pub process: Child,
    lines: Receiver<String>,
}

#[derive(Debug)]
pub struct Holdings {
    pub sockets: usize,
    pub files: usize,
    /// The inode and name of each that it maps. After failed calls, one is mapped in several pieces.
    pub memory_files: BTreeSet<String>,
    pub threads: usize,
}

impl Rank {
    /// With no `place`, which is a rank and a size, it is a newcomer.
    pub fn start(place: Option<(usize, usize)>, backend: &str, folder: &Path) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("survive").arg(folder.join("stop"));
        match place {
            Some((rank, size)) => {
                command.envs([("RANK", rank.to_string()), ("WORLD_SIZE", size.to_string())])
            }
            None => command.env("RALLIER_JOIN", "1"),
        };
        let heartbeat_timeout = std::env::var("RALLIER_HEARTBEAT_TIMEOUT").unwrap_or("1".into());
        command.env("RALLIER_HEARTBEAT_TIMEOUT", heartbeat_timeout);
        command.envs([("RALLIER_BACKEND", backend), ("RALLIER_SECRET", "soak")]);
        command.env("RALLIER_INTERFACE", "lo");
        command.env("RALLIER_STORE", folder.join("store"));
        command.env("TMPDIR", folder).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(process.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Self { process, lines }
    }

    pub fn signal(&self, signal: Signal) {
        process::kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Its events up to the first that starts with `last`.
    pub fn events_until(&self, last: &str) -> Vec<Event> {
        let mut events = Vec::<Event>::new();
        while events
            .last()
            .is_none_or(|(_, event)| !event.starts_with(last))
        {
            let line = self.lines.recv_timeout(PATIENCE);
            let line = line.unwrap_or_else(|why| panic!("no {last:?} ({why}) after {events:#?}"));
            let (time, event) = line.split_once(' ').unwrap();
            events.push((time.parse().unwrap(), event.into()));
        }
        events
    }

    /// Waits until it is a member, and gives its rank in the job.
    pub fn job_rank(&self) -> usize {
        let (_, event) = self.events_until("joined").remove(0);
        event["joined ".len()..].parse().unwrap()
    }

    fn folder(&self) -> PathBuf {
        Path::new("/proc").join(self.process.id().to_string())
    }

    pub fn holdings(&self) -> Holdings {
        let folder = self.folder();
        let maps = std::fs::read_to_string(folder.join("maps")).unwrap();
        let open = descriptors(&folder);
        let sockets = open.values().filter(|it| it.starts_with("socket:")).count();
        let shared = maps.lines().filter(|line| line.contains("memfd:"));
        Holdings {
            sockets,
            files: open.len() - sockets,
            memory_files: shared
                .map(|line| line.split_whitespace().skip(4).collect())
                .collect(),
            threads: folder.join("task").read_dir().unwrap().count(),
        }
    }

    /// Breaks its connections to other ranks: each that `is_chosen`. Returns how many.
    pub fn reset_connections(&self, mut is_chosen: impl FnMut() -> bool) -> usize {
        let inherited = Vec::from_iter(descriptors("/proc/self".as_ref()).into_values());
        let owner = process::pidfd_open(Pid::from_child(&self.process), PidfdFlags::empty());
        let (owner, mut count) = (owner.unwrap(), 0);
        for (number, target) in descriptors(&self.folder()) {
            if target.starts_with("socket:") && !inherited.contains(&target) && is_chosen() {
                match process::pidfd_getfd(&owner, number, PidfdGetfdFlags::empty()) {
                    Ok(socket) => count += usize::from(reset(&socket).is_some()),
                    Err(rustix::io::Errno::BADF) => {}
                    Err(error) => panic!("resets need the right to trace a child: {error}"),
                }
            }
        }
        count
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

fn descriptors(process: &Path) -> BTreeMap<RawFd, String> {
    let entries = process.join("fd").read_dir().unwrap().flatten();
    let described = entries.filter_map(|entry| {
        let number = entry.file_name().to_str()?.parse().ok()?;
        Some((number, entry.path().read_link().ok()?.to_str()?.into()))
    });
    described.collect()
}

/// Leaves listeners and the process's own socket pairs alone.
fn reset(socket: &OwnedFd) -> Option<()> {
    let (own, peer) = (
        net::getsockname(socket).ok()?,
        net::getpeername(socket).ok()??,
    );
    if own.address_family() != AddressFamily::UNIX {
        // The kernel sends the peer a reset, and drops what is unread.
        return net::connect_unspec(socket).ok();
    }
    let mut ends = [own, peer].into_iter().flat_map(SocketAddrUnix::try_from);
    ends.find(|end| end.abstract_name().is_some())?;
    net::shutdown(socket, Shutdown::Both).ok()
}
