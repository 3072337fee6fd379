//! Broadcast as a scatter down the tree and an all_gather round the ring.
//!
//! | Algorithm | Operations | Cost |
//! |---|---|---|
//! | scatter_gather | broadcast | (⌈log₂p⌉ + p−1)a + 2(p−1)mb/p |

use super::{Pass, Step, log2_ceil, ring, tree};

pub(super) fn steps(size: usize) -> usize {
    log2_ceil(size) + size - 1
}

pub(super) fn step(pass: &Pass, index: usize) -> Step {
    let (team, data) = (&pass.team(), pass.chunk());
    let share = |number| number..number + tree::subtree(team, number);
    let Some(round) = index.checked_sub(log2_ceil(team.size)) else {
        return tree::descend(team, |at| data.parts(at, share(at).end, team.size), index);
    };
    // Nobody is sent a part that passed through it in the scatter.
    let step = ring::gather_round(team, |number| data.part(number, team.size), round);
    Step {
        send: step
            .send
            .filter(|_| !share(team.after(1)).contains(&team.before(round))),
        work: step
            .work
            .filter(|_| !share(team.me).contains(&team.before(round + 1))),
    }
}
