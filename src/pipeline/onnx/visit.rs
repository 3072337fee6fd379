//! Visits every tensor of a message, however deep, and keeps the file within its limits.

use super::proto::field::*;
use super::refuse;
use super::wire::{MessageBuilder, fields};
use crate::Result;
use prost::bytes::Bytes;

/// Protobuf's own readers stop at about this depth. It bounds all recursion in this module's parent.
const MAX_NESTING: usize = 32;
/// The most nodes, names, attributes and other entries. It bounds the memory that they take.
const MAX_ENTRIES: usize = 20_000_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Model,
    Graph,
    Function,
    Node,
    Attribute,
    Sparse,
    Tensor,
}

impl Kind {
    /// The kind of a field that can hold tensors.
    pub fn child(self, number: usize) -> Option<Self> {
        Some(match (self, number) {
            (Self::Model, MODEL_GRAPH) => Self::Graph,
            (Self::Model, MODEL_FUNCTION) => Self::Function,
            (Self::Graph, GRAPH_NODE) | (Self::Function, FUNCTION_NODE) => Self::Node,
            (Self::Graph, GRAPH_INITIALIZER) => Self::Tensor,
            (Self::Graph, GRAPH_SPARSE_INITIALIZER) => Self::Sparse,
            (Self::Node, NODE_ATTRIBUTE) | (Self::Function, FUNCTION_DEFAULT) => Self::Attribute,
            (Self::Attribute, ATTRIBUTE_GRAPH | ATTRIBUTE_GRAPHS) => Self::Graph,
            (Self::Attribute, ATTRIBUTE_TENSOR | ATTRIBUTE_TENSORS) => Self::Tensor,
            (Self::Attribute, ATTRIBUTE_SPARSE | ATTRIBUTE_SPARSES) => Self::Sparse,
            (Self::Sparse, SPARSE_VALUES | SPARSE_INDICES) => Self::Tensor,
            _ => return None,
        })
    }
}

/// Calls `visit` on each tensor. It may return a replacement.
pub(super) struct TensorVisitor<F> {
    visit: F,
    entries: usize,
}

impl<F: FnMut(&Bytes) -> Result<Option<MessageBuilder>>> TensorVisitor<F> {
    pub fn new(visit: F) -> Self {
        Self { visit, entries: 0 }
    }

    /// `message`, with the replacements.
    pub fn rewrite(&mut self, kind: Kind, message: &Bytes) -> Result<MessageBuilder> {
        Ok(self
            .changed(kind, message, 0)?
            .unwrap_or_else(|| message.clone().into()))
    }

    fn changed(
        &mut self,
        kind: Kind,
        message: &Bytes,
        nesting: usize,
    ) -> Result<Option<MessageBuilder>> {
        if kind == Kind::Tensor {
            return (self.visit)(message);
        }
        if nesting > MAX_NESTING {
            return Err(refuse(format!(
                "subgraphs are nested more than {MAX_NESTING} deep"
            )));
        }
        let mut builder = MessageBuilder::default();
        let (mut copied, mut end) = (0, 0);
        for field in fields(message) {
            let field = field?;
            let start = end;
            end += field.whole.len();
            let Some(content) = field.content else {
                continue;
            };
            self.entries += 1;
            if self.entries > MAX_ENTRIES {
                return Err(refuse(format!(
                    "it has more than {MAX_ENTRIES} nodes, names and attributes"
                )));
            }
            if let Some(child) = kind.child(field.number)
                && let deeper = usize::from((kind, child) == (Kind::Attribute, Kind::Graph))
                && let Some(replacement) = self.changed(child, &content, nesting + deeper)?
            {
                builder.push(message.slice(copied..start));
                builder.push_field(field.number, replacement);
                copied = end;
            }
        }
        if copied == 0 {
            return Ok(None);
        }
        builder.push(message.slice(copied..));
        Ok(Some(builder))
    }
}
