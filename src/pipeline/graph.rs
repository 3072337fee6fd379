//! A model as the split sees it: who computes what from what, and at what cost.

use super::{CostSource, Value};

/// A model's data flow. Nodes name their inputs, and may stand in any order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Graph {
    /// The data. Each stage that needs an input reads it for itself.
    pub inputs: Vec<Value>,
    /// The weights, and other stored tensors.
    pub parameters: Vec<Parameter>,
    /// The operations.
    pub nodes: Vec<Node>,
    /// The names of the results, apart from the loss.
    pub outputs: Vec<String>,
    /// The name of the value that training minimises.
    pub loss: Option<String>,
    /// `None` if the costs are the caller's own.
    pub(super) costs: Option<CostSource>,
}

/// A stored tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name, type and size.
    pub value: Value,
    /// Whether it gets a gradient.
    pub trainable: bool,
}

impl Parameter {
    /// A weight that training changes.
    pub fn trainable(value: Value) -> Self {
        Self {
            value,
            trainable: true,
        }
    }

    /// A constant, or a weight that training leaves alone.
    pub fn frozen(value: Value) -> Self {
        Self {
            value,
            trainable: false,
        }
    }
}

/// An operation of any size, from one addition to a whole layer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// What labels match, and errors name.
    pub name: String,
    /// The names of the values that it reads.
    pub inputs: Vec<String>,
    /// The values that it computes.
    pub outputs: Vec<Value>,
    /// Its cost, in any unit that the graph's nodes have in common. To be weighed against a
    /// [bandwidth](super::SplitOptions::bandwidth), it is in nanoseconds.
    pub compute: u64,
    /// Whether two runs can differ. Such a node is never copied to a second stage.
    pub random: bool,
    /// Whether each stage that reads its outputs runs it too. It reads from no other such node.
    pub(super) copied: bool,
    /// Whether its cost rests on a guess.
    pub(super) guessed: bool,
}

impl Node {
    /// A deterministic node that costs 1.
    pub fn new(
        name: impl Into<String>,
        inputs: impl IntoIterator<Item: Into<String>>,
        outputs: impl IntoIterator<Item = Value>,
    ) -> Self {
        Self {
            name: name.into(),
            inputs: inputs.into_iter().map(Into::into).collect(),
            outputs: outputs.into_iter().collect(),
            compute: 1,
            random: false,
            copied: false,
            guessed: false,
        }
    }

    /// The same node, at another cost.
    pub fn costing(self, compute: u64) -> Self {
        Self { compute, ..self }
    }
}
