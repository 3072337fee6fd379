//! The built-in orders. Each runs some forwards ahead, and then alternates.

use super::{Action, ScheduleKind, Work, refuse};
use crate::Result;

pub(super) fn actions(
    kind: ScheduleKind,
    stages: usize,
    ranks: usize,
    micro_batches: usize,
) -> Result<Vec<Vec<Action>>> {
    let chunks = stages / ranks;
    if chunks > 1 && !matches!(kind, ScheduleKind::Interleaved | ScheduleKind::ForwardOnly) {
        return Err(refuse(format!(
            "{kind:?} runs one stage on each rank, not {stages} stages on {ranks} ranks; \
             Interleaved would work"
        )));
    }
    if kind == ScheduleKind::Interleaved && !micro_batches.is_multiple_of(ranks) {
        return Err(refuse(format!(
            "Interleaved needs a multiple of {ranks} micro-batches on {ranks} ranks, \
             not {micro_batches}"
        )));
    }
    let list = |rank| {
        let own: Vec<_> = (rank..stages).step_by(ranks).collect();
        let forwards = rounds(Work::Forward, own.iter(), ranks, micro_batches);
        let backwards = |work| rounds(work, own.iter().rev(), ranks, micro_batches);
        let later_ranks = ranks - 1 - rank;
        match kind {
            ScheduleKind::ForwardOnly => forwards,
            ScheduleKind::GPipe => [forwards, backwards(Work::Backward)].concat(),
            ScheduleKind::OneForwardOneBackward => {
                alternate(forwards, later_ranks, backwards(Work::Backward))
            }
            ScheduleKind::Interleaved => {
                let ahead = 2 * later_ranks + (chunks - 1) * ranks;
                alternate(forwards, ahead, backwards(Work::Backward))
            }
            ScheduleKind::ZeroBubble => {
                let urgent = alternate(forwards, later_ranks, backwards(Work::BackwardInputs));
                defer(urgent, rank, backwards(Work::BackwardWeights))
            }
        }
    };
    Ok((0..ranks).map(list).collect())
}

/// Takes the micro-batches in rounds of `round`, and each round through all of `stages`.
fn rounds<'a>(
    work: Work,
    stages: impl Iterator<Item = &'a usize> + Clone,
    round: usize,
    micro_batches: usize,
) -> Vec<Action> {
    let mut actions = Vec::new();
    for first in (0..micro_batches).step_by(round) {
        for &stage in stages.clone() {
            let batches = first..micro_batches.min(first + round);
            actions.extend(batches.map(|micro_batch| Action::new(work, stage, micro_batch)));
        }
    }
    actions
}

fn alternate(forwards: Vec<Action>, ahead: usize, backwards: Vec<Action>) -> Vec<Action> {
    let mut forwards = forwards.into_iter();
    let mut actions: Vec<_> = forwards.by_ref().take(ahead).collect();
    for backward in backwards {
        actions.extend(forwards.next());
        actions.push(backward);
    }
    actions
}

/// Lets the weight gradients run `lag` micro-batches behind the input gradients.
fn defer(urgent: Vec<Action>, lag: usize, weights: Vec<Action>) -> Vec<Action> {
    let mut weights = weights.into_iter();
    let mut actions = Vec::new();
    for action in urgent {
        actions.push(action);
        if action.work == Work::BackwardInputs && action.micro_batch >= lag {
            actions.extend(weights.next());
        }
    }
    actions.extend(weights);
    actions
}
