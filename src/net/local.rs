//! Connections between ranks of one process: unnamed pairs, which nothing outside it can reach.

use super::{Connection, Inbound, PROTOCOL};
use crate::sys::{lock, random::Token};
use smol::channel::Sender;
use socket2::{Domain, Socket, Type};
use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

static LISTENERS: Mutex<BTreeMap<Token, Sender<Inbound>>> = Mutex::new(BTreeMap::new());

/// While this lives, [`dial`] reaches its listener.
pub(super) struct Registration(Token);

impl Registration {
    pub fn new(identity: Token, inbound: Sender<Inbound>) -> Self {
        lock(&LISTENERS).insert(identity, inbound);
        Self(identity)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&LISTENERS).remove(&self.0);
    }
}

pub(super) fn pair() -> io::Result<(Connection, Connection)> {
    let (one, other) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
    Ok((Connection::new(one)?, Connection::new(other)?))
}

/// Connects `rank` to the listener of `identity`.
pub(super) fn dial(identity: &Token, rank: usize) -> io::Result<Connection> {
    let (own, connection) = pair()?;
    let inbound = Inbound {
        connection,
        rank,
        version: PROTOCOL,
        disagreement: None,
    };
    let listener = lock(&LISTENERS).get(identity).cloned();
    match listener.map(|listener| listener.try_send(inbound)) {
        Some(Ok(())) => Ok(own),
        _ => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}
