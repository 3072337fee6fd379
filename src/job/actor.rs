//! The one task that owns a job's control state. Ranks here are the job's.

use super::notes::{Hello, Note};
use super::peers::Peers;
use super::post::Post;
use super::watches::Watches;
use super::{Decision, Job, LINGER, Membership};
use crate::Result;
use crate::control::{self, clock, lock};
use crate::net::{Guest, Listener, PROTOCOL, Stream};
use crate::rendezvous::Door;
use async_channel::{Receiver, Sender};
use async_io::Timer;
use futures_lite::{StreamExt, future};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

const LONGEST_HEARTBEAT: Duration = Duration::from_secs(1);

pub(super) enum Event {
    Enter(Arc<Membership>),
    /// From a peer, or from this rank's own calls.
    Note(usize, u64, Note),
    Vote {
        gang: u64,
        outsiders: u32,
        answer: Sender<Result<Decision>>,
    },
    /// `done` is dropped when the others have been told. No gang means every gang.
    Leave {
        gang: Option<u64>,
        closed: bool,
        done: mpsc::Sender<()>,
    },
    Accepted(usize, Stream),
    Dialled(usize, Option<Stream>),
    Ended {
        rank: usize,
        stream: Arc<Stream>,
        hung_up: bool,
    },
    Heartbeat(usize),
    Room(usize),
    Tick,
}

struct Leaving {
    told: Vec<usize>,
    since: Duration,
    done: mpsc::Sender<()>,
}

struct Actor {
    job: Arc<Job>,
    peers: Peers,
    watches: Watches,
    leaving: Vec<Leaving>,
    heartbeat: Duration,
    last_heartbeat: Duration,
    /// Ticks are events too, so a long time without one means that the process stood still.
    last_event: Instant,
    /// The shortest silence that some peer may take for a freeze.
    suspicious_silence: Duration,
}

/// Runs until this rank has left its last gang.
pub(super) async fn run(
    job: Arc<Job>,
    events: Receiver<Event>,
    listener: Listener,
    connections: Vec<(usize, Stream)>,
    door: Option<Arc<Door>>,
) {
    let guests = listener.guests.clone();
    let host = job.clone();
    let greeting = control::spawn(async move {
        while let Ok(guest) = guests.recv().await {
            control::spawn(greet(host.clone(), guest)).detach();
        }
    });
    let timeouts = job.roster.iter().map(|member| member.heartbeat_timeout);
    let shortest = timeouts.min().unwrap_or_default();
    let heartbeat = LONGEST_HEARTBEAT.min(shortest / 8);
    let mut actor = Actor {
        peers: Peers::new(job.clone()),
        watches: Watches::new(job.roster[job.rank].heartbeat_timeout),
        leaving: Vec::new(),
        heartbeat,
        last_event: Instant::now(),
        suspicious_silence: shortest - heartbeat,
        last_heartbeat: clock::now(),
        job,
    };
    connections
        .into_iter()
        .for_each(|(rank, stream)| actor.peers.add(rank, stream));
    let mut ticks = Timer::after(clock::TICK);
    let done = loop {
        let tick = async {
            ticks.next().await;
            ticks.set_after(clock::TICK);
            Ok(Event::Tick)
        };
        let Ok(event) = future::or(tick, events.recv()).await else {
            break Vec::new();
        };
        actor.handle(event);
        while let Some((gang, note)) = actor.peers.own.pop_front() {
            let Actor {
                watches,
                peers,
                job,
                ..
            } = &mut actor;
            watches.deliver(job.rank, gang, note, peers);
        }
        let done = actor.take_finished_leaving();
        if actor.watches.is_empty() && actor.leaving.is_empty() {
            break done;
        }
    };
    events.close();
    greeting.cancel().await;
    listener.close().await;
    if let Some(door) = door {
        door.close().await;
    }
    actor.peers.close().await;
    while events.try_recv().is_ok() {}
    drop(done);
}

async fn greet(job: Arc<Job>, guest: Guest) -> std::io::Result<()> {
    let Guest {
        stream,
        rank,
        version,
    } = guest;
    if version != PROTOCOL || rank >= job.roster.len() || rank == job.rank {
        return Ok(());
    }
    match stream.recv().await? {
        Hello::Control => job.notify(Event::Accepted(rank, stream)),
        Hello::Link {
            gang,
            lane,
            backend,
        } => {
            job.accept_link(stream, rank, (gang, lane, &backend))
                .await?;
        }
    }
    Ok(())
}

impl Actor {
    fn handle(&mut self, event: Event) {
        let Self { peers, watches, .. } = self;
        let before = std::mem::replace(&mut self.last_event, Instant::now());
        if self.last_event - before >= self.suspicious_silence {
            watches.woke(peers);
        }
        match event {
            Event::Enter(gang) => watches.enter(gang, peers),
            Event::Note(from, gang, note) if from == self.job.rank => {
                if let Some(watch) = watches.get(gang) {
                    watch.originate(note, peers);
                }
            }
            Event::Note(from, gang, note) => {
                peers.heard(from);
                watches.deliver(from, gang, note, peers);
            }
            Event::Vote {
                gang,
                outsiders,
                answer,
            } => {
                if let Some(watch) = watches.get(gang) {
                    watch.vote(outsiders, answer, peers);
                }
            }
            Event::Leave { gang, closed, done } => self.leave(gang, closed, done),
            Event::Accepted(rank, stream) => peers.add(rank, stream),
            Event::Dialled(rank, stream) => {
                peers.dialled(rank, stream);
                if peers.has_exited(rank) {
                    watches.review(peers);
                }
            }
            Event::Ended {
                rank,
                stream,
                hung_up,
            } => {
                peers.ended(rank, &stream, hung_up);
                watches.review(peers);
            }
            Event::Heartbeat(rank) => peers.heard(rank),
            Event::Room(rank) => peers.flush(rank),
            Event::Tick => {
                if clock::now() - self.last_heartbeat >= self.heartbeat {
                    self.last_heartbeat = clock::now();
                    peers.send_heartbeats();
                }
                watches.review(peers);
            }
        }
    }

    fn leave(&mut self, gang: Option<u64>, closed: bool, done: mpsc::Sender<()>) {
        let mut told = Vec::new();
        for id in gang.map_or_else(|| self.watches.ids(), |id| vec![id]) {
            let after = self.job.first_cause();
            told.extend(self.watches.leave(id, closed, after, &mut self.peers));
            let mut gangs = lock(&self.job.gangs);
            gangs.insert(id, Weak::new());
            if let Some(oldest) = self.watches.forget() {
                gangs.remove(&oldest);
            }
        }
        let since = clock::now();
        self.leaving.push(Leaving { told, since, done });
    }

    fn take_finished_leaving(&mut self) -> Vec<mpsc::Sender<()>> {
        let finished = |leaving: &mut Leaving| {
            clock::since(leaving.since) >= LINGER
                || leaving.told.iter().all(|&rank| self.peers.is_flushed(rank))
        };
        self.leaving
            .extract_if(.., finished)
            .map(|leaving| leaving.done)
            .collect()
    }
}
