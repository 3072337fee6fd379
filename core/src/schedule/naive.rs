//! The root talks to each rank in turn.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | naive | broadcast | (p−1)(a + mb) |
//! | naive | gather, scatter | (p−1)(a + mb/p) |

use super::{Pass, Shape, Step};
use crate::Operation;

#[inline]
pub(super) fn steps(shape: &Shape) -> usize {
    match shape.rank == shape.root {
        true => shape.size - usize::from(shape.operation == Operation::Broadcast),
        false => 1,
    }
}

#[inline]
pub(super) fn step(pass: &Pass, index: usize) -> Step {
    let Shape {
        operation,
        rank,
        root,
        ..
    } = *pass.shape;
    if rank != root {
        return match operation {
            Operation::Gather => Step::NONE.send(root, pass.given()),
            Operation::Scatter => Step::NONE.recv(root, pass.result()),
            _ => Step::NONE.recv(root, pass.chunk()),
        };
    }
    // The root comes last, so that nobody waits for its own copy.
    let team = pass.team();
    let peer = team.rank(team.after(index + 1));
    match operation {
        Operation::Gather if peer == root => Step::copy(pass.given(), pass.output_block(root)),
        Operation::Gather => Step::NONE.recv(peer, pass.output_block(peer)),
        Operation::Scatter if peer == root => Step::copy(pass.input_block(root), pass.result()),
        Operation::Scatter => Step::NONE.send(peer, pass.input_block(peer)),
        _ => Step::NONE.send(peer, pass.chunk()),
    }
}
