//! Gangs made from some members of another.

use super::{Gang, GangOptions, check_rank, invalid};
use crate::engine::Options;
use crate::engine::Turn;
use crate::health::Members;
use crate::sys::{process, random::digest};
use crate::{Error, ErrorKind, Result, Sequence};
use rallier_core::Call;
use rallier_core::fingerprint::{Purpose, mix};
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

impl Gang {
    /// Makes a gang of `ranks`, which get their new ranks in the list's order.
    ///
    /// Every member of this gang calls it, with the same list. Those not in the list get `None`.
    /// The new gang has its own links, and fails only for its own members.
    pub fn create_gang<'a>(
        &'a self,
        ranks: &[usize],
    ) -> Sequence<'a, impl Future<Output = Result<Option<Self>>> + Send + use<'a>> {
        self.create_gang_with(ranks, GangOptions::new())
    }

    /// [`create_gang`](Self::create_gang), with options that differ from this gang's.
    pub fn create_gang_with<'a>(
        &'a self,
        ranks: &[usize],
        options: GangOptions,
    ) -> Sequence<'a, impl Future<Output = Result<Option<Self>>> + Send + use<'a>> {
        let ranks = ranks.to_vec();
        let agreed = ranks
            .iter()
            .fold(0, |digest, &rank| mix(digest, rank as u64));
        self.engine()
            .sequence("create_gang", Some(agreed), move |mut turn| async move {
                let outcome = async {
                    turn.first().await?;
                    self.check_list(&ranks)?;
                    self.make_child(&mut turn, &ranks, options, agreed).await
                };
                let outcome = outcome.await;
                turn.finish(outcome)
            })
    }

    /// [`create_gang_with`](Self::create_gang_with), where only the listed ranks make the call.
    ///
    /// They meet through messages with `tag`, so the call has no place among the collectives. The
    /// tag also tells the new gang from earlier ones of the same ranks: use it only once for them.
    /// The new gang's collectives run on its links, never on a backend such as NCCL.
    pub async fn create_gang_among(
        &self,
        ranks: &[usize],
        tag: u64,
        options: GangOptions,
    ) -> Result<Self> {
        self.check_list(ranks)?;
        let options = options.over(self.engine().options, "create_gang")?;
        // The other sub-gangs' occasions are counts of calls, which never reach this bit.
        let occasion = digest(&[&tag.to_le_bytes()]) | 1 << 63;
        let child = self.child(ranks, occasion, options);
        let child = child.ok_or_else(|| invalid("create_gang", "this rank is not in the list"))?;
        // No member returns before every member's control thread knows the gang.
        let (own, is_first) = ([child.health().members.id], child.rank() == 0);
        if !is_first {
            self.send(&own, ranks[0], tag).await?;
        }
        for &peer in if is_first { &ranks[1..] } else { &ranks[..1] } {
            let mut theirs = [0u64];
            let receiving = self.recv(&mut theirs, peer, tag);
            receiving.timeout(options.timeout).await?;
            if theirs != own {
                let problem = format!("rank {peer} gave create_gang_among another list of ranks");
                self.abort(&problem);
                return Err(Error::new(ErrorKind::Mismatch, "create_gang", problem).blaming([peer]));
            }
        }
        for &peer in ranks.iter().skip(1).filter(|_| is_first) {
            self.send(&own, peer, tag).await?;
        }
        Ok(child)
    }

    /// [`create_gang_among`](Self::create_gang_among), where the ranks meet in the new gang itself.
    /// So it also works when this gang has failed, and its own failure leaves this gang as it is.
    ///
    /// Unlike [`shrink`](Self::shrink), it asks for no majority: the caller must know who goes on.
    /// Ranks that give different lists or tags do not meet, and time out.
    pub async fn regroup(&self, ranks: &[usize], tag: u64, options: GangOptions) -> Result<Self> {
        self.check_list(ranks)?;
        if self.health().has_peers() {
            process::refuse_if_forked("create_gang")?;
        }
        let occasion = digest(&[b"regroup", &tag.to_le_bytes()]) | 1 << 63;
        let child = self.child(
            ranks,
            occasion,
            options.over(self.engine().options, "create_gang")?,
        );
        let child = child.ok_or_else(|| invalid("create_gang", "this rank is not in the list"))?;
        let mut turn = Turn::take(child.engine(), "create_gang");
        let met = turn
            .run(Call::barrier().serving(Purpose::CreateGang, 0))
            .await;
        turn.finish(met)?;
        drop(turn);
        child.0.opening_barriers.store(1, Relaxed);
        Ok(child)
    }

    /// Makes one gang for each colour, of the members that pass it. They are ranked by `key`, and
    /// then by their ranks here. A member that passes no colour gets `None`.
    pub fn split(
        &self,
        colour: Option<u64>,
        key: i64,
    ) -> Sequence<'_, impl Future<Output = Result<Option<Self>>> + Send + '_> {
        self.engine()
            .sequence("split", Some(0), move |mut turn| async move {
                let outcome = async {
                    let own = [u64::from(colour.is_some()), colour.unwrap_or(0), key as u64];
                    let mut all = vec![0; 3 * self.size()];
                    turn.run(Call::all_gather(&mut all, &own).serving(Purpose::Split, 0))
                        .await?;
                    let alike =
                        |&rank: &usize| colour.is_some() && all[3 * rank..][..2] == own[..2];
                    let mut ranks: Vec<_> = (0..self.size()).filter(alike).collect();
                    ranks.sort_by_key(|&rank| all[3 * rank + 2] as i64);
                    self.make_child(&mut turn, &ranks, GangOptions::new(), 0)
                        .await
                };
                let outcome = outcome.await;
                turn.finish(outcome)
            })
    }

    fn check_list(&self, ranks: &[usize]) -> Result<()> {
        let mut seen = HashSet::new();
        for &rank in ranks {
            check_rank("create_gang", rank, self.size())?;
            if !seen.insert(rank) {
                let message = format!("rank {rank} is in the list twice: name each rank once");
                return Err(invalid("create_gang", message));
            }
        }
        Ok(())
    }

    /// Makes the gang of `ranks` if this rank is among them, while the other members make theirs.
    /// All must pass the same `agreed`.
    pub(super) async fn make_child(
        &self,
        turn: &mut Turn<'_>,
        ranks: &[usize],
        options: GangOptions,
        agreed: u32,
    ) -> Result<Option<Self>> {
        turn.first().await?;
        // Made before the barrier, so that after it every member's control thread knows the gang.
        let calls = self.health().recorder.completed();
        let child = self.child(
            ranks,
            calls,
            options.over(self.engine().options, "create_gang")?,
        );
        turn.drain().await?;
        turn.run(Call::barrier().serving(Purpose::CreateGang, agreed))
            .await?;
        self.engine()
            .split_delegate(
                turn,
                child.as_ref().map(Self::engine).zip(ranks.first().copied()),
            )
            .await?;
        Ok(child)
    }

    /// This rank's part of the gang of `ranks`. `occasion` tells it from others of the same ranks.
    pub(super) fn child(&self, ranks: &[usize], occasion: u64, options: Options) -> Option<Self> {
        let parent = &self.health().members;
        let rank = ranks.iter().position(|&rank| rank == parent.rank)?;
        let list: Vec<_> = ranks
            .iter()
            .flat_map(|&rank| (rank as u32).to_le_bytes())
            .collect();
        let id = digest(&[&parent.id.to_le_bytes(), &occasion.to_le_bytes(), &list]);
        Some(self.relative(self, parent.part(id, rank, ranks), options))
    }

    /// A gang like this one, in the job of `base`.
    pub(super) fn relative(&self, base: &Self, members: Members, options: Options) -> Self {
        let trace = (self.engine().trace.as_ref()).map(|trace| trace.for_gang(&members.job_ranks));
        let health = base.health().relative(members, options.timeout);
        let connector = base.0.links.connector.clone();
        let gang = Self::assemble(health, connector, options, self.engine().is_fake, trace);
        if let Some(source) = base.0.growth.source.get() {
            let _ = gang.0.growth.source.set(source.clone());
        }
        gang
    }
}
