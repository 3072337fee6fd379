//! `rallier doctor`.

mod links;
mod ranks;

use crate::command_from;
use rallier::doctor::{Pairs, survey, test_pairs, transport};
use rallier::{Launch, Result};
use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

/// Show what a job would use on this host, and test the links of a launched one
///
/// Under a launcher, rank 0 reports on the link between every two ranks. The status is 1 if any
/// of them fails. If all work, it measures those between hosts, and prints a value for
/// RALLIER_NETWORK.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  rallier doctor\n  srun -N 4 rallier doctor\n  rallier doctor --plugin librallier_plugin_mine.so"
)]
pub struct Doctor {
    /// Run the conformance suite on this plugin instead
    #[arg(long, value_name = "PATH", conflicts_with = "backend")]
    plugin: Option<PathBuf>,

    /// Run the conformance suite on this backend instead
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
}

/// Marks the processes that the conformance suite has started.
const IN_SUITE: &str = "RALLIER_DOCTOR_RANK";

impl Doctor {
    pub fn run(self, again: &[OsString]) -> Result<u8> {
        let plugin = self
            .plugin
            .map(|path| PathBuf::from(".").join(path).display().to_string());
        match plugin.or(self.backend) {
            Some(_) if std::env::var_os(IN_SUITE).is_some() => {
                rallier::block_on(ranks::take_part()).map(|()| 0)
            }
            Some(entry) => Self::check_conformance(&entry, again),
            None => Self::examine_host(),
        }
    }

    fn check_conformance(entry: &str, again: &[OsString]) -> Result<u8> {
        if let Some(backend) = transport(entry)? {
            let checks: [(&str, &dyn Fn() -> links::Verdict); 3] = [
                ("lone messages", &|| links::lone_messages(&*backend)),
                ("a stream from the dialler", &|| {
                    links::stream(&*backend, true)
                }),
                ("a stream to it", &|| links::stream(&*backend, false)),
            ];
            for (what, check) in checks {
                if let Err(problem) = check() {
                    print("FAILED", &format!("{what}: {problem}"));
                    return Ok(1);
                }
                print("passed", what);
            }
        }
        let outcome = Launch::new(ranks::RANKS)
            .min_ranks(ranks::RANKS - 1)
            .run(|_| {
                let mut rank = command_from(again);
                rank.envs([
                    (IN_SUITE, "1"),
                    ("RALLIER_BACKEND", entry),
                    ("RALLIER_TIMEOUT", "60"),
                ]);
                rank
            })?;
        match outcome.success() {
            true => print("conforms", entry),
            false => print("FAILED", &outcome.to_string()),
        }
        Ok((!outcome.success()).into())
    }

    fn examine_host() -> Result<u8> {
        let survey = survey()?;
        if survey.rank == 0 {
            for (topic, finding) in &survey.lines {
                print(topic, finding);
            }
        }
        let pairs = rallier::block_on(test_pairs())?;
        let Some(Pairs {
            working,
            failing,
            measured,
        }) = pairs.filter(|_| survey.size > 1)
        else {
            return Ok(0);
        };
        failing.values().for_each(|how| print("FAILED", how));
        // Only rank 0 fails, or a launcher might end it before it has reported.
        if survey.rank != 0 {
            return Ok(0);
        }
        let (good, all) = (
            working.values().sum::<usize>(),
            survey.size * (survey.size - 1) / 2,
        );
        let by_backend = working
            .iter()
            .map(|(name, count)| format!(", {count} over {name}"));
        let by_backend: String = by_backend.collect();
        print("links", &format!("{good} of {all} pairs work{by_backend}"));
        measured
            .iter()
            .for_each(|(topic, finding)| print(topic, finding));
        Ok(u8::from(good < all))
    }
}

fn print(topic: &str, finding: &str) {
    let _ = writeln!(std::io::stdout(), "{topic:<10} {finding}");
}
