//! Träff's circulant reduce_scatter and all_gather: the fewest rounds and bytes for any p.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | circulant | all_gather, reduce_scatter | ⌈log₂p⌉a + (p−1)mb/p |
//! | circulant | all_reduce | 2⌈log₂p⌉a + 2(p−1)mb/p |
//!
//! Block i of rank r is the gang's block (r+i) mod p, and the scratch holds them in that order,
//! so that every message is contiguous. From s = p, each round of the reduce_scatter sets s′ = s
//! and s = ⌈s/2⌉, sends blocks s..s′ to r+s, and reduces what comes from r−s into blocks
//! 0..s′−s. The all_gather runs the rounds backwards.

use super::{Action, Pass, Plan, Scale, Shape, Source, Span, Step, locate, log2_ceil};
use crate::Operation;

/// The lengths of the phases: copy in, reduce, gather, copy out.
fn phases(shape: &Shape, plan: &Plan) -> [usize; 4] {
    let rounds = log2_ceil(shape.size);
    let copies = if is_contiguous(shape, plan) {
        2
    } else {
        shape.size
    };
    match shape.operation {
        Operation::ReduceScatter => [copies, 2 * rounds, 0, 1],
        Operation::AllGather => [1, 0, rounds, copies],
        _ => [copies, 2 * rounds, rounds, copies],
    }
}

/// Whether a pass's blocks adjoin in the caller's buffer, so that two copies rotate them.
fn is_contiguous(shape: &Shape, plan: &Plan) -> bool {
    shape.operation == Operation::AllReduce || plan.passes == 1
}

pub(super) fn steps(shape: &Shape, plan: &Plan) -> usize {
    phases(shape, plan).iter().sum()
}

pub(super) fn step(pass: &Pass, index: usize) -> Step {
    let (team, operation) = (&pass.team(), pass.shape.operation);
    let (me, size) = (team.me, team.size);
    let first = match operation {
        Operation::ReduceScatter => pass.input_block(0),
        Operation::AllGather => pass.output_block(0),
        _ => pass.chunk(),
    };
    let all = match operation {
        Operation::AllReduce => first,
        _ => Span {
            len: first.len * size,
            ..first
        },
    };
    // The elements in this rank's first `blocks` blocks.
    let offset = |blocks: usize| {
        let end = me + blocks;
        all.parts(me, end.min(size), size).len + all.parts(0, end.saturating_sub(size), size).len
    };
    let held = |from: usize, to: usize| Span::scratch(offset(from), offset(to) - offset(from));
    // The two ends of copy `copy`: in the caller's buffer, and in the scratch.
    let ends = |copy: usize| match (is_contiguous(pass.shape, pass.plan), copy) {
        (true, 0) => (all.parts(me, size, size), held(0, size - me)),
        (true, _) => (all.parts(0, me, size), held(size - me, size)),
        (false, block) => {
            let start = first.start + team.after(block) * pass.shape.count;
            (Span { start, ..first }, held(block, block + 1))
        }
    };
    let skips = |round: usize| (size.div_ceil(1 << round), size.div_ceil(2 << round));
    match locate(index, phases(pass.shape, pass.plan)) {
        (0, _) if operation == Operation::AllGather => Step::copy(pass.given(), held(0, 1)),
        (0, copy) => {
            let (outside, inside) = ends(copy);
            Step::copy(outside, inside)
        }
        (1, half) => {
            let (round, (live, skip)) = (half / 2, skips(half / 2));
            if half % 2 == 0 {
                let (into, exponent) = (held(0, live - skip), round as u8);
                let mean_of = if skip == 1 { size as u32 } else { 0 };
                let scale = Scale {
                    own: exponent,
                    incoming: exponent,
                    result: exponent + 1,
                    mean_of,
                };
                let step = Step::NONE.send(team.after(skip), held(skip, live));
                step.reduce(team.before(skip), into, into, scale)
            } else if live % 2 == 1 {
                // One block got nothing. A mean must scale it like those that it will travel with.
                let block = held(skip - 1, skip);
                Step::NONE.work(Source::Local(block), block, Action::Halve)
            } else {
                Step::NONE
            }
        }
        (2, round) => {
            let (live, skip) = skips(log2_ceil(size) - 1 - round);
            let step = Step::NONE.send(team.before(skip), held(0, live - skip));
            step.recv(team.after(skip), held(skip, live))
        }
        _ if operation == Operation::ReduceScatter => Step::copy(held(0, 1), pass.result()),
        (_, copy) => {
            let (outside, inside) = ends(copy);
            Step::copy(inside, outside)
        }
    }
}
