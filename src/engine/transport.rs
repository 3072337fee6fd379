//! The transport under a gang's collectives: one link to each peer, opened on first use.

use super::host::Host;
use super::waiting::Waiting;
use crate::health::GangHealth;
use crate::link::shared::HostRanks;
use crate::link::{Claim, Costs, Lane, LinkTable, Port};
use rallier_core::host::HostCall;
use rallier_core::link::Directions;
use rallier_core::{Error, Interest, LinkError, Topology, Transport};
use std::sync::Arc;
use std::task::{Context, Poll};

pub(super) struct Links {
    rank: usize,
    ports: Vec<Option<Port>>,
    /// The peers whose links may hold bytes until they are flushed.
    unflushed: Vec<usize>,
    /// The peer whose link failed to flush, since the driver cannot tell.
    pub failed_flush: Option<usize>,
    /// Whether bytes have moved since the last wait.
    moved: bool,
    pub waiting: Waiting,
    /// If other members are on this host, and share memory.
    pub host: Option<Box<Host>>,
    table: Arc<LinkTable>,
    costs: Costs,
}

const SEND: Directions = Directions {
    send: true,
    recv: false,
};
const RECV: Directions = Directions {
    send: false,
    recv: true,
};

/// The links that `interest` names, each once.
#[inline]
fn wanted(interest: Interest) -> [Option<(usize, Directions)>; 2] {
    match (interest.recv, interest.send) {
        (Some(from), Some(to)) if from == to => [
            Some((
                from,
                Directions {
                    send: true,
                    recv: true,
                },
            )),
            None,
        ],
        (from, to) => [from.map(|from| (from, RECV)), to.map(|to| (to, SEND))],
    }
}

impl Links {
    pub fn new(health: GangHealth, table: Arc<LinkTable>) -> Self {
        let gang = &health.members;
        Self {
            rank: gang.rank,
            ports: (0..gang.size()).map(|_| None).collect(),
            unflushed: Vec::new(),
            failed_flush: None,
            moved: true,
            host: HostRanks::of(gang).map(|ranks| Box::new(Host::new(ranks))),
            costs: Costs::of(gang),
            waiting: Waiting::new(health),
            table,
        }
    }

    /// Tries to finish a short call on the host's segment, with no more than a spin.
    #[inline(always)]
    pub fn try_short(&mut self, call: &mut HostCall<'_>) -> bool {
        self.moved = true;
        match &mut self.host {
            Some(host) => host.try_short(call, &self.table, &mut self.waiting),
            None => false,
        }
    }

    pub fn close(&mut self) {
        self.ports.fill_with(|| None);
        if let Some(mut host) = self.host.take() {
            host.abandon();
        }
    }

    pub fn ports(&mut self) -> impl Iterator<Item = (usize, &mut Port)> {
        let ports = self.ports.iter_mut().enumerate();
        ports.filter_map(|(peer, port)| Some((peer, port.as_mut()?)))
    }

    /// Why the link to `peer` failed with `cause`.
    pub fn explain(&mut self, peer: usize, cause: LinkError) -> String {
        if let Some(error) = self.host.as_ref().and_then(|host| host.failure(peer)) {
            return format!("its shared memory could not be had ({error})");
        }
        self.table
            .explain((Lane::Collectives, peer), self.ports[peer].as_mut(), cause)
    }

    /// The link to `peer`, unless it is still being opened.
    #[inline]
    fn port(&mut self, peer: usize) -> Result<Option<&mut Port>, LinkError> {
        if self.ports[peer].is_none() {
            self.claim(peer)?;
        }
        Ok(self.ports[peer].as_mut())
    }

    #[cold]
    fn claim(&mut self, peer: usize) -> Result<(), LinkError> {
        match self.table.claim(Lane::Collectives, peer) {
            Claim::Opened(port) => self.ports[peer] = Some(port),
            Claim::Opening => {}
            Claim::Failed => return Err(LinkError::Closed),
        }
        Ok(())
    }

    #[cold]
    fn flush(&mut self) -> Result<bool, LinkError> {
        for index in (0..self.unflushed.len()).rev() {
            let peer = self.unflushed[index];
            let flushed = self.ports[peer].as_mut().map_or(Ok(true), Port::try_flush);
            if flushed.inspect_err(|_| self.failed_flush = Some(peer))? {
                self.unflushed.swap_remove(index);
                self.moved = true;
            }
        }
        Ok(self.unflushed.is_empty())
    }

    #[cold]
    fn sleep(&mut self, cx: &mut Context<'_>, interest: Interest) -> Poll<Result<(), LinkError>> {
        self.waiting.arm(cx);
        for index in 0..self.unflushed.len() {
            let peer = self.unflushed[index];
            let directions = Directions {
                send: true,
                recv: interest.recv == Some(peer),
            };
            if self.ports[peer]
                .as_mut()
                .is_some_and(|port| !port.sleep(directions, cx.waker()))
            {
                return Poll::Ready(Ok(()));
            }
        }
        for (peer, directions) in wanted(interest).into_iter().flatten() {
            if self.unflushed.contains(&peer) {
                continue;
            }
            let asleep = match &mut self.ports[peer] {
                Some(port) => port.sleep(directions, cx.waker()),
                None => self.claim(peer).is_ok() && self.ports[peer].is_none(),
            };
            if !asleep {
                return Poll::Ready(Ok(()));
            }
        }
        let peer = interest.recv.or(interest.send);
        self.waiting.sleep(peer.or(self.unflushed.first().copied()))
    }
}

impl Transport for Links {
    #[inline]
    fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    fn size(&self) -> usize {
        self.ports.len()
    }

    #[inline]
    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        let Some(port) = self.port(peer)? else {
            return Ok(0);
        };
        let sent = port.link().try_send(head, body)?;
        if port.capabilities.needs_flush && !self.unflushed.contains(&peer) {
            self.unflushed.push(peer);
        }
        self.moved |= sent > 0;
        Ok(sent)
    }

    #[inline]
    fn peek(&mut self, peer: usize, wanted: usize) -> Result<&[u8], LinkError> {
        self.port(peer)?
            .map_or(Ok(&[]), |port| port.link().peek(wanted))
    }

    #[inline(always)]
    fn consume(&mut self, peer: usize, count: usize) {
        if let Some(port) = &mut self.ports[peer] {
            port.link().consume(count);
            self.moved = true;
        }
    }

    #[inline]
    fn try_recv(&mut self, peer: usize, into: &mut [u8]) -> Result<usize, LinkError> {
        let received = self
            .port(peer)?
            .map_or(Ok(0), |port| port.link().try_recv(into))?;
        self.moved |= received > 0;
        Ok(received)
    }

    #[inline]
    fn try_flush(&mut self) -> Result<bool, LinkError> {
        match self.unflushed.is_empty() {
            true => Ok(true),
            false => self.flush(),
        }
    }

    #[inline]
    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        interest: Interest,
    ) -> Poll<Result<(), LinkError>> {
        if std::mem::take(&mut self.moved) {
            self.waiting.reset();
        }
        let (wanted, ports) = (wanted(interest), &mut self.ports);
        let ready = || {
            wanted.iter().flatten().any(|&(peer, directions)| {
                ports[peer]
                    .as_mut()
                    .is_some_and(|port| port.link().looks_ready(directions))
            })
        };
        if self.waiting.waiter.spin(ready) {
            return Poll::Ready(Ok(()));
        }
        // A link is opened by other threads, which may need this core.
        let open = wanted
            .iter()
            .flatten()
            .all(|&(peer, _)| self.ports[peer].is_some());
        if open && self.waiting.waiter.give_way(cx) {
            return Poll::Pending;
        }
        self.sleep(cx, interest)
    }

    fn topology(&self) -> Topology<'_> {
        self.costs.topology()
    }

    #[inline]
    fn segment_ranks(&self) -> usize {
        self.host.as_ref().map_or(0, |host| host.size())
    }

    #[inline(always)]
    fn poll_segment(
        &mut self,
        cx: &mut Context<'_>,
        call: &mut HostCall<'_>,
    ) -> Poll<Result<(), Error>> {
        let host = self.host.as_mut().ok_or(Error::Poisoned)?;
        self.moved = true;
        host.poll(cx, call, &self.table, &mut self.waiting)
    }
}
