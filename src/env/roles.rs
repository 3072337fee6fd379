//! What the environment says about a job of servers and clients.

use super::variables::Variables;
use super::{Place, launchers};
use crate::Result;

pub(crate) const ROLE: &str = "RALLIER_ROLE";
pub(crate) const SERVERS: &str = "RALLIER_SERVERS";
pub(crate) const CLIENTS: &str = "RALLIER_CLIENTS";
pub(crate) const ADDRESS: &str = "RALLIER_SERVER_ADDR";

#[cfg_attr(not(feature = "params"), allow(dead_code))]
pub(crate) struct RoleSettings {
    pub is_server: bool,
    pub servers: Option<usize>,
    pub clients: Option<usize>,
    pub address: Option<String>,
    /// The launcher's count, which is within this process's role.
    pub place: Option<Place>,
}

#[cfg_attr(not(feature = "params"), allow(dead_code))]
impl RoleSettings {
    pub fn from_env() -> Result<Self> {
        let variables = Variables(&|name| std::env::var_os(name));
        let is_server = variables.parse(ROLE, |text| match text.to_lowercase().as_str() {
            "server" => Ok(true),
            "client" => Ok(false),
            _ => Err("server or client"),
        })?;
        Ok(Self {
            is_server: is_server.unwrap_or(false),
            servers: variables.number(SERVERS)?,
            clients: variables.number(CLIENTS)?,
            address: variables.text(ADDRESS)?,
            place: launchers::detect(variables)?.map(|job| job.place),
        })
    }
}

/// How many failed clients the launcher will replace.
#[cfg(feature = "params")]
pub(crate) fn replacements() -> Result<usize> {
    let variables = Variables(&|name| std::env::var_os(name));
    Ok(variables.number(super::REPLACEMENTS)?.unwrap_or(0))
}
