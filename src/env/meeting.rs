//! Where the ranks of a launched job meet.

use super::launchers::Launched;
use super::values;
use super::variables::{Variables, config_error};
use crate::Result;
use std::path::PathBuf;

/// PyTorch's default, which firewalls and job templates already know.
const DEFAULT_PORT: u16 = 29_500;

/// Where the ranks find each other.
#[derive(Clone)]
pub(crate) enum MeetingPlace {
    /// Rank 0 listens on one of `hosts`. An IPv6 address has no brackets.
    Address { hosts: Vec<String>, port: u16 },
    /// Rank 0 publishes its address in this folder. `host` is `MASTER_ADDR`, if that is set.
    Folder { path: PathBuf, host: Option<String> },
    /// Rank 0 publishes its address in torchrun's store, under keys that start with `prefix`.
    TorchStore {
        host: String,
        port: u16,
        prefix: String,
    },
}

impl MeetingPlace {
    /// Rank 0's host, as far as it is known.
    pub fn host(&self) -> Option<&str> {
        match self {
            Self::Address { hosts, .. } => hosts.first().map(String::as_str),
            Self::TorchStore { host, .. } => Some(host),
            Self::Folder { host, .. } => host.as_deref(),
        }
    }
}

impl Launched {
    /// What the user set comes before what the launcher implies.
    pub fn meeting(&self, variables: Variables) -> Result<Option<MeetingPlace>> {
        let (given_host, given_port) = master(variables)?;
        if let Some(path) = variables.path("RALLIER_STORE") {
            return Ok(Some(MeetingPlace::Folder {
                path,
                host: given_host,
            }));
        }
        let hosts = match given_host {
            Some(host) => vec![host],
            None if self.is_on_one_host() => vec!["127.0.0.1".into()],
            None => self.hosts.clone(),
        };
        let Some(host) = hosts.first().cloned() else {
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
            return Ok(Some(MeetingPlace::Address { hosts, port }));
        }
        // The restart count is left out of the keys: only the agent whose worker failed raises it,
        // so it differs between nodes. What an earlier attempt left in the store does no harm.
        let run = variables.text("TORCHELASTIC_RUN_ID")?.unwrap_or_default();
        let prefix = format!("/rallier/{run}/");
        Ok(Some(MeetingPlace::TorchStore { host, port, prefix }))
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
