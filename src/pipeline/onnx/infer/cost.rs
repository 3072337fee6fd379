//! Estimates what a node costs, in floating-point operations of a matrix product.

use super::Fact;
use super::symbols::Symbols;
use crate::pipeline::onnx::proto::Node;
use std::collections::HashMap;

/// Other operators wait for memory: an element costs them about as much as this many operations
/// cost a matrix product.
const PER_ELEMENT: u64 = 16;

pub(super) fn cost(
    node: &Node,
    inputs: &[Option<Fact>],
    outputs: &[Fact],
    symbols: &Symbols,
) -> u64 {
    let written = outputs
        .iter()
        .map(|fact| fact.elements)
        .fold(0, u64::saturating_add);
    if let Some(products) = multiplications(node, inputs, written, symbols) {
        return products.saturating_mul(2);
    }
    let read = inputs
        .iter()
        .flatten()
        .map(|fact| fact.elements)
        .max()
        .unwrap_or(0);
    let touched = match node.op() {
        "Constant" | "Dropout" | "Flatten" | "Identity" | "Reshape" | "Shape" | "Size"
        | "Squeeze" | "Unsqueeze" | "If" | "Loop" | "Scan" => 0,
        // A look-up touches what it finds, not the whole table.
        op if op.starts_with("Gather") || op == "Slice" || op == "EmbedLayerNormalization" => {
            written
        }
        _ => read.max(written),
    };
    touched.saturating_mul(PER_ELEMENT)
}

/// For the operators that are bound by arithmetic, how many multiplications they make.
fn multiplications(
    node: &Node,
    inputs: &[Option<Fact>],
    written: u64,
    symbols: &Symbols,
) -> Option<u64> {
    let input = |place: usize| inputs.get(place)?.as_ref();
    let shape = |place| symbols.lengths(&input(place)?.tensor);
    let from_end = |place, back| shape(place)?.iter().rev().nth(back).copied();
    let product = |lengths: &[u64]| lengths.iter().copied().fold(1, u64::saturating_mul);
    let kernel = |place| Some(product(shape(place)?.get(1..)?));
    let (count, each) = match node.op() {
        "MatMul" | "MatMulInteger" | "MatMulNBits" | "QLinearMatMul" => {
            (written, from_end(0, 0).or(from_end(1, 1))?)
        }
        "Gemm" => (written, from_end(1, usize::from(!node.flag("transB")))?),
        "Conv" | "ConvInteger" => (written, kernel(1)?),
        "QLinearConv" => (written, kernel(3)?),
        "ConvTranspose" => (input(0)?.elements, kernel(1)?),
        "LSTM" | "GRU" | "RNN" => (
            product(shape(0)?.get(..2)?),
            input(1)?.elements.saturating_add(input(2)?.elements),
        ),
        // Each query meets each key, and then each value.
        "Attention" | "MultiHeadAttention" | "GroupQueryAttention" => (
            input(0)?.elements.saturating_mul(2),
            from_end(1, 1).or(from_end(0, 1))?,
        ),
        "Einsum" => {
            let terms = node.text("equation")?.split("->").next()?;
            let mut lengths = HashMap::new();
            for (place, term) in terms.split(',').enumerate() {
                lengths.extend(
                    term.trim()
                        .chars()
                        .zip(shape(place)?)
                        .filter(|&(_, n)| n > 1),
                );
            }
            (
                product(&Vec::from_iter(lengths.into_values())).max(written),
                1,
            )
        }
        _ => return None,
    };
    Some(count.saturating_mul(each))
}
