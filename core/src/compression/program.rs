//! What one rank does in each round of a compressed call.
//!
//! On every other host, a block has a *delegate*: the rank with the same place there as its owner
//! has on its own. So a host's ranks share the coding, and each talks to one rank of each host.
//!
//! | Stage | The block's slice goes | As |
//! |---|---|---|
//! | 0 | from the ranks of the other hosts to their delegates | it is |
//! | 1 | from the delegates to the owner, and from the owner's neighbours | a coded sum, and as it is |
//! | 2 | from the owner to the delegates and its neighbours | the coded result |
//! | 3 | from the delegates to their neighbours | the same bytes |
//!
//! What one round sends, the next receives, so coding overlaps with sending. All ranks send and
//! receive in one order: by round, stage, distance between the hosts, and owner. So the first
//! unfinished message can always move, however little a link holds.

use crate::Operation;
use std::{vec, vec::Vec};

/// That which only receives.
pub(super) const LAST_STAGE: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub stage: usize,
    /// Whose block it works on.
    pub owner: usize,
    pub action: Action,
}

/// Each works on one sum in f32, or on one coded slice. The numbers are ranks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    /// Sets the sum to this rank's input.
    Start,
    AddRaw(usize),
    AddCoded(usize),
    /// Turns the sum into a mean, if the call is one.
    Finish,
    /// Writes the sum to the output.
    Store,
    Encode,
    Receive(usize),
    /// Writes the coded slice to the output.
    Decode,
    SendRaw(usize),
    SendCoded(usize),
}

pub(super) fn steps(host_of: &[u32], me: usize, operation: Operation, root: usize) -> Vec<Step> {
    use Action::*;
    let count = host_of.iter().max().map_or(0, |&last| last as usize + 1);
    let (mut hosts, mut place) = (vec![Vec::new(); count], Vec::new());
    for (rank, &host) in host_of.iter().enumerate() {
        place.push(hosts[host as usize].len());
        hosts[host as usize].push(rank);
    }
    let (home, hosts) = (host_of[me] as usize, &hosts);
    let ahead = || (1..count).map(|distance| &hosts[(home + distance) % count]);
    let behind = || ahead().rev();
    let neighbours = || hosts[home].iter().copied().filter(|&rank| rank != me);
    let delegate = |host: &Vec<usize>, owner: usize| host[place[owner] % host.len()];
    let ours = |owner: usize| delegate(&hosts[home], owner);

    let mut steps = Vec::new();
    let mut step = |stage, owner, action| {
        steps.push(Step {
            stage,
            owner,
            action,
        })
    };
    for &owner in ahead().flatten().filter(|&&owner| ours(owner) != me) {
        step(0, owner, SendRaw(ours(owner)));
    }
    neighbours().for_each(|owner| step(1, owner, SendRaw(owner)));
    for &owner in ahead().flatten().filter(|&&owner| ours(owner) == me) {
        step(1, owner, Start);
        neighbours().for_each(|from| step(1, owner, AddRaw(from)));
        step(1, owner, Encode);
        step(1, owner, SendCoded(owner));
    }
    step(2, me, Start);
    neighbours().for_each(|from| step(2, me, AddRaw(from)));
    behind().for_each(|host| step(2, me, AddCoded(delegate(host, me))));
    step(2, me, Finish);
    match operation {
        Operation::AllReduce => {
            step(2, me, Encode);
            let delegates = ahead().map(|host| delegate(host, me));
            (neighbours().chain(delegates)).for_each(|to| step(2, me, SendCoded(to)));
            step(2, me, Decode);
            for owner in neighbours() {
                step(3, owner, Receive(owner));
                step(3, owner, Decode);
            }
            for &owner in behind().flatten().filter(|&&owner| ours(owner) == me) {
                step(3, owner, Receive(owner));
                neighbours().for_each(|to| step(3, owner, SendCoded(to)));
                step(3, owner, Decode);
            }
            for &owner in behind().flatten().filter(|&&owner| ours(owner) != me) {
                step(4, owner, Receive(ours(owner)));
                step(4, owner, Decode);
            }
        }
        Operation::Reduce if me != root => {
            step(2, me, Encode);
            step(2, me, SendCoded(root));
        }
        Operation::Reduce => {
            step(2, me, Store);
            for owner in neighbours().chain(behind().flatten().copied()) {
                step(3, owner, Receive(owner));
                step(3, owner, Decode);
            }
        }
        _ => step(2, me, Store),
    }
    steps
}
