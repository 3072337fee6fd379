//! The one task that owns a job's control state. Ranks here are the job's.

use super::notes::{Hello, Note};
use super::peers::Peers;
use super::watch::Watch;
use super::{Decision, Job, LINGER, Membership};
use crate::Result;
use crate::control::{self, clock, lock};
use crate::net::{Guest, Listener, PROTOCOL, Stream};
use crate::rendezvous::Door;
use async_channel::{Receiver, Sender};
use async_io::Timer;
use futures_lite::{StreamExt, future};
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

const LONGEST_HEARTBEAT: Duration = Duration::from_secs(1);
/// How many left gangs are remembered, to answer members that have not heard.
const REMEMBERED: usize = 1024;

pub(super) enum Event {
    Enter(Arc<Membership>),
    /// From a peer, or from this rank's own calls.
    Note(usize, u64, Note),
    Vote(u64, Sender<Result<Decision>>),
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
    watches: BTreeMap<u64, Watch>,
    /// The gangs that this rank has left, and what it said.
    farewells: VecDeque<(u64, Vec<Note>)>,
    leaving: Vec<Leaving>,
    heartbeat: Duration,
    last_heartbeat: Duration,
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
    let timeouts = job.roster.iter().map(|member| member.heartbeat_timeout / 8);
    let mut actor = Actor {
        peers: Peers::new(job.clone()),
        watches: BTreeMap::new(),
        farewells: VecDeque::new(),
        leaving: Vec::new(),
        heartbeat: timeouts.fold(LONGEST_HEARTBEAT, Duration::min),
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
            actor.deliver(actor.job.rank, gang, note);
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
        let peers = &mut self.peers;
        match event {
            Event::Enter(gang) => drop(self.watches.insert(gang.id, Watch::new(gang, peers))),
            Event::Note(from, gang, note) if from == self.job.rank => {
                if let Some(watch) = self.watches.get_mut(&gang) {
                    watch.originate(note, peers);
                }
            }
            Event::Note(from, gang, note) => {
                peers.heard(from);
                self.deliver(from, gang, note);
            }
            Event::Vote(gang, answer) => {
                if let Some(watch) = self.watches.get_mut(&gang) {
                    watch.vote(answer, peers);
                }
            }
            Event::Leave { gang, closed, done } => {
                let gangs =
                    gang.map_or_else(|| self.watches.keys().copied().collect(), |id| vec![id]);
                let told = gangs
                    .into_iter()
                    .flat_map(|gang| self.leave(gang, closed))
                    .collect();
                self.leaving.push(Leaving {
                    told,
                    since: clock::now(),
                    done,
                });
            }
            Event::Accepted(rank, stream) => peers.add(rank, stream),
            Event::Dialled(rank, stream) => {
                peers.dialled(rank, stream);
                self.review();
            }
            Event::Ended { rank, hung_up } => {
                peers.ended(rank, hung_up);
                self.review();
            }
            Event::Heartbeat(rank) => peers.heard(rank),
            Event::Room(rank) => peers.flush(rank),
            Event::Tick => {
                if clock::now() - self.last_heartbeat >= self.heartbeat {
                    self.last_heartbeat = clock::now();
                    peers.send_heartbeats();
                }
                self.review();
            }
        }
    }

    fn review(&mut self) {
        let limit = self.job.roster[self.job.rank].heartbeat_timeout;
        self.watches
            .values_mut()
            .for_each(|watch| watch.review(limit, &mut self.peers));
    }

    fn deliver(&mut self, from: usize, gang: u64, note: Note) {
        if let Some(watch) = self.watches.get_mut(&gang) {
            watch.receive(from, note, &mut self.peers);
        } else if matches!(
            note,
            Note::Enter | Note::Suspect(_) | Note::Ask(_) | Note::Vote(_)
        ) && let Some((_, farewell)) = self.farewells.iter().find(|(id, _)| *id == gang)
        {
            farewell
                .iter()
                .for_each(|note| self.peers.send(from, gang, note.clone()));
        }
    }

    /// Returns the ranks that were told.
    fn leave(&mut self, gang: u64, closed: bool) -> Vec<usize> {
        let Some(watch) = self.watches.remove(&gang) else {
            return Vec::new();
        };
        let after = lock(&self.job.first_failure).clone();
        let (farewell, told) = watch.farewell(closed, after, &self.peers);
        for &rank in &told {
            farewell
                .iter()
                .for_each(|note| self.peers.send(rank, gang, note.clone()));
        }
        let mut gangs = lock(&self.job.gangs);
        gangs.insert(gang, Weak::new());
        if self.farewells.len() == REMEMBERED
            && let Some((oldest, _)) = self.farewells.pop_front()
        {
            gangs.remove(&oldest);
        }
        self.farewells.push_back((gang, farewell));
        told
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
