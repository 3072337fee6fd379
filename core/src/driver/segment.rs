//! Which calls, and which parts of calls, go through the host's segment in place of the links.

use super::transfer::Transfer;
use super::{Driver, State};
use crate::Operation::{self, *};
use crate::fingerprint::{Fingerprint, Signature};
use crate::host::{HostCall, LEAST_BYTES, MAX_SHORT_RANKS};
use crate::schedule::Shape;
use crate::{Call, Error, Transport};
use core::task::{Context, Poll, ready};

/// Whether all of `call` does. That follows from its signature, so all ranks decide alike.
#[inline(always)]
pub(super) fn takes(transport: &impl Transport, call: &Call<'_>, asked: Signature) -> bool {
    let size = transport.size();
    call.algorithm.is_none()
        && !matches!(call.operation, Scan | ExclusiveScan | AllReduceWith)
        && transport.segment_ranks() == size
        && (size <= MAX_SHORT_RANKS || is_long(call, asked, size))
}

fn is_long(call: &Call<'_>, asked: Signature, size: usize) -> bool {
    let blocks = match (call.operation, asked.kind & Signature::UNEVEN != 0) {
        // No rank knows how long the others' blocks are.
        (AllToAll, true) => return true,
        (Gather | Scatter | AllGather | ReduceScatter | AllToAll, false) => size,
        _ => 1,
    };
    (asked.count as usize).saturating_mul(blocks * call.element_size()) >= LEAST_BYTES
}

impl<T: Transport, S: AsMut<[u8]>> Driver<T, S> {
    /// Whether no call is running, and none has failed.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.state == State::Idle
    }

    /// On an idle driver of two ranks that share a segment, starts a call of `OPERATION` that names
    /// no algorithm. Unless `finish` finishes it at once, it is to be polled as usual.
    ///
    /// Between two ranks, the instructions of a short call take as long as its cache misses. With
    /// no failure or sleep to provide for, most of them fall away.
    #[doc(hidden)]
    #[inline(always)]
    pub fn start_pair<const OPERATION: usize>(
        &mut self,
        call: &mut Call<'_>,
        asked: Signature,
        finish: impl FnOnce(&mut T, &mut HostCall<'_>) -> bool,
    ) -> bool {
        let signature = asked.on_segment();
        // As a copy it can stay in registers.
        let fingerprint = Fingerprint {
            signature,
            ..self.fingerprint
        };
        let mut host_call = HostCall::whole(call, 2, &fingerprint);
        host_call.operation = const { Operation::ALL[OPERATION] };
        let is_finished = finish(&mut self.transport, &mut host_call);
        if is_finished {
            self.fingerprint.advance(signature.digest());
        } else {
            self.fingerprint.signature = signature;
            self.mark_started(call);
        }
        is_finished
    }

    #[inline(never)]
    pub(super) fn advance_on_segment(
        &mut self,
        cx: &mut Context<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<(), Error>> {
        let mut call = HostCall::whole(call, self.transport.size(), &self.fingerprint);
        self.transport.poll_segment(cx, &mut call)
    }
}

impl<T: Transport> Transfer<'_, T> {
    /// Runs the phase of a two-level schedule that starts at this step, if it stays within the host
    /// and is long enough. False if the step is to go over the links.
    #[inline(never)]
    pub(super) fn poll_host_phase(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, Error>> {
        let hosts = self.transport.topology().hosts;
        let shape = self.schedule.shape();
        let schedule = self.schedule.on(Shape { hosts, ..shape });
        let is_long = |len: usize| len << self.memory.shift >= LEAST_BYTES;
        let Some(phase) = (schedule.host_phase(self.progress.step))
            .filter(|phase| is_long(phase.from.len) && self.transport.segment_ranks() > 0)
        else {
            return Poll::Ready(Ok(false));
        };
        // The next host may be waiting for what a link still holds.
        while !super::transfer::flush(self.transport)? {
            ready!(self.poll_flush(cx))?;
        }
        let mut call = self.memory.host_call(&phase, self.fingerprint);
        ready!(self.transport.poll_segment(cx, &mut call))?;
        self.progress.step += phase.steps;
        self.progress.send_step = self.progress.send_step.max(self.progress.step);
        Poll::Ready(Ok(true))
    }
}
