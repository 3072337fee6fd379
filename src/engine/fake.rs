//! One rank of a gang in which every rank holds the same data.

use crate::{DataType, Element, ReduceOp, bf16, f16};
use rallier_core::{Call, Operation};

pub(super) struct Fake {
    pub rank: usize,
    pub size: usize,
}

impl Fake {
    /// Runs `call`, or says why it cannot be emulated.
    pub fn run(&self, call: &mut Call<'_>) -> Result<(), String> {
        let Self { rank, size } = *self;
        call.check(rank, size).map_err(|error| error.to_string())?;
        let (operation, data_type, op) = (call.operation(), call.data_type(), call.reduction());
        if let Some(root) = call.root().filter(|&root| root != rank) {
            return match operation {
                Operation::Reduce | Operation::Gather => Ok(()),
                _ => Err(format!(
                    "rank {root} is not real: in a fake gang only rank {rank} can be the root"
                )),
            };
        }
        let (output_counts, input_counts) = call.counts();
        let (element, own_reduction) = (call.element_size(), call.own_reduction());
        let (output, input) = call.buffers();
        let own_block = |length: usize, counts: Option<&[usize]>| match counts {
            None => length / size * rank..length / size * (rank + 1),
            Some(counts) => {
                let start: usize = counts[..rank].iter().sum();
                start * element..(start + counts[rank]) * element
            }
        };
        if output_counts.is_some_and(|counts| counts.iter().any(|&count| count != counts[rank])) {
            return Err("in a fake gang every rank gives as many elements as this one".into());
        }
        let result = match (operation, input) {
            (Operation::AllGather, None) => {
                let own = own_block(output.len(), None);
                (0..size).for_each(|block| output.copy_within(own.clone(), block * own.len()));
                output
            }
            (Operation::ReduceScatter, None) => {
                let own = own_block(output.len(), None);
                &mut output[own]
            }
            (_, None) => output,
            (Operation::AllGather | Operation::Gather, Some(input)) => repeat(output, input),
            (_, Some(input)) => repeat(output, &input[own_block(input.len(), input_counts)]),
        };
        let copies = match operation {
            Operation::Scan => rank + 1,
            Operation::ExclusiveScan => rank,
            _ => size,
        };
        match op {
            Some(op) if copies == 0 => op.fill_identity(data_type, result),
            Some(op) => reduce_copies(result, data_type, op, copies as u32),
            None => {}
        }
        if let Some(combine) = own_reduction {
            let given = result.to_vec();
            (1..size).for_each(|_| combine(result, &given));
        }
        Ok(())
    }
}

fn repeat<'a>(output: &'a mut [u8], block: &[u8]) -> &'a mut [u8] {
    output
        .chunks_exact_mut(block.len().max(1))
        .for_each(|each| each.copy_from_slice(block));
    output
}

/// Replaces each element with the reduction of `copies` of it.
fn reduce_copies(bytes: &mut [u8], data_type: DataType, op: ReduceOp, copies: u32) {
    fn map<T: Element>(bytes: &mut [u8], change: impl Fn(T) -> T) {
        // An empty buffer may have lost its alignment.
        let values: &mut [T] = bytemuck::try_cast_slice_mut(bytes).unwrap_or_default();
        values.iter_mut().for_each(|value| *value = change(*value));
    }
    // Wrapping arithmetic is the same in every width and sign.
    let integer = |value: u64| match op {
        ReduceOp::Sum => value.wrapping_mul(copies.into()),
        ReduceOp::Product => value.wrapping_pow(copies),
        ReduceOp::BitXor if copies.is_multiple_of(2) => 0,
        _ => value,
    };
    let float = |value: f64| match op {
        ReduceOp::Sum => value * f64::from(copies),
        ReduceOp::Product => value.powf(copies.into()),
        _ => value,
    };
    match (data_type, data_type.size()) {
        (DataType::F16, _) => map(bytes, |value: f16| f16::from_f64(float(value.into()))),
        (DataType::Bf16, _) => map(bytes, |value: bf16| bf16::from_f64(float(value.into()))),
        (DataType::F32, _) => map(bytes, |value: f32| float(value.into()) as f32),
        (DataType::F64, _) => map(bytes, float),
        (_, 1) => map(bytes, |value: u8| integer(value.into()) as u8),
        (_, 2) => map(bytes, |value: u16| integer(value.into()) as u16),
        (_, 4) => map(bytes, |value: u32| integer(value.into()) as u32),
        _ => map(bytes, integer),
    }
}
