//! What every server does: it runs the ledger's commands, stages pushes and serves pulls.

use super::direct::DirectPushes;
use super::lock;
use super::staging::{Expected, Piece, Staged, Staging, broken, check_travels_as, receive_ids};
use super::store::Store;
use super::weight::StoredWeight;
use crate::params::Precision;
use crate::params::aggregator::WEIGHT;
use crate::params::checks::{check_rows_size, refusal};
use crate::params::protocol::{
    Action, Command, PieceHead, Read, Sequence, Stage, Version, Wanted, WeightId,
};
use crate::params::scalar::{Values, reserved, zeroed};
use crate::roles::wire::{TENSOR_CHUNK_BYTES, TensorStream};
use crate::roles::{Role, describe};
use crate::{Error, Result};
use event_listener::Event;
use smol::channel::Receiver;
use smol::future::yield_now;
use smol::lock::RwLock;
use std::sync::{Arc, Mutex};

/// What a new weight must leave free, for the many small allocations of a server.
pub(super) const MARGIN_BYTES: usize = 64 << 20;

pub(super) struct Shards {
    rank: usize,
    servers: usize,
    /// Pulls are sent straight from the weights, so a step waits for those under way.
    pub store: RwLock<Store>,
    pub staging: Mutex<Staging>,
    pub direct: DirectPushes,
    /// Held while a snapshot has a share of the memory limit.
    pub snapshot: Arc<smol::lock::Mutex<()>>,
    in_step: Receiver<WeightId>,
    /// How many commands have run, or why no more will.
    progress: Mutex<Result<Sequence>>,
    /// Is also notified when a delegated round ends.
    pub progressed: Event,
    /// Takes what a client sends with a call that there is no memory for.
    scratch: smol::lock::Mutex<Vec<u8>>,
}

impl Shards {
    pub fn new(store: Store, in_step: Receiver<WeightId>) -> Self {
        Self {
            rank: store.rank,
            servers: store.servers,
            direct: DirectPushes::new(store.slots),
            snapshot: Arc::default(),
            in_step,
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
                let mut store = self.store.write().await;
                let spares = store.apply(action, staged, client, at)?;
                lock(&self.staging).keep(spares, store.slots);
            }
            Command::Step(weight) => self.store.write().await.end_round(weight, true, Some(at))?,
            Command::Skip(weight) => self
                .store
                .write()
                .await
                .end_round(weight, false, Some(at))?,
            Command::Open => self.direct.open(),
            Command::Delegate(table, members) => self.direct.delegate(table, members),
            Command::Adopt {
                transaction,
                client,
                weight,
            } => {
                let (part, staged) = self.direct.take_left_over(weight, client)?;
                lock(&self.staging).adopt(transaction, Action::Push(vec![part]), staged);
            }
            Command::Recall | Command::Checkpoint { .. } | Command::Stop => {}
        }
        self.report(Ok(at));
        Ok(())
    }

    /// Goes on with the steps that are under way, and serves requests between their pieces.
    pub async fn finish_steps(&self) -> Result<()> {
        while let Ok(weight) = self.in_step.recv().await {
            while self.store.read().await.weights[weight].state.advance() {
                yield_now().await;
            }
        }
        std::future::pending().await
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

    pub async fn reach(&self, sequence: Sequence) -> Result<()> {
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
        let expected = lock(&self.staging).begin(request.transaction)?;
        let Some(new) = lock(&self.staging).new_weight(request.transaction) else {
            let pieces = self.receive(stream, expected, &request.pieces).await?;
            let weight = None;
            lock(&self.staging).fill(request.transaction, Staged { pieces, weight });
            return Ok(());
        };
        let mut claim = self.store.read().await.claim(&new.0);
        if claim.is_err() {
            drop(self.snapshot.lock().await);
            claim = self.store.read().await.claim(&new.0);
        }
        let claim = match claim {
            Ok(claim) => claim,
            Err(error) => {
                let sent = sent_bytes(&expected, &request.pieces)?;
                return Err(self.refuse(stream, &sent, error).await);
            }
        };
        let values = self.receive(stream, expected, &request.pieces).await?.pop();
        let made = (self.store.read().await).make(new, values.map(|piece| piece.values), claim);
        let made = made.and_then(|made| reserved(MARGIN_BYTES).map(|_| made));
        let (pieces, weight) = (Vec::new(), Some(made.map_err(|error| self.refusal(error))?));
        lock(&self.staging).fill(request.transaction, Staged { pieces, weight });
        Ok(())
    }

    /// Receives and checks the pieces of an action, and takes the memory that applying them needs.
    pub async fn receive(
        &self,
        stream: TensorStream<'_>,
        mut expected: Vec<Expected>,
        heads: &[PieceHead],
    ) -> Result<Vec<Piece>> {
        let sent = sent_bytes(&expected, heads)?;
        let room = expected.iter_mut().zip(heads);
        let room = room.map(|(piece, head)| piece.allocate(head.ids));
        let mut pieces = match room.collect::<Result<Vec<_>>>() {
            Ok(pieces) => pieces,
            Err(error) => return Err(self.refuse(stream, &sent, error).await),
        };
        for ((expected, head), piece) in expected.iter().zip(heads).zip(&mut pieces) {
            (expected.receive(stream, (self.rank, head.precision), piece)).await?;
        }
        if pieces.iter().any(|piece| !piece.largest.is_finite()) {
            return Err(refusal("serve", "all values must be finite"));
        }
        for (expected, piece) in expected.iter().zip(&mut pieces) {
            let Some((weight, keys)) = &expected.keyed else {
                continue;
            };
            let mut pins = keys.pin(&piece.ids);
            if pins.is_err() {
                drop(self.snapshot.lock().await);
                pins = keys.pin(&piece.ids);
            }
            piece.pins = Some(pins.map_err(|error| self.refusal(error))?);
            if self.store.read().await.weights[*weight].lacks_room() {
                let made = self.store.write().await.weights[*weight].make_room();
                made.map_err(|error| self.refusal(error))?;
            }
        }
        Ok(pieces)
    }

    /// Takes tensors of `lens` bytes, which the client is sending in vain, out of the link.
    pub async fn discard(&self, stream: TensorStream<'_>, lens: &[usize]) -> Result<()> {
        let mut scratch = self.scratch.lock().await;
        for &len in lens {
            stream.discard(len, &mut scratch).await?;
        }
        Ok(())
    }

    async fn refuse(&self, stream: TensorStream<'_>, lens: &[usize], error: Error) -> Error {
        let discarded = self.discard(stream, lens).await;
        discarded.err().unwrap_or_else(|| self.refusal(error))
    }

    /// The answer to a call that there is no memory for.
    fn refusal(&self, error: Error) -> Error {
        let server = describe(Role::Server, self.rank, self.servers);
        refusal("serve", format!("on {server}, {}", error.message()))
    }

    pub async fn read(&self, stream: TensorStream<'_>, request: Read) -> Result<Vec<Version>> {
        self.reach(request.after).await?;
        let store = self.store.read().await;
        let mut versions = Vec::new();
        for selection in request.selections {
            let stored = store.get(selection.weight)?;
            let precision = selection.precision;
            check_travels_as(stored.saved.spec.precision, precision)?;
            versions.push(stored.version());
            let mut rows = match selection.rows {
                Wanted::Nothing => continue,
                Wanted::All => None,
                Wanted::Listed(count) => Some(self.listed_rows(stream, stored, count).await?),
                Wanted::ChangedSince(round) => {
                    let (ids, rows) = stored.changed_since(round).unzip();
                    stream.send_value(&ids).await?;
                    rows
                }
            };
            if rows.is_none() && selection.buffer == WEIGHT && precision.converter().is_none() {
                stream.send_from(&stored.state).await?;
                continue;
            }
            let bytes = match &mut rows {
                Some(rows) => rows.bytes_mut(),
                None => stored.bytes(&selection.buffer)?,
            };
            self.send_as(stream, bytes, precision).await?;
        }
        Ok(versions)
    }

    /// Sends master values, rounded if `precision` is narrower.
    async fn send_as(
        &self,
        stream: TensorStream<'_>,
        bytes: &[u8],
        precision: Precision,
    ) -> Result<()> {
        let Some(converter) = precision.converter() else {
            return stream.send(bytes).await;
        };
        let narrow = zeroed(TENSOR_CHUNK_BYTES.min(bytes.len() / 2));
        let mut narrow = narrow.map_err(|error| self.refusal(error))?;
        for wide in bytes.chunks(2 * TENSOR_CHUNK_BYTES) {
            let narrow = &mut narrow[..wide.len() / 2];
            converter.narrow(narrow, wide, 1);
            stream.send(narrow).await?;
        }
        Ok(())
    }

    async fn listed_rows(
        &self,
        stream: TensorStream<'_>,
        stored: &StoredWeight,
        count: usize,
    ) -> Result<Values> {
        check_rows_size(count, stored.saved.spec.row_bytes()).map_err(broken)?;
        let mut ids = match zeroed(count) {
            Ok(ids) => ids,
            Err(error) => {
                return Err(self
                    .refuse(stream, &[count * size_of::<u64>()], error)
                    .await);
            }
        };
        receive_ids(stream, &mut ids, &stored.placement, self.rank).await?;
        stored.rows(&ids).map_err(|error| self.refusal(error))
    }
}

/// The length of each tensor that follows a request with these `heads`.
pub(super) fn sent_bytes(expected: &[Expected], heads: &[PieceHead]) -> Result<Vec<usize>> {
    if expected.len() != heads.len() {
        let (given, wanted) = (heads.len(), expected.len());
        return Err(broken(format!(
            "{given} pieces were announced, not {wanted}"
        )));
    }
    let sent = expected
        .iter()
        .zip(heads)
        .map(|(piece, &head)| piece.sent_bytes(head));
    Ok(sent.collect::<Result<Vec<_>>>()?.into_flattened())
}
