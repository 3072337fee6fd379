//! Runs any schedule over any transport.

#[cfg(feature = "std")]
mod elsewhere;
mod fast_path;
mod memory;
mod planning;
#[cfg(feature = "std")]
mod segment;
pub(crate) mod transfer;

use crate::error::Problem;
use crate::fingerprint::{Fingerprint, Signature, mix};
use crate::schedule::{Plan, Schedule, Shape, Sizes};
use crate::{Algorithm, Call, Collective, Error, Operation, Transport};
use core::task::{Context, Poll, ready};
use memory::Memory;
use planning::{Choices, ShortSteps};
use transfer::{Progress, Transfer};

/// Scratch space of this many bytes is enough for any call that names no algorithm, except a
/// caller's own reduction of elements of more than eight bytes.
pub const MIN_SCRATCH: usize = 16;

/// The [`Collective`] that runs this crate's algorithms over a [`Transport`].
///
/// `S` is scratch space, such as an array or a borrowed slice. Any length from [`MIN_SCRATCH`]
/// works, and more makes fewer passes. It shapes the messages, so every rank must have the same.
pub struct Driver<T, S> {
    transport: T,
    scratch: S,
    state: State,
    /// The call that runs, or the number and history of the next one.
    fingerprint: Fingerprint,
    progress: Progress,
    plan: Plan,
    short_steps: ShortSteps,
    choices: Choices,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    Running,
    Poisoned,
}

impl<T: Transport, S: AsMut<[u8]>> Driver<T, S> {
    /// A driver that has made no call yet.
    pub fn new(transport: T, scratch: S) -> Self {
        Self {
            transport,
            scratch,
            state: State::Idle,
            fingerprint: Fingerprint::default(),
            progress: Progress::default(),
            plan: Plan::NONE,
            short_steps: ShortSteps::default(),
            choices: Choices::new(),
        }
    }

    /// The transport.
    pub fn transport(&self) -> &T {
        &self.transport
    }

    /// The transport. Bytes that are sent or received through it break the order of calls.
    pub fn transport_mut(&mut self) -> &mut T {
        &mut self.transport
    }

    /// The call that runs, or that was polled last.
    #[inline]
    pub fn signature(&self) -> Signature {
        self.fingerprint.signature
    }

    /// [`start`](Collective::start), given the call's [`signature`](Call::signature) for this rank
    /// and size. Where the call is made, the compiler can work out most of that.
    #[inline(always)]
    pub fn start_checked(&mut self, call: &mut Call<'_>, asked: Signature) -> Result<(), Error> {
        self.require_idle()?;
        self.fingerprint.signature = asked;
        self.prepare(call)?;
        self.mark_started(call);
        Ok(())
    }

    #[inline(always)]
    fn mark_started(&mut self, call: &mut Call<'_>) {
        self.state = State::Running;
        call.started = Some(self.fingerprint.sequence);
    }

    #[inline(always)]
    fn require_idle(&mut self) -> Result<(), Error> {
        if self.state != State::Idle {
            // A call that is still running was leaked.
            self.cancel();
            return Err(Error::Poisoned);
        }
        Ok(())
    }

    /// Plans `call`, and adds the plan to the signature that it asks for.
    #[inline(always)]
    fn prepare(&mut self, call: &Call<'_>) -> Result<(), Error> {
        #[cfg(feature = "std")]
        if segment::takes(&self.transport, call, self.signature()) {
            self.fingerprint.signature = self.signature().on_segment();
            return Ok(());
        }
        self.plan_on_links(call)
    }

    #[inline(never)]
    fn plan_on_links(&mut self, call: &Call<'_>) -> Result<(), Error> {
        let asked = self.signature();
        let kind = asked.kind & !Signature::ALGORITHM;
        self.short_steps.clear();
        self.progress.restart();
        let (transport, scratch) = (&self.transport, self.scratch.as_mut().len());
        let choose = |count| {
            choose(
                call,
                transport,
                Signature {
                    count: count as u64,
                    ..asked
                },
                scratch,
            )
        };
        let plan = self.choices.plan(asked, call.element_size(), choose)?;
        if plan.may_be_short() {
            let schedule = Schedule::new(shape(call, transport, asked.count as usize), plan);
            let shift = call.data_type.size().trailing_zeros();
            self.short_steps.fill(&schedule, shift);
        }
        self.plan = plan;
        let segment = if plan.passes > 1 { plan.segment } else { 0 };
        self.fingerprint.signature = Signature {
            kind: kind | (plan.algorithm as u32) << Signature::ALGORITHM_SHIFT,
            detail: match (segment as u64) << 1 | u64::from(plan.long) {
                0 => asked.detail,
                layout => mix(asked.detail, layout),
            },
            ..asked
        };
        Ok(())
    }

    #[inline(always)]
    fn advance(&mut self, cx: &mut Context<'_>, call: &mut Call<'_>) -> Poll<Result<(), Error>> {
        #[cfg(feature = "std")]
        if self.fingerprint.signature.is_on_segment() {
            return self.advance_on_segment(cx, call);
        }
        self.advance_on_links(cx, call)
    }

    #[inline(never)]
    fn advance_on_links(
        &mut self,
        cx: &mut Context<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<(), Error>> {
        let steps = self.short_steps.get();
        if !steps.is_empty() && self.progress.may_take_fast_path() {
            let memory = Memory::new(call, self.scratch.as_mut(), self.transport.size(), false);
            let (transport, progress) = (&mut self.transport, &mut self.progress);
            if ready!(fast_path::run(
                transport,
                memory,
                steps,
                &self.fingerprint,
                progress,
                cx
            ))? {
                return Poll::Ready(Ok(()));
            }
        }
        self.transfer(cx, call)
    }

    #[inline(never)]
    fn transfer(&mut self, cx: &mut Context<'_>, call: &mut Call<'_>) -> Poll<Result<(), Error>> {
        let (count, plan) = (self.fingerprint.signature.count, self.plan);
        let shape = shape(call, &self.transport, count as usize);
        // The hosts are borrowed from the transport, so each step that needs them asks again.
        let schedule = match plan.algorithm {
            Algorithm::TwoLevel => {
                let hosts = self.transport.topology().hosts;
                Schedule::new(Shape { hosts, ..shape }, plan).on(shape)
            }
            _ => Schedule::new(shape, plan),
        };
        // What is passed on, or was just read, is better kept in the cache.
        let lends_in_place = self.transport.topology().lends_in_place;
        let streamed = crate::outgrows_cache(call.output.len())
            && lends_in_place
            && !matches!(
                call.operation,
                Operation::AllReduce | Operation::AllReduceWith
            )
            && (shape.size == 2
                || matches!(
                    plan.algorithm,
                    Algorithm::Naive | Algorithm::Direct | Algorithm::Pairwise
                ));
        Transfer {
            transport: &mut self.transport,
            memory: Memory::new(call, self.scratch.as_mut(), shape.size, streamed),
            schedule,
            fingerprint: &self.fingerprint,
            progress: &mut self.progress,
            lends_in_place,
        }
        .poll(cx)
    }
}

#[cold]
fn choose(
    call: &Call<'_>,
    transport: &impl Transport,
    asked: Signature,
    scratch: usize,
) -> Result<Plan, Error> {
    let topology = transport.topology();
    let shape = Shape {
        hosts: topology.hosts,
        ..shape(call, transport, asked.count as usize)
    };
    let sizes = Sizes {
        element: call.element_size(),
        wide: call.kernel.map_or(1, |kernel| kernel.wide_size()),
        scratch,
    };
    let in_rank_order = asked.kind & Signature::IN_RANK_ORDER != 0;
    Plan::choose(&shape, sizes, &topology, call.algorithm, in_rank_order)
}

#[inline]
fn shape<'a>(call: &Call<'a>, transport: &impl Transport, count: usize) -> Shape<'a> {
    Shape {
        operation: call.operation,
        rank: transport.rank(),
        size: transport.size(),
        root: call.root,
        count,
        output_counts: call.output_counts,
        input_counts: call.input_counts,
        in_place: call.in_place,
        unit: call.unit as usize,
        hosts: None,
    }
}

impl<T: Transport, S: AsMut<[u8]>> Collective for Driver<T, S> {
    fn rank(&self) -> usize {
        self.transport.rank()
    }

    fn size(&self) -> usize {
        self.transport.size()
    }

    fn start(&mut self, call: &mut Call<'_>) -> Result<(), Error> {
        self.require_idle()?;
        self.start_checked(call, call.signature(self.rank(), self.size())?)
    }

    #[inline(always)]
    fn poll_call(&mut self, cx: &mut Context<'_>, call: &mut Call<'_>) -> Poll<Result<(), Error>> {
        if self.state == State::Poisoned {
            return Poll::Ready(Err(Error::Poisoned));
        }
        if self.state == State::Idle || call.started != Some(self.fingerprint.sequence) {
            return Poll::Ready(Err(Problem::NotStarted.into()));
        }
        if let Err(error) = ready!(self.advance(cx, call)) {
            self.cancel();
            return Poll::Ready(Err(error));
        }
        self.fingerprint.advance(self.signature().digest());
        self.state = State::Idle;
        Poll::Ready(Ok(()))
    }

    fn cancel(&mut self) {
        if self.state == State::Running {
            self.state = State::Poisoned;
            self.transport.abort();
        }
    }
}
