//! What the ranks of a running job are doing. `rallier status` prints this.
//!
//! Each rank's control thread answers, so the job is not slowed, and a busy rank answers too.

mod asking;
mod summary;

use crate::env::{Settings, parse_address};
use crate::net::rendezvous::resolve;
use crate::net::{Encryption, Secret};
use crate::runtime::control;
use crate::sys::family;
use crate::{Error, ErrorKind, Result};
use futures::future::join_all;
use serde::Serialize;
use socket2::SockAddr;
use std::collections::HashSet;
use std::net::SocketAddr;

/// A running job. All ranks are counted within the job, as [`Gang::job_ranks`](crate::Gang::job_ranks) are.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JobStatus {
    /// Tells it from other jobs.
    pub id: String,
    /// The ranks that are in some gang, in order.
    pub ranks: Vec<RankStatus>,
    /// The rank that the others of the largest gang wait for most, if one stands out.
    pub usually_last: Option<usize>,
}

/// One process of a job.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RankStatus {
    /// Its rank in the job.
    pub rank: usize,
    /// Its host's name.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
    /// Why it could not be asked. It then has no gangs.
    pub problem: Option<String>,
    /// The largest first.
    pub gangs: Vec<GangStatus>,
}

/// A rank's part in one gang.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GangStatus {
    /// The same for all its members.
    pub id: String,
    /// The members, in the gang's order.
    pub members: Vec<usize>,
    /// How many collective calls this rank has started.
    pub calls: u64,
    /// The last of those.
    pub last_call: Option<String>,
    /// How many seconds ago that started, to within a tenth.
    pub age: Option<f64>,
    /// Whether it is still in that call.
    pub is_in_call: bool,
    /// The ranks that hold up that call, or a send or a receive.
    pub waits_for: Vec<usize>,
    /// The share of the last half minute or so that it spent in collective calls, from 0 to 1.
    pub time_in_calls: f32,
    /// Why the gang has failed, if it has.
    pub failure: Option<String>,
}

/// What [`jobs_on_this_host`] finds.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Found {
    /// The jobs, with their ranks on other hosts too.
    pub jobs: Vec<JobStatus>,
    /// Processes that have a listener of Rallier's but led to no job, and why.
    pub unanswered: Vec<(u32, String)>,
}

/// Finds this user's jobs that have a rank on this host.
///
/// The secret is `RALLIER_SECRET`, or else the one that each process was started with, which Linux
/// shows only to its own user, or else the user's file.
pub async fn jobs_on_this_host() -> Result<Found> {
    control::start("status")?;
    let given = Settings::options_from_env()?.secret;
    let locate = async |(pid, name): (u32, String)| {
        let located = async {
            let secret = given.clone();
            let secret = secret.or_else(|| family::variable_of(pid, "RALLIER_SECRET"));
            let secret = secret.filter(|secret| !secret.trim().is_empty());
            let key = Secret::load(secret.as_deref()).map_err(|error| error.to_string())?;
            let address = SockAddr::unix(format!("\0{name}")).map_err(|error| error.to_string())?;
            asking::locate(&[address], key.key).await
        };
        (pid, located.await)
    };
    let is_ours = |name: &str| {
        let identity = name.strip_prefix("rallier-");
        identity.is_some_and(|digits| u128::from_str_radix(digits, 16).is_ok())
    };
    let listeners = family::own_abstract_listeners(is_ours);
    let (mut found, mut seen) = (Found::default(), HashSet::new());
    let mut problems = Vec::new();
    for (pid, located) in join_all(listeners.into_iter().map(locate)).await {
        match located {
            Ok((contact, _)) if seen.contains(&contact.identity) => {}
            Ok((contact, key)) => match asking::survey(contact, key).await {
                Ok(survey) => {
                    seen.extend(survey.members.values().map(|each| each.contact.identity));
                    found.jobs.push(summary::summarise(&survey));
                }
                Err(problem) => problems.push((pid, problem)),
            },
            Err(problem) => problems.push((pid, problem)),
        }
    }
    let host = crate::sys::host::name();
    let ranks = found.jobs.iter().flat_map(|job| &job.ranks);
    let mut shown = HashSet::<u32>::from_iter(ranks.filter(|it| it.host == host).map(|it| it.pid));
    problems.retain(|&(pid, _)| shown.insert(pid));
    found.unanswered = problems;
    Ok(found)
}

/// The job that meets at `address`, or has a rank listening there: `host:port`.
///
/// The secret is `RALLIER_SECRET`, or else the user's file.
pub async fn job_at(address: &str) -> Result<JobStatus> {
    control::start("status")?;
    let (host, port) = parse_address(address)?;
    let settings = Settings::options_from_env()?;
    let secret = Secret::load(settings.secret.as_deref())?;
    let key = secret
        .with_encryption(Encryption::new(settings.encrypt)?)
        .key;
    let asked = async {
        let ips = resolve(&host).await.map_err(|error| error.to_string())?;
        let addresses = Vec::from_iter(ips.iter().map(|&ip| SocketAddr::new(ip, port).into()));
        let (contact, key) = asking::locate(&addresses, key).await?;
        asking::survey(contact, key).await
    };
    match asked.await {
        Ok(survey) => Ok(summary::summarise(&survey)),
        Err(problem) => {
            let message = format!("no job could be asked at {address}: {problem}");
            Err(Error::new(ErrorKind::Rendezvous, "status", message))
        }
    }
}
