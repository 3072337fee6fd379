//! Pass 3: propagates stages downstream, and copies constant-only nodes to their readers.

use super::assign::Assignment;
use super::index::Index;
use super::refuse;
use crate::Result;

/// Where every node runs.
pub(super) struct Layout {
    /// The one stage of each node that is not constant-only.
    pub stage_of: Vec<Option<usize>>,
    pub stages: Vec<StageContents>,
}

#[derive(Clone, Default)]
pub(super) struct StageContents {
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
        self.stage_of[index.producer(value)?]
    }
}

pub(super) fn propagate(index: &Index, assignments: &[Assignment], count: usize) -> Result<Layout> {
    let mut layout = Layout {
        stage_of: vec![None; assignments.len()],
        stages: vec![StageContents::default(); count],
    };
    for &node in &index.order {
        let latest = index
            .producers(node)
            .filter_map(|p| Some((layout.stage_of[p]?, p)))
            .max();
        let stage = match (assignments[node], latest) {
            (Assignment::Copied, _) => continue,
            (Assignment::Stage(stage), Some((later, producer))) if stage < later => {
                return Err(refuse(format!(
                    "node {:?} is labelled stage {stage}, but reads from node {:?} in stage {later}",
                    index.name(node),
                    index.name(producer)
                )));
            }
            (Assignment::Stage(stage), _) => stage,
            (Assignment::Unlabelled, latest) => latest.map_or(0, |(stage, _)| stage),
        };
        layout.stage_of[node] = Some(stage);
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
    copy_constants(index, assignments, &mut layout.stages);
    Ok(layout)
}

fn copy_constants(index: &Index, assignments: &[Assignment], stages: &mut [StageContents]) {
    let mut place = vec![0; assignments.len()];
    index
        .order
        .iter()
        .enumerate()
        .for_each(|(at, &node)| place[node] = at);
    let mut node_copied_to = vec![None; assignments.len()];
    let mut value_needed_by = vec![None; index.values.len()];
    for (stage, contents) in stages.iter_mut().enumerate() {
        let mut pending = contents.results.clone();
        pending.extend(contents.nodes.iter().flat_map(|&node| &index.reads[node]));
        while let Some(value) = pending.pop() {
            if value_needed_by[value].replace(stage) == Some(stage) {
                continue;
            }
            contents.needs.push(value);
            if let Some(node) = index.producer(value)
                && assignments[node] == Assignment::Copied
                && node_copied_to[node].replace(stage) != Some(stage)
            {
                contents.nodes.push(node);
                pending.extend(&index.reads[node]);
            }
        }
        contents.nodes.sort_unstable_by_key(|&node| place[node]);
        contents.needs.sort_unstable();
    }
}
