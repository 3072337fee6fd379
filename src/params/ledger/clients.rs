//! Which clients take part.

use crate::roles::{Role, describe};
use crate::{Error, ErrorKind};
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    Present,
    /// Connected, but it has left the rounds.
    Away,
    Closed,
    Dead,
}

pub(super) struct Clients {
    pub servers: usize,
    pub presence: Vec<Presence>,
    /// Those that are gone, and whose replacements the rounds wait for.
    pub awaited: BTreeSet<usize>,
    /// Those that joined late.
    pub newcomers: BTreeSet<usize>,
}

impl Clients {
    pub fn new(servers: usize, clients: usize) -> Self {
        let presence = vec![Presence::Present; clients];
        Self {
            servers,
            presence,
            awaited: BTreeSet::new(),
            newcomers: BTreeSet::new(),
        }
    }

    pub fn all(&self) -> std::ops::Range<usize> {
        0..self.presence.len()
    }

    pub fn is(&self, client: usize, presence: Presence) -> bool {
        self.presence[client] == presence
    }

    pub fn is_gone(&self, client: usize) -> bool {
        matches!(self.presence[client], Presence::Closed | Presence::Dead)
    }

    pub fn is_gone_for_good(&self, client: usize) -> bool {
        self.is_gone(client) && !self.awaited.contains(&client)
    }

    /// Those of `gone` that are the first cause: a client may have closed because another died.
    pub fn first_causes(&self, mut gone: Vec<usize>) -> Vec<usize> {
        let has_died = |&client: &usize| self.is(client, Presence::Dead);
        if gone.iter().any(has_died) {
            gone.retain(has_died);
        }
        gone
    }

    /// The answer to a client that is gone.
    pub fn gone_error(&self, client: usize) -> Error {
        self.blame(&[client], "serve", "the call came from")
    }

    /// The error of a wait for `clients`, which can never end if they are gone.
    pub fn blame(&self, clients: &[usize], operation: &'static str, wait: &str) -> Error {
        const MOST_NAMED: usize = 8;
        let name = |&client: &usize| {
            let state = match self.presence[client] {
                _ if self.awaited.contains(&client) => ", whose replacement has not come",
                Presence::Closed => ", which has closed",
                Presence::Dead => ", which has died",
                Presence::Present | Presence::Away => "",
            };
            describe(Role::Client, client, self.servers) + state
        };
        let mut names: Vec<_> = clients.iter().take(MOST_NAMED).map(name).collect();
        if clients.len() > MOST_NAMED {
            names.push(format!("{} more", clients.len() - MOST_NAMED));
        }
        let kind = if clients.is_empty() || !clients.iter().all(|&c| self.is_gone_for_good(c)) {
            ErrorKind::Timeout
        } else if clients.iter().any(|&c| self.is(c, Presence::Dead)) {
            ErrorKind::Died
        } else {
            ErrorKind::Left
        };
        let message = match names.is_empty() {
            true => format!("{wait} the pushes ahead of it"),
            false => format!("{wait} {}", names.join(" and ")),
        };
        Error::new(kind, operation, message).blaming(clients.iter().map(|c| self.servers + c))
    }
}
