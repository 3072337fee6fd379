//! An all_reduce by the caller's function, which only ever joins neighbouring runs of ranks.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | recursive_doubling | all_reduce_with | (2⌈log₂p⌉ − ⌊log₂p⌋)(a + mb) |
//! | rank_order | all_reduce_with | 2(p−1)(a + mb/p) |
//!
//! The messages are those of an all_reduce. An element may have any size, so each message lands
//! whole in the scratch space, and a second step combines it.

use super::{Action, Pass, Plan, Shape, Source, Span, Step, Work, direct, doubling, locate};
use crate::Algorithm;

pub(super) fn steps(shape: &Shape, plan: &Plan) -> usize {
    match plan.algorithm {
        Algorithm::RankOrder => 3 * shape.size,
        _ => 2 * doubling::steps(shape.size),
    }
}

pub(super) fn step(pass: &Pass, index: usize) -> Step {
    match pass.plan.algorithm {
        Algorithm::RankOrder => in_rank_order(pass, index),
        _ => by_doubling(pass, index),
    }
}

fn by_doubling(pass: &Pass, index: usize) -> Step {
    let (data, is_second) = (pass.chunk(), index % 2 == 1);
    let step = doubling::step(&pass.team(), data, index / 2);
    let Some(Work {
        source: Source::Peer(peer),
        action: Action::Reduce { .. },
        ..
    }) = step.work
    else {
        return if is_second { Step::NONE } else { step };
    };
    let arrived = Span::scratch(0, data.len);
    match (is_second, peer > pass.shape.rank) {
        (false, _) => step.recv(peer, arrived),
        (true, true) => Step::NONE.work(Source::Local(arrived), data, Action::Append),
        (true, false) => Step::NONE.work(Source::Local(arrived), data, Action::Prepend),
    }
}

fn in_rank_order(pass: &Pass, index: usize) -> Step {
    let Shape { rank, size, .. } = *pass.shape;
    let share = |owner| pass.chunk().part(owner, size);
    let own = share(rank);
    let (so_far, arrived) = (Span::scratch(0, own.len), Span::scratch(own.len, own.len));
    match locate(index, [2 * size, 1]) {
        (0, _) => {
            let peer = index / 2;
            let append = |from| Step::NONE.work(Source::Local(from), so_far, Action::Append);
            match (index % 2, peer == rank) {
                (0, true) => Step::NONE,
                (0, false) => Step::NONE
                    .send_ahead(peer, share(peer), index)
                    .recv(peer, if peer == 0 { so_far } else { arrived }),
                (_, true) if peer == 0 => Step::copy(own, so_far),
                (_, false) if peer == 0 => Step::NONE,
                (_, true) => append(own),
                (_, false) => append(arrived),
            }
        }
        (1, _) => Step::copy(so_far, own),
        (_, turn) => direct::exchange(&pass.team(), |_| own, share, turn),
    }
}
