//! The binomial tree, in which data going down reaches the farthest child first.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | binomial_tree | broadcast, reduce | ⌈log₂p⌉(a + mb) |
//! | binomial_tree | all_reduce, barrier | 2⌈log₂p⌉(a + mb) |
//! | binomial_tree | gather, scatter | ⌈log₂p⌉a + (p−1)mb/p |

use super::{Pass, Shape, Span, Step, Team, locate, log2_ceil};
use crate::Operation;

pub(super) fn steps(shape: &Shape) -> usize {
    let rounds = log2_ceil(shape.size);
    match shape.operation {
        Operation::Broadcast | Operation::Reduce => rounds,
        Operation::Gather | Operation::Scatter if shape.rank == shape.root => rounds + shape.size,
        Operation::Gather | Operation::Scatter => rounds + 1,
        _ => 2 * rounds,
    }
}

pub(super) fn step(pass: &Pass, index: usize) -> Step {
    let (team, data) = (&pass.team(), pass.chunk());
    match pass.shape.operation {
        Operation::Broadcast => broadcast(team, data, index),
        Operation::Reduce => reduce(team, data, partial_result(pass), index),
        Operation::Gather => gather(pass, index),
        Operation::Scatter => scatter(pass, index),
        _ => match index.checked_sub(log2_ceil(team.size)) {
            None => reduce(team, data, data, index),
            Some(round) => broadcast(team, data, round),
        },
    }
}

/// Where a reduce accumulates: only the root's buffer may change.
pub(super) fn partial_result(pass: &Pass) -> Span {
    let data = pass.chunk();
    if pass.shape.rank == pass.shape.root {
        data
    } else {
        Span::scratch(0, data.len)
    }
}

/// This rank's part in the round that joins members `distance` apart.
enum Edge {
    Child(usize),
    Parent(usize),
    None,
}

#[inline]
fn edge(team: &Team, distance: usize) -> Edge {
    match team.me & (2 * distance - 1) {
        0 if team.me + distance < team.size => Edge::Child(team.me + distance),
        rest if rest == distance => Edge::Parent(team.me - distance),
        _ => Edge::None,
    }
}

/// How many members the subtree of `number` has, itself included. They follow it in order.
pub(super) fn subtree(team: &Team, number: usize) -> usize {
    match number {
        0 => team.size,
        _ => (1 << number.trailing_zeros()).min(team.size - number),
    }
}

/// Round `round` of ⌈log₂n⌉, in which each member gets `share(number)` from its parent.
#[inline]
pub(super) fn descend(team: &Team, share: impl Fn(usize) -> Span, round: usize) -> Step {
    match edge(team, 1 << (log2_ceil(team.size) - 1 - round)) {
        Edge::Child(child) => Step::NONE.send(team.rank(child), share(child)),
        Edge::Parent(parent) => Step::NONE.recv(team.rank(parent), share(team.me)),
        Edge::None => Step::NONE,
    }
}

#[inline]
pub(super) fn broadcast(team: &Team, data: Span, round: usize) -> Step {
    descend(team, |_| data, round)
}

/// Round `round` of ⌈log₂n⌉. A member that has children reduces them and `own` into `partial`.
pub(super) fn reduce(team: &Team, own: Span, partial: Span, round: usize) -> Step {
    let distance = 1 << round;
    let so_far = if round > 0 && subtree(team, team.me) > 1 {
        partial
    } else {
        own
    };
    match edge(team, distance) {
        Edge::Child(child) => {
            let theirs = team.weight(child, subtree(team, child));
            let scale = team.scale(team.weight(team.me, distance), theirs);
            Step::NONE.reduce(team.rank(child), partial, so_far, scale)
        }
        Edge::Parent(parent) => Step::NONE.send(team.rank(parent), so_far),
        Edge::None => Step::NONE,
    }
}

/// Where the scratch holds the blocks of `count` members from `number` on.
fn held(team: &Team, block: Span, number: usize, count: usize) -> Span {
    Span::scratch((number - team.me) * block.len, count * block.len)
}

fn gather(pass: &Pass, index: usize) -> Step {
    let (team, given) = (&pass.team(), pass.given());
    let share = |number| held(team, given, number, subtree(team, number));
    match locate(index, [1, log2_ceil(team.size)]) {
        (0, _) if team.me == 0 => Step::copy(given, pass.output_block(team.rank(0))),
        (0, _) => Step::copy(given, held(team, given, team.me, 1)),
        (1, round) => match edge(team, 1 << round) {
            Edge::Child(child) => Step::NONE.recv(team.rank(child), share(child)),
            Edge::Parent(parent) => Step::NONE.send(team.rank(parent), share(team.me)),
            Edge::None => Step::NONE,
        },
        (_, other) => Step::copy(
            held(team, given, other + 1, 1),
            pass.output_block(team.rank(other + 1)),
        ),
    }
}

fn scatter(pass: &Pass, index: usize) -> Step {
    let (team, result) = (&pass.team(), pass.result());
    let packed = if team.me == 0 { team.size - 1 } else { 0 };
    match locate(index, [packed, log2_ceil(team.size)]) {
        (0, other) => Step::copy(
            pass.input_block(team.rank(other + 1)),
            held(team, result, other + 1, 1),
        ),
        (1, round) => descend(team, |at| held(team, result, at, subtree(team, at)), round),
        _ if team.me == 0 => Step::copy(pass.input_block(team.rank(0)), result),
        _ => Step::copy(held(team, result, team.me, 1), result),
    }
}
