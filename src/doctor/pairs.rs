//! Tests the link between every two ranks, and brings the outcomes to rank 0.

use crate::env::Settings;
use crate::link::probe_links;
use crate::{Error, ErrorKind, Gang, Result, net};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// How long the ranks have to join, unless `RALLIER_TIMEOUT` is set.
const JOINING: Duration = Duration::from_secs(60);
/// How long the links may all stand still.
const STILLNESS: Duration = Duration::from_secs(10);
/// The longest report of one rank.
const MAX_REPORT_BYTES: usize = 64 << 20;

/// The outcomes that one rank knows of.
#[derive(Default, Serialize, Deserialize)]
pub struct Pairs {
    /// How many pairs work over each backend.
    pub working: BTreeMap<String, usize>,
    /// The pairs that fail, the lower rank first, each with a sentence that says how.
    pub failing: BTreeMap<(usize, usize), String>,
}

/// Joins the job and tests its links. A rank that has handed its outcomes to rank 0 gets `None`.
pub async fn test_pairs() -> Result<Option<Pairs>> {
    let timeout = Settings::options_from_env()?.timeout.unwrap_or(JOINING);
    let gang = Gang::builder().timeout(timeout).build().await?;
    let (rank, mut pairs, mut reached) = (gang.rank(), Pairs::default(), Vec::new());
    // Half the timeout, so that a rank whose links all work outwaits one with a dead link.
    for (peer, outcome) in probe_links(gang.links(), STILLNESS.min(timeout / 2)).await {
        match outcome {
            Ok(backend) => {
                reached.push(peer);
                *pairs.working.entry(backend).or_default() += usize::from(rank < peer);
            }
            Err(how) => drop(pairs.failing.insert((rank.min(peer), rank.max(peer)), how)),
        }
    }
    // Messages between two ranks need no link to any third, as a collective would.
    if rank == 0 {
        for &peer in &reached {
            pairs.add(receive(&gang, peer).await?);
        }
        for &peer in &reached {
            gang.send::<u8>(&[], peer, 0).await?;
        }
    } else if reached.contains(&0) {
        let report = net::frame(&pairs);
        gang.send(&report[..4], 0, 0).await?;
        gang.send(&report[4..], 0, 0).await?;
        // Rank 0 may end the job as soon as it has answered, so an error here means the same.
        let _ = gang.recv::<u8>(&mut [], 0, 0).await;
        return Ok(None);
    }
    Ok(Some(pairs))
}

async fn receive(gang: &Gang, peer: usize) -> Result<Pairs> {
    let mut length = [0; 4];
    gang.recv(&mut length, peer, 0).await?;
    let mut report = vec![0; MAX_REPORT_BYTES.min(u32::from_le_bytes(length) as usize)];
    gang.recv(&mut report, peer, 0).await?;
    net::decode(&report).map_err(|error| {
        let message = format!("the report of rank {peer} is unreadable: {error}");
        Error::new(ErrorKind::Protocol, "doctor", message).blaming([peer])
    })
}

impl Pairs {
    fn add(&mut self, other: Self) {
        for (backend, count) in other.working {
            *self.working.entry(backend).or_default() += count;
        }
        for (pair, how) in other.failing {
            self.failing.entry(pair).or_insert(how);
        }
    }
}
