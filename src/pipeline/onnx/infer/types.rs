//! The element types of operators' outputs.

use crate::pipeline::ElementType::{self, Bool, F32, I32, I64, U8};
use crate::pipeline::onnx::proto::{self, Node};

/// Operators whose first output has the type and the shape of their first input.
pub(super) fn keeps_shape(op: &str) -> bool {
    const OPERATORS: &str = "Abs Acos Acosh Asin Asinh Atan Atanh BatchNormalization BiasGelu \
        BitwiseNot Ceil Celu Clip Cos Cosh CumProd CumSum Elu Erf Exp Expm1 FastGelu Floor Gelu \
        GroupNormalization HardSigmoid HardSwish Hardmax InstanceNormalization LRN \
        LayerNormalization LeakyRelu Log Log1p LogCumSumExp LogSoftmax LpNormalization \
        MeanVarianceNormalization Mish Not PRelu QuickGelu RMSNormalization Reciprocal Relu \
        ReverseSequence RotaryEmbedding Round Scatter ScatterElements ScatterND Selu Shrink Sigmoid \
        Sign SimplifiedLayerNormalization Sin Sinh Softmax Softplus Softsign Sqrt Swish Tan Tanh \
        TensorScatter ThresholdedRelu Trilu";
    static SET: Set = Set::new(|| OPERATORS.split(' ').collect());
    SET.contains(op)
}

type Set = std::sync::LazyLock<std::collections::HashSet<&'static str>>;

/// Other operators whose outputs have the type of their first input.
fn keeps_type(op: &str) -> bool {
    const OPERATORS: &str = "Add AffineGrid Attention AveragePool BitShift BitwiseAnd BitwiseOr \
        BitwiseXor CenterCropPad Col2Im Compress Concat Conv ConvTranspose DFT DeformConv \
        DepthToSpace Det Div Dropout Einsum Expand Flatten GRU Gather GatherElements GatherND Gemm \
        GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample GroupQueryAttention Identity LSTM \
        LpPool MatMul MatMulNBits Max MaxPool MaxRoiPool MaxUnpool Mean Min Mod Mul \
        MultiHeadAttention Neg NegativeLogLikelihoodLoss Pad Pow QLinearAdd QLinearMul RNN Range \
        Reshape Resize RoiAlign STFT SkipLayerNormalization SkipSimplifiedLayerNormalization Slice \
        SoftmaxCrossEntropyLoss SpaceToDepth Split Squeeze Sub Sum Tile TopK Transpose Unique \
        Unsqueeze Upsample";
    static SET: Set = Set::new(|| OPERATORS.split(' ').collect());
    op.starts_with("Reduce") || SET.contains(op)
}

/// The type of the output at `place`, given the types of the inputs.
pub(super) fn infer(
    node: &Node,
    place: usize,
    input: impl Fn(usize) -> Option<ElementType>,
) -> Option<ElementType> {
    let named = |attribute| proto::element_type(node.int(attribute)?);
    let has_input = |place: usize| node.input.get(place).is_some_and(|name| !name.is_empty());
    match (node.op(), place) {
        ("And" | "Or" | "Xor" | "Equal" | "IsInf" | "IsNaN", _) | ("Dropout", 1) => Some(Bool),
        ("Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual", _) => Some(Bool),
        ("ArgMax" | "ArgMin" | "NonMaxSuppression" | "NonZero" | "Shape" | "Size", _) => Some(I64),
        ("MaxPool" | "TopK" | "Unique", 1..) | ("SequenceLength", _) => Some(I64),
        ("ConvInteger" | "MatMulInteger", _) => Some(I32),
        ("DynamicQuantizeLinear", 1) => Some(F32),
        ("DynamicQuantizeLinear", _) => Some(U8),
        ("Cast", _) => named("to"),
        ("CastLike" | "Where", _) => input(1),
        ("OneHot", _) => input(2),
        ("QLinearConv" | "QLinearMatMul", _) => input(7),
        ("QuantizeLinear", _) if has_input(2) => input(2),
        ("QuantizeLinear", _) => named("output_dtype").or(Some(U8)),
        ("DequantizeLinear", _) => named("output_dtype").or(input(1)),
        ("ConstantOfShape", _) => node
            .tensor("value")
            .map_or(Some(F32), |value| proto::element_type(value.view.data_type)),
        ("RandomNormal" | "RandomUniform", _) => named("dtype").or(Some(F32)),
        ("Multinomial", _) => named("dtype").or(Some(I32)),
        ("Bernoulli" | "EyeLike" | "RandomNormalLike" | "RandomUniformLike", _) => {
            named("dtype").or(input(0))
        }
        // These are statistics, in a type of their own.
        ("SkipLayerNormalization" | "SkipSimplifiedLayerNormalization", 1 | 2) => None,
        (op, _) if keeps_type(op) || (place == 0 && keeps_shape(op)) => input(0),
        _ => None,
    }
}
