//! Runs a scenario over transports that are not the simulator's, and adds its trouble to them.

use std::cell::{Cell, RefCell};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rallier_core::{Interest, LinkError, Topology, Transport};

use super::{Ending, Scenario};
use crate::network::Fault;
use crate::symbolic::{Verdict, ensure};

/// Transports that move no byte for this long are stuck, however often they wake their tasks.
const LIMIT: Duration = Duration::from_secs(20);
/// Ranks may well wait for ever in a scenario with trouble, and an early error is no fault there.
const PATIENCE_IN_TROUBLE: Duration = Duration::from_millis(1);

impl Scenario {
    /// Runs the scenario on this thread over `transports`, one for each rank in order, and judges it.
    ///
    /// A rank is polled only when it is woken. If none is for `patience`, they wait on each other: give
    /// zero, unless wake-ups come from another thread.
    pub fn run_over(
        &self,
        transports: impl IntoIterator<Item: Transport>,
        patience: Duration,
    ) -> Verdict<Vec<Vec<Ending>>> {
        self.run_beside(std::future::pending::<()>(), transports, patience)
    }

    /// [`run_over`](Self::run_over), for transports that need `background` to be polled.
    pub fn run_beside(
        &self,
        background: impl Future,
        transports: impl IntoIterator<Item: Transport>,
        patience: Duration,
    ) -> Verdict<Vec<Vec<Ending>>> {
        let (size, transports) = (self.cluster.size, Vec::from_iter(transports));
        let places = Vec::from_iter(transports.iter().map(|each| (each.rank(), each.size())));
        ensure!(
            places
                .iter()
                .copied()
                .eq((0..size).map(|rank| (rank, size))),
            "the scenario needs ranks 0 to {} of {size}, not {places:?}",
            size - 1
        );
        let shared = Shared {
            scenario: self,
            sent: Cell::new(0),
            moved_at: Cell::new(Instant::now()),
            gives_up: Cell::new(false),
        };
        let endings = vec![RefCell::new(Vec::new()); size];
        let start = |(inner, endings)| {
            let shared = &shared;
            Some(Box::pin(self.play(Troubled { inner, shared }, endings)))
        };
        let ranks = transports.into_iter().zip(&endings).map(start).collect();
        let has_stalled = shared.run(ranks, pin!(background), patience);
        let endings: Vec<_> = endings.into_iter().map(RefCell::into_inner).collect();
        ensure!(
            !has_stalled || self.is_troubled(),
            "the ranks wait on each other, or a wake-up was lost: {endings:?}"
        );
        self.judge(&endings).map(|()| endings)
    }
}

/// What the ranks of a run have in common.
struct Shared<'a> {
    scenario: &'a Scenario,
    sent: Cell<usize>,
    moved_at: Cell<Instant>,
    gives_up: Cell<bool>,
}

impl Shared<'_> {
    fn fault(&self) -> Option<Fault> {
        let (fault, after) = self.scenario.conditions.fault?;
        (self.sent.get() >= after).then_some(fault)
    }

    fn is_stuck(&self) -> bool {
        self.moved_at.get().elapsed() > LIMIT
    }

    /// Polls the ranks until each has finished or met its fault. Says whether they had to give up.
    fn run<F: Future>(
        &self,
        mut ranks: Vec<Option<Pin<Box<F>>>>,
        background: Pin<&mut impl Future>,
        patience: Duration,
    ) -> bool {
        let patience = match self.scenario.is_troubled() {
            true => patience.min(PATIENCE_IN_TROUBLE),
            false => patience,
        };
        let woken = |_| Arc::new(Woken(AtomicBool::new(true), thread::current()));
        // The last is the background's.
        let woken = Vec::from_iter((0..=ranks.len()).map(woken));
        let mut random = fastrand::Rng::with_seed(self.scenario.conditions.seed);
        let (mut background, mut frozen, mut idle_since) = (Some(background), Vec::new(), None);
        while ranks.iter().any(Option::is_some) {
            let due = Vec::from_iter((0..woken.len()).filter(|&task| woken[task].0.load(SeqCst)));
            let Some(task) = random.choice(due) else {
                let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
                match patience.checked_sub(idle) {
                    Some(left) => thread::park_timeout(left),
                    None => self.give_up(&woken),
                }
                continue;
            };
            if !self.gives_up.get() && self.is_stuck() {
                self.give_up(&woken);
            }
            idle_since = None;
            woken[task].0.store(false, SeqCst);
            let waker = Waker::from(woken[task].clone());
            let cx = &mut Context::from_waker(&waker);
            let Some(rank) = ranks.get_mut(task) else {
                background.take_if(|it| it.as_mut().poll(cx).is_ready());
                continue;
            };
            rank.take_if(|it| it.as_mut().poll(cx).is_ready());
            match self.fault() {
                Some(Fault::Dropped(victim)) => ranks[victim] = None,
                Some(Fault::Frozen(victim)) => frozen.extend(ranks[victim].take()),
                _ => {}
            }
        }
        self.gives_up.get()
    }

    fn give_up(&self, woken: &[Arc<Woken>]) {
        self.gives_up.set(true);
        woken.iter().for_each(Wake::wake_by_ref);
    }
}

struct Woken(AtomicBool, Thread);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
        self.1.unpark();
    }
}

/// A transport with the scenario's topology, split writes and cut link.
struct Troubled<'a, T> {
    inner: T,
    shared: &'a Shared<'a>,
}

impl<T: Transport> Troubled<'_, T> {
    fn check(&self, peer: usize) -> Result<(), LinkError> {
        let cuts = [Fault::Cut(self.rank(), peer), Fault::Cut(peer, self.rank())];
        match self.shared.fault() {
            Some(fault) if cuts.contains(&fault) => Err(LinkError::Closed),
            _ => Ok(()),
        }
    }

    fn note(&self, moved: usize) -> usize {
        if moved > 0 {
            self.shared.moved_at.set(Instant::now());
        }
        moved
    }
}

impl<T: Transport> Transport for Troubled<'_, T> {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        self.check(peer)?;
        let most = self.shared.scenario.conditions.split;
        let head = &head[..head.len().min(most)];
        let body = &body[..body.len().min(most - head.len())];
        let count = self.inner.try_send(peer, head, body)?;
        assert!(
            count <= head.len() + body.len(),
            "it took more than it was given"
        );
        self.shared.sent.set(self.shared.sent.get() + count);
        Ok(self.note(count))
    }

    fn peek(&mut self, peer: usize, wanted: usize) -> Result<&[u8], LinkError> {
        self.check(peer)?;
        self.inner.peek(peer, wanted)
    }

    fn consume(&mut self, peer: usize, count: usize) {
        self.inner.consume(peer, self.note(count));
    }

    fn try_recv(&mut self, peer: usize, into: &mut [u8]) -> Result<usize, LinkError> {
        self.check(peer)?;
        let count = self.inner.try_recv(peer, into)?;
        Ok(self.note(count))
    }

    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        interest: Interest,
    ) -> Poll<Result<(), LinkError>> {
        if self.shared.is_stuck() {
            self.shared.gives_up.set(true);
        }
        match self.shared.gives_up.get() {
            true => Poll::Ready(Err(LinkError::Aborted)),
            false => self.inner.poll_wait(cx, interest),
        }
    }

    fn try_flush(&mut self) -> Result<bool, LinkError> {
        self.inner.try_flush()
    }

    fn abort(&mut self) {
        self.inner.abort();
    }

    fn topology(&self) -> Topology<'_> {
        self.shared.scenario.cluster.topology()
    }
}
