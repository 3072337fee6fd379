//! Measures the links between hosts.

use crate::{Algorithm, Gang, GangOptions, ReduceOp, Result};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::time::{Duration, Instant};

/// The most other hosts that each is measured against.
const MOST_ROUNDS: usize = 7;
/// A bandwidth is taken over at least this long, and this many latencies.
const LEAST_SECONDS: f64 = 0.1;
const LEAST_LATENCIES: f64 = 16.0;
const PIECE: usize = 4 << 20;
/// The most hosts that make a short call together, and how many calls in a row are timed.
const MOST_TOGETHER: usize = 8;
const IN_A_ROW: u32 = 8;
/// A round is never all work. If noise made it seem so, the model would not mind more rounds.
const MOST_BUSY: f64 = 0.8;
/// The most seconds that a message is taken to add, where that is too little to measure.
const MOST_HIDDEN: f64 = 100e-6;
/// Tells the measuring gangs from each other's and from the reports.
const TAG: u64 = 1;

/// One direction of a link, in the units of [`Network`](crate::env::network::Network).
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Speed {
    pub from: usize,
    pub to: usize,
    pub bandwidth: f64,
    pub latency: f64,
}

/// What short messages cost in a call of several hosts, where each both sends and receives.
#[derive(Clone, Copy)]
pub(super) struct ShortCalls {
    /// The seconds of a round that waits for one message.
    pub round: f64,
    /// What each further message adds to a round.
    pub message: f64,
}

/// The first rank of each host.
pub(super) fn leaders(gang: &Gang) -> Vec<usize> {
    let (members, mut seen) = (&gang.links().members, HashSet::new());
    let host = |rank| members.member(rank).map(|member| member.contact.host);
    (0..gang.size())
        .filter(|&rank| seen.insert(host(rank)))
        .collect()
}

/// Whom the player `own` of `count` meets in each round of a tournament.
fn partners(own: usize, count: usize) -> impl Iterator<Item = usize> {
    let rounds = (count - 1) | 1;
    let partner = move |round| match (round + rounds - own) % rounds {
        _ if own == rounds => round * rounds.div_ceil(2) % rounds,
        other if other == own => rounds,
        other => other,
    };
    (0..rounds.min(MOST_ROUNDS))
        .map(partner)
        .filter(move |&other| other < count)
}

/// Measures what this rank sends. A host is in one pair at a time, so that no two share its link.
/// A job of one host measures one link within it.
pub(super) async fn measure(gang: &Gang) -> Result<Vec<Speed>> {
    let players = Some(leaders(gang))
        .filter(|all| all.len() > 1)
        .unwrap_or(vec![0, 1]);
    let Some(own) = players.iter().position(|&rank| rank == gang.rank()) else {
        return Ok(Vec::new());
    };
    let mut speeds = Vec::new();
    for other in partners(own, players.len()) {
        let (from, to) = (gang.rank(), players[other]);
        let pair = gang_of(gang, &[from.min(to), from.max(to)]).await?;
        let latency = latency(&pair).await?;
        for root in 0..2 {
            let bandwidth = bandwidth(&pair, root, latency).await?;
            if root == pair.rank() {
                speeds.push(Speed {
                    from,
                    to,
                    bandwidth,
                    latency,
                });
            }
        }
        pair.close().await?;
    }
    Ok(speeds)
}

/// Half of the median round trip. Both ranks get the same.
async fn latency(pair: &Gang) -> Result<f64> {
    pair.barrier().await?;
    let (started, mut trips, mut goes_on) = (Instant::now(), Vec::new(), true);
    while goes_on {
        let start = Instant::now();
        let wants_more = trips.len() < 4
            || trips.len() < 1000 && started.elapsed().as_secs_f64() < LEAST_SECONDS;
        goes_on = pair.broadcast_flag(wants_more, 0).await?;
        pair.broadcast_flag(true, 1).await?;
        trips.push(start.elapsed().as_secs_f64());
    }
    let mut latency = [median(trips) / 2.0];
    pair.broadcast(&mut latency, 0).await?;
    Ok(latency[0])
}

/// Times an all_gather among the first hosts: round the ring each message takes a round, and sent
/// directly all share one. None for other ranks, or with two hosts, where those are the same.
pub(super) async fn short_calls(gang: &Gang) -> Result<Option<ShortCalls>> {
    let mut ranks = leaders(gang);
    ranks.truncate(MOST_TOGETHER);
    if ranks.len() < 3 || !ranks.contains(&gang.rank()) {
        return Ok(None);
    }
    let (hosts, mut bytes) = (gang_of(gang, &ranks).await?, vec![0u8; ranks.len()]);
    let (mut times, mut spent) = ([Vec::new(), Vec::new()], 0.0);
    while (hosts.broadcast_flag(times[0].len() < 3 || spent < 2.0 * LEAST_SECONDS, 0)).await? {
        for (times, algorithm) in times.iter_mut().zip([Algorithm::Ring, Algorithm::Direct]) {
            let mut call = async || {
                let call = hosts.all_gather_in_place(&mut bytes);
                call.algorithm(algorithm).await
            };
            call().await?;
            let start = Instant::now();
            for _ in 0..IN_A_ROW {
                call().await?;
            }
            let seconds = start.elapsed().as_secs_f64();
            times.push(seconds / f64::from(IN_A_ROW));
            spent += seconds;
        }
    }
    hosts.close().await?;
    let ([ring, direct], others) = (times.map(median), ranks.len() as f64 - 1.0);
    let round = ring / others;
    let mut message = ((direct - round) / (others - 1.0)).clamp(0.0, MOST_BUSY * round);
    // Ranks can start a round apart, which on a long link hides what the messages add.
    if direct - round < round / f64::from(IN_A_ROW) {
        message = message.min(MOST_HIDDEN);
    }
    Ok(Some(ShortCalls { round, message }))
}

async fn gang_of(gang: &Gang, ranks: &[usize]) -> Result<Gang> {
    // A member may be in a slow pair still. Heartbeats show if it is gone.
    let options = GangOptions::new().timeout(gang.timeout().max(Duration::from_secs(60)));
    gang.create_gang_among(ranks, TAG, options).await
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// From `root`. The amount doubles until it takes long enough, which also opens TCP's window.
async fn bandwidth(pair: &Gang, root: usize, latency: f64) -> Result<f64> {
    let (mut buffer, mut bytes) = (vec![1u8; PIECE], 64 << 10);
    let (mut best, mut long_trials) = (0f64, 0);
    while long_trials < 2 {
        pair.barrier().await?;
        let start = Instant::now();
        for _ in 0..usize::div_ceil(bytes, PIECE) {
            let piece = &mut buffer[..bytes.min(PIECE)];
            pair.broadcast(piece, root)
                .algorithm(Algorithm::Naive)
                .await?;
        }
        // The root's own time runs from its first byte until the answer to its last.
        pair.broadcast_flag(true, 1 - root).await?;
        let mut seconds = [if pair.rank() == root {
            start.elapsed().as_secs_f64()
        } else {
            0.0
        }];
        pair.all_reduce(&mut seconds, ReduceOp::Max).await?;
        if seconds[0] < LEAST_SECONDS.max(LEAST_LATENCIES * latency) {
            bytes *= 2;
        } else {
            best = best.max(8.0 * bytes as f64 / (seconds[0] - 2.0 * latency));
            long_trials += 1;
        }
    }
    Ok(best)
}

#[cfg(test)]
mod tests {
    #[test]
    fn partners_choose_each_other_and_small_jobs_try_every_pair() {
        for count in 2..40 {
            for own in 0..count {
                let met = Vec::from_iter(super::partners(own, count));
                let is_mutual = |&other: &usize| {
                    other != own && super::partners(other, count).any(|back| back == own)
                };
                assert!(met.iter().all(is_mutual), "{own} of {count}");
                let distinct = std::collections::HashSet::<_>::from_iter(&met).len();
                assert!(distinct == met.len() && distinct >= (count - 1).min(6));
            }
        }
    }
}
