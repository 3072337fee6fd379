//! One rank's memory for one case.

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use rallier_core::{Call, DataType, Element, Operation, bf16, f16};

use crate::case::{Case, Layout, Origin, Record};
use crate::values;

/// Elements of any type, aligned for all of them.
struct Elements {
    words: Vec<u64>,
    len: usize,
    size: usize,
}

impl Elements {
    fn new(size: usize, len: usize) -> Self {
        Self {
            words: vec![0; (len * size).div_ceil(8)],
            len,
            size,
        }
    }

    fn fill(&mut self, bits: impl Fn(usize) -> u64) {
        let bytes: &mut [u8] = cast_slice_mut(&mut self.words);
        for (index, element) in bytes.chunks_mut(self.size).take(self.len).enumerate() {
            element.copy_from_slice(&bits(index).to_le_bytes()[..self.size]);
        }
    }

    fn get(&self, index: usize) -> u64 {
        bits_of(&cast_slice(&self.words)[index * self.size..][..self.size])
    }

    fn slice<T: Pod>(&mut self) -> &mut [T] {
        let bytes: &mut [u8] = cast_slice_mut(&mut self.words);
        cast_slice_mut(&mut bytes[..self.len * self.size])
    }
}

fn bits_of(element: &[u8]) -> u64 {
    let mut bits = [0; 8];
    bits[..element.len()].copy_from_slice(element);
    u64::from_le_bytes(bits)
}

fn compose<T: Pod>(left: &mut T, right: &T) {
    let (left, right) = (bytes_of_mut(left), bytes_of(right));
    let bits = values::compose(right.len(), bits_of(left), bits_of(right));
    left.copy_from_slice(&bits.to_le_bytes()[..right.len()]);
}

/// The arguments of one rank's call.
pub struct Buffers<'a> {
    case: &'a Case,
    rank: usize,
    output: Elements,
    input: Elements,
    counts: [Option<Vec<usize>>; 2],
}

impl<'a> Buffers<'a> {
    /// Buffers of zeros, for a run that is only timed.
    pub fn zeroed(case: &'a Case, rank: usize) -> Self {
        Self {
            case,
            rank,
            output: Elements::new(case.element_size(), case.output_len(rank)),
            input: Elements::new(case.element_size(), case.input_len(rank)),
            counts: case.counts(rank),
        }
    }

    /// Buffers that hold what `rank` gives. An output that is no input starts as noise.
    pub fn new(case: &'a Case, rank: usize) -> Self {
        let mut buffers = Self::zeroed(case, rank);
        let given = |index| values::given(case, rank, index);
        buffers.input.fill(given);
        match case.in_place() {
            true => buffers.output.fill(given),
            false => buffers
                .output
                .fill(|index| values::hash(!case.seed, index as u64)),
        }
        buffers
    }

    /// The call on these buffers.
    pub fn call(&mut self) -> Call<'_> {
        let Case {
            data_type,
            algorithm,
            reproducible,
            ..
        } = *self.case;
        let call = match data_type {
            _ if self.case.records => self.plain_call::<Record>(),
            DataType::I8 => self.typed_call::<i8>(),
            DataType::I16 => self.typed_call::<i16>(),
            DataType::I32 => self.typed_call::<i32>(),
            DataType::I64 => self.typed_call::<i64>(),
            DataType::U8 => self.typed_call::<u8>(),
            DataType::U16 => self.typed_call::<u16>(),
            DataType::U32 => self.typed_call::<u32>(),
            DataType::U64 => self.typed_call::<u64>(),
            DataType::F16 => self.typed_call::<f16>(),
            DataType::Bf16 => self.typed_call::<bf16>(),
            DataType::F32 => self.typed_call::<f32>(),
            DataType::F64 => self.typed_call::<f64>(),
            other => panic!("{other} has no calls"),
        };
        algorithm
            .into_iter()
            .fold(call.reproducible(reproducible), Call::algorithm)
    }

    /// The output, the input, and the counts of each.
    fn arguments<T: Pod>(&mut self) -> (&mut [T], &[T], [&[usize]; 2]) {
        let counts = self.counts.each_ref();
        let counts = counts.map(|counts| counts.as_deref().unwrap_or(&[]));
        (self.output.slice(), self.input.slice(), counts)
    }

    fn typed_call<T: Element>(&mut self) -> Call<'_> {
        use {Layout::*, Operation::*};
        let case @ &Case { op, root, .. } = self.case;
        if !case.operation.reduces() {
            return self.plain_call::<T>();
        }
        let (output, input, [_, sent]) = self.arguments::<T>();
        match (case.operation, &case.layout) {
            (Reduce, _) => Call::reduce(output, op, root),
            (AllReduce, _) => Call::all_reduce(output, op),
            (Scan, _) => Call::scan(output, op),
            (ExclusiveScan, _) => Call::exclusive_scan(output, op),
            (ReduceScatter, Even) => Call::reduce_scatter(output, input, op),
            (ReduceScatter, InPlace) => Call::reduce_scatter_in_place(output, op),
            (ReduceScatter, Uneven(_)) => Call::reduce_scatter_uneven(output, input, sent, op),
            _ => panic!("there is no call for {case:?}"),
        }
    }

    fn plain_call<T: Pod>(&mut self) -> Call<'_> {
        use {Layout::*, Operation::*};
        let case @ &Case { root, .. } = self.case;
        let (output, input, [received, sent]) = self.arguments::<T>();
        match (case.operation, &case.layout) {
            (Barrier, _) => Call::barrier(),
            (Broadcast, _) => Call::broadcast(output, root),
            (AllReduceWith, _) => Call::all_reduce_with(output, &compose),
            (Gather, Even) => Call::gather(output, input, root),
            (Gather, Uneven(_)) => Call::gather_uneven(output, input, received, root),
            (Scatter, Even) => Call::scatter(output, input, root),
            (Scatter, Uneven(_)) => Call::scatter_uneven(output, input, sent, root),
            (AllGather, Even) => Call::all_gather(output, input),
            (AllGather, InPlace) => Call::all_gather_in_place(output),
            (AllGather, Uneven(_)) => Call::all_gather_uneven(output, input, received),
            (AllToAll, Even) => Call::all_to_all(output, input),
            (AllToAll, Uneven(_)) => Call::all_to_all_uneven(output, received, input, sent),
            _ => panic!("there is no call for {case:?}"),
        }
    }

    /// Compares the output with the reference, and describes the first difference.
    pub fn verify(&self) -> Result<(), String> {
        let (case, rank) = (self.case, self.rank);
        for (position, origin) in case.origins(rank).into_iter().enumerate() {
            let found = self.output.get(position);
            let (expected, any_nan) = match origin {
                Origin::One { rank, index } => (values::given(case, rank, index), false),
                Origin::All { index } => (values::reduced(case, case.size, index), true),
                Origin::First { ranks, index } => (
                    values::reduced(case, ranks, index),
                    case.operation.reduces(),
                ),
            };
            let is_nan = |bits| any_nan && values::is_nan(case.data_type, bits);
            if found != expected && !(is_nan(found) && is_nan(expected)) {
                return Err(format!(
                    "element {position} of rank {rank} is {found:#x}, not {expected:#x} ({origin:?})"
                ));
            }
        }
        Ok(())
    }
}
