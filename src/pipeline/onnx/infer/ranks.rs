//! The number of axes of an output whose lengths no rule can tell. A cut needs no more.

use super::Fact;
use crate::pipeline::onnx::proto::Node;
use rten_shape_inference::SymExpr;

/// Whether the lengths or values of the inputs can change the number of axes of the outputs.
pub(super) fn can_vary(op: &str) -> bool {
    op.starts_with("Reduce")
        || matches!(
            op,
            "ConstantOfShape"
                | "Expand"
                | "GatherND"
                | "If"
                | "Loop"
                | "Reshape"
                | "Scan"
                | "Squeeze"
                | "Unsqueeze"
        )
}

pub(super) fn infer(node: &Node, place: usize, inputs: &[Option<Fact>]) -> Option<usize> {
    let tensor = |place: usize| Some(&inputs.get(place)?.as_ref()?.tensor);
    let rank = |place| tensor(place)?.ndim();
    let length = |place| match tensor(place)?.size(0)? {
        SymExpr::Value(length @ 1..) if rank(place) == Some(1) => Some(length as usize),
        _ => None,
    };
    match (node.op(), place) {
        ("Size" | "SequenceLength", _) => Some(0),
        ("Range" | "Shape" | "BlackmanWindow" | "HammingWindow" | "HannWindow", _)
        | ("Unique", 1..) => Some(1),
        ("Flatten" | "MelWeightMatrix" | "Multinomial" | "NonZero", _) => Some(2),
        ("Compress" | "Unique", _) if node.attribute("axis").is_none() => Some(1),
        ("GRU" | "LSTM" | "RNN", 1..) => Some(3),
        ("GRU" | "LSTM" | "RNN" | "MaxRoiPool" | "RoiAlign" | "STFT" | "SpaceToDepth", _) => {
            Some(4)
        }
        ("Conv" | "ConvInteger" | "ConvTranspose" | "DeformConv", _) => rank(0).or(rank(1)),
        ("Concat", _) => (0..inputs.len()).find_map(rank),
        (
            "AveragePool" | "CenterCropPad" | "Compress" | "DFT" | "LpPool" | "MaxPool"
            | "MaxUnpool" | "Pad" | "QLinearConv" | "Resize" | "Slice" | "Split" | "Tile" | "TopK"
            | "Unique" | "Upsample",
            _,
        ) => rank(0),
        ("Unsqueeze", _) => Some(rank(0)? + length(1)?),
        ("Squeeze", _) => rank(0)?.checked_sub(length(1)?),
        (op, _) if op.starts_with("Reduce") && node.int("keepdims") != Some(0) => rank(0),
        _ => None,
    }
}
