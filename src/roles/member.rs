//! A process's gangs in a job with roles.

use super::{Role, RoleContext, joining};
use crate::env::{JOIN, Settings, roles::RoleSettings};
use crate::sys::lock;
use crate::{Error, ErrorKind, Gang, GangOptions, Result};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A process's place in a job: its context, the gang of everybody, and the gang of its role.
///
/// Clones share the gangs.
#[derive(Clone)]
pub struct Member {
    context: RoleContext,
    gangs: Arc<Gangs>,
}

struct Gangs {
    global: Gang,
    role: Gang,
    /// A client's gang of two with each server, so that a death breaks only its own.
    pairs: Vec<Gang>,
    /// A server's gangs of two, and the gang that newcomers join, until it serves.
    to_serve: Mutex<Option<(Vec<Gang>, Gang)>>,
    /// For a client that joined late, its number among all the job's processes.
    newcomer: Option<usize>,
}

/// The ranks in a gang of two.
pub(super) const SERVER_END: usize = 0;
pub(super) const CLIENT_END: usize = 1;

impl Member {
    /// Makes the first `servers` ranks of `global` servers, and the rest clients. With no servers,
    /// all are workers. Every member of `global` calls it, with the same number.
    pub async fn new(global: Gang, servers: usize) -> Result<Self> {
        let mut counts = vec![0; global.size()];
        global.all_gather(&mut counts, &[servers as u64]).await?;
        if let Some(odd) = counts.iter().position(|&count| count != counts[0]) {
            let (first, other) = (counts[0], counts[odd]);
            let message = format!("rank 0 counts {first} servers, and rank {odd} counts {other}");
            return Err(Error::new(ErrorKind::Mismatch, "roles", message).blaming([odd]));
        }
        let context = RoleContext::of_global_rank(global.rank(), global.size(), servers)?;
        let mut role = None;
        for ranks in [0..servers, servers..global.size()] {
            if !ranks.is_empty() {
                role = global.create_gang(&Vec::from_iter(ranks)).await?.or(role);
            }
        }
        let role = role.expect("the two ranges hold every rank");
        let mut pairs = Vec::new();
        for server in 0..servers {
            for client in servers..global.size() {
                pairs.extend(
                    global
                        .create_gang_with(&[server, client], without_timeout())
                        .await?,
                );
            }
        }
        let mut to_serve = None;
        if servers > 0 {
            let servers = Vec::from_iter(0..servers);
            let entrance = global.create_gang_with(&servers, without_timeout()).await?;
            to_serve = entrance.map(|entrance| (std::mem::take(&mut pairs), entrance));
        }
        let gangs = Arc::new(Gangs {
            global,
            role,
            pairs,
            to_serve: Mutex::new(to_serve),
            newcomer: None,
        });
        Ok(Self { context, gangs })
    }

    /// Becomes a client of servers that run already. `newcomer` is the gang that they gave this
    /// process, as a [newcomer](crate::Builder::newcomer) to their job.
    ///
    /// It takes the `rank` of a client that is gone, or the next new one. With `None`, server 0 chooses.
    pub async fn join(newcomer: Gang, rank: Option<usize>) -> Result<Self> {
        let (pairs, place) = joining::apply(&newcomer, rank).await?;
        let context = RoleContext::client(place.rank, pairs.len(), place.clients)?;
        let timeout = Settings::options_from_env()?.timeout;
        let apart = |rank, size| {
            let why = "this client joined a running job, so it has no gang with the other clients";
            Gang::apart(rank, size, timeout.unwrap_or(place.timeout), why)
        };
        let gangs = Arc::new(Gangs {
            global: apart(context.global_rank(), context.global_size()),
            role: apart(context.rank(), context.size()),
            pairs,
            to_serve: Mutex::default(),
            newcomer: Some(newcomer.job_ranks()[newcomer.rank()]),
        });
        Ok(Self { context, gangs })
    }

    /// Joins the job of `context`, whose global rank 0 listens at `address` (`host:port`).
    ///
    /// With `RALLIER_JOIN=1`, a client [joins](Self::join) servers that run already.
    pub async fn meet(context: RoleContext, address: &str) -> Result<Self> {
        Self::meet_as(Some(context.rank()), context, address).await
    }

    /// A newcomer asks for the rank `wish`.
    async fn meet_as(wish: Option<usize>, context: RoleContext, address: &str) -> Result<Self> {
        let is_newcomer = Settings::options_from_env()?.is_newcomer;
        if is_newcomer && context.role() != Role::Client {
            let message = format!("only a client can join a running job: unset {JOIN}");
            return Err(Error::new(ErrorKind::Config, "roles", message));
        }
        let first = context.global_rank() - context.rank();
        let builder = Gang::builder()
            .launched_together(first..first + context.size())
            .rank(context.global_rank())
            .size(context.global_size());
        let gang = builder.address(address).build().await?;
        match is_newcomer {
            true => Self::join(gang, wish).await?,
            false => Self::new(gang, context.servers()).await?,
        }
        .with_group(context.group())
    }

    async fn meet_as_launched(context: RoleContext, address: &str) -> Result<Self> {
        let launched = RoleSettings::from_env()?.place;
        Self::meet_as(launched.map(|place| place.rank), context, address).await
    }

    /// Joins the job that the environment describes, as under `rallier run --servers`.
    ///
    /// With `RALLIER_SERVER_ADDR` set this is a client, or with `RALLIER_ROLE=server` a server, and
    /// the launcher's rank and size count within that role. Otherwise it is a worker.
    pub async fn from_env() -> Result<Self> {
        match RoleContext::from_env()? {
            Some((context, address)) => Self::meet_as_launched(context, &address).await,
            None => Self::new(Gang::from_env().await?, 0).await,
        }
    }

    /// [`Self::from_env`], but it does not wait to meet workers where servers are needed.
    pub(crate) async fn with_servers_from_env() -> Result<Self> {
        let message = "there are no servers: start this with `rallier run --servers 1 -n N -- ...`, \
                       or set RALLIER_SERVER_ADDR and RALLIER_SERVERS to those of `rallier serve`";
        let no_servers = || Error::new(ErrorKind::Config, "connect", message);
        let (context, address) = RoleContext::from_env()?.ok_or_else(no_servers)?;
        Self::meet_as_launched(context, &address).await
    }

    /// The same member, in a group of the caller's naming.
    pub fn with_group(mut self, group: impl Into<String>) -> Result<Self> {
        self.context = self.context.with_group(group)?;
        Ok(self)
    }

    /// Who this process is.
    pub fn context(&self) -> &RoleContext {
        &self.context
    }

    /// Whether this client [joined](Self::join) a job that was running. Its two gangs then have its
    /// rank and their size, and every call on them fails.
    pub fn is_newcomer(&self) -> bool {
        self.gangs.newcomer.is_some()
    }

    /// Higher for each later client that has the same rank.
    pub(crate) fn generation(&self) -> usize {
        self.gangs.newcomer.unwrap_or(0)
    }

    /// The gang of every process that started the job.
    pub fn global(&self) -> &Gang {
        &self.gangs.global
    }

    /// The gang of the processes that have this one's role.
    pub fn gang(&self) -> &Gang {
        &self.gangs.role
    }

    pub(super) fn pairs(&self) -> &[Gang] {
        &self.gangs.pairs
    }

    pub(super) fn take_server_gangs(&self) -> Result<(Vec<Gang>, Gang)> {
        lock(&self.gangs.to_serve).take().ok_or_else(|| {
            let message = "this member has served already: give one server all the handlers";
            Error::new(ErrorKind::InvalidArgument, "serve", message)
        })
    }

    pub(super) fn require(&self, role: Role) -> Result<()> {
        if self.context.role() == role {
            return Ok(());
        }
        let message = format!("this process is {}, and not a {role}", self.context);
        Err(Error::new(ErrorKind::InvalidArgument, "roles", message))
    }
}

/// For gangs on which waiting long is normal. Heartbeats still notice a frozen peer.
pub(crate) fn without_timeout() -> GangOptions {
    GangOptions::new().timeout(Duration::MAX)
}

/// Names a process by its role and by its global rank.
pub(crate) fn describe(role: Role, rank: usize, servers: usize) -> String {
    format!(
        "{role} {rank} (global rank {})",
        global_rank(role, rank, servers)
    )
}

fn global_rank(role: Role, rank: usize, servers: usize) -> usize {
    if role == Role::Client {
        servers + rank
    } else {
        rank
    }
}

/// Restates the `error` of a small gang in terms of the job.
pub(crate) fn lost(error: &Error, role: Role, rank: usize, servers: usize) -> Error {
    let peer = describe(role, rank, servers);
    let message = match error.kind() {
        ErrorKind::Died => format!("{peer} has died"),
        ErrorKind::Unresponsive => format!("{peer} sends no heartbeats: it is frozen or cut off"),
        ErrorKind::Left => format!("{peer} has stopped"),
        _ => format!("the link to {peer} has failed: {}", error.message()),
    };
    Error::new(error.kind(), "call", message).blaming([global_rank(role, rank, servers)])
}
