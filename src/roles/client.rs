//! The calling end of requests.

use super::background::to_the_end;
use super::context::check_rank;
use super::member::SERVER_END;
use super::wire::{
    self, CLOSE_ID, Envelope, MAX_IN_FLIGHT, REQUEST_TAG, RolePeer, TensorStream, reply_tag,
};
use super::{Member, Method, Role, describe};
use crate::{Error, ErrorKind, Result};
use futures::future::join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;
use smol::Task;
use smol::Timer;
use smol::future::{or, try_zip};
use smol::lock::Semaphore;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// Makes calls to any server, many at a time. Clones share one connection to each.
#[derive(Clone)]
pub struct Client {
    member: Member,
    shared: Arc<Shared>,
}

struct Shared {
    last_id: AtomicU64,
    in_flight: Vec<Arc<Semaphore>>,
}

impl Client {
    /// Fails unless `member` is a client.
    pub fn new(member: Member) -> Result<Self> {
        member.require(Role::Client)?;
        let room = |_| Arc::new(Semaphore::new(MAX_IN_FLIGHT));
        let shared = Arc::new(Shared {
            last_id: AtomicU64::new(CLOSE_ID),
            in_flight: member.pairs().iter().map(room).collect(),
        });
        Ok(Self { member, shared })
    }

    /// This client's context and gangs.
    pub fn member(&self) -> &Member {
        &self.member
    }

    /// Calls `method` on `server`, and gives its handler's result.
    ///
    /// Past the `deadline` the call fails with [`ErrorKind::Timeout`], and the server drops the
    /// handler's future. Neither that nor dropping this future disturbs other calls.
    pub async fn call<Request: Serialize, Reply: DeserializeOwned>(
        &self,
        server: usize,
        method: Method<Request, Reply>,
        request: &Request,
        deadline: Duration,
    ) -> Result<Reply> {
        let servers = self.member.context().servers();
        check_rank(Role::Server, server, servers)?;
        let envelope = Envelope {
            method: method.name,
            deadline: Some(deadline),
        };
        let bytes = wire::encode(&(envelope, request))?;
        let exchange = async {
            let room = self.shared.in_flight[server].acquire_arc().await;
            let (member, id) = (self.member.clone(), self.next_id());
            let exchange = async move {
                let (peer, _room) = (peer(&member, server), room);
                peer.send_frame(id, &bytes, REQUEST_TAG).await?;
                peer.recv_frame(reply_tag(id)).await
            };
            to_the_end(exchange).await
        };
        let expiry = async {
            Timer::after(deadline).await;
            Err(overdue(method.name, server, servers, deadline))
        };
        wire::decode(&or(exchange, expiry).await?)?
    }

    /// A call with no deadline, and with `transfer` running beside it.
    ///
    /// Dropping this future can break the link, so its owner must then [`Self::abort`].
    pub(crate) async fn call_with<'a, Request, Reply, Transfer>(
        &'a self,
        server: usize,
        method: Method<Request, Reply>,
        request: &Request,
        transfer: impl FnOnce(TensorStream<'a>) -> Transfer,
    ) -> Result<Reply>
    where
        Request: Serialize,
        Reply: DeserializeOwned,
        Transfer: Future<Output = Result<()>>,
    {
        let envelope = Envelope {
            method: method.name,
            deadline: None,
        };
        let bytes = wire::encode(&(envelope, request))?;
        let _room = self.shared.in_flight[server].acquire().await;
        let (peer, call) = (peer(&self.member, server), self.next_id());
        peer.send_frame(call, &bytes, REQUEST_TAG).await?;
        // A handler that fails takes no further part in the transfer.
        let reply = async { wire::decode(&peer.recv_frame(reply_tag(call)).await?)? };
        Ok(try_zip(transfer(TensorStream { peer, call }), reply)
            .await?
            .1)
    }

    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<Task<T>> {
        crate::runtime::progress::spawn("call", false, work)
    }

    /// Breaks every link, so that the servers count this client as dead.
    pub(crate) fn abort(&self, reason: &str) {
        self.member
            .pairs()
            .iter()
            .for_each(|pair| pair.abort(reason));
    }

    /// Tells every server that is left that this client is done. Calls still in flight fail.
    pub async fn close(&self) -> Result<()> {
        self.end(&[]).await
    }

    /// [`Self::close`], for a program that has failed and may be replaced.
    pub(crate) async fn abandon(&self) -> Result<()> {
        self.end(&[1]).await
    }

    async fn end(&self, last_frame: &[u8]) -> Result<()> {
        let part = async |server| {
            let peer = peer(&self.member, server);
            peer.send_frame(CLOSE_ID, last_frame, REQUEST_TAG).await?;
            peer.gang.close().await
        };
        // A server that cannot be told is not waiting to be.
        join_all((0..self.member.pairs().len()).map(part)).await;
        Ok(())
    }

    fn next_id(&self) -> u64 {
        self.shared.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }
}

fn peer(member: &Member, server: usize) -> RolePeer<'_> {
    RolePeer {
        gang: &member.pairs()[server],
        rank_in_gang: SERVER_END,
        role: Role::Server,
        rank: server,
        servers: member.context().servers(),
    }
}

pub(super) fn overdue(method: &str, server: usize, servers: usize, deadline: Duration) -> Error {
    let name = describe(Role::Server, server, servers);
    let message = format!("{name} did not answer {method:?} within {deadline:?}");
    Error::new(ErrorKind::Timeout, "call", message).blaming([server])
}
