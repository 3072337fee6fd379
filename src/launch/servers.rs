//! The variables of a job that has servers.

use super::Launch;
use crate::env::roles::{ADDRESS, CLIENTS, ROLE, SERVERS};
use crate::sys::blame::Inbox;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::process::Command;

pub(super) struct Roles<'a> {
    launch: &'a Launch,
    /// Where servers and clients meet, and the claim to that port. `MASTER_PORT` stays free for
    /// a gang of the clients alone.
    meeting: Option<(SocketAddr, Inbox)>,
}

impl<'a> Roles<'a> {
    pub fn new(launch: &'a Launch, host: IpAddr) -> io::Result<Self> {
        let claim = (launch.servers > 0).then(|| Inbox::on_free_port(host));
        let meeting = claim
            .transpose()?
            .map(|claim| (SocketAddr::new(host, claim.port()), claim));
        Ok(Self { launch, meeting })
    }

    /// Gives `command` its role, and its rank within that role.
    pub fn tell(&self, command: &mut Command, global_rank: usize) {
        let Some((address, _)) = &self.meeting else {
            return;
        };
        let (servers, clients) = (self.launch.servers, self.launch.ranks);
        let (role, rank, size) = match global_rank.checked_sub(servers) {
            Some(client) => ("client", client, clients),
            None => ("server", global_rank, servers),
        };
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", rank),
            ("WORLD_SIZE", size),
            ("LOCAL_WORLD_SIZE", size),
            (SERVERS, servers),
            (CLIENTS, clients),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.env(ROLE, role).env(ADDRESS, address.to_string());
    }
}
