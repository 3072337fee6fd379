//! Finds out how many calls every member has finished, with no matching call from the others.
//!
//! It is a dissemination that never ends. In round k, a rank tells the one 2^k ahead the least of
//! its own count and of those that it has heard in earlier rounds, whenever that has grown.

use crate::health::{FaultReport, GangHealth};
use crate::link::{Claim, Lane, LinkTable, Port};
use rallier_core::LinkError;
use rallier_core::link::Directions;
use std::collections::BTreeMap;
use std::sync::Arc;

const BYTES: usize = size_of::<u64>();

pub(super) struct Reports {
    links: Arc<LinkTable>,
    rounds: Vec<Round>,
    ports: BTreeMap<usize, Option<Port>>,
    /// About the first link that failed.
    fault: Option<Box<FaultReport>>,
}

#[derive(Default)]
struct Round {
    to: usize,
    from: usize,
    /// The last counts that the link accepted, that it flushed, and that arrived.
    sent: u64,
    told: u64,
    heard: u64,
    outgoing: Partial,
    incoming: Partial,
}

/// A count, and how much of it has moved.
#[derive(Default)]
struct Partial {
    bytes: [u8; BYTES],
    moved: usize,
}

impl Partial {
    /// Calls `transfer` on what is left. Gives the count once all of it has moved.
    fn advance(
        &mut self,
        mut transfer: impl FnMut(&mut [u8]) -> Result<usize, LinkError>,
    ) -> Result<Option<u64>, LinkError> {
        while self.moved < BYTES {
            match transfer(&mut self.bytes[self.moved..])? {
                0 => return Ok(None),
                moved => self.moved += moved,
            }
        }
        self.moved = 0;
        Ok(Some(u64::from_le_bytes(self.bytes)))
    }
}

impl Round {
    fn tell(&mut self, port: &mut Port, count: u64) -> Result<(), LinkError> {
        while self.sent < count {
            if self.outgoing.moved == 0 {
                self.outgoing.bytes = count.to_le_bytes();
            }
            match (self.outgoing).advance(|rest| port.link().try_send(rest, &[]))? {
                Some(sent) => self.sent = sent,
                None => break,
            }
        }
        if self.told < count && port.try_flush()? {
            self.told = self.sent;
        }
        Ok(())
    }

    /// Reads no further than `count`, since a peer that has said enough may leave.
    fn listen(&mut self, port: &mut Port, count: u64) -> Result<(), LinkError> {
        while self.heard < count
            && let Some(heard) = self.incoming.advance(|rest| port.link().try_recv(rest))?
        {
            self.heard = heard;
        }
        Ok(())
    }
}

impl Reports {
    pub fn new(links: Arc<LinkTable>) -> Self {
        let (rank, size) = (links.members.rank, links.members.size());
        let round = |distance: usize| Round {
            to: (rank + distance) % size,
            from: (rank + size - distance) % size,
            ..Round::default()
        };
        let distances = (0..size.next_power_of_two().ilog2()).map(|round| 1 << round);
        let rounds: Vec<_> = distances.map(round).collect();
        let peers = rounds.iter().flat_map(|round| [round.to, round.from]);
        Self {
            ports: peers.map(|peer| (peer, None)).collect(),
            links,
            rounds,
            fault: None,
        }
    }

    /// Passes on how many of the calls that it has `begun` this rank has `finished`. Returns how
    /// many every member is known to have finished, and needs nothing more from this rank for.
    pub fn exchange(&mut self, gang: &GangHealth, begun: u64, finished: u64) -> u64 {
        if self.fault.is_none()
            && let Err((peer, cause)) = self.transfer(gang, begun, finished)
        {
            let port = self.ports.get_mut(&peer).and_then(Option::as_mut);
            let reason = self.links.explain((Lane::Reports, peer), port, cause);
            self.fault = Some(FaultReport::lost(gang, peer, reason));
        }
        if let Some(fault) = &mut self.fault {
            fault.check(gang);
        }
        let counts = self.rounds.iter().map(|round| round.told.min(round.heard));
        counts.fold(finished, u64::min)
    }

    fn transfer(
        &mut self,
        gang: &GangHealth,
        begun: u64,
        mut least: u64,
    ) -> Result<(), (usize, LinkError)> {
        for (&peer, port) in self.ports.iter_mut().filter(|(_, port)| port.is_none()) {
            match self.links.claim(Lane::Reports, peer) {
                Claim::Opened(opened) => *port = Some(opened),
                Claim::Opening => {}
                Claim::Failed => return Err((peer, LinkError::Closed)),
            }
        }
        for round in &mut self.rounds {
            if let Some(Some(port)) = self.ports.get_mut(&round.to) {
                (round.tell(port, least)).map_err(|cause| (round.to, cause))?;
            }
            if let Some(Some(port)) = self.ports.get_mut(&round.from) {
                // The device would wait for ever for a member that has left in mid-call. Some
                // links look for their end only when they are armed.
                if gang.failure.is_alarmed() {
                    port.link().arm(Directions {
                        send: false,
                        recv: true,
                    });
                }
                (round.listen(port, begun)).map_err(|cause| (round.from, cause))?;
            }
            least = least.min(round.heard);
        }
        Ok(())
    }

    pub fn ports(&mut self) -> impl Iterator<Item = (usize, &mut Port)> {
        (self.ports.iter_mut()).filter_map(|(&peer, port)| Some((peer, port.as_mut()?)))
    }

    pub fn close(&mut self) {
        self.ports.clear();
    }
}
