//! The gangs that this rank is in, and those that it has left. Ranks here are the job's.

use super::Membership;
use super::notes::{Cause, Note};
use super::post::Post;
use super::watch::Watch;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

/// How many left gangs are remembered, to answer members that have not heard.
const REMEMBERED: usize = 1024;

pub(super) struct Watches {
    heartbeat_timeout: Duration,
    watches: BTreeMap<u64, Watch>,
    /// What this rank said on leaving.
    farewells: VecDeque<(u64, Vec<Note>)>,
    woke_at: Option<Duration>,
}

impl Watches {
    pub fn new(heartbeat_timeout: Duration) -> Self {
        Self {
            heartbeat_timeout,
            watches: BTreeMap::new(),
            farewells: VecDeque::new(),
            woke_at: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.watches.is_empty()
    }

    pub fn ids(&self) -> Vec<u64> {
        self.watches.keys().copied().collect()
    }

    pub fn get(&mut self, gang: u64) -> Option<&mut Watch> {
        self.watches.get_mut(&gang)
    }

    pub fn enter(&mut self, gang: Arc<Membership>, post: &mut dyn Post) {
        let (id, mut watch) = (gang.id, Watch::new(gang, self.heartbeat_timeout, post));
        watch.woke_at = self.woke_at;
        watch.settle_doubt(post);
        self.watches.insert(id, watch);
    }

    /// This process has stood still for long enough to be taken for frozen.
    pub fn woke(&mut self, post: &dyn Post) {
        self.woke_at = Some(post.now());
        for watch in self.watches.values_mut() {
            watch.woke_at = self.woke_at;
        }
    }

    pub fn review(&mut self, post: &mut dyn Post) {
        for watch in self.watches.values_mut() {
            watch.review(post);
        }
    }

    /// A note about a gang that this rank has yet to make is dropped: whatever matters is said
    /// again, or asked for on entering.
    pub fn deliver(&mut self, from: usize, gang: u64, note: Note, post: &mut dyn Post) {
        if let Some(watch) = self.watches.get_mut(&gang) {
            watch.receive(from, note, post);
        } else if note.expects_answer()
            && let Some((_, farewell)) = self.farewells.iter().find(|(id, _)| *id == gang)
        {
            for note in farewell {
                post.send(from, gang, note.clone());
            }
        }
    }

    /// Returns the ranks that were told.
    pub fn leave(
        &mut self,
        gang: u64,
        closed: bool,
        after: Option<Cause>,
        post: &mut dyn Post,
    ) -> Vec<usize> {
        let Some(watch) = self.watches.remove(&gang) else {
            return Vec::new();
        };
        let (farewell, told) = watch.farewell(closed, after, post);
        for &rank in &told {
            for note in &farewell {
                post.send(rank, gang, note.clone());
            }
        }
        self.farewells.push_back((gang, farewell));
        told
    }

    /// Drops the oldest farewell if there are too many, and returns its gang.
    pub fn forget(&mut self) -> Option<u64> {
        let crowded = self.farewells.len() > REMEMBERED;
        Some(self.farewells.pop_front_if(|_| crowded)?.0)
    }
}
