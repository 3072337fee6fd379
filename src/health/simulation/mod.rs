//! Whole elastic jobs on virtual time, with seeded delays, faults and newcomers.
//!
//! The monitors, the numbering of control messages, the proof of an exit, and the steps of `shrink`
//! and `grow` are the real ones. Sockets, the bytes of collectives and the way in which a newcomer
//! finds the job are modelled. `MEMBERSHIP_SEEDS=FIRST..END` runs other seeds.

mod network;
mod process;
mod program;

use crate::ErrorKind;
use crate::runtime::clock::TICK;
use fastrand::Rng;
use network::Network;
use process::{Process, State};
use program::World;
use std::rc::Rc;
use std::time::Duration;

const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
/// Far longer than any run, so no rank may need it.
const TIMEOUT: Duration = Duration::from_secs(600);
/// A frame or a message of a collective takes a few moments.
const MOMENTS_PER_TICK: u32 = 8;
const HEARTBEAT_MOMENTS: u32 = HEARTBEAT_TIMEOUT.div_duration_f32(TICK) as u32 * MOMENTS_PER_TICK;
const MAX_PROCESSES: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Kill,
    Freeze,
    Reset,
    /// If it `rejects`, it resets connections and refuses new ones. Otherwise it drops packets.
    Partition {
        rejects: bool,
    },
    Heal,
    Wake(usize),
    Join,
}

struct Simulation {
    random: Rng,
    world: Rc<World>,
    network: Network,
    /// By their ranks in the job.
    processes: Vec<Process>,
    /// What is to come, and at which moment.
    events: Vec<(u32, Event)>,
    /// Whether a fault has struck that may leave the survivors without a majority.
    may_stop: bool,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (size, world) = (random.usize(1..=5), Rc::new(World::new(seed)));
        let (mut events, mut moment) = (Vec::new(), 40);
        let is_one_host = random.u8(..3) == 0;
        for _ in 0..random.usize(1..=6) {
            // Each comes while the last is noticed or dealt with, or when all is calm again.
            moment += [0, 0, HEARTBEAT_MOMENTS][random.usize(..3)] + random.u32(..40);
            let event = match random.u8(..if is_one_host { 8 } else { 11 }) {
                0..3 => Event::Join,
                3..5 => Event::Kill,
                5..7 => Event::Reset,
                7 => Event::Freeze,
                _ => Event::Partition {
                    rejects: random.bool(),
                },
            };
            let copies = if event == Event::Join {
                random.usize(1..=3)
            } else {
                1
            };
            events.extend([(moment, event)].repeat(copies));
        }
        Self {
            processes: Vec::from_iter((0..size).map(|rank| Process::founder(&world, rank, size))),
            network: Network::new(is_one_host),
            random,
            world,
            events,
            may_stop: false,
        }
    }

    fn strike(&mut self, event: Event, moment: u32) {
        let (random, processes) = (&mut self.random, &mut self.processes);
        let running = (0..processes.len()).filter(|&rank| processes[rank].state == State::Running);
        let running = Vec::from_iter(running);
        // The lowest rank, which the others rely on, is struck more than its share.
        let mut victim = || {
            running
                .get(random.usize(..=running.len()))
                .or(running.first())
                .copied()
        };
        let (victim, other) = (victim().unwrap_or(0), victim().unwrap_or(0));
        let end = (
            moment + random.u32(..3 * HEARTBEAT_MOMENTS),
            random.u8(..3) > 0,
        );
        self.world.note(format_args!("{event:?} {victim} {other}"));
        match event {
            Event::Kill | Event::Freeze if running.is_empty() => {}
            Event::Kill => {
                processes[victim].end();
                // On another host, a rank that nobody was connected to is only silent.
                self.may_stop |= !self.network.is_one_host;
            }
            Event::Freeze => {
                processes[victim].state = State::Frozen;
                self.events
                    .extend(end.1.then_some((end.0, Event::Wake(victim))));
                self.may_stop = true;
            }
            Event::Wake(rank) => processes[rank].wake(),
            Event::Reset => {
                self.network.reset(victim, other, processes);
                self.world.reset_links(victim, other);
            }
            Event::Partition { rejects } => {
                let sides = [(); MAX_PROCESSES].map(|()| random.bool());
                self.network.partition(sides, rejects, processes);
                self.world.partition(sides);
                self.events.extend(end.1.then_some((end.0, Event::Heal)));
                self.may_stop = true;
            }
            Event::Heal => {
                self.network.partition([false; _], false, processes);
                self.world.partition([false; _]);
            }
            Event::Join => self.world.add_newcomer(),
        }
    }

    fn advance(&mut self, moment: u32) {
        while let Some(due) = self.events.iter().position(|&(at, _)| at <= moment) {
            let (_, event) = self.events.remove(due);
            self.strike(event, moment);
        }
        self.world.begin_moment(moment);
        for gang in self.world.take_admitted() {
            let rank = self.processes.len();
            self.processes
                .push(Process::newcomer(&self.world, rank, gang));
        }
        self.network.carry(&mut self.processes, &mut self.random);
        let is_tick = moment.is_multiple_of(MOMENTS_PER_TICK);
        for process in &mut self.processes {
            if is_tick || self.random.u8(..4) > 0 {
                process.run(is_tick);
            }
        }
    }

    /// Whether every rank that runs has lately completed a step, and no newcomer is kept waiting.
    fn is_calm(&self, since: u32) -> bool {
        let running = || {
            self.processes
                .iter()
                .filter(|it| it.state == State::Running)
        };
        running().all(|process| self.world.last_step(process.rank) > since)
            && (running().next().is_none() || !self.world.has_newcomers())
    }

    /// Returns whether some gang goes on.
    fn run(&mut self) -> bool {
        let (mut moment, mut last_event) = (0, 0);
        while !self.events.is_empty() || !self.is_calm(last_event + HEARTBEAT_MOMENTS / 4) {
            if !self.events.is_empty() {
                last_event = moment;
            }
            assert!(moment < last_event + 20 * HEARTBEAT_MOMENTS, "a rank hangs");
            self.advance(moment);
            moment += 1;
        }
        for (rank, error, culprit) in self.world.errors() {
            let is_innocent = |culprit: usize| {
                self.processes
                    .get(culprit)
                    .is_some_and(|it| it.state != State::Ended)
            };
            let is_wrong = match error.kind() {
                ErrorKind::Died => culprit.is_none_or(is_innocent),
                ErrorKind::Unresponsive | ErrorKind::Removed | ErrorKind::NoQuorum => {
                    !self.may_stop
                }
                ErrorKind::Link | ErrorKind::Cancelled | ErrorKind::Left => false,
                _ => true,
            };
            assert!(!is_wrong, "rank {rank} was told: {error:?}");
        }
        self.processes.iter().any(|it| it.state == State::Running)
    }
}

#[test]
fn after_any_faults_and_joins_no_rank_hangs_and_two_gangs_never_both_go_on() {
    let given = std::env::var("MEMBERSHIP_SEEDS").unwrap_or("0..1000".into());
    let (first, end) = given.split_once("..").unwrap();
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let (mut gone_on, mut failed, mut changes) = (0, Vec::new(), [0; 4]);
    for seed in seeds.clone() {
        let mut simulation = Simulation::new(seed);
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| simulation.run())) {
            Ok(goes_on) => gone_on += u64::from(goes_on),
            Err(_) if failed.is_empty() => {
                eprintln!("{}", simulation.world.log());
                failed.push(seed);
            }
            Err(_) => failed.push(seed),
        }
        for (total, count) in changes.iter_mut().zip(simulation.world.changes()) {
            *total += count;
        }
    }
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    let [shrunk, grown, turned_back, in_doubt] = changes;
    println!(
        "{gone_on} jobs went on; ranks shrank {shrunk} times, grew {grown} times, were turned \
         back {turned_back} times, and were in doubt {in_doubt} times"
    );
    let runs = seeds.end - seeds.start;
    assert!(runs < 1000 || (runs / 2..runs).contains(&gone_on) && !changes.contains(&0));
}
