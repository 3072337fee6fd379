//! The dissemination barrier.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | dissemination | barrier | ⌈log₂p⌉a |
//!
//! In round k each rank signals the rank 2ᵏ after it, so by the end all have heard from all.

use super::{Pass, Step, log2_ceil};

#[inline]
pub(super) fn steps(size: usize) -> usize {
    log2_ceil(size)
}

#[inline]
pub(super) fn step(pass: &Pass, round: usize) -> Step {
    let (team, nothing) = (pass.team(), pass.chunk());
    Step::NONE
        .send(team.after(1 << round), nothing)
        .recv(team.before(1 << round), nothing)
}
