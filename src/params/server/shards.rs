//! What every server does: it runs the ledger's commands, stages pushes and serves pulls.

use super::lock;
use super::staging::{Staging, broken, receive_ids};
use super::store::Store;
use crate::params::protocol::{Command, Read, Sequence, Stage, Version};
use crate::roles::wire::TensorStream;
use crate::{Error, Result};
use async_lock::RwLock;
use event_listener::Event;
use std::sync::Mutex;

pub(super) struct Shards {
    /// Pulls are sent straight from the weights, so a step waits for those under way.
    pub store: RwLock<Store>,
    staging: Mutex<Staging>,
    /// How many commands have run, or why no more will.
    progress: Mutex<Result<Sequence>>,
    progressed: Event,
}

impl Shards {
    pub fn new(store: Store) -> Self {
        Self {
            store: RwLock::new(store),
            staging: Mutex::default(),
            progress: Mutex::new(Ok(0)),
            progressed: Event::new(),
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
                let (action, pieces) = lock(&self.staging).take(transaction)?;
                let spares = self.store.write().await.apply(action, pieces, client, at)?;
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
        let expected = lock(&self.staging).begin(request.transaction)?;
        if expected.len() != request.ids.len() {
            let (given, wanted) = (request.ids.len(), expected.len());
            return Err(broken(format!(
                "{given} pieces were announced, not {wanted}"
            )));
        }
        let mut pieces = Vec::new();
        for (piece, ids) in expected.into_iter().zip(request.ids) {
            pieces.push(piece.receive(stream, ids).await?);
        }
        lock(&self.staging).fill(request.transaction, pieces);
        Ok(())
    }

    pub async fn read(&self, stream: TensorStream<'_>, request: Read) -> Result<Vec<Version>> {
        self.reach(request.after).await?;
        let store = self.store.read().await;
        let mut versions = Vec::new();
        for selection in request.selections {
            let stored = store.get(selection.weight)?;
            if let Some(count) = selection.ids {
                let rows = stored.placement.rows(store.rank).len();
                let ids = receive_ids(stream, count, rows, stored.saved.spec.row_bytes()).await?;
                stream.send(&stored.rows(&ids)?).await?;
            } else {
                stream.send(stored.bytes(&selection.buffer)?).await?;
            }
            versions.push(stored.version());
        }
        Ok(versions)
    }
}
