//! Reductions in rank order, in wide accumulators: reproducible, and exact for integer means.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | rank_order | reduce_scatter | (p−1)(a + mb/p) |
//! | rank_order | all_reduce | 2(p−1)(a + mb/p) |
//! | rank_order | reduce | (p−1)(a + mb) |
//! | one_shot | all_reduce, barrier | (p−1)(a + mb) |
//!
//! In one_shot every rank reduces everything. Each rank meets its peers in ascending order. That
//! orders all pairs by the sum of their ranks, so none can wait in a cycle. It also makes the last
//! rank's messages come last, so where they cannot arrive side by side, p−2 rounds are added.

use super::{Action, Buffer, Pass, Plan, Shape, Source, Span, Step, direct, locate};
use crate::{Algorithm, Operation};

pub(super) fn steps(shape: &Shape, plan: &Plan) -> usize {
    match (shape.operation, plan.algorithm) {
        (Operation::Reduce, _) if shape.rank != shape.root => 1,
        (Operation::AllReduce, Algorithm::RankOrder) => 2 * shape.size,
        _ => shape.size + 1,
    }
}

pub(super) fn step(pass: &Pass, index: usize) -> Step {
    let Shape {
        operation,
        rank,
        size,
        root,
        ..
    } = *pass.shape;
    if operation == Operation::Reduce && rank != root {
        return Step::NONE.send(root, pass.chunk());
    }
    // This rank's contribution to what `owner` reduces.
    let share = |owner: usize| match (operation, pass.plan.algorithm) {
        (Operation::ReduceScatter, _) => pass.input_block(owner),
        (Operation::AllReduce, Algorithm::RankOrder) => pass.chunk().part(owner, size),
        _ => pass.chunk(),
    };
    let result = if operation == Operation::ReduceScatter {
        pass.result()
    } else {
        share(rank)
    };
    let wide = Span::new(Buffer::Wide, 0, result.len);
    match locate(index, [size, 1]) {
        (0, peer) => {
            let fold = |source| Step::NONE.work(source, wide, Action::Fold(peer as u32));
            match operation {
                _ if peer == rank => fold(Source::Local(share(rank))),
                Operation::Reduce => fold(Source::Peer(peer)),
                _ => fold(Source::Peer(peer)).send_ahead(peer, share(peer), peer),
            }
        }
        (1, _) => Step::NONE.work(Source::Local(wide), result, Action::Narrow),
        (_, turn) => direct::exchange(&pass.team(), |_| result, share, turn),
    }
}
