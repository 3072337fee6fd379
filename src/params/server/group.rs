//! What the servers do together: share the commands, and save and load checkpoints.

use super::store::Store;
use crate::params::checkpoint::{Folder, Reader, tensors};
use crate::params::protocol::{Command, LEDGER_SERVER, Saved};
use crate::roles::wire::{RolePeer, decode, encode};
use crate::roles::{Role, lost};
use crate::{Error, Gang, Result};
use futures::future::join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::Read;

const COMMAND_TAG: u64 = 0;
const TENSOR_TAG: u64 = 1;
const STOP_TAG: u64 = 4;

/// Tensors pass between a shard and the file in pieces of this size.
const CHUNK_BYTES: usize = 1 << 20;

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

    async fn recv<T: DeserializeOwned>(&self) -> Result<T> {
        decode(&self.peer(LEDGER_SERVER).recv_frame(COMMAND_TAG).await?)
    }

    pub async fn recv_commands(&self) -> Result<Vec<Command>> {
        self.recv().await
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

    /// On server 0, writes every server's shards. The inner error is the file's, and harms no server.
    pub async fn save(&self, store: &Store, folder: &Folder, mid_step: bool) -> Result<Result<()>> {
        let weights = describe(store);
        let mut file = folder.write(&weights, mid_step);
        // Words, so that elements of either type are aligned.
        let mut chunk = vec![0u64; CHUNK_BYTES / 8];
        let chunk: &mut [u8] = bytemuck::cast_slice_mut(&mut chunk);
        for (id, buffer) in tensors(&weights) {
            let (stored, spec) = (&store.weights[id], &weights[id].spec);
            // The others send whatever happens to the file.
            let mut write = |bytes: &[u8]| {
                if let Ok(Err(error)) = file.as_mut().map(|f| f.write_tensor(spec, buffer, bytes)) {
                    file = Err(error);
                }
            };
            for server in stored.placement.sources(buffer) {
                if server == LEDGER_SERVER {
                    stored
                        .bytes(buffer)?
                        .chunks(CHUNK_BYTES)
                        .for_each(&mut write);
                    continue;
                }
                for len in chunk_lens(stored.placement.bytes(buffer, server).len()) {
                    self.peer(server)
                        .recv(&mut chunk[..len], TENSOR_TAG)
                        .await?;
                    write(&chunk[..len]);
                }
            }
        }
        Ok(file.and_then(|file| file.finish()))
    }

    /// The other servers' side of [`Self::save`].
    pub async fn send_shards(&self, store: &Store) -> Result<()> {
        for (id, buffer) in tensors(&describe(store)) {
            let stored = &store.weights[id];
            if stored.placement.sources(buffer).contains(&store.rank) {
                for chunk in stored.bytes(buffer)?.chunks(CHUNK_BYTES) {
                    self.peer(LEDGER_SERVER).send(chunk, TENSOR_TAG).await?;
                }
            }
        }
        Ok(())
    }

    /// On server 0, gives every server its shards of `file`, if there is one.
    pub async fn load(&self, store: &mut Store, file: Option<Reader<impl Read>>) -> Result<()> {
        let weights = file
            .as_ref()
            .map(|file| file.weights.clone())
            .unwrap_or_default();
        self.broadcast(&weights).await?;
        let Some(mut file) = file else { return Ok(()) };
        make_room(store, &weights)?;
        let mut chunk = vec![0; CHUNK_BYTES];
        for (id, buffer) in tensors(&weights) {
            let stored = &mut store.weights[id];
            let sources = stored.placement.sources(buffer);
            for source in sources.clone() {
                // A buffer with one source goes to every holder.
                let takers = if sources.len() == 1 {
                    stored.placement.holders.clone()
                } else {
                    source..source + 1
                };
                for (nth, len) in
                    chunk_lens(stored.placement.bytes(buffer, source).len()).enumerate()
                {
                    let chunk = &mut chunk[..len];
                    file.read(chunk)?;
                    for taker in takers.clone() {
                        match taker {
                            LEDGER_SERVER => stored.bytes_mut(buffer)?[nth * CHUNK_BYTES..][..len]
                                .copy_from_slice(chunk),
                            _ => self.peer(taker).send(chunk, TENSOR_TAG).await?,
                        }
                    }
                }
            }
        }
        file.finish()
    }

    /// The other servers' side of [`Self::load`].
    pub async fn receive_shards(&self, store: &mut Store) -> Result<()> {
        let weights: Vec<Saved> = self.recv().await?;
        make_room(store, &weights)?;
        for (id, buffer) in tensors(&weights) {
            if store.holds(id) {
                for chunk in store.weights[id].bytes_mut(buffer)?.chunks_mut(CHUNK_BYTES) {
                    self.peer(LEDGER_SERVER).recv(chunk, TENSOR_TAG).await?;
                }
            }
        }
        Ok(())
    }
}

fn describe(store: &Store) -> Vec<Saved> {
    store
        .weights
        .iter()
        .map(|stored| stored.saved.clone())
        .collect()
}

fn make_room(store: &mut Store, weights: &[Saved]) -> Result<()> {
    for saved in weights {
        let weight = store.allocate(saved.clone(), None, None)?;
        store.weights.push(weight);
    }
    Ok(())
}

fn chunk_lens(total: usize) -> impl Iterator<Item = usize> {
    (0..total)
        .step_by(CHUNK_BYTES)
        .map(move |at| CHUNK_BYTES.min(total - at))
}
