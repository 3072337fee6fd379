//! Tests the link between every two ranks, and brings the outcomes to rank 0.

use super::findings::{Setting, describe};
use super::speeds::{self, Speed};
use crate::env::Settings;
use crate::link::probe_links;
use crate::net::tls::Session;
use crate::{Error, ErrorKind, Gang, Result, net};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::collections::BTreeMap;
use std::time::Duration;

/// How long the ranks have to join, unless `RALLIER_TIMEOUT` is set.
const JOINING: Duration = Duration::from_secs(60);
/// How long the links may all stand still.
const STILLNESS: Duration = Duration::from_secs(10);
/// How long a rank waits for others that are still measuring.
const MEASURING: Duration = Duration::from_secs(600);
/// The longest report of one rank.
const MAX_REPORT_BYTES: usize = 64 << 20;

/// The outcomes that one rank knows of.
#[derive(Default, Serialize, Deserialize)]
pub struct Pairs {
    /// How many pairs work over each backend.
    pub working: BTreeMap<String, usize>,
    /// The pairs that fail, the lower rank first, each with a sentence that says how.
    pub failing: BTreeMap<(usize, usize), String>,
    /// If all work, what was measured: a topic, and what there is to say about it.
    #[serde(skip)]
    pub measured: Vec<(&'static str, String)>,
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
        let measures = pairs.failing.is_empty() && gang.size() > 1;
        for &peer in &reached {
            gang.send(&[u8::from(measures)], peer, 0).await?;
        }
        if measures {
            pairs.measured = measure(&gang).await?;
        }
    } else if reached.contains(&0) {
        report(&gang, &pairs).await?;
        if answer(&gang).await {
            let own = speeds::measure(&gang).await?;
            speeds::short_calls(&gang).await?;
            report(&gang, &own).await?;
            answer(&gang).await;
        }
        return Ok(None);
    }
    Ok(Some(pairs))
}

/// Rank 0's part of measuring the links.
async fn measure(gang: &Gang) -> Result<Vec<(&'static str, String)>> {
    let mut all = speeds::measure(gang).await?;
    let short_calls = speeds::short_calls(gang).await?;
    for peer in 1..gang.size() {
        all.extend(receive::<Vec<Speed>>(gang, peer).await?);
    }
    for peer in 1..gang.size() {
        gang.send(&[0u8], peer, 0).await?;
    }
    let (links, spans_hosts) = (gang.links(), speeds::leaders(gang).len() > 1);
    let setting = Setting {
        spans_hosts,
        short_calls,
        cipher: links
            .is_encrypted(all[0].to)
            .then(Session::measure_speed)
            .and_then(Result::ok),
        name: &|rank| links.members.name(rank),
    };
    Ok(describe(&all, &setting))
}

async fn report(gang: &Gang, value: &(impl Serialize + Sync)) -> Result<()> {
    let report = net::frame(value);
    gang.send(&report[..4], 0, 0).await?;
    gang.send(&report[4..], 0, 0).timeout(MEASURING).await
}

/// Whether rank 0 wants more. It may end the job as soon as it has said no, so an error means the same.
async fn answer(gang: &Gang) -> bool {
    let mut goes_on = [0u8];
    gang.recv(&mut goes_on, 0, 0)
        .timeout(MEASURING)
        .await
        .is_ok()
        && goes_on == [1]
}

async fn receive<T: DeserializeOwned>(gang: &Gang, peer: usize) -> Result<T> {
    let mut length = [0; 4];
    gang.recv(&mut length, peer, 0).timeout(MEASURING).await?;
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
