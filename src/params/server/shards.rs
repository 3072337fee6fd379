//! What every server does: it runs the ledger's commands, stages pushes and serves pulls.

use super::lock;
use super::staging::{Staged, Staging, broken, receive_ids};
use super::store::{Store, StoredWeight};
use crate::params::checks::{check_rows_size, refusal};
use crate::params::protocol::{Command, Read, Sequence, Stage, Version, Wanted};
use crate::params::scalar::{reserved, zeroed};
use crate::roles::wire::{TENSOR_CHUNK_BYTES, TensorStream};
use crate::roles::{Role, describe};
use crate::{Error, Result};
use event_listener::Event;
use smol::lock::RwLock;
use std::sync::Mutex;

/// What a new weight must leave free, for the many small allocations of a server.
const MARGIN_BYTES: usize = 64 << 20;

pub(super) struct Shards {
    rank: usize,
    /// Pulls are sent straight from the weights, so a step waits for those under way.
    pub store: RwLock<Store>,
    staging: Mutex<Staging>,
    /// How many commands have run, or why no more will.
    progress: Mutex<Result<Sequence>>,
    progressed: Event,
    /// Takes what a client sends with a call that there is no memory for.
    scratch: smol::lock::Mutex<Vec<u8>>,
}

impl Shards {
    pub fn new(store: Store) -> Self {
        Self {
            rank: store.rank,
            store: RwLock::new(store),
            staging: Mutex::default(),
            progress: Mutex::new(Ok(0)),
            progressed: Event::new(),
            scratch: vec![0; TENSOR_CHUNK_BYTES].into(),
        }
    }

    /// Runs the next command, as far as it concerns this server alone.
    pub async fn run(&self, command: Command) -> Result<()> {
        let at = lock(&self.progress).clone()? + 1;
        match command {
            Command::Reserve(transaction, action) => {
                let store = self.store.read().await;
                lock(&self.staging).reserve(transaction, action, &store);
            }
            Command::Release(transaction) => lock(&self.staging).release(transaction),
            Command::Apply {
                transaction,
                client,
            } => {
                let (action, staged) = lock(&self.staging).take(transaction)?;
                let spares = self.store.write().await.apply(action, staged, client, at)?;
                lock(&self.staging).keep(spares);
            }
            Command::Step(weight) => self.store.write().await.end_round(weight, true, at)?,
            Command::Skip(weight) => self.store.write().await.end_round(weight, false, at)?,
            Command::Checkpoint { .. } | Command::Stop => {}
        }
        self.report(Ok(at));
        Ok(())
    }

    pub fn fail(&self, error: Error) {
        self.report(Err(error));
    }

    fn report(&self, progress: Result<Sequence>) {
        let mut current = lock(&self.progress);
        if current.is_ok() {
            *current = progress;
        }
        self.progressed.notify(usize::MAX);
    }

    async fn reach(&self, sequence: Sequence) -> Result<()> {
        loop {
            let progressed = self.progressed.listen();
            if lock(&self.progress).clone()? >= sequence {
                return Ok(());
            }
            progressed.await;
        }
    }

    pub async fn stage(&self, stream: TensorStream<'_>, request: Stage) -> Result<()> {
        self.reach(request.after).await?;
        let mut expected = lock(&self.staging).begin(request.transaction)?;
        if expected.len() != request.ids.len() {
            let (given, wanted) = (request.ids.len(), expected.len());
            return Err(broken(format!(
                "{given} pieces were announced, not {wanted}"
            )));
        }
        let sent = expected
            .iter()
            .zip(&request.ids)
            .map(|(piece, &ids)| piece.sent_bytes(ids));
        let sent = sent.collect::<Result<Vec<_>>>()?;
        let room = expected
            .iter_mut()
            .zip(request.ids)
            .map(|(piece, ids)| piece.allocate(ids));
        let mut pieces = match room.collect::<Result<Vec<_>>>() {
            Ok(pieces) => pieces,
            Err(error) => return Err(self.refuse(stream, sent.as_flattened(), error).await),
        };
        for (expected, piece) in expected.iter().zip(&mut pieces) {
            expected.receive(stream, piece).await?;
        }
        let new_weight = lock(&self.staging).new_weight(request.transaction);
        let mut weight = None;
        if let Some((spec, origin)) = new_weight {
            let values = pieces.pop().map(|piece| piece.values);
            let made = self.store.read().await.make(spec, origin, values);
            match made.and_then(|made| reserved(MARGIN_BYTES).map(|_| made)) {
                Ok(made) => weight = Some(made),
                Err(error) => return Err(self.refuse(stream, &[], error).await),
            }
        }
        lock(&self.staging).fill(request.transaction, Staged { pieces, weight });
        Ok(())
    }

    /// Refuses a call for lack of memory, once the tensors of `lens` bytes that the client is sending
    /// are out of the link.
    async fn refuse(&self, stream: TensorStream<'_>, lens: &[usize], error: Error) -> Error {
        let mut scratch = self.scratch.lock().await;
        for &len in lens {
            if let Err(error) = stream.discard(len, &mut scratch).await {
                return error;
            }
        }
        let server = describe(Role::Server, self.rank, stream.peer.servers);
        refusal("serve", format!("on {server}, {}", error.message()))
    }

    pub async fn read(&self, stream: TensorStream<'_>, request: Read) -> Result<Vec<Version>> {
        self.reach(request.after).await?;
        let store = self.store.read().await;
        let mut versions = Vec::new();
        for selection in request.selections {
            let stored = store.get(selection.weight)?;
            let rows = match selection.rows {
                Wanted::All => None,
                Wanted::Listed(count) => Some(self.listed_rows(stream, stored, count).await?),
                Wanted::ChangedSince(round) => {
                    let (ids, rows) = stored.changed_since(round).unzip();
                    stream.send_value(&ids).await?;
                    rows
                }
            };
            match rows {
                Some(rows) => stream.send(&rows).await?,
                None => stream.send(stored.bytes(&selection.buffer)?).await?,
            }
            versions.push(stored.version());
        }
        Ok(versions)
    }

    async fn listed_rows(
        &self,
        stream: TensorStream<'_>,
        stored: &StoredWeight,
        count: usize,
    ) -> Result<Vec<u8>> {
        check_rows_size(count, stored.saved.spec.row_bytes()).map_err(broken)?;
        let mut ids = match zeroed(count) {
            Ok(ids) => ids,
            Err(error) => {
                return Err(self
                    .refuse(stream, &[count * size_of::<u64>()], error)
                    .await);
            }
        };
        receive_ids(stream, &mut ids, stored.placement.rows(self.rank).len()).await?;
        match stored.rows(&ids) {
            Ok(rows) => Ok(rows),
            Err(error) => Err(self.refuse(stream, &[], error).await),
        }
    }
}
