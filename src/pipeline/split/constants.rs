//! Finds the constant-only nodes, which are copied to the stages that need them.

use super::index::{Index, Source};

/// For each node, whether it depends on stored tensors alone, and no `pinned` node.
pub(in crate::pipeline) fn constant_only(
    index: &Index,
    pinned: impl Fn(usize) -> bool,
) -> Vec<bool> {
    let mut constant = vec![false; index.graph.nodes.len()];
    for &node in &index.order {
        let is_constant = |&value: &usize| match index.values[value].1 {
            Source::Input => false,
            Source::Parameter(_) => true,
            Source::Node(producer) => constant[producer],
        };
        constant[node] = !index.graph.nodes[node].random
            && !pinned(node)
            && index.reads[node].iter().all(is_constant);
    }
    constant
}
