//! `rallier run`.

use crate::serve::ServerOptions;
use rallier::{Error, ErrorKind, Launch, Result};
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;

/// Run a command as the ranks of one job on this host
///
/// Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT and
/// RALLIER_SECRET. When a rank fails, the others are ended and its status is returned.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rallier run -n 4 -- python train.py --epochs 3")]
pub struct Run {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N")]
    ranks: usize,

    /// Also start this many parameter servers; the N ranks are then their clients
    #[arg(long, value_name = "S", default_value_t = 0)]
    servers: usize,

    /// Let the job go on, and succeed, while K ranks live, replacements included [default: N]
    #[arg(long, value_name = "K")]
    min_ranks: Option<usize>,

    /// Start a replacement for each lost rank, up to R in all; the others let it in with grow()
    #[arg(long, value_name = "R", default_value_t = 0)]
    max_replacements: usize,

    /// Let every rank run on every core, instead of on its own share
    #[arg(long)]
    no_pin: bool,

    /// Start each line of output with its rank
    #[arg(short, long)]
    label: bool,

    /// Have PyTorch programs that ask for Gloo run on Rallier; they need its Python package
    #[arg(long)]
    replace_gloo: bool,

    /// How long a rank that was told to end has before it is killed, such as 0, 30s or 2m [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = grace)]
    grace: Option<Duration>,

    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    server_options: ServerOptions,
}

impl Run {
    pub fn run(self, own_command: &[OsString]) -> Result<u8> {
        let options = self.server_options.words();
        if let (0, Some(option)) = (self.servers, options.first()) {
            let message = format!("{} is for servers: add --servers", option.display());
            return Err(Error::new(ErrorKind::InvalidArgument, "run", message));
        }
        let serve = [own_command, &["serve".into()], &options].concat();
        let mut launch = Launch::new(self.ranks)
            .min_ranks(self.min_ranks.unwrap_or(self.ranks))
            .max_replacements(self.max_replacements)
            .servers(self.servers)
            .pin(!self.no_pin)
            .label(self.label);
        if let Some(grace) = self.grace {
            launch = launch.grace(grace);
        }
        let outcome = launch.run(|rank| {
            let mut command = crate::command_from(if rank < self.servers {
                &serve
            } else {
                &self.command
            });
            command.envs(self.replace_gloo.then_some(("RALLIER_REPLACE_GLOO", "1")));
            command
        })?;
        Ok(outcome.code())
    }
}

/// Fills a closed standard output or error with a file that cannot be written, so that output is
/// an error. Otherwise the next file to be opened would take its number, and that output.
pub extern "C" fn reserve_closed_descriptors() {
    // Each takes the lowest free number. Those that are not an output's are closed again.
    for null in [(); 3]
        .map(|()| File::open("/dev/null"))
        .into_iter()
        .flatten()
    {
        if matches!(null.as_raw_fd(), 1 | 2) {
            std::mem::forget(null);
        }
    }
}

/// Unlike a timeout, it may be zero.
fn grace(text: &str) -> Result<Duration, String> {
    match text.trim().trim_end_matches(char::is_alphabetic).parse() {
        Ok(0.0) => Ok(Duration::ZERO),
        _ => rallier::parse_duration(text).map_err(|error| format!("{}, or 0", error.message())),
    }
}
