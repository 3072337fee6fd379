//! A client's side of the pushes that do not pass through the ledger.

use super::session::{Payload, Piece, Session, send};
use crate::Result;
use crate::params::protocol::{
    AWAIT, DECIDE, DIRECT, Decision, Direct, Epoch, Event, EventKind, RESERVE, Sequence,
    UNRESERVED_BYTES, WeightId,
};
use crate::sys::lock;
use futures::future::join_all;
use std::collections::BTreeSet;
use std::time::Duration;

/// The ledger is told when there are this many events, or pushes of weights, that it does not know.
/// That bounds the servers' logs.
const MAX_UNREPORTED_EVENTS: usize = 256;
const MAX_UNREPORTED_PARTS: usize = 16_384;
/// After waiting this long for a delegated round, a client asks the ledger, which knows who is missing.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct DirectPushes {
    serial: u64,
    /// How many commands a server must have run before this client pushes to it or reads from it.
    pub after: Sequence,
    /// The tables that were delegated when the ledger last said. The holders refuse any that is no longer.
    pub delegated: BTreeSet<WeightId>,
    /// A server may have missed a decision. Only the latest event can be resolved, so none may follow.
    is_broken: bool,
}

impl DirectPushes {
    /// Its serials follow all those of the earlier clients with the same rank.
    pub fn of_generation(generation: usize) -> Self {
        Self {
            serial: (generation as u64) << 40,
            ..Self::default()
        }
    }

    /// [`Session::settle`], which also brings this up to date.
    pub async fn settle(&mut self, session: &Session, weights: Vec<WeightId>) -> Result<Sequence> {
        let (after, delegated) = session.settle(weights).await?;
        (self.after, self.delegated) = (after, delegated.into_iter().collect());
        Ok(after)
    }

    /// False if nothing has changed, and it must go through the ledger. `servers` are in order.
    pub async fn send(
        &mut self,
        session: &Session,
        kind: EventKind,
        servers: &[usize],
        payload: &Payload<'_>,
    ) -> Result<bool> {
        if self.is_broken {
            return Ok(false);
        }
        let is_long = {
            let history = lock(&session.history);
            let parts: usize = history.iter().map(|event| event.parts().len()).sum();
            history.len() >= MAX_UNREPORTED_EVENTS || parts >= MAX_UNREPORTED_PARTS
        };
        let is_in_round =
            matches!(&kind, EventKind::Push(parts) if self.delegated.contains(&parts[0].weight));
        if is_long {
            self.settle(session, Vec::new()).await?;
        }
        self.serial += 1;
        let serial = self.serial;
        let event = Event { serial, kind };
        let staged = async {
            Ok((is_in_round || reserve(session, servers, payload).await?)
                && self.stage(session, &event, servers, payload).await?)
        };
        let staged: Result<bool> = staged.await;
        let commit = matches!(staged, Ok(true));
        let mut counted = commit;
        if !(commit && servers.len() == 1) {
            let decision = Decision { serial, commit };
            let decide = |&server: &usize| {
                (session.requests).call_with(server, DECIDE, &decision, |_| async { Ok(()) })
            };
            let answers: Result<Vec<bool>> = join_all(servers.iter().map(decide))
                .await
                .into_iter()
                .collect();
            self.is_broken = answers.is_err();
            staged?;
            counted = answers?.contains(&true);
        }
        lock(&session.history).extend(counted.then_some(event));
        Ok(counted)
    }

    /// Whether all the `servers` have staged it in one epoch. A lone one has then applied it too.
    async fn stage(
        &self,
        session: &Session,
        event: &Event,
        servers: &[usize],
        payload: &Payload<'_>,
    ) -> Result<bool> {
        let requests = &session.requests;
        let oldest = lock(&session.history).first().map(|event| event.serial);
        let stage = async |&server: &usize| {
            let pieces = &payload.0[server];
            let request = Direct {
                event: event.clone(),
                after: self.after,
                pieces: pieces.iter().map(Piece::head).collect(),
                reported: oldest.unwrap_or(event.serial) - 1,
                is_alone: servers.len() == 1,
            };
            (requests.call_with(server, DIRECT, &request, |stream| send(stream, pieces))).await
        };
        let mut stages = Vec::new();
        for server in servers {
            stages.push(stage(server));
        }
        let epochs: Vec<Option<Epoch>> =
            join_all(stages).await.into_iter().collect::<Result<_>>()?;
        Ok(epochs
            .iter()
            .all(|epoch| epoch.is_some() && *epoch == epochs[0]))
    }
}

/// Whether each of `servers` has room for its share of `payload`.
async fn reserve(session: &Session, servers: &[usize], payload: &Payload<'_>) -> Result<bool> {
    for &server in servers {
        if payload.0[server].iter().map(Piece::len).sum::<usize>() > UNRESERVED_BYTES {
            let reserved =
                (session.requests)
                    .call_with(server, RESERVE, &session.timeout, |_| async { Ok(()) });
            if !reserved.await? {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Whether this client's pushes to these delegated `tables` are known to have had their step.
pub(super) async fn await_rounds(session: &Session, tables: &[WeightId]) -> Result<bool> {
    let request = (tables.to_vec(), LONGEST_WAIT.min(session.timeout / 10));
    let ask = |server| (session.requests).call_with(server, AWAIT, &request, |_| async { Ok(()) });
    let answers = join_all(Vec::from_iter((0..session.servers()).map(ask))).await;
    Ok(!(answers.into_iter().collect::<Result<Vec<_>>>()?).contains(&false))
}
