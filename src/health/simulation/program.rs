//! An elastic program, on gangs whose collectives are only a record of who has entered them.

use super::{MAX_PROCESSES, TIMEOUT};
use crate::health::changes::{self, Changing, GROWTH_BARRIERS};
use crate::health::job::JobControl;
use crate::health::task::Event;
use crate::health::{GangHealth, Members, Suspicion};
use crate::{Error, Result};
use fastrand::Rng;
use rallier_core::fingerprint::Signature;
use smol::future::yield_now;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Arguments, Write};
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

const REPORT_PAUSE: Duration = Duration::from_millis(200);

/// All that the processes share, and the judge of what they do.
pub(super) struct World(RefCell<State>);

struct State {
    random: Rng,
    moment: u32,
    joins: [[bool; MAX_PROCESSES]; MAX_PROCESSES],
    /// By their ids: the gang that each came from, and the job's ranks in it.
    gangs: Vec<(Option<u64>, Vec<usize>)>,
    /// By gang and number.
    calls: BTreeMap<(u64, u64), Call>,
    /// The gangs, and the two ranks, of the links that were reset.
    broken: BTreeSet<(u64, usize, usize)>,
    /// The gang that goes on, and since when.
    current: (u64, u32),
    last_steps: [u32; MAX_PROCESSES],
    processes: usize,
    waiting: usize,
    /// The gang of each newcomer that has been given a rank, and no process yet.
    admitted: Vec<u64>,
    /// The newcomers that have been sent their welcome, and those whose sponsor will not send it.
    welcomes: BTreeMap<usize, bool>,
    errors: Vec<(usize, Error, Option<usize>)>,
    changes: [u64; 4],
    log: String,
}

#[derive(Default)]
struct Call {
    first_entered: u32,
    entered: BTreeSet<usize>,
    /// What the gang's rank 0 sends with it.
    payload: Option<u64>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self(RefCell::new(State {
            random: Rng::with_seed(!seed),
            moment: 0,
            joins: [[true; _]; _],
            gangs: Vec::new(),
            calls: BTreeMap::new(),
            broken: BTreeSet::new(),
            current: (0, 0),
            last_steps: [0; _],
            processes: 0,
            waiting: 0,
            admitted: Vec::new(),
            welcomes: BTreeMap::new(),
            errors: Vec::new(),
            changes: [0; _],
            log: String::new(),
        }))
    }

    pub fn begin_moment(&self, moment: u32) {
        self.0.borrow_mut().moment = moment;
    }

    pub fn partition(&self, sides: [bool; MAX_PROCESSES]) {
        self.0.borrow_mut().joins = sides.map(|one| sides.map(|other| one == other));
    }

    pub fn note(&self, event: Arguments<'_>) {
        let state = &mut *self.0.borrow_mut();
        writeln!(state.log, "{:5} {event}", state.moment).unwrap();
    }

    pub fn log(&self) -> String {
        self.0.borrow().log.clone()
    }

    pub fn reset_links(&self, one: usize, other: usize) {
        let state = &mut *self.0.borrow_mut();
        for gang in (0..state.gangs.len() as u64).filter(|_| one != other) {
            state
                .broken
                .extend([(gang, one, other), (gang, other, one)]);
        }
    }

    pub fn add_newcomer(&self) {
        self.0.borrow_mut().waiting += 1;
    }

    pub fn has_newcomers(&self) -> bool {
        let state = self.0.borrow();
        state.waiting > 0 && state.processes < MAX_PROCESSES
    }

    pub fn take_admitted(&self) -> Vec<u64> {
        std::mem::take(&mut self.0.borrow_mut().admitted)
    }

    pub fn last_step(&self, rank: usize) -> u32 {
        self.0.borrow().last_steps[rank]
    }

    /// Each with the rank that was given it, and its culprit in the job.
    pub fn errors(&self) -> Vec<(usize, Error, Option<usize>)> {
        self.0.borrow().errors.clone()
    }

    /// How often a rank shrank, grew, was turned back from a growth, and was in doubt about one.
    pub fn changes(&self) -> [u64; 4] {
        self.0.borrow().changes
    }
}

impl State {
    /// The id of the gang of `members` that comes from `parent`.
    fn gang(&mut self, parent: Option<u64>, members: Vec<usize>) -> u64 {
        let gang = (parent, members);
        let known = self.gangs.iter().position(|each| *each == gang);
        known.unwrap_or_else(|| {
            self.gangs.push(gang);
            self.gangs.len() - 1
        }) as u64
    }

    fn descends(&self, gang: u64, from: u64) -> bool {
        std::iter::successors(Some(gang), |&each| self.gangs[each as usize].0).any(|it| it == from)
    }

    /// The gangs in which steps complete must form one line, and never go back along it. A rank
    /// that was frozen or cut off may still finish a step that began before the others moved on.
    fn judge_step(&mut self, gang: u64, began: u32) {
        let (current, since) = self.current;
        if gang != current && self.descends(gang, current) {
            self.current = (gang, self.moment);
        } else if gang != current {
            let is_late = self.descends(current, gang) && began < since;
            assert!(is_late, "the gangs {current} and {gang} both go on");
        }
    }
}

/// What one process's program has.
#[derive(Clone)]
pub(super) struct Context {
    pub world: Rc<World>,
    pub job: Arc<JobControl>,
    pub now: Rc<Cell<Duration>>,
}

#[derive(Clone)]
struct Gang(Rc<Inner>);

struct Inner {
    context: Context,
    health: GangHealth,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.context.job.notify(Event::Leave {
            gang: Some(self.health.members.id),
            closed: false,
            done: mpsc::channel().0,
        });
    }
}

impl Gang {
    fn new(context: &Context, id: u64) -> Option<Self> {
        let (roster, job) = (context.job.roster.clone(), Some(context.job.clone()));
        let job_ranks = context.world.0.borrow().gangs[id as usize].1.clone();
        let rank = job_ranks.iter().position(|&each| each == roster.rank)?;
        let members = Members::new(id, rank, job_ranks, Some(roster));
        let (context, health) = (context.clone(), GangHealth::new(job, members, TIMEOUT));
        Some(Self(Rc::new(Inner { context, health })))
    }

    fn state(&self) -> std::cell::RefMut<'_, State> {
        self.0.context.world.0.borrow_mut()
    }

    fn note(&self, what: Arguments<'_>) {
        let Members { id, job_ranks, .. } = &*self.health().members;
        let rank = self.0.context.job.roster.rank;
        (self.0.context.world).note(format_args!("{rank} in gang {id} {job_ranks:?}: {what}"));
    }

    fn note_error(&self, error: Error) {
        self.note(format_args!("{error:?}"));
        let members = &self.health().members;
        let culprit = error.culprit().map(|rank| members.job_ranks[rank]);
        (self.state().errors).push((members.job_ranks[members.rank], error, culprit));
    }

    /// A call in which each rank hears from every other. It gives rank 0's payload, and when the
    /// first rank entered it.
    async fn call(&self, payload: Option<u64>) -> Result<(Option<u64>, u32)> {
        let (health, members) = (self.health(), &self.health().members);
        if health.failure.stops_start(true) || health.misses_a_member() {
            return Err(health.error("call"));
        }
        let (key, own) = (
            (members.id, health.recorder.completed()),
            members.job_ranks[members.rank],
        );
        health.recorder.start(Signature::default());
        {
            let state = &mut *self.state();
            let call = state.calls.entry(key).or_insert(Call {
                first_entered: state.moment,
                ..Call::default()
            });
            call.entered.insert(own);
            call.payload = call.payload.or(payload);
        }
        let (mut unheard, began) = (members.job_ranks.clone(), self.now());
        let mut next_report = REPORT_PAUSE;
        loop {
            let broken = {
                let state = &mut *self.state();
                let (call, broken) = (&state.calls[&key], &state.broken);
                let is_broken = |&peer: &usize| broken.contains(&(members.id, own, peer));
                unheard.retain(|peer| {
                    let arrives = call.entered.contains(peer) && state.joins[own][*peer];
                    !(arrives && !is_broken(peer) && state.random.u8(..3) > 0)
                });
                if unheard.is_empty() {
                    health.recorder.complete();
                    return Ok((call.payload, call.first_entered));
                }
                unheard.iter().copied().find(is_broken)
            };
            // As `FaultReport` and `Stall` do, but on virtual time.
            let (waited, lost) = (
                self.now() - began,
                broken.and_then(|it| members.rank_of(it)),
            );
            if lost.is_some_and(|peer| health.fail_if_left(peer)) {
                return Err(health.error("call"));
            }
            if waited >= next_report {
                next_report += REPORT_PAUSE;
                match lost {
                    Some(peer) => health.suspect(Suspicion::Lost {
                        peer,
                        reason: "it was reset".into(),
                    }),
                    None => health.check_for_mismatch(waited),
                }
            }
            if health.failure.stops_waiting() || health.misses_a_member() {
                return Err(health.error("call"));
            }
            yield_now().await;
        }
    }

    async fn step(&self) -> Result<()> {
        let (_, began) = self.call(None).await?;
        let (mut state, members) = (self.state(), &self.health().members);
        state.judge_step(members.id, began);
        state.last_steps[members.job_ranks[members.rank]] = state.moment;
        Ok(())
    }

    /// The calls of `Gang::grow`, up to where the real steps take over.
    async fn grow(&self) -> Result<Option<Self>> {
        let (members, context) = (&self.health().members, &self.0.context);
        let is_sponsor = members.rank == 0 && context.world.has_newcomers();
        let sponsored = is_sponsor.then(|| Sponsored::take(self));
        let (Some(id), _) = self.call(sponsored.as_ref().map(|it| it.gang)).await? else {
            return Ok(None);
        };
        let next = Self::new(context, id).unwrap();
        self.call(None).await?;
        for newcomer in sponsored.iter().flat_map(|it| it.newcomers.clone()) {
            self.state().welcomes.insert(newcomer, true);
            yield_now().await;
        }
        let goes_on = changes::grow(self, &next).await;
        next.note(format_args!("grow gives {goes_on:?}"));
        self.state().changes[if goes_on == Ok(true) { 1 } else { 2 }] += 1;
        self.state().changes[3] += u64::from(next.health().recorder.completed() == 1);
        Ok(goes_on?.then_some(next))
    }

    async fn work(mut self) {
        loop {
            let grown = async {
                self.step().await?;
                yield_now().await;
                self.grow().await
            };
            match grown.await {
                Ok(grown) => self = grown.unwrap_or(self),
                Err(error) => {
                    self.note_error(error);
                    // The program takes its time.
                    while self.state().random.u8(..8) > 0 {
                        yield_now().await;
                    }
                    match changes::shrink(&self).await {
                        Ok(shrunk) => self = shrunk.gang,
                        Err(error) => return self.note_error(error),
                    }
                    self.note(format_args!("has shrunk"));
                    self.state().changes[0] += 1;
                }
            }
        }
    }
}

/// The newcomers whose connections a sponsor holds. Dropping it closes those.
struct Sponsored {
    world: Rc<World>,
    gang: u64,
    newcomers: Range<usize>,
}

impl Sponsored {
    fn take(old: &Gang) -> Self {
        let (mut state, members) = (old.state(), &old.health().members);
        let newcomers = state.processes..MAX_PROCESSES.min(state.processes + state.waiting);
        (state.processes, state.waiting) = (newcomers.end, 0);
        let everyone = members.job_ranks.iter().copied().chain(newcomers.clone());
        let gang = state.gang(Some(members.id), everyone.collect());
        state.admitted.extend(newcomers.clone().map(|_| gang));
        Self {
            world: old.0.context.world.clone(),
            gang,
            newcomers,
        }
    }
}

impl Drop for Sponsored {
    fn drop(&mut self) {
        for newcomer in self.newcomers.clone() {
            self.world
                .0
                .borrow_mut()
                .welcomes
                .entry(newcomer)
                .or_insert(false);
        }
    }
}

impl Changing for Gang {
    fn health(&self) -> &GangHealth {
        &self.0.health
    }

    fn now(&self) -> Duration {
        self.0.context.now.get()
    }

    fn successor(&self, survivors: &[usize]) -> Option<Self> {
        let members = &self.health().members;
        let job_ranks = survivors.iter().map(|&rank| members.job_ranks[rank]);
        let id = self.state().gang(Some(members.id), job_ranks.collect());
        Self::new(&self.0.context, id)
    }

    async fn open_after(&self, _: &Self) -> Result<()> {
        self.note(format_args!("was decided on"));
        let opened = self.call(None).await.map(drop);
        opened.inspect_err(|error| self.note(format_args!("{error:?}")))
    }

    async fn pass_growth_barriers(&self) {
        for _ in 0..GROWTH_BARRIERS {
            if let Err(error) = self.call(None).await {
                return self.note(format_args!("{error:?}"));
            }
        }
    }
}

/// The program of a rank that is there from the start.
pub(super) fn found(context: Context, size: usize) -> impl Future<Output = ()> {
    let mut state = context.world.0.borrow_mut();
    state.processes = size;
    let id = state.gang(None, (0..size).collect());
    drop(state);
    Gang::new(&context, id).unwrap().work()
}

/// That of a newcomer. If it is turned back, it applies again as another process.
pub(super) async fn join(context: Context, gang: u64) {
    let rank = context.job.roster.rank;
    let welcome = || context.world.0.borrow().welcomes.get(&rank).copied();
    // One whose sponsor is frozen applies elsewhere after a while.
    while welcome().is_none() && context.now.get() < Duration::from_secs(2) {
        yield_now().await;
    }
    if welcome() == Some(true) {
        let gang = Gang::new(&context, gang).unwrap();
        let goes_on = changes::confirm_growth(&gang).await;
        gang.note(format_args!("joining gives {goes_on:?}"));
        if goes_on == Ok(true) {
            return gang.work().await;
        }
    }
    context.world.add_newcomer();
}
