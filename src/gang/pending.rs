//! The future of a collective call.

use super::engine::{Engine, Real, Runner};
use super::order::Turn;
use super::stall::Complaint;
use super::{Inner, invalid};
use crate::control::{Registration, lock, process};
use crate::job::{Membership, Suspicion};
use crate::{Algorithm, Result};
use rallier_core::fingerprint::Purpose;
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
    run: Run<'a>,
}

impl<'a> Pending<'a> {
    #[inline]
    pub(super) fn new(gang: &'a Inner, call: Call<'a>) -> Self {
        let call = call.reproducible(gang.options.reproducible);
        Self {
            turn: Turn::take(gang, call.name()),
            run: Run::new(call),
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
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.run.call = std::mem::replace(&mut self.run.call, Call::barrier()).algorithm(algorithm);
        self
    }
}

impl Future for Pending<'_> {
    type Output = Result<()>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { turn, run } = self.get_mut();
        let outcome = ready!(run.poll(turn, cx));
        Poll::Ready(turn.finish(outcome))
    }
}

/// One call on its way through the engine.
pub(super) struct Run<'a> {
    call: Call<'a>,
    phase: Phase,
    timeout: Option<Duration>,
    complaint: Option<(Box<Complaint>, Box<Registration>)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    New,
    Guarding,
    Running,
}

impl<'a> Run<'a> {
    #[inline]
    pub fn new(call: Call<'a>) -> Self {
        Self {
            call,
            phase: Phase::New,
            timeout: None,
            complaint: None,
        }
    }

    #[inline]
    pub fn poll(&mut self, turn: &mut Turn<'_>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let (gang, operation) = (turn.gang, turn.operation);
        let membership = &*gang.membership;
        if membership.job.is_some() {
            process::refuse_if_forked(operation)?;
        }
        if turn.is_finished() {
            return Poll::Ready(Err(invalid(
                operation,
                "it was polled again after it had finished",
            )));
        }
        ready!(turn.poll_first(cx))?;
        if self.complaint.is_none() {
            if self.phase == Phase::New && membership.is_alarmed() && self.is_doomed(membership) {
                return Poll::Ready(Err(membership.error(operation)));
            }
            if let outcome @ Poll::Ready(_) = self.drive(gang, operation, cx) {
                return outcome;
            }
        }
        if let Some((complaint, registration)) = &mut self.complaint {
            membership.wakers.register(cx.waker(), registration);
            if complaint.attend(membership) {
                return Poll::Ready(Err(membership.error(operation)));
            }
        }
        // A peer may be held up in its sends before it makes this call.
        if let Ok(mut room) = gang.mailroom.try_lock() {
            room.sweep();
        }
        turn.note_poll();
        Poll::Pending
    }

    #[cold]
    fn is_doomed(&self, gang: &Membership) -> bool {
        let is_root = self.call.root() == Some(gang.rank);
        let receives = match self.call.operation() {
            Operation::Broadcast | Operation::Scatter => !is_root,
            Operation::Reduce | Operation::Gather => is_root,
            _ => true,
        };
        gang.stops_start(receives) || gang.misses_a_member()
    }

    #[inline]
    fn drive(
        &mut self,
        gang: &Inner,
        operation: &'static str,
        cx: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        let Engine { runner, guard } = &mut *lock(&gang.engine);
        let real = match runner {
            Runner::Real(real) => real,
            Runner::Offload(offload) if !offload.takes(&self.call) => &mut offload.host,
            Runner::Offload(offload) => {
                self.phase = Phase::Running;
                match ready!(offload.poll(gang, operation, &mut self.call, cx))? {
                    Ok(()) => return Poll::Ready(Ok(())),
                    Err(error) => self.complain(gang, &mut offload.host, operation, error)?,
                }
                return Poll::Pending;
            }
            Runner::Fake(fake) => {
                fake.run(&mut self.call)
                    .map_err(|problem| invalid(operation, problem))?;
                gang.membership.recorder.complete();
                return Poll::Ready(Ok(()));
            }
        };
        match ready!(self.advance(gang, real, guard, cx)) {
            Ok(()) => Poll::Ready(Ok(())),
            Err(error) => {
                self.complain(gang, real, operation, error)?;
                Poll::Pending
            }
        }
    }

    #[inline]
    fn advance(
        &mut self,
        gang: &Inner,
        real: &mut Real,
        guard: &mut Call<'static>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), CoreError>> {
        if self.phase != Phase::Running {
            if gang.options.monitored && self.call.operation() != Operation::Barrier {
                ready!(self.guard(gang, real, guard, cx))?;
            }
            real.start(gang, &mut self.call, self.timeout)?;
            self.phase = Phase::Running;
        }
        real.poll(gang, &mut self.call, cx)
    }

    #[cold]
    fn guard(
        &mut self,
        gang: &Inner,
        real: &mut Real,
        guard: &mut Call<'static>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), CoreError>> {
        if self.phase == Phase::New {
            self.call.check(real.driver.rank(), real.driver.size())?;
            *guard = Call::barrier().serving(Purpose::MonitoredBarrier, 0);
            real.start(gang, guard, self.timeout)?;
            self.phase = Phase::Guarding;
        }
        real.poll(gang, guard, cx)
    }

    /// Returns the call's error if it is known, and otherwise starts to wait for the first cause.
    #[cold]
    fn complain(
        &mut self,
        gang: &Inner,
        real: &mut Real,
        operation: &'static str,
        error: CoreError,
    ) -> Result<()> {
        let gang = &gang.membership;
        let complaint = match error {
            CoreError::Invalid(problem) => return Err(invalid(operation, problem.to_string())),
            CoreError::Mismatch(mismatch) => {
                let (peer, text, (_, theirs)) = (
                    mismatch.peer(),
                    mismatch.to_string(),
                    mismatch.fingerprints(),
                );
                let (call, theirs) = (gang.recorder.completed(), theirs.encode(0));
                let fallback = gang.clash(gang.rank, peer, &text);
                Complaint::new(
                    Suspicion::Clash {
                        call,
                        peer,
                        theirs,
                        text,
                    },
                    fallback,
                )
            }
            CoreError::Link {
                peer: Some(peer),
                cause,
                ..
            } if cause != LinkError::Aborted => {
                Complaint::lost(gang, peer, real.driver.transport_mut().explain(peer, cause))
            }
            _ => return Err(gang.error(operation)),
        };
        self.complaint = Some((complaint, Box::default()));
        Ok(())
    }
}
