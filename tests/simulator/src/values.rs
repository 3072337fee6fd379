//! The values that ranks give to a case, and their reduction, computed the plain way.

use rallier_core::{DataType, Operation, ReduceOp, bf16, f16};

use crate::Case;

/// A well-mixed function of two numbers.
pub(crate) fn hash(a: u64, b: u64) -> u64 {
    fastrand::Rng::with_seed(a.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ b).u64(..)
}

/// The bits of element `index` of what `rank` gives.
///
/// Where the order of a reduction is free, floats are chosen so that it cannot matter.
pub(crate) fn given(case: &Case, rank: usize, index: usize) -> u64 {
    let random = hash(case.seed, (rank as u64) << 40 | index as u64);
    let (choice, sign) = (
        (random >> 1) as usize,
        if random & 1 == 0 { 1.0 } else { -1.0 },
    );
    let value = match case.op {
        // An even factor would soon wipe out what came before it.
        _ if case.operation == Operation::AllReduceWith => {
            return truncate(case.element_size(), random | 1);
        }
        _ if !case.data_type.is_float() || !case.operation.reduces() => {
            return truncate(case.element_size(), random);
        }
        _ if index % 16 == 7 && choice.is_multiple_of(case.size) => {
            [f64::INFINITY, f64::NAN, 0.0][(random >> 40) as usize % 3]
        }
        ReduceOp::Min | ReduceOp::Max if index % 16 == 3 => 0.0,
        ReduceOp::Min | ReduceOp::Max => (choice % 1_000_000) as f64 / 77.0,
        _ if case.reproducible => 0.5 + (choice % 1_000_000) as f64 / 999_983.0,
        // Ten factors of two stay within f16's range.
        ReduceOp::Product if (rank + index) % case.size < 10 => [0.5, 1.0, 2.0][choice % 3],
        ReduceOp::Product => 1.0,
        // bf16 counts exactly to 256.
        _ => (choice % (256 / case.size + 1)) as f64,
    };
    float_bits(case.data_type, sign * value)
}

/// A reduction that is associative, but not commutative. The halves of an element of `size` bytes
/// are the factor and the offset of a linear function, and `right` is applied after `left`.
pub(crate) fn compose(size: usize, left: u64, right: u64) -> u64 {
    let (half, mask) = (4 * size, (1 << (4 * size)) - 1);
    let factor = (left & mask) * (right & mask);
    let offset = (left >> half) * (right & mask) + (right >> half);
    factor & mask | (offset & mask) << half
}

/// The bits of the reduction of element `index` of the first `ranks`, in rank order.
pub(crate) fn reduced(case: &Case, ranks: usize, index: usize) -> u64 {
    let data_type = case.data_type;
    let operands = (0..ranks).map(|rank| given(case, rank, index));
    if case.operation == Operation::AllReduceWith {
        return operands.fold(1, |left, right| compose(case.element_size(), left, right));
    }
    let divisor = if case.op == ReduceOp::Mean {
        case.size
    } else {
        1
    };
    if data_type.is_float() {
        let round = |value: f64| {
            if data_type == DataType::F64 {
                value
            } else {
                f64::from(value as f32)
            }
        };
        let total = operands
            .map(|bits| float(data_type, bits))
            .reduce(|a, b| match case.op {
                _ if a.is_nan() || b.is_nan() => f64::NAN,
                ReduceOp::Min => std::cmp::min_by(a, b, f64::total_cmp),
                ReduceOp::Max => std::cmp::max_by(a, b, f64::total_cmp),
                ReduceOp::Product => round(a * b),
                _ => round(a + b),
            });
        let of_none = match case.op {
            ReduceOp::Min => f64::INFINITY,
            ReduceOp::Max => f64::NEG_INFINITY,
            ReduceOp::Product => 1.0,
            _ => 0.0,
        };
        return float_bits(data_type, total.unwrap_or(of_none) / divisor as f64);
    }
    let total = operands
        .map(|bits| integer(data_type, bits))
        .reduce(|a, b| match case.op {
            ReduceOp::Min => a.min(b),
            ReduceOp::Max => a.max(b),
            ReduceOp::Product => a.wrapping_mul(b),
            ReduceOp::BitAnd => a & b,
            ReduceOp::BitOr => a | b,
            ReduceOp::BitXor => a ^ b,
            _ => a + b,
        });
    let (all, sign) = (
        truncate(data_type.size(), !0),
        1 << (8 * data_type.size() - 1),
    );
    let extremes = [0, all, sign, sign - 1].map(|bits| integer(data_type, bits));
    let of_none = match case.op {
        ReduceOp::Min => extremes.into_iter().fold(0, i128::max),
        ReduceOp::Max => extremes.into_iter().fold(0, i128::min),
        ReduceOp::Product => 1,
        ReduceOp::BitAnd => -1,
        _ => 0,
    };
    let result = total.unwrap_or(of_none) / divisor as i128;
    truncate(data_type.size(), result as u64)
}

/// Whether `bits` are a NaN, whose payload a reduction need not keep.
pub(crate) fn is_nan(data_type: DataType, bits: u64) -> bool {
    data_type.is_float() && float(data_type, bits).is_nan()
}

fn truncate(size: usize, bits: u64) -> u64 {
    bits & u64::MAX >> (64 - 8 * size)
}

fn integer(data_type: DataType, bits: u64) -> i128 {
    match data_type {
        DataType::I8 => (bits as i8).into(),
        DataType::I16 => (bits as i16).into(),
        DataType::I32 => (bits as i32).into(),
        DataType::I64 => (bits as i64).into(),
        _ => bits.into(),
    }
}

fn float(data_type: DataType, bits: u64) -> f64 {
    match data_type {
        DataType::F16 => f16::from_bits(bits as u16).into(),
        DataType::Bf16 => bf16::from_bits(bits as u16).into(),
        DataType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

fn float_bits(data_type: DataType, value: f64) -> u64 {
    match data_type {
        DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DataType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}
