//! The bytes behind a step's spans, and the work on them.

use crate::kernels::own::OwnReduction;
use crate::kernels::{Kernel, cached_copy, stream_copy};
use crate::schedule::{Action, Buffer, Span, Work};
use crate::{Call, DataType, ReduceOp};
use core::ops::Range;

pub(super) struct Memory<'a> {
    input: &'a [u8],
    output: &'a mut [u8],
    scratch: &'a mut [u8],
    kernel: Option<Kernel>,
    own_reduction: Option<&'a dyn OwnReduction>,
    reduction: (ReduceOp, DataType),
    /// log₂ of an element's bytes.
    pub shift: u32,
    ranks: u32,
    /// Whether copies into the output bypass the cache.
    pub streamed: bool,
    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    lent: bool,
}

impl<'a> Memory<'a> {
    #[inline]
    pub fn new(
        call: &'a mut Call<'_>,
        scratch: &'a mut [u8],
        ranks: usize,
        streamed: bool,
    ) -> Self {
        Self {
            input: call.input,
            output: call.output,
            scratch,
            kernel: call.kernel,
            own_reduction: call.own_reduction,
            reduction: (call.op, call.data_type),
            shift: call.data_type.size().trailing_zeros(),
            ranks: ranks as u32,
            streamed,
            lent: call.lent,
        }
    }

    /// The bytes of `count` elements of `span`, from element `first` on.
    #[inline]
    fn range(&self, span: Span, first: usize, count: usize) -> Range<usize> {
        let start = span.start + first;
        match (span.buffer, self.kernel) {
            (Buffer::Wide, Some(kernel)) => {
                start * kernel.wide_size()..(start + count) * kernel.wide_size()
            }
            _ => start << self.shift..(start + count) << self.shift,
        }
    }

    #[inline]
    pub fn read(&self, span: Span) -> &[u8] {
        let range = self.range(span, 0, span.len);
        match span.buffer {
            Buffer::Input => &self.input[range],
            Buffer::Output => &self.output[range],
            Buffer::Scratch | Buffer::Wide => &self.scratch[range],
        }
    }

    #[inline(always)]
    pub fn write(&mut self, span: Span) -> &mut [u8] {
        let range = self.range(span, 0, span.len);
        match span.buffer {
            Buffer::Output => &mut self.output[range],
            _ => &mut self.scratch[range],
        }
    }

    /// The same elements of two disjoint spans: the first to write, the second to read.
    #[inline]
    fn pair(&mut self, into: Span, from: Span, first: usize, count: usize) -> (&mut [u8], &[u8]) {
        let (written, read) = (
            self.range(into, first, count),
            self.range(from, first, count),
        );
        let (target, other) = match into.buffer {
            Buffer::Output => (&mut *self.output, &*self.scratch),
            _ => (&mut *self.scratch, &*self.output),
        };
        if from.buffer == Buffer::Input {
            (&mut target[written], &self.input[read])
        } else if (from.buffer == Buffer::Output) != (into.buffer == Buffer::Output) {
            (&mut target[written], &other[read])
        } else if written.start < read.start {
            let (low, high) = target.split_at_mut(read.start);
            (&mut low[written], &high[..read.len()])
        } else {
            let (low, high) = target.split_at_mut(written.start);
            (&mut high[..written.len()], &low[read])
        }
    }

    /// Lands whole elements from a peer, which belong at element `first` of the work.
    #[inline(always)]
    pub fn land(&mut self, work: &Work, first: usize, arrived: &[u8]) {
        let count = arrived.len() >> self.shift;
        let part = Span {
            start: work.into.start + first,
            len: count,
            ..work.into
        };
        match (work.action, self.kernel) {
            (Action::Reduce { own, scale }, Some(kernel)) if own == work.into => {
                kernel.combine(self.write(part), None, arrived, scale);
            }
            (Action::Reduce { own, scale }, Some(kernel)) => {
                let (into, own) = self.pair(work.into, own, first, count);
                kernel.combine(into, Some(own), arrived, scale);
            }
            (Action::Fold(folded), Some(kernel)) => kernel.fold(self.write(part), arrived, folded),
            _ => copy(self.streams(part), self.write(part), arrived),
        }
    }

    /// Does `count` elements of local work, from element `first` on.
    #[inline]
    pub fn work_locally(&mut self, work: &Work, from: Span, first: usize, count: usize) {
        let (kernel, ranks, streamed) = (self.kernel, self.ranks, self.streams(work.into));
        if let (Action::Halve, Some(kernel)) = (work.action, kernel) {
            return kernel.halve(self.write(Span {
                start: from.start + first,
                len: count,
                ..from
            }));
        }
        if work.action == Action::Identity {
            let ((op, data_type), part) = (self.reduction, self.range(from, first, count));
            return op.fill_identity(data_type, &mut self.output[part]);
        }
        if let (Action::Append | Action::Prepend, Some(own)) = (work.action, self.own_reduction) {
            // A piece takes the caller's elements that start in it.
            let unit = own.element_size() >> self.shift;
            let [first, end] = [first, first + count].map(|at| at.next_multiple_of(unit));
            let (into, from) = self.pair(work.into, from, first, end - first);
            return own.combine(into, from, work.action == Action::Prepend);
        }
        let (into, from) = self.pair(work.into, from, first, count);
        match (work.action, kernel) {
            (Action::Fold(folded), Some(kernel)) => kernel.fold(into, from, folded),
            (Action::Narrow, Some(kernel)) => kernel.narrow(into, from, ranks),
            _ => copy(streamed, into, from),
        }
    }

    /// `phase`, as a call of its own among the ranks of this host.
    #[cfg(feature = "std")]
    pub fn host_call<'b>(
        &'b mut self,
        phase: &crate::schedule::HostPhase,
        fingerprint: &'b crate::fingerprint::Fingerprint,
    ) -> crate::host::HostCall<'b> {
        use crate::host::{Buffers, HostCall, Merge};
        let (element, lent) = (1 << self.shift, self.lent);
        let divisor = phase.ranks.next_power_of_two() as u32;
        let merge = (self.kernel).map(|kernel| Merge::new(kernel, element, divisor));
        let (output, input) = match phase.from == phase.into {
            true => (self.write(phase.into), None),
            false => {
                let (output, input) = self.pair(phase.into, phase.from, 0, phase.from.len);
                (output, Some(input))
            }
        };
        HostCall {
            operation: phase.operation,
            size: phase.ranks,
            root: phase.leader,
            bytes: output.len(),
            buffers: Buffers { output, input },
            output_counts: None,
            input_counts: None,
            element,
            merge,
            lent,
            fingerprint,
        }
    }

    #[inline]
    fn streams(&self, into: Span) -> bool {
        self.streamed && into.buffer == Buffer::Output
    }
}

#[inline]
fn copy(streamed: bool, into: &mut [u8], from: &[u8]) {
    if streamed {
        stream_copy(into, from)
    } else {
        cached_copy(into, from)
    }
}
