//! The linear pipeline: k chunks flow along a chain of ranks.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | linear_pipeline | broadcast, reduce | (p+k−2)(a + mb/k) |
//!
//! That is the cost of all passes, and least near k = √((p−2)mb/a). Each chunk is a pass. A
//! broadcast receives one chunk while it sends the last, and so makes one pass more.

use super::{Pass, Shape, Span, Step, Team, tree};
use crate::Operation;

pub(super) fn steps(shape: &Shape) -> usize {
    if shape.operation == Operation::Broadcast {
        1
    } else {
        2
    }
}

pub(super) fn step(pass: &Pass, index: usize) -> Step {
    let team = &pass.team();
    if pass.shape.operation == Operation::Reduce {
        return reduce(team, pass.chunk(), tree::partial_result(pass), index);
    }
    let passing_on = pass
        .number
        .checked_sub(1)
        .map(|number| Pass { number, ..*pass });
    let arriving = (pass.number + 1 < pass.plan.passes).then_some(pass);
    Step {
        send: passing_on.and_then(|last| broadcast(team, last.chunk(), 1).send),
        work: arriving.and_then(|next| broadcast(team, next.chunk(), 0).work),
    }
}

/// Step `index` of two: receive, then pass on.
pub(super) fn broadcast(team: &Team, data: Span, index: usize) -> Step {
    match index {
        0 if team.me > 0 => Step::NONE.recv(team.rank(team.me - 1), data),
        1 if team.me + 1 < team.size => Step::NONE.send(team.rank(team.me + 1), data),
        _ => Step::NONE,
    }
}

/// Step `index` of two: reduce what comes down the chain with `own` into `partial`, then pass on.
pub(super) fn reduce(team: &Team, own: Span, partial: Span, index: usize) -> Step {
    let (me, behind) = (team.me, team.size - 1 - team.me);
    match index {
        0 if behind > 0 => {
            let scale = team.scale(team.weight(me, 1), team.weight(me + 1, behind));
            Step::NONE.reduce(team.rank(me + 1), partial, own, scale)
        }
        1 if me > 0 => Step::NONE.send(team.rank(me - 1), if behind > 0 { partial } else { own }),
        _ => Step::NONE,
    }
}
