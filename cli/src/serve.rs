//! `rallier serve`.

use rallier::roles::{self, Member, RoleContext};
use rallier::{Result, params};
use std::path::PathBuf;
use std::time::Duration;

/// Run one parameter server
///
/// Under a launcher, its rank and size are this server's rank and the number of servers. Clients
/// need RALLIER_SERVER_ADDR and RALLIER_SERVERS. The server ends when the last client has closed or
/// died, or at SIGTERM.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  rallier serve --address node0:29600 --clients 8 --rank 0 --servers 2"
)]
pub struct Serve {
    /// Where server 0 listens
    #[arg(long, value_name = "HOST:PORT", env = "RALLIER_SERVER_ADDR")]
    address: String,

    /// How many clients the job starts with
    #[arg(long, value_name = "C", env = "RALLIER_CLIENTS")]
    clients: usize,

    /// Which server this is [default: the launcher's rank, or 0]
    #[arg(long, value_name = "R", requires = "servers")]
    rank: Option<usize>,

    /// How many servers the job has [default: the launcher's size, or 1]
    #[arg(long, value_name = "S", requires = "rank")]
    servers: Option<usize>,

    /// Wait for a replacement of each client that fails, up to R in all; it has RALLIER_JOIN=1
    #[arg(long, value_name = "R")]
    max_replacements: Option<usize>,

    #[command(flatten)]
    options: ServerOptions,
}

/// Shared with `rallier run --servers`.
#[derive(clap::Args)]
#[command(next_help_heading = "Parameter server")]
pub struct ServerOptions {
    /// Resume from the checkpoint in this folder, and keep the newest there
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,

    /// Take a checkpoint this often, such as 15m, or a number of seconds
    #[arg(long, value_name = "TIME", value_parser = rallier::parse_duration, requires = "checkpoint_dir")]
    checkpoint_every: Option<Duration>,

    /// Refuse weights past this size on a server, such as 8G [default: the machine's memory]
    #[arg(long, value_name = "SIZE", value_parser = crate::bench::parse::size)]
    memory_limit: Option<usize>,

    /// How many pushes a server stages at once [default: 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    staged_pushes: Option<u16>,
}

impl ServerOptions {
    /// The options that were given, as words of a command line.
    pub fn words(&self) -> Vec<std::ffi::OsString> {
        let numbers = [
            (
                "--checkpoint-every",
                self.checkpoint_every.map(|t| t.as_secs_f64().to_string()),
            ),
            (
                "--memory-limit",
                self.memory_limit.map(|bytes| bytes.to_string()),
            ),
            ("--staged-pushes", self.staged_pushes.map(|n| n.to_string())),
        ];
        let given = |(flag, value): (_, Option<_>)| Some(format!("{flag}={}", value?).into());
        let mut words: Vec<_> = numbers.into_iter().filter_map(given).collect();
        if let Some(folder) = &self.checkpoint_dir {
            let word = words.push_mut("--checkpoint-dir=".into());
            std::ffi::OsString::push(word, folder);
        }
        words
    }

    fn apply(self, mut server: params::Server) -> params::Server {
        if let Some(folder) = self.checkpoint_dir {
            server = server.checkpoint_dir(folder);
        }
        if let Some(period) = self.checkpoint_every {
            server = server.checkpoint_every(period);
        }
        if let Some(bytes) = self.memory_limit {
            server = server.memory_limit(bytes as u64);
        }
        if let Some(pushes) = self.staged_pushes {
            server = server.staged_pushes(pushes.into());
        }
        server
    }
}

impl Serve {
    pub fn run(self) -> Result<u8> {
        let context = match self.rank.zip(self.servers) {
            Some((rank, servers)) => RoleContext::server(rank, servers, self.clients)?,
            None => RoleContext::server_from_env(self.clients)?,
        };
        rallier::block_on(async {
            let mut requests = roles::Server::new(Member::meet(context, &self.address).await?)?;
            if let Some(replacements) = self.max_replacements {
                requests = requests.max_replacements(replacements);
            }
            self.options
                .apply(params::Server::new(requests))
                .serve()
                .await?;
            Ok(0)
        })
    }
}
