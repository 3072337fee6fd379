//! Floating-point sums and means that cross between hosts in fewer bytes.
//!
//! Each rank owns one block. Every host sums its ranks' parts of a block exactly, and sends that
//! sum to the owner coded. The owner adds those in f32, and codes the result once for all.

mod codec;
mod outbox;
mod program;
#[cfg(test)]
mod tests;

use crate::driver::transfer::{check, flush, lost};
use crate::fingerprint::{Fingerprint, HEADER_BYTES, Signature};
use crate::kernels::Kernel;
use crate::names::named;
use crate::{Call, DataType, Driver, Error, Interest, LinkCost, Operation, ReduceOp, Transport};
use core::ops::Range;
use core::task::{Context, Poll, ready};
use outbox::{Coded, Outbox, Payload};
use program::{Action, LAST_STAGE, Step};
use std::{sync::Arc, vec::Vec};

named! {
    /// How floating-point sums and means are shrunk between hosts.
    Compression {
        /// They are not.
        None = "none",
        /// Each element is rounded to a `bf16`.
        Bf16 = "bf16",
        /// Each element takes a byte, and every 64 of them share a scale.
        Int8 = "int8",
    }
}

/// A shorter call is left alone: this many bytes, and this many for each rank.
const LEAST_BYTES: usize = 64 << 10;
const LEAST_BLOCK_BYTES: usize = 4 << 10;
/// The elements that a pass takes of all blocks together. It is more where links are long.
const PASS: Range<usize> = 256 << 10..4 << 20;
const LEAST_SLICE: usize = 1 << 10;
/// After this many passes without waiting, other tasks get a turn.
const TURN_PASSES: usize = 8;

/// Runs the calls that it [takes](Self::takes) in a [`Driver`]'s place, on its transport.
pub struct Compressor {
    compression: Compression,
    host_of: Vec<u32>,
    /// The elements that a pass takes of each block.
    slice: usize,
    /// The steps of a round, and the operation and root that they are for.
    steps: Vec<Step>,
    made_for: Option<(Operation, usize)>,
    /// Where each rank's block starts, and where the last ends.
    starts: Vec<usize>,
    /// In each round, a step works on the pass that is its stage behind.
    round: usize,
    rounds: usize,
    step: usize,
    /// The bytes of the step's message that have arrived, header included.
    received: usize,
    header: [u8; HEADER_BYTES],
    inbox: Coded,
    sum: Vec<f32>,
    widened: Vec<f32>,
    outbox: Outbox,
    is_running: bool,
}

impl Compressor {
    /// For ranks on the hosts `host_of`, which are numbered from 0 without gaps and joined by
    /// links of the cost `far`. None if there is nothing to compress.
    pub fn new(compression: Compression, host_of: &[u32], far: LinkCost) -> Option<Self> {
        // A pass must keep a link busy while the last one is on its way.
        let pass = ((2.0 * far.delay / far.per_byte) as usize).clamp(PASS.start, PASS.end);
        let spans_hosts = host_of.iter().any(|&host| host != 0);
        (compression != Compression::None && spans_hosts).then(|| Self {
            compression,
            host_of: host_of.into(),
            slice: (pass / host_of.len()).next_multiple_of(LEAST_SLICE),
            steps: Vec::new(),
            made_for: None,
            starts: Vec::new(),
            round: 0,
            rounds: 0,
            step: 0,
            received: 0,
            header: [0; HEADER_BYTES],
            inbox: Coded::default(),
            sum: Vec::new(),
            widened: Vec::new(),
            outbox: Outbox::default(),
            is_running: false,
        })
    }

    /// Whether `call` is compressed. Ranks that make the same call get the same answer.
    pub fn takes(&self, call: &Call<'_>) -> bool {
        let shrinks = match call.data_type {
            DataType::F32 => true,
            DataType::F16 | DataType::Bf16 => self.compression == Compression::Int8,
            _ => false,
        };
        let least = LEAST_BYTES.max(LEAST_BLOCK_BYTES * self.host_of.len());
        shrinks
            && matches!(
                call.operation,
                Operation::AllReduce | Operation::ReduceScatter | Operation::Reduce
            )
            && matches!(call.reduction(), Some(ReduceOp::Sum | ReduceOp::Mean))
            && call.may_be_compressed()
            && input(call).len() >= least
    }

    /// Whether the driver's running call is this one's.
    #[inline]
    pub fn is_running(&self) -> bool {
        self.is_running
    }

    /// Starts a call that it takes.
    pub fn start<T: Transport, S: AsMut<[u8]>>(
        &mut self,
        driver: &mut Driver<T, S>,
        call: &mut Call<'_>,
    ) -> Result<(), Error> {
        let (rank, size) = (driver.transport().rank(), self.host_of.len());
        let asked = call.signature(rank, size)?;
        let kind = asked.kind & !Signature::ALGORITHM
            | Signature::COMPRESSED
            | (self.compression as u32) << Signature::ALGORITHM_SHIFT;
        call.started = Some(driver.start_elsewhere(Signature { kind, ..asked })?);
        let key = (call.operation, call.root);
        if self.made_for.replace(key) != Some(key) {
            self.steps = program::steps(&self.host_of, rank, call.operation, call.root);
        }
        let count = input(call).len() / call.data_type.size();
        let even = |rank| count / size + usize::from(rank < count % size);
        let (mut longest, mut end) = (0, 0);
        self.starts.clear();
        self.starts.push(0);
        for rank in 0..size {
            let length = call
                .input_counts
                .map_or_else(|| even(rank), |counts| counts[rank]);
            (longest, end) = (longest.max(length), end + length);
            self.starts.push(end);
        }
        self.rounds = longest.div_ceil(self.slice) + LAST_STAGE;
        (self.round, self.step, self.received, self.is_running) = (0, 0, 0, true);
        Ok(())
    }

    /// Moves the call that was started on.
    pub fn poll<T: Transport, S: AsMut<[u8]>>(
        &mut self,
        driver: &mut Driver<T, S>,
        cx: &mut Context<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<(), Error>> {
        let outcome = ready!(
            driver.poll_elsewhere(call.started, |transport, fingerprint| {
                self.advance(transport, fingerprint, cx, call)
            })
        );
        self.is_running = false;
        Poll::Ready(outcome)
    }

    fn advance(
        &mut self,
        transport: &mut impl Transport,
        fingerprint: &Fingerprint,
        cx: &mut Context<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<(), Error>> {
        let turn_ends = self.round + TURN_PASSES;
        loop {
            let send = self.outbox.push(transport, fingerprint, input(call))?;
            let mut recv = None;
            if self.round == turn_ends {
                flush(transport)?;
                cx.waker().wake_by_ref();
                return Poll::Pending;
            } else if self.round < self.rounds {
                recv = self.take_step(transport, fingerprint, call)?;
                if recv.is_none() {
                    self.step = (self.step + 1) % self.steps.len();
                    self.round += usize::from(self.step == 0);
                    continue;
                }
            }
            let flush = !flush(transport)?;
            if recv.or(send).is_none() && !flush {
                return Poll::Ready(Ok(()));
            }
            let (peer, interest) = (recv.or(send), Interest { send, recv, flush });
            ready!(transport.poll_wait(cx, interest))
                .map_err(|cause| Error::Link { peer, cause })?;
        }
    }

    /// Takes the next step, or returns the rank whose message it waits for.
    fn take_step(
        &mut self,
        transport: &mut impl Transport,
        fingerprint: &Fingerprint,
        call: &mut Call<'_>,
    ) -> Result<Option<usize>, Error> {
        let Step {
            stage,
            owner,
            action,
        } = self.steps[self.step];
        let passes = self.rounds - LAST_STAGE;
        let Some(pass) = self.round.checked_sub(stage).filter(|&pass| pass < passes) else {
            return Ok(None);
        };
        let (block, end) = (self.starts[owner], self.starts[owner + 1]);
        let first = end.min(block + pass * self.slice);
        let (count, element) = (self.slice.min(end - first), call.data_type.size());
        let bytes = first * element..(first + count) * element;
        let (code, coded_bytes) = (self.compression, self.compression.coded_bytes(count));
        let expected = match action {
            Action::AddRaw(from) => Some((from, bytes.len())),
            Action::AddCoded(from) | Action::Receive(from) => Some((from, coded_bytes)),
            _ => None,
        };
        if let Some((from, length)) = expected
            && !self.receive(transport, fingerprint, from, length)?
        {
            return Ok(Some(from));
        }
        self.sum.resize(self.slice, 0.0);
        let sum = &mut self.sum[..count];
        // A mean is scaled down first, by a power of two, so that it cannot overflow. The parts may
        // be rounded up, so that leaves one bit to spare.
        let ranks = self.host_of.len();
        let is_mean = call.reduction() == Some(ReduceOp::Mean);
        let shrunk = match is_mean {
            true => (2 * ranks).next_power_of_two() as f32,
            false => 1.0,
        };
        let conversion = Kernel::of(call.data_type, ReduceOp::Sum).filter(|_| element < 4);
        match action {
            Action::Start | Action::AddRaw(_) => {
                let is_first = action == Action::Start;
                let mut part = match is_first {
                    true => &input(call)[bytes],
                    false => &self.inbox[..bytes.len()],
                };
                if let Some(conversion) = conversion {
                    self.widened.resize(count, 0.0);
                    conversion.fold(bytemuck::cast_slice_mut(&mut self.widened), part, 0);
                    part = bytemuck::cast_slice(&self.widened);
                }
                codec::gather(sum, part, shrunk.recip(), is_first);
            }
            Action::AddCoded(_) => code.add(sum, &self.inbox[..coded_bytes]),
            Action::Finish if is_mean => codec::rescale(sum, shrunk / ranks as f32),
            Action::Finish | Action::Receive(_) => {}
            Action::Encode => code.encode(self.outbox.renew(&mut self.inbox, coded_bytes), sum),
            Action::SendRaw(to) => self.outbox.post(to, Payload::Input(bytes)),
            Action::SendCoded(to) => {
                (self.outbox).post(to, Payload::Coded(self.inbox.clone(), coded_bytes))
            }
            Action::Decode | Action::Store => {
                let origin = if call.in_place { 0 } else { block * element };
                let output = &mut call.output[bytes.start - origin..bytes.end - origin];
                let (sum, coded) = (bytemuck::cast_slice_mut(sum), &self.inbox);
                match (action, conversion) {
                    (Action::Decode, None) => code.decode(output, &coded[..coded_bytes]),
                    (Action::Decode, Some(conversion)) => {
                        code.decode(sum, &coded[..coded_bytes]);
                        conversion.narrow(output, sum, 1);
                    }
                    (_, None) => output.copy_from_slice(sum),
                    (_, Some(conversion)) => conversion.narrow(output, sum, 1),
                }
            }
        }
        Ok(None)
    }

    /// True once the inbox holds the `length` bytes of a message from the rank `from`.
    fn receive(
        &mut self,
        transport: &mut impl Transport,
        fingerprint: &Fingerprint,
        from: usize,
        length: usize,
    ) -> Result<bool, Error> {
        while self.received < HEADER_BYTES + length {
            let rest = match self.received.checked_sub(HEADER_BYTES) {
                None => &mut self.header[self.received..],
                Some(at) => &mut Arc::make_mut(&mut self.inbox)[at..length],
            };
            match transport.try_recv(from, rest).map_err(lost(from))? {
                0 => return Ok(false),
                count => self.received += count,
            }
            if self.received == HEADER_BYTES {
                check(from, fingerprint.encode(length), self.header)?;
                self.outbox.renew(&mut self.inbox, length);
            }
        }
        self.received = 0;
        Ok(true)
    }
}

fn input<'a>(call: &'a Call<'_>) -> &'a [u8] {
    if call.in_place {
        call.output
    } else {
        call.input
    }
}
