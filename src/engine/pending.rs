//! The future of a collective call.

use super::Engine;
use super::run::Run;
use super::turn::{Shape, Turn};
use crate::{Algorithm, Result};
use rallier_core::{Call, Operation};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

/// A collective call. It has its place in the gang's order already, and moves while it is polled.
///
/// Dropping it unfinished fails the gang on every member, and leaves its buffers unspecified. So does
/// giving it a label, an algorithm or an element type once it has started.
#[must_use = "dropping an unfinished collective fails the gang"]
pub struct Pending<'a> {
    turn: Turn<'a>,
    call: Call<'a>,
    run: Run,
    /// Chosen where the call is made, since the compiler knows its operation there.
    poll: fn(&mut Self, &mut Context<'_>) -> Poll<Result<()>>,
}

impl<'a> Pending<'a> {
    #[inline(always)]
    pub(crate) fn new(gang: &'a Engine, call: Call<'a>) -> Self {
        use Operation::*;
        let call = call.reproducible(gang.options.reproducible);
        let poll = match call.operation() {
            _ if !gang.is_pair => Self::poll_any,
            AllReduce => Self::poll_pair::<{ AllReduce as usize }>,
            Broadcast => Self::poll_pair::<{ Broadcast as usize }>,
            AllGather => Self::poll_pair::<{ AllGather as usize }>,
            ReduceScatter => Self::poll_pair::<{ ReduceScatter as usize }>,
            AllToAll => Self::poll_pair::<{ AllToAll as usize }>,
            _ => Self::poll_any,
        };
        let mut run = Run::default();
        run.asked = call.valid_signature(gang.rank(), gang.size());
        Self {
            turn: Turn::take(gang, call.name()),
            call,
            run,
            poll,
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
        self.poll = Self::poll_any;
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
        let gang = self.turn.gang;
        if self.run.has_started() {
            gang.refuse_late_option(self.turn.operation);
            return self;
        }
        self.call = change(std::mem::replace(&mut self.call, Call::barrier()));
        self.run.asked = self.call.valid_signature(gang.rank(), gang.size());
        self
    }

    #[inline(never)]
    fn poll_any(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let outcome = ready!(self.run.poll(&mut self.call, &mut self.turn, cx));
        Poll::Ready(self.turn.finish(outcome))
    }

    /// The first poll of a call between two ranks on one host.
    fn poll_pair<const OPERATION: usize>(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let (gang, ticket) = (self.turn.gang, self.turn.place.ticket);
        if !(self.run).start_pair::<OPERATION>(&mut self.call, gang, ticket) {
            self.poll = Self::poll_any;
            return self.poll_any(cx);
        }
        if gang.order.has_later(ticket) {
            return Poll::Ready(self.finish_before_others(cx));
        }
        // It has never waited, so no more of `Turn::finish` is needed.
        self.turn.place.is_open = false;
        gang.order.serve(ticket + 1);
        Poll::Ready(Ok(()))
    }

    /// A call that never had to wait has raced too, if one was made behind it meanwhile.
    #[cold]
    fn finish_before_others(&mut self, cx: &Context<'_>) -> Result<()> {
        let outcome = Run::check_for_race(&mut self.call, &mut self.turn, cx);
        self.turn.finish(outcome)
    }
}

impl Future for Pending<'_> {
    type Output = Result<()>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        (self.poll)(self.get_mut(), cx)
    }
}
