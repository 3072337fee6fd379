//! A working gang from the survivors of a failed one.

use super::Gang;
use super::order::Turn;
use crate::control::process;
use crate::{Error, ErrorKind, Result, text};
use rallier_core::Call;
use rallier_core::fingerprint::Purpose;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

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
    /// partition at most one side goes on. The error is [`ErrorKind::NoQuorum`] if they are not,
    /// and [`ErrorKind::Removed`] if the others have gone on without this rank.
    pub async fn shrink(&self) -> Result<Self> {
        if self.0.membership.job.is_some() {
            process::refuse_if_forked("shrink")?;
        }
        if self.0.shrunk.swap(true, Relaxed) {
            return Err(super::invalid(
                "shrink",
                "this gang was shrunk already: shrink the new one",
            ));
        }
        // Earlier attempts stay, to answer members that are still in them.
        let mut attempts = vec![self.clone()];
        let (mut ended, mut completed) = (BTreeSet::new(), None);
        loop {
            let failed = &attempts[attempts.len() - 1];
            let decision = failed.0.membership.vote().await.map_err(as_shrink)?;
            let completed_calls = *completed.get_or_insert(self.0.uncounted(decision.completed));
            ended.extend(decision.ended.iter().map(|&rank| failed.job_ranks()[rank]));
            let survivors: BTreeSet<_> = decision
                .survivors
                .iter()
                .map(|&rank| failed.job_ranks()[rank])
                .collect();
            let old_ranks = self.check_quorum(&survivors, &ended)?;
            let next = failed.child(&decision.survivors, OCCASION, self.0.options);
            let next = next.ok_or_else(|| failed.0.membership.error("shrink"))?;
            // Passing this shows that all the survivors hold the same decision.
            let mut turn = Turn::take(&next.0, "shrink");
            let confirmed = turn.run(Call::barrier().serving(Purpose::Shrink, 0)).await;
            let confirmed = turn.finish(confirmed);
            drop(turn);
            match confirmed {
                Ok(()) => {
                    next.0.origin.get_or_init(|| Origin {
                        old_ranks,
                        completed_calls,
                    });
                    return Ok(next);
                }
                // Losing nobody more did not help.
                Err(error) if attempts.len() > 1 && next.size() == failed.size() => {
                    return Err(error);
                }
                Err(_) => attempts.push(next),
            }
        }
    }

    /// Where this gang came from, if [`shrink`](Self::shrink) made it.
    pub fn origin(&self) -> Option<&Origin> {
        self.0.origin.get()
    }

    /// The survivors' ranks here, given theirs and those of the `ended` in the job.
    fn check_quorum(
        &self,
        survivors: &BTreeSet<usize>,
        ended: &BTreeSet<usize>,
    ) -> Result<Vec<usize>> {
        let in_job = |rank: usize| &self.job_ranks()[rank];
        let (alive, unknown): (Vec<_>, Vec<_>) = (0..self.size())
            .filter(|&rank| !ended.contains(in_job(rank)))
            .partition(|&rank| survivors.contains(in_job(rank)));
        if alive.len() > unknown.len() {
            return Ok(alive);
        }
        let message = format!(
            "only {} of {} ranks can be reached, which is no majority; {} may still be running",
            alive.len(),
            alive.len() + unknown.len(),
            text::ranks(&unknown)
        );
        Err(Error::new(ErrorKind::NoQuorum, "shrink", message).blaming(unknown))
    }
}

fn as_shrink(error: Error) -> Error {
    Error::new(error.kind(), "shrink", error.message()).blaming(error.culprits().iter().copied())
}
