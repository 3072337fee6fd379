//! Pairs messages with receives: for each source and tag, both in the order of their calls.

use super::engine::Ready;
use super::frame::MessageInfo;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;

/// Stands for the source of a receive from any rank.
const ANY: usize = usize::MAX;

pub(super) struct Envelope {
    pub source: usize,
    pub info: MessageInfo,
    pub body: Body,
}

pub(super) enum Body {
    Eager(Vec<u8>),
    /// The sender's id for it.
    Announced(u64),
}

/// A receive. Ids rise in the order of the calls.
#[derive(Clone, Copy)]
pub(super) struct PostedRecv {
    pub id: u64,
    pub from: Option<usize>,
    pub tag: u64,
}

/// A tag, a source, and a place in the order of receives or of arrivals.
type Key = (u64, usize, u64);

#[derive(Default)]
pub(super) struct Matching {
    posted: BTreeSet<Key>,
    unexpected: BTreeMap<Key, Envelope>,
    /// By tag and receive: its message and when that arrived, until the receive takes it.
    matched: BTreeMap<(u64, u64), (PostedRecv, u64, Envelope)>,
    /// The tags under which a receive has given its message back. Pairing them anew is put off,
    /// so that dropping many receives does it once.
    unsettled: BTreeSet<u64>,
    arrivals: u64,
    /// The calls that can go on, because of a match or of a frame.
    pub ready: Vec<Ready>,
}

impl PostedRecv {
    fn key(self) -> Key {
        (self.tag, self.from.unwrap_or(ANY), self.id)
    }

    fn of((tag, source, id): Key) -> Self {
        let from = (source != ANY).then_some(source);
        Self { id, from, tag }
    }
}

impl Matching {
    pub fn post(&mut self, recv: PostedRecv) {
        self.settle();
        let oldest = self.oldest_message(recv);
        match oldest.and_then(|key| self.unexpected.remove_entry(&key)) {
            Some(((_, _, arrival), envelope)) => self.pair(recv, arrival, envelope),
            None => drop(self.posted.insert(recv.key())),
        }
    }

    pub fn arrive(&mut self, envelope: Envelope) {
        self.settle();
        self.arrivals += 1;
        let (tag, source) = (envelope.info.tag, envelope.source);
        let first = |source| {
            let mut waiting = self
                .posted
                .range((tag, source, 0)..=(tag, source, u64::MAX));
            waiting.next().copied()
        };
        let fitting = first(source).into_iter().chain(first(ANY));
        match fitting.min_by_key(|&(_, _, id)| id) {
            Some(key) => {
                self.posted.remove(&key);
                self.pair(PostedRecv::of(key), self.arrivals, envelope);
            }
            None => self.queue(self.arrivals, envelope),
        }
    }

    /// The source and info of the message that a receive would take now.
    pub fn peek(&mut self, recv: PostedRecv) -> Option<(usize, MessageInfo)> {
        self.settle();
        let (_, _, envelope) = self.matched.get(&(recv.tag, recv.id))?;
        Some((envelope.source, envelope.info))
    }

    /// Takes the message that [`peek`](Self::peek) has just shown.
    pub fn take(&mut self, recv: PostedRecv) -> Option<Body> {
        let (_, _, envelope) = self.matched.remove(&(recv.tag, recv.id))?;
        Some(envelope.body)
    }

    /// How many messages no receive has matched, and the source and tag of one of them.
    pub fn unmatched(&self) -> Option<(usize, usize, u64)> {
        let (&(tag, source, _), _) = self.unexpected.first_key_value()?;
        Some((self.unexpected.len(), source, tag))
    }

    /// Forgets a receive. Its message, if it had one, keeps its place in the order.
    pub fn withdraw(&mut self, recv: PostedRecv) {
        self.posted.remove(&recv.key());
        if let Some((_, arrival, envelope)) = self.matched.remove(&(recv.tag, recv.id)) {
            self.queue(arrival, envelope);
            self.unsettled.insert(recv.tag);
        }
    }

    fn pair(&mut self, recv: PostedRecv, arrival: u64, envelope: Envelope) {
        self.ready.push(Ready::Call(recv.id));
        self.matched
            .insert((recv.tag, recv.id), (recv, arrival, envelope));
    }

    fn queue(&mut self, arrival: u64, envelope: Envelope) {
        let key = (envelope.info.tag, envelope.source, arrival);
        self.unexpected.insert(key, envelope);
    }

    fn oldest_message(&self, PostedRecv { from, tag, .. }: PostedRecv) -> Option<Key> {
        let first_between = |low, high| {
            let mut waiting = self.unexpected.range((tag, low, 0)..=(tag, high, u64::MAX));
            waiting.next().map(|(&key, _)| key)
        };
        if let Some(source) = from {
            return first_between(source, source);
        }
        let of_next_source = |&(_, source, _): &Key| first_between(source + 1, ANY);
        std::iter::successors(first_between(0, ANY), of_next_source)
            .min_by_key(|&(_, _, arrival)| arrival)
    }

    /// Pairs everything under the unsettled tags again, as if the withdrawn had never been made.
    pub fn settle(&mut self) {
        if self.unsettled.is_empty() {
            return;
        }
        for tag in mem::take(&mut self.unsettled) {
            let (all, any) = ((tag, 0, 0)..=(tag, ANY, u64::MAX), |_: &Key| true);
            let mut receives: Vec<_> = self
                .posted
                .extract_if(all, any)
                .map(PostedRecv::of)
                .collect();
            let all = (tag, 0)..=(tag, u64::MAX);
            let pairs: Vec<_> = self.matched.extract_if(all, |_, _| true).collect();
            for (_, (recv, arrival, envelope)) in pairs {
                receives.push(recv);
                self.queue(arrival, envelope);
            }
            receives.sort_unstable_by_key(|recv| recv.id);
            receives.into_iter().for_each(|recv| self.post(recv));
        }
    }
}
