//! Contexts from a launcher's variables.

use super::RoleContext;
use crate::env::roles::{ADDRESS, CLIENTS, RoleSettings, SERVERS};
use crate::{Error, ErrorKind, Result};

impl RoleContext {
    /// A server for `clients` clients. Its rank, and the number of servers, are the launcher's
    /// rank and size. With no launcher it is the only server.
    pub fn server_from_env(clients: usize) -> Result<Self> {
        let (rank, servers) = place(&RoleSettings::from_env()?);
        Self::server(rank, servers, clients)
    }

    /// This server or client, and where its job meets. `None` for a worker.
    pub(super) fn from_env() -> Result<Option<(Self, String)>> {
        let settings = RoleSettings::from_env()?;
        let (rank, size) = place(&settings);
        let missing = |name: &str| {
            let message = format!("{name} is not set, and a job with servers needs it");
            Error::new(ErrorKind::Config, "configuration", message)
        };
        let context = match (settings.is_server, settings.servers, settings.clients) {
            (true, _, Some(clients)) => Self::server(rank, size, clients)?,
            (true, _, None) => return Err(missing(CLIENTS)),
            (false, Some(servers), _) => Self::client(rank, servers, size)?,
            (false, None, _) if settings.address.is_some() => return Err(missing(SERVERS)),
            (false, None, _) => return Ok(None),
        };
        Ok(Some((
            context,
            settings.address.ok_or_else(|| missing(ADDRESS))?,
        )))
    }
}

fn place(settings: &RoleSettings) -> (usize, usize) {
    settings
        .place
        .map_or((0, 1), |place| (place.rank, place.size))
}
