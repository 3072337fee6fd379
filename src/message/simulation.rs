//! Two message engines on virtual time, over links that take and give seeded amounts. A call is
//! advanced only when the engine says that it is ready, or by chance.

use super::MAX_EAGER_BYTES;
use super::channel::Payload;
use super::engine::{LinkSource, MessageEngine, Progress, Ready, RecvState, SendStage};
use super::frame::{ElementType, MessageInfo};
use crate::link::{Capabilities, Claim, Port};
use crate::runtime::clock::TICK;
use crate::sys::lock;
use fastrand::Rng;
use rallier_core::LinkError;
use rallier_core::link::{Directions, Link};
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

type Wire = Arc<Mutex<VecDeque<u8>>>;

struct End {
    outgoing: Wire,
    incoming: Wire,
    arrived: Vec<u8>,
    room: usize,
    random: Rng,
    descriptor: std::fs::File,
}

impl Link for End {
    fn try_send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        let mut wire = lock(&self.outgoing);
        let most = (self.room - wire.len()).min(self.random.usize(1..=self.room));
        let count = most.min(head.len() + body.len());
        wire.extend(&head[..count.min(head.len())]);
        wire.extend(&body[..count.saturating_sub(head.len())]);
        Ok(count)
    }

    fn peek(&mut self, _wanted: usize) -> Result<&[u8], LinkError> {
        if self.arrived.is_empty() {
            let mut wire = lock(&self.incoming);
            let count = self.random.usize(..=wire.len());
            self.arrived = wire.drain(..count).collect();
        }
        Ok(&self.arrived)
    }

    fn consume(&mut self, count: usize) {
        self.arrived.drain(..count);
    }

    fn arm(&mut self, _wanted: Directions) -> Option<Directions> {
        None
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// A rank's one link, which opens at the given attempt.
struct Source(Option<End>, u8);

impl LinkSource for Source {
    fn claim(&mut self, _peer: usize) -> Claim {
        self.1 = self.1.saturating_sub(1);
        let end = self.0.take_if(|_| self.1 == 0);
        end.map_or(Claim::Opening, |end| {
            Claim::Opened(Port::new(Box::new(end), Capabilities::default()))
        })
    }

    fn take_unclaimed(&mut self) -> Vec<usize> {
        vec![0]
    }
}

enum Call {
    Send(SendStage, Vec<u8>),
    /// With its buffer, and what must arrive there.
    Recv(RecvState, Vec<u8>, Vec<u8>),
}

/// Each rank knows the other as rank 0.
struct Rank {
    engine: MessageEngine<Source>,
    calls: BTreeMap<u64, (Progress, Call)>,
    ready: VecDeque<u64>,
}

fn pair(random: &mut Rng) -> [Rank; 2] {
    let (wires, room) = ([Wire::default(), Wire::default()], 1 << random.u32(9..18));
    [0, 1].map(|rank| {
        let end = End {
            outgoing: wires[rank].clone(),
            incoming: wires[1 - rank].clone(),
            arrived: Vec::new(),
            room,
            random: random.fork(),
            descriptor: tempfile::tempfile().unwrap(),
        };
        Rank {
            engine: MessageEngine::new(Source(Some(end), random.u8(..9))),
            calls: BTreeMap::new(),
            ready: VecDeque::new(),
        }
    })
}

impl Rank {
    fn send(&mut self, tag: u64, payload: Vec<u8>) {
        let (element, bytes) = (ElementType::of::<u8>(None), payload.len() as u64);
        let info = MessageInfo {
            tag,
            element,
            bytes,
        };
        let (progress, stage) = self
            .engine
            .begin_send(0, info, Payload::whole(&payload))
            .unwrap();
        self.start(progress, Call::Send(stage, payload));
    }

    fn recv(&mut self, from: Option<usize>, tag: u64, wanted: Vec<u8>) {
        let (progress, recv) =
            (self.engine).post_recv(from, tag, (ElementType::of::<u8>(None), wanted.len() + 1));
        self.start(
            progress,
            Call::Recv(recv, vec![0; wanted.len() + 1], wanted),
        );
    }

    fn start(&mut self, progress: Progress, call: Call) {
        self.ready.push_back(progress.id);
        self.calls.insert(progress.id, (progress, call));
    }

    /// Advances a call that is ready, as its future would, or else does the progress thread's part.
    fn step(&mut self, now: Duration) {
        match self.ready.pop_front() {
            Some(id) => self.advance(id, now),
            None => drop(self.engine.pump_idle_links()),
        }
        self.engine.drain_ready(|ready| match ready {
            Ready::Call(id) if self.ready.contains(&id) => {}
            Ready::Call(id) => self.ready.push_back(id),
            Ready::All => panic!("a link has ended"),
        });
    }

    fn advance(&mut self, id: u64, now: Duration) {
        let (engine, Some((progress, call))) = (&mut self.engine, self.calls.get_mut(&id)) else {
            return;
        };
        let before = engine.activity(None);
        let is_done = match call {
            Call::Send(stage, payload) => {
                engine.advance_send(progress, (0, stage, Payload::whole(payload)), now)
            }
            Call::Recv(recv, buffer, wanted) => {
                let outcome = engine.advance_recv(progress, (recv, &mut buffer[..]), now);
                let check = |got: crate::Result<super::Received>| {
                    assert!(buffer[..got.unwrap().len] == **wanted)
                };
                outcome.map(check).is_some()
            }
        };
        if is_done {
            self.calls.remove(&id);
        } else if engine.activity(None) != before {
            self.ready.push_back(id);
        }
    }
}

/// Steps the ranks, a tick apart, until `done`. Returns the time then.
fn run(ranks: &mut [Rank; 2], random: &mut Rng, done: impl Fn(&[Rank; 2]) -> bool) -> Duration {
    for step in 0..400_000 {
        if done(ranks) {
            return TICK * step;
        }
        ranks[random.usize(..2)].step(TICK * step);
    }
    panic!("the calls hang");
}

fn all_done(ranks: &[Rank; 2]) -> bool {
    ranks.iter().all(|rank| rank.calls.is_empty())
}

#[test]
fn every_message_arrives_in_order_though_only_ready_calls_are_advanced() {
    for seed in 0..150 {
        println!("seed {seed}");
        let random = &mut Rng::with_seed(seed);
        let (mut ranks, mut owed) = (pair(random), [VecDeque::new(), VecDeque::new()]);
        for number in 0..random.u8(1..60) {
            let (sender, tag) = (random.usize(..2), random.u64(..3));
            let len =
                [0, 9, 3000, MAX_EAGER_BYTES, MAX_EAGER_BYTES + 1, 300_000][random.usize(..6)];
            ranks[sender].send(tag, vec![number; len]);
            owed[1 - sender].push_back((tag, vec![number; len]));
            for _ in 0..random.usize(..8) {
                let rank = random.usize(..2);
                match owed[rank].pop_front_if(|_| random.u8(..4) == 0) {
                    Some((tag, wanted)) => {
                        ranks[rank].recv(random.bool().then_some(0), tag, wanted)
                    }
                    None => ranks[rank].step(Duration::ZERO),
                }
            }
        }
        for (rank, owed) in ranks.iter_mut().zip(owed) {
            owed.into_iter()
                .for_each(|(tag, wanted)| rank.recv(Some(0), tag, wanted));
        }
        run(&mut ranks, random, all_done);
    }
}

#[test]
fn as_many_small_messages_as_promised_go_with_no_receive() {
    for len in [0, 2, 8, 4000, MAX_EAGER_BYTES] {
        let random = &mut Rng::with_seed(len as u64);
        let mut ranks = pair(random);
        for _ in 0..(128usize << 10).div_ceil(len.max(2)) {
            ranks[0].send(0, vec![1; len]);
            run(&mut ranks, random, all_done);
        }
    }
}

#[test]
fn only_time_without_progress_counts() {
    let random = &mut Rng::with_seed(1);
    let mut ranks = pair(random);
    (0..8).for_each(|tag| ranks[0].send(tag, vec![7; 1 << 20]));
    (0..9).for_each(|tag| ranks[1].recv(Some(0), tag, vec![7; 1 << 20]));
    // Each is advanced now and then, as by its time limit, also while it is behind the others.
    let (mut now, mut longest) = (Duration::ZERO, Duration::ZERO);
    while ranks[1].calls.len() > 1 {
        now += TICK;
        for rank in &mut ranks {
            Vec::from_iter(rank.calls.keys().copied())
                .into_iter()
                .for_each(|id| rank.advance(id, now));
            let moving = rank.calls.values().filter(|(progress, _)| progress.id <= 8);
            longest = moving.fold(longest, |longest, (progress, _)| {
                longest.max(progress.idle(now))
            });
        }
    }
    let (unmatched, _) = &ranks[1].calls[&9];
    assert!(
        unmatched.idle(now) >= now - 2 * TICK && longest <= 10 * TICK && now > 20 * TICK,
        "{longest:?} of {now:?}"
    );
}
