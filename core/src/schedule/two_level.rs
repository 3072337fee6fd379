//! One leader on each host crosses the network for the host's other ranks.
//!
//! With h hosts, the bytes that a host sends over the network are the fewest possible: 2(h−1)m/h
//! for all_reduce, the other hosts' blocks once for reduce_scatter, and (as received) the same for
//! all_gather. Broadcast and reduce cross h−1 times in all. Where the plan is not `long`, the
//! leaders use recursive doubling or the tree instead, for ⌈log₂h⌉ rounds or about that.
//! Inside a host of n ranks the data goes up or down the tree, in ⌈log₂n⌉ rounds.

use super::{Buffer, Hosts, Pass, Plan, Shape, Span, Step, Team};
use super::{doubling, locate, log2_ceil, pipeline, ring, tree};
use crate::Operation;

struct Levels<'a> {
    hosts: Hosts<'a>,
    host: Team<'a>,
    leaders: Team<'a>,
    /// The lengths of the phases: copy in, inward, across, outward.
    phases: [usize; 4],
}

/// Without known hosts the model never plans two levels.
fn levels<'a>(shape: &Shape<'a>, plan: &Plan) -> Option<Levels<'a>> {
    let hosts = shape.hosts?;
    let host = Team::host(hosts, shape.rank, shape.root);
    let leaders = Team::leaders(hosts, shape.rank, shape.root);
    let (rounds, others) = (log2_ceil(host.size), leaders.size - 1);
    let chain_or_tree = if plan.long {
        2
    } else {
        log2_ceil(leaders.size)
    };
    let [copies, inward, across, outward] = match shape.operation {
        Operation::Broadcast => [0, 0, chain_or_tree, rounds],
        Operation::Reduce => [0, rounds, chain_or_tree, 0],
        Operation::AllGather => [1, host.size, others * hosts.widest(), rounds],
        Operation::ReduceScatter => [shape.size, rounds, others, host.size],
        _ if plan.long => [0, rounds, 2 * others, rounds],
        _ => [0, rounds, doubling::steps(leaders.size), rounds],
    };
    let across = if host.me == 0 { across } else { 0 };
    Some(Levels {
        hosts,
        host,
        leaders,
        phases: [copies, inward, across, outward],
    })
}

pub(super) fn steps(shape: &Shape, plan: &Plan) -> usize {
    levels(shape, plan).map_or(0, |levels| levels.phases.iter().sum())
}

pub(super) fn step(pass: &Pass, index: usize) -> Step {
    let Some(levels) = &levels(pass.shape, pass.plan) else {
        return Step::NONE;
    };
    let Levels { host, leaders, .. } = levels;
    let (data, long) = (pass.chunk(), pass.plan.long);
    let (phase, index) = locate(index, levels.phases);
    match (pass.shape.operation, phase) {
        (Operation::AllGather, _) => all_gather(pass, levels, phase, index),
        (Operation::ReduceScatter, _) => reduce_scatter(pass, levels, phase, index),
        (Operation::Reduce, 1) => tree::reduce(host, data, tree::partial_result(pass), index),
        (Operation::Reduce, _) => {
            let partial = tree::partial_result(pass);
            let own = if host.size > 1 { partial } else { data };
            let reduce = if long { pipeline::reduce } else { tree::reduce };
            reduce(leaders, own, partial, index)
        }
        (Operation::Broadcast, 2) if long => pipeline::broadcast(leaders, data, index),
        (Operation::Broadcast, 2) => tree::broadcast(leaders, data, index),
        (_, 1) => tree::reduce(host, data, data, index),
        (_, 2) if long => ring::all_reduce(leaders, data, index),
        (_, 2) => doubling::step(leaders, data, index),
        _ => tree::broadcast(host, data, index),
    }
}

/// Steps that take data up or down a host's tree, which the host's segment can do as one call.
#[cfg(feature = "std")]
pub(crate) struct HostPhase {
    /// A reduce to the leader, or a broadcast from it.
    pub operation: Operation,
    /// The leader's place among the host's `ranks`.
    pub leader: usize,
    pub ranks: usize,
    pub from: Span,
    pub into: Span,
    pub steps: usize,
}

#[cfg(feature = "std")]
pub(super) fn host_phase(pass: &Pass, index: usize) -> Option<HostPhase> {
    use Operation::*;
    let Levels { host, phases, .. } = levels(pass.shape, pass.plan)?;
    let (phase, 0) = locate(index, phases) else {
        return None;
    };
    let in_place = |operation, span| (operation, span, span);
    let (operation, from, into) = match (pass.shape.operation, phase) {
        (AllReduce, 1) => in_place(Reduce, pass.chunk()),
        (Reduce, 1) => (Reduce, pass.chunk(), tree::partial_result(pass)),
        (ReduceScatter, 1) => in_place(
            Reduce,
            Span::scratch(0, pass.shape.size * pass.result().len),
        ),
        (AllReduce | Broadcast, 3) => in_place(Broadcast, pass.chunk()),
        (AllGather, 3) => in_place(Broadcast, all_blocks(pass)),
        _ => return None,
    };
    Some(HostPhase {
        operation,
        leader: host.member(0),
        ranks: host.size,
        from,
        into,
        steps: phases[phase],
    })
}

fn all_blocks(pass: &Pass) -> Span {
    let last = pass.output_block(pass.shape.size - 1);
    Span::new(Buffer::Output, 0, last.start + last.len)
}

/// Runs in one pass. Hosts may interleave, so blocks cross the network one by one.
fn all_gather(pass: &Pass, levels: &Levels, phase: usize, index: usize) -> Step {
    let Levels {
        hosts,
        host,
        leaders,
        phases,
    } = levels;
    let own = pass.output_block(pass.shape.rank);
    match phase {
        0 => Step::copy(pass.given(), own),
        1 if index == 0 => Step::NONE,
        1 if host.me == 0 => Step::NONE.recv(host.rank(index), pass.output_block(host.rank(index))),
        1 if host.me == index => Step::NONE.send(host.rank(0), own),
        1 => Step::NONE,
        2 => {
            let widest = phases[2] / (leaders.size - 1);
            let (round, position) = (index / widest, index % widest);
            let block = |behind: usize| {
                let rank = hosts
                    .members(leaders.member(leaders.before(behind)))
                    .get(position)?;
                Some(pass.output_block(*rank as usize))
            };
            let (next, last) = (
                leaders.rank(leaders.after(1)),
                leaders.rank(leaders.before(1)),
            );
            Step {
                send: block(round)
                    .and_then(|from| Step::NONE.send_ahead(next, from, position).send),
                work: block(round + 1).and_then(|into| Step::NONE.recv(last, into).work),
            }
        }
        _ => tree::broadcast(host, all_blocks(pass), index),
    }
}

/// The scratch holds the blocks host by host, so that each host's share is contiguous.
fn reduce_scatter(pass: &Pass, levels: &Levels, phase: usize, index: usize) -> Step {
    let Levels {
        hosts,
        host,
        leaders,
        ..
    } = levels;
    let result = pass.result();
    let held = |first: usize, count: usize| Span::scratch(first * result.len, count * result.len);
    let share = |number: usize| {
        let host = leaders.member(number);
        held(hosts.start(host), hosts.members(host).len())
    };
    let block = |number: usize| share(leaders.me).part(host.member(number), host.size);
    let all = held(0, pass.shape.size);
    match phase {
        0 => Step::copy(
            pass.input_block(hosts.order()[index] as usize),
            held(index, 1),
        ),
        1 => tree::reduce(host, all, all, index),
        2 => ring::reduce_round(leaders, share, index),
        _ if host.me == 0 && index == 0 => Step::copy(block(0), result),
        _ if host.me == 0 => Step::NONE.send(host.rank(index), block(index)),
        _ if host.me == index => Step::NONE.recv(host.rank(0), result),
        _ => Step::NONE,
    }
}
