//! Cuts a graph into stages, one pass to a file. No pass recurses.

mod assign;
mod balance;
mod constants;
mod cut;
mod fewest_bytes;
mod gradients;
mod index;
mod parameters;
mod propagate;
mod prune;
mod seed;
mod share;

use super::{Graph, MAX_STAGES, Plan, StagePlan, invalid};
use crate::{Error, Result};
use index::Index;
pub(super) use index::running_order;

/// What automatic cuts keep small in the heaviest stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Balance {
    /// The cost of its nodes.
    #[default]
    Compute,
    /// The size of its parameters.
    ParameterBytes,
}

/// How to split. The default has pipelining off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SplitOptions {
    stages: usize,
    labels: Vec<(String, usize)>,
    balance: Balance,
}

impl Default for SplitOptions {
    fn default() -> Self {
        Self::stages(1)
    }
}

impl SplitOptions {
    /// A split into `stages` stages. Without labels, the cuts are chosen automatically.
    pub fn stages(stages: usize) -> Self {
        Self {
            stages,
            labels: Vec::new(),
            balance: Balance::default(),
        }
    }

    /// Puts the nodes whose names start with `prefix` in `stage`. The longest prefix wins.
    pub fn label(mut self, prefix: impl Into<String>, stage: usize) -> Self {
        self.labels.push((prefix.into(), stage));
        self
    }

    /// What automatic cuts balance.
    pub fn balance(self, balance: Balance) -> Self {
        Self { balance, ..self }
    }
}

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
    if !(1..=MAX_STAGES).contains(&count) {
        return Err(refuse(format!(
            "{count} stages were asked for; 1 to {MAX_STAGES} would work"
        )));
    }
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
    let plan = Plan {
        dims: Default::default(),
        stages: plans.collect(),
        edges,
        shared,
    };
    let nodes = layout.stages.into_iter().map(|stage| stage.nodes).collect();
    Ok((Split { plan, stages }, nodes))
}

fn refuse(problem: String) -> Error {
    invalid("split", problem)
}
