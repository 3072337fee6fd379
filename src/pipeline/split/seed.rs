//! Pass 7: says where each stage's backward pass starts.

use super::index::Index;
use super::propagate::Layout;
use crate::pipeline::{Edge, Seed};
use std::collections::BTreeSet;

/// The last stage starts from the loss, and the others from the gradients of what they sent.
pub(super) fn seed(
    index: &Index,
    layout: &Layout,
    gradients: &[bool],
    edges: &[Edge],
) -> Vec<Vec<Seed>> {
    let last = layout.stages.len() - 1;
    let mut returning = vec![BTreeSet::new(); last];
    for edge in edges.iter().filter(|edge| edge.gradient) {
        returning[edge.from].insert(edge.value.clone());
    }
    let losses = match &index.loss {
        Some(loss) => std::slice::from_ref(loss),
        None => &layout.stages[last].results,
    };
    let losses = losses.iter().filter(|&&value| gradients[value]);
    let losses = losses.map(|&value| Seed::Loss(index.values[value].0.name.clone()));
    let received = returning
        .into_iter()
        .map(|names| names.into_iter().map(Seed::Received).collect());
    received.chain([losses.collect()]).collect()
}
