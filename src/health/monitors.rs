//! The gangs that this rank is in, and those that it has left. Ranks here are the job's.

use super::io::ControlIo;
use super::messages::{Cause, ControlMessage};
use super::monitor::GangMonitor;
use super::{Decision, GangHealth};
use crate::Result;
use smol::channel::Sender;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// How many left gangs are remembered, to answer members that have not heard.
const REMEMBERED: usize = 1024;

/// What this rank's own calls ask of a gang's monitor.
pub(super) enum Request {
    Enter(GangHealth),
    Message(u64, ControlMessage),
    Vote {
        gang: u64,
        outsiders: u32,
        answer: Sender<Result<Decision>>,
    },
}

pub(super) struct Monitors {
    heartbeat_timeout: Duration,
    monitors: BTreeMap<u64, GangMonitor>,
    /// What this rank said on leaving.
    goodbyes: VecDeque<(u64, Vec<ControlMessage>)>,
    woke_at: Option<Duration>,
}

impl Monitors {
    pub fn new(heartbeat_timeout: Duration) -> Self {
        Self {
            heartbeat_timeout,
            monitors: BTreeMap::new(),
            goodbyes: VecDeque::new(),
            woke_at: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.monitors.is_empty()
    }

    pub fn ids(&self) -> Vec<u64> {
        self.monitors.keys().copied().collect()
    }

    /// Whether `rank` is in any of the gangs.
    pub fn includes(&self, rank: usize) -> bool {
        (self.monitors.values()).any(|monitor| monitor.members.rank_of(rank).is_some())
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut GangMonitor> {
        self.monitors.values_mut()
    }

    pub fn handle(&mut self, request: Request, io: &mut dyn ControlIo) {
        match request {
            Request::Enter(gang) => self.enter(&gang, io),
            Request::Message(gang, message) => {
                if let Some(monitor) = self.monitors.get_mut(&gang) {
                    monitor.originate(message, io);
                }
            }
            Request::Vote {
                gang,
                outsiders,
                answer,
            } => {
                if let Some(monitor) = self.monitors.get_mut(&gang) {
                    monitor.vote(outsiders, answer, io);
                }
            }
        }
    }

    pub fn enter(&mut self, gang: &GangHealth, io: &mut dyn ControlIo) {
        let (id, mut monitor) = (
            gang.members.id,
            GangMonitor::new(gang, self.heartbeat_timeout, io),
        );
        monitor.woke_at = self.woke_at;
        monitor.confirm_membership(io);
        self.monitors.insert(id, monitor);
    }

    /// This process has stood still for long enough to be taken for frozen.
    pub fn woke(&mut self, io: &dyn ControlIo) {
        self.woke_at = Some(io.now());
        for monitor in self.monitors.values_mut() {
            monitor.woke_at = self.woke_at;
        }
    }

    pub fn review(&mut self, io: &mut dyn ControlIo) {
        for monitor in self.monitors.values_mut() {
            monitor.review(io);
        }
    }

    /// A message about a gang that this rank has yet to make is dropped: whatever matters is said
    /// again, or asked for on entering.
    pub fn deliver(
        &mut self,
        from: usize,
        gang: u64,
        message: ControlMessage,
        io: &mut dyn ControlIo,
    ) {
        if let Some(monitor) = self.monitors.get_mut(&gang) {
            monitor.receive(from, message, io);
        } else if message.expects_answer()
            && let Some((_, goodbye)) = self.goodbyes.iter().find(|(id, _)| *id == gang)
        {
            for message in goodbye {
                io.send(from, gang, message.clone());
            }
        }
    }

    /// Returns the ranks that were told.
    pub fn leave(
        &mut self,
        gang: u64,
        closed: bool,
        after: Option<Cause>,
        io: &mut dyn ControlIo,
    ) -> Vec<usize> {
        let Some(monitor) = self.monitors.remove(&gang) else {
            return Vec::new();
        };
        let (goodbye, told) = monitor.goodbye(closed, after, io);
        for &rank in &told {
            for message in &goodbye {
                io.send(rank, gang, message.clone());
            }
        }
        if self.goodbyes.len() == REMEMBERED {
            self.goodbyes.pop_front();
        }
        self.goodbyes.push_back((gang, goodbye));
        told
    }
}
