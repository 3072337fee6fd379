//! Tagged messages between two members.
//!
//! The [`MessageEngine`] is the protocol. It reads no clock and never waits, so it can be simulated.
//! [`Messages`] runs it for a gang: a call's future moves its own bytes, and wakes only the calls
//! that this helps. The progress thread serves the links that no call is looking at.

mod background;
mod channel;
mod engine;
mod exchanging;
mod frame;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod in_place;
mod loopback;
mod matching;
mod outbox;
mod receipt;
mod receiving;
mod request;
mod sending;
#[cfg(test)]
mod simulation;
mod sleepers;

pub use exchanging::Exchanging;
pub(crate) use frame::ElementType;
pub use receipt::Receipt;
pub use receiving::{Received, Receiving, ReceivingVec};
pub use sending::Sending;
#[cfg(feature = "params")]
pub(crate) use sending::Source;

use crate::engine::Trace;
use crate::health::GangHealth;
use crate::link::{Capabilities, Claim, Lane, LinkTable, Port, drain::lock_briefly};
use crate::logging::warn;
use crate::runtime::Waiter;
use crate::sys::lock;
use engine::{LinkSource, MessageEngine};
use loopback::Loopback;
use sleepers::Sleepers;
use smol::Task;
use std::sync::{Arc, Mutex};

/// A message of up to this many bytes is sent without waiting for its receive, for as long as the
/// receiver holds less than 128 KiB, in fewer than 65,536 messages, from this rank.
pub const MAX_EAGER_BYTES: usize = 32 << 10;

/// A gang's messages.
pub(crate) struct Messages {
    health: GangHealth,
    links: Arc<LinkTable>,
    trace: Option<Trace>,
    is_fake: bool,
    state: Mutex<State>,
    sleepers: Arc<Sleepers>,
}

struct State {
    engine: MessageEngine<Arc<LinkTable>>,
    waiter: Waiter,
    /// Counts the calls that have begun to spin.
    spinners: u64,
    background: Option<Task<()>>,
    /// Starts `background` when a peer opens a link.
    starter: Option<Task<()>>,
}

impl Messages {
    pub fn new(
        health: GangHealth,
        links: Arc<LinkTable>,
        is_fake: bool,
        trace: Option<Trace>,
    ) -> Arc<Self> {
        let messages = Arc::new(Self {
            state: Mutex::new(State {
                engine: MessageEngine::new(links.clone()),
                waiter: Waiter::new(health.members.is_crowded()),
                spinners: 0,
                background: None,
                starter: None,
            }),
            sleepers: Arc::default(),
            health,
            links,
            trace,
            is_fake,
        });
        if messages.health.has_peers() {
            let sleepers = Arc::downgrade(&messages.sleepers);
            let waits = move || sleepers.upgrade().map_or(Vec::new(), |each| each.peers());
            messages.health.recorder.watch_messages(Box::new(waits));
            lock(&messages.state).starter = Some(background::start_with_first_link(&messages));
        }
        messages
    }

    /// Takes in what has arrived, since a peer may be leaving too, and visits each open link.
    pub fn visit_ports(&self, visit: &mut dyn FnMut(usize, &mut Port)) {
        let Some(mut state) = lock_briefly(&self.state) else {
            return;
        };
        state.engine.pump_idle_links();
        self.wake_ready(&mut state);
        for channel in state.engine.channels(None) {
            channel
                .port
                .iter_mut()
                .for_each(|port| visit(channel.peer, port));
        }
    }

    /// Their sends have returned `Ok`, so this is the only word of them.
    pub fn warn_of_unreceived(&self) {
        if let Some((count, source, tag)) = lock(&self.state).engine.unmatched() {
            warn!(
                "rank {} leaves without receiving {count} of its messages, such as one from rank {source} with tag {tag}",
                self.health.members.rank
            );
        }
    }

    pub fn close_links(&self) {
        lock(&self.state).engine.close_links();
    }

    /// Wakes the calls that the engine's last steps have helped.
    fn wake_ready(&self, state: &mut State) {
        state.engine.drain_ready(|call| self.sleepers.wake(call));
    }
}

impl LinkSource for Arc<LinkTable> {
    fn claim(&mut self, peer: usize) -> Claim {
        if peer != self.members.rank {
            return LinkTable::claim(self, Lane::Messages, peer);
        }
        let port = Loopback::new().map(|link| Port::new(Box::new(link), Capabilities::default()));
        port.map_or(Claim::Failed, Claim::Opened)
    }

    fn table(&self) -> Option<Arc<LinkTable>> {
        Some(self.clone())
    }

    fn take_unclaimed(&mut self) -> Vec<usize> {
        LinkTable::take_unclaimed(self)
    }
}
