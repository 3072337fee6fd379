//! Moves the bytes of a schedule's steps: sending and receiving together, a piece at a time.

use super::memory::Memory;
use crate::error::Mismatch;
use crate::fingerprint::{Fingerprint, HEADER_BYTES};
use crate::schedule::{Action, Outgoing, Schedule, Shape, Source, Span, Step, Work};
use crate::{Error, Interest, LinkError, Transport};
use core::task::{Context, Poll, ready};

/// After moving this many bytes without waiting, the driver lets other tasks run.
const TURN_BYTES: usize = 8 << 20;
/// What a call counts toward that, so that a loop of tiny calls takes turns too.
const CALL_BYTES: usize = 16 << 10;
/// The most elements of local work that are done at once.
const LOCAL_PIECE: usize = 128 << 10;
/// From this many bytes on, a copy is received straight into its destination.
pub(super) const DIRECT_BYTES: usize = 16 << 10;

/// A peer that only receives can start on a message once a piece of it is in shared memory. So a
/// message goes in this many pieces, unless they would be shorter than the least.
const PIECES: usize = 8;
const LEAST_PIECE: usize = 4 << 10;

/// How many bytes go before a payload of `bytes`: the fingerprint, and before a long one as many
/// zeros. A kernel copies a message to the start of a page, and a large allocation starts 16 bytes
/// into one. On Zen 3, a copy that moves bytes up by less than 32 within a page is ten times slower.
#[inline(always)]
fn head_bytes(bytes: usize) -> usize {
    HEADER_BYTES << usize::from(bytes >= DIRECT_BYTES)
}

/// How far the running call has come.
#[derive(Default)]
pub(super) struct Progress {
    /// The step whose work is under way.
    pub step: usize,
    /// Bytes of that work's message, header included, or elements if the work is local.
    worked: usize,
    work_done: bool,
    /// The step whose send is under way: `step`, or a later one.
    pub send_step: usize,
    /// Bytes of that send, header included.
    pub sent: usize,
    /// A header or an element that is arriving in parts.
    partial: [u8; HEADER_BYTES],
    /// Bytes since other tasks last had a turn.
    turn: usize,
}

impl Progress {
    #[inline]
    pub fn restart(&mut self) {
        (self.step, self.worked, self.work_done) = (0, 0, false);
        (self.send_step, self.sent) = (0, 0);
        self.turn += CALL_BYTES;
    }

    /// Whether no message is partly moved, and no other task is due a turn.
    #[inline]
    pub fn may_take_fast_path(&self) -> bool {
        self.sent | self.worked == 0 && !self.work_done && self.turn < TURN_BYTES
    }
}

pub(super) struct Transfer<'a, T> {
    pub transport: &'a mut T,
    pub memory: Memory<'a>,
    pub schedule: Schedule<'a>,
    pub fingerprint: &'a Fingerprint,
    pub progress: &'a mut Progress,
    pub lends_in_place: bool,
}

impl<T: Transport> Transfer<'_, T> {
    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let steps = self.schedule.steps();
        while self.progress.step < steps {
            #[cfg(feature = "std")]
            if self.schedule.needs_hosts() && ready!(self.poll_host_phase(cx))? {
                continue;
            }
            let step = self.step(self.progress.step);
            loop {
                if self.progress.turn >= TURN_BYTES {
                    flush(self.transport)?;
                    self.progress.turn = 0;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                let before = self.progress.turn;
                if self.progress.send_step == self.progress.step {
                    self.push(
                        step.send.as_ref(),
                        self.lends_in_place && step.work.is_none(),
                    )?;
                }
                let sending = self.progress.send_step == self.progress.step;
                if !self.progress.work_done {
                    self.work(&step, sending)?;
                }
                if self.progress.work_done && !sending {
                    break;
                }
                if self.progress.turn == before {
                    ready!(self.wait(cx, &step, sending))?;
                }
            }
            let progress = &mut *self.progress;
            (progress.step, progress.worked, progress.work_done) = (progress.step + 1, 0, false);
        }
        while !flush(self.transport)? {
            ready!(self.poll_flush(cx))?;
        }
        Poll::Ready(Ok(()))
    }

    #[inline]
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let interest = Interest {
            flush: true,
            ..Interest::default()
        };
        poll_transport(self.transport, self.progress, cx, interest)
    }

    #[inline(always)]
    fn step(&self, index: usize) -> Step {
        if self.schedule.needs_hosts() {
            return self.step_on_hosts(index);
        }
        self.schedule.step(index)
    }

    #[inline(never)]
    fn step_on_hosts(&self, index: usize) -> Step {
        let hosts = self.transport.topology().hosts;
        self.schedule
            .on(Shape {
                hosts,
                ..self.schedule.shape()
            })
            .step(index)
    }

    /// The step can go no further. Sends ahead if any may, and otherwise waits.
    #[inline]
    fn wait(
        &mut self,
        cx: &mut Context<'_>,
        step: &Step,
        sending: bool,
    ) -> Poll<Result<(), Error>> {
        let mut interest = Interest::default();
        if sending {
            interest.send = step.send.map(|send| send.to);
        } else if self.progress.send_step < self.schedule.steps() {
            let before = self.progress.turn;
            interest.send = self.run_ahead()?;
            if self.progress.turn != before {
                return Poll::Ready(Ok(()));
            }
        }
        if let Some(
            work @ Work {
                source: Source::Peer(peer),
                ..
            },
        ) = &step.work
            && !self.progress.work_done
            && self.progress.worked < self.receivable(step, work, sending)
        {
            interest.recv = Some(*peer);
        }
        interest.flush = !flush(self.transport)?;
        poll_transport(self.transport, self.progress, cx, interest)
    }

    /// Pushes the sends of later steps that need none of the work still to do. Returns the peer
    /// of one that is left unfinished.
    #[inline(never)]
    fn run_ahead(&mut self) -> Result<Option<usize>, Error> {
        while self.progress.send_step < self.schedule.steps() {
            let index = self.progress.send_step;
            let send = self.step(index).send;
            if send.is_some_and(|send| send.lead < index - self.progress.step) {
                break;
            }
            self.push(send.as_ref(), false)?;
            if self.progress.send_step == index {
                return Ok(send.map(|send| send.to));
            }
        }
        Ok(None)
    }

    /// Offers the transport the rest of the send that is under way.
    #[inline(always)]
    fn push(&mut self, send: Option<&Outgoing>, in_pieces: bool) -> Result<(), Error> {
        let progress = &mut *self.progress;
        if let Some(send) = send {
            let payload = self.memory.read(send.from);
            let padded = [self.fingerprint.encode(payload.len()), [0; HEADER_BYTES]];
            let head = &padded.as_flattened()[..head_bytes(payload.len())];
            let body = &payload[progress.sent.saturating_sub(head.len())..];
            let head = &head[progress.sent.min(head.len())..];
            let most = match in_pieces {
                true => (payload.len() / PIECES).next_multiple_of(LEAST_PIECE),
                false => usize::MAX,
            };
            let taken = self
                .transport
                .try_send(
                    send.to,
                    head,
                    &body[..body.len().min(most.max(LEAST_PIECE))],
                )
                .map_err(lost(send.to))?;
            progress.turn += taken;
            if taken < head.len() + body.len() {
                progress.sent += taken;
                return Ok(());
            }
        }
        (progress.send_step, progress.sent) = (progress.send_step + 1, 0);
        Ok(())
    }

    /// How much of the work's message may be taken yet, header included: nothing that would
    /// overwrite bytes still to be sent.
    #[inline]
    fn receivable(&self, step: &Step, work: &Work, sending: bool) -> usize {
        let bytes = work.into.len << self.memory.shift;
        match sending && step.send.is_some_and(|send| send.from == work.into) {
            true => self.progress.sent.max(head_bytes(bytes)),
            false => head_bytes(bytes) + bytes,
        }
    }

    #[inline(always)]
    fn work(&mut self, step: &Step, sending: bool) -> Result<(), Error> {
        match &step.work {
            None => self.progress.work_done = true,
            Some(
                work @ Work {
                    source: Source::Local(from),
                    ..
                },
            ) => self.work_locally(work, *from),
            Some(
                work @ Work {
                    source: Source::Peer(peer),
                    ..
                },
            ) => {
                let bytes = work.into.len << self.memory.shift;
                let limit = self.receivable(step, work, sending);
                let taken = self.pull(work, *peer, bytes, limit)?;
                self.progress.turn += taken;
                self.progress.worked += taken;
                self.progress.work_done = self.progress.worked == head_bytes(bytes) + bytes;
            }
        }
        Ok(())
    }

    #[inline]
    fn work_locally(&mut self, work: &Work, from: Span) {
        let progress = &mut *self.progress;
        let count = (work.into.len - progress.worked).min(LOCAL_PIECE);
        if count > 0 {
            self.memory.work_locally(work, from, progress.worked, count);
        }
        progress.turn += count << self.memory.shift;
        progress.worked += count;
        progress.work_done = progress.worked == work.into.len;
    }

    /// Takes the next piece of a message with `bytes` of payload, up to its byte `limit`.
    #[inline(always)]
    fn pull(
        &mut self,
        work: &Work,
        peer: usize,
        bytes: usize,
        limit: usize,
    ) -> Result<usize, Error> {
        let (at, head) = (self.progress.worked, head_bytes(bytes));
        if at == limit {
            return Ok(0);
        }
        let direct = bytes >= DIRECT_BYTES && work.action == Action::Copy && !self.memory.streamed;
        if direct && at >= head {
            let into = &mut self.memory.write(work.into)[at - head..limit - head];
            return self.transport.try_recv(peer, into).map_err(lost(peer));
        }
        let wanted = if direct { head } else { limit } - at;
        let arrived = self.transport.peek(peer, wanted).map_err(lost(peer))?;
        let arrived = &arrived[..arrived.len().min(limit - at)];
        if arrived.is_empty() {
            return Ok(0);
        }
        let expected = self.fingerprint.encode(bytes);
        let element = 1 << self.memory.shift;
        match arrived.first_chunk().zip(arrived.get(head..)) {
            // Most messages start with their whole header, and hold whole elements.
            Some((header, payload)) if at == 0 && payload.len() & (element - 1) == 0 => {
                check(peer, expected, *header)?;
                if !payload.is_empty() {
                    self.memory.land(work, 0, payload);
                }
            }
            _ => {
                let partial = &mut self.progress.partial;
                let until = |end: usize| end.saturating_sub(at).min(arrived.len());
                let (header, payload) = (&arrived[..until(HEADER_BYTES)], &arrived[until(head)..]);
                if !header.is_empty() {
                    partial[at..at + header.len()].copy_from_slice(header);
                    if at + header.len() == HEADER_BYTES {
                        check(peer, expected, *partial)?;
                    }
                }
                let offset = at.saturating_sub(head);
                land_split(&mut self.memory, work, offset, payload, partial, direct);
            }
        }
        let taken = arrived.len();
        self.transport.consume(peer, taken);
        Ok(taken)
    }
}

/// Lands payload that may start or end inside an element, from byte `offset` of the work on.
#[inline(never)]
fn land_split(
    memory: &mut Memory<'_>,
    work: &Work,
    mut offset: usize,
    mut payload: &[u8],
    partial: &mut [u8; HEADER_BYTES],
    direct: bool,
) {
    if direct {
        // The rest will go straight to the destination, so no element can be held back.
        return memory.write(work.into)[offset..][..payload.len()].copy_from_slice(payload);
    }
    let (shift, element) = (memory.shift, 1 << memory.shift);
    while !payload.is_empty() {
        let held = offset & (element - 1);
        let piece;
        if held == 0 && payload.len() >= element {
            (piece, payload) = payload.split_at(payload.len() & !(element - 1));
            memory.land(work, offset >> shift, piece);
        } else {
            (piece, payload) = payload.split_at(payload.len().min(element - held));
            partial[held..held + piece.len()].copy_from_slice(piece);
            if held + piece.len() == element {
                memory.land(work, offset >> shift, &partial[..element]);
            }
        }
        offset += piece.len();
    }
}

#[inline]
pub(crate) fn check(
    peer: usize,
    ours: [u8; HEADER_BYTES],
    theirs: [u8; HEADER_BYTES],
) -> Result<(), Error> {
    if ours == theirs {
        return Ok(());
    }
    let (ours, theirs) = (Fingerprint::decode(ours), Fingerprint::decode(theirs));
    Err(Error::Mismatch(Mismatch { peer, ours, theirs }))
}

#[inline]
pub(crate) fn lost(peer: usize) -> impl Fn(LinkError) -> Error {
    move |cause| Error::Link {
        peer: Some(peer),
        cause,
    }
}

#[inline]
pub(crate) fn flush(transport: &mut impl Transport) -> Result<bool, Error> {
    transport
        .try_flush()
        .map_err(|cause| Error::Link { peer: None, cause })
}

#[inline]
pub(super) fn poll_transport(
    transport: &mut impl Transport,
    progress: &mut Progress,
    cx: &mut Context<'_>,
    interest: Interest,
) -> Poll<Result<(), Error>> {
    let peer = interest.recv.or(interest.send);
    let waited = transport.poll_wait(cx, interest);
    if waited.is_pending() {
        progress.turn = 0;
    }
    waited.map_err(|cause| Error::Link { peer, cause })
}
