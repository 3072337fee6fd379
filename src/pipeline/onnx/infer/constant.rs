//! What is known of stored tensors. Small ones give their values, which are often shapes.

use super::Fact;
use super::symbols::{MAX_RANK, MAX_VALUES, narrow, unknown, vector};
use crate::pipeline::ElementType;
use crate::pipeline::onnx::proto::{self, Decoded, Node, Tensor, TensorData};
use rten_shape_inference::{SymExpr, SymTensor};

pub(super) fn stored(tensor: &Decoded<Tensor>) -> Fact {
    let dims = &tensor.view.dims;
    let lengths = dims
        .iter()
        .map(|&dim| i32::try_from(dim).ok().filter(|&dim| dim >= 0));
    let shape = lengths
        .map(|length| length.map(SymExpr::Value))
        .collect::<Option<_>>();
    let known = match (integers(tensor).as_deref(), dims.len(), shape) {
        (Some(&[value]), 0, _) => SymTensor::from_scalar(narrow(value).into()),
        (Some(values), 1, _) => vector(values),
        (_, ..=MAX_RANK, Some(shape)) => SymTensor::from_shape(shape),
        _ => unknown(),
    };
    let element = proto::element_type(tensor.view.data_type);
    Fact {
        element,
        tensor: known,
        elements: tensor.view.elements(),
    }
}

/// The output of a `Constant` node.
pub(super) fn of_node(node: &Node) -> Fact {
    if let Some(tensor) = node.tensor("value") {
        return stored(&tensor);
    }
    let Some(attribute) = node.attribute.first() else {
        return Fact::unknown();
    };
    let (element, tensor) = match attribute.name.as_str() {
        "value_int" => (
            ElementType::I64,
            SymTensor::from_scalar(narrow(attribute.i).into()),
        ),
        "value_ints" => (ElementType::I64, vector(&attribute.ints)),
        "value_float" => (ElementType::F32, SymTensor::from_fixed_shape(&[])),
        "value_floats" => (ElementType::F32, floats(&attribute.floats)),
        "value_string" | "value_strings" => (proto::STRING, unknown()),
        _ => return Fact::unknown(),
    };
    Fact {
        element: Some(element),
        tensor,
        elements: 1,
    }
}

/// A vector of floats, with its values if they are whole, as the scales of a `Resize` mostly are.
pub(super) fn floats(values: &[f32]) -> SymTensor {
    match whole(values.iter().copied()) {
        Some(values) => vector(&values),
        None => SymTensor::from_fixed_shape(&[values.len()]),
    }
}

/// The elements of a small tensor, if they are all whole numbers.
pub(super) fn integers(tensor: &Decoded<Tensor>) -> Option<Vec<i64>> {
    let count = usize::try_from(tensor.view.elements())
        .ok()
        .filter(|&count| count <= MAX_VALUES)?;
    let data: TensorData = proto::decode(&tensor.bytes).ok()?;
    let raw = &data.raw_data;
    let narrow = data.int32_data.iter().copied();
    let values: Vec<_> = match proto::element_type(tensor.view.data_type)? {
        ElementType::I64 => raw
            .as_chunks()
            .0
            .iter()
            .map(|&b| i64::from_le_bytes(b))
            .chain(data.int64_data)
            .collect(),
        ElementType::I32 => raw
            .as_chunks()
            .0
            .iter()
            .map(|&b| i32::from_le_bytes(b))
            .chain(narrow)
            .map(i64::from)
            .collect(),
        ElementType::Bool => raw
            .iter()
            .map(|&b| i32::from(b))
            .chain(narrow)
            .map(|b| i64::from(b != 0))
            .collect(),
        ElementType::F32 => whole(
            raw.as_chunks()
                .0
                .iter()
                .map(|&b| f32::from_le_bytes(b))
                .chain(data.float_data),
        )?,
        _ => return None,
    };
    (values.len() == count).then_some(values)
}

fn whole(values: impl Iterator<Item = f32>) -> Option<Vec<i64>> {
    values
        .map(|value| (value.fract() == 0.0 && value.abs() < 1e6).then_some(value as i64))
        .collect()
}
