//! Starting a job's ranks on this host. `rallier run` is this module with a command line.

mod cores;
mod outcome;
mod output;
mod process;
mod servers;
mod supervisor;

use crate::env::{JOIN, REPLACEMENTS, Settings};
use crate::sys::{blame, quota::Quota, random::random_text};
use crate::{Error, ErrorKind, Result};
pub use outcome::Outcome;
use rallier_core::MAX_RANKS;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

/// Variables of an outer launcher that would send the ranks to the wrong meeting place.
const OUTER_VARIABLES: [&str; 6] = [
    JOIN,
    REPLACEMENTS,
    "RALLIER_STORE",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
];

/// Starts ranks on this host, and watches them until the job is over.
///
/// Each rank gets the variables that `Gang::from_env` reads, and its own share of the cores.
/// Output is passed on in whole lines, and signals are passed down. When a rank fails, the others
/// are ended. No rank outlives the launcher, even if the launcher is killed.
///
/// ```
/// use std::process::Command;
///
/// let outcome = rallier::Launch::new(2).run(|rank| {
///     let mut command = Command::new("sh");
///     command.args(["-c", "echo rank $RANK is a $ROLE"]);
///     command.env("ROLE", if rank == 0 { "server" } else { "worker" });
///     command
/// })?;
/// assert!(outcome.success());
/// # Ok::<(), rallier::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing starts until `run` or `relaunch` is called"]
pub struct Launch {
    ranks: usize,
    min_ranks: usize,
    max_replacements: usize,
    servers: usize,
    pin: bool,
    label: bool,
    grace: Duration,
}

impl Launch {
    /// A job of `ranks` processes: from 1 to 65,536.
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            min_ranks: ranks,
            max_replacements: 0,
            servers: 0,
            pin: true,
            label: false,
            grace: Duration::from_secs(10),
        }
    }

    /// Lets the job go on, and succeed, while this many ranks live, replacements included. By
    /// default, all.
    pub fn min_ranks(mut self, ranks: usize) -> Self {
        self.min_ranks = ranks;
        self
    }

    /// Starts a replacement for each rank that is lost, up to this many in all: at most 65,536.
    ///
    /// It is the same command with `RALLIER_JOIN=1`, which the others let in with
    /// [`Gang::grow`](crate::Gang::grow). Servers are not replaced.
    pub fn max_replacements(mut self, replacements: usize) -> Self {
        self.max_replacements = replacements;
        self
    }

    /// Starts this many servers too, and makes the ranks their clients.
    ///
    /// [`Self::run`] and [`Outcome`] then number the servers first, while `RANK` and `WORLD_SIZE`
    /// count within a role. A server's failure fails the job. Servers that outlive the last client
    /// by a second get SIGTERM.
    pub fn servers(mut self, servers: usize) -> Self {
        self.servers = servers;
        self
    }

    fn processes(&self) -> usize {
        self.servers.saturating_add(self.ranks)
    }

    /// Whether each rank is kept on its own share of the cores. On by default, and without effect
    /// under a CPU quota.
    pub fn pin(mut self, pin: bool) -> Self {
        self.pin = pin;
        self
    }

    /// Whether each line of output starts with its rank, as in `[3] `. Off by default.
    pub fn label(mut self, label: bool) -> Self {
        self.label = label;
        self
    }

    /// How long a rank that was told to end has before it is killed. 10 seconds by default.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// Whether a launcher of any kind started this process as a rank.
    pub fn is_rank() -> Result<bool> {
        Ok(Settings::from_env()?.place.is_some())
    }

    /// Makes a program start its own ranks. Call it first in `main`.
    ///
    /// In a process that a launcher started, it returns at once. In any other, it runs the same
    /// program with the same arguments as every rank, and exits with the job's status.
    pub fn relaunch(&self) -> Result<()> {
        if Self::is_rank()? {
            return Ok(());
        }
        let program = std::env::current_exe().map_err(cannot("find this program's file"))?;
        let outcome = self.run(|_| {
            let mut command = Command::new(&program);
            let mut arguments = std::env::args_os();
            command.arg0(arguments.next().unwrap_or_default());
            command.args(arguments);
            command
        })?;
        std::process::exit(outcome.code().into())
    }

    /// Runs `command_of(rank)` as each rank, and blocks until all of them have ended.
    ///
    /// A failed job is an [`Outcome`], and is explained on standard error. An error means that
    /// the job could not start. Until this returns, the signals that it passes on do not end this
    /// process. A program that handles them itself must install its handlers before the first call.
    pub fn run(&self, mut command_of: impl FnMut(usize) -> Command) -> Result<Outcome> {
        self.check()?;
        let host = loopback_address().map_err(cannot("listen on loopback"))?;
        let inbox = blame::Inbox::on_free_port(host).map_err(cannot("find a free port"))?;
        let secret = match Settings::options_from_env()?.secret {
            Some(secret) => secret,
            None => random_text().map_err(cannot("make a secret"))?,
        };
        let shared = [
            ("WORLD_SIZE", self.ranks.to_string()),
            ("LOCAL_WORLD_SIZE", self.ranks.to_string()),
            ("MASTER_ADDR", host.to_string()),
            ("MASTER_PORT", inbox.port().to_string()),
            ("RALLIER_SECRET", secret),
        ];
        let roles = servers::Roles::new(self, host).map_err(cannot("find a free port"))?;
        let inbox = Arc::new(inbox);
        let topology = cores::Topology::of_this_thread();
        // The cores beyond a quota are other containers' too, which would all pin alike.
        let quota = Quota::of_this_process().map(|quota| quota.cores as usize);
        let quota = quota.filter(|&cores| cores < topology.threads());
        let mut start = |rank: usize, index: usize, is_newcomer: bool| {
            let share = topology.share(rank, self.processes());
            let mut command = command_of(rank);
            command.envs(shared.clone());
            command.env(blame::VARIABLE, inbox.variable(index));
            command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
            for name in OUTER_VARIABLES {
                command.env_remove(name);
            }
            if self.max_replacements > 0 {
                command.env(REPLACEMENTS, self.max_replacements.to_string());
            }
            if is_newcomer {
                command.env(JOIN, "1");
            }
            roles.tell(&mut command, rank);
            // Python holds back what it writes to a pipe.
            set_by_default(&mut command, "PYTHONUNBUFFERED", 1);
            if self.processes() > 1 || quota.is_some() {
                let threads = quota.map_or(share.len(), |cores| cores / self.processes());
                set_by_default(&mut command, "OMP_NUM_THREADS", threads.max(1));
            }
            let pins = self.pin && quota.is_none();
            (command, if pins { share } else { Vec::new() })
        };
        let outcome = supervisor::run(self, &mut start, inbox.clone())?;
        if !outcome.success() {
            output::print_notice(&outcome);
        }
        Ok(outcome)
    }

    fn check(&self) -> Result<()> {
        let (ranks, minimum) = (self.ranks, self.min_ranks);
        let message = if !(1..=MAX_RANKS).contains(&ranks) {
            format!("the number of ranks is {ranks}, but must be from 1 to {MAX_RANKS}")
        } else if self.processes() > MAX_RANKS {
            let servers = self.servers;
            format!("{servers} servers and {ranks} clients are more than {MAX_RANKS} processes")
        } else if !(1..=ranks).contains(&minimum) {
            format!("the minimum of ranks is {minimum}, but must be from 1 to the job's {ranks}")
        } else if self.max_replacements > MAX_RANKS {
            let most = self.max_replacements;
            format!("the number of replacements is {most}, but must be at most {MAX_RANKS}")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, "launch", message))
    }
}

fn cannot(action: &str) -> impl Fn(io::Error) -> Error {
    move |error| Error::new(ErrorKind::Io, "launch", format!("cannot {action}: {error}"))
}

fn set_by_default(command: &mut Command, name: &str, value: usize) {
    if std::env::var_os(name).is_none() && command.get_envs().all(|(set, _)| set != name) {
        command.env(name, value.to_string());
    }
}

fn loopback_address() -> io::Result<IpAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
        .or_else(|_| TcpListener::bind((Ipv6Addr::LOCALHOST, 0)))?;
    Ok(listener.local_addr()?.ip())
}
