//! An ONNX graph, decoded with its subgraphs.

use super::proto::{
    self, Decoded, Named, Node, SparseTensor, Tensor, ValueInfo, decode_all, field,
};
use crate::Result;
use prost::bytes::Bytes;
use std::collections::{BTreeSet, HashSet};

/// A `Constant` node with more elements than this holds a weight, as some exporters write them.
const LARGEST_PLAIN_CONSTANT: u64 = 64;

pub(super) struct Body {
    pub bytes: Bytes,
    pub operations: Vec<Operation>,
    pub stored: Vec<Stored>,
    pub inputs: Vec<Decoded<ValueInfo>>,
    pub outputs: Vec<Decoded<ValueInfo>>,
    pub value_infos: Vec<Decoded<ValueInfo>>,
    pub annotations: Vec<Decoded<Named>>,
}

pub(super) struct Operation {
    pub node: Node,
    pub bytes: Bytes,
    /// Its subgraphs.
    pub bodies: Vec<Body>,
}

/// An initializer, dense or sparse, or a large constant.
pub(super) struct Stored {
    pub tensor: Decoded<Tensor>,
    /// The field of the graph that holds it, and that field's content.
    pub field: (usize, Bytes),
}

impl Body {
    pub fn decode(bytes: &Bytes) -> Result<Self> {
        let graph: proto::Graph = proto::decode(bytes)?;
        let mut stored = Vec::new();
        for tensor in decode_all::<Tensor>(&graph.initializer)? {
            stored.push(Stored {
                field: (field::GRAPH_INITIALIZER, tensor.bytes.clone()),
                tensor,
            });
        }
        for Decoded { view, bytes } in decode_all::<SparseTensor>(&graph.sparse_initializer)? {
            let tensor = Decoded {
                view: Tensor {
                    dims: view.dims,
                    ..view.values
                },
                bytes: Bytes::new(),
            };
            stored.push(Stored {
                tensor,
                field: (field::GRAPH_SPARSE_INITIALIZER, bytes),
            });
        }
        let mut operations = Vec::new();
        for Decoded { view: node, bytes } in decode_all::<Node>(&graph.node)? {
            if let ("Constant", [output]) = (node.op(), &node.output[..])
                && let Some(mut tensor) = node.tensor("value")
                && tensor.view.elements() > LARGEST_PLAIN_CONSTANT
            {
                tensor.view.name = output.clone();
                stored.push(Stored {
                    tensor,
                    field: (field::GRAPH_NODE, bytes),
                });
                continue;
            }
            let mut bodies = Vec::new();
            for attribute in &node.attribute {
                for graph in attribute.g.iter().chain(&attribute.graphs) {
                    bodies.push(Self::decode(graph)?);
                }
            }
            operations.push(Operation {
                node,
                bytes,
                bodies,
            });
        }
        Ok(Self {
            bytes: bytes.clone(),
            operations,
            stored,
            inputs: decode_all(&graph.input)?,
            outputs: decode_all(&graph.output)?,
            value_infos: decode_all(&graph.value_info)?,
            annotations: decode_all(&graph.quantization_annotation)?,
        })
    }

    /// The names that it reads from the graphs around it.
    fn captures(&self) -> impl Iterator<Item = &str> {
        let mut own: HashSet<_> = self.operations.iter().flat_map(Operation::writes).collect();
        own.extend(self.inputs.iter().map(|input| input.view.name.as_str()));
        own.extend(
            self.stored
                .iter()
                .map(|stored| stored.tensor.view.name.as_str()),
        );
        let outputs = self.outputs.iter().map(|output| output.view.name.as_str());
        let reads = self
            .operations
            .iter()
            .flat_map(Operation::reads)
            .chain(outputs);
        reads.filter(move |name| !name.is_empty() && !own.contains(name))
    }
}

impl Operation {
    /// Its name, or for want of one that of its first output.
    pub fn name(&self) -> &str {
        match self.node.name.as_str() {
            "" => self.writes().next().unwrap_or(&self.node.op_type),
            name => name,
        }
    }

    /// Its inputs without the omitted ones, and what its subgraphs capture.
    pub fn reads(&self) -> BTreeSet<&str> {
        let captured = self.bodies.iter().flat_map(Body::captures);
        present(&self.node.input).chain(captured).collect()
    }

    pub fn writes(&self) -> impl Iterator<Item = &str> {
        present(&self.node.output)
    }

    pub fn is_random(&self) -> bool {
        let op = self.node.op();
        op.starts_with("Random")
            || matches!(op, "" | "Bernoulli" | "Multinomial" | "Sampling")
            || op.contains("Dropout")
            || self
                .bodies
                .iter()
                .any(|body| body.operations.iter().any(Self::is_random))
    }
}

fn present(names: &[String]) -> impl Iterator<Item = &str> {
    names
        .iter()
        .map(String::as_str)
        .filter(|name| !name.is_empty())
}
