//! Which launcher started this process, and where its ranks meet.

use super::variables::{Variables, config_error};
use super::{MeetingPlace, Place, slurm, values};
use crate::Result;
use sha2::{Digest, Sha256};

/// PyTorch's default, which firewalls and job templates already know.
const DEFAULT_PORT: u16 = 29_500;

/// What one launcher's variables say.
pub(super) struct Launched {
    pub launcher: &'static str,
    pub place: Place,
    pub local: Option<Place>,
    /// Rank 0's host, where the launcher tells it.
    pub host: Option<String>,
    /// Where the launcher tells no port but names the job, a port derived from that name.
    pub port: Option<u16>,
}

/// Reads one family of variables whole. The innermost launcher comes first: `torchrun` may run
/// under `mpirun`, `mpirun` under Slurm, and any of them in a pod.
pub(super) fn detect(variables: Variables) -> Result<Option<Launched>> {
    for family in [standard, open_mpi, mpich, slurm::detect, kubernetes] {
        if let Some(job) = family(variables)? {
            return Ok(Some(job));
        }
    }
    match variables.number("WORLD_SIZE")? {
        None | Some(1) => Ok(None),
        Some(size) => Err(config_error(format!(
            "WORLD_SIZE is {size}, but RANK is not set: set both, or neither for a gang of one"
        ))),
    }
}

fn standard(variables: Variables) -> Result<Option<Launched>> {
    let launcher = if variables.is_set("TORCHELASTIC_RUN_ID") {
        "torchrun"
    } else if variables.is_set("RALLIER_LAUNCHER") {
        "rallier run"
    } else {
        "environment"
    };
    let Some(mut job) = Launched::read(variables, launcher, "RANK", "WORLD_SIZE")? else {
        return Ok(None);
    };
    job.local = variables.place("LOCAL_RANK", "LOCAL_WORLD_SIZE")?;
    Ok(Some(job))
}

fn open_mpi(variables: Variables) -> Result<Option<Launched>> {
    let (rank, size) = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
    let Some(mut job) = Launched::read(variables, "Open MPI", rank, size)? else {
        return Ok(None);
    };
    job.local = variables.place("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")?;
    job.port = variables.text("PMIX_NAMESPACE")?.map(|name| {
        let digest = Sha256::digest(name);
        derived_port(u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]]).into())
    });
    Ok(Some(job))
}

fn mpich(variables: Variables) -> Result<Option<Launched>> {
    // `srun --mpi=pmi2` sets PMI_RANK as well, but only Slurm's own variables say where to meet.
    if !variables.is_set("MPI_LOCALRANKID") && slurm::is_step(variables) {
        return Ok(None);
    }
    let Some(mut job) = Launched::read(variables, "MPICH", "PMI_RANK", "PMI_SIZE")? else {
        return Ok(None);
    };
    job.local = variables.place("MPI_LOCALRANKID", "MPI_LOCALNRANKS")?;
    if job.is_on_one_host() {
        job.port = hydra_proxy().map(|pid| derived_port(pid.into()));
    }
    Ok(Some(job))
}

fn kubernetes(variables: Variables) -> Result<Option<Launched>> {
    // An indexed job whose pods are independent gives no size.
    if !variables.is_set("WORLD_SIZE") && !variables.is_set("MASTER_ADDR") {
        return Ok(None);
    }
    Launched::read(
        variables,
        "Kubernetes",
        "JOB_COMPLETION_INDEX",
        "WORLD_SIZE",
    )
}

/// MPICH puts no job name in the environment, but one host's ranks descend from one proxy.
fn hydra_proxy() -> Option<u32> {
    let mut pid = std::process::id();
    while pid > 1 {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        if field("Name:")?.trim() == "hydra_pmi_proxy" {
            return Some(pid);
        }
        pid = field("PPid:")?.trim().parse().ok()?;
    }
    None
}

/// A port below both [`DEFAULT_PORT`] and the range that Linux gives to outgoing connections.
pub(super) fn derived_port(job_number: u64) -> u16 {
    20_000 + (job_number % 8_999) as u16
}

impl Launched {
    /// The job, if the variable `rank` is set. Then `size` must be set too.
    pub fn read(
        variables: Variables,
        launcher: &'static str,
        rank: &str,
        size: &str,
    ) -> Result<Option<Self>> {
        if !variables.is_set(rank) {
            return Ok(None);
        }
        let place = variables.place(rank, size)?.ok_or_else(|| {
            config_error(format!(
                "{rank} is set, but {size} is not: set it to the number of ranks"
            ))
        })?;
        Ok(Some(Self {
            launcher,
            ..Self::by_hand(place)
        }))
    }

    /// A job that no launcher has started.
    pub fn by_hand(place: Place) -> Self {
        Self {
            launcher: "none",
            place,
            local: None,
            host: None,
            port: None,
        }
    }

    fn is_on_one_host(&self) -> bool {
        self.local
            .is_some_and(|local| local.size == self.place.size)
    }

    /// What the user set comes before what the launcher implies.
    pub fn meeting(&self, variables: Variables) -> Result<Option<MeetingPlace>> {
        let (given_host, given_port) = master(variables)?;
        if let Some(path) = variables.path("RALLIER_STORE") {
            return Ok(Some(MeetingPlace::Folder {
                path,
                host: given_host,
            }));
        }
        let implied_host = if self.is_on_one_host() {
            Some("127.0.0.1".to_owned())
        } else {
            self.host.clone()
        };
        let Some(host) = given_host.or(implied_host) else {
            return match self.place.size {
                1 => Ok(None),
                size => Err(config_error(format!(
                    "the job has {size} ranks, but MASTER_ADDR is not set: {}, \
                     or set RALLIER_STORE to a folder that all ranks share",
                    self.how_to_give_the_host()
                ))),
            };
        };
        let port = given_port.or(self.port).unwrap_or(DEFAULT_PORT);
        let agent_store = variables.parse("TORCHELASTIC_USE_AGENT_STORE", values::flag)?;
        if agent_store != Some(true) {
            return Ok(Some(MeetingPlace::Address { host, port }));
        }
        // The restart count is left out of the keys: only the agent whose worker failed raises it,
        // so it differs between nodes. What an earlier attempt left in the store does no harm.
        let run = variables.text("TORCHELASTIC_RUN_ID")?.unwrap_or_default();
        let prefix = format!("/rallier/{run}/");
        Ok(Some(MeetingPlace::TorchStore { host, port, prefix }))
    }

    fn how_to_give_the_host(&self) -> &'static str {
        match self.launcher {
            "Open MPI" => "name rank 0's host with `mpirun -x MASTER_ADDR=HOST`",
            "MPICH" => "name rank 0's host with `mpirun -genv MASTER_ADDR HOST`",
            "Kubernetes" => "set it to the name of pod 0, which is JOB-0.SERVICE",
            _ => "set it to rank 0's host",
        }
    }
}

fn master(variables: Variables) -> Result<(Option<String>, Option<u16>)> {
    let port = variables.parse("MASTER_PORT", values::port)?;
    match (variables.parse("MASTER_ADDR", values::host_and_port)?, port) {
        (Some((_, Some(attached))), Some(port)) if attached != port => Err(config_error(format!(
            "MASTER_ADDR ends in port {attached}, but MASTER_PORT is {port}: give one of them"
        ))),
        (Some((host, attached)), _) => Ok((Some(host), attached.or(port))),
        (None, _) => Ok((None, port)),
    }
}
