//! A working gang from the survivors of a failed one.

use super::Gang;
use crate::engine::Turn;
use crate::health::Decision;
use crate::runtime::clock;
use crate::sys::process;
use crate::{Error, ErrorKind, Result, text};
use rallier_core::Call;
use rallier_core::fingerprint::Purpose;
use smol::future;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

/// No collective call has this number, so a shrunk gang's id is no sub-gang's.
const OCCASION: u64 = u64::MAX;
/// How often a shrink tries to pass its barrier while links break, within a heartbeat timeout.
const LINK_ATTEMPTS: usize = 16;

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
    /// partition at most one side goes on. The error is [`ErrorKind::NoQuorum`] if they are not,
    /// and [`ErrorKind::Removed`] if the others have gone on without this rank.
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
        let shrunk = Box::pin(self.survivors()).await;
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

    /// The gang of those that are left, once all of them are known to hold it.
    pub(super) async fn survivors(&self) -> Result<Self> {
        future::or(self.removal(), self.regroup()).await
    }

    /// Ends when the others go on without this rank, which can be after they have counted it.
    async fn removal(&self) -> Result<Self> {
        let failure = &self.health().failure;
        loop {
            let news = failure.news.listen();
            failure.removal().map_or(Ok(()), Err)?;
            news.await;
        }
    }

    async fn regroup(&self) -> Result<Self> {
        // Earlier attempts stay, to answer members that are still in them.
        let (mut attempts, started) = (vec![self.clone()], clock::now());
        let (mut ended, mut completed, mut outsiders) = (BTreeSet::new(), None, 0);
        loop {
            let failed = &attempts[attempts.len() - 1];
            let here = |rank: usize| self.health().members.rank_of(failed.job_ranks()[rank]);
            let recount = |error: Error| {
                let culprits = error.culprits().iter().filter_map(|&rank| here(rank));
                error.clone().blaming(culprits)
            };
            let decision = failed.health().vote(outsiders).await.map_err(recount)?;
            let completed_calls = *completed.get_or_insert(self.0.uncounted(decision.completed));
            ended.extend(decision.ended.iter().filter_map(|&rank| here(rank)));
            let survivors = decision.survivors.iter();
            let old_ranks: Vec<_> = survivors.filter_map(|&rank| here(rank)).collect();
            if !decision.has_quorum() {
                return Err(self.no_quorum(&decision, &old_ranks, &ended));
            }
            outsiders = decision.outsiders;
            let next = failed.child(&decision.survivors, OCCASION, self.engine().options);
            let next = next.ok_or_else(|| failed.health().error("shrink"))?;
            // Passing this shows that all the survivors hold the same decision.
            let mut turn = Turn::take(next.engine(), "shrink");
            let confirmed = turn.run(Call::barrier().serving(Purpose::Shrink, 0)).await;
            let confirmed = turn.finish(confirmed);
            drop(turn);
            let confirmed = match confirmed {
                Ok(()) => {
                    let meant = self.0.growth.delegate.get().cloned();
                    next.engine().inherit_delegate(self.engine(), meant).await
                }
                failure => failure,
            };
            match confirmed {
                Ok(()) => {
                    self.health().forget_errors();
                    let is_lost = |rank: &usize| old_ranks.binary_search(rank).is_err();
                    self.health()
                        .note_left_behind((0..self.size()).filter(is_lost));
                    next.0.origin.get_or_init(|| Origin {
                        old_ranks,
                        completed_calls,
                    });
                    return Ok(next);
                }
                // This rank is at a limit of its own, so the others go on without it.
                Err(error)
                    if error.kind() == ErrorKind::Io && error.culprit() == Some(next.rank()) =>
                {
                    return Err(error.blaming([self.rank()]));
                }
                // A network that resets connections may spare the next one.
                Err(error)
                    if error.kind() == ErrorKind::Link
                        && attempts.len() < LINK_ATTEMPTS
                        && clock::since(started) < self.health().heartbeat_timeout() =>
                {
                    attempts.push(next);
                }
                // Living members cannot make a link or a communicator, even at the second try.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::Link
                            | ErrorKind::Backend
                            | ErrorKind::Config
                            | ErrorKind::Timeout
                    ) && attempts.len() > 1
                        && next.size() == failed.size() =>
                {
                    return Err(recount(error));
                }
                Err(_) => attempts.push(next),
            }
        }
    }

    /// Where this gang came from, if [`shrink`](Self::shrink) made it.
    pub fn origin(&self) -> Option<&Origin> {
        self.0.origin.get()
    }

    fn no_quorum(
        &self,
        decision: &Decision,
        survivors: &[usize],
        ended: &BTreeSet<usize>,
    ) -> Error {
        let is_unknown = |rank: &usize| !ended.contains(rank) && !survivors.contains(rank);
        let unknown: Vec<_> = (0..self.size()).filter(is_unknown).collect();
        let (names, count) = (text::ranks(&unknown), survivors.len());
        if decision.all_stood_still {
            let what = format!("was removed: while it stood still, {names} may have gone on");
            return self
                .health()
                .members
                .blame(ErrorKind::Removed, self.rank(), &what);
        }
        let message = format!(
            "only {count} of {} ranks took part, which is no majority; {names} may still be running",
            count + unknown.len(),
        );
        Error::new(ErrorKind::NoQuorum, "shrink", message).blaming(unknown)
    }
}
