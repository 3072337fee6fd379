//! Pass 1: marks all that lies downstream of a trainable parameter.

use super::index::{Index, Source};
use crate::pipeline::ElementType;

/// For each value, whether it needs a gradient. Integers and booleans neither get nor pass one.
pub(super) fn mark_gradients(index: &Index) -> Vec<bool> {
    let trainable =
        |source| matches!(source, Source::Parameter(p) if index.graph.parameters[p].trainable);
    let mut marked: Vec<_> = index
        .values
        .iter()
        .map(|&(_, source)| trainable(source))
        .collect();
    for &node in &index.order {
        if index.reads[node].iter().any(|&value| marked[value]) {
            for value in index.writes[node].clone() {
                marked[value] = index.values[value]
                    .0
                    .element
                    .is_none_or(ElementType::is_differentiable);
            }
        }
    }
    marked
}
