//! All of a gang's message links, and the waiting on them.

use super::channel::{Channel, Landing};
use super::loopback::Loopback;
use super::matching::Matching;
use crate::control::clock;
use crate::gang::waiting::Waiter;
use crate::job::{Claim, Lane, Membership, Port};
use rallier_core::LinkError;
use rallier_core::link::Directions;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

pub(in crate::gang) struct Mailroom {
    gang: Arc<Membership>,
    channels: BTreeMap<usize, Channel>,
    pub(super) matching: Matching,
    ids: u64,
    waiter: Waiter,
    /// The clock's tick at which every link was last served.
    swept: Duration,
    /// Wakes every future of the gang, since a link has room for one waker only.
    wake_all: Waker,
}

/// One peer, or all.
fn among(peer: Option<usize>) -> RangeInclusive<usize> {
    peer.map_or(0..=usize::MAX, |peer| peer..=peer)
}

impl Mailroom {
    pub fn new(gang: Arc<Membership>) -> Self {
        Self {
            channels: BTreeMap::new(),
            matching: Matching::default(),
            ids: 0,
            waiter: Waiter::new(&gang),
            swept: Duration::ZERO,
            wake_all: gang.wakers.clone().into(),
            gang,
        }
    }

    pub fn ports(&mut self) -> impl Iterator<Item = &mut Port> {
        self.channels
            .values_mut()
            .filter_map(|channel| channel.port.as_mut())
    }

    pub fn close_links(&mut self) {
        self.channels
            .values_mut()
            .for_each(|channel| channel.port = None);
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.ids += 1;
        self.ids
    }

    /// The channel to `peer`. Its link is opened if need be, but may not be there yet.
    pub(super) fn channel(&mut self, peer: usize) -> &mut Channel {
        let channel = self
            .channels
            .entry(peer)
            .or_insert_with(|| Channel::new(peer));
        if channel.port.is_none() && channel.ended.is_none() {
            let claim = match peer == self.gang.rank {
                true => Loopback::new().map_or(Claim::Failed, |link| {
                    Claim::Opened(Port::new(Box::new(link)))
                }),
                false => self.gang.claim(Lane::Messages, peer),
            };
            match claim {
                Claim::Opened(port) => {
                    channel.port = Some(port);
                    channel.in_memory = self.gang.backend(peer).is_none_or(|name| name == "shm");
                }
                Claim::Opening => {}
                Claim::Failed => channel.ended = Some(LinkError::Closed),
            }
        }
        channel
    }

    /// Moves what can be moved with `peer`, or with everybody who has opened a link.
    pub(super) fn pump(&mut self, peer: Option<usize>, mut landing: Option<&mut Landing<'_>>) {
        for opened in peer
            .map_or_else(|| self.gang.take_unclaimed(), |_| Vec::new())
            .into_iter()
            .chain(peer)
        {
            self.channel(opened);
        }
        for channel in self
            .channels
            .range_mut(among(peer))
            .map(|(_, channel)| channel)
        {
            channel.pump(&mut self.matching, landing.as_deref_mut());
        }
    }

    /// Once in each tick, serves the links on which nobody waits, so that their senders go on.
    pub fn sweep(&mut self) {
        let now = clock::now();
        if std::mem::replace(&mut self.swept, now) != now {
            let before = self.activity(None);
            self.pump(None, None);
            if self.activity(None) != before {
                self.stir();
            }
        }
    }

    pub(super) fn activity(&self, peer: Option<usize>) -> u64 {
        self.channels
            .range(among(peer))
            .map(|(_, channel)| channel.activity())
            .sum()
    }

    /// Something has moved, which may be what another future waits for.
    pub(super) fn stir(&mut self) {
        self.waiter.reset();
        self.gang.wakers.wake_all();
    }

    /// True if the task will be polled again without sleeping.
    pub(super) fn give_way(&mut self, cx: &mut Context<'_>) -> bool {
        self.waiter.give_way(cx)
    }

    /// Has the gang's sleepers woken when the links to `peer`, or all links, can move. False if
    /// they can already.
    pub(super) fn sleep(&mut self, peer: Option<usize>) -> bool {
        let mut asleep = true;
        for (_, channel) in self.channels.range_mut(among(peer)) {
            let wanted = Directions {
                send: channel.outbox.is_waiting(),
                recv: true,
            };
            if let (Some(port), None) = (&mut channel.port, channel.ended)
                && !port.sleep(wanted, &self.wake_all)
            {
                // Whoever wanted room asks again, if it is still being polled.
                channel.outbox.wants_room = false;
                asleep = false;
            }
        }
        asleep
    }

    /// Whether nothing more can come from `peer`.
    pub(super) fn is_drained(&self, peer: usize) -> bool {
        match self.channels.get(&peer) {
            Some(channel) if channel.port.is_some() || channel.ended.is_some() => {
                channel.ended.is_some()
            }
            _ => self.gang.has_left(peer) && !self.gang.has_incoming(peer),
        }
    }
}
