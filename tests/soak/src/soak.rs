//! Starts jobs of survivors, strikes them, and judges what they print.

use crate::survivor::now;
use rustix::process::{Pid, Signal, kill_process};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

const RANKS: usize = 6;
/// A rank that says nothing for this long hangs.
const PATIENCE: Duration = Duration::from_secs(60);

struct Rank {
    process: Child,
    lines: Receiver<String>,
}

impl Rank {
    fn start(rank: usize, backend: &str, folder: &Path) -> Self {
        let mut process = Command::new(std::env::current_exe().unwrap())
            .arg("survive")
            .arg(folder.join("stop"))
            .envs([
                ("RANK", rank.to_string()),
                ("WORLD_SIZE", RANKS.to_string()),
            ])
            .envs([("RALLIER_BACKEND", backend), ("RALLIER_SECRET", "soak")])
            .envs([
                ("RALLIER_HEARTBEAT_TIMEOUT", "1"),
                ("RALLIER_INTERFACE", "lo"),
            ])
            .envs([
                ("RALLIER_STORE", folder.join("store")),
                ("TMPDIR", folder.into()),
            ])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (output, (sender, lines)) = (BufReader::new(process.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Self { process, lines }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Its events, each with its time, up to the first that starts with `last`.
    fn events_until(&self, last: &str) -> Vec<(u128, String)> {
        let mut events = Vec::<(u128, String)>::new();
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

    /// How many sockets, other descriptors and shared mappings it has.
    fn holdings(&self) -> (usize, usize, usize) {
        let proc = Path::new("/proc").join(self.process.id().to_string());
        let maps = std::fs::read_to_string(proc.join("maps")).unwrap();
        let descriptors = proc.join("fd").read_dir().unwrap().flatten();
        let (sockets, others): (Vec<_>, Vec<_>) = descriptors
            .flat_map(|descriptor| descriptor.path().read_link())
            .partition(|target| target.to_string_lossy().starts_with("socket:"));
        (sockets.len(), others.len(), maps.matches("memfd:").count())
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

struct Job {
    ranks: BTreeMap<usize, Rank>,
    folder: tempfile::TempDir,
    /// The most descriptors other than sockets that a rank had before any fault.
    files: usize,
}

/// Microseconds, by what they measure.
type Times = BTreeMap<&'static str, Vec<u128>>;

impl Job {
    fn start(backend: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let start = |rank| (rank, Rank::start(rank, backend, folder.path()));
        let ranks: BTreeMap<_, _> = (0..RANKS).map(start).collect();
        ranks
            .values()
            .for_each(|rank| drop(rank.events_until("running")));
        let files = ranks.values().map(|rank| rank.holdings().1).max().unwrap();
        Self {
            ranks,
            folder,
            files,
        }
    }

    fn members(&self) -> Vec<usize> {
        self.ranks.keys().copied().collect()
    }

    /// Kills a rank, kills two in quick succession, or freezes one. Returns how many it struck.
    fn strike(&mut self, random: &mut fastrand::Rng, times: &mut Times) -> u64 {
        std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
        let (count, signal, kind, topics) = match random.u8(..4) {
            _ if self.ranks.len() < 3 => (
                1,
                Signal::KILL,
                "Died",
                ["error after a kill", "shrink after a kill"],
            ),
            0 => (
                1,
                Signal::STOP,
                "Unresponsive",
                ["error after a freeze", "shrink after a freeze"],
            ),
            1 => (
                2,
                Signal::KILL,
                "Died",
                ["error after two kills", "shrink after two kills"],
            ),
            _ => (
                1,
                Signal::KILL,
                "Died",
                ["error after a kill", "shrink after a kill"],
            ),
        };
        let (mut victims, struck) = (BTreeMap::new(), now());
        for _ in 0..count {
            // The lowest rank, which the others rely on, is struck more than its share.
            let members = self.members();
            let number = members[random.usize(..=members.len()) % members.len()];
            let victim = self.ranks.remove(&number).unwrap();
            victim.signal(signal);
            victims.insert(number, victim);
            std::thread::sleep(Duration::from_micros(random.u64(..30_000)));
        }
        for rank in self.ranks.values() {
            let events = rank.events_until(&format!("running {:?}", self.members()));
            let blames =
                |event: &str, victim| event.starts_with(&format!("error {kind} [{victim}]"));
            for (_, event) in events
                .iter()
                .filter(|(_, event)| event.starts_with("error"))
            {
                assert!(
                    victims.keys().any(|victim| blames(event, victim)),
                    "{:?} were struck: {event}",
                    victims.keys()
                );
            }
            let (noticed, shrunk) = (events[0].0, events[events.len() - 2].0);
            times.entry(topics[0]).or_default().push(noticed - struck);
            times.entry(topics[1]).or_default().push(shrunk - noticed);
        }
        for victim in victims.values().filter(|_| signal == Signal::STOP) {
            victim.signal(Signal::CONT);
            victim.events_until("refused Removed");
        }
        count
    }

    fn finish(mut self) {
        // Two listeners, and on rank 0 two for the rendezvous; then two control connections and a
        // link for each peer. Anything more belongs to a gang that is gone.
        let (peers, folder) = (self.ranks.len() - 1, self.folder.path());
        for rank in self.ranks.values() {
            let is_tidy = |(sockets, files, maps)| {
                sockets <= 4 + 3 * peers && files <= self.files && maps <= 2 * peers
            };
            let settles = (0..1000).any(|_| {
                std::thread::sleep(Duration::from_millis(5));
                is_tidy(rank.holdings())
            });
            assert!(
                settles,
                "{:?} sockets, files and maps for {peers} peers",
                rank.holdings()
            );
        }
        std::fs::write(folder.join("stop"), "").unwrap();
        for rank in self.ranks.values_mut() {
            assert_eq!(rank.events_until("finished").len(), 1);
            assert!(rank.process.wait().unwrap().success());
        }
        assert_eq!(
            folder.read_dir().unwrap().count(),
            2,
            "a rank left a file behind"
        );
    }
}

pub fn soak(faults: u64, seed: u64) {
    let (mut random, mut times, mut struck) = (fastrand::Rng::with_seed(seed), Times::new(), 0);
    for backend in rallier::backends().iter().cycle() {
        let (mut job, last) = (Job::start(backend), random.usize(1..=3));
        while job.ranks.len() > last && struck < faults {
            struck += job.strike(&mut random, &mut times);
        }
        job.finish();
        if struck >= faults {
            break;
        }
    }
    println!("{struck} faults, with no hang, wrong result or leak; ms at each survivor:");
    for (topic, mut times) in times {
        times.sort_unstable();
        let [median, worst] = [times.len() / 2, times.len() - 1].map(|at| times[at] as f64 / 1e3);
        println!(
            "{topic:<24} median {median:7.1}  worst {worst:7.1}  of {}",
            times.len()
        );
    }
}
