//! The message protocol with every peer. It is given the time, and never waits.

use super::channel::{Channel, Destination, MAX_ANNOUNCED, Payload};
use super::frame::{ElementType, MessageInfo};
use super::matching::{Body, Envelope, Matching, PostedRecv};
use super::{MAX_EAGER_BYTES, Received};
use crate::error::invalid;
use crate::link::{Claim, LinkTable};
use crate::runtime::clock;
use crate::{Error, Pod, Result};
use rallier_core::LinkError;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// Where the engine gets its links.
pub(super) trait LinkSource {
    /// Takes the link to `peer`, and starts to open it if need be.
    fn claim(&mut self, peer: usize) -> Claim;

    /// The peers whose links have opened since the last call.
    fn take_unclaimed(&mut self) -> Vec<usize>;

    /// Through which the peers' shared buffers are reached, if they can be.
    fn table(&self) -> Option<Arc<LinkTable>> {
        None
    }
}

/// Where a receive puts its message.
pub(super) trait RecvBuffer {
    /// Room for a message of this many bytes, which the receive has said that it can take.
    fn room_for(&mut self, bytes: usize) -> &mut [u8];

    /// The same, for the announced message `id`.
    fn destination(&mut self, id: u64, bytes: usize) -> Destination<'_> {
        let (buffer, store) = (self.room_for(bytes), None);
        Destination { id, buffer, store }
    }
}

impl RecvBuffer for [u8] {
    fn room_for(&mut self, bytes: usize) -> &mut [u8] {
        &mut self[..bytes]
    }
}

/// It takes the message's length.
impl<T: Pod> RecvBuffer for Vec<T> {
    fn room_for(&mut self, bytes: usize) -> &mut [u8] {
        let len = bytes.div_ceil(size_of::<T>());
        if self.len() != len {
            *self = vec![T::zeroed(); len];
        }
        &mut bytemuck::cast_slice_mut(self)[..bytes]
    }
}

/// Who can go on, and should be polled.
pub(super) enum Ready {
    Call(u64),
    All,
}

pub(super) struct MessageEngine<L> {
    links: L,
    channels: BTreeMap<usize, Channel>,
    matching: Matching,
    ids: u64,
}

/// What a send and a receive have in common.
pub(super) struct Progress {
    /// Ids rise in the order of the calls.
    pub id: u64,
    /// None for a receive from any rank, until it has matched.
    pub peer: Option<usize>,
    /// When it last got anywhere, once it has had to wait.
    pub idle_since: Option<Duration>,
    /// The bytes that its link had moved then.
    seen: u64,
}

pub(super) enum SendStage {
    /// It was announced, and this many bytes have gone.
    Announced(usize),
    /// It is done when the link has taken this much.
    Posted(u64),
}

pub(super) struct RecvState {
    pub posted: PostedRecv,
    /// The announced message that is arriving.
    pub incoming: Option<Incoming>,
    /// The place of its message among the arrivals, once it has taken one.
    pub arrival: u64,
    /// The caller's type, for an error to name.
    pub type_name: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub(super) struct Incoming {
    source: usize,
    /// The sender's id for it.
    id: u64,
    bytes: usize,
    received: usize,
}

impl Progress {
    /// How long it has got nowhere.
    pub fn idle(&self, now: Duration) -> Duration {
        clock::between(self.idle_since.unwrap_or(now), now)
    }

    /// `moved` counts the bytes of a link on which its own are next in line, or behind others.
    fn note(&mut self, moved: Option<u64>, now: Duration) {
        let advanced = moved.is_some_and(|moved| std::mem::replace(&mut self.seen, moved) != moved);
        if advanced || self.idle_since.is_none() {
            self.idle_since = Some(now);
        }
    }
}

impl<L: LinkSource> MessageEngine<L> {
    pub fn new(links: L) -> Self {
        Self {
            links,
            channels: BTreeMap::new(),
            matching: Matching::default(),
            ids: 0,
        }
    }

    /// Sends a message or announces it, which gives it its place in the order.
    pub fn begin_send(
        &mut self,
        to: usize,
        info: MessageInfo,
        payload: Payload<'_>,
    ) -> Result<(Progress, SendStage)> {
        if !self.channel(to).has_credit_for(payload.bytes.len()) {
            self.pump(Some(to), None);
        }
        let (progress, channel) = (self.next_call(Some(to)), self.channel(to));
        if channel.announced() >= MAX_ANNOUNCED {
            let message =
                format!("{MAX_ANNOUNCED} sends to rank {to} are in flight: await some first");
            return Err(invalid("send", message));
        }
        let stage = match channel.begin_send(progress.id, info, payload) {
            true => SendStage::Posted(channel.outbox.notify_when_flushed(progress.id)),
            false => SendStage::Announced(0),
        };
        self.report(to);
        Ok((progress, stage))
    }

    /// Moves a send on. True once the link has all of it.
    pub fn advance_send(
        &mut self,
        progress: &mut Progress,
        (to, stage, payload): (usize, &mut SendStage, Payload<'_>),
        now: Duration,
    ) -> bool {
        if self.is_sent(to, stage) {
            return true;
        }
        self.channel(to);
        self.pump_open(Some(to), None);
        let channel = self.channel(to);
        let before = channel.outbox.sent;
        if let SendStage::Announced(sent) = stage
            && channel.continue_send(progress.id, payload, sent)
        {
            *stage = SendStage::Posted(channel.outbox.notify_when_flushed(progress.id));
        }
        let is_due = matches!(stage, SendStage::Posted(_))
            || channel.outbox.sent != before
            || channel.is_blocked(progress.id);
        progress.note(is_due.then_some(channel.outbox.sent), now);
        self.report(to);
        self.is_sent(to, stage)
    }

    pub fn is_sent(&mut self, to: usize, stage: &SendStage) -> bool {
        matches!(*stage, SendStage::Posted(end) if self.channel(to).outbox.flushed >= end)
    }

    /// Gives a receive its place in the order.
    pub fn post_recv(
        &mut self,
        from: Option<usize>,
        tag: u64,
        (element, room): (ElementType, usize),
    ) -> (Progress, RecvState) {
        let progress = self.next_call(from);
        let posted = PostedRecv {
            id: progress.id,
            from,
            tag,
            element,
            room,
        };
        self.matching.post(posted);
        (
            progress,
            RecvState {
                posted,
                incoming: None,
                arrival: 0,
                type_name: None,
            },
        )
    }

    /// Moves a receive on, and returns its outcome once there is one.
    pub fn advance_recv(
        &mut self,
        progress: &mut Progress,
        (recv, buffer): (&mut RecvState, &mut (impl RecvBuffer + ?Sized)),
        now: Duration,
    ) -> Option<Result<Received>> {
        let (posted, element) = (recv.posted, recv.posted.element);
        let received = |source, bytes: usize| {
            let (tag, len) = (posted.tag, bytes / element.data_type.size());
            Some(Ok(Received { source, tag, len }))
        };
        let is_first = recv.incoming.is_none();
        if is_first {
            if self.matching.peek(posted).is_none() {
                self.pump(posted.from, None);
            }
            progress.note(None, now);
            let matched = self.matching.peek(posted);
            if let Some((source, info)) = self.matching.take_refusal(posted) {
                return Some(Err(refusal(posted, recv.type_name, source, info)));
            }
            let (source, info) = matched?;
            let bytes = info.bytes as usize;
            if let Some(id) = (self.matching.announced(posted)).filter(|_| bytes <= MAX_EAGER_BYTES)
            {
                self.pump(Some(source), None);
                let payload = self.channel(source).fetch_short(id, info.bytes, posted.id);
                self.report(source);
                progress.note(Some(self.channel(source).data_read), now);
                let payload = payload?;
                buffer.room_for(bytes).copy_from_slice(&payload);
                (recv.arrival, _) = self.matching.take(posted)?;
                return received(source, bytes);
            }
            let body;
            (recv.arrival, body) = self.matching.take(posted)?;
            match body {
                Body::Returned(payload) => {
                    buffer.room_for(bytes).copy_from_slice(&payload);
                    return received(source, bytes);
                }
                Body::Eager(payload) => {
                    buffer.room_for(bytes).copy_from_slice(&payload);
                    self.channel(source).repay(info);
                    self.report(source);
                    return received(source, bytes);
                }
                Body::Announced(id) => {
                    recv.incoming = Some(Incoming {
                        source,
                        id,
                        bytes,
                        received: 0,
                    })
                }
            }
            (progress.peer, progress.idle_since) = (Some(source), None);
        }
        let incoming = recv.incoming.as_mut()?;
        let Incoming {
            source, id, bytes, ..
        } = *incoming;
        let destination = &mut buffer.destination(id, bytes);
        if !is_first {
            self.pump(Some(source), Some(destination));
        }
        let channel = self.channel(source);
        incoming.received = channel.continue_receive(destination, is_first.then_some(posted.id));
        progress.note(Some(channel.data_read), now);
        self.report(source);
        (incoming.received == bytes).then(|| received(source, bytes))?
    }

    /// Forgets a receive that has taken nothing. Its message, if it had one, keeps its place.
    pub fn withdraw(&mut self, posted: PostedRecv) {
        self.matching.withdraw(posted);
    }

    /// Queues a message that a finished receive had taken, in its old place.
    pub fn give_back(&mut self, arrival: u64, envelope: Envelope) {
        self.matching.give_back(arrival, envelope);
        self.matching.settle();
    }

    /// Serves the links that no call has served since the last time. True if something moved.
    pub fn pump_idle_links(&mut self) -> bool {
        self.claim_opened();
        self.matching.settle();
        let before = self.activity(None);
        for channel in self.channels.values_mut() {
            if !std::mem::take(&mut channel.was_polled) {
                channel.pump(&mut self.matching, None);
                channel.offer_room(&mut self.matching.ready);
            }
        }
        self.activity(None) != before
    }

    /// Changes whenever something moves on the link to `peer`, or on any.
    pub fn activity(&self, peer: Option<usize>) -> u64 {
        let channels = self.channels.range(among(peer));
        channels.map(|(_, channel)| channel.activity()).sum()
    }

    /// Passes on who can go on, since the last call.
    pub fn drain_ready(&mut self, wake: impl FnMut(Ready)) {
        self.matching.ready.drain(..).for_each(wake);
    }

    /// The channels to `peer`, or all.
    pub fn channels(&mut self, peer: Option<usize>) -> impl Iterator<Item = &mut Channel> {
        self.channels
            .range_mut(among(peer))
            .map(|(_, channel)| channel)
    }

    /// The channel to `peer`. Its link is opened if need be, but may not be there yet.
    pub fn channel(&mut self, peer: usize) -> &mut Channel {
        let channel = self
            .channels
            .entry(peer)
            .or_insert_with(|| Channel::new(peer, self.links.table()));
        if channel.port.is_none() && channel.ended.is_none() {
            match self.links.claim(peer) {
                Claim::Opened(port) => channel.port = Some(port),
                Claim::Opening => {}
                Claim::Failed => channel.ended = Some(LinkError::Closed),
            }
        }
        channel
    }

    /// Takes in what has arrived, and tells of the messages that no receive has matched.
    pub fn unmatched(&mut self) -> Option<(usize, usize, u64)> {
        self.pump(None, None);
        self.matching.unmatched()
    }

    pub fn close_links(&mut self) {
        self.channels(None).for_each(Channel::close);
    }

    fn next_call(&mut self, peer: Option<usize>) -> Progress {
        self.ids += 1;
        Progress {
            id: self.ids,
            peer,
            idle_since: None,
            seen: 0,
        }
    }

    /// Notes the calls that writing to `peer` has helped.
    fn report(&mut self, peer: usize) {
        if let Some(channel) = self.channels.get_mut(&peer) {
            channel.report_sent(&mut self.matching.ready);
        }
    }

    fn claim_opened(&mut self) {
        for peer in self.links.take_unclaimed() {
            self.channel(peer);
        }
    }

    /// Moves what can be moved with `peer`, or with everybody who has opened a link.
    fn pump(&mut self, peer: Option<usize>, destination: Option<&mut Destination<'_>>) {
        match peer {
            Some(peer) => drop(self.channel(peer)),
            None => self.claim_opened(),
        }
        self.pump_open(peer, destination);
        for (_, channel) in self.channels.range_mut(among(peer)) {
            channel.offer_room(&mut self.matching.ready);
        }
    }

    fn pump_open(&mut self, peer: Option<usize>, mut destination: Option<&mut Destination<'_>>) {
        for (_, channel) in self.channels.range_mut(among(peer)) {
            channel.was_polled = true;
            channel.pump(&mut self.matching, destination.as_deref_mut());
        }
    }
}

/// One peer, or all.
fn among(peer: Option<usize>) -> std::ops::RangeInclusive<usize> {
    peer.map_or(0..=usize::MAX, |peer| peer..=peer)
}

fn refusal(recv: PostedRecv, type_name: Option<&str>, source: usize, info: MessageInfo) -> Error {
    let (ours, theirs, tag) = (recv.element.data_type, info.element.data_type, info.tag);
    let (sent, room) = (info.bytes / theirs.size() as u64, recv.room / ours.size());
    let problem = match recv.element.name == info.element.name {
        true => format!("is {sent} {theirs}, but the buffer is {room} {ours}"),
        false => {
            // Only a digest of a type's name travels.
            let held = match info.element.name {
                0 => theirs.name(),
                _ => "an object or elements whose type has another name",
            };
            let wanted = match recv.element.name {
                0 => ours.name(),
                _ => type_name.unwrap_or("an object or elements of a named type"),
            };
            format!("has another element type: the receive takes {wanted}, and it holds {held}")
        }
    };
    let message = format!(
        "the message from rank {source} with tag {tag} {problem}; it stays queued for a buffer that fits"
    );
    invalid("recv", message).blaming([source])
}
