//! The watching and the agreement of a gang on virtual time, with seeded delays and faults.

use super::failure::FailureState;
use super::io::ControlIo;
use super::messages::{ControlMessage, Decision};
use super::monitors::Monitors;
use super::{GangHealth, Members};
use crate::runtime::clock::TICK;
use crate::{ErrorKind, Result};
use fastrand::Rng;
use smol::channel::Receiver;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(600);
/// Far less than the timeout, so no rank may have needed that.
const LONGEST_RUN: Duration = Duration::from_secs(40);

/// One rank's ends of its control connections.
#[derive(Default)]
struct Ends {
    now: Duration,
    heard: BTreeMap<usize, Duration>,
    exited: Vec<usize>,
    unsent: BTreeMap<usize, VecDeque<ControlMessage>>,
}

impl ControlIo for Ends {
    fn now(&self) -> Duration {
        self.now
    }

    fn connect(&mut self, rank: usize) {
        self.heard.entry(rank).or_insert(self.now);
    }

    fn knows(&self, rank: usize) -> bool {
        self.heard.contains_key(&rank)
    }

    fn has_exited(&self, rank: usize) -> bool {
        self.exited.contains(&rank)
    }

    fn silence(&self, rank: usize) -> Duration {
        self.heard
            .get(&rank)
            .map_or(Duration::ZERO, |&heard| self.since(heard))
    }

    fn send(&mut self, rank: usize, _: u64, message: ControlMessage) {
        self.connect(rank);
        self.unsent.entry(rank).or_default().push_back(message);
    }

    fn end_last_calls(&mut self, _: Arc<FailureState>) {}
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Running,
    Dead,
    Frozen,
}

struct Rank {
    gang: GangHealth,
    monitors: Monitors,
    ends: Ends,
    state: State,
    /// Which side of the partition it is on.
    side: bool,
    vote: Option<Receiver<Result<Decision>>>,
    outcome: Option<Result<Decision>>,
}

impl Rank {
    fn new(rank: usize, size: usize) -> Self {
        let gang = GangHealth::alone(Members::new(0, rank, (0..size).collect(), None), TIMEOUT);
        let (mut monitors, mut ends) = (Monitors::new(HEARTBEAT_TIMEOUT), Ends::default());
        monitors.enter(&gang, &mut ends);
        Self {
            gang,
            monitors,
            ends,
            state: State::Running,
            side: false,
            vote: None,
            outcome: None,
        }
    }

    /// A tick of its control thread. Its caller shrinks some time after the gang has failed.
    fn tick(&mut self, random: &mut Rng) {
        self.monitors.review(&mut self.ends);
        if self.vote.is_none() && self.gang.failure.has_failed() && random.u8(..4) == 0 {
            let (answer, vote) = smol::channel::bounded(1);
            self.monitors
                .get(0)
                .unwrap()
                .vote(0, answer, &mut self.ends);
            self.vote = Some(vote);
        }
        if let Some(Ok(outcome)) = self.vote.as_ref().map(Receiver::try_recv) {
            self.outcome = Some(outcome);
        }
    }

    fn survivors(&self) -> Option<&[usize]> {
        let decision = self.outcome.as_ref()?.as_ref().ok()?;
        decision.has_quorum().then_some(&decision.survivors)
    }
}

/// Carries some of what `from` has for `to`: messages, heartbeats, or the end of its connection.
fn carry(ranks: &mut [Rank], from: usize, to: usize, random: &mut Rng) {
    let connected = ranks[from].ends.knows(to) || ranks[to].ends.knows(from);
    if !connected || ranks[to].state != State::Running || ranks[from].side != ranks[to].side {
        return;
    }
    let queue = ranks[from].ends.unsent.entry(to).or_default();
    let messages: Vec<_> = queue.drain(..random.usize(..=queue.len())).collect();
    let (drained, state, rank) = (queue.is_empty(), ranks[from].state, &mut ranks[to]);
    if state == State::Running {
        rank.ends.heard.insert(from, rank.ends.now);
    }
    for message in messages {
        rank.monitors.deliver(from, 0, message, &mut rank.ends);
    }
    if state == State::Dead && drained && !rank.ends.has_exited(from) {
        rank.ends.exited.push(from);
    }
}

/// Runs until `LONGEST_RUN`, with up to three faults. A partition is only ever the first.
fn simulate(seed: u64) -> Vec<Rank> {
    let mut random = Rng::with_seed(seed);
    let size = random.usize(2..=7);
    let mut ranks: Vec<_> = (0..size).map(|rank| Rank::new(rank, size)).collect();
    // The later faults come while the first is noticed, or while the survivors agree.
    let later = [10 + random.u32(..10), 48 + random.u32(..20)];
    let strikes = [10, later[random.usize(..2)], later[random.usize(..2)] + 1];
    let strikes = &strikes[..random.usize(1..=3)];
    for tick in 0..LONGEST_RUN.div_duration_f32(TICK) as u32 {
        for number in (0..strikes.len()).filter(|&number| strikes[number] == tick) {
            let victim = &mut ranks[random.usize(..size).min(random.usize(..size))];
            match random.u8(..4) {
                0 if number == 0 => {
                    (0..size).for_each(|rank| ranks[rank].side = rank > 0 && random.bool())
                }
                _ if victim.state != State::Running => {}
                1 => victim.state = State::Frozen,
                _ => victim.state = State::Dead,
            }
        }
        for _ in 0..2 * size * size {
            carry(
                &mut ranks,
                random.usize(..size),
                random.usize(..size),
                &mut random,
            );
        }
        let mut running: Vec<_> = ranks
            .iter_mut()
            .filter(|rank| rank.state == State::Running)
            .collect();
        for rank in &mut running {
            rank.ends.now += TICK;
            rank.tick(&mut random);
        }
        if tick > 70 && running.iter().all(|rank| rank.outcome.is_some()) {
            break;
        }
    }
    ranks
}

/// Returns whether some gang goes on.
fn judge(ranks: &[Rank]) -> bool {
    let running = || ranks.iter().filter(|rank| rank.state == State::Running);
    let whole = running().count() == ranks.len() && ranks.iter().all(|rank| !rank.side);
    for rank in running().filter(|_| !whole) {
        assert!(
            rank.outcome.is_some(),
            "rank {} hangs",
            rank.gang.members.rank
        );
        let error = rank.gang.error("test");
        let culprit = &ranks[error.culprit().unwrap()];
        let is_guilty = match error.kind() {
            ErrorKind::Died => culprit.state == State::Dead,
            ErrorKind::Unresponsive => culprit.state != State::Running || culprit.side != rank.side,
            _ => false,
        };
        assert!(is_guilty, "rank {}: {error}", rank.gang.members.rank);
        for other in running().filter(|other| other.side == rank.side) {
            assert_eq!(rank.survivors(), other.survivors());
        }
    }
    // A new gang starts with a barrier, which needs all of its members on one side.
    let passes = |survivors: &&[usize]| {
        survivors
            .iter()
            .all(|&rank| ranks[rank].survivors() == Some(survivors))
    };
    let mut gangs: Vec<_> = ranks
        .iter()
        .filter_map(Rank::survivors)
        .filter(passes)
        .collect();
    gangs.dedup();
    assert!(gangs.len() <= 1, "{gangs:?} all go on");
    if !whole
        && ranks
            .iter()
            .all(|rank| rank.state != State::Frozen && !rank.side)
    {
        assert!(running().all(|rank| {
            rank.survivors()
                .is_some_and(|all| all.contains(&rank.gang.members.rank))
        }));
    }
    !gangs.is_empty()
}

#[test]
fn after_any_faults_all_blame_the_guilty_none_hangs_and_at_most_one_gang_goes_on() {
    const SEEDS: u64 = 1500;
    let goes_on = |&seed: &u64| {
        std::panic::catch_unwind(|| judge(&simulate(seed)))
            .unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let shrunk = (0..SEEDS).filter(goes_on).count() as u64;
    assert!(
        (SEEDS / 3..SEEDS).contains(&shrunk),
        "{shrunk} gangs went on"
    );
}
