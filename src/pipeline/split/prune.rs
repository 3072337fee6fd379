//! Pass 8: leaves each stage only its own nodes, and the parameters that they use.

use super::index::{Index, Source};
use super::propagate::Layout;
use crate::pipeline::{Edge, Graph, StagePlan};
use std::collections::{BTreeSet, HashSet};

/// Each stage's graph, and its entry in the plan without the seeds.
pub(super) fn prune(
    index: &Index,
    layout: &Layout,
    edges: &[Edge],
) -> impl Iterator<Item = (Graph, StagePlan)> {
    let mut sent = vec![BTreeSet::new(); layout.stages.len()];
    for edge in edges {
        sent[edge.from].insert(index.by_name[edge.value.as_str()]);
    }
    sent.into_iter()
        .enumerate()
        .map(move |(stage, sent)| keep(index, layout, stage, sent))
}

fn keep(index: &Index, layout: &Layout, stage: usize, sent: BTreeSet<usize>) -> (Graph, StagePlan) {
    let (whole, contents) = (index.graph, &layout.stages[stage]);
    let (mut graph, mut plan) = (Graph::default(), StagePlan::default());
    for &number in &contents.needs {
        match index.values[number] {
            (value, Source::Input) => {
                plan.inputs.push(value.name.clone());
                graph.inputs.push(value.clone());
            }
            (value, Source::Parameter(parameter)) => {
                plan.parameters.push(value.name.clone());
                plan.parameter_bytes = plan.parameter_bytes.saturating_add(value.bytes);
                graph.parameters.push(whole.parameters[parameter].clone());
            }
            (value, Source::Node(node)) => {
                if layout.stage_of[node].is_some_and(|own| own != stage) {
                    graph.inputs.push(value.clone());
                }
            }
        }
    }
    for &number in &contents.nodes {
        let node = &whole.nodes[number];
        if layout.stage_of[number].is_some() {
            plan.compute = plan.compute.saturating_add(node.compute);
            let guessed = if node.guessed { node.compute } else { 0 };
            plan.guessed_compute = plan.guessed_compute.saturating_add(guessed);
        }
        plan.nodes.push(node.name.clone());
        graph.nodes.push(node.clone());
    }

    let name = |&value: &usize| &index.values[value].0.name;
    let mut results: HashSet<_> = contents.results.iter().map(name).collect();
    graph.loss = whole.loss.clone().filter(|loss| results.contains(loss));
    let passed_on: Vec<_> = sent
        .iter()
        .map(name)
        .filter(|n| !results.contains(n))
        .collect();
    plan.outputs = whole
        .outputs
        .iter()
        .filter(|&name| results.remove(name))
        .cloned()
        .collect();
    graph.outputs = plan.outputs.iter().chain(passed_on).cloned().collect();
    // Only a loss that is not also an output is left.
    plan.outputs.extend(results.into_iter().cloned());
    (graph, plan)
}
