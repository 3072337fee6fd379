//! One call on its way through the engine.

use super::Engine;
use super::rare::Rare;
use super::runner::{Real, Runner, Runners};
use super::turn::{Shape, Turn};
use crate::Result;
use crate::error::invalid;
use crate::health::{FaultReport, GangHealth, Suspicion};
use crate::runtime::{Sleeper, clock};
use crate::sys::{lock, process};
use rallier_core::fingerprint::{Purpose, Signature};
use rallier_core::{Call, Collective, Error as CoreError, LinkError, Operation};
use std::task::{Context, Poll, ready};
use std::time::Duration;

#[derive(Default)]
pub(crate) struct Run {
    phase: Phase,
    pub timeout: Option<Duration>,
    /// The call's signature, if that is known already.
    pub(super) asked: Option<Signature>,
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
    pub(super) fn has_started(&self) -> bool {
        self.phase != Phase::New
    }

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

    /// Starts a call that names no algorithm, if [`Engine::is_pair`], unless anything about it or
    /// the gang is unusual. True if it has finished already; otherwise it is to be polled.
    #[inline(always)]
    pub(super) fn start_pair<const OPERATION: usize>(
        &mut self,
        call: &mut Call<'_>,
        gang: &Engine,
        ticket: u64,
    ) -> bool {
        if !process::is_forked()
            && gang.order.is_serving(ticket)
            && !gang.health.failure.is_alarmed()
            && let Runner::Real(real) = &mut lock(&gang.runners).runner
            && real.driver.is_idle()
            && real.driver.transport().host.is_some()
            && let Some(asked) = self.asked
        {
            if real.start_pair::<OPERATION>(gang, call, asked) {
                return true;
            }
            self.phase = Phase::Running;
        }
        false
    }

    #[cold]
    pub(super) fn check_for_race(
        call: &mut Call<'_>,
        turn: &mut Turn<'_>,
        cx: &Context<'_>,
    ) -> Result<()> {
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
        // The caller may change it between polls.
        real.driver.transport_mut().waiting.timeout = self.timeout.unwrap_or(gang.options.timeout);
        if self.phase != Phase::Running {
            if gang.options.monitored && call.operation() != Operation::Barrier {
                ready!(self.guard(call, gang, real, guard, cx))?;
            }
            real.start(gang, call, self.asked.as_ref())?;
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
            real.start(gang, guard, None)?;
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
