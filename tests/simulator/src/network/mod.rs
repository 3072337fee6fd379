//! Simulated links and an executor on virtual time. The same inputs give the same run.

mod endpoint;
mod wires;

use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

pub use self::endpoint::Endpoint;
use self::wires::Wires;
use crate::Cluster;

/// How the links behave. Times are in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The most bytes that a stream holds.
    pub capacity: usize,
    /// The most bytes that one write or read moves. Below `usize::MAX`, each moves a random part.
    pub split: usize,
    /// Arrivals and wake-ups are late by up to this much, at random.
    pub jitter: u64,
    /// Whether written bytes stay with their sender until it flushes.
    pub buffered: bool,
    /// Whether writes take the time that the [`Cluster`] gives them.
    pub timed: bool,
    /// The time at which the run is cut short.
    pub deadline: u64,
    /// What goes wrong, once this many bytes have been written.
    pub fault: Option<(Fault, usize)>,
    /// Decides all that is random.
    pub seed: u64,
}

impl Conditions {
    /// Links that take their stated time and do nothing else.
    pub const IDEAL: Self = Self {
        capacity: usize::MAX,
        split: usize::MAX,
        jitter: 0,
        buffered: false,
        timed: true,
        deadline: u64::MAX,
        fault: None,
        seed: 0,
    };
}

/// Something that goes wrong during a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The link between two ranks fails, and loses what it holds.
    Cut(usize, usize),
    /// A rank's task is dropped.
    Dropped(usize),
    /// A rank is never polled again, and its links stay open.
    Frozen(usize),
}

/// How a run went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// When the last rank finished, or `None` if the deadline came first.
    pub time: Option<u64>,
    /// How often all waited on each other, so that one rank's transport had to give up.
    pub timeouts: usize,
    /// The bytes that were written and never read.
    pub unread: usize,
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// One rank's program.
pub type Task<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// The links between the ranks of a cluster.
pub struct Network<'a> {
    cluster: &'a Cluster,
    conditions: Conditions,
    wires: RefCell<Wires<'a>>,
}

impl<'a> Network<'a> {
    /// Links that have carried nothing yet.
    pub fn new(cluster: &'a Cluster, conditions: Conditions) -> Self {
        Self {
            cluster,
            conditions,
            wires: RefCell::new(Wires::new(cluster, conditions)),
        }
    }

    /// Runs `program` for every rank. A rank is polled only when what it waits for has happened,
    /// so waiting for the wrong thing shows as a timeout.
    pub fn run<'b>(&'b self, program: impl Fn(Endpoint<'b, 'a>) -> Task<'b>) -> Run {
        let start = |rank| Some(program(Endpoint::new(self, rank)));
        let mut tasks: Vec<_> = (0..self.cluster.size).map(start).collect();
        let woken = Arc::new(Woken(AtomicBool::new(false)));
        let waker = Waker::from(woken.clone());
        let (mut timeouts, mut frozen) = (0, Vec::new());
        loop {
            let next = self.wires.borrow_mut().next_due();
            let Some(rank) = next else {
                let waiting: Vec<_> = (0..tasks.len())
                    .filter(|&rank| tasks[rank].is_some())
                    .collect();
                if waiting.is_empty() {
                    break;
                }
                self.wires.borrow_mut().time_out_one_of(&waiting);
                timeouts += 1;
                continue;
            };
            if self.wires.borrow().now > self.conditions.deadline {
                break;
            }
            let Some(task) = &mut tasks[rank] else {
                continue;
            };
            let finished = task
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_ready();
            let fault = self.wires.borrow().fault();
            if finished || fault == Some(Fault::Dropped(rank)) {
                tasks[rank] = None;
            } else if fault == Some(Fault::Frozen(rank)) {
                frozen.push(tasks[rank].take());
            }
            if woken.0.swap(false, Ordering::Relaxed) {
                self.wires.borrow_mut().wake(rank, 0);
            }
        }
        let (now, unread) = (self.wires.borrow().now, self.wires.borrow().unread());
        Run {
            time: Some(now).filter(|&now| now <= self.conditions.deadline),
            timeouts,
            unread,
        }
    }
}
