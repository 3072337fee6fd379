//! `rallier doctor`.

use rallier::Result;
use rallier::doctor::{Pairs, survey, test_pairs};
use std::io::Write;

/// Show what a job would use on this host, and test the links of a launched one
///
/// Under a launcher, rank 0 reports on the link between every two ranks. The status is 1 if any
/// of them fails.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  rallier doctor\n  srun -N 4 rallier doctor")]
pub struct Doctor {}

impl Doctor {
    pub fn run(self) -> Result<u8> {
        let survey = survey()?;
        if survey.rank == 0 {
            for (topic, finding) in &survey.lines {
                print(topic, finding);
            }
        }
        let pairs = rallier::block_on(test_pairs())?;
        let Some(Pairs { working, failing }) = pairs.filter(|_| survey.size > 1) else {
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
        Ok(u8::from(good < all))
    }
}

fn print(topic: &str, finding: &str) {
    let _ = writeln!(std::io::stdout(), "{topic:<10} {finding}");
}
