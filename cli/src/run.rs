//! `rallier run`.

use rallier::{Launch, Result};
use std::ffi::OsString;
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

    /// Let the job go on, and succeed, while K ranks have not failed [default: N]
    #[arg(long, value_name = "K")]
    min_ranks: Option<usize>,

    /// Let every rank run on every core, instead of on its own share
    #[arg(long)]
    no_pin: bool,

    /// Start each line of output with its rank
    #[arg(short, long)]
    label: bool,

    /// How long a rank that was told to end has before it is killed [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    grace: Option<Duration>,

    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    pub fn run(self) -> Result<u8> {
        let mut launch = Launch::new(self.ranks)
            .min_ranks(self.min_ranks.unwrap_or(self.ranks))
            .pin(!self.no_pin)
            .label(self.label);
        if let Some(grace) = self.grace {
            launch = launch.grace(grace);
        }
        let outcome = launch.run(|_| crate::command_from(&self.command))?;
        Ok(outcome.code())
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().trim_end_matches('s').parse().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number).ok())
        .ok_or("give a number of seconds, such as 30 or 0.5")
}
