//! What one rank gives to a call and gets from it, wherever the bytes lie.

use rallier_core::{Call, DataType, DeviceCall, Operation, ReduceOp};
use std::ops::Range;

pub fn supports(operation: Operation, data_type: DataType, op: Option<ReduceOp>) -> bool {
    use Operation::*;
    match operation {
        Barrier | Broadcast | Gather | Scatter | AllGather | AllToAll => true,
        Reduce | AllReduce | ReduceScatter => {
            op.is_some_and(|op| crate::nccl::reduction(data_type, op).is_some())
        }
        _ => false,
    }
}

/// Where blocks of these lengths lie, one after another.
pub fn blocks(lengths: &[usize]) -> impl Iterator<Item = Range<usize>> {
    lengths.iter().scan(0, |end, length| {
        *end += length;
        Some(*end - length..*end)
    })
}

pub struct Shape {
    pub operation: Operation,
    pub data_type: DataType,
    pub op: Option<ReduceOp>,
    pub root: usize,
    pub rank: usize,
    pub is_uneven: bool,
    /// The bytes of each block that is read, and written: none, one, or one for each rank.
    pub input: Vec<usize>,
    pub output: Vec<usize>,
    /// Where the first of them lies in its buffer. Only a call in place has an offset.
    pub input_offset: usize,
    pub output_offset: usize,
}

/// Reads the accessors that `Call` and `DeviceCall` have in common.
macro_rules! shape_of {
    ($call:expr, $rank:expr) => {
        Shape {
            operation: $call.operation(),
            data_type: $call.data_type(),
            op: $call.reduction(),
            root: $call.root().unwrap_or(0),
            rank: $rank,
            is_uneven: $call.counts() != (None, None),
            input: Vec::new(),
            output: Vec::new(),
            input_offset: 0,
            output_offset: 0,
        }
    };
}

/// Both take a call that has been checked.
impl Shape {
    pub fn of_slices(call: &mut Call<'_>, rank: usize, size: usize) -> Self {
        let (shape, counts) = (shape_of!(call, rank), call.counts());
        let (output, input) = call.buffers();
        shape.with_blocks(size, output.len(), input.map(<[u8]>::len), counts)
    }

    pub fn on_device(call: &DeviceCall<'_>, rank: usize, size: usize) -> Self {
        let length = |bytes: Range<u64>| bytes.end.saturating_sub(bytes.start) as usize;
        let (output, input) = call.buffers();
        shape_of!(call, rank).with_blocks(size, length(output), input.map(length), call.counts())
    }

    fn with_blocks(
        mut self,
        size: usize,
        output: usize,
        input: Option<usize>,
        (output_counts, input_counts): (Option<&[usize]>, Option<&[usize]>),
    ) -> Self {
        let (is_root, element) = (self.rank == self.root, self.data_type.size());
        let each = |bytes: usize, counts: Option<&[usize]>| match counts {
            Some(counts) => counts.iter().map(|count| count * element).collect(),
            None => vec![bytes / size; size],
        };
        let (in_place, input) = (input.is_none(), input.unwrap_or(output));
        let (own, own_offset) = (output / size, output / size * self.rank);
        (self.input, self.output) = match self.operation {
            Operation::Barrier => (vec![], vec![]),
            Operation::Broadcast if is_root => (vec![input], vec![]),
            Operation::Broadcast => (vec![], vec![output]),
            Operation::Reduce | Operation::Gather if !is_root => (vec![input], vec![]),
            Operation::Reduce | Operation::AllReduce => (vec![input], vec![output]),
            Operation::Scatter if !is_root => (vec![], vec![output]),
            Operation::AllGather if in_place => {
                self.input_offset = own_offset;
                (vec![own], each(output, None))
            }
            Operation::ReduceScatter if in_place => {
                self.output_offset = own_offset;
                (each(input, None), vec![own])
            }
            Operation::Gather | Operation::AllGather => (vec![input], each(output, output_counts)),
            Operation::Scatter | Operation::ReduceScatter => {
                (each(input, input_counts), vec![output])
            }
            _ => (each(input, input_counts), each(output, output_counts)),
        };
        self
    }

    /// What stands in for a barrier, which NCCL lacks: the sum of a byte that nobody reads.
    pub fn or_barrier(self) -> Self {
        match self.operation {
            Operation::Barrier => Self {
                operation: Operation::AllReduce,
                data_type: DataType::U8,
                op: Some(ReduceOp::Sum),
                input: vec![1],
                output: vec![1],
                ..self
            },
            _ => self,
        }
    }

    /// The same call on these bytes of every block.
    pub fn piece(&self, bytes: &Range<usize>) -> Self {
        let clip = |lengths: &[usize]| {
            let clip = |&length: &usize| length.min(bytes.end).saturating_sub(bytes.start);
            lengths.iter().map(clip).collect()
        };
        Self {
            input: clip(&self.input),
            output: clip(&self.output),
            ..*self
        }
    }
}
