//! What the environment says: who launched this process, where the ranks meet, and the
//! `RALLIER_*` options.

mod allocation;
mod identity;
mod launchers;
mod meeting;
pub(crate) mod network;
pub(crate) mod roles;
mod slurm;
#[cfg(test)]
mod tests;
mod values;
mod variables;

use crate::Result;
pub(crate) use identity::{JobId, SAME_JOB_ADVICE};
pub(crate) use meeting::MeetingPlace;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;
pub(crate) use values::parse_address;
pub use values::parse_duration;
use variables::Variables;

pub(crate) const JOIN: &str = "RALLIER_JOIN";
/// How many replacements the launcher may start, if any.
pub(crate) const REPLACEMENTS: &str = "RALLIER_MAX_REPLACEMENTS";

/// Everything read from the environment. Not `Debug`, because it holds the secret.
#[derive(Clone)]
pub(crate) struct Settings {
    /// Whose variables gave `place`, or "none".
    pub launcher: &'static str,
    pub place: Option<Place>,
    /// The place among this host's ranks. A hint only: never decide who shares a host by it.
    pub local: Option<Place>,
    /// Present when `place` has more than one rank, unless the caller knows where to meet.
    pub meeting: Option<MeetingPlace>,
    pub backend: Option<Vec<String>>,
    pub secret: Option<String>,
    pub encrypt: Option<bool>,
    pub network: Option<network::Network>,
    pub timeout: Option<Duration>,
    pub heartbeat_timeout: Option<Duration>,
    pub interfaces: Option<Vec<String>>,
    pub ports: Option<RangeInclusive<u16>>,
    pub trace: Option<PathBuf>,
    /// Whether this process is to join a job that runs already.
    pub is_newcomer: bool,
}

/// A rank, and how many ranks there are. `rank < size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub rank: usize,
    pub size: usize,
}

/// This process's rank on its host, if a launcher gave it.
pub(crate) fn local_rank() -> Result<Option<usize>> {
    let variables = Variables(&|name| std::env::var_os(name));
    let mut names = launchers::LAUNCHERS
        .iter()
        .filter_map(|launcher| launcher.local_rank);
    let given = names.find(|name| variables.is_set(name));
    given.map_or(Ok(None), |name| variables.number(name))
}

impl Settings {
    /// Reads the launcher's variables and the `RALLIER_*` options.
    pub fn from_env() -> Result<Self> {
        Self::beside(None, false)
    }

    /// Reads only the `RALLIER_*` options: `place`, `local` and `meeting` stay empty.
    pub fn options_from_env() -> Result<Self> {
        Self::options(Variables(&|name| std::env::var_os(name)))
    }

    /// Reads what the caller's code leaves open, which may give a `place` and know where to meet.
    pub fn beside(place: Option<Place>, knows_where: bool) -> Result<Self> {
        Self::from_lookup(&|name| std::env::var_os(name), place, knows_where)
    }

    /// Reads what a newcomer needs. It gets its rank from the job, so no launcher need give one.
    pub fn of_newcomer(knows_where: bool) -> Result<Self> {
        let variables = Variables(&|name| std::env::var_os(name));
        let mut settings = Self::options(variables)?;
        let launched = launchers::detect(variables).ok().flatten();
        let job = launched.unwrap_or(launchers::Launched::by_hand(Place { rank: 0, size: 1 }));
        if !knows_where {
            settings.meeting = job.meeting(variables)?;
        }
        settings.place = Some(job.place);
        Ok(settings)
    }

    fn from_lookup(
        lookup: &dyn Fn(&str) -> Option<OsString>,
        place: Option<Place>,
        knows_where: bool,
    ) -> Result<Self> {
        let variables = Variables(lookup);
        let mut settings = Self::options(variables)?;
        if place.is_some() && knows_where {
            return Ok(settings);
        }
        if let Some(job) = launchers::detect(variables)?.or(place.map(launchers::Launched::by_hand))
        {
            if !knows_where {
                settings.meeting = job.meeting(variables)?;
            }
            settings.launcher = job.launcher;
            settings.place = Some(job.place);
            settings.local = job.local;
        }
        Ok(settings)
    }

    fn options(variables: Variables) -> Result<Self> {
        variables.parse(crate::logging::VARIABLE, crate::logging::parse_level)?;
        Ok(Self {
            launcher: "none",
            place: None,
            local: None,
            meeting: None,
            backend: variables.parse("RALLIER_BACKEND", values::backends)?,
            secret: variables.text("RALLIER_SECRET")?,
            encrypt: variables.parse("RALLIER_ENCRYPT", values::flag)?,
            network: variables.parse("RALLIER_NETWORK", network::Network::parse)?,
            timeout: variables.parse("RALLIER_TIMEOUT", values::duration)?,
            heartbeat_timeout: variables.parse("RALLIER_HEARTBEAT_TIMEOUT", values::duration)?,
            interfaces: variables.parse("RALLIER_INTERFACE", values::list)?,
            ports: variables.parse("RALLIER_PORT_RANGE", values::port_range)?,
            trace: variables.path("RALLIER_TRACE"),
            is_newcomer: variables.parse(JOIN, values::flag)? == Some(true),
        })
    }
}
