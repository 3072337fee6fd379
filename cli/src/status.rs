//! `rallier status`.

use rallier::status::{Found, GangStatus, JobStatus, job_at, jobs_on_this_host};
use rallier::{Error, ErrorKind, Result, block_on};
use std::io::Write;

/// Show what the ranks of your running jobs are doing, and whom they wait for
///
/// It needs the job's secret. For a job with a rank on this host, it finds that by itself.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  rallier status\n  rallier status node1:29500 --json")]
pub struct Status {
    /// Where the job meets, or any of its ranks listens [default: your jobs on this host]
    #[arg(value_name = "HOST:PORT")]
    address: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

const COLUMNS: [&str; 8] = [
    "rank",
    "host",
    "pid",
    "gang",
    "last call",
    "age",
    "in calls",
    "state",
];

impl Status {
    pub fn run(self) -> Result<u8> {
        let mut found = Found::default();
        match &self.address {
            Some(address) => found.jobs.push(block_on(job_at(address))?),
            None => found = block_on(jobs_on_this_host())?,
        }
        let text = match self.json {
            true => format!("{:#}\n", serde_json::json!(found)),
            false => describe(&found),
        };
        let written = std::io::stdout().write_all(text.as_bytes());
        written.map_err(|error| Error::new(ErrorKind::Io, "status", error.to_string()))?;
        Ok(u8::from(
            found.jobs.is_empty() && !found.unanswered.is_empty(),
        ))
    }
}

fn describe(found: &Found) -> String {
    let unanswered = found.unanswered.iter();
    let unanswered = unanswered.map(|(pid, why)| format!("pid {pid} could not be asked: {why}\n"));
    let parts: Vec<_> = found.jobs.iter().map(table).chain(unanswered).collect();
    match parts.is_empty() {
        true => "none of your jobs has a rank on this host\n".into(),
        false => parts.join("\n"),
    }
}

fn table(job: &JobStatus) -> String {
    let mut rows = vec![COLUMNS.map(String::from).to_vec()];
    for rank in &job.ranks {
        let mut process = vec![
            rank.rank.to_string(),
            rank.host.clone(),
            rank.pid.to_string(),
        ];
        if let Some(problem) = &rank.problem {
            process.resize(COLUMNS.len() - 1, String::new());
            rows.push([process.clone(), vec![problem.clone()]].concat());
        }
        for gang in &rank.gangs {
            rows.push([process, cells(gang)].concat());
            process = vec![String::new(); 3];
        }
    }
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..COLUMNS.len()).filter_map(width));
    let mut text = format!("job {}, {} ranks", job.id, job.ranks.len());
    text.extend((job.usually_last).map(|rank| format!("; rank {rank} is usually last")));
    for row in &rows {
        let cells = row.iter().zip(&widths);
        let line: String = cells
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        text = text + "\n" + line.trim_end();
    }
    text + "\n"
}

fn cells(gang: &GangStatus) -> Vec<String> {
    let state = match &gang.failure {
        Some(failure) => format!("failed: {failure}"),
        None if !gang.waits_for.is_empty() => format!("waits for {}", ranges(&gang.waits_for)),
        None if gang.is_in_call => "in the call".into(),
        None => "elsewhere".into(),
    };
    let call = gang.last_call.as_ref();
    vec![
        ranges(&gang.members),
        call.map_or("none".into(), |call| format!("#{} {call}", gang.calls)),
        gang.age.map_or(String::new(), |age| format!("{age:.1} s")),
        format!("{:.0}%", gang.time_in_calls * 100.0),
        state,
    ]
}

/// As in "0-3,7".
fn ranges(ranks: &[usize]) -> String {
    let runs = ranks
        .chunk_by(|one, next| one + 1 == *next)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    Vec::from_iter(runs).join(",")
}
