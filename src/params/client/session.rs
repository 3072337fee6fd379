//! A client's side of the protocol for changing weights.

use super::rows::by_holder;
use crate::params::Precision;
use crate::params::aggregator::gather;
use crate::params::protocol::{
    Action, Answer, Event, LEDGER, LEDGER_SERVER, PieceHead, Query, Request, STAGE, Sequence,
    Stage, TransactionId, WeightId,
};
use crate::params::spec::Placement;
use crate::roles::wire::TensorStream;
use crate::sys::lock;
use crate::{Error, ErrorKind, Result, roles};
use futures::future::join_all;
use std::borrow::Cow;
use std::sync::Mutex;
use std::time::Duration;

/// The tensors of an action, sorted by the server that they go to.
pub(super) struct Payload<'a>(pub Vec<Vec<Piece<'a>>>);

pub(super) struct Piece<'a> {
    precision: Precision,
    ids: Cow<'a, [u64]>,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Payload<'a> {
    pub fn new(servers: usize) -> Self {
        Self((0..servers).map(|_| Vec::new()).collect())
    }

    pub fn add(
        &mut self,
        placement: &Placement,
        buffer: &str,
        precision: Precision,
        bytes: &'a [u8],
    ) {
        for server in placement.holders.clone() {
            self.0[server].push(Piece {
                precision,
                ids: Cow::default(),
                bytes: bytes[placement.bytes(buffer, server, precision)].into(),
            });
        }
    }

    /// A holder that gets none of the rows still gets a piece, since the action counts there too.
    pub fn add_rows(
        &mut self,
        placement: &Placement,
        ids: &'a [u64],
        precision: Precision,
        bytes: &'a [u8],
    ) {
        if placement.holders.len() == 1 {
            let (ids, bytes) = (ids.into(), bytes.into());
            return self.0[placement.holders.start].push(Piece {
                precision,
                ids,
                bytes,
            });
        }
        let row_bytes = bytes.len() / ids.len().max(1);
        for (server, share) in placement.holders.clone().zip(by_holder(placement, ids)) {
            self.0[server].push(Piece {
                precision,
                bytes: gather(bytes, &share.places, row_bytes).into(),
                ids: share.ids.into(),
            });
        }
    }

    pub fn into_owned(self) -> Payload<'static> {
        let own = |piece: Piece| Piece {
            precision: piece.precision,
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

pub(super) struct Session {
    pub requests: roles::Client,
    pub timeout: Duration,
    /// The events that the ledger has not been told of.
    pub history: Mutex<Vec<Event>>,
}

impl Session {
    pub fn new(requests: roles::Client, timeout: Duration) -> Self {
        let history = Mutex::default();
        Self {
            requests,
            timeout,
            history,
        }
    }

    pub fn servers(&self) -> usize {
        self.requests.member().context().servers()
    }

    pub async fn ask(&self, request: Request) -> Result<Answer> {
        let query = Query {
            request,
            timeout: self.timeout,
            history: std::mem::take(&mut lock(&self.history)),
        };
        self.requests
            .call_with(LEDGER_SERVER, LEDGER, &query, |_| async { Ok(()) })
            .await
    }

    /// Waits until this client's pushes to `weights` have had their step. Also gives the delegated
    /// tables that it can push to.
    pub async fn settle(&self, weights: Vec<WeightId>) -> Result<(Sequence, Vec<WeightId>)> {
        match self.ask(Request::Settle(weights)).await? {
            Answer::Settled(sequence, delegated) => Ok((sequence, delegated)),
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
    pub fn resume(
        &self,
        transaction: TransactionId,
        payload: Payload<'static>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let own = Self::new(self.requests.clone(), Duration::MAX);
        async move {
            own.follow(own.ask(Request::Turn(transaction)).await?, &payload)
                .await
        }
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
        let request = Stage {
            transaction,
            after,
            pieces: pieces.iter().map(Piece::head).collect(),
        };
        self.requests
            .call_with(server, STAGE, &request, |stream| send(stream, pieces))
            .await
    }
}

impl Piece<'_> {
    pub fn head(&self) -> PieceHead {
        PieceHead {
            ids: self.ids.len(),
            precision: self.precision,
        }
    }

    pub fn len(&self) -> usize {
        size_of_val(&*self.ids) + self.bytes.len()
    }
}

pub(super) async fn send(stream: TensorStream<'_>, pieces: &[Piece<'_>]) -> Result<()> {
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
