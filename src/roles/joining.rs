//! How a client joins a job that runs.
//!
//! The servers keep a gang of their own, and grow it whenever newcomers wait. From the grown gang, each
//! server and newcomer make their gang of two. Server 0 gives the newcomer its rank, and the newcomer
//! tells the others. So the servers have nothing to agree on, whenever the newcomer dies.

use super::member::{CLIENT_END, SERVER_END, without_timeout};
use crate::runtime::clock;
use crate::{Error, ErrorKind, Gang, Result};
use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// No call has this tag, since their ids start at 1.
const TAG: u64 = 1;

/// What a server tells a newcomer that it has taken.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Place {
    pub rank: usize,
    /// How many ranks have been given out.
    pub clients: usize,
    pub timeout: Duration,
}

/// The gang of the servers that newcomers join.
pub(super) struct Entrance(pub Gang);

impl Entrance {
    /// Waits until the servers are to [`grow`](Self::grow). False if they never will.
    pub async fn is_needed(&self) -> bool {
        if self.0.rank() == 0 {
            self.0.newcomer_waits().await;
            return true;
        }
        let mut order = [0u8];
        self.0.recv(&mut order, 0, TAG).await.is_ok() && order == [1]
    }

    pub async fn grow(&self) -> Result<Option<Gang>> {
        self.tell_others(1).await?;
        self.0.grow().await
    }

    pub async fn close(&self) {
        // A server that cannot be told is not waiting to be.
        let _ = self.tell_others(0).await;
    }

    async fn tell_others(&self, order: u8) -> Result<()> {
        let (others, order) = ((1..self.0.size()).filter(|_| self.0.rank() == 0), [order]);
        let sends = others.map(|server| self.0.send(&order, server, TAG));
        join_all(sends).await.into_iter().collect()
    }
}

/// How long a server waits for what only a frozen process can hold up.
pub(super) fn patience(gang: &Gang) -> Duration {
    let heartbeat_timeout = gang.health().heartbeat_timeout();
    heartbeat_timeout.saturating_add(Duration::from_secs(2))
}

async fn pair(grown: &Gang, server: usize, newcomer: usize) -> Result<Gang> {
    (grown.regroup(&[server, newcomer], TAG, without_timeout())).await
}

/// On a server: its gang with `newcomer`, and the rank that this asks for.
pub(super) async fn receive(grown: Gang, newcomer: usize) -> Option<(Gang, Option<usize>)> {
    let pair = clock::within(patience(&grown), pair(&grown, grown.rank(), newcomer));
    let pair = pair.await?.ok()?;
    drop(grown);
    let (wish, _) = pair.recv_object(CLIENT_END, TAG).await.ok()?;
    Some((pair, wish))
}

pub(super) async fn answer(pair: &Gang, answer: &Result<Place>) {
    // If the link has failed, the next receive says so.
    let _ = pair.send_object(answer, CLIENT_END, TAG).await;
}

/// On a newcomer: its gang with each server, and its place.
pub(super) async fn apply(grown: &Gang, wish: Option<usize>) -> Result<(Vec<Gang>, Place)> {
    if !grown.newcomers().contains(&grown.rank()) {
        let message = "this process is no newcomer: start it with RALLIER_JOIN=1";
        return Err(Error::new(ErrorKind::InvalidArgument, "roles", message));
    }
    let servers = 0..grown.newcomers().start;
    let pairs = try_join_all(servers.map(|server| pair(grown, server, grown.rank()))).await?;
    let place = ask(&pairs[0], wish).await?;
    try_join_all(pairs[1..].iter().map(|pair| ask(pair, Some(place.rank)))).await?;
    Ok((pairs, place))
}

async fn ask(pair: &Gang, wish: Option<usize>) -> Result<Place> {
    pair.send_object(&wish, SERVER_END, TAG).await?;
    pair.recv_object(SERVER_END, TAG).await?.0
}
