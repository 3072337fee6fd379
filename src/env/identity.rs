//! Which job a process belongs to, so that two jobs of one user never merge.

use super::allocation::{self, Allocation};
use super::launchers::{self, TORCHRUN};
use super::variables::Variables;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Range;

const VARIABLE: &str = "RALLIER_JOB_ID";

/// Completes a message about ranks that may be of one job after all.
pub(crate) const SAME_JOB_ADVICE: &str =
    "if they are meant to meet, set RALLIER_JOB_ID to the same value on every rank";

#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct JobId {
    /// The ranks that it speaks for. Servers and clients may each have a launcher of their own.
    pub ranks: Range<usize>,
    /// The launch that started all of those, so that each of them has this name.
    launch: Option<String>,
    /// What else this process runs in: for each kind of thing, its name. Other ranks may lack it.
    surroundings: Vec<(String, String)>,
}

impl JobId {
    /// That of a process which was started together with `ranks`, in a job of `size`.
    pub fn from_env(ranks: Range<usize>, size: usize) -> Self {
        Self::read(Variables(&|name| std::env::var_os(name)), ranks, size)
    }

    pub(super) fn read(variables: Variables, ranks: Range<usize>, size: usize) -> Self {
        let mut id = Self {
            ranks,
            launch: variables.quote(&[VARIABLE]),
            surroundings: Vec::new(),
        };
        if id.launch.is_some() {
            return Self {
                ranks: 0..size,
                ..id
            };
        }
        // A smaller launch, such as one `srun` for each node, may be one of several in the job.
        let started = launchers::present(variables).find_map(|launcher| {
            let launched = launcher.place(variables).ok()?.size;
            let name = launcher.job_name(variables)?;
            (launched >= id.ranks.len()).then_some((launcher.name, launched, name))
        });
        let launcher = started.as_ref().map(|started| started.0);
        match started {
            Some((_, launched, name)) if launched == id.ranks.len() => id.launch = Some(name),
            Some((launcher, _, name)) => id.surroundings.push((launcher.into(), name)),
            None => {}
        }
        match launcher {
            Some(TORCHRUN) => id.surround_agents(variables),
            Some(_) => {}
            None => {
                id.surround("allocation", Allocation::read(variables).map(|it| it.name));
                id.surround("pods", allocation::indexed_job(variables));
            }
        }
        id
    }

    fn surround(&mut self, kind: &str, name: Option<String>) {
        self.surroundings
            .extend(name.map(|name| (kind.into(), name)));
    }

    /// torchrun's run id is often left out or fixed, so two jobs can share it. Yet one job's agents
    /// may come from several steps or allocations. Only one with room for them all names the job.
    fn surround_agents(&mut self, variables: Variables) {
        let number = |name| variables.number(name).ok().flatten();
        let agents = number("GROUP_WORLD_SIZE").or(number("WORLD_SIZE"));
        let agents = agents.unwrap_or(1);
        let launch = launchers::present(variables)
            .filter(|outer| outer.own_size(variables).is_some_and(|size| size >= agents))
            .find_map(|outer| outer.job_name(variables));
        self.surround("agents", launch);

        let run = variables.text("TORCHELASTIC_RUN_ID").ok().flatten();
        let has_no_id = run.as_deref() == Some("none");
        let allocation = Allocation::read(variables)
            .filter(|it| has_no_id || it.nodes.is_none_or(|nodes| nodes >= agents));
        self.surround("allocation", allocation.map(|it| it.name));
    }

    /// The name that every rank of the job has, if there is one.
    pub fn shared_name(&self) -> Option<&str> {
        self.launch.as_deref()
    }

    /// Whether the two processes are known to belong to different jobs.
    pub fn excludes(&self, other: &Self) -> bool {
        let overlap = self.ranks.start < other.ranks.end && other.ranks.start < self.ranks.end;
        let differs = |(kind, name): &(String, String)| {
            (other.surroundings.iter()).any(|theirs| theirs.0 == *kind && theirs.1 != *name)
        };
        overlap && (self.launch != other.launch || self.surroundings.iter().any(differs))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let surroundings = self.surroundings.iter().map(|(_, name)| name.as_str());
        match Vec::from_iter(self.launch.as_deref().into_iter().chain(surroundings)).join(" ") {
            names if names.is_empty() => f.write_str("a job with no name"),
            names => write!(f, "the job [{names}]"),
        }
    }
}
