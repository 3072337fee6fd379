//! A process's gangs in a job with roles.

use super::{Role, RoleContext};
use crate::{Error, ErrorKind, Gang, GangOptions, Result};
use std::sync::Arc;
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
    /// A gang of two with each process of the other role, so that a death breaks only its own.
    pairs: Vec<Gang>,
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
        let gangs = Arc::new(Gangs {
            global,
            role,
            pairs,
        });
        Ok(Self { context, gangs })
    }

    /// Joins the job of `context`, whose global rank 0 listens at `address` (`host:port`).
    pub async fn meet(context: RoleContext, address: &str) -> Result<Self> {
        let first = context.global_rank() - context.rank();
        let builder = Gang::builder()
            .launched_together(first..first + context.size())
            .rank(context.global_rank())
            .size(context.global_size());
        let member = Self::new(builder.address(address).build().await?, context.servers()).await?;
        Ok(Self { context, ..member })
    }

    /// Joins the job that the environment describes, as under `rallier run --servers`.
    ///
    /// With `RALLIER_SERVER_ADDR` set this is a client, or with `RALLIER_ROLE=server` a server, and
    /// the launcher's rank and size count within that role. Otherwise it is a worker.
    pub async fn from_env() -> Result<Self> {
        match RoleContext::from_env()? {
            Some((context, address)) => Self::meet(context, &address).await,
            None => Self::new(Gang::from_env().await?, 0).await,
        }
    }

    /// [`Self::from_env`], but it does not wait to meet workers where servers are needed.
    pub(crate) async fn with_servers_from_env() -> Result<Self> {
        let message = "there are no servers: start this with `rallier run --servers 1 -n N -- ...`, \
                       or set RALLIER_SERVER_ADDR and RALLIER_SERVERS to those of `rallier serve`";
        let no_servers = || Error::new(ErrorKind::Config, "connect", message);
        let (context, address) = RoleContext::from_env()?.ok_or_else(no_servers)?;
        Self::meet(context, &address).await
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

    /// The gang of every process in the job.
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
