//! Blocks travel round a ring, so each rank needs only two links.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | ring | all_gather, reduce_scatter | (p−1)(a + mb/p) |
//! | ring | all_reduce | 2(p−1)(a + mb/p) |

use super::{Pass, Scale, Shape, Span, Step, Team};
use crate::Operation;

#[inline]
pub(super) fn steps(shape: &Shape) -> usize {
    match shape.operation {
        Operation::AllReduce => 2 * (shape.size - 1),
        Operation::ReduceScatter => shape.size - 1,
        _ => shape.size,
    }
}

pub(super) fn step(pass: &Pass, index: usize) -> Step {
    let team = &pass.team();
    match pass.shape.operation {
        Operation::AllReduce => all_reduce(team, pass.chunk(), index),
        Operation::ReduceScatter => reduce_scatter(pass, index),
        _ if index == 0 => Step::copy(pass.given(), pass.output_block(team.me)),
        _ => gather_round(team, |rank| pass.output_block(rank), index - 1),
    }
}

/// Step `index` of 2(n−1).
pub(super) fn all_reduce(team: &Team, data: Span, index: usize) -> Step {
    let part = |number| data.part(number, team.size);
    match index.checked_sub(team.size - 1) {
        None => reduce_round(team, part, index),
        Some(round) => gather_round(team, part, round),
    }
}

/// Round `round` of the n−1 that spread each member's own block to all.
pub(super) fn gather_round(team: &Team, block: impl Fn(usize) -> Span, round: usize) -> Step {
    Step::NONE
        .send(team.rank(team.after(1)), block(team.before(round)))
        .recv(team.rank(team.before(1)), block(team.before(round + 1)))
}

/// Round `round` of the n−1 that leave each member with its own block reduced, in place.
pub(super) fn reduce_round(team: &Team, block: impl Fn(usize) -> Span, round: usize) -> Step {
    let arriving = block(team.before(round + 2));
    Step::NONE
        .send(team.rank(team.after(1)), block(team.before(round + 1)))
        .reduce(
            team.rank(team.before(1)),
            arriving,
            arriving,
            scale(team, round),
        )
}

fn scale(team: &Team, round: usize) -> Scale {
    team.scale(
        team.weight(team.me, 1),
        team.weight(team.before(round + 1), round + 1),
    )
}

/// The input must stay as it is, so partial results take turns in two halves of the scratch.
fn reduce_scatter(pass: &Pass, round: usize) -> Step {
    let team = &pass.team();
    let half = |round: usize, like: Span| Span::scratch(round % 2 * pass.plan.segment, like.len);
    let leaving = pass.input_block(team.before(round + 1));
    let own = pass.input_block(team.before(round + 2));
    let from = if round == 0 {
        leaving
    } else {
        half(round - 1, leaving)
    };
    let into = if round + 2 == team.size {
        pass.result()
    } else {
        half(round, own)
    };
    Step::NONE
        .send(team.after(1), from)
        .reduce(team.before(1), into, own, scale(team, round))
}
