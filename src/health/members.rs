//! Who is in one gang, and how errors name them.

use crate::net::{Crowding, Member, Roster};
use crate::sys::limits::Limit;
use crate::{Error, ErrorKind};
use std::collections::HashMap;
use std::sync::Arc;

pub(crate) struct Members {
    pub id: u64,
    /// This rank.
    pub rank: usize,
    /// Each member's rank in the job.
    pub job_ranks: Vec<usize>,
    ranks: HashMap<usize, usize>,
    /// None for a gang that was never more than this process.
    pub roster: Option<Arc<Roster>>,
    /// The roster's entry for each member.
    entries: Vec<Arc<Member>>,
    pub crowding: Arc<Crowding>,
}

impl Members {
    pub fn new(id: u64, rank: usize, job_ranks: Vec<usize>, roster: Option<Arc<Roster>>) -> Self {
        let entries_in =
            |roster: &Roster| job_ranks.iter().map(|&each| roster.member(each)).collect();
        Self {
            entries: roster.as_deref().map_or(Vec::new(), entries_in),
            crowding: Arc::default(),
            id,
            rank,
            ranks: job_ranks.iter().copied().zip(0..).collect(),
            job_ranks,
            roster,
        }
    }

    /// The same, with its members counted into `earlier`.
    pub fn crowding(self, earlier: &Crowding) -> Self {
        let crowding = Arc::new(earlier.with(self.entries.iter().map(|member| &**member)));
        Self { crowding, ..self }
    }

    /// A gang of `ranks` of this one, in which this process is `rank`.
    pub fn part(&self, id: u64, rank: usize, ranks: &[usize]) -> Self {
        let job_ranks = ranks.iter().map(|&rank| self.job_ranks[rank]).collect();
        Self {
            crowding: self.crowding.clone(),
            ..Self::new(id, rank, job_ranks, self.roster.clone())
        }
    }

    /// What the rendezvous told of `rank`.
    pub fn member(&self, rank: usize) -> Option<&Member> {
        self.entries.get(rank).map(|member| &**member)
    }

    /// Whether the job's ranks outnumber this machine's cores.
    pub fn is_crowded(&self) -> bool {
        (self.member(self.rank)).is_some_and(|own| self.crowding.ranks_per_core(own) > 1.0)
    }

    pub fn size(&self) -> usize {
        self.job_ranks.len()
    }

    /// The rank here of the job's rank `job_rank`.
    pub fn rank_of(&self, job_rank: usize) -> Option<usize> {
        self.ranks.get(&job_rank).copied()
    }

    /// "rank 1", with where to find it.
    pub fn name(&self, rank: usize) -> String {
        let (in_job, Some(member)) = (self.job_ranks[rank], self.member(rank)) else {
            return format!("rank {rank}");
        };
        let process = match member.launched_as.filter(|&launched| launched != in_job) {
            Some(launched) => format!("RANK={launched}, {}", member.name),
            None => member.name.clone(),
        };
        match in_job == rank {
            true => format!("rank {rank} ({process})"),
            false => format!("rank {rank} (rank {in_job} of the job, {process})"),
        }
    }

    /// A failure of the gang, for which `rank` is to blame because it did `what`.
    pub fn blame(&self, kind: ErrorKind, rank: usize, what: &str) -> Error {
        Error::new(kind, "gang", format!("{} {what}", self.name(rank))).blaming([rank])
    }

    /// The failure of a gang whose member, this rank, has reached `limit`.
    pub fn at_limit(&self, limit: Limit) -> Error {
        self.blame(ErrorKind::Io, self.rank, &limit.to_string())
    }

    /// The mismatch that `from` found in the bytes from `peer`, and describes as `text`.
    pub fn clash(&self, from: usize, peer: usize, text: &str) -> Error {
        let text = text.replace("this rank", &format!("rank {from}"));
        let what = format!("differs from rank {from}: {text}");
        self.blame(ErrorKind::Mismatch, peer, &what)
            .blaming([peer, from])
    }

    pub fn broken_link(&self, from: usize, to: usize, reason: &str) -> Error {
        let message = format!(
            "the link from rank {from} to {} failed: {reason}",
            self.name(to)
        );
        Error::new(ErrorKind::Link, "gang", message).blaming([to, from])
    }
}
