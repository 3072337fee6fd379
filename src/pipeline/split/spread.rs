//! Pass 3: spreads colours downstream, and copies constant-only nodes to their readers.

use super::colour::Colour;
use super::index::Index;
use super::refuse;
use crate::Result;

/// Where every node runs.
pub(super) struct Layout {
    /// The one stage of each node that is not constant-only.
    pub home: Vec<Option<usize>>,
    pub stages: Vec<Members>,
}

#[derive(Clone, Default)]
pub(super) struct Members {
    /// In running order, with the copies.
    pub nodes: Vec<usize>,
    /// The graph's results that this stage gives.
    pub results: Vec<usize>,
    /// Every value that its nodes read or that it gives, each once, in order.
    pub needs: Vec<usize>,
}

impl Layout {
    /// The stage that computes `value`, unless each stage has it for itself.
    pub fn origin(&self, index: &Index, value: usize) -> Option<usize> {
        self.home[index.producer(value)?]
    }
}

pub(super) fn spread(index: &Index, colours: &[Colour], count: usize) -> Result<Layout> {
    let mut layout = Layout {
        home: vec![None; colours.len()],
        stages: vec![Members::default(); count],
    };
    for &node in &index.order {
        let latest = index
            .producers(node)
            .filter_map(|p| Some((layout.home[p]?, p)))
            .max();
        let stage = match (colours[node], latest) {
            (Colour::Constant, _) => continue,
            (Colour::Stage(stage), Some((later, producer))) if stage < later => {
                return Err(refuse(format!(
                    "node {:?} is labelled stage {stage}, but reads from node {:?} in stage {later}",
                    index.name(node),
                    index.name(producer)
                )));
            }
            (Colour::Stage(stage), _) => stage,
            (Colour::Unlabelled, latest) => latest.map_or(0, |(stage, _)| stage),
        };
        layout.home[node] = Some(stage);
        layout.stages[stage].nodes.push(node);
    }
    if count > 1
        && let Some(stage) = layout
            .stages
            .iter()
            .position(|stage| stage.nodes.is_empty())
    {
        return Err(refuse(format!(
            "stage {stage} is empty; label a node for it that lies between an input and an output"
        )));
    }

    for &value in &index.results {
        let origin = layout
            .origin(index, value)
            .filter(|_| Some(value) != index.loss);
        layout.stages[origin.unwrap_or(count - 1)]
            .results
            .push(value);
    }
    copy_constants(index, colours, &mut layout.stages);
    Ok(layout)
}

fn copy_constants(index: &Index, colours: &[Colour], stages: &mut [Members]) {
    let mut place = vec![0; colours.len()];
    index
        .order
        .iter()
        .enumerate()
        .for_each(|(at, &node)| place[node] = at);
    let mut node_copied_to = vec![None; colours.len()];
    let mut value_needed_by = vec![None; index.values.len()];
    for (stage, members) in stages.iter_mut().enumerate() {
        let mut pending = members.results.clone();
        pending.extend(members.nodes.iter().flat_map(|&node| &index.reads[node]));
        while let Some(value) = pending.pop() {
            if value_needed_by[value].replace(stage) == Some(stage) {
                continue;
            }
            members.needs.push(value);
            if let Some(node) = index.producer(value)
                && colours[node] == Colour::Constant
                && node_copied_to[node].replace(stage) != Some(stage)
            {
                members.nodes.push(node);
                pending.extend(&index.reads[node]);
            }
        }
        members.nodes.sort_unstable_by_key(|&node| place[node]);
        members.needs.sort_unstable();
    }
}
