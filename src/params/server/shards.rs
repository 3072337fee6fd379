//! What every server does: it runs the ledger's commands, stages pushes and serves pulls.

use super::lock;
use super::staging::{Staging, broken, receive_ids};
use super::store::Store;
use crate::params::protocol::{Command, Read, Sequence, Stage, Version};
use crate::roles::wire::Bulk;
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
            Command::Reserve(ticket, action) => {
                let store = self.store.read().await;
                lock(&self.staging).reserve(ticket, action, &store);
            }
            Command::Release(ticket) => lock(&self.staging).release(ticket),
            Command::Apply { ticket, client } => {
                let (action, pieces) = lock(&self.staging).take(ticket)?;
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

    pub async fn stage(&self, bulk: Bulk<'_>, request: Stage) -> Result<()> {
        self.reach(request.after).await?;
        let expected = lock(&self.staging).begin(request.ticket)?;
        if expected.len() != request.ids.len() {
            let (given, wanted) = (request.ids.len(), expected.len());
            return Err(broken(format!(
                "{given} pieces were announced, not {wanted}"
            )));
        }
        let mut pieces = Vec::new();
        for (piece, ids) in expected.into_iter().zip(request.ids) {
            pieces.push(piece.receive(bulk, ids).await?);
        }
        lock(&self.staging).fill(request.ticket, pieces);
        Ok(())
    }

    pub async fn read(&self, bulk: Bulk<'_>, request: Read) -> Result<Vec<Version>> {
        self.reach(request.after).await?;
        let store = self.store.read().await;
        let mut versions = Vec::new();
        for selection in request.selections {
            let held = store.get(selection.weight)?;
            if let Some(count) = selection.ids {
                let rows = held.placement.rows(store.rank).len();
                let ids = receive_ids(bulk, count, rows, held.saved.spec.row_bytes()).await?;
                bulk.send(&held.rows(&ids)?).await?;
            } else {
                bulk.send(held.bytes(&selection.buffer)?).await?;
            }
            versions.push(held.version());
        }
        Ok(versions)
    }
}
