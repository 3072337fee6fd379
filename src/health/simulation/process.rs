//! One process: its control thread, and the thread of its program.

use super::program::{self, Context, World};
use super::{HEARTBEAT_TIMEOUT, MAX_PROCESSES};
use crate::health::failure::{FailureState, Scope};
use crate::health::io::ControlIo;
use crate::health::job::{JobControl, LINGER};
use crate::health::messages::ControlMessage;
use crate::health::monitors::Monitors;
use crate::health::peer::Peer;
use crate::health::task::Event;
use crate::net::rendezvous::Admissions;
use crate::net::{Contact, Member, Roster, Secret, decode};
use crate::runtime::clock::TICK;
use smol::channel::Receiver;
use smol::future::{BoxedLocal, FutureExt};
use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Running,
    Frozen,
    /// Its program has returned, and its goodbyes are being sent.
    Leaving,
    Ended,
}

/// One rank's end of its connections to a peer.
#[derive(Default)]
pub(super) struct End {
    pub known: Peer,
    /// The frames that it has written, and the peer has yet to read.
    pub connection: Option<VecDeque<Vec<u8>>>,
}

pub(super) struct Ends {
    rank: usize,
    now: Rc<Cell<Duration>>,
    pub peers: BTreeMap<usize, End>,
    own: VecDeque<(u64, ControlMessage)>,
    last_calls: Vec<Arc<FailureState>>,
}

impl Ends {
    fn end(&mut self, rank: usize) -> &mut End {
        self.peers.entry(rank).or_insert_with(|| {
            let mut end = End::default();
            end.known.connected(self.now.get());
            end
        })
    }

    pub fn open(&mut self, rank: usize) {
        let (now, end) = (self.now(), self.end(rank));
        end.known.connected(now);
        end.connection = Some(end.known.repeats().to_vec().into());
    }

    fn unconnected(&self, rank: usize) -> Option<&Peer> {
        let end = self.peers.get(&rank)?;
        end.connection.is_none().then_some(&end.known)
    }
}

impl ControlIo for Ends {
    fn now(&self) -> Duration {
        self.now.get()
    }

    fn connect(&mut self, rank: usize) {
        self.end(rank);
    }

    fn knows(&self, rank: usize) -> bool {
        self.peers.contains_key(&rank)
    }

    fn has_exited(&self, rank: usize) -> bool {
        self.unconnected(rank).is_some_and(|peer| peer.has_exited)
    }

    fn refuses(&self, rank: usize) -> bool {
        self.unconnected(rank).is_some_and(|peer| peer.refuses)
    }

    fn silence(&self, rank: usize) -> Duration {
        let end = self.peers.get(&rank);
        end.map_or(Duration::ZERO, |end| self.since(end.known.heard))
    }

    fn send(&mut self, rank: usize, gang: u64, message: ControlMessage) {
        if rank == self.rank {
            return self.own.push_back((gang, message));
        }
        let end = self.end(rank);
        let frame = end.known.send(gang, message);
        (end.connection.iter_mut()).for_each(|written| written.push_back(frame.into()));
    }

    fn end_last_calls(&mut self, gang: Arc<FailureState>) {
        self.last_calls.push(gang);
    }
}

pub(super) struct Process {
    pub rank: usize,
    pub state: State,
    pub ends: Ends,
    monitors: Monitors,
    events: Receiver<Event>,
    program: Option<BoxedLocal<()>>,
    /// How long it has been frozen, or leaving.
    idle: Duration,
}

impl Process {
    /// A rank that met the others at the rendezvous, where it connected to rank 0.
    pub fn founder(world: &Rc<World>, rank: usize, size: usize) -> Self {
        let program = |context| program::found(context, size).boxed_local();
        let mut process = Self::new(world, rank, program);
        let peers = if rank == 0 { 1..size } else { 0..1 };
        peers.for_each(|peer| process.ends.open(peer));
        process
    }

    pub fn newcomer(world: &Rc<World>, rank: usize, gang: u64) -> Self {
        Self::new(world, rank, |context| {
            program::join(context, gang).boxed_local()
        })
    }

    fn new(world: &Rc<World>, rank: usize, start: impl FnOnce(Context) -> BoxedLocal<()>) -> Self {
        static MEMBER: LazyLock<Member> =
            LazyLock::new(|| Member::this_process(Contact::default(), vec![], HEARTBEAT_TIMEOUT));
        let members = (0..MAX_PROCESSES).map(|rank| (rank, MEMBER.clone()));
        let key = Secret::load(Some("simulated")).unwrap().key;
        let roster = Roster::new(0, rank, members, key);
        let admissions = Admissions::new(&Default::default(), &roster, None);
        let (job, events) = JobControl::unstarted(roster, admissions);
        let (world, now) = (world.clone(), Rc::<Cell<Duration>>::default());
        Self {
            rank,
            state: State::Running,
            ends: Ends {
                rank,
                now: now.clone(),
                peers: BTreeMap::new(),
                own: VecDeque::new(),
                last_calls: Vec::new(),
            },
            monitors: Monitors::new(HEARTBEAT_TIMEOUT),
            events,
            program: Some(start(Context { world, job, now })),
            idle: Duration::ZERO,
        }
    }

    /// Its control thread never hears of what the program drops now.
    pub fn end(&mut self) {
        (self.state, self.program) = (State::Ended, None);
    }

    pub fn wake(&mut self) {
        if self.state == State::Frozen {
            self.state = State::Running;
            if std::mem::take(&mut self.idle) >= HEARTBEAT_TIMEOUT - HEARTBEAT_TIMEOUT / 8 {
                self.monitors.woke(&self.ends);
            }
        }
    }

    pub fn receive(&mut self, from: usize, frame: &[u8]) {
        let (frame, now) = (decode(&frame[4..]).unwrap(), self.ends.now());
        if let Some((gang, message)) = self.ends.end(from).known.receive(frame, now) {
            self.monitors.deliver(from, gang, message, &mut self.ends);
        }
    }

    pub fn see_close(&mut self, peer: usize) {
        let (now, end) = (self.ends.now(), self.ends.end(peer));
        end.known.closed(now);
        end.connection = None;
    }

    pub fn see_refusal(&mut self, peer: usize, is_on_this_host: bool) {
        self.ends.end(peer).known.refused(is_on_this_host);
        self.monitors.review(&mut self.ends);
    }

    /// Both threads get a turn.
    pub fn run(&mut self, is_tick: bool) {
        if is_tick && self.state != State::Running {
            self.idle += TICK;
        }
        if matches!(self.state, State::Frozen | State::Ended) {
            return;
        }
        if is_tick {
            self.tick();
        }
        let cx = &mut std::task::Context::from_waker(Waker::noop());
        if (self.program.take_if(|program| program.poll(cx).is_ready())).is_some() {
            self.state = State::Leaving;
        }
        while let Ok(event) = self.events.try_recv() {
            match event {
                Event::Request(request) => self.monitors.handle(request, &mut self.ends),
                Event::Leave { gang, closed, .. } => {
                    (self.monitors).leave(gang.unwrap(), closed, None, &mut self.ends);
                }
                _ => unreachable!("only sockets cause the others"),
            }
        }
        while let Some((gang, message)) = self.ends.own.pop_front() {
            (self.monitors).deliver(self.rank, gang, message, &mut self.ends);
        }
        let is_flushed = |end: &End| end.connection.is_some() || end.known.refuses;
        let may_exit = self.ends.peers.values().all(is_flushed) || self.idle >= LINGER;
        if self.state == State::Leaving && may_exit {
            self.end();
        }
    }

    fn tick(&mut self) {
        let now = self.ends.now() + TICK;
        self.ends.now.set(now);
        for gang in self.ends.last_calls.drain(..) {
            gang.record_failure(None, Scope::CallsThatWait);
        }
        let beats = now.as_millis().is_multiple_of(3 * TICK.as_millis());
        for End { known, connection } in self.ends.peers.values_mut().filter(|_| beats) {
            (connection.iter_mut()).for_each(|written| written.push_back(known.heartbeat()));
        }
        self.monitors.review(&mut self.ends);
    }
}
