//! A client's side of the protocol for changing weights.

use super::rows::by_holder;
use crate::params::aggregator::gather;
use crate::params::protocol::{
    Action, Answer, LEDGER, LEDGER_SERVER, Query, Request, STAGE, Sequence, Stage, TransactionId,
    WeightId,
};
use crate::params::spec::{Placement, Spec};
use crate::roles::wire::TensorStream;
use crate::{Error, ErrorKind, Result, roles};
use futures::future::join_all;
use std::borrow::Cow;
use std::time::Duration;

/// The tensors of an action, sorted by the server that they go to.
pub(super) struct Payload<'a>(Vec<Vec<Piece<'a>>>);

#[derive(Default)]
struct Piece<'a> {
    ids: Cow<'a, [u64]>,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Payload<'a> {
    pub fn new(servers: usize) -> Self {
        Self((0..servers).map(|_| Vec::new()).collect())
    }

    pub fn add(&mut self, placement: &Placement, buffer: &str, bytes: &'a [u8]) {
        for server in placement.holders.clone() {
            let bytes = bytes[placement.bytes(buffer, server)].into();
            self.0[server].push(Piece {
                ids: Cow::default(),
                bytes,
            });
        }
    }

    /// For a weight that its holders fill themselves. They still have to allocate it.
    pub fn add_nothing(&mut self, placement: &Placement) {
        for server in placement.holders.clone() {
            self.0[server].push(Piece::default());
        }
    }

    /// A holder that gets none of the rows still gets a piece, since the push counts there too.
    pub fn add_rows(
        &mut self,
        spec: &Spec,
        placement: &Placement,
        ids: &'a [u64],
        bytes: &'a [u8],
    ) {
        if placement.holders.len() == 1 {
            let (ids, bytes) = (ids.into(), bytes.into());
            return self.0[placement.holders.start].push(Piece { ids, bytes });
        }
        for (server, share) in placement.holders.clone().zip(by_holder(placement, ids)) {
            let bytes = gather(bytes, &share.places, spec.row_bytes()).into();
            self.0[server].push(Piece {
                ids: share.ids.into(),
                bytes,
            });
        }
    }

    pub fn into_owned(self) -> Payload<'static> {
        let own = |piece: Piece| Piece {
            ids: piece.ids.into_owned().into(),
            bytes: piece.bytes.into_owned().into(),
        };
        Payload(
            self.0
                .into_iter()
                .map(|pieces| pieces.into_iter().map(own).collect())
                .collect(),
        )
    }
}

#[derive(Clone)]
pub(super) struct Session {
    pub requests: roles::Client,
    pub timeout: Duration,
}

impl Session {
    pub fn servers(&self) -> usize {
        self.requests.member().context().servers()
    }

    pub async fn ask(&self, request: Request) -> Result<Answer> {
        let query = Query {
            request,
            timeout: self.timeout,
        };
        self.requests
            .call_with(LEDGER_SERVER, LEDGER, &query, |_| async { Ok(()) })
            .await
    }

    /// Waits until this client's pushes to `weights` have had their step.
    pub async fn settle(&self, weights: Vec<WeightId>) -> Result<Sequence> {
        match self.ask(Request::Settle(weights)).await? {
            Answer::Settled(sequence) => Ok(sequence),
            other => Err(unexpected(other)),
        }
    }

    /// Does `action`. With `may_defer`, it gives back a transaction instead of waiting for its turn.
    pub async fn act(
        &self,
        action: Action,
        payload: &Payload<'_>,
        may_defer: bool,
    ) -> Result<Option<TransactionId>> {
        match self.ask(Request::Offer { action, may_defer }).await? {
            Answer::Later(transaction) => Ok(Some(transaction)),
            answer => self.follow(answer, payload).await.map(|()| None),
        }
    }

    /// Finishes an action that was deferred, however long its turn takes to come.
    pub async fn resume(
        mut self,
        transaction: TransactionId,
        payload: Payload<'static>,
    ) -> Result<()> {
        self.timeout = Duration::MAX;
        self.follow(self.ask(Request::Turn(transaction)).await?, &payload)
            .await
    }

    async fn follow(&self, answer: Answer, payload: &Payload<'_>) -> Result<()> {
        let (transaction, after) = match answer {
            Answer::Done => return Ok(()),
            Answer::Granted(transaction, after) => (transaction, after),
            other => return Err(unexpected(other)),
        };
        let servers = (0..payload.0.len()).filter(|&server| !payload.0[server].is_empty());
        let stages: Vec<_> = servers
            .map(|server| self.stage(server, transaction, after, &payload.0[server]))
            .collect();
        let staged: Result<()> = join_all(stages).await.into_iter().collect();
        let verdict = if staged.is_ok() {
            Request::Commit(transaction)
        } else {
            Request::Cancel(transaction)
        };
        let answered = self.ask(verdict).await;
        staged.and(answered.map(drop))
    }

    async fn stage(
        &self,
        server: usize,
        transaction: TransactionId,
        after: Sequence,
        pieces: &[Piece<'_>],
    ) -> Result<()> {
        let ids = pieces.iter().map(|piece| piece.ids.len()).collect();
        let request = Stage {
            transaction,
            after,
            ids,
        };
        self.requests
            .call_with(server, STAGE, &request, |stream| send(stream, pieces))
            .await
    }
}

async fn send(stream: TensorStream<'_>, pieces: &[Piece<'_>]) -> Result<()> {
    for piece in pieces {
        stream.send(bytemuck::cast_slice(&piece.ids)).await?;
        stream.send(&piece.bytes).await?;
    }
    Ok(())
}

pub(super) fn unexpected(answer: Answer) -> Error {
    let message = format!("server 0 gave the answer {answer:?} out of turn");
    Error::new(ErrorKind::Protocol, "call", message).blaming([LEDGER_SERVER])
}
