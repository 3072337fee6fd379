//! Control connections: at most one between two ranks, whose frames arrive late but in order.

use super::MAX_PROCESSES;
use super::process::{Process, State};
use fastrand::Rng;

pub(super) struct Network {
    /// Otherwise each rank has a host of its own.
    pub is_one_host: bool,
    sides: [bool; MAX_PROCESSES],
    rejects: bool,
}

impl Network {
    pub fn new(is_one_host: bool) -> Self {
        Self {
            is_one_host,
            sides: [false; _],
            rejects: false,
        }
    }

    pub fn joins(&self, one: usize, other: usize) -> bool {
        self.sides[one] == self.sides[other]
    }

    pub fn partition(&mut self, sides: [bool; MAX_PROCESSES], rejects: bool, all: &mut [Process]) {
        (self.sides, self.rejects) = (sides, rejects);
        for one in (0..all.len()).filter(|_| rejects) {
            for other in (0..one).filter(|&other| !self.joins(one, other)) {
                self.reset(one, other, all);
            }
        }
    }

    /// What was on its way is lost.
    pub fn reset(&self, one: usize, other: usize, all: &mut [Process]) {
        for (end, peer) in [(one, other), (other, one)] {
            if let Some(end) = all[end].ends.peers.get_mut(&peer) {
                end.connection = None;
            }
        }
    }

    /// Lets each rank that runs read from some of its peers, and dial some.
    pub fn carry(&self, all: &mut [Process], random: &mut Rng) {
        for rank in 0..all.len() {
            if all[rank].state != State::Running && all[rank].state != State::Leaving {
                continue;
            }
            for peer in Vec::from_iter(all[rank].ends.peers.keys().copied()) {
                let end = &all[rank].ends.peers[&peer];
                match end.connection {
                    _ if random.u8(..3) == 0 => {}
                    Some(_) if self.joins(rank, peer) => Self::read(all, rank, peer, random),
                    None if !end.known.has_exited => self.dial(all, rank, peer),
                    _ => {}
                }
            }
        }
    }

    fn read(all: &mut [Process], rank: usize, peer: usize, random: &mut Rng) {
        let has_ended = all[peer].state == State::Ended;
        let written = all[peer].ends.peers.get_mut(&rank);
        let Some(written) = written.and_then(|end| end.connection.as_mut()) else {
            return;
        };
        if written.is_empty() && has_ended {
            return all[rank].see_close(peer);
        }
        let count = written.len().min(random.usize(1..8));
        for frame in Vec::from_iter(written.drain(..count)) {
            all[rank].receive(peer, &frame);
        }
    }

    fn dial(&self, all: &mut [Process], rank: usize, peer: usize) {
        match all.get(peer).map(|process| process.state) {
            _ if !self.joins(rank, peer) && self.rejects => all[rank].see_refusal(peer, false),
            _ if !self.joins(rank, peer) => {}
            Some(State::Ended) => all[rank].see_refusal(peer, self.is_one_host),
            Some(State::Running | State::Leaving) => {
                all[rank].ends.open(peer);
                all[peer].ends.open(rank);
            }
            _ => {}
        }
    }
}
