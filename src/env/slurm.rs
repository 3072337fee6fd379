//! The variables of a Slurm job step.

use super::Place;
use super::launchers::{Launched, derived_port};
use super::values::Expected;
use super::variables::Variables;
use crate::{MAX_RANKS, Result};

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
    job.hosts = variables
        .parse("SLURM_STEP_NODELIST", hosts)?
        .unwrap_or_default();
    // The list is sorted, and in these layouts rank 0 can be on any node of it.
    let layout = variables.text("SLURM_DISTRIBUTION")?.unwrap_or_default();
    if !layout.starts_with("arbitrary") && !variables.is_set("SLURM_HET_SIZE") {
        job.hosts.truncate(1);
    }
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

const NODE_LIST: Expected = "a list of up to 65536 nodes, such as n[01-04],m7";

/// The hosts of a list such as `rack[2-3]n[07,09-12],login`.
fn hosts(list: &str) -> Result<Vec<String>, Expected> {
    let (mut hosts, mut prefixes, mut rest) = (Vec::new(), vec![String::new()], list);
    loop {
        let (literal, after) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        prefixes.iter_mut().for_each(|prefix| *prefix += literal);
        if let Some(bracketed) = after.strip_prefix('[') {
            let (ranges, after) = bracketed.split_once(']').ok_or(NODE_LIST)?;
            let numbers = numbers(ranges, MAX_RANKS / prefixes.len()).ok_or(NODE_LIST)?;
            let extended = |prefix| {
                numbers
                    .iter()
                    .map(move |number| format!("{prefix}{number}"))
            };
            (prefixes, rest) = (prefixes.iter().flat_map(extended).collect(), after);
            continue;
        }
        if prefixes[0].is_empty() || hosts.len() + prefixes.len() > MAX_RANKS {
            return Err(NODE_LIST);
        }
        hosts.extend(std::mem::replace(&mut prefixes, vec![String::new()]));
        match after.strip_prefix(',') {
            Some(next) => rest = next,
            None => return Ok(hosts),
        }
    }
}

/// From 1 to `most` numbers, with their leading zeros, from ranges such as `07,09-12`.
fn numbers(ranges: &str, most: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (range, width) = (first.parse::<u64>().ok()?..=last.parse().ok()?, first.len());
        let room = (most + 1).saturating_sub(numbers.len());
        numbers.extend(range.take(room).map(|number| format!("{number:0width$}")));
    }
    (1..=most).contains(&numbers.len()).then_some(numbers)
}
