//! What the servers say to each other.

use crate::params::protocol::LEDGER_SERVER;
use crate::roles::wire::{RolePeer, decode, encode};
use crate::roles::{Role, lost};
use crate::{Error, Gang, Result};
use futures::future::join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;

const COMMAND_TAG: u64 = 0;
const TENSOR_TAG: u64 = 1;
const STOP_TAG: u64 = 4;

/// Tensors pass between a shard and the file in pieces of this size.
pub(super) const CHUNK_BYTES: usize = 1 << 20;

/// The gang of all servers.
pub(super) struct ServerGroup(pub Gang);

impl ServerGroup {
    fn peer(&self, rank: usize) -> RolePeer<'_> {
        let servers = self.0.size();
        RolePeer {
            gang: &self.0,
            rank_in_gang: rank,
            role: Role::Server,
            rank,
            servers,
        }
    }

    fn translate(&self, error: Error) -> Error {
        match error.culprit() {
            Some(rank) => lost(&error, Role::Server, rank, self.0.size()),
            None => error,
        }
    }

    /// On server 0, sends `value` to all the others.
    pub async fn broadcast(&self, value: &impl Serialize) -> Result<()> {
        if self.0.size() == 1 {
            return Ok(());
        }
        let bytes = encode(value)?;
        let sends =
            (1..self.0.size()).map(|rank| self.peer(rank).send_frame(0, &bytes, COMMAND_TAG));
        join_all(sends).await.into_iter().collect()
    }

    /// What server 0 has broadcast.
    pub async fn recv<T: DeserializeOwned>(&self) -> Result<T> {
        decode(&self.peer(LEDGER_SERVER).recv_frame(COMMAND_TAG).await?)
    }

    pub async fn ask_to_stop(&self) -> Result<()> {
        self.peer(LEDGER_SERVER).send(&[0], STOP_TAG).await
    }

    /// On server 0, waits until another server asks to stop, or fails.
    pub async fn recv_stop(&self) -> Result<()> {
        if self.0.size() == 1 {
            return std::future::pending().await;
        }
        let received = self.0.recv_any(&mut [0u8], STOP_TAG).await;
        received.map(drop).map_err(|error| self.translate(error))
    }

    /// No server goes before the last checkpoint is written.
    pub async fn barrier(&self) -> Result<()> {
        self.0
            .barrier()
            .await
            .map_err(|error| self.translate(error))
    }

    /// Every server's `value`, by rank.
    pub async fn share<T: Serialize + DeserializeOwned + Send + Sync>(
        &self,
        value: &T,
    ) -> Result<Vec<T>> {
        let all = self.0.all_gather_objects(value).await;
        all.map_err(|error| self.translate(error))
    }

    /// On server 0, gives every server's `values`.
    pub async fn collect<T: Serialize + DeserializeOwned>(
        &self,
        mut values: Vec<T>,
    ) -> Result<Vec<T>> {
        if self.0.rank() != LEDGER_SERVER {
            let bytes = encode(&values)?;
            self.peer(LEDGER_SERVER)
                .send_frame(0, &bytes, COMMAND_TAG)
                .await?;
            return Ok(Vec::new());
        }
        for rank in 1..self.0.size() {
            values.extend(decode::<Vec<T>>(
                &self.peer(rank).recv_frame(COMMAND_TAG).await?,
            )?);
        }
        Ok(values)
    }

    /// Sends a server's part of a tensor.
    pub async fn send_tensor(&self, server: usize, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(CHUNK_BYTES) {
            self.peer(server).send(chunk, TENSOR_TAG).await?;
        }
        Ok(())
    }

    /// Both ends may go through a tensor in any multiples of [`CHUNK_BYTES`].
    pub async fn recv_tensor(&self, server: usize, bytes: &mut [u8]) -> Result<()> {
        for chunk in bytes.chunks_mut(CHUNK_BYTES) {
            self.peer(server).recv(chunk, TENSOR_TAG).await?;
        }
        Ok(())
    }
}

pub(super) fn chunk_lens(total: usize) -> impl Iterator<Item = usize> {
    (0..total)
        .step_by(CHUNK_BYTES)
        .map(move |at| CHUNK_BYTES.min(total - at))
}
