//! A working gang from the survivors of a failed one.

use super::Gang;
use crate::engine::Turn;
use crate::health::GangHealth;
use crate::health::changes::{self, Changing, GROWTH_BARRIERS, Shrunk};
use crate::runtime::clock;
use crate::sys::process;
use crate::{Error, Result};
use rallier_core::Call;
use rallier_core::fingerprint::Purpose;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// No collective call has this number, so a shrunk gang's id is no sub-gang's.
const OCCASION: u64 = u64::MAX;

/// How a gang that [`Gang::shrink`] made relates to the old one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    old_ranks: Vec<usize>,
    completed_calls: u64,
}

impl Origin {
    /// Each member's rank in the old gang. They keep their order.
    pub fn old_ranks(&self) -> &[usize] {
        &self.old_ranks
    }

    /// The new rank of the old gang's `old_rank`, if it survived.
    pub fn new_rank(&self, old_rank: usize) -> Option<usize> {
        self.old_ranks.binary_search(&old_rank).ok()
    }

    /// How many of the old gang's collective calls completed on every survivor. A rank whose own
    /// [`Gang::completed_calls`] is higher has results that others lack.
    pub fn completed_calls(&self) -> u64 {
        self.completed_calls
    }
}

impl Gang {
    /// Makes a working gang of the members that are left. Each of them calls this, once; it fails
    /// this gang, if nothing else has. [`origin`](Self::origin) relates the new gang to this one.
    ///
    /// A member that is alive has the gang's timeout to call it. The survivors must be more than
    /// half of this gang, not counting members that were seen to exit or leave, so that after a
    /// partition at most one side goes on. The error is [`NoQuorum`](crate::ErrorKind::NoQuorum) if they are not,
    /// and [`Removed`](crate::ErrorKind::Removed) if the others have gone on without this rank.
    pub async fn shrink(&self) -> Result<Self> {
        if self.health().has_peers() {
            process::refuse_if_forked("shrink")?;
        }
        if self.0.shrunk.swap(true, Relaxed) {
            return Err(super::invalid(
                "shrink",
                "this gang was shrunk already: shrink the new one",
            ));
        }
        // Boxed, so that a training loop that may shrink is no large future.
        let shrunk = Box::pin(changes::shrink(self)).await.map(|shrunk| {
            let Shrunk {
                gang,
                old_ranks,
                completed,
            } = shrunk;
            gang.0.opening_barriers.store(1, Relaxed);
            gang.0.origin.get_or_init(|| Origin {
                old_ranks,
                completed_calls: self.0.uncounted(completed),
            });
            gang
        });
        if self.0.growth.is_whole_job.load(Relaxed) {
            match (&shrunk, self.health().admissions()) {
                (Ok(next), _) => Box::pin(next.expect_newcomers()).await,
                (Err(_), Some(admissions)) => admissions.resign(),
                (Err(_), None) => {}
            }
        }
        shrunk.map_err(|error| {
            let culprits = error.culprits().iter().copied();
            Error::new(error.kind(), "shrink", error.message()).blaming(culprits)
        })
    }

    /// Where this gang came from, if [`shrink`](Self::shrink) made it.
    pub fn origin(&self) -> Option<&Origin> {
        self.0.origin.get()
    }
}

impl Changing for Gang {
    fn health(&self) -> &GangHealth {
        Self::health(self)
    }

    fn now(&self) -> Duration {
        clock::now()
    }

    fn successor(&self, survivors: &[usize]) -> Option<Self> {
        self.child(survivors, OCCASION, self.engine().options)
    }

    async fn open_after(&self, old: &Self) -> Result<()> {
        let mut turn = Turn::take(self.engine(), "shrink");
        let passed = turn.run(Call::barrier().serving(Purpose::Shrink, 0)).await;
        turn.finish(passed)?;
        drop(turn);
        let meant = old.0.growth.delegate.get().cloned();
        self.engine().inherit_delegate(old.engine(), meant).await
    }

    async fn pass_growth_barriers(&self) {
        let barriers = self.engine().sequence("grow", None, async |mut turn| {
            let mut outcome = Ok(());
            for _ in 0..GROWTH_BARRIERS {
                if outcome.is_ok() {
                    outcome = turn.run(Call::barrier().serving(Purpose::Grow, 0)).await;
                }
            }
            turn.finish(outcome)
        });
        // Every member is in this call already, so only heartbeats should end it.
        let limit = self.health().heartbeat_timeout().saturating_mul(2);
        let _ = barriers.timeout(limit.min(self.timeout())).await;
    }
}
