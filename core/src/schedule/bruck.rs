//! Bruck's all_to_all, which bundles and forwards blocks to send few messages.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | bruck | all_to_all | ⌈log₂p⌉a + wmb/p |
//!
//! Here w is the number of one bits in the numbers below p: about (p/2)log₂p.
//!
//! Slot i of the scratch starts with the block for the rank i ahead. Round k moves every slot
//! whose number has bit k set 2ᵏ ranks on, so slot i ends with the block from the rank i behind.

use super::{Pass, Span, Step, locate, log2_ceil};

/// How many runs of slots have the bit `distance` set.
fn runs(size: usize, distance: usize) -> usize {
    (size - distance).div_ceil(2 * distance)
}

/// How many slots have the bit `distance` set.
pub(super) fn blocks_sent(size: usize, distance: usize) -> usize {
    size / (2 * distance) * distance + (size % (2 * distance)).saturating_sub(distance)
}

pub(super) fn steps(size: usize) -> usize {
    2 * size
        + (0..log2_ceil(size))
            .map(|round| 2 * runs(size, 1 << round) + 1)
            .sum::<usize>()
}

pub(super) fn step(pass: &Pass, index: usize) -> Step {
    let (team, len) = (&pass.team(), pass.input_block(0).len);
    let size = team.size;
    let slots = |first: usize, count: usize| Span::scratch(first * len, count * len);
    let Some(mut index) = index.checked_sub(size) else {
        return Step::copy(pass.input_block(team.after(index)), slots(index, 1));
    };
    for distance in (0..log2_ceil(size)).map(|round| 1 << round) {
        // A run's slots, and its place in the bundle that lies behind the last slot.
        let run = |run: usize| {
            let first = (2 * run + 1) * distance;
            let count = distance.min(size - first);
            (slots(first, count), slots(size + run * distance, count))
        };
        let runs = runs(size, distance);
        match locate(index, [runs, 1, runs]) {
            (0, each) => return Step::copy(run(each).0, run(each).1),
            (1, _) => {
                let last = run(runs - 1).1;
                let bundle = Span::scratch(size * len, last.start + last.len - size * len);
                let step = Step::NONE.send(team.after(distance), bundle);
                return step.recv(team.before(distance), bundle);
            }
            (2, each) => return Step::copy(run(each).1, run(each).0),
            (_, rest) => index = rest,
        }
    }
    Step::copy(slots(index, 1), pass.output_block(team.before(index)))
}
