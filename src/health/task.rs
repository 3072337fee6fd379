//! The one task that owns a job's control state. Ranks here are the job's.

use super::connections::{Connections, Kind};
use super::job::{JobControl, LINGER};
use super::messages::Frame;
use super::monitors::{Monitors, Request};
use super::{GangHealth, RankReport};
use crate::net::rendezvous::{Joined, VISITOR, Visit};
use crate::net::{Connection, Hello, Inbound, Member};
use crate::runtime::{clock, control};
use crate::sys::limits::Limit;
use smol::channel::{Receiver, Sender};
use smol::{Timer, future, stream::StreamExt};
use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

const LONGEST_HEARTBEAT: Duration = Duration::from_secs(1);

pub(super) enum Event {
    Request(Request),
    Frame(usize, Frame),
    /// `done` is dropped when the others have been told. No gang means every gang.
    Leave {
        gang: Option<u64>,
        closed: bool,
        done: mpsc::Sender<()>,
    },
    Accepted(usize, Kind, Connection),
    Dialled(usize, Kind, Connection),
    DialledAnew(usize, Connection),
    Refused(usize),
    Ended {
        rank: usize,
        connection: Arc<Connection>,
        closed_by_peer: bool,
    },
    Room(usize),
    /// This rank cannot dial that one.
    Limit(usize, Limit),
    Status {
        with_members: bool,
        answer: Sender<RankReport>,
    },
    Tick,
}

struct Leaving {
    told: Vec<usize>,
    since: Duration,
    done: mpsc::Sender<()>,
}

struct ControlTask {
    job: Arc<JobControl>,
    peers: Connections,
    monitors: Monitors,
    leaving: Vec<Leaving>,
    /// The shortest heartbeat timeout of any rank that this one has shared a gang with.
    shortest_timeout: Duration,
    last_heartbeat: Duration,
    /// Ticks are events too, so a long time without one means that the process stood still.
    last_event: Instant,
    /// Whether the last gang that this rank left was closed by all its members.
    was_closed: bool,
}

/// Runs until this rank has left its last gang.
pub(super) async fn run(
    job: Arc<JobControl>,
    events: Receiver<Event>,
    joined: Joined,
    links: Sender<(usize, Connection)>,
) {
    let Joined {
        listener,
        connections,
        admissions,
        ..
    } = joined;
    let inbound = listener.inbound.clone();
    let control_job = job.clone();
    let accepting = control::spawn(async move {
        while let Ok(accepted) = inbound.recv().await {
            control::spawn(read_hello(control_job.clone(), accepted, links.clone())).detach();
        }
    });
    let mut task = ControlTask {
        peers: Connections::new(job.clone()),
        monitors: Monitors::new(job.roster.own().heartbeat_timeout),
        leaving: Vec::new(),
        shortest_timeout: job.roster.own().heartbeat_timeout,
        last_event: Instant::now(),
        was_closed: false,
        last_heartbeat: clock::now(),
        job,
    };
    connections
        .into_iter()
        .for_each(|(rank, connection)| task.peers.add(rank, Kind::Control, connection));
    // This enters the first gang. A tick that came before it would find none, and end the task.
    if let Ok(first) = events.try_recv() {
        task.handle(first);
    }
    // A tick is due at once on a busy host, so let every run begin that way.
    let mut ticks = Timer::after(Duration::ZERO);
    let done = loop {
        let tick = async {
            ticks.next().await;
            ticks.set_after(clock::TICK);
            Ok(Event::Tick)
        };
        let Ok(event) = future::or(tick, events.recv()).await else {
            break Vec::new();
        };
        if matches!(event, Event::Tick) && listener.is_starved() {
            for monitor in task.monitors.all() {
                monitor.reach_limit(Limit::Descriptors, &mut task.peers);
            }
        }
        task.handle(event);
        while let Some((gang, message)) = task.peers.own.pop_front() {
            let ControlTask {
                monitors,
                peers,
                job,
                ..
            } = &mut task;
            monitors.deliver(job.roster.rank, gang, message, peers);
        }
        let done = task.take_finished_leaving();
        if task.monitors.is_empty() && task.leaving.is_empty() {
            break done;
        }
    };
    events.close();
    accepting.cancel().await;
    listener.close().await;
    admissions.close(task.was_closed).await;
    task.peers.close().await;
    while events.try_recv().is_ok() {}
    drop(done);
}

async fn read_hello(
    job: Arc<JobControl>,
    accepted: Inbound,
    links: Sender<(usize, Connection)>,
) -> std::io::Result<()> {
    let (is_usable, connection, rank) = (accepted.is_usable(), accepted.connection, accepted.rank);
    if is_usable && rank == VISITOR as usize {
        return answer_visitor(&job, connection).await;
    }
    if !is_usable || !job.roster.knows(rank) || rank == job.roster.rank {
        return Ok(());
    }
    match connection.recv().await? {
        Hello::Control => job.notify(Event::Accepted(rank, Kind::Control, connection)),
        Hello::Idle => job.notify(Event::Accepted(rank, Kind::Idle, connection)),
        Hello::Link => drop(links.try_send((rank, connection))),
    }
    Ok(())
}

async fn answer_visitor(job: &JobControl, connection: Connection) -> std::io::Result<()> {
    match connection.recv().await? {
        Visit::Newcomer(its, member) => job.admissions.receive(connection, its, *member).await,
        Visit::Locate => connection.send(&job.admissions.location()).await?,
        Visit::Status { with_members } => {
            let (answer, report) = smol::channel::bounded(1);
            job.notify(Event::Status {
                with_members,
                answer,
            });
            if let Ok(report) = report.recv().await {
                connection.send(&report).await?;
            }
        }
        Visit::Announce(..) => {}
    }
    Ok(())
}

impl ControlTask {
    fn handle(&mut self, event: Event) {
        // The time since the last one adds to an outage, which may last nine tenths of the timeout.
        let heartbeat = LONGEST_HEARTBEAT.min(self.shortest_timeout / 32);
        let Self {
            peers, monitors, ..
        } = self;
        let before = std::mem::replace(&mut self.last_event, Instant::now());
        // Some peer may have taken so long a silence for a freeze.
        if self.last_event - before >= self.shortest_timeout - heartbeat - clock::TICK {
            monitors.woke(peers);
        }
        match event {
            Event::Request(request) => {
                if let Request::Enter(GangHealth { members, .. }) = &request {
                    let members = (0..members.size()).filter_map(|rank| members.member(rank));
                    let timeouts = members.map(|member| member.heartbeat_timeout);
                    self.shortest_timeout = timeouts.fold(self.shortest_timeout, Duration::min);
                }
                monitors.handle(request, peers);
            }
            Event::Frame(from, frame) => {
                if let Some((gang, message)) = peers.receive(from, frame) {
                    monitors.deliver(from, gang, message, peers);
                }
            }
            Event::Leave { gang, closed, done } => self.leave(gang, closed, done),
            Event::Accepted(rank, kind, connection) => peers.add(rank, kind, connection),
            Event::Dialled(rank, kind, connection) => peers.dialled(rank, kind, connection),
            Event::DialledAnew(rank, connection) => peers.replace(rank, connection),
            Event::Refused(rank) => {
                peers.refused(rank);
                monitors.review(peers);
            }
            Event::Ended {
                rank,
                connection,
                closed_by_peer,
            } => {
                peers.ended(rank, &connection, closed_by_peer);
                monitors.review(peers);
            }
            Event::Room(rank) => peers.flush(rank),
            Event::Limit(rank, limit) => {
                for monitor in monitors
                    .all()
                    .filter(|each| each.members.rank_of(rank).is_some())
                {
                    monitor.reach_limit(limit, peers);
                }
            }
            Event::Status {
                with_members,
                answer,
            } => drop(answer.try_send(self.report(with_members))),
            Event::Tick => {
                monitors.all().for_each(|each| each.sample(clock::now()));
                // Tells the launcher of an error that the caller has got over.
                self.job.recent_failure();
                if clock::now() - self.last_heartbeat >= heartbeat {
                    self.last_heartbeat = clock::now();
                    peers.send_heartbeats();
                    if self.leaving.is_empty() {
                        peers.give_up_on(|rank| !monitors.includes(rank));
                    }
                }
                peers.dial_the_silent();
                monitors.review(peers);
            }
        }
    }

    fn report(&mut self, with_members: bool) -> RankReport {
        let gangs = Vec::from_iter(self.monitors.all().map(|each| each.describe(clock::now())));
        let (roster, listed) = (&self.job.roster, gangs.iter().filter(|_| with_members));
        let ranks = BTreeSet::from_iter(listed.flat_map(|gang| gang.members.clone()));
        let member = |rank| (rank, Member::clone(&roster.member(rank)));
        RankReport {
            job: roster.job,
            rank: roster.rank,
            members: ranks.into_iter().map(member).collect(),
            gangs,
        }
    }

    fn leave(&mut self, gang: Option<u64>, closed: bool, done: mpsc::Sender<()>) {
        let mut told = Vec::new();
        for id in gang.map_or_else(|| self.monitors.ids(), |id| vec![id]) {
            let after = self.job.first_cause();
            told.extend(self.monitors.leave(id, closed, after, &mut self.peers));
        }
        let since = clock::now();
        self.was_closed = closed;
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
