//! The serial transport over noisy wires, on virtual time.

#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use embedded_hal_async::delay::DelayNs;
use embedded_io_async::{ErrorKind, ErrorType, Read, Write};
use rallier_core::serial::{SerialNetwork, SerialOptions, raw::NoopRawMutex};

use crate::Scenario;
use crate::scenario::Ending;
use crate::symbolic::Verdict;

/// The most ranks of a scenario on these wires.
pub const MOST_RANKS: usize = 3;
/// Time goes on by this much at each poll of the boards.
const POLL_TIME: Duration = Duration::from_millis(5);
/// More than a byte takes with the least storage and the most noise.
const SLOWEST_BYTE: Duration = Duration::from_millis(20);

type Network<'s> = SerialNetwork<'s, NoopRawMutex>;

/// A wire each way between every two boards.
pub struct Wires {
    /// One byte in this many is flipped, lost or repeated, or its port reports an error.
    rarity: Cell<u32>,
    random: RefCell<fastrand::Rng>,
    /// By sender, and then by receiver.
    bytes: [[RefCell<VecDeque<u8>>; MOST_RANKS]; MOST_RANKS],
    now: Cell<Duration>,
    damaged: Cell<usize>,
}

impl Wires {
    /// Wires that damage one byte in `rarity`.
    pub fn new(rarity: u32, seed: u64) -> Self {
        Self {
            rarity: Cell::new(rarity),
            random: RefCell::new(fastrand::Rng::with_seed(seed)),
            bytes: Default::default(),
            now: Cell::default(),
            damaged: Cell::new(0),
        }
    }

    /// Runs `scenario` with a serial transport on each board, and judges it.
    pub fn run(&self, scenario: &Scenario) -> Verdict<Vec<Vec<Ending>>> {
        let size = scenario.cluster.size;
        let storage = |_| vec![0; *self.pick(&[14, 100, 512, 3000]) * (size - 1)];
        let mut storage = Vec::from_iter((0..size).map(storage));
        // A rank sees no progress while two others pass a long buffer between them.
        let calls = scenario.program.calls.iter();
        let bytes = calls
            .map(|call| call.count * call.element_size() * size)
            .max();
        let mut options = SerialOptions::default();
        options.timeout += SLOWEST_BYTE * bytes.unwrap_or(0) as u32;
        let mut networks = Vec::new();
        for (rank, storage) in storage.iter_mut().enumerate() {
            let network = Network::new(rank, size, storage, options);
            networks.push(network.map_err(|error| error.to_string())?);
        }
        let transports = networks.iter().flat_map(Network::transport);
        scenario.run_beside(self.serve(&networks), transports, Duration::ZERO)
    }

    fn pick<'a, T>(&self, choices: &'a [T]) -> &'a T {
        &choices[self.random.borrow_mut().usize(..choices.len())]
    }

    fn is_noisy(&self) -> bool {
        let is_noisy = self.random.borrow_mut().u32(..self.rarity.get()) == 0;
        self.damaged.set(self.damaged.get() + usize::from(is_noisy));
        is_noisy
    }

    async fn serve(&self, networks: &[Network<'_>]) {
        let size = networks.len();
        let start = |(rank, network)| Box::pin(self.serve_one(network, rank, size));
        let mut boards = Vec::from_iter(networks.iter().enumerate().map(start));
        poll_fn(|cx| {
            self.now.set(self.now.get() + POLL_TIME);
            for board in &mut boards {
                assert!(board.as_mut().poll(cx).is_pending());
            }
            Poll::Pending
        })
        .await
    }

    async fn serve_one(&self, network: &Network<'_>, rank: usize, size: usize) {
        let port = |line: usize| {
            let peer = line + usize::from(line >= rank);
            [(peer, rank), (rank, peer)].map(|(from, to)| Port(self, &self.bytes[from][to]))
        };
        let port = |line| port(line).into();
        match size {
            1 => network.run::<0>([] as [(Port, Port); 0], self).await,
            2 => network.run([port(0)] as [(Port, Port); 1], self).await,
            _ => network.run([port(0), port(1)], self).await,
        };
    }
}

impl DelayNs for &Wires {
    async fn delay_ns(&mut self, nanos: u32) {
        let end = self.now.get() + Duration::from_nanos(nanos.into());
        poll_fn(|cx| {
            cx.waker().wake_by_ref();
            match self.now.get() >= end {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
    }
}

/// One end of a wire. The boards share a task, so whoever writes wakes the reader by waking itself.
struct Port<'a>(&'a Wires, &'a RefCell<VecDeque<u8>>);

impl ErrorType for Port<'_> {
    type Error = ErrorKind;
}

impl Read for Port<'_> {
    async fn read(&mut self, into: &mut [u8]) -> Result<usize, ErrorKind> {
        poll_fn(|_| {
            let most = into
                .len()
                .min(*self.0.pick(&[3, 20, usize::MAX, usize::MAX]));
            match std::io::Read::read(&mut *self.1.borrow_mut(), &mut into[..most]) {
                Ok(0) | Err(_) => Poll::Pending,
                Ok(_) if self.0.is_noisy() => Poll::Ready(Err(ErrorKind::Other)),
                Ok(count) => Poll::Ready(Ok(count)),
            }
        })
        .await
    }
}

impl Write for Port<'_> {
    async fn write(&mut self, bytes: &[u8]) -> Result<usize, ErrorKind> {
        let Self(wires, wire) = *self;
        let count = bytes.len().min(*wires.pick(&[1, 50, usize::MAX]));
        poll_fn(|cx| {
            cx.waker().wake_by_ref();
            let mut wire = wire.borrow_mut();
            if wire.len() > 256 {
                return Poll::Pending;
            }
            for (at, &byte) in bytes[..count].iter().enumerate() {
                match wires.is_noisy().then(|| wires.pick(&[0, 1, 2, 3, 4])) {
                    None => wire.push_back(byte),
                    Some(0) => wire.push_back(byte ^ 1 << wires.random.borrow_mut().u8(..8)),
                    Some(1) => {}
                    Some(2) => wire.extend([byte; 2]),
                    // Often a whole frame.
                    Some(3) => wire.extend(bytes.iter().chain(&bytes[..=at])),
                    Some(_) => return Poll::Ready(Err(ErrorKind::Other)),
                }
            }
            Poll::Ready(Ok(count))
        })
        .await
    }

    async fn flush(&mut self) -> Result<(), ErrorKind> {
        Ok(())
    }
}
