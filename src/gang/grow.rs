//! A larger gang, from a working one and the newcomers that wait.
//!
//! The members learn of the newcomers over the old gang. Then all confirm the new one, by the steps
//! in `health::changes`.

use super::{Builder, Gang};
use crate::engine::{Options, Turn};
use crate::health::Members;
use crate::health::changes::{self, GROWTH_BARRIERS};
use crate::link::collective::Choice;
use crate::net::rendezvous::{Admission, Admissions, Newcomer, Rendezvous, Welcome};
use crate::net::{Crowding, Member, decode, frame};
use crate::runtime::clock;
use crate::sys::random::digest;
use crate::{Error, ErrorKind, ReduceOp, Result, Sequence};
use futures::future::join_all;
use rallier_core::fingerprint::Purpose;
use rallier_core::{Call, MAX_RANKS};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// What a gang needs in order to grow, and to say how it did.
#[derive(Default)]
pub(super) struct Growth {
    pub source: OnceLock<Source>,
    /// Whether newcomers are meant for this gang, and for the one that a shrink makes of it.
    pub is_whole_job: AtomicBool,
    /// How many members there were before the newcomers.
    founders: OnceLock<usize>,
    /// Known before the gang has its communicator, which it may fail to get.
    pub delegate: OnceLock<Choice>,
}

/// Where a job's newcomers come from.
#[derive(Clone)]
pub(super) enum Source {
    Job(Arc<Rendezvous>),
    /// A job of one process listens only once it has tried to grow. The gang is the one that does.
    Alone(Arc<(Builder, OnceLock<Gang>)>),
}

/// What a newcomer is told of its gang, besides the members.
#[derive(Serialize, Deserialize)]
pub(super) struct Terms {
    pub id: u64,
    pub founders: usize,
    pub options: Options,
    pub crowding: Crowding,
}

impl Gang {
    /// Lets in the newcomers that are waiting: processes of the same job that were started with
    /// `RALLIER_JOIN=1`. Every member calls it, between steps. With none waiting, it gives `None`,
    /// and costs one all_reduce of 16 bytes.
    ///
    /// In the new gang, the members keep their ranks and the [`newcomers`](Self::newcomers) follow.
    /// Go on with that one, and give the newcomers their state. This gang still works.
    ///
    /// If a rank is lost meanwhile, either every survivor gets the new gang, or none does. The
    /// gang that they hold then fails as for any other loss, and [`shrink`](Self::shrink) mends it.
    /// A newcomer's death does not fail this gang.
    ///
    /// ```
    /// # rallier::block_on(async {
    /// # let (mut gang, mut weights) = (rallier::Gang::from_env().await?, [0f32; 4]);
    /// if let Some(grown) = gang.grow().await? {
    ///     gang = grown;
    ///     gang.broadcast(&mut weights, 0).await?;
    /// }
    /// # gang.close().await }).unwrap();
    /// ```
    pub fn grow(&self) -> Sequence<'_, impl Future<Output = Result<Option<Self>>> + Send + '_> {
        self.engine()
            .sequence("grow", Some(0), move |mut turn| async move {
                // Boxed, so that a training loop that may grow is no large future.
                let outcome = Box::pin(self.take_newcomers(&mut turn)).await;
                turn.finish(outcome)
            })
    }

    /// The ranks that joined with the [`grow`](Self::grow) that made this gang. In any other gang
    /// the range is empty.
    pub fn newcomers(&self) -> Range<usize> {
        *self.0.growth.founders.get().unwrap_or(&self.size())..self.size()
    }

    /// Marks this gang as the one that newcomers are meant for, and has them come to its rank 0.
    pub(super) async fn expect_newcomers(&self) {
        self.0.growth.is_whole_job.store(true, Relaxed);
        let source = self.0.growth.source.get().filter(|_| self.rank() == 0);
        if let (Some(Source::Job(rendezvous)), Some(admissions)) = (source, self.admissions()) {
            admissions.lead(rendezvous).await;
        }
    }

    /// On the job's leader, returns once [`grow`](Self::grow) would find a newcomer.
    #[cfg(feature = "params")]
    pub(crate) async fn newcomer_waits(&self) {
        match self.admissions() {
            Some(admissions) => admissions.newcomer_waits().await,
            None => std::future::pending().await,
        }
    }

    fn admissions(&self) -> Option<&Arc<Admissions>> {
        self.health().admissions()
    }

    /// This gang, or if its job is one process, the gang that listens for it.
    async fn listening(&self) -> Result<&Self> {
        let Some(Source::Alone(alone)) = self.0.growth.source.get() else {
            return Ok(self);
        };
        let (builder, listening) = &**alone;
        if listening.get().is_none() {
            let _ = listening.set(Box::pin(builder.clone().listen_alone()).await?);
        }
        Ok(listening.get().unwrap_or(self))
    }

    async fn take_newcomers(&self, turn: &mut Turn<'_>) -> Result<Option<Self>> {
        turn.first().await?;
        let base = self.listening().await?;
        base.expect_newcomers().await;
        let (roster, admissions) = (&base.health().members.roster, base.admissions());
        let has_newcomers = admissions.is_some_and(|admissions| admissions.has_newcomers());
        // The lowest rank that has any, and the first job rank that no member has seen in use.
        let mut agreed = [
            u64::from(has_newcomers) * (self.size() - self.rank()) as u64,
            roster.as_ref().map_or(0, |roster| roster.next_rank()) as u64,
        ];
        let call = Call::all_reduce(&mut agreed, ReduceOp::Max);
        turn.run(call.serving(Purpose::Grow, 0)).await?;
        let sponsor = self.size().saturating_sub(agreed[0] as usize);
        let Some((roster, admissions)) = roster.as_ref().zip(admissions) else {
            return Ok(None);
        };
        if sponsor == self.size() {
            return Ok(None);
        }

        let newcomers = match self.rank() == sponsor {
            true => admissions.take_newcomers(MAX_RANKS - self.size()).await,
            false => Vec::new(),
        };
        let listed: Vec<_> = newcomers.iter().map(|each| &each.member).collect();
        let list = (self.rank() == sponsor).then(|| postcard::to_stdvec(&listed));
        let list = self.broadcast_bytes(turn, list, sponsor, 0).await?;
        let listed: Vec<Member> = decode(&list).map_err(|error| {
            let what = format!("sent a list of newcomers that cannot be read: {error}");
            self.health().blame(ErrorKind::Protocol, sponsor, &what);
            self.health().error("grow")
        })?;
        if listed.is_empty() {
            return Ok(None);
        }
        let new_ranks = agreed[1] as usize..agreed[1] as usize + listed.len();
        if !roster.add(new_ranks.clone().zip(listed)) {
            (self.health()).cancel("grows two gangs at once: let one grow after the other");
            return Err(self.health().error("grow"));
        }

        let old = &base.health().members;
        let id = digest(&[&old.id.to_le_bytes(), &agreed[1].to_le_bytes(), &list]);
        let job_ranks = old.job_ranks.iter().copied().chain(new_ranks).collect();
        let members = Members::new(id, self.rank(), job_ranks, Some(roster.clone()));
        let next = self.relative(base, members.crowding(&old.crowding), self.engine().options);
        // After this every member knows the newcomers, and takes their connections.
        turn.drain().await?;
        turn.run(Call::barrier().serving(Purpose::Grow, 0)).await?;
        next.welcome(newcomers, &old.crowding).await;

        if !changes::grow(self, &next).await? {
            return Ok(None);
        }
        let delegate = self.engine().delegate.get();
        let delegate = delegate.map(|old| (old.backend.clone(), Some(old.device)));
        next.finish_growth(self.size(), delegate).await;
        Ok(Some(next))
    }

    /// Tells `newcomers`, who are the last of this gang, that they are.
    async fn welcome(&self, newcomers: Vec<Newcomer>, crowding: &Crowding) {
        let (health, gang) = (self.health(), &self.health().members);
        let Some(roster) = gang.roster.as_ref().filter(|_| !newcomers.is_empty()) else {
            return;
        };
        let terms = Terms {
            id: gang.id,
            founders: self.size() - newcomers.len(),
            options: self.engine().options,
            crowding: crowding.clone(),
        };
        let member = |&rank: &usize| (rank, Member::clone(&roster.member(rank)));
        let tell = async |(Newcomer { connection, .. }, &rank): (Newcomer, &usize)| {
            let welcome = Admission::Welcome(Welcome {
                job: roster.job,
                rank,
                sponsor: roster.rank,
                members: gang.job_ranks.iter().map(member).collect(),
                terms: frame(&terms).split_off(4),
            });
            // One that cannot take it is soon found dead or silent.
            clock::within(health.heartbeat_timeout(), connection.send(&welcome)).await;
            health.adopt_connection(rank, connection);
        };
        let ranks = &gang.job_ranks[terms.founders..];
        join_all(newcomers.into_iter().zip(ranks).map(tell)).await;
    }

    /// Readies this gang, which its members have confirmed.
    pub(super) async fn finish_growth(&self, founders: usize, delegate: Option<Choice>) {
        let _ = self.0.growth.founders.set(founders);
        self.0.opening_barriers.store(GROWTH_BARRIERS, Relaxed);
        self.expect_newcomers().await;
        if let Some(choice) = delegate {
            let (backend, device) = self.0.growth.delegate.get_or_init(|| choice).clone();
            // A failure fails the gang, and shows in its next call.
            let _ = self.engine().delegate_to("grow", backend, device).await;
        }
    }
}

impl Terms {
    pub fn read(bytes: &[u8], size: usize) -> Result<Self> {
        let terms = decode::<Self>(bytes).ok();
        terms.filter(|terms| terms.founders < size).ok_or_else(|| {
            let message = "the job described its gang in a way that cannot be read";
            Error::new(ErrorKind::Protocol, "rendezvous", message)
        })
    }
}
