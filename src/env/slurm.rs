//! The variables of a Slurm job step.

use super::Place;
use super::launchers::{Launched, derived_port};
use super::values::Expected;
use super::variables::Variables;
use crate::Result;

/// A bare `sbatch` script has `SLURM_PROCID` too, but only `srun` starts ranks.
pub(super) fn is_step(variables: Variables) -> bool {
    variables.is_set("SLURM_STEP_NUM_TASKS")
}

/// Whether the PMIx variables are those of `srun --mpi=pmix`.
pub(super) fn serves_pmix(variables: Variables) -> bool {
    let namespace = variables.text("PMIX_NAMESPACE").ok().flatten();
    is_step(variables) && namespace.is_none_or(|name| name.starts_with("slurm."))
}

/// Adds the local place, and where the step's ranks meet.
pub(super) fn complete(job: &mut Launched, variables: Variables) -> Result<()> {
    job.host = variables.parse("SLURM_STEP_NODELIST", first_host)?;
    job.local = local_place(variables)?;
    if let Some(id) = variables.number("SLURM_JOB_ID")? {
        // Neighbouring jobs, and the steps of one job, must all get different ports.
        let step = variables.number("SLURM_STEP_ID")?.unwrap_or(0);
        let number = (id as u64).wrapping_mul(101).wrapping_add(step as u64);
        job.port = Some(derived_port(number));
    }
    Ok(())
}

fn local_place(variables: Variables) -> Result<Option<Place>> {
    let node = variables.number("SLURM_NODEID")?.unwrap_or(0);
    let counts = variables.text("SLURM_STEP_TASKS_PER_NODE")?;
    let size = counts.and_then(|counts| tasks_on_node(&counts, node));
    let place = variables.number("SLURM_LOCALID")?.zip(size);
    Ok(place.and_then(|(rank, size)| (rank < size).then_some(Place { rank, size })))
}

/// Looks `node` up in a list such as `2(x3),1`: three nodes with two tasks, then one with one.
fn tasks_on_node(counts: &str, mut node: usize) -> Option<usize> {
    for group in counts.split(',') {
        let (tasks, nodes) = match group.split_once("(x") {
            Some((tasks, nodes)) => (tasks, nodes.strip_suffix(')')?.parse().ok()?),
            None => (group, 1),
        };
        if node < nodes {
            return tasks.parse().ok();
        }
        node -= nodes;
    }
    None
}

/// The first host of a list such as `rack[2-3]n[07,09-12],login`.
fn first_host(list: &str) -> Result<String, Expected> {
    const EXPECTED: Expected = "a list of nodes, such as n[01-04],m7";
    let mut host = String::new();
    let mut rest = list;
    loop {
        let (literal, after) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        host += literal;
        let Some(bracketed) = after.strip_prefix('[') else {
            return (!host.is_empty()).then_some(host).ok_or(EXPECTED);
        };
        let (ranges, after) = bracketed.split_once(']').ok_or(EXPECTED)?;
        host += &ranges[..ranges.find([',', '-']).unwrap_or(ranges.len())];
        rest = after;
    }
}
