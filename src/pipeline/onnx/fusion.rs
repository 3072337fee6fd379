//! Keeps cuts out of the groups of nodes that runtimes fuse into one kernel.

use super::body::Body;
use crate::Result;
use crate::pipeline::Graph;
use crate::pipeline::split::{Index, Source, constant_only};
use crate::pipeline::value::Cut;

/// How many nodes apart the members of a group can stand. A value that is read from further away
/// would bar every cut in between.
const REACH: usize = 8;

/// Marks the values inside groups, and has each stage dequantise what it reads for itself.
pub(super) fn mark_groups(body: &Body, graph: &mut Graph) -> Result<()> {
    let index = Index::new(graph)?;
    let flow = Flow::new(body, &index);
    let mut copied = vec![false; graph.nodes.len()];
    let mut cuts = Vec::new();
    for &node in &index.order {
        let gives_result = index.writes[node]
            .clone()
            .any(|value| flow.is_result(value));
        copied[node] = flow.op(node) == "DequantizeLinear"
            && !gives_result
            && !index.producers(node).any(|producer| copied[producer]);
        for (place, value) in index.writes[node].clone().enumerate() {
            cuts.push((node, place, flow.cut(node, value)));
        }
    }
    for (node, place, cut) in cuts {
        graph.nodes[node].copied = copied[node];
        let value = &mut graph.nodes[node].outputs[place];
        value.cut = value.cut.max(cut);
    }
    Ok(())
}

struct Flow<'a> {
    body: &'a Body,
    index: &'a Index<'a>,
    constant: Vec<bool>,
    readers: Vec<Vec<usize>>,
    /// For each node, how many that are not constant-only run before it.
    place: Vec<usize>,
    /// For each node, how many products and convolutions run before it.
    products: Vec<usize>,
}

impl<'a> Flow<'a> {
    fn new(body: &'a Body, index: &'a Index<'a>) -> Self {
        let constant = constant_only(index, |_| false);
        let mut readers = vec![Vec::new(); index.values.len()];
        let mut place = vec![0; constant.len()];
        let (mut products, mut count) = (place.clone(), 0);
        for (at, &node) in index
            .order
            .iter()
            .filter(|&&node| !constant[node])
            .enumerate()
        {
            (place[node], products[node]) = (at, count);
            count += usize::from(is_product(body.operations[node].node.op()));
            index.reads[node]
                .iter()
                .for_each(|&value| readers[value].push(node));
        }
        Self {
            body,
            index,
            constant,
            readers,
            place,
            products,
        }
    }

    fn op(&self, node: usize) -> &str {
        self.body.operations[node].node.op()
    }

    fn is_result(&self, value: usize) -> bool {
        self.index.results.binary_search(&value).is_ok()
    }

    fn reads_from(&self, node: usize, op: &str) -> bool {
        self.index
            .producers(node)
            .any(|producer| self.op(producer) == op)
    }

    fn cut(&self, node: usize, value: usize) -> Cut {
        let readers = &self.readers[value];
        let near = |&reader: &usize| self.is_near(node, reader) && self.fuses(node, reader);
        if self.constant[node] || self.is_result(value) || readers.is_empty() {
            Cut::Allowed
        } else if self.is_inside_quantised_operator(node, readers) {
            Cut::Quantised
        } else if self.is_dynamically_quantised(node) || readers.iter().all(near) {
            Cut::Avoided
        } else {
            Cut::Allowed
        }
    }

    /// DequantizeLinear, an operator, perhaps an activation, and QuantizeLinear.
    fn is_inside_quantised_operator(&self, node: usize, readers: &[usize]) -> bool {
        let dequantises = |node| self.reads_from(node, "DequantizeLinear");
        let clamps = |node| matches!(self.op(node), "Relu" | "Clip");
        let quantise = |readers: &[usize]| {
            !readers.is_empty() && readers.iter().all(|&r| self.op(r) == "QuantizeLinear")
        };
        match readers {
            _ if quantise(readers) => {
                dequantises(node) || (clamps(node) && self.index.producers(node).any(dequantises))
            }
            &[clamp] if clamps(clamp) && dequantises(node) => self.index.writes[clamp]
                .clone()
                .all(|value| quantise(&self.readers[value])),
            _ => false,
        }
    }

    /// The integers and scales on their way from DynamicQuantizeLinear to the product.
    fn is_dynamically_quantised(&self, node: usize) -> bool {
        const OP: &str = "DynamicQuantizeLinear";
        self.op(node) == OP || (self.op(node) == "Mul" && self.reads_from(node, OP))
    }

    /// A value that passes a product by is a residual, unless it is the operand of the next one.
    fn is_near(&self, node: usize, reader: usize) -> bool {
        let passed =
            self.products[reader] - self.products[node] - usize::from(is_product(self.op(node)));
        self.place[reader] <= self.place[node] + REACH
            && (passed == 0 || is_product(self.op(reader)))
    }

    fn fuses(&self, node: usize, reader: usize) -> bool {
        let varies = |&&value: &&usize| match self.index.values[value].1 {
            Source::Input => true,
            Source::Parameter(_) => false,
            Source::Node(producer) => !self.constant[producer],
        };
        let has_one_variable =
            |node: usize| self.index.reads[node].iter().filter(varies).count() == 1;
        match (self.op(node), self.op(reader)) {
            // A convolution also takes the sum with a residual.
            ("Conv" | "ConvInteger" | "ConvTranspose", next) => is_pointwise(next),
            ("Gemm" | "MatMul" | "MatMulInteger" | "MatMulNBits", next) => {
                is_pointwise(next) && has_one_variable(reader)
            }
            ("Pad", "AveragePool" | "Conv" | "MaxPool") | ("Transpose", "Gemm" | "MatMul") => true,
            ("Div" | "Mul", "MatMul") => has_one_variable(node),
            ("Add", "LayerNormalization" | "RMSNormalization" | "Softmax") => true,
            // Exporters spell normalisations and activations out as such runs.
            (op, next) => is_pointwise(op) && is_pointwise(next),
        }
    }
}

fn is_product(op: &str) -> bool {
    op.starts_with("Conv") || op.starts_with("MatMul") || op == "Gemm"
}

fn is_pointwise(op: &str) -> bool {
    const OPERATORS: &str = "Add BatchNormalization Cast Clip Div Elu Erf FastGelu Gelu HardSigmoid \
        HardSwish LeakyRelu Mul Pow QuickGelu Reciprocal ReduceMean Relu Sigmoid Sqrt Sub Tanh";
    OPERATORS.split(' ').any(|known| known == op)
}
