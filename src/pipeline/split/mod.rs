//! Cuts a graph into stages, one pass to a file. No pass recurses.

mod assign;
mod balance;
mod constants;
mod crossings;
mod cut;
mod fewest_bytes;
mod gradients;
mod index;
mod memory;
mod options;
mod parameters;
mod propagate;
mod prune;
mod seed;
mod share;

use super::{Graph, Plan, StagePlan, invalid};
use crate::{Error, Result};
pub(super) use constants::constant_only;
pub(super) use index::{Index, Source};
pub use options::{Balance, SplitOptions};
use std::collections::HashSet;

/// A graph in stages.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Split {
    /// What passes between the stages.
    pub plan: Plan,
    /// Each stage's graph. It has what it receives among its inputs, and what it sends among
    /// its outputs.
    pub stages: Vec<Graph>,
}

/// Cuts `graph` into stages. The same graph and options give the same split on every rank.
///
/// With one stage, the graph comes back unchanged.
pub fn split(graph: &Graph, options: &SplitOptions) -> Result<Split> {
    split_tracing_nodes(graph, options).map(|(split, _)| split)
}

/// The split, and for each stage where its nodes stand in `graph.nodes`.
pub(super) fn split_tracing_nodes(
    graph: &Graph,
    options: &SplitOptions,
) -> Result<(Split, Vec<Vec<usize>>)> {
    let count = options.stages;
    options.check()?;
    let index = Index::new(graph)?;
    let gradients = gradients::mark_gradients(&index);
    let assignments = assign::assign(&index, &gradients, options)?;
    let layout = propagate::propagate(&index, &assignments, count)?;
    let users = parameters::parameter_users(&index, &layout);
    let shared = share::share(graph, &users);
    let edges = cut::cut(&index, &layout, &gradients)?;
    let seeds = seed::seed(&index, &layout, &gradients, &edges);
    let (mut stages, plans): (Vec<_>, Vec<_>) = prune::prune(&index, &layout, &edges).unzip();
    if count == 1 {
        stages = vec![graph.clone()];
    }
    let plans = plans
        .into_iter()
        .zip(seeds)
        .map(|(plan, seeds)| StagePlan { seeds, ..plan });
    let plans: Vec<_> = plans.collect();
    for (stage, plan) in plans.iter().enumerate() {
        // The search follows only the heaviest weights behind a constant-only node.
        if let Some(limit) = options
            .memory_limit(stage)
            .filter(|&limit| plan.parameter_bytes > limit)
        {
            let held = plan.parameter_bytes;
            return Err(refuse(format!(
                "stage {stage} would hold {held} bytes of weights, but its memory limit is {limit}"
            )));
        }
    }
    let read: HashSet<_> = plans.iter().flat_map(|plan| &plan.inputs).collect();
    let inputs = graph.inputs.iter().map(|input| &input.name);
    let outputs: HashSet<_> = graph.outputs.iter().collect();
    let given = plans.iter().flat_map(|plan| &plan.outputs);
    let is_in_order = given
        .filter(|name| outputs.contains(name))
        .eq(&graph.outputs);
    let plan = Plan {
        dims: Default::default(),
        costs: graph.costs,
        bandwidth: options.bandwidth,
        unused_inputs: inputs
            .filter(|name| !read.contains(name))
            .cloned()
            .collect(),
        output_order: match is_in_order {
            true => Vec::new(),
            false => graph.outputs.clone(),
        },
        stages: plans,
        edges,
        shared,
    };
    let nodes = layout.stages.into_iter().map(|stage| stage.nodes).collect();
    Ok((Split { plan, stages }, nodes))
}

fn refuse(problem: String) -> Error {
    invalid("split", problem)
}
