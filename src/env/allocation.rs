//! The scheduler's job that a process runs in, which also ranks that are started by hand inherit.

use super::variables::Variables;
use std::collections::HashSet;

pub(super) struct Allocation {
    pub name: String,
    /// How many hosts it has, where the scheduler tells.
    pub nodes: Option<usize>,
}

impl Allocation {
    /// Slurm comes first, because it can set the others' variables for their scripts.
    pub fn read(variables: Variables) -> Option<Self> {
        let (name, nodes) = if let Some(name) = variables.quote(&["SLURM_JOB_ID"]) {
            (name, variables.number("SLURM_JOB_NUM_NODES").ok().flatten())
        } else if variables.is_set("LSB_JOBID") {
            // Each host is followed by its number of slots.
            let hosts = variables.text("LSB_MCPU_HOSTS").ok().flatten();
            let nodes = hosts.map(|hosts| hosts.split_whitespace().count() / 2);
            (variables.quote(&["LSB_JOBID", "LSB_JOBINDEX"])?, nodes)
        } else {
            let name = variables.quote(&["PBS_JOBID"])?;
            let file = variables.path("PBS_NODEFILE");
            let hosts = file.and_then(|file| std::fs::read_to_string(file).ok());
            let nodes = hosts.map(|hosts| hosts.lines().collect::<HashSet<_>>().len());
            (name, nodes)
        };
        Some(Self { name, nodes })
    }
}

/// The name of a Kubernetes indexed job, whose pods have the host name `JOB-INDEX`.
///
/// Where the index is not the rank, the ranks may be the pods of several such jobs.
pub(super) fn indexed_job(variables: Variables) -> Option<String> {
    let index = variables.number("JOB_COMPLETION_INDEX").ok()??;
    let rank = variables.number("RANK").ok()?.unwrap_or(index);
    let host = variables.text("HOSTNAME").ok()??;
    let job = host.strip_suffix(&format!("-{index}"))?;
    (rank == index && variables.is_set("WORLD_SIZE")).then(|| format!("Kubernetes {job}"))
}
