//! Who a process is in a job.

use crate::{Error, ErrorKind, Result};
use std::fmt;

/// What a process does in a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Role {
    /// One of a job's equal members.
    Worker,
    /// Answers requests. Servers have the first global ranks.
    Server,
    /// Makes requests. Clients follow the servers.
    Client,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Worker => "worker",
            Self::Server => "server",
            Self::Client => "client",
        })
    }
}

/// A process's role, and its place within that role and within the whole job.
///
/// ```
/// use rallier::roles::RoleContext;
///
/// let context = RoleContext::client(1, 2, 3)?; // client 1, with 2 servers and 3 clients
/// assert_eq!((context.global_rank(), context.global_size()), (3, 5));
/// assert_eq!(context.name(), "_default_client_1");
/// # rallier::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RoleContext {
    role: Role,
    group: String,
    rank: usize,
    servers: usize,
    global_size: usize,
}

impl RoleContext {
    /// Worker `rank` in a job of `workers`.
    pub fn worker(rank: usize, workers: usize) -> Result<Self> {
        Self::new(Role::Worker, rank, 0, workers)
    }

    /// Server `rank` in a job of `servers` and `clients`.
    pub fn server(rank: usize, servers: usize, clients: usize) -> Result<Self> {
        Self::new(Role::Server, rank, servers, job_size(servers, clients)?)
    }

    /// Client `rank` in a job of `servers` and `clients`.
    pub fn client(rank: usize, servers: usize, clients: usize) -> Result<Self> {
        Self::new(Role::Client, rank, servers, job_size(servers, clients)?)
    }

    /// The role of `global_rank` when the first `servers` ranks serve. With none, all are workers.
    pub fn of_global_rank(global_rank: usize, global_size: usize, servers: usize) -> Result<Self> {
        let clients = global_size.saturating_sub(servers);
        match global_rank.checked_sub(servers) {
            _ if servers == 0 => Self::worker(global_rank, global_size),
            None => Self::server(global_rank, servers, clients),
            Some(rank) => Self::client(rank, servers, clients),
        }
    }

    fn new(role: Role, rank: usize, servers: usize, global_size: usize) -> Result<Self> {
        let context = Self {
            role,
            group: format!("_default_{role}"),
            rank,
            servers,
            global_size,
        };
        check_rank(role, rank, context.size())?;
        Ok(context)
    }

    /// The same context, in a group of the caller's naming.
    pub fn with_group(mut self, group: impl Into<String>) -> Result<Self> {
        self.group = group.into();
        if self.group.is_empty() {
            return Err(impossible("a group's name cannot be empty".into()));
        }
        Ok(self)
    }

    /// What this process does.
    pub fn role(&self) -> Role {
        self.role
    }

    /// The group's name: the caller's, or `_default_` and the role.
    pub fn group(&self) -> &str {
        &self.group
    }

    /// `{group}_{rank}`.
    pub fn name(&self) -> String {
        format!("{}_{}", self.group, self.rank)
    }

    /// The rank within the role.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many processes have this role.
    pub fn size(&self) -> usize {
        match self.role {
            Role::Server => self.servers,
            Role::Worker | Role::Client => self.global_size - self.servers,
        }
    }

    /// The rank within the whole job.
    pub fn global_rank(&self) -> usize {
        match self.role {
            Role::Server => self.rank,
            Role::Worker | Role::Client => self.servers + self.rank,
        }
    }

    /// How many processes the whole job has.
    pub fn global_size(&self) -> usize {
        self.global_size
    }

    /// The number of servers; 0 among workers.
    pub fn servers(&self) -> usize {
        self.servers
    }

    /// The number of clients; 0 among workers.
    pub fn clients(&self) -> usize {
        match self.role {
            Role::Worker => 0,
            Role::Server | Role::Client => self.global_size - self.servers,
        }
    }
}

impl fmt::Display for RoleContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} ({} {} of {}, global rank {} of {})",
            self.name(),
            self.role,
            self.rank,
            self.size(),
            self.global_rank(),
            self.global_size
        )
    }
}

pub(super) fn job_size(servers: usize, clients: usize) -> Result<usize> {
    let given = format!("{servers} servers and {clients} clients");
    match servers.checked_add(clients) {
        Some(size) if servers > 0 && clients > 0 => Ok(size),
        Some(_) => Err(impossible(format!("{given}: a job needs one of each"))),
        None => Err(impossible(format!("{given} are too many to count"))),
    }
}

pub(super) fn check_rank(role: Role, rank: usize, size: usize) -> Result<()> {
    match size.checked_sub(1) {
        Some(last) if rank <= last => Ok(()),
        Some(last) => Err(impossible(format!(
            "there is no {role} {rank}: the {role}s are 0 to {last}"
        ))),
        None => Err(impossible(format!("a job needs at least one {role}"))),
    }
}

fn impossible(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, "roles", message)
}
