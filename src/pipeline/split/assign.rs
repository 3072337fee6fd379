//! Pass 2: assigns nodes to stages from the user's labels, or else from automatic cuts.

use super::constants::constant_only;
use super::index::Index;
use super::{SplitOptions, balance, refuse};
use crate::Result;
use std::collections::{BTreeSet, HashMap};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Assignment {
    Stage(usize),
    /// Follows its producers.
    Unlabelled,
    /// Goes to every stage that needs it.
    Copied,
}

pub(super) fn assign(
    index: &Index,
    gradients: &[bool],
    options: &SplitOptions,
) -> Result<Vec<Assignment>> {
    let mut stages = vec![None; index.graph.nodes.len()];
    if options.stages > 1 && !options.labels.is_empty() {
        stages = match_labels(index, options)?;
    }
    // Exporters name a constant after the first layer that uses it, so its label means little.
    // Work on a trainable weight stays where the user put it.
    let pinned =
        |node: usize| stages[node].is_some() && index.writes[node].clone().any(|v| gradients[v]);
    let mut copied = constant_only(index, pinned);
    for (copied, node) in copied.iter_mut().zip(&index.graph.nodes) {
        *copied |= node.copied;
    }
    if options.labels.is_empty() && (options.stages > 1 || options.memory_limit(0).is_some()) {
        stages = balance::choose_cuts(index, &copied, options)?;
    }
    let assignments = stages.into_iter().zip(copied).map(|pair| match pair {
        (_, true) => Assignment::Copied,
        (Some(stage), false) => Assignment::Stage(stage),
        (None, false) => Assignment::Unlabelled,
    });
    Ok(assignments.collect())
}

fn match_labels(index: &Index, options: &SplitOptions) -> Result<Vec<Option<usize>>> {
    let mut labels = HashMap::new();
    for (prefix, stage) in &options.labels {
        if *stage >= options.stages {
            let last = options.stages - 1;
            return Err(refuse(format!(
                "the label {prefix:?} names stage {stage}, but the stages are 0 to {last}"
            )));
        }
        if let Some((other, _)) = labels.insert(prefix.as_str(), (*stage, false))
            && other != *stage
        {
            return Err(refuse(format!(
                "the label {prefix:?} names both stage {other} and stage {stage}"
            )));
        }
    }

    let lengths: BTreeSet<_> = labels.keys().map(|prefix| prefix.len()).collect();
    let nodes = &index.graph.nodes;
    let mut stages = vec![None; nodes.len()];
    for (node, label) in nodes.iter().zip(&mut stages) {
        for prefix in lengths
            .range(..=node.name.len())
            .filter_map(|&n| node.name.get(..n))
        {
            if let Some((stage, matched)) = labels.get_mut(prefix) {
                (*label, *matched) = (Some(*stage), true);
            }
        }
    }

    let Some((prefix, _)) = options.labels.iter().find(|(p, _)| !labels[p.as_str()].1) else {
        return Ok(stages);
    };
    let likeness = |name: &&String| {
        let common = name.bytes().zip(prefix.bytes()).take_while(|(a, b)| a == b);
        (name.contains(prefix.as_str()), common.count())
    };
    let nearest = nodes
        .iter()
        .rev()
        .map(|node| &node.name)
        .max_by_key(likeness);
    let hint = nearest
        .map(|name| format!("; the nearest is {name:?}"))
        .unwrap_or_default();
    Err(refuse(format!(
        "the label {prefix:?} matches the start of no node's name{hint}"
    )))
}
