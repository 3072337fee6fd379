//! One rank's transport: as awkward as the trait allows, and strict about how it is used.

use std::task::{Context, Poll};

use rallier_core::{Interest, LinkError, Topology, Transport};

use super::Network;

/// A driver that waits this often without moving a byte is spinning.
const IDLE_WAITS: usize = 10_000;

/// One rank's end of a [`Network`]. Dropping it tells the peers nothing; only `abort` does.
pub struct Endpoint<'a, 'cluster> {
    network: &'a Network<'cluster>,
    rank: usize,
    lent: Vec<u8>,
    /// Whose bytes were lent last, and how many of them may still be consumed.
    consumable: (usize, usize),
    idle_waits: usize,
}

impl<'a, 'cluster> Endpoint<'a, 'cluster> {
    pub(super) fn new(network: &'a Network<'cluster>, rank: usize) -> Self {
        Self {
            network,
            rank,
            lent: Vec::new(),
            consumable: (rank, 0),
            idle_waits: 0,
        }
    }

    fn check_peer(&self, peer: usize) {
        assert!(
            peer < self.size() && peer != self.rank,
            "rank {} has no peer {peer}",
            self.rank
        );
    }
}

impl Transport for Endpoint<'_, '_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.network.cluster.size
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        self.check_peer(peer);
        let count = self
            .network
            .wires
            .borrow_mut()
            .write(self.rank, peer, head, body)?;
        if count > 0 {
            self.idle_waits = 0;
        }
        Ok(count)
    }

    /// Lends bytes at any alignment, and often more than are wanted.
    fn peek(&mut self, peer: usize, wanted: usize) -> Result<&[u8], LinkError> {
        self.check_peer(peer);
        let mut wires = self.network.wires.borrow_mut();
        let (padding, extra) = (wires.random.usize(..8), wires.random.usize(1..64));
        self.lent.clear();
        self.lent.resize(padding, 0);
        wires.peek(peer, self.rank, wanted + extra, &mut self.lent)?;
        self.consumable = (peer, self.lent.len() - padding);
        Ok(&self.lent[padding..])
    }

    fn consume(&mut self, peer: usize, count: usize) {
        let (lender, lent) = self.consumable;
        assert!(
            peer == lender && count <= lent,
            "rank {} consumes what was not lent",
            self.rank
        );
        self.consumable.1 -= count;
        if count > 0 {
            self.idle_waits = 0;
            self.network
                .wires
                .borrow_mut()
                .consume(peer, self.rank, count);
        }
    }

    fn poll_wait(
        &mut self,
        _: &mut Context<'_>,
        interest: Interest,
    ) -> Poll<Result<(), LinkError>> {
        self.idle_waits += 1;
        assert!(
            self.idle_waits < IDLE_WAITS,
            "rank {} spins on {interest:?}",
            self.rank
        );
        assert_ne!(
            interest,
            Interest::default(),
            "rank {} waits for nothing",
            self.rank
        );
        let mut wires = self.network.wires.borrow_mut();
        if self.network.conditions.jitter > 0 && wires.random.u8(..16) == 0 {
            return Poll::Ready(Ok(()));
        }
        wires.wait(self.rank, interest)?;
        Poll::Pending
    }

    fn try_flush(&mut self) -> Result<bool, LinkError> {
        Ok(self.network.wires.borrow_mut().flush(self.rank))
    }

    fn abort(&mut self) {
        self.network.wires.borrow_mut().abort(self.rank);
    }

    fn topology(&self) -> Topology<'_> {
        self.network.cluster.topology()
    }
}
