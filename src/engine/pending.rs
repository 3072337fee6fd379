//! The future of a collective call.

use super::Engine;
use super::rare::Rare;
use super::runner::{Real, Runner, Runners};
use super::turn::{Shape, Turn};
use crate::error::invalid;
use crate::health::{FaultReport, GangHealth, Suspicion};
use crate::runtime::{Sleeper, clock};
use crate::sys::{lock, process};
use crate::{Algorithm, Result};
use rallier_core::fingerprint::{Purpose, Signature};
use rallier_core::{Call, Collective, Error as CoreError, LinkError, Operation};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

/// A collective call. It has its place in the gang's order already, and moves while it is polled.
///
/// Dropping it unfinished fails the gang on every member, and leaves its buffers unspecified.
#[must_use = "dropping an unfinished collective fails the gang"]
pub struct Pending<'a> {
    turn: Turn<'a>,
    call: Call<'a>,
    run: Run,
}

impl<'a> Pending<'a> {
    #[inline(always)]
    pub(crate) fn new(gang: &'a Engine, call: Call<'a>) -> Self {
        let call = call.reproducible(gang.options.reproducible);
        let run = Run {
            asked: call.signature(gang.rank(), gang.size()).ok(),
            ..Run::default()
        };
        Self {
            turn: Turn::take(gang, call.name()),
            call,
            run,
        }
    }

    /// Gives this call another timeout than the gang's.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.run.timeout = Some(timeout);
        self
    }

    /// Runs the call with `algorithm`, instead of the one that the cost model would choose. Every
    /// member must name the same, before the call is first polled.
    ///
    /// A reproducible reduction and an integer mean run in rank order whatever is named.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        self.changed(|call| call.algorithm(algorithm))
    }

    /// Puts the program's own number for this call, such as a bucket's, into its fingerprint.
    /// Every member must give the same, before the call is first polled. Ranks that make labelled
    /// calls in different orders get a mismatch, however alike the calls are otherwise.
    pub fn label(mut self, label: u64) -> Self {
        self.turn.place.shape = Shape::Unique;
        self.changed(|call| call.label(label))
    }

    /// Says that the buffers' numbers stand for elements of another type, such as `"bool"` or
    /// `"float8_e4m3fn"`. Every member must name the same, before the call is first polled.
    pub fn element_type(self, name: &str) -> Self {
        self.changed(|call| call.element_type(name))
    }

    /// Leaves looking for races to a [`RaceWatch`](super::RaceWatch).
    pub(crate) fn watched(mut self) -> Self {
        self.turn.place.shape = Shape::Unique;
        self
    }

    /// Lets the peers on this host write into the output, wherever that lies in a
    /// [`SharedBuffer`](crate::SharedBuffer). It is for bindings, whose buffers have no owner in
    /// Rust; programs use [`Gang::shared`](crate::Gang::shared).
    ///
    /// # Safety
    ///
    /// If this future is leaked unfinished, the output must never be used again.
    #[allow(unsafe_code)]
    #[inline]
    pub unsafe fn lend(mut self) -> Self {
        // SAFETY: finishing or dropping the turn ends the loan, and the caller answers for a leak.
        unsafe { self.call.lend() };
        self
    }

    fn changed(mut self, change: impl FnOnce(Call<'a>) -> Call<'a>) -> Self {
        self.run.asked = None;
        self.call = change(std::mem::replace(&mut self.call, Call::barrier()));
        self
    }
}

impl Future for Pending<'_> {
    type Output = Result<()>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { turn, call, run } = self.get_mut();
        let outcome = ready!(run.poll(call, turn, cx));
        Poll::Ready(turn.finish(outcome))
    }
}

/// One call on its way through the engine.
#[derive(Default)]
pub(crate) struct Run {
    phase: Phase,
    pub timeout: Option<Duration>,
    /// The call's signature, if that is known already.
    asked: Option<Signature>,
    fault: Rare<(Box<FaultReport>, Sleeper)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    New,
    Guarding,
    Running,
}

impl Run {
    #[inline]
    pub fn poll(
        &mut self,
        call: &mut Call<'_>,
        turn: &mut Turn<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        let outcome = self.poll_in_turn(call, turn, cx);
        // A call that never had to wait has raced too, if one was made behind it meanwhile.
        if outcome.is_pending()
            || matches!(outcome, Poll::Ready(Ok(())))
                && turn.gang.order.has_later(turn.place.ticket)
        {
            Self::check_for_race(call, turn, cx)?;
        }
        outcome
    }

    #[cold]
    fn check_for_race(call: &mut Call<'_>, turn: &mut Turn<'_>, cx: &Context<'_>) -> Result<()> {
        if turn.place.shape == Shape::Unknown {
            let (output, input) = call.buffers();
            let is_empty = output.is_empty() && input.is_none_or(<[u8]>::is_empty);
            turn.place.shape = match call.signature(turn.gang.rank(), turn.gang.size()) {
                Ok(signature) if !is_empty => Shape::Digest(signature.digest()),
                _ => Shape::Unique,
            };
        }
        turn.check_for_race(cx)
    }

    #[inline]
    fn poll_in_turn(
        &mut self,
        call: &mut Call<'_>,
        turn: &mut Turn<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        let (gang, operation) = (turn.gang, turn.operation);
        let health = &gang.health;
        if health.has_peers() {
            process::refuse_if_forked(operation)?;
        }
        if turn.is_finished() {
            return Poll::Ready(Err(invalid(
                operation,
                "it was polled again after it had finished",
            )));
        }
        ready!(turn.poll_first(cx))?;
        if self.fault.is_none() {
            if self.phase == Phase::New
                && health.failure.is_alarmed()
                && Self::is_doomed(call, health)
            {
                return Poll::Ready(Err(health.error(operation)));
            }
            if let outcome @ Poll::Ready(_) = self.drive(call, gang, operation, cx) {
                return outcome;
            }
        }
        if let Some((fault, sleeper)) = self.fault.as_deref_mut() {
            sleeper.arm(&health.failure.news, clock::TICK, cx);
            if fault.check(health) {
                return Poll::Ready(Err(health.error(operation)));
            }
        }
        turn.note_poll();
        Poll::Pending
    }

    #[cold]
    fn is_doomed(call: &Call<'_>, gang: &GangHealth) -> bool {
        let is_root = call.root() == Some(gang.members.rank);
        let receives = match call.operation() {
            Operation::Broadcast | Operation::Scatter => !is_root,
            Operation::Reduce | Operation::Gather => is_root,
            Operation::Scan | Operation::ExclusiveScan => gang.members.rank > 0,
            _ => true,
        };
        gang.failure.stops_start(receives) || gang.misses_a_member()
    }

    #[inline]
    fn drive(
        &mut self,
        call: &mut Call<'_>,
        gang: &Engine,
        operation: &'static str,
        cx: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        let Runners { runner, guard } = &mut *lock(&gang.runners);
        let real = match runner {
            Runner::Real(real) => real,
            Runner::Offload(offload) if !offload.takes(call) => &mut offload.host,
            Runner::Offload(offload) => {
                self.phase = Phase::Running;
                match ready!(offload.poll(gang, operation, call, self.timeout, cx))? {
                    Ok(()) => return Poll::Ready(Ok(())),
                    Err(error) => self.report_fault(gang, &mut offload.host, operation, error)?,
                }
                return Poll::Pending;
            }
            Runner::Fake(fake) => {
                fake.run(call)
                    .map_err(|problem| invalid(operation, problem))?;
                gang.health.recorder.complete();
                return Poll::Ready(Ok(()));
            }
        };
        match ready!(self.advance(call, gang, real, guard, cx)) {
            Ok(()) => Poll::Ready(Ok(())),
            Err(error) => {
                self.report_fault(gang, real, operation, *error)?;
                Poll::Pending
            }
        }
    }

    #[inline]
    fn advance(
        &mut self,
        call: &mut Call<'_>,
        gang: &Engine,
        real: &mut Real,
        guard: &mut Call<'static>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Box<CoreError>>> {
        if self.phase != Phase::Running {
            if gang.options.monitored && call.operation() != Operation::Barrier {
                ready!(self.guard(call, gang, real, guard, cx))?;
            }
            real.start(gang, call, self.asked.as_ref(), self.timeout)?;
            self.phase = Phase::Running;
        }
        real.poll(gang, call, cx)
    }

    #[cold]
    fn guard(
        &mut self,
        call: &mut Call<'_>,
        gang: &Engine,
        real: &mut Real,
        guard: &mut Call<'static>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Box<CoreError>>> {
        if self.phase == Phase::New {
            call.check(real.driver.rank(), real.driver.size())?;
            *guard = Call::barrier().serving(Purpose::MonitoredBarrier, 0);
            real.start(gang, guard, None, self.timeout)?;
            self.phase = Phase::Guarding;
        }
        real.poll(gang, guard, cx)
    }

    /// Returns the call's error if it is known, and otherwise starts to wait for the first cause.
    #[cold]
    fn report_fault(
        &mut self,
        gang: &Engine,
        real: &mut Real,
        operation: &'static str,
        error: CoreError,
    ) -> Result<()> {
        let gang = &gang.health;
        let fault = match error {
            CoreError::Invalid(problem) => return Err(invalid(operation, problem.to_string())),
            CoreError::Mismatch(mismatch) => {
                let (peer, text, (_, theirs)) = (
                    mismatch.peer(),
                    mismatch.to_string(),
                    mismatch.fingerprints(),
                );
                let (call, theirs) = (gang.recorder.completed(), theirs.encode(0));
                let fallback = gang.members.clash(gang.members.rank, peer, &text);
                FaultReport::new(
                    Suspicion::Clash {
                        call,
                        peer,
                        theirs,
                        text,
                    },
                    fallback,
                )
            }
            CoreError::Link { peer, cause, .. }
                if cause != LinkError::Aborted
                    && let Some(peer) = peer.or(real.driver.transport().failed_flush) =>
            {
                FaultReport::lost(gang, peer, real.driver.transport_mut().explain(peer, cause))
            }
            _ => return Err(gang.error(operation)),
        };
        *self.fault = Some(Box::new((fault, Sleeper::default())));
        Ok(())
    }
}
