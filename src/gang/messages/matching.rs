//! Pairs messages with receives: for each source and tag, both in the order of their calls.

use super::frame::Label;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

pub(super) struct Envelope {
    pub source: usize,
    pub label: Label,
    pub body: Body,
}

pub(super) enum Body {
    Eager(Vec<u8>),
    /// The sender's id for it.
    Announced(u64),
}

#[derive(Default)]
pub(super) struct Matching {
    /// By tag: the receives that wait, with the source that each wants.
    posted: HashMap<u64, VecDeque<(u64, Option<usize>)>>,
    /// By tag: the messages that wait.
    unexpected: HashMap<u64, VecDeque<Envelope>>,
    /// By receive: its message, until it is next polled.
    matched: HashMap<u64, Envelope>,
}

/// Removes the first item under `tag` that `fits`.
fn take<T>(
    queues: &mut HashMap<u64, VecDeque<T>>,
    tag: u64,
    fits: impl Fn(&T) -> bool,
) -> Option<T> {
    let Entry::Occupied(mut queue) = queues.entry(tag) else {
        return None;
    };
    let index = queue.get().iter().position(fits)?;
    let item = queue.get_mut().remove(index);
    if queue.get().is_empty() {
        queue.remove();
    }
    item
}

impl Matching {
    pub fn post(&mut self, receive: u64, from: Option<usize>, tag: u64) {
        let fits = |envelope: &Envelope| from.is_none_or(|from| from == envelope.source);
        match take(&mut self.unexpected, tag, fits) {
            Some(envelope) => drop(self.matched.insert(receive, envelope)),
            None => self
                .posted
                .entry(tag)
                .or_default()
                .push_back((receive, from)),
        }
    }

    pub fn arrive(&mut self, envelope: Envelope) {
        self.place(envelope, VecDeque::push_back);
    }

    /// Gives back a message that was matched but not received.
    pub fn restore(&mut self, envelope: Envelope) {
        self.place(envelope, VecDeque::push_front);
    }

    fn place(&mut self, envelope: Envelope, push: fn(&mut VecDeque<Envelope>, Envelope)) {
        let (tag, source) = (envelope.label.tag, envelope.source);
        match take(&mut self.posted, tag, |(_, from)| {
            from.is_none_or(|from| from == source)
        }) {
            Some((receive, _)) => drop(self.matched.insert(receive, envelope)),
            None => push(self.unexpected.entry(tag).or_default(), envelope),
        }
    }

    pub fn take_match(&mut self, receive: u64) -> Option<Envelope> {
        self.matched.remove(&receive)
    }

    /// Forgets a receive, and loses no message.
    pub fn withdraw(&mut self, receive: u64, tag: u64) {
        match self.take_match(receive) {
            Some(envelope) => self.restore(envelope),
            None => drop(take(&mut self.posted, tag, |&(posted, _)| {
                posted == receive
            })),
        }
    }
}
