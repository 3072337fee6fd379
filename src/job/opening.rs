//! Opens a gang's links, on first use. Either rank may dial; if both do, the lower one wins.

use super::notes::{Hello, Welcome};
use super::{Job, Membership, Port};
use crate::control::{self, lock};
use crate::logging::{debug, warn};
use crate::net::{DialError, Route, Stream};
use async_io::Timer;
use rallier_core::link::{Backend, LinkOptions, Reach};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// How long a backend may wait for its other end, in any one call on the socket.
const OPEN_LIMIT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// How often a dial that broke off is tried again before the next backend gets its turn.
const RETRIES: usize = 8;

/// Collectives and messages have separate links, so that neither blocks the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Lane {
    Collectives,
    Messages,
}

enum Slot {
    Dialling,
    Accepting,
    Ready(Port),
    Taken,
    Failed(String),
}

#[derive(Default)]
pub(super) struct Slots {
    slots: HashMap<(Lane, usize), Slot>,
    /// The message links that are ready, for a receive from any rank.
    unclaimed: Vec<usize>,
    backends: HashMap<usize, String>,
}

pub(crate) enum Claim {
    Opened(Port),
    /// The gang's sleepers are woken when that changes.
    Opening,
    /// [`Membership::opening_failure`] says why.
    Failed,
}

impl Membership {
    /// Takes the link to `peer`, once. The first call starts to open it.
    pub fn claim(self: &Arc<Self>, lane: Lane, peer: usize) -> Claim {
        let Some(job) = &self.job else {
            return Claim::Failed;
        };
        let mut slots = lock(&self.slots);
        let slot = slots.slots.entry((lane, peer)).or_insert_with(|| {
            let (gang, id) = (Arc::downgrade(self), self.id);
            let dialler = Dialler {
                job: job.clone(),
                gang,
                id,
                lane,
                peer,
                job_peer: self.members[peer],
            };
            control::spawn(dialler.run()).detach();
            Slot::Dialling
        });
        match std::mem::replace(slot, Slot::Taken) {
            Slot::Ready(port) => Claim::Opened(port),
            closed @ (Slot::Taken | Slot::Failed(_)) => {
                *slot = closed;
                Claim::Failed
            }
            opening => {
                *slot = opening;
                Claim::Opening
            }
        }
    }

    /// The peers whose message links have become ready since the last call.
    pub fn take_unclaimed(&self) -> Vec<usize> {
        std::mem::take(&mut lock(&self.slots).unclaimed)
    }

    /// Whether `peer` has opened a message link that has not been claimed.
    pub fn has_incoming(&self, peer: usize) -> bool {
        let slots = lock(&self.slots);
        matches!(
            slots.slots.get(&(Lane::Messages, peer)),
            Some(Slot::Accepting | Slot::Ready(_))
        )
    }

    /// Why the link to `peer` could not be opened, if it could not.
    pub fn opening_failure(&self, lane: Lane, peer: usize) -> Option<String> {
        match lock(&self.slots).slots.get(&(lane, peer)) {
            Some(Slot::Failed(reason)) => Some(reason.clone()),
            _ => None,
        }
    }

    /// The backend of the link to `peer`, or the one that would be tried first.
    pub fn backend(&self, peer: usize) -> Option<String> {
        let (job, job_peer) = (self.job.as_ref()?, *self.members.get(peer)?);
        let opened = lock(&self.slots).backends.get(&peer).cloned();
        let first = || Some(job.backends_for(job_peer).next()?.name().into());
        opened.or_else(first).filter(|_| peer != self.rank)
    }

    /// Closes the links that nobody has claimed.
    pub(super) fn close_slots(&self) {
        lock(&self.slots)
            .slots
            .values_mut()
            .for_each(|slot| *slot = Slot::Taken);
    }

    async fn open(
        &self,
        backend: Arc<dyn Backend>,
        stream: Stream,
        key: (Lane, usize),
        dialled: bool,
    ) -> io::Result<()> {
        let mut options = LinkOptions::default();
        (options.dialled, options.high_priority) = (dialled, self.high_priority);
        let (socket, name) = (stream.into_blocking(OPEN_LIMIT)?, backend.name().to_owned());
        let port = blocking::unblock(move || backend.open(socket, options).map(Port::new)).await?;
        let (lane, peer) = key;
        debug!(
            "rank {} opened a {name} link to rank {peer} for {lane:?}",
            self.rank
        );
        let mut slots = lock(&self.slots);
        if !matches!(slots.slots.get(&key), Some(Slot::Taken)) {
            slots.slots.insert(key, Slot::Ready(port));
        }
        slots.backends.insert(peer, name);
        if lane == Lane::Messages {
            slots.unclaimed.push(peer);
        }
        drop(slots);
        self.wakers.wake_all();
        Ok(())
    }
}

impl Job {
    fn backends_for(&self, peer: usize) -> impl Iterator<Item = &Arc<dyn Backend>> {
        let (own, peer) = (&self.roster[self.rank], &self.roster[peer]);
        let reaches = move |backend: &&Arc<dyn Backend>| {
            own.can_link(peer, backend.name(), backend.reach() == Reach::Host)
        };
        self.backends.iter().filter(reaches)
    }

    /// Answers a peer that has dialled for a link.
    pub(super) async fn accept_link(
        &self,
        stream: Stream,
        from: usize,
        (gang, lane, backend): (u64, Lane, &str),
    ) -> io::Result<()> {
        let Some(gang) = lock(&self.gangs).get(&gang).map(Weak::upgrade) else {
            return stream.send(&Welcome::NotYet).await;
        };
        let backend = self
            .backends
            .iter()
            .find(|ours| ours.name() == backend)
            .cloned();
        let peer = gang.as_ref().and_then(|gang| gang.rank_of(from));
        let (Some(gang), Some(peer), Some(backend)) = (gang, peer, backend) else {
            return stream
                .send(&Welcome::Refused("it has left the gang".into()))
                .await;
        };
        let accepted = {
            let mut slots = lock(&gang.slots);
            let slot = slots.slots.entry((lane, peer)).or_insert(Slot::Accepting);
            let free = matches!(slot, Slot::Accepting | Slot::Failed(_));
            let accepted = free || matches!(slot, Slot::Dialling) && peer < gang.rank;
            if accepted {
                *slot = Slot::Accepting;
            }
            accepted
        };
        if !accepted {
            return stream.send(&Welcome::Yield).await;
        }
        let opened = async {
            stream.send(&Welcome::Open).await?;
            gang.open(backend, stream, (lane, peer), false).await
        };
        if let Err(error) = opened.await {
            debug!(
                "rank {} could not accept a link from rank {peer}: {error}",
                gang.rank
            );
            // The peer may try another backend. If it does not, this rank dials when it must.
            let mut slots = lock(&gang.slots);
            if matches!(slots.slots.get(&(lane, peer)), Some(Slot::Accepting)) {
                slots.slots.remove(&(lane, peer));
            }
            drop(slots);
            gang.wakers.wake_all();
        }
        Ok(())
    }
}

struct Dialler {
    job: Arc<Job>,
    gang: Weak<Membership>,
    id: u64,
    lane: Lane,
    peer: usize,
    job_peer: usize,
}

impl Dialler {
    async fn run(self) {
        let mut reasons = Vec::new();
        let backends: Vec<_> = self.job.backends_for(self.job_peer).collect();
        for backend in backends {
            match self.dial(backend).await {
                Ok(()) if reasons.is_empty() => return,
                Ok(()) => {
                    let (name, peer, reasons) = (backend.name(), self.peer, reasons.join("; "));
                    return warn!("the link to rank {peer} falls back to {name} ({reasons})");
                }
                Err(reason) => reasons.push(format!("{}: {reason}", backend.name())),
            }
        }
        if let Some(gang) = self.wanted() {
            let reason = format!("it could not be opened ({})", reasons.join("; "));
            lock(&gang.slots)
                .slots
                .insert((self.lane, self.peer), Slot::Failed(reason));
            gang.wakers.wake_all();
        }
    }

    /// The gang, while it still waits for this dial.
    fn wanted(&self) -> Option<Arc<Membership>> {
        let gang = self.gang.upgrade()?;
        let key = (self.lane, self.peer);
        let dialling = matches!(lock(&gang.slots).slots.get(&key), Some(Slot::Dialling));
        dialling.then_some(gang)
    }

    /// `Ok` once the link is open, or no longer this dial's to open.
    async fn dial(&self, backend: &Arc<dyn Backend>) -> Result<(), String> {
        let route = if backend.reach() == Reach::Host {
            Route::Unix
        } else {
            Route::Tcp
        };
        let hello = Hello::Link {
            gang: self.id,
            lane: self.lane,
            backend: backend.name().into(),
        };
        let (mut pause, mut retries) = (FIRST_PAUSE, 0);
        while self.wanted().is_some() {
            let greeted = async {
                let stream = self.job.dial(self.job_peer, route).await?;
                stream.send(&hello).await?;
                Ok::<_, DialError>((stream.recv().await?, stream))
            };
            match (greeted.await, self.wanted()) {
                (_, None) => break,
                (Ok((Welcome::Open, stream)), Some(gang)) => {
                    let opened = gang.open(backend.clone(), stream, (self.lane, self.peer), true);
                    return opened.await.map_err(|error| error.to_string());
                }
                (Ok((Welcome::Refused(reason), _)), _) => return Err(reason),
                (Ok((Welcome::Yield | Welcome::NotYet, _)), _) => {}
                // Only the heartbeats can tell a frozen peer from a link that cannot be made.
                (Err(error), _) if error.is_absence() || retries == RETRIES => {
                    return Err(error.to_string());
                }
                (Err(_), _) => retries += 1,
            }
            Timer::after(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        Ok(())
    }
}
