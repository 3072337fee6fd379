//! How ranks get from one gang to the next, so that at most one goes on.
//!
//! To *shrink*, the survivors vote, and pass a barrier in the gang that was decided on. If that
//! fails, they vote again there.
//!
//! To *grow*, members and newcomers pass two barriers in the new gang. A rank that fails the first
//! knows that nobody passes the second, and goes back to where it was. One that passes the second
//! goes on in the new gang. One that fails between them cannot know which the others did, and asks
//! them through a vote.

use super::{Decision, GangHealth};
use crate::{Error, ErrorKind, Result, text};
use smol::future;
use std::collections::BTreeSet;
use std::time::Duration;

/// How many barriers a grown gang begins with.
pub(crate) const GROWTH_BARRIERS: u64 = 2;
/// How often a shrink tries to pass its barrier while links break, within a heartbeat timeout.
const LINK_ATTEMPTS: usize = 16;

/// A rank's handle to a gang, real or simulated. It leaves the gang when the last one is dropped.
pub(crate) trait Changing: Clone {
    fn health(&self) -> &GangHealth;

    fn now(&self) -> Duration;

    /// The gang of `survivors` that follows this one, if this rank is among them.
    fn successor(&self, survivors: &[usize]) -> Option<Self>;

    /// Passes the barrier of a shrink, and makes this gang work as `old` did.
    async fn open_after(&self, old: &Self) -> Result<()>;

    /// Makes [`GROWTH_BARRIERS`] barriers, or as many as it can.
    async fn pass_growth_barriers(&self);
}

pub(crate) struct Shrunk<G> {
    pub gang: G,
    pub old_ranks: Vec<usize>,
    /// The fewest calls that a survivor completed in the old gang.
    pub completed: u64,
}

/// The gang of those that are left of `old`, once all of them are known to hold it.
pub(crate) async fn shrink<G: Changing>(old: &G) -> Result<Shrunk<G>> {
    // The others can go on without this rank even after they have counted it.
    let failure = &old.health().failure;
    let removal = async {
        loop {
            let news = failure.news.listen();
            failure.removal().map_or(Ok(()), Err)?;
            news.await;
        }
    };
    future::or(removal, vote_until_confirmed(old)).await
}

async fn vote_until_confirmed<G: Changing>(old: &G) -> Result<Shrunk<G>> {
    // Earlier attempts stay, to answer members that are still in them.
    let (mut attempts, started, health) = (vec![old.clone()], old.now(), old.health());
    let (mut ended, mut completed, mut outsiders) = (BTreeSet::new(), None, 0);
    loop {
        let failed = &attempts[attempts.len() - 1];
        let voters = &failed.health().members;
        let here = |rank: usize| health.members.rank_of(voters.job_ranks[rank]);
        let decision = failed.health().vote(outsiders).await;
        let decision = decision.map_err(|error| recount(error, failed.health(), health))?;
        let completed = *completed.get_or_insert(decision.completed);
        ended.extend(decision.ended.iter().filter_map(|&rank| here(rank)));
        let survivors = decision.survivors.iter();
        let old_ranks: Vec<_> = survivors.filter_map(|&rank| here(rank)).collect();
        if !decision.has_quorum() {
            return Err(no_quorum(health, &decision, &old_ranks, &ended));
        }
        outsiders = decision.outsiders;
        let next = failed.successor(&decision.survivors);
        let next = next.ok_or_else(|| failed.health().error("shrink"))?;
        // Passing this shows that all the survivors hold the same decision.
        let Err(error) = next.open_after(old).await else {
            health.forget_errors();
            let is_lost = |rank: &usize| old_ranks.binary_search(rank).is_err();
            health.note_left_behind((0..health.members.size()).filter(is_lost));
            return Ok(Shrunk {
                gang: next,
                old_ranks,
                completed,
            });
        };
        // Living members cannot make a link or a communicator, even at the second try.
        let is_repeated = attempts.len() > 1 && old_ranks.len() == voters.size();
        let gives_up = match error.kind() {
            // This rank is at a limit of its own, so the others go on without it.
            ErrorKind::Io => error.culprit() == Some(next.health().members.rank),
            // A network that resets connections may spare the next one.
            ErrorKind::Link => {
                let is_late = old.now() - started >= health.heartbeat_timeout();
                is_repeated && (attempts.len() >= LINK_ATTEMPTS || is_late)
            }
            ErrorKind::Backend | ErrorKind::Config | ErrorKind::Timeout => is_repeated,
            _ => false,
        };
        if gives_up {
            return Err(recount(error, next.health(), health));
        }
        attempts.push(next);
    }
}

/// The `error` of one gang, with its culprits counted in another.
fn recount(error: Error, from: &GangHealth, to: &GangHealth) -> Error {
    let there = |&rank: &usize| to.members.rank_of(*from.members.job_ranks.get(rank)?);
    let culprits = Vec::from_iter(error.culprits().iter().filter_map(there));
    error.blaming(culprits)
}

fn no_quorum(
    old: &GangHealth,
    decision: &Decision,
    survivors: &[usize],
    ended: &BTreeSet<usize>,
) -> Error {
    let is_unknown = |rank: &usize| !ended.contains(rank) && !survivors.contains(rank);
    let unknown: Vec<_> = (0..old.members.size()).filter(is_unknown).collect();
    let (names, count) = (text::ranks(&unknown), survivors.len());
    if decision.all_stood_still {
        let what = format!("was removed: while it stood still, {names} may have gone on");
        return (old.members).blame(ErrorKind::Removed, old.members.rank, &what);
    }
    let message = format!(
        "only {count} of {} ranks took part, which is no majority; {names} may still be running",
        count + unknown.len(),
    );
    Error::new(ErrorKind::NoQuorum, "shrink", message).blaming(unknown)
}

/// Whether the members of `next`, which has newcomers, go on in it, or else go back to where they
/// were. After an error this rank may do neither.
pub(crate) async fn confirm_growth<G: Changing>(next: &G) -> Result<bool> {
    next.pass_growth_barriers().await;
    match next.health().recorder.completed() {
        0 => return Ok(false),
        GROWTH_BARRIERS => return Ok(true),
        _ => {}
    }
    let (fewest, most) = next.health().vote(0).await?.known_calls;
    // Ranks out of reach may have passed. A shrink shows that they are too few to go on.
    if most < GROWTH_BARRIERS && fewest > 0 {
        shrink(next).await?;
    }
    Ok(most >= GROWTH_BARRIERS)
}

/// [`confirm_growth`], for a member of `old`. An error is that gang's.
pub(crate) async fn grow<G: Changing>(old: &G, next: &G) -> Result<bool> {
    let health = old.health();
    match confirm_growth(next).await {
        Ok(true) => return Ok(true),
        Ok(false) if health.failure.has_failed() => {}
        Ok(false) => {
            health.forget_errors();
            return Ok(false);
        }
        // The others may go on in the new gang, so the old one must not.
        Err(error) => health.retire(recount(error, next.health(), health)),
    }
    Err(health.error("grow"))
}
