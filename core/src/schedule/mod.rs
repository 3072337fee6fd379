//! The algorithms, as pure functions from a step's number to the step.
//!
//! A schedule knows no I/O, clock or element type, so it can be checked symbolically and priced.
//! It makes one or more *passes*. Each pass runs the same steps on the next *segment* of the
//! data, which keeps the work in cache and the need for scratch space bounded.
//!
//! Each algorithm's file starts with its cost for one pass. There p is the number of ranks, m
//! the bytes of a rank's largest buffer, a the time of a message and b the time of a byte.
//! The symbolic check in `tests/simulator` reads those tables, and holds each algorithm to them.

mod bruck;
mod circulant;
mod direct;
mod dissemination;
mod doubling;
mod model;
mod naive;
mod own_reduction;
mod pipeline;
mod rank_order;
mod ring;
mod scan;
mod scatter_gather;
mod step;
mod team;
mod tree;
mod two_level;

pub use crate::kernels::Scale;
pub use model::{Plan, Sizes};
pub use step::{Action, Buffer, Outgoing, Source, Span, Step, Work};
pub use team::log2_ceil;
#[cfg(feature = "std")]
pub(crate) use two_level::HostPhase;

use crate::topology::Hosts;
use crate::{Algorithm, Operation};
use team::Team;

macro_rules! sources {
    ($($file:ident)*) => { &[$(include_str!(concat!(stringify!($file), ".rs"))),*] };
}

/// The files that state a cost, for the symbolic check.
pub const SOURCES: &[&str] = sources!(
    bruck circulant direct dissemination doubling naive own_reduction pipeline rank_order ring scan
    scatter_gather tree
);

/// One rank's view of a call, without its data.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Shape<'a> {
    pub operation: Operation,
    pub rank: usize,
    pub size: usize,
    pub root: usize,
    /// The elements of the buffer, or of each block where there are equal blocks.
    pub count: usize,
    pub output_counts: Option<&'a [usize]>,
    pub input_counts: Option<&'a [usize]>,
    /// Whether the output buffer holds the input.
    pub in_place: bool,
    /// How many of the driver's elements make one of the call's: the bytes of what is no number.
    pub unit: usize,
    pub hosts: Option<Hosts<'a>>,
}

/// The steps of one rank in one call.
#[derive(Clone, Copy, Debug)]
pub struct Schedule<'a> {
    shape: Shape<'a>,
    plan: Plan,
    steps_per_pass: usize,
}

impl<'a> Schedule<'a> {
    /// The schedule of a checked `shape`, under a plan that was made for it.
    #[inline]
    pub fn new(shape: Shape<'a>, plan: Plan) -> Self {
        let steps_per_pass = match plan.algorithm {
            _ if shape.operation.is_scan() => scan::steps(&shape, &plan),
            _ if shape.size == 1 => 1,
            _ if shape.operation == Operation::AllReduceWith => own_reduction::steps(&shape, &plan),
            Algorithm::RecursiveDoubling => doubling::steps(shape.size),
            Algorithm::Direct | Algorithm::Pairwise => direct::steps(&shape),
            Algorithm::Naive => naive::steps(&shape),
            Algorithm::BinomialTree => tree::steps(&shape),
            Algorithm::LinearPipeline => pipeline::steps(&shape),
            Algorithm::ScatterGather => scatter_gather::steps(shape.size),
            Algorithm::Ring => ring::steps(&shape),
            Algorithm::Circulant => circulant::steps(&shape, &plan),
            Algorithm::Dissemination => dissemination::steps(shape.size),
            Algorithm::Bruck => bruck::steps(shape.size),
            Algorithm::TwoLevel => two_level::steps(&shape, &plan),
            Algorithm::OneShot | Algorithm::RankOrder => rank_order::steps(&shape, &plan),
        };
        Self {
            shape,
            plan,
            steps_per_pass,
        }
    }

    #[inline]
    pub(crate) fn shape(&self) -> Shape<'a> {
        self.shape
    }

    /// The same schedule, with the hosts of `shape` or without them.
    #[inline]
    pub(crate) fn on<'b>(&self, shape: Shape<'b>) -> Schedule<'b> {
        Schedule {
            shape,
            plan: self.plan,
            steps_per_pass: self.steps_per_pass,
        }
    }

    #[inline]
    pub(crate) fn needs_hosts(&self) -> bool {
        self.plan.algorithm == Algorithm::TwoLevel
    }

    /// The number of steps. Some may be empty.
    #[inline]
    pub fn steps(&self) -> usize {
        self.steps_per_pass * self.plan.passes
    }

    /// The phase within a host that starts at step `index` of a two-level schedule, if one does.
    #[cfg(feature = "std")]
    pub(crate) fn host_phase(&self, index: usize) -> Option<HostPhase> {
        let pass = &Pass {
            shape: &self.shape,
            plan: &self.plan,
            number: index / self.steps_per_pass,
        };
        two_level::host_phase(pass, index % self.steps_per_pass)
    }

    /// Step `index`, below [`steps`](Self::steps).
    #[inline]
    pub fn step(&self, index: usize) -> Step {
        match self.shape.unit {
            1 => self.step_in_elements(index),
            unit => self.step_in_units(index, unit),
        }
    }

    #[inline(never)]
    fn step_in_units(&self, index: usize, unit: usize) -> Step {
        self.step_in_elements(index).in_units_of(unit)
    }

    #[inline]
    fn step_in_elements(&self, index: usize) -> Step {
        let (number, index) = match index < self.steps_per_pass {
            true => (0, index),
            false => (index / self.steps_per_pass, index % self.steps_per_pass),
        };
        let pass = &Pass {
            shape: &self.shape,
            plan: &self.plan,
            number,
        };
        match self.plan.algorithm {
            _ if self.shape.operation.is_scan() => scan::step(pass, index),
            _ if self.shape.size == 1 => Step::copy(pass.input_block(0), pass.output_block(0)),
            _ if self.shape.operation == Operation::AllReduceWith => {
                own_reduction::step(pass, index)
            }
            Algorithm::RecursiveDoubling => doubling::step(&pass.team(), pass.chunk(), index),
            Algorithm::Direct | Algorithm::Pairwise => direct::step(pass, index),
            Algorithm::Naive => naive::step(pass, index),
            Algorithm::BinomialTree => tree::step(pass, index),
            Algorithm::LinearPipeline => pipeline::step(pass, index),
            Algorithm::ScatterGather => scatter_gather::step(pass, index),
            Algorithm::Ring => ring::step(pass, index),
            Algorithm::Circulant => circulant::step(pass, index),
            Algorithm::Dissemination => dissemination::step(pass, index),
            Algorithm::Bruck => bruck::step(pass, index),
            Algorithm::TwoLevel => two_level::step(pass, index),
            Algorithm::OneShot | Algorithm::RankOrder => rank_order::step(pass, index),
        }
    }
}

/// Where the data of one pass lies.
#[derive(Clone, Copy)]
struct Pass<'a> {
    shape: &'a Shape<'a>,
    plan: &'a Plan,
    number: usize,
}

impl<'a> Pass<'a> {
    #[inline]
    fn team(&self) -> Team<'a> {
        Team::everyone(self.shape.rank, self.shape.size, self.shape.root)
    }

    #[inline]
    fn segment_of(&self, span: Span) -> Span {
        span.window(self.number * self.plan.segment, self.plan.segment)
    }

    /// This pass's part of a buffer that has no blocks.
    #[inline]
    fn chunk(&self) -> Span {
        self.segment_of(Span::new(Buffer::Output, 0, self.shape.count))
    }

    /// This pass's part of block `rank`, in a buffer that has one for each rank.
    #[inline]
    fn block(&self, buffer: Buffer, counts: Option<&[usize]>, rank: usize) -> Span {
        self.segment_of(match counts {
            Some(counts) => Span::new(buffer, counts[..rank].iter().sum(), counts[rank]),
            None => Span::new(buffer, rank * self.shape.count, self.shape.count),
        })
    }

    #[inline]
    fn input_block(&self, rank: usize) -> Span {
        let buffer = if self.shape.in_place {
            Buffer::Output
        } else {
            Buffer::Input
        };
        self.block(buffer, self.shape.input_counts, rank)
    }

    #[inline]
    fn output_block(&self, rank: usize) -> Span {
        self.block(Buffer::Output, self.shape.output_counts, rank)
    }

    /// This pass's part of the buffer that holds only this rank's block.
    #[inline]
    fn own_block(&self, buffer: Buffer, counts: Option<&[usize]>) -> Span {
        let Shape {
            rank,
            count,
            in_place,
            ..
        } = *self.shape;
        match in_place {
            true => self.output_block(rank),
            false => self.segment_of(Span::new(buffer, 0, counts.map_or(count, |all| all[rank]))),
        }
    }

    /// What this rank gives to a gather.
    #[inline]
    fn given(&self) -> Span {
        self.own_block(Buffer::Input, self.shape.output_counts)
    }

    /// What this rank gets from a scatter.
    #[inline]
    fn result(&self) -> Span {
        self.own_block(Buffer::Output, self.shape.input_counts)
    }
}

/// Finds the phase in which step `index` lies, and its index there, from the phases' lengths.
#[inline]
fn locate<const N: usize>(mut index: usize, lengths: [usize; N]) -> (usize, usize) {
    for (phase, length) in lengths.into_iter().enumerate() {
        if index < length {
            return (phase, index);
        }
        index -= length;
    }
    (N, index)
}
