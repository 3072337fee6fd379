//! Which launcher started this process, and as which rank.

use super::variables::{Variables, config_error};
use super::{Place, slurm};
use crate::Result;
use crate::sys::{blame, family, random::digest};

/// The variables that one launcher sets.
pub(super) struct Launcher {
    pub name: &'static str,
    /// Whether it set `rank`, as far as another launcher sets that too.
    applies: fn(Variables) -> bool,
    rank: &'static str,
    /// Where it tells no size, the user gives `WORLD_SIZE`.
    size: Option<&'static str>,
    pub local_rank: Option<&'static str>,
    local_size: Option<&'static str>,
    /// Together they tell its jobs apart, and are the same on every host.
    job: &'static [&'static str],
    /// The programs that its ranks descend from, unlike a process that only inherited its variables.
    parents: &'static [&'static str],
}

pub(super) const TORCHRUN: &str = "torchrun";
const RALLIER_RUN: &str = "rallier run";
const BY_HAND: &str = "environment";
const MPICH: &str = "MPICH";
const SLURM: &str = "Slurm";
const KUBERNETES: &str = "Kubernetes";
const HYDRA_PROXY: &[&str] = &["hydra_pmi_proxy"];

const STANDARD: Launcher = Launcher::new(BY_HAND, "RANK")
    .size("WORLD_SIZE")
    .local("LOCAL_RANK", Some("LOCAL_WORLD_SIZE"));

/// The innermost comes first: `torchrun` may run under `mpirun`, `mpirun` under Slurm, and any of
/// them in a pod.
pub(super) const LAUNCHERS: [Launcher; 14] = [
    // The run id is "none" unless the user gives one. The restart count differs between nodes.
    Launcher {
        name: TORCHRUN,
        ..STANDARD
    }
    .when(|variables| variables.is_set("TORCHELASTIC_RUN_ID"))
    .job(&["TORCHELASTIC_RUN_ID", "MASTER_PORT"]),
    Launcher {
        name: RALLIER_RUN,
        ..STANDARD
    }
    .when(|variables| variables.is_set(blame::VARIABLE)),
    STANDARD,
    Launcher::new("Open MPI", "OMPI_COMM_WORLD_RANK")
        .size("OMPI_COMM_WORLD_SIZE")
        .local(
            "OMPI_COMM_WORLD_LOCAL_RANK",
            Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        )
        .parents(&[
            "mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "prte",
        ])
        .job(&["PMIX_NAMESPACE"]),
    Launcher::new(MPICH, "PMI_RANK")
        .when(|variables| variables.is_set("MPI_LOCALRANKID"))
        .size("PMI_SIZE")
        .parents(HYDRA_PROXY)
        .local("MPI_LOCALRANKID", Some("MPI_LOCALNRANKS")),
    // With `mpirun -pmi-port`.
    Launcher::new(MPICH, "PMI_ID").local("MPI_LOCALRANKID", Some("MPI_LOCALNRANKS")),
    Launcher::new("LSF", "JSM_NAMESPACE_RANK")
        .size("JSM_NAMESPACE_SIZE")
        .local("JSM_NAMESPACE_LOCAL_RANK", Some("JSM_NAMESPACE_LOCAL_SIZE"))
        .job(&["LSB_JOBID", "LSB_JOBINDEX", "PMIX_NAMESPACE"]),
    Launcher::new("Flux", "FLUX_TASK_RANK")
        .size("FLUX_JOB_SIZE")
        .parents(&["flux-shell"])
        .local("FLUX_TASK_LOCAL_ID", None)
        .job(&["FLUX_JOB_ID", "FLUX_JOB_ID_PATH"]),
    // `srun` can set the variables of the next two, but only its own give the size and a host.
    Launcher::new("PALS", "PALS_RANKID")
        .when(|variables| !slurm::is_step(variables))
        .local("PALS_LOCAL_RANKID", Some("PALS_LOCAL_SIZE"))
        .job(&["PALS_APID"]),
    Launcher::new("PMIx", "PMIX_RANK")
        .when(|variables| !slurm::serves_pmix(variables))
        .job(&["PMIX_NAMESPACE"]),
    Launcher::new(SLURM, "SLURM_PROCID")
        .when(slurm::is_step)
        .size("SLURM_STEP_NUM_TASKS")
        .local("SLURM_LOCALID", None)
        .job(&["SLURM_JOB_ID", "SLURM_STEP_ID"]),
    Launcher::new("MVAPICH", "MV2_COMM_WORLD_RANK")
        .size("MV2_COMM_WORLD_SIZE")
        .local(
            "MV2_COMM_WORLD_LOCAL_RANK",
            Some("MV2_COMM_WORLD_LOCAL_SIZE"),
        ),
    Launcher::new("PMI", "PMI_RANK")
        .size("PMI_SIZE")
        .job(&["PMI_JOBID"]),
    // An indexed job whose pods are independent gives no size.
    Launcher::new(KUBERNETES, "JOB_COMPLETION_INDEX")
        .when(|variables| variables.is_set("WORLD_SIZE") || variables.is_set("MASTER_ADDR"))
        .size("WORLD_SIZE"),
];

/// LSF's `blaunch` numbers its tasks in this, from 1, and tells nobody how many there are.
const BLAUNCH_TASK: &str = "LSF_PM_TASKID";
/// Ranks that can come with no size, as when a container is given only some of the variables.
const LONE_RANKS: [&str; 2] = ["SLURM_PROCID", "ALPS_APP_PE"];
const TO_RUN_ALONE: &str = "to run it alone, start it with `rallier run -n 1`";

/// What one launcher's variables say.
pub(super) struct Launched {
    pub launcher: &'static str,
    pub place: Place,
    pub local: Option<Place>,
    /// The hosts that rank 0 may be on, where the launcher tells.
    pub hosts: Vec<String>,
    /// Where the launcher tells no port but names the job, a port derived from that name.
    pub port: Option<u16>,
}

/// The launchers whose variables are set, the innermost first.
pub(super) fn present(variables: Variables) -> impl Iterator<Item = &'static Launcher> {
    let is_present =
        move |each: &&Launcher| variables.is_set(each.rank) && (each.applies)(variables);
    LAUNCHERS.iter().filter(is_present)
}

/// Reads the variables of the innermost launcher, and no other's.
pub(super) fn detect(variables: Variables) -> Result<Option<Launched>> {
    let innermost = present(variables).next();
    let launched = innermost.map(|each| each.read(variables)).transpose()?;
    match innermost.zip(launched.as_ref()) {
        Some((_, job)) if job.place.size > 1 => {}
        Some((inner, _)) if inner.is_surely_meant() => {}
        _ => check_is_alone(variables)?,
    }
    Ok(launched)
}

/// The first launcher whose variables say that it started other processes beside this one.
fn one_of_many(variables: Variables) -> Option<&'static Launcher> {
    // One that tells no size may only be the means of another, as PMIx is of Open MPI.
    let any_tells = present(variables).any(|each| each.own_size(variables).is_some());
    present(variables).find(|each| match each.own_size(variables) {
        Some(size) => size > 1,
        None if is_above_zero(variables, each.rank) => true,
        None => each.size.is_none() && !any_tells,
    })
}

fn is_above_zero(variables: Variables, name: &str) -> bool {
    matches!(variables.number(name), Ok(Some(1..)))
}

/// A size of 1 may be meant, or be inherited, as from a pod. Either guess can be wrong.
fn check_is_alone(variables: Variables) -> Result<()> {
    let lone_rank = LONE_RANKS
        .iter()
        .find(|name| is_above_zero(variables, name));
    let nesting = present(variables).next().zip(one_of_many(variables));
    let message = if let Some((inner, Launcher { name, rank, .. })) = nesting {
        let (own_rank, size) = (inner.rank, inner.size.unwrap_or("PMI_SIZE"));
        let remedy = match *name {
            KUBERNETES => format!("unset {own_rank} and set WORLD_SIZE to the number of pods"),
            _ => format!("unset {own_rank} and {size}"),
        };
        format!(
            "{own_rank} is 0 and {size} is 1, but {rank} says that {name} started this process as \
             one of several: {remedy} so that they meet, or {TO_RUN_ALONE}"
        )
    } else if let Some(rank) = lone_rank {
        format!(
            "{rank} says that this process was started as one of several: set RANK to its value, \
             WORLD_SIZE and MASTER_ADDR, or {TO_RUN_ALONE}"
        )
    } else if variables.is_set(BLAUNCH_TASK) {
        format!(
            "LSF started this process as one of several: set RANK to {BLAUNCH_TASK} minus 1, \
             WORLD_SIZE and MASTER_ADDR, or {TO_RUN_ALONE}"
        )
    } else if let Some(size) = variables.number("WORLD_SIZE")?.filter(|&size| size != 1) {
        format!("WORLD_SIZE is {size}, but RANK is not set: set both, or neither for a gang of one")
    } else {
        return Ok(());
    };
    Err(config_error(message))
}

impl Launcher {
    const fn new(name: &'static str, rank: &'static str) -> Self {
        Self {
            name,
            applies: |_| true,
            rank,
            size: None,
            local_rank: None,
            local_size: None,
            job: &[],
            parents: &[],
        }
    }

    const fn when(self, applies: fn(Variables) -> bool) -> Self {
        Self { applies, ..self }
    }

    const fn size(self, size: &'static str) -> Self {
        Self {
            size: Some(size),
            ..self
        }
    }

    const fn local(self, rank: &'static str, local_size: Option<&'static str>) -> Self {
        Self {
            local_rank: Some(rank),
            local_size,
            ..self
        }
    }

    const fn job(self, job: &'static [&'static str]) -> Self {
        Self { job, ..self }
    }

    const fn parents(self, parents: &'static [&'static str]) -> Self {
        Self { parents, ..self }
    }

    /// Whether a launch of one process by it is no mere leftover in the environment.
    fn is_surely_meant(&self) -> bool {
        matches!(self.name, TORCHRUN | RALLIER_RUN | SLURM)
            || family::ancestor(self.parents).is_some()
    }

    fn size_variable(&self, variables: Variables) -> Option<&'static str> {
        // PALS tells the size only where it serves PMI.
        let pmi = Some("PMI_SIZE").filter(|size| self.name == "PALS" && variables.is_set(size));
        self.size.or(pmi)
    }

    /// How many processes it started, if it tells that in a variable that no other launcher sets.
    pub fn own_size(&self, variables: Variables) -> Option<usize> {
        let name = self
            .size_variable(variables)
            .filter(|&name| name != "WORLD_SIZE")?;
        variables.number(name).ok()?
    }

    pub fn place(&self, variables: Variables) -> Result<Place> {
        let Self { name, rank, .. } = self;
        if let Some(size) = self.size_variable(variables) {
            return variables.place(rank, size)?.ok_or_else(|| {
                config_error(format!(
                    "{rank} is set, but {size} is not: set it to the number of ranks"
                ))
            });
        }
        // A size of 1 may be inherited.
        let is_given = variables.number("WORLD_SIZE")?.is_some_and(|size| size > 1);
        let place = is_given.then(|| variables.place(rank, "WORLD_SIZE"));
        place.transpose()?.flatten().ok_or_else(|| {
            config_error(format!(
                "{name} started this process ({rank} is set), but does not say among how many: \
                 set WORLD_SIZE to the number of ranks, or {TO_RUN_ALONE}"
            ))
        })
    }

    /// What tells this launch from any other, if anything does.
    pub fn job_name(&self, variables: Variables) -> Option<String> {
        let name = match self.name {
            RALLIER_RUN => {
                let (.., slot) = blame::parse_variable(&variables.text(blame::VARIABLE).ok()??)?;
                format!("{:x}", slot.launcher)
            }
            MPICH => hydra_proxy()?.1?,
            _ => variables.quote(self.job)?,
        };
        Some(format!("{} {name}", self.name))
    }

    fn read(&self, variables: Variables) -> Result<Launched> {
        let mut job = Launched::by_hand(self.place(variables)?);
        job.launcher = self.name;
        if let Some((rank, size)) = self.local_rank.zip(self.local_size) {
            job.local = variables.place(rank, size)?;
        }
        let named = || Some(digest(&[self.job_name(variables)?.as_bytes()]));
        match self.name {
            TORCHRUN | RALLIER_RUN => {}
            SLURM => slurm::complete(&mut job, variables)?,
            MPICH if job.is_on_one_host() => {
                job.port = hydra_proxy().map(|(pid, _)| derived_port(pid.into()))
            }
            _ => job.port = named().map(derived_port),
        }
        Ok(job)
    }
}

/// MPICH puts no job name in the environment. But one host's ranks descend from one proxy, and
/// every proxy is told where `mpirun` listens. Returns the proxy's process id, and that address.
fn hydra_proxy() -> Option<(u32, Option<String>)> {
    let pid = family::ancestor(HYDRA_PROXY)?;
    let line = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let mut from_flag = line
        .split('\0')
        .skip_while(|&word| word != "--control-port");
    Some((pid, from_flag.nth(1).map(String::from)))
}

/// A port below both PyTorch's default and the range that Linux gives to outgoing connections.
pub(super) fn derived_port(job_number: u64) -> u16 {
    20_000 + (job_number % 8_999) as u16
}

impl Launched {
    /// A job that no launcher has started.
    pub fn by_hand(place: Place) -> Self {
        Self {
            launcher: "none",
            place,
            local: None,
            hosts: Vec::new(),
            port: None,
        }
    }

    pub fn is_on_one_host(&self) -> bool {
        self.local
            .is_some_and(|local| local.size == self.place.size)
    }

    pub fn how_to_give_the_host(&self) -> &'static str {
        match self.launcher {
            "Open MPI" => "name rank 0's host with `mpirun -x MASTER_ADDR=HOST`",
            MPICH => "name rank 0's host with `mpirun -genv MASTER_ADDR HOST`",
            KUBERNETES => "set it to the name of pod 0, which is JOB-0.SERVICE",
            _ => "set it to rank 0's host",
        }
    }
}
