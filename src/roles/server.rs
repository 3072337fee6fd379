//! The answering end of requests.

use super::client::overdue;
use super::member::CLIENT_END;
use super::wire::{
    self, CLOSE_ID, Envelope, Head, MAX_IN_FLIGHT, REQUEST_TAG, RolePeer, TensorStream, reply_tag,
};
use super::{Member, Method, Role, describe};
use crate::logging::warn;
use crate::{Error, ErrorKind, Result};
use futures::future::{BoxFuture, FutureExt};
use futures::stream::{FuturesUnordered, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use smol::Timer;
use smol::future::{or, poll_once, yield_now};
use smol::lock::{Semaphore, SemaphoreGuard};
use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;

/// Takes an encoded request, and gives the encoded `Ok` of its reply.
type Handler =
    Box<dyn for<'a> Fn(TensorStream<'a>, &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>>> + Send + Sync>;

type DepartureHook = Box<dyn Fn(usize, Option<&Error>) + Send + Sync>;

/// Twice a client's limit, because it has a reply before this end has noted as much.
const MAX_OPEN_CALLS: usize = 2 * MAX_IN_FLIGHT;

enum Event<'a> {
    Called(RolePeer<'a>, Head, SemaphoreGuard<'a>),
    Answered,
    Departed,
}

/// Answers clients' calls with named handlers, until every client has closed or died.
///
/// Handlers run concurrently on the thread that polls [`Self::serve`], so one that computes for
/// long should hand its work to another thread.
pub struct Server {
    member: Member,
    handlers: BTreeMap<&'static str, Handler>,
    on_departure: Vec<DepartureHook>,
}

impl Server {
    /// Fails unless `member` is a server.
    pub fn new(member: Member) -> Result<Self> {
        member.require(Role::Server)?;
        let (handlers, on_departure) = Default::default();
        Ok(Self {
            member,
            handlers,
            on_departure,
        })
    }

    /// This server's context and gangs.
    pub fn member(&self) -> &Member {
        &self.member
    }

    /// Answers `method` with `handler`, in place of any earlier one. It gets the calling client's
    /// rank and the request. Its error, or its panic, becomes the caller's error.
    pub fn handle<Request, Reply, Work>(
        self,
        method: Method<Request, Reply>,
        handler: impl Fn(usize, Request) -> Work + Send + Sync + 'static,
    ) -> Self
    where
        Request: DeserializeOwned,
        Reply: Serialize + 'static,
        Work: Future<Output = Result<Reply>> + Send + 'static,
    {
        self.handle_with(method, move |stream, request| {
            Box::pin(handler(stream.peer.rank, request))
        })
    }

    /// [`Self::handle`], for a handler that moves tensors beside the call.
    pub(crate) fn handle_with<Request: DeserializeOwned, Reply: Serialize + 'static>(
        mut self,
        method: Method<Request, Reply>,
        handler: impl for<'a> Fn(TensorStream<'a>, Request) -> BoxFuture<'a, Result<Reply>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        let handler: Handler = Box::new(move |stream, bytes| {
            let work = wire::decode(bytes).map(|request| handler(stream, request));
            Box::pin(async { wire::encode(&Ok::<_, Error>(work?.await?)) })
        });
        self.handlers.insert(method.name, handler);
        self
    }

    /// Calls `hook` with the rank of each client that goes, and the reason if it did not close.
    pub fn on_departure(
        mut self,
        hook: impl Fn(usize, Option<&Error>) + Send + Sync + 'static,
    ) -> Self {
        self.on_departure.push(Box::new(hook));
        self
    }

    /// Answers calls until the last client has closed or died. A death is logged, and is no error.
    pub async fn serve(self) -> Result<()> {
        let mut present = self.member.pairs().len();
        let room: Vec<_> = (0..present)
            .map(|_| Semaphore::new(MAX_OPEN_CALLS))
            .collect();
        let listen = |client: usize| self.listen(self.peer(client), &room[client]).boxed();
        let mut tasks: FuturesUnordered<_> = (0..present).map(listen).collect();
        while present > 0 {
            match tasks.next().await {
                Some(Event::Called(peer, head, room)) => {
                    let mut call = Box::pin(self.answer(peer, head).map(move |_| {
                        // If the link has failed, the next receive says so.
                        drop(room);
                        Event::Answered
                    }));
                    if poll_once(&mut call).await.is_none() {
                        tasks.push(call);
                    }
                    // What the call woke goes before the next wait, which starts by spinning.
                    yield_now().await;
                    tasks.push(listen(peer.rank));
                }
                Some(Event::Answered) => {}
                Some(Event::Departed) | None => present -= 1,
            }
        }
        Ok(())
    }

    fn peer(&self, client: usize) -> RolePeer<'_> {
        RolePeer {
            gang: &self.member.pairs()[client],
            rank_in_gang: CLIENT_END,
            role: Role::Client,
            rank: client,
            servers: self.member.context().servers(),
        }
    }

    async fn listen<'a>(&self, peer: RolePeer<'a>, room: &'a Semaphore) -> Event<'a> {
        let room = room.acquire().await;
        let failure = match peer.recv_head(REQUEST_TAG).await {
            Ok(head) if head.id == CLOSE_ID => None,
            Ok(head) => return Event::Called(peer, head, room),
            Err(error) => Some(error).filter(|error| error.kind() != ErrorKind::Left),
        };
        if let Some(error) = &failure {
            warn!("{}: {}", self.member.context().name(), error.message());
            peer.gang.abort(error.message());
        }
        for hook in &self.on_departure {
            hook(peer.rank, failure.as_ref());
        }
        let _ = peer.gang.close().await;
        Event::Departed
    }

    async fn answer(&self, peer: RolePeer<'_>, head: Head) -> Result<()> {
        let call = head.id;
        let request = peer.recv_rest(head).await?;
        let reply = match self.dispatch(TensorStream { peer, call }, &request).await {
            Ok(reply) => reply,
            Err(error) => wire::encode(&Err::<(), _>(error))?,
        };
        peer.send_frame(call, &reply, reply_tag(call)).await
    }

    async fn dispatch(&self, stream: TensorStream<'_>, bytes: &[u8]) -> Result<Vec<u8>> {
        let (Envelope { method, deadline }, request) = Envelope::open(bytes)?;
        let (rank, servers) = (self.member.context().rank(), stream.peer.servers);
        let fail = |kind, what: String| {
            let message = format!("{} {what}", describe(Role::Server, rank, servers));
            Err(Error::new(kind, "call", message).blaming([rank]))
        };
        let Some(handler) = self.handlers.get(method) else {
            let known = self.handlers.keys();
            return fail(
                ErrorKind::InvalidArgument,
                format!("has no handler {method:?}: it has {known:?}"),
            );
        };
        let work = async {
            let work = AssertUnwindSafe(async { handler(stream, request).await });
            work.catch_unwind().await.unwrap_or_else(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text
                    .or(panic.downcast_ref().copied())
                    .unwrap_or("no message");
                fail(
                    ErrorKind::Handler,
                    format!("panicked in {method:?}: {text}"),
                )
            })
        };
        let Some(deadline) = deadline else {
            return work.await;
        };
        let expiry = async {
            Timer::after(deadline).await;
            Err(overdue(method, rank, servers, deadline))
        };
        or(work, expiry).await
    }
}
