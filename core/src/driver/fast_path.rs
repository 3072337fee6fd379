//! The straight line through a short call, whose messages go and come whole.

use super::memory::Memory;
use super::transfer::{Progress, check, flush, lost, poll_transport};
use crate::fingerprint::{Fingerprint, HEADER_BYTES};
use crate::schedule::{Source, Step};
use crate::{Error, Interest, Transport};
use core::task::{Context, Poll, ready};

/// Runs `steps`, from where `progress` stands. False at the first message that is split: then
/// `progress` says where a [`Transfer`](super::transfer::Transfer) must go on.
#[inline(always)]
pub(super) fn run(
    transport: &mut impl Transport,
    mut memory: Memory<'_>,
    steps: &[Step],
    fingerprint: &Fingerprint,
    progress: &mut Progress,
    cx: &mut Context<'_>,
) -> Poll<Result<bool, Error>> {
    while let Some(step) = steps.get(progress.step) {
        while let Some(Step { send, .. }) = steps.get(progress.send_step) {
            if let Some(send) = send {
                if send.lead < progress.send_step - progress.step {
                    break;
                }
                let payload = memory.read(send.from);
                let header = fingerprint.encode(payload.len());
                let taken = transport
                    .try_send(send.to, &header, payload)
                    .map_err(lost(send.to))?;
                if taken < HEADER_BYTES + payload.len() {
                    progress.sent = taken;
                    return Poll::Ready(Ok(false));
                }
            }
            progress.send_step += 1;
        }
        match step.work.as_ref().map(|work| (work, work.source)) {
            None => {}
            Some((work, Source::Local(_))) if work.into.len == 0 => {}
            Some((work, Source::Local(from))) => memory.work_locally(work, from, 0, work.into.len),
            Some((work, Source::Peer(peer))) => loop {
                let bytes = work.into.len << memory.shift;
                let arrived = transport
                    .peek(peer, HEADER_BYTES + bytes)
                    .map_err(lost(peer))?;
                if let Some((header, rest)) = arrived.split_first_chunk()
                    && let Some(payload) = rest.get(..bytes)
                {
                    check(peer, fingerprint.encode(bytes), *header)?;
                    if bytes > 0 {
                        memory.land(work, 0, payload);
                    }
                    transport.consume(peer, HEADER_BYTES + bytes);
                    break;
                }
                if !arrived.is_empty() || !flush(transport)? {
                    return Poll::Ready(Ok(false));
                }
                let interest = Interest {
                    recv: Some(peer),
                    ..Interest::default()
                };
                ready!(poll_transport(transport, progress, cx, interest))?;
            },
        }
        progress.step += 1;
    }
    Poll::Ready(flush(transport))
}
