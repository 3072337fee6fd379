//! Picks each operator's shape rule, and brings its arguments into the form that the rule takes.
//!
//! Old opsets have attributes where the rules expect inputs. The rules also trust their
//! arguments, so those that would overflow or exhaust memory are withheld here.

use super::symbols::{MAX_RANK, MAX_VALUES, Symbols, fits, magnitude, narrow, shape_only, vector};
use super::{Fact, constant, types};
use crate::pipeline::onnx::proto::Node;
use rten_shape_inference::{
    BinaryOp, InferShapes, ReductionOp, SymExpr, SymTensor, UnaryOp, VariadicOp, ops,
};
use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A rule's expressions get as deep as its inputs are many.
const MAX_INPUTS: usize = 256;

pub(super) struct Call<'a> {
    pub node: &'a Node,
    pub inputs: Vec<Option<SymTensor>>,
    pub symbols: &'a mut Symbols,
}

/// The shapes of as many of the outputs of `node` as can be told.
pub(super) fn infer(node: &Node, inputs: &[Option<Fact>], symbols: &mut Symbols) -> Vec<SymTensor> {
    if inputs.len() > MAX_INPUTS {
        return Vec::new();
    }
    let inputs = inputs
        .iter()
        .map(|input| Some(input.as_ref()?.tensor.clone()))
        .collect();
    Call {
        node,
        inputs,
        symbols,
    }
    .outputs()
    .unwrap_or_default()
}

impl Call<'_> {
    fn outputs(&mut self) -> Option<Vec<SymTensor>> {
        let node = self.node;
        let int = |name| node.int(name).map(narrow);
        let axis = |default| int("axis").unwrap_or(default);
        let count = |name| {
            u16::try_from(node.int(name)?)
                .ok()
                .filter(|&n| n > 0)
                .map(u32::from)
        };
        let direction = match node.text("direction") {
            Some("bidirectional") => ops::Direction::Bidirectional,
            _ => ops::Direction::Unidirectional,
        };
        match node.op() {
            // Before opset 7, the second operand could stretch along any axis of the first.
            _ if node.flag("broadcast") && node.op() != "Gemm" => self.apply(&UnaryOp),
            "Add" => self.arithmetic(&ops::Add),
            "Sub" => self.arithmetic(&ops::Sub),
            "Mul" => self.arithmetic(&ops::Mul),
            "Div" => self.arithmetic(&ops::Div),
            "Neg" => self.apply(&ops::Neg),
            "Equal" => self.apply(&ops::Equal),
            // The rule would turn three scalars into a vector.
            "Where" if (0..3).all(|place| self.rank(place) == Some(0)) => self.apply(&VariadicOp),
            "Where" => self.apply(&ops::Where),
            "And" | "Or" | "Xor" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual"
            | "Pow" | "Mod" | "BitShift" | "BitwiseAnd" | "BitwiseOr" | "BitwiseXor" => {
                self.apply(&BinaryOp)
            }
            "Max" | "Min" | "Sum" | "Mean" => self.apply(&VariadicOp),
            "Cast" if matches!(node.int("to"), Some(6 | 7)) => self.apply(&ops::Identity),
            "Identity" => self.apply(&ops::Identity),
            "Cast" | "CastLike" | "IsInf" | "IsNaN" | "QuantizeLinear" | "DequantizeLinear"
            | "Bernoulli" | "EyeLike" | "RandomNormalLike" | "RandomUniformLike" => {
                self.apply(&UnaryOp)
            }
            "RandomNormal" | "RandomUniform" => Some(vec![SymTensor::from_shape(
                vector(node.ints("shape")?).values()?.to_vec(),
            )]),
            "Dropout" => self.apply(&ops::Dropout),
            "DynamicQuantizeLinear" => self.apply(&ops::DynamicQuantizeLinear),

            "Shape" => self.apply(&ops::Shape {
                start: int("start"),
                end: int("end"),
            }),
            "Size" => self.multiplying().apply(&ops::Size),
            "Flatten" => self.multiplying().apply(&ops::Flatten { axis: axis(1) }),
            "Reshape" => self.reshape(),
            "Expand" => self.expand(),
            "ConstantOfShape" => self.constant_of_shape(),
            "Range" if (0..3).all(|place| self.values(place).is_none_or(|v| v.len() == 1)) => {
                self.apply(&ops::Range)
            }
            // With an empty list, runtimes differ on whether all axes of length 1 go, or none.
            "Squeeze"
                if self
                    .attribute_input("axes", 1)
                    .values(1)
                    .is_some_and(<[_]>::is_empty) =>
            {
                None
            }
            "Squeeze" => self.apply(&ops::Squeeze),
            "Unsqueeze" => self.unsqueeze(),
            "Transpose" => {
                let perm = node
                    .ints("perm")
                    .map(|p| p.iter().map(|&a| a as usize).collect::<Vec<_>>());
                self.apply(&ops::Transpose {
                    perm: perm.as_deref(),
                })
            }
            "Concat" => self.apply(&ops::Concat { axis: axis(1) }),
            "Split" => self.split(axis(0)),
            "Slice" => self.slice(),
            "Tile" => self.apply(&ops::Tile),
            "Pad" => self.attribute_input("pads", 1).apply(&ops::Pad),
            "Gather" => self.apply(&ops::Gather { axis: axis(0) }),
            "GatherElements" => self.apply(&ops::GatherElements),
            "GatherND" => self.apply(&ops::GatherND {
                batch_dims: count("batch_dims").unwrap_or(0) as usize,
            }),
            "OneHot" => self.apply(&ops::OneHot { axis: axis(-1) }),
            "DepthToSpace" => self.apply(&ops::DepthToSpace {
                block_size: count("blocksize")?,
            }),
            "Resize" | "Upsample" => self.resize(),
            "GridSample" => self.apply(&ops::GridSample),
            "NonZero" => self.apply(&ops::NonZero),
            "NonMaxSuppression" => self.apply(&ops::NonMaxSuppression),
            "TopK" => {
                self.set(1, node.int("k").map(|k| vector(&[k])));
                self.apply(&ops::TopK { axis: int("axis") })
            }
            "ArgMax" | "ArgMin" => self.set(1, Some(vector(&[axis(0).into()]))).reduce(),
            op if op.starts_with("Reduce") => self.attribute_input("axes", 1).reduce(),

            "MatMul" | "MatMulInteger" => self.apply(&ops::MatMul),
            "QLinearMatMul" => self.set(1, self.input(3).cloned()).apply(&ops::MatMul),
            "MatMulNBits" => self.apply(&ops::MatMulNBits),
            // Newer opsets let the first operand have any rank.
            "Gemm" if self.rank(0).is_some_and(|rank| rank != 2) => {
                let mut shape: Vec<_> = self.input(0)?.shape()?.collect();
                let columns = usize::from(!node.flag("transB"));
                *shape.last_mut()? = self.input(1)?.shape()?.nth(columns)?;
                (!node.flag("transA")).then(|| vec![SymTensor::from_shape(shape)])
            }
            "Gemm" => self.apply(&ops::Gemm {
                transpose_a: node.flag("transA"),
                transpose_b: node.flag("transB"),
            }),
            "Einsum" => self.apply(&ops::Einsum {
                equation: node.text("equation")?,
            }),
            "Conv" | "ConvInteger" | "ConvTranspose" => self.window(Some(1)),
            "QLinearConv" => self.window(Some(3)),
            "AveragePool" | "LpPool" | "MaxPool" => self.window(None),
            "GlobalAveragePool" | "GlobalLpPool" | "GlobalMaxPool" => self.apply(&ops::GlobalPool),
            "LSTM" if !node.flag("layout") => self.apply(&ops::LSTM { direction }),
            "GRU" if !node.flag("layout") => self.apply(&ops::GRU { direction }),
            "Attention" => self.apply(&ops::Attention {
                q_num_heads: count("q_num_heads"),
                kv_num_heads: count("kv_num_heads"),
            }),
            "MultiHeadAttention" => self.apply(&ops::MultiHeadAttention {
                num_heads: count("num_heads")?,
            }),
            "GroupQueryAttention" => self.apply(&ops::GroupQueryAttention {
                num_heads: count("num_heads")?,
                kv_num_heads: count("kv_num_heads")?,
            }),
            "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => {
                self.apply(&ops::SkipLayerNormalization)
            }
            op if types::keeps_shape(op) => self.apply(&UnaryOp),
            _ => None,
        }
    }

    pub fn apply(&mut self, rule: &dyn InferShapes) -> Option<Vec<SymTensor>> {
        let inputs = std::mem::take(&mut self.inputs).into();
        // A rule that trips over a malformed model should cost one shape, not the split.
        catch_unwind(AssertUnwindSafe(|| {
            rule.infer_shapes(inputs, &mut self.symbols.fresh)
        }))
        .ok()?
        .ok()
    }

    pub fn input(&self, place: usize) -> Option<&SymTensor> {
        self.inputs.get(place)?.as_ref()
    }

    fn values(&self, place: usize) -> Option<&[SymExpr]> {
        self.input(place)?.values()
    }

    fn rank(&self, place: usize) -> Option<usize> {
        self.input(place)?.ndim()
    }

    /// Replaces the input at `place`, if there is a `tensor`.
    fn set(&mut self, place: usize, tensor: Option<SymTensor>) -> &mut Self {
        if tensor.is_some() {
            self.inputs.resize(self.inputs.len().max(place + 1), None);
            self.inputs[place] = tensor;
        }
        self
    }

    /// Turns an old opset's attribute into the input that replaced it.
    fn attribute_input(&mut self, attribute: &str, place: usize) -> &mut Self {
        self.set(place, self.node.ints(attribute).map(vector))
    }

    pub fn same_rank(&mut self) -> Option<Vec<SymTensor>> {
        let rank = self.rank(0)?;
        Some(vec![SymTensor::from_shape(
            self.symbols.fresh.gen_shape(rank),
        )])
    }

    fn arithmetic(&mut self, rule: &dyn InferShapes) -> Option<Vec<SymTensor>> {
        let largest = |place| {
            self.values(place)
                .unwrap_or_default()
                .iter()
                .map(magnitude)
                .fold(0, u64::max)
        };
        let safe = fits((largest(0) + 1).saturating_mul(largest(1) + 1));
        self.apply(if safe { rule } else { &BinaryOp })
    }

    /// Prepares for a rule that multiplies the lengths of the first input.
    fn multiplying(&mut self) -> &mut Self {
        let shape = self.input(0).and_then(SymTensor::shape).map(Vec::from_iter);
        let safe = shape.map(|shape| self.symbols.multipliable(shape.into_iter()));
        self.set(0, safe.map(SymTensor::from_shape))
    }

    /// Prepares for a rule that makes an axis for each element of the input at `place`.
    fn given_shape(&mut self, place: usize) -> Option<&mut Self> {
        let too_long =
            matches!(self.input(place)?.size(0), Some(SymExpr::Value(n)) if n as usize > MAX_RANK);
        (!too_long).then_some(self)
    }

    fn reshape(&mut self) -> Option<Vec<SymTensor>> {
        self.attribute_input("shape", 1).given_shape(1)?;
        if let (Some(values), Some([_])) = (self.values(0), self.values(1)) {
            return Some(vec![SymTensor::from_vec(values.to_vec())]);
        }
        let target = self.values(1).map(<[_]>::to_vec);
        let target = target.map(|target| self.symbols.multipliable(target.into_iter()));
        let rule = ops::Reshape {
            allow_zero: self.node.flag("allowzero"),
        };
        // A 0 copies a length of the input, which would then be counted into the product twice.
        let (copies, data) = (!rule.allow_zero, self.input(0)?);
        let divisor = target
            .iter()
            .flatten()
            .enumerate()
            .map(|(axis, length)| match length {
                SymExpr::Value(0) if copies => {
                    data.size(axis).map_or(1, |copied| magnitude(&copied))
                }
                length => magnitude(length),
            });
        if !fits(divisor.fold(1, u64::saturating_mul)) {
            self.set(0, Some(super::symbols::unknown()));
        }
        self.set(1, target.map(SymTensor::from_vec))
            .multiplying()
            .apply(&rule)
    }

    fn expand(&mut self) -> Option<Vec<SymTensor>> {
        self.given_shape(1)?;
        // The rule fails on an unknown shape that is shorter than the data's.
        if let (None, Some(SymExpr::Value(length))) = (self.values(1), self.input(1)?.size(0)) {
            let rank = self.rank(0)?.max(length as usize);
            self.set(1, Some(SymTensor::from_fixed_shape(&[rank])));
        }
        self.apply(&ops::Expand)
    }

    fn constant_of_shape(&mut self) -> Option<Vec<SymTensor>> {
        let is_small =
            matches!(self.values(0), Some([SymExpr::Value(n)]) if *n as usize <= MAX_VALUES);
        let value = self.node.tensor("value").filter(|_| is_small);
        let value = value
            .and_then(|value| constant::integers(&value)?.pop())
            .map(narrow);
        self.given_shape(0)?.apply(&ops::ConstantOfShape { value })
    }

    fn unsqueeze(&mut self) -> Option<Vec<SymTensor>> {
        let axes = self
            .attribute_input("axes", 1)
            .input(1)?
            .to_constant()?
            .into_vec();
        let rank = (self.rank(0)? + axes.len()) as i32;
        let distinct: HashSet<_> = axes.iter().map(|axis| axis.rem_euclid(rank)).collect();
        (distinct.len() == axes.len()).then(|| self.apply(&ops::Unsqueeze))?
    }

    fn split(&mut self, axis: i32) -> Option<Vec<SymTensor>> {
        if self.attribute_input("split", 1).input(1).is_none() {
            let rank = self.rank(0).filter(|&rank| rank > 0)?;
            let length = self.input(0)?.size(axis.rem_euclid(rank as i32) as usize)?;
            let parts = i32::from(u16::try_from(self.node.output.len()).ok()?);
            let part = length.div_ceil(&parts.into());
            let last = length - part.clone() * (parts - 1).into();
            let sizes = (1..parts).map(|_| part.clone()).chain([last]).collect();
            self.set(1, Some(SymTensor::from_vec(sizes)));
        }
        self.apply(&ops::Split {
            axis,
            num_outputs: None,
        })
    }

    fn slice(&mut self) -> Option<Vec<SymTensor>> {
        self.attribute_input("starts", 1)
            .attribute_input("ends", 2)
            .attribute_input("axes", 3);
        if self
            .values(4)
            .is_some_and(|steps| steps.contains(&SymExpr::Value(0)))
        {
            return None;
        }
        if self.input(3).is_none() {
            let axes = self
                .values(1)
                .map(|starts| vector(&Vec::from_iter(0..starts.len() as i64)));
            self.set(3, axes);
        }
        let forwards =
            |steps: &[SymExpr]| steps.iter().all(|step| matches!(step, SymExpr::Value(1..)));
        // Going backwards, runtimes differ on bounds that lie outside the axis.
        let is_disputed = self.input(4).is_some()
            && !self.values(4).is_some_and(forwards)
            && !self.has_plain_bounds().unwrap_or(false);
        let sliced = self.apply(&ops::Slice)?.pop()?;
        if !is_disputed {
            return Some(vec![sliced]);
        }
        let dims = sliced.shape()?.map(|dim| self.symbols.about(&dim));
        Some(vec![SymTensor::from_shape(dims.collect())])
    }

    /// Whether a slice starts inside each axis, and none of its ends is the largest integer.
    fn has_plain_bounds(&self) -> Option<bool> {
        let constant = |place| Some(self.input(place)?.to_constant()?.into_vec());
        let (rank, ends) = (self.rank(0)? as i32, constant(2)?);
        let inside = constant(1)?
            .into_iter()
            .zip(constant(3)?)
            .all(|(start, axis)| {
                let length = axis
                    .checked_rem_euclid(rank)
                    .and_then(|axis| self.input(0)?.size(axis as usize));
                !matches!(length, Some(SymExpr::Value(n)) if !(-n..n).contains(&start))
            });
        Some(inside && !ends.contains(&i32::MAX))
    }

    fn resize(&mut self) -> Option<Vec<SymTensor>> {
        let node = self.node;
        let keeps_ratio = node
            .text("keep_aspect_ratio_policy")
            .is_some_and(|p| p != "stretch");
        let crops = node.text("coordinate_transformation_mode") == Some("tf_crop_and_resize");
        if keeps_ratio || crops || node.attribute("axes").is_some() {
            return self.same_rank();
        }
        self.set(
            1,
            node.attribute("scales")
                .map(|scales| constant::floats(&scales.floats)),
        );
        self.apply(if self.inputs.len() == 2 {
            &ops::Upsample
        } else {
            &ops::Resize
        })
    }

    fn reduce(&mut self) -> Option<Vec<SymTensor>> {
        if self.input(1).is_none() || self.values(1).is_some_and(<[_]>::is_empty) {
            if self.node.flag("noop_with_empty_axes") {
                return Some(vec![shape_only(self.input(0)?)]);
            }
            self.inputs.truncate(1);
        }
        self.apply(&ReductionOp {
            axes: None,
            keep_dims: self.node.int("keepdims") != Some(0),
        })
    }
}
