//! Recursive doubling: pairs swap whole buffers at doubling distances.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | recursive_doubling | all_reduce | (2⌈log₂p⌉ − ⌊log₂p⌋)(a + mb) |
//!
//! Beyond a power of two, the first ranks merge in pairs beforehand, and the odd ones are told
//! the result. That is two rounds more.

use super::{Span, Step, Team};

#[inline]
pub(super) fn steps(size: usize) -> usize {
    size.ilog2() as usize + if size.is_power_of_two() { 0 } else { 2 }
}

#[inline]
pub(super) fn step(team: &Team, data: Span, index: usize) -> Step {
    let (me, rounds) = (team.me, team.size.ilog2() as usize);
    let pairs = team.size - (1 << rounds);
    let (paired, sits_out) = (me < 2 * pairs, me < 2 * pairs && me % 2 == 1);
    let round = index.wrapping_sub(usize::from(pairs > 0));
    if round >= rounds {
        return match (paired, sits_out, index == 0) {
            (false, ..) => Step::NONE,
            (_, true, true) => Step::NONE.send(team.rank(me - 1), data),
            (_, true, false) => Step::NONE.recv(team.rank(me - 1), data),
            (_, false, true) => {
                let scale = team.scale(team.weight(me, 1), team.weight(me + 1, 1));
                Step::NONE.reduce(team.rank(me + 1), data, data, scale)
            }
            (_, false, false) => Step::NONE.send(team.rank(me + 1), data),
        };
    }
    if sits_out {
        return Step::NONE;
    }
    // Seats number the ranks that are left after the merging.
    let number = |position: usize| position + position.min(pairs);
    let (position, distance) = (if paired { me / 2 } else { me - pairs }, 1 << round);
    let weight = |position: usize| {
        let first = position & !(distance - 1);
        team.weight(number(first), number(first + distance) - number(first))
    };
    let peer = team.rank(number(position ^ distance));
    let scale = team.scale(weight(position), weight(position ^ distance));
    Step::NONE.send(peer, data).reduce(peer, data, data, scale)
}
