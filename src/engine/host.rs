//! Runs calls on the host's segment: core's [`Exchange`], over real memory and with the gang's
//! way of waiting.

#![allow(unsafe_code)]

use super::waiting::Waiting;
use crate::link::LinkTable;
use crate::link::shared::{self, HostRanks, PeerMemory, Segment, View, arena, fits};
use crate::sys::limits::Limit;
use futures::future::{BoxFuture, FutureExt};
use rallier_core::host::board::DOORBELL;
use rallier_core::host::{
    At, Board, Buffers, Exchange, HostCall, HostMemory, LEAST_BYTES, Merge, Offer, Wait, copy_raw,
};
use rallier_core::{Error, LinkError, Stores};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

/// This rank's side of its host's segment, which it joins at the first call that needs it.
pub(super) struct Host {
    ranks: HostRanks,
    joining: Option<BoxFuture<'static, io::Result<Segment>>>,
    segment: Option<Arc<Segment>>,
    /// How many ranks are known to have joined, as far as this one must wait for them.
    joined: usize,
    exchange: Exchange,
    state: State,
}

#[derive(Default)]
struct State {
    peers: Vec<PeerMemory>,
    stores: Stores,
    into: Pointers<*mut u8>,
    from: Pointers<*const u8>,
    /// The rank in the gang whose memory could not be had, and why.
    failure: Option<(usize, io::Error)>,
}

/// Room for one merge's pointers, so that it allocates nothing.
#[derive(Default)]
struct Pointers<T>(Vec<T>);

// SAFETY: the pointers are used only within the call that has just made them.
unsafe impl<T> Send for Pointers<T> {}

impl Host {
    pub fn new(ranks: HostRanks) -> Self {
        let peers = ranks.ranks.iter().map(|_| PeerMemory::default()).collect();
        Self {
            // Only the first must stay until all have the segment from it.
            joined: if ranks.own == 0 { 0 } else { usize::MAX },
            ranks,
            joining: None,
            segment: None,
            exchange: Exchange::default(),
            state: State {
                peers,
                ..State::default()
            },
        }
    }

    /// The running call will go no further. Takes back what it has lent, and lets go of the peers'
    /// memory, which would otherwise outlive those that have died.
    pub fn abandon(&mut self) {
        if let Some(segment) = &self.segment {
            self.exchange.abandon(&segment.view());
            arena::withdraw(segment);
        }
        self.state.peers.fill_with(PeerMemory::default);
    }

    /// Why the memory of the gang's rank `peer` could not be had, if that is so.
    pub fn failure(&self, peer: usize) -> Option<&io::Error> {
        let (rank, error) = self.state.failure.as_ref()?;
        (*rank == peer).then_some(error)
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.ranks.ranks.len()
    }

    /// See [`Exchange::try_short`].
    #[inline(always)]
    pub fn try_short(
        &mut self,
        call: &mut HostCall<'_>,
        table: &Arc<LinkTable>,
        waiting: &mut Waiting,
    ) -> bool {
        let Some((exchange, mut memory)) = self.memory(table, waiting) else {
            return false;
        };
        exchange.try_short(
            &mut memory,
            call,
            #[inline(always)]
            |memory, wait, moved| spin(memory.segment, memory.waiting, wait, moved),
        )
    }

    #[inline(always)]
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        call: &mut HostCall<'_>,
        table: &Arc<LinkTable>,
        waiting: &mut Waiting,
    ) -> Poll<Result<(), Error>> {
        loop {
            if let Some((exchange, mut memory)) = self.memory(table, waiting) {
                return exchange.poll(&mut memory, call, cx);
            }
            ready!(self.poll_start(cx, table, waiting))?;
        }
    }

    /// None until all have joined.
    #[inline(always)]
    fn memory<'a>(
        &'a mut self,
        table: &'a Arc<LinkTable>,
        waiting: &'a mut Waiting,
    ) -> Option<(&'a mut Exchange, Memory<'a>)> {
        let segment = self.segment.as_ref()?;
        let memory = Memory {
            segment,
            view: segment.view(),
            host: &self.ranks,
            state: &mut self.state,
            table,
            waiting,
        };
        (self.joined >= memory.size()).then_some((&mut self.exchange, memory))
    }

    /// Joins the segment, or waits for the next rank that has yet to.
    #[cold]
    fn poll_start(
        &mut self,
        cx: &mut Context<'_>,
        table: &Arc<LinkTable>,
        waiting: &mut Waiting,
    ) -> Poll<Result<(), Error>> {
        let Some(segment) = &self.segment else {
            self.segment = Some(Arc::new(ready!(self.poll_join(cx, table, waiting))?));
            return Poll::Ready(Ok(()));
        };
        let (peer, rank) = (self.joined, self.ranks.ranks[self.joined]);
        let wait = Wait {
            peer,
            word: DOORBELL,
            least: 1,
        };
        if wait.is_over(&segment.view()) {
            self.joined += 1;
            waiting.reset();
            return Poll::Ready(Ok(()));
        }
        poll_wait(segment, waiting, cx, wait, rank, false).map_err(|cause| Error::link(rank, cause))
    }

    #[cold]
    fn poll_join(
        &mut self,
        cx: &mut Context<'_>,
        table: &Arc<LinkTable>,
        waiting: &mut Waiting,
    ) -> Poll<Result<Segment, Error>> {
        let first = self.ranks.ranks[0];
        let joining = self.joining.get_or_insert_with(|| {
            waiting.reset();
            shared::join(table.clone(), self.ranks.clone()).boxed()
        });
        let joined = ready!(
            self.state
                .poll_io(cx, first, waiting, |_, cx| joining.poll_unpin(cx))
        );
        self.joining = None;
        Poll::Ready(joined.map_err(|cause| Error::link(first, cause)))
    }
}

impl State {
    /// Polls something that needs the control thread of the gang's rank `peer`.
    #[inline]
    fn poll_io<T>(
        &mut self,
        cx: &mut Context<'_>,
        peer: usize,
        waiting: &mut Waiting,
        mut poll: impl FnMut(&mut Self, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<Result<T, LinkError>> {
        loop {
            if let Poll::Ready(outcome) = poll(self, cx) {
                return Poll::Ready(outcome.map_err(|error| {
                    let cause = error
                        .raw_os_error()
                        .map_or(LinkError::Closed, LinkError::Failed);
                    if let Some(limit) = Limit::behind(&error) {
                        waiting.health.reach_limit(limit);
                    }
                    self.failure = Some((peer, error));
                    cause
                }));
            }
            waiting.arm(cx);
            ready!(waiting.sleep(Some(peer)))?;
        }
    }
}

struct Memory<'a> {
    segment: &'a Arc<Segment>,
    view: View<'a>,
    host: &'a HostRanks,
    state: &'a mut State,
    table: &'a Arc<LinkTable>,
    waiting: &'a mut Waiting,
}

/// A call's buffers, through one pointer each, since a merge reads and writes the same bytes.
#[derive(Clone, Copy)]
struct Raw {
    output: *mut [u8],
    input: *const [u8],
}

impl Raw {
    #[inline]
    fn new(buffers: &mut Buffers<'_>) -> Self {
        Self {
            output: buffers.output,
            input: buffers.input.unwrap_or_default(),
        }
    }

    /// Where the `len` bytes at `at` start. It panics unless they are all there.
    #[inline(always)]
    fn find(&self, segment: View<'_>, peers: &[PeerMemory], at: At, len: usize) -> *mut u8 {
        let (buffer, at) = match at {
            At::Peer(peer, at) => return peers[peer].at(at, len),
            At::Slot(rank, at) => return segment.slots(rank, at, len),
            At::Header(rank, slot, at) => return segment.header(rank, slot, at, len),
            At::Output(at) => (self.output, at),
            At::Input(at) => (self.input.cast_mut(), at),
        };
        assert!(fits(at, len, buffer.len()));
        buffer.cast::<u8>().wrapping_add(at)
    }
}

impl Board for Memory<'_> {
    #[inline]
    fn rank(&self) -> usize {
        self.view.rank()
    }

    #[inline]
    fn size(&self) -> usize {
        self.view.size()
    }

    #[inline]
    fn load(&self, rank: usize, word: usize, order: Ordering) -> u64 {
        self.view.load(rank, word, order)
    }

    #[inline]
    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.view.store(word, value, order);
    }

    #[inline(always)]
    fn load_all<const N: usize>(&self, rank: usize, word: usize) -> [u64; N] {
        self.view.load_all(rank, word)
    }

    #[inline(always)]
    fn store_all<const N: usize>(&self, word: usize, values: [u64; N]) {
        self.view.store_all(word, values);
    }

    #[inline]
    fn own(&self, word: usize) -> u64 {
        self.view.own(word)
    }

    fn take(&self, word: usize) -> u64 {
        self.view.take(word)
    }

    fn fetch_or(&self, rank: usize, word: usize, bits: u64) {
        self.view.fetch_or(rank, word, bits);
    }

    #[inline]
    fn fence(&self, order: Ordering) {
        self.view.fence(order);
    }

    fn wake(&self, peer: usize) {
        self.view.wake(peer);
    }

    #[inline(always)]
    fn wake_sleepers(&self) {
        self.view.wake_sleepers();
    }
}

impl HostMemory for Memory<'_> {
    #[inline]
    fn slot_bytes(&self) -> usize {
        Segment::SLOT_BYTES
    }

    #[inline]
    fn short_bytes(&self) -> usize {
        LEAST_BYTES
    }

    #[inline]
    fn least_offered_block(&self) -> usize {
        16 << 10
    }

    #[inline]
    fn gang_rank(&self, peer: usize) -> usize {
        self.host.ranks[peer]
    }

    #[inline]
    fn offer(&mut self, bytes: &[u8], loan: Option<u64>) -> Option<Offer> {
        arena::offer(bytes, loan.map(|number| (self.segment, number)))
    }

    #[inline]
    fn end_loan(&mut self) {
        arena::end_loan(self.segment);
    }

    #[inline]
    fn poll_map(
        &mut self,
        cx: &mut Context<'_>,
        peer: usize,
        offer: &Offer,
    ) -> Poll<Result<(), LinkError>> {
        let (table, rank) = (&**self.table, self.host.ranks[peer]);
        self.state.poll_io(cx, rank, self.waiting, |state, cx| {
            state.peers[peer].poll_map(cx, (table, rank), offer.position, offer.range.len())
        })
    }

    #[inline(always)]
    fn prefetch(&self, pass: u64, staged: Option<(At, usize)>) {
        self.view.prefetch(pass, staged);
    }

    #[inline(always)]
    fn copy(&mut self, buffers: &mut Buffers<'_>, into: At, from: At, len: usize, streamed: bool) {
        let (raw, is_staging) = (Raw::new(buffers), matches!(into, At::Slot(..)));
        let into = raw.find(self.view, &self.state.peers, into, len);
        let from = raw.find(self.view, &self.state.peers, from, len);
        // SAFETY: both ranges were checked, and an exchange writes no input and makes no copy that
        // overlaps. What it stages is its own buffer, into a slot that no peer is using.
        unsafe {
            match is_staging {
                true => self.state.stores.copy(
                    std::slice::from_raw_parts_mut(into, len),
                    std::slice::from_raw_parts(from, len),
                ),
                false => copy_raw(into, from, len, streamed),
            }
        }
    }

    #[inline(always)]
    fn merge(
        &mut self,
        buffers: &mut Buffers<'_>,
        merge: Merge,
        into: &[At],
        from: &[At],
        len: usize,
    ) {
        let (raw, state) = (Raw::new(buffers), &mut *self.state);
        let (segment, peers) = (self.view, &state.peers[..]);
        let (pair, two);
        // Between two ranks, filling the lists would take a twentieth of a call of 32 KiB.
        let (into, from): (&[_], &[_]) =
            if let (&[a @ b] | &[a, b], &[first, second]) = (into, from) {
                pair = [
                    raw.find(segment, peers, a, len),
                    raw.find(segment, peers, b, len),
                ];
                let first = raw.find(segment, peers, first, len).cast_const();
                two = [first, raw.find(segment, peers, second, len)];
                (&pair[..into.len()], &two)
            } else {
                let find = move |&at: &At| raw.find(segment, peers, at, len);
                state.into.0.clear();
                state.into.0.extend(into.iter().map(find));
                state.from.0.clear();
                (state.from.0).extend(from.iter().map(move |at| find(at).cast_const()));
                (&state.into.0, &state.from.0)
            };
        // SAFETY: every range was checked. Each is the same slice of another buffer or slot, or
        // the very same bytes.
        unsafe { merge.run(into, from, len) }
    }

    #[inline(always)]
    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        wait: Wait,
        moved: bool,
    ) -> Poll<Result<(), LinkError>> {
        let rank = self.host.ranks[wait.peer];
        poll_wait(self.segment, self.waiting, cx, wait, rank, moved)
    }
}

/// `rank` is that of the awaited peer in the gang.
#[inline]
fn poll_wait(
    segment: &Segment,
    waiting: &mut Waiting,
    cx: &mut Context<'_>,
    wait: Wait,
    rank: usize,
    moved: bool,
) -> Poll<Result<(), LinkError>> {
    match spin(segment, waiting, wait, moved) {
        true => Poll::Ready(Ok(())),
        false => poll_sleep(segment, waiting, cx, wait, rank),
    }
}

#[inline(always)]
fn spin(segment: &Segment, waiting: &mut Waiting, wait: Wait, moved: bool) -> bool {
    // A `Wait` would be passed by its address, which keeps the caller's state out of registers.
    #[inline(never)]
    fn spin(
        segment: &Segment,
        waiting: &mut Waiting,
        peer: usize,
        word: usize,
        least: u64,
    ) -> bool {
        let view = segment.view();
        (waiting.waiter).spin(|| Wait { peer, word, least }.is_over(&view))
    }
    if moved {
        waiting.reset();
    }
    spin(segment, waiting, wait.peer, wait.word, wait.least)
}

#[cold]
fn poll_sleep(
    segment: &Segment,
    waiting: &mut Waiting,
    cx: &mut Context<'_>,
    wait: Wait,
    rank: usize,
) -> Poll<Result<(), LinkError>> {
    if waiting.waiter.give_way(cx) {
        return Poll::Pending;
    }
    waiting.arm(cx);
    // No link closes here to show it. It is read first, since the peer may post and then leave.
    let has_left = waiting.health.failure.has_left(rank);
    match segment.listen(cx) && wait.may_sleep(&segment.view()) {
        true if has_left => Poll::Ready(Err(LinkError::Closed)),
        true => waiting.sleep(Some(rank)),
        false => Poll::Ready(Ok(())),
    }
}
