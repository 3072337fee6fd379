//! Pairs messages with receives: for each source and tag, both in the order of their calls.

use super::engine::Ready;
use super::frame::{ElementType, MessageInfo};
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
    /// A receive has given it back. Its sender has its credit already.
    Returned(Vec<u8>),
}

/// A receive. Ids rise in the order of the calls.
#[derive(Clone, Copy)]
pub(super) struct PostedRecv {
    pub id: u64,
    pub from: Option<usize>,
    pub tag: u64,
    pub element: ElementType,
    /// The bytes of its buffer.
    pub room: usize,
}

/// A tag, a source, and a place in the order of receives or of arrivals.
type Key = (u64, usize, u64);

#[derive(Default)]
pub(super) struct Matching {
    posted: BTreeMap<Key, PostedRecv>,
    /// By receive: the message that did not fit it.
    refused: BTreeMap<u64, (usize, MessageInfo)>,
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
}

impl Matching {
    pub fn post(&mut self, recv: PostedRecv) {
        self.settle();
        let Some(key @ (_, source, arrival)) = self.oldest_message(recv) else {
            self.posted.insert(recv.key(), recv);
            return;
        };
        if self.accepts(recv, source, self.unexpected[&key].info)
            && let Some(envelope) = self.unexpected.remove(&key)
        {
            self.pair(recv, arrival, envelope);
        }
    }

    pub fn arrive(&mut self, envelope: Envelope) {
        self.settle();
        self.arrivals += 1;
        let (tag, source) = (envelope.info.tag, envelope.source);
        loop {
            let first = |source| {
                let mut waiting = self
                    .posted
                    .range((tag, source, 0)..=(tag, source, u64::MAX));
                waiting.next().map(|(_, &recv)| recv)
            };
            let waiting = first(source).into_iter().chain(first(ANY));
            let Some(recv) = waiting.min_by_key(|recv| recv.id) else {
                return self.queue(self.arrivals, envelope);
            };
            self.posted.remove(&recv.key());
            if self.accepts(recv, source, envelope.info) {
                return self.pair(recv, self.arrivals, envelope);
            }
        }
    }

    /// Refuses a receive at once if the message does not fit, so that the next one gets it
    /// whichever is polled first.
    fn accepts(&mut self, recv: PostedRecv, source: usize, info: MessageInfo) -> bool {
        let fits = recv.element == info.element && info.bytes <= recv.room as u64;
        if !fits {
            self.refused.insert(recv.id, (source, info));
            self.ready.push(Ready::Call(recv.id));
        }
        fits
    }

    /// The message that did not fit a receive, if there was one.
    pub fn take_refusal(&mut self, recv: PostedRecv) -> Option<(usize, MessageInfo)> {
        self.refused.remove(&recv.id)
    }

    /// The sender's id for the message that [`peek`](Self::peek) has just shown, if it was announced.
    pub fn announced(&self, recv: PostedRecv) -> Option<u64> {
        match self.matched.get(&(recv.tag, recv.id))?.2.body {
            Body::Announced(id) => Some(id),
            Body::Eager(_) | Body::Returned(_) => None,
        }
    }

    /// The source and info of the message that a receive would take now.
    pub fn peek(&mut self, recv: PostedRecv) -> Option<(usize, MessageInfo)> {
        self.settle();
        let (_, _, envelope) = self.matched.get(&(recv.tag, recv.id))?;
        Some((envelope.source, envelope.info))
    }

    /// Takes the message that [`peek`](Self::peek) has just shown, with its place among the arrivals.
    pub fn take(&mut self, recv: PostedRecv) -> Option<(u64, Body)> {
        let (_, arrival, envelope) = self.matched.remove(&(recv.tag, recv.id))?;
        Some((arrival, envelope.body))
    }

    /// Puts a message that a receive had back in its place.
    pub fn give_back(&mut self, arrival: u64, envelope: Envelope) {
        self.unsettled.insert(envelope.info.tag);
        self.queue(arrival, envelope);
    }

    /// How many messages no receive has matched, and the source and tag of one of them.
    pub fn unmatched(&self) -> Option<(usize, usize, u64)> {
        let (&(tag, source, _), _) = self.unexpected.first_key_value()?;
        Some((self.unexpected.len(), source, tag))
    }

    /// Forgets a receive. Its message, if it had one, keeps its place in the order.
    pub fn withdraw(&mut self, recv: PostedRecv) {
        self.refused.remove(&recv.id);
        self.posted.remove(&recv.key());
        if let Some((_, arrival, envelope)) = self.matched.remove(&(recv.tag, recv.id)) {
            self.give_back(arrival, envelope);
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
            let (all, any) = (
                (tag, 0, 0)..=(tag, ANY, u64::MAX),
                |_: &Key, _: &mut PostedRecv| true,
            );
            let mut receives: Vec<_> = self
                .posted
                .extract_if(all, any)
                .map(|(_, recv)| recv)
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
