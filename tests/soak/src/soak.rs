//! Starts jobs of survivors, strikes them, and judges what they print.

use crate::rank::{Event, Holdings, Rank};
use crate::survivor::{mark_file, now};
use fastrand::Rng;
use rustix::process::Signal;
use std::collections::BTreeMap;
use std::time::Duration;

const RANKS: usize = 6;
/// A leak shows only in a job that has lived for long.
const MOST_FAULTS_IN_A_JOB: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    TwoKills,
    Freeze,
    Reset,
    ResetAndKill,
    /// Of a process that is waiting to join, or is being let in, or has just joined.
    KillOfNewcomer,
}

impl Fault {
    /// The least number of ranks that survives it, and how many faults it counts as.
    fn needs_and_counts(self) -> (usize, u64) {
        match self {
            Self::KillOfNewcomer => (1, 1),
            Self::Kill | Self::Reset => (2, 1),
            Self::ResetAndKill => (2, 2),
            Self::Freeze => (3, 1),
            Self::TwoKills => (3, 2),
        }
    }
}

#[derive(Default)]
struct Tally {
    faults: u64,
    kinds: BTreeMap<Fault, u64>,
    joins: usize,
    /// Microseconds, by what they measure.
    times: BTreeMap<String, Vec<u128>>,
}

impl Tally {
    /// Notes how long a survivor took to meet a `fault` at the time `struck`, and to shrink.
    fn note_times(&mut self, fault: Fault, struck: u128, events: &[Event]) {
        let times_of = |word| {
            let named = events.iter().filter(move |it| it.1.starts_with(word));
            named.map(|it| it.0).filter(|&time| time >= struck)
        };
        let (noticed, shrunk) = (times_of("error").min(), times_of("shrunk").max());
        if let Some((noticed, shrunk)) = noticed.zip(shrunk).filter(|(from, to)| from <= to) {
            for (topic, time) in [("error", noticed - struck), ("shrink", shrunk - noticed)] {
                let times = self.times.entry(format!("{fault:?}: {topic}"));
                times.or_default().push(time);
            }
        }
    }
}

struct Job<'a> {
    ranks: BTreeMap<usize, Rank>,
    backend: &'a str,
    folder: tempfile::TempDir,
    /// The most that a rank held before any fault.
    at_first: Holdings,
    mark: usize,
    /// Whether the present gang may have a link that was reset, and has not yet used.
    has_broken_links: bool,
}

impl<'a> Job<'a> {
    fn start(backend: &'a str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let start = |rank| Rank::start(Some((rank, RANKS)), backend, folder.path());
        let ranks = BTreeMap::from_iter((0..RANKS).map(start).enumerate());
        for rank in ranks.values() {
            rank.events_until("running");
        }
        let holdings = ranks.values().map(Rank::holdings);
        Self {
            at_first: holdings.max_by_key(|it| it.files).unwrap(),
            ranks,
            backend,
            folder,
            mark: 0,
            has_broken_links: false,
        }
    }

    fn members(&self) -> Vec<usize> {
        self.ranks.keys().copied().collect()
    }

    fn start_newcomer(&self) -> Rank {
        Rank::start(None, self.backend, self.folder.path())
    }

    /// The lowest rank, which the others rely on, is struck more than its share.
    fn victim(&self, random: &mut Rng) -> usize {
        let members = self.members();
        members[random.usize(..=members.len()) % members.len()]
    }

    /// Strikes once, perhaps while newcomers arrive, and checks that the job then works.
    fn strike(&mut self, random: &mut Rng, tally: &mut Tally) {
        use Fault::*;
        let kinds = [
            Kill,
            Kill,
            TwoKills,
            Freeze,
            Reset,
            Reset,
            ResetAndKill,
            KillOfNewcomer,
        ];
        let is_survived = |fault: &&Fault| fault.needs_and_counts().0 <= self.ranks.len();
        let fault = *random
            .choice(Vec::from_iter(kinds.iter().filter(is_survived)))
            .unwrap();
        let joins = random.usize(..=RANKS.saturating_sub(self.ranks.len()).min(3));
        let newcomers = Vec::from_iter((0..joins).map(|_| self.start_newcomer()));
        let doomed = (fault == KillOfNewcomer).then(|| self.start_newcomer());
        let (members, struck) = (self.members(), pause(random));
        drop(doomed);

        if matches!(fault, Reset | ResetAndKill) {
            let (victim, takes_all) = (&self.ranks[&self.victim(random)], random.bool());
            while victim.reset_connections(|| takes_all || random.bool()) == 0 {}
            self.has_broken_links = true;
        }
        let (signal, count) = match fault {
            Kill | ResetAndKill => (Signal::KILL, 1),
            TwoKills => (Signal::KILL, 2),
            Freeze => (Signal::STOP, 1),
            Reset | KillOfNewcomer => (Signal::KILL, 0),
        };
        let mut victims = BTreeMap::new();
        for nth in 0..count {
            if nth > 0 || fault == ResetAndKill {
                pause(random);
            }
            let (number, victim) = self.ranks.remove_entry(&self.victim(random)).unwrap();
            victim.signal(signal);
            victims.insert(number, victim);
        }

        self.ranks
            .extend(newcomers.into_iter().map(|it| (it.job_rank(), it)));
        let is_right = |kind: &str, culprit: usize| match kind {
            "Died" if fault == KillOfNewcomer => {
                !members.contains(&culprit) && !self.ranks.contains_key(&culprit)
            }
            "Died" => signal == Signal::KILL && victims.contains_key(&culprit),
            "Unresponsive" => fault == Freeze && victims.contains_key(&culprit),
            _ => false,
        };
        self.mark += 1;
        for events in self.events_until_mark() {
            for (_, event) in events.iter().filter(|it| it.1.starts_with("error")) {
                let words = Vec::from_iter(event.split([' ', '[', ']', ',']));
                let is_right = words[3].parse().is_ok_and(|it| is_right(words[1], it))
                    || words[1] == "Link" && self.has_broken_links;
                assert!(
                    is_right,
                    "{fault:?} of {:?} gave {events:#?}",
                    victims.keys()
                );
            }
            if joins == 0 {
                tally.note_times(fault, struck, &events);
            }
        }
        for victim in victims.values().filter(|_| fault == Freeze) {
            victim.signal(Signal::CONT);
            victim.events_until("refused Removed");
        }
        self.has_broken_links &= self.members() == members || fault == ResetAndKill;
        tally.faults += fault.needs_and_counts().1;
        tally.joins += joins;
        *tally.kinds.entry(fault).or_default() += 1;
    }

    /// What each rank prints until all of them, and no others, have worked together.
    fn events_until_mark(&self) -> Vec<Vec<Event>> {
        let file = std::fs::File::options()
            .create(true)
            .append(true)
            .open(mark_file(&self.stop_file()));
        file.unwrap().set_len(self.mark as u64).unwrap();
        let last = format!("marked {} {:?}", self.mark, self.members());
        Vec::from_iter(self.ranks.values().map(|rank| rank.events_until(&last)))
    }

    fn stop_file(&self) -> std::path::PathBuf {
        self.folder.path().join("stop")
    }

    fn finish(mut self) {
        let peers = self.ranks.len() - 1;
        for rank in self.ranks.values() {
            // Two listeners, and on rank 0 two for the rendezvous; then two control connections and
            // a link for each peer. It maps each rank's shared buffer, and with peers their segment.
            // Anything more belongs to a gang that is gone.
            let is_tidy = |held: Holdings| {
                held.sockets <= 4 + 3 * peers
                    && held.files <= self.at_first.files
                    && held.memory_files.len() <= 1 + peers + peers.min(1)
                    && held.threads <= self.at_first.threads + peers
            };
            let settles = (0..1000).any(|_| {
                std::thread::sleep(Duration::from_millis(5));
                is_tidy(rank.holdings())
            });
            assert!(settles, "{:?} for {peers} peers", rank.holdings());
        }
        std::fs::write(self.stop_file(), "").unwrap();
        for rank in self.ranks.values_mut() {
            let events = rank.events_until("finished");
            assert!(events.len() == 1 || self.has_broken_links, "{events:#?}");
            assert!(rank.process.wait().unwrap().success());
        }
        let files = self.folder.path().read_dir().unwrap().count();
        assert_eq!(files, 3, "a rank left a file behind");
    }
}

/// Waits for about as long as a process takes to join, or less. Gives the time after that.
fn pause(random: &mut Rng) -> u128 {
    std::thread::sleep(Duration::from_micros(random.u64(..40_000)));
    now()
}

pub fn soak(faults: u64, seed: u64) {
    let (mut random, mut tally) = (Rng::with_seed(seed), Tally::default());
    for backend in rallier::backends().iter().cycle() {
        let life = random.u64(1..=MOST_FAULTS_IN_A_JOB.min(faults.div_ceil(2).max(1)));
        let (mut job, end) = (Job::start(backend), tally.faults + life);
        loop {
            job.strike(&mut random, &mut tally);
            if tally.faults >= end.min(faults) {
                break;
            }
        }
        job.finish();
        eprintln!(
            "a job on {backend} has ended well, at {} faults",
            tally.faults
        );
        if tally.faults >= faults {
            break;
        }
    }
    let Tally {
        faults,
        kinds,
        joins,
        times,
    } = tally;
    println!("{faults} faults and {joins} joins, with no hang, wrong result or leak: {kinds:?}");
    println!("ms at each survivor, where nobody was joining:");
    for (topic, mut times) in times {
        times.sort_unstable();
        let [median, worst] = [times.len() / 2, times.len() - 1].map(|at| times[at] as f64 / 1e3);
        println!(
            "{topic:<24} median {median:7.1}  worst {worst:7.1}  of {}",
            times.len()
        );
    }
}
