//! Scans, in which each rank gets the reduction of those before it.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | recursive_doubling | scan | ⌈log₂p⌉(a + mb) |
//! | recursive_doubling | exclusive_scan | (⌈log₂p⌉ + 1)(a + mb) |
//! | rank_order | scan, exclusive_scan | (p−1)(a + mb) |
//!
//! In recursive_doubling each rank takes in the partial result from twice as far back in each round,
//! and an exclusive scan then hands every result on by one rank. In rank_order each rank sends its
//! buffer to all later ones.

use super::{Action, Buffer, Pass, Plan, Scale, Shape, Source, Span, Step, log2_ceil};
use crate::{Algorithm, Operation};

pub(super) fn steps(shape: &Shape, plan: &Plan) -> usize {
    match (plan.algorithm, shape.operation) {
        (Algorithm::RankOrder, _) if shape.size > 1 => shape.size + 1,
        (_, Operation::Scan) => log2_ceil(shape.size),
        _ => log2_ceil(shape.size) + 2,
    }
}

pub(super) fn step(pass: &Pass, index: usize) -> Step {
    let (Shape { rank, size, .. }, data) = (*pass.shape, pass.chunk());
    let is_exclusive = pass.shape.operation == Operation::ExclusiveScan;
    if is_exclusive && rank == 0 && index + 1 == steps(pass.shape, pass.plan) {
        return Step::NONE.work(Source::Local(data), data, Action::Identity);
    }
    if pass.plan.algorithm == Algorithm::RankOrder && size > 1 {
        let wide = Span::new(Buffer::Wide, 0, data.len);
        let fold = |source| Step::NONE.work(source, wide, Action::Fold(index as u32));
        return match index {
            _ if index == size => Step::NONE.work(Source::Local(wide), data, Action::Narrow),
            peer if peer < rank => fold(Source::Peer(peer)),
            peer if peer > rank => Step::NONE.send_ahead(peer, data, peer),
            _ if is_exclusive => Step::NONE,
            _ => fold(Source::Local(data)),
        };
    }
    let (distance, action) = match index.checked_sub(log2_ceil(size)) {
        None => {
            let (own, scale) = (data, Scale::default());
            (1 << index, Action::Reduce { own, scale })
        }
        Some(0) => (1, Action::Copy),
        Some(_) => return Step::NONE,
    };
    let mut step = Step::NONE;
    if rank + distance < size {
        step = step.send(rank + distance, data);
    }
    if let Some(peer) = rank.checked_sub(distance) {
        step = step.work(Source::Peer(peer), data, action);
    }
    step
}
