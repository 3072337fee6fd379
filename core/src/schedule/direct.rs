//! Each block goes straight to the rank that needs it.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | direct | all_gather, reduce_scatter | (p−1)(a + mb/p) |
//! | direct | all_reduce | 2(p−1)(a + mb/p) |
//! | pairwise | all_to_all | (p−1)(a + mb/p) |
//!
//! No send of a phase waits for a receive, so the delays of the links overlap.

use super::{Pass, Shape, Span, Step, Team};
use crate::Operation;

#[inline]
pub(super) fn steps(shape: &Shape) -> usize {
    match shape.operation {
        Operation::AllReduce => 2 * (shape.size - 1),
        Operation::ReduceScatter => shape.size - 1,
        _ => shape.size,
    }
}

#[inline]
pub(super) fn step(pass: &Pass, index: usize) -> Step {
    let team = &pass.team();
    let (me, others) = (team.me, team.size - 1);
    match pass.shape.operation {
        Operation::AllReduce => {
            let part = |rank| pass.chunk().part(rank, team.size);
            match index.checked_sub(others) {
                None => reduce_scatter(team, part, part(me), index),
                Some(turn) => exchange(team, |_| part(me), part, turn),
            }
        }
        Operation::ReduceScatter => {
            reduce_scatter(team, |rank| pass.input_block(rank), pass.result(), index)
        }
        operation => {
            let given = |rank| match operation {
                Operation::AllGather => pass.given(),
                _ => pass.input_block(rank),
            };
            match index < others {
                true => exchange(team, given, |rank| pass.output_block(rank), index),
                false => Step::copy(given(me), pass.output_block(me)),
            }
        }
    }
}

/// Turn `turn` of p−1, in which every rank is sent `given(rank)` and fills `wanted(rank)`.
#[inline]
pub(super) fn exchange(
    team: &Team,
    given: impl Fn(usize) -> Span,
    wanted: impl Fn(usize) -> Span,
    turn: usize,
) -> Step {
    let (to, from) = (team.after(turn + 1), team.before(turn + 1));
    Step::NONE
        .send_ahead(to, given(to), turn)
        .recv(from, wanted(from))
}

#[inline]
fn reduce_scatter(team: &Team, block: impl Fn(usize) -> Span, result: Span, turn: usize) -> Step {
    let (to, from) = (team.after(turn + 1), team.before(turn + 1));
    let own = if turn == 0 { block(team.me) } else { result };
    Step::NONE
        .send_ahead(to, block(to), turn)
        .reduce(from, result, own, team.scale(turn + 1, 1))
}
