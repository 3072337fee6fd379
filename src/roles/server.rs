//! The answering end of requests.

use super::client::overdue;
use super::clients::{Caller, ClientTable};
use super::joining::{self, Entrance, Place};
use super::member::CLIENT_END;
use super::wire::{self, CLOSE_ID, Envelope, Head, REQUEST_TAG, RolePeer, TensorStream, reply_tag};
use super::{Member, Method, Role, describe};
use crate::env::roles::replacements;
use crate::logging::{info, warn};
use crate::runtime::clock;
use crate::sys::lock;
use crate::{Error, ErrorKind, Gang, Result, text};
use futures::future::{BoxFuture, FutureExt};
use futures::stream::{FuturesUnordered, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use smol::Timer;
use smol::future::{or, poll_once, yield_now};
use smol::lock::SemaphoreGuardArc;
use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};

/// Takes an encoded request, and gives the encoded `Ok` of its reply.
type Handler =
    Box<dyn for<'a> Fn(TensorStream<'a>, &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>>> + Send + Sync>;

/// Takes a client's rank, why it went unless it closed, and whether a replacement is expected.
type DepartureHook = Box<dyn Fn(usize, Option<&Error>, bool) + Send + Sync>;

type ArrivalHook = Box<dyn Fn(usize) -> BoxFuture<'static, Result<()>> + Send + Sync>;

enum Event {
    Called(Arc<Caller>, Head, SemaphoreGuardArc),
    Answered,
    Departed,
    /// Whether the servers are to grow, or never will again.
    Asked(bool),
    Grown(Result<Option<Gang>>),
    Arrived(Option<Arc<Caller>>),
}

/// Answers clients' calls with named handlers, until every client has closed or died.
///
/// Handlers run concurrently on the thread that polls [`Self::serve`], so one that computes for
/// long should hand its work to another thread.
pub struct Server {
    member: Member,
    handlers: BTreeMap<&'static str, Handler>,
    on_departure: Vec<DepartureHook>,
    on_arrival: Vec<ArrivalHook>,
    clients: Mutex<ClientTable>,
}

impl Server {
    /// Fails unless `member` is a server.
    pub fn new(member: Member) -> Result<Self> {
        member.require(Role::Server)?;
        let (handlers, on_departure, on_arrival) = Default::default();
        Ok(Self {
            member,
            handlers,
            on_departure,
            on_arrival,
            clients: Mutex::new(ClientTable::new(replacements()?)),
        })
    }

    /// Expects a replacement for each of the first `replacements` clients that fail, and waits for
    /// it even with no other client left, for up to the timeout. Only server 0's number counts.
    /// The default is that of `rallier run --max-replacements`.
    pub fn max_replacements(self, replacements: usize) -> Self {
        lock(&self.clients).replacements = replacements;
        self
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
        self,
        hook: impl Fn(usize, Option<&Error>) + Send + Sync + 'static,
    ) -> Self {
        self.on_departure_with(move |client, failure, _| hook(client, failure))
    }

    /// [`Self::on_departure`], for a hook that is also told whether a replacement is expected.
    pub(crate) fn on_departure_with(
        mut self,
        hook: impl Fn(usize, Option<&Error>, bool) + Send + Sync + 'static,
    ) -> Self {
        self.on_departure.push(Box::new(hook));
        self
    }

    /// Awaits `hook` with the rank of each client that [joins](Member::join) late. An error refuses
    /// that client. The calls of an earlier client with the same rank have all ended by then.
    pub fn on_arrival<Work: Future<Output = Result<()>> + Send + 'static>(
        mut self,
        hook: impl Fn(usize) -> Work + Send + Sync + 'static,
    ) -> Self {
        let hook = move |client| hook(client).boxed();
        self.on_arrival.push(Box::new(hook));
        self
    }

    /// Answers calls and lets newcomers in, until the last client has closed or died. A death is
    /// logged, and is no error.
    pub async fn serve(self) -> Result<()> {
        let (pairs, entrance) = self.member.take_server_gangs()?;
        let (entrance, is_first) = (Entrance(entrance), self.member.context().rank() == 0);
        let listen = |caller| self.listen(caller).boxed();
        let wait_for_newcomers = || entrance.is_needed().map(Event::Asked).boxed();
        let enter = |(rank, pair)| listen(lock(&self.clients).insert(rank, pair));
        let mut tasks: FuturesUnordered<_> = pairs.into_iter().enumerate().map(enter).collect();
        // The clients that are served, and the growths and arrivals that are under way.
        let (mut busy, mut is_open) = (tasks.len(), true);
        tasks.push(wait_for_newcomers());
        loop {
            let event = match (busy, is_open && is_first) {
                // The other servers stay until server 0 takes no more newcomers.
                (0, false) if !is_open => None,
                (0, true) => self.wait_for_replacement(tasks.next()).await,
                _ => tasks.next().await,
            };
            match event {
                Some(Event::Called(caller, head, room)) => {
                    let answer = self.answer(caller.clone(), head);
                    let mut call = Box::pin(answer.map(move |_| {
                        // If the link has failed, the next receive says so.
                        drop(room);
                        Event::Answered
                    }));
                    if poll_once(&mut call).await.is_none() {
                        tasks.push(call);
                    }
                    // What the call woke goes before the next wait, which starts by spinning.
                    yield_now().await;
                    tasks.push(listen(caller));
                }
                Some(Event::Answered) => {}
                Some(Event::Departed | Event::Arrived(None)) => busy -= 1,
                Some(Event::Arrived(Some(caller))) => tasks.push(listen(caller)),
                Some(Event::Asked(false)) => is_open = false,
                Some(Event::Asked(true)) => {
                    busy += 1;
                    tasks.push(entrance.grow().map(Event::Grown).boxed());
                }
                Some(Event::Grown(Ok(grown))) => {
                    for (grown, rank) in grown
                        .iter()
                        .flat_map(|it| it.newcomers().map(move |rank| (it, rank)))
                    {
                        busy += 1;
                        tasks.push(self.admit(grown.clone(), rank).map(Event::Arrived).boxed());
                    }
                    busy -= 1;
                    tasks.push(wait_for_newcomers());
                }
                Some(Event::Grown(Err(error))) => {
                    warn!("no more clients can join: {}", error.message());
                    (busy, is_open) = (busy - 1, false);
                }
                None => break,
            }
        }
        if is_open {
            entrance.close().await;
        }
        Ok(())
    }

    /// On server 0, with no client left: the `next` event, unless there is none to wait for.
    async fn wait_for_replacement(
        &self,
        next: impl Future<Output = Option<Event>>,
    ) -> Option<Event> {
        if !lock(&self.clients).awaits_any() {
            return None;
        }
        let timeout = self.member.global().timeout();
        clock::within(timeout, next).await.unwrap_or_else(|| {
            warn!("no replacement has come within {}", text::seconds(timeout));
            None
        })
    }

    async fn admit(&self, grown: Gang, newcomer: usize) -> Option<Arc<Caller>> {
        let (pair, wish) = joining::receive(grown, newcomer).await?;
        let admitted = self.give_rank(&pair, wish).await;
        let place = admitted.as_ref().map_err(Error::clone).map(|caller| Place {
            rank: caller.rank,
            clients: lock(&self.clients).len(),
            timeout: self.member.global().timeout(),
        });
        let name = self.member.context().name();
        match &place {
            Ok(place) => info!("{name}: client {} has joined", place.rank),
            Err(error) => warn!("{name}: a newcomer is refused: {}", error.message()),
        }
        joining::answer(&pair, &place).await;
        admitted.ok()
    }

    async fn give_rank(&self, pair: &Gang, wish: Option<usize>) -> Result<Arc<Caller>> {
        let (began, is_first) = (clock::now(), self.member.context().rank() == 0);
        // The rank's last holder may be dead or frozen, and not yet known to be.
        let caller = loop {
            let (rank, count) = {
                let mut clients = lock(&self.clients);
                let rank = wish.unwrap_or_else(|| clients.spare_rank());
                if clients.is_free(rank) && (rank <= clients.len() || !is_first) {
                    break clients.insert(rank, pair.clone());
                }
                (rank, clients.len())
            };
            if clock::since(began) >= joining::patience(pair) {
                let why = match rank < count {
                    true => format!("client {rank} is still running"),
                    false => format!("there are {count} clients, so none can be client {rank}"),
                };
                let message =
                    format!("{why}: start a newcomer with no RANK, to give it a free one");
                return Err(Error::new(ErrorKind::Rendezvous, "connect", message));
            }
            clock::sleep(clock::TICK).await;
        };
        for hook in &self.on_arrival {
            let refuse = |_: &Error| _ = lock(&self.clients).depart(caller.rank, false);
            hook(caller.rank).await.inspect_err(refuse)?;
        }
        Ok(caller)
    }

    fn peer<'a>(&self, caller: &'a Caller) -> RolePeer<'a> {
        RolePeer {
            gang: &caller.gang,
            rank_in_gang: CLIENT_END,
            role: Role::Client,
            rank: caller.rank,
            servers: self.member.context().servers(),
        }
    }

    async fn listen(&self, caller: Arc<Caller>) -> Event {
        let (room, peer) = (caller.room.acquire_arc().await, self.peer(&caller));
        let (has_failed, failure) = match peer.recv_head(REQUEST_TAG).await {
            Ok(head) if head.id == CLOSE_ID => (!head.is_empty(), None),
            Ok(head) => return Event::Called(caller, head, room),
            Err(error) => (true, Some(error).filter(|it| it.kind() != ErrorKind::Left)),
        };
        if let Some(error) = &failure {
            warn!("{}: {}", self.member.context().name(), error.message());
            peer.gang.abort(error.message());
        }
        let is_awaited = lock(&self.clients).depart(peer.rank, has_failed);
        for hook in &self.on_departure {
            hook(peer.rank, failure.as_ref(), is_awaited);
        }
        let _ = peer.gang.close().await;
        Event::Departed
    }

    async fn answer(&self, caller: Arc<Caller>, head: Head) -> Result<()> {
        let (peer, call) = (self.peer(&caller), head.id);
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
