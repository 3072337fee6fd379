//! The side of rank 0: it waits for every rank, and then hands out the roster.

use super::client::find_other_rank_0;
use super::listener::{
    Arrival, EXCHANGE_LIMIT, MeetingListener, duplicate_rank, open, version_failure,
};
use super::{Admissions, JoinReply, JoinRequest, Joined, Meeting, Rendezvous, failure};
use crate::env::{JobId, SAME_JOB_ADVICE};
use crate::logging::warn;
use crate::net::{Connection, Inbound, Member, PROTOCOL, Roster, frame};
use crate::runtime::clock;
use crate::sys::{descriptors, limits::Limit};
use crate::{Error, ErrorKind, Result, text};
use smol::channel::Receiver;
use smol::future;
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

/// How long a failed rendezvous goes on telling ranks that arrive late.
const REFUSING: Duration = Duration::from_secs(2);
const WARN_AFTER: Duration = Duration::from_secs(60);
const SEARCH_PAUSE: Duration = Duration::from_millis(500);
/// The descriptors that rank 0 needs besides one for each rank.
const OWN_DESCRIPTORS: u64 = 24;

pub(super) async fn serve(rendezvous: &Rendezvous, started: Duration) -> Result<Joined> {
    check_descriptors(rendezvous.place.size)?;
    let (meeting, arrivals) = open(rendezvous, started).await?;
    let (listener, own) = rendezvous.listen()?;
    let mut server = Server {
        rendezvous,
        meeting: &meeting,
        own,
        members: (0..rendezvous.place.size).map(|_| None).collect(),
        missing: rendezvous.place.size - 1,
        contested: BTreeSet::new(),
        jobs: HashMap::new(),
        other_jobs: HashMap::new(),
        reached_itself: false,
        started,
        limit: rendezvous.timeout,
    };
    if let Err(error) = future::or(
        server.wait_for_all(&arrivals),
        watch_for_other_rank_0(rendezvous, &meeting),
    )
    .await
    {
        server.refuse_all(&arrivals, &error).await;
        return Err(error);
    }
    // Whoever asks from now on is a duplicate_rank, or early for the next rendezvous.
    drop(arrivals);
    let joined = (0..)
        .zip(server.members)
        .filter_map(|(rank, member)| member.map(|member| (rank, member)));
    let (connections, others): (Vec<_>, Vec<_>) = joined
        .map(|(rank, (connection, member))| ((rank, connection), member))
        .unzip();
    let roster = [vec![server.own], others].concat();
    let answer = frame(&JoinReply::Roster(roster.clone()));
    for (_, connection) in &connections {
        // A rank that cannot take it is soon found dead or silent.
        clock::within(EXCHANGE_LIMIT, connection.write(&answer)).await;
    }
    let roster = Roster::of_new_job(0, roster, rendezvous.secret.key);
    Ok(Joined {
        admissions: Admissions::new(&rendezvous.job, &roster, Some(meeting)),
        roster,
        listener,
        connections,
    })
}

fn check_descriptors(size: usize) -> Result<()> {
    let (needed, limit) = (size as u64 + OWN_DESCRIPTORS, descriptors::limit());
    if needed <= limit {
        return Ok(());
    }
    let message = format!(
        "rank 0 needs over {needed} descriptors for {size} ranks, but may open {limit}; \
         raise `ulimit -Hn`"
    );
    Err(Error::new(ErrorKind::Io, "rendezvous", message))
}

/// A second rank 0 on another host finds its own port free, so it has to go and look.
async fn watch_for_other_rank_0(rendezvous: &Rendezvous, meeting: &MeetingListener) -> Result<()> {
    loop {
        clock::sleep(SEARCH_PAUSE).await;
        let looking = find_other_rank_0(rendezvous, meeting.listener.contact.identity);
        if let Some(refusal) = clock::within(EXCHANGE_LIMIT, looking).await.flatten() {
            return Err(refusal);
        }
    }
}

/// The ranks that have asked to join so far.
struct Server<'a> {
    rendezvous: &'a Rendezvous,
    meeting: &'a MeetingListener,
    own: Member,
    members: Vec<Option<(Connection, Member)>>,
    missing: usize,
    /// The ranks that two processes have claimed.
    contested: BTreeSet<usize>,
    /// The members' identities, and the ranks that have each.
    jobs: HashMap<JobId, BTreeSet<usize>>,
    /// Those that were turned away, and the ranks that they claimed.
    other_jobs: HashMap<JobId, BTreeSet<usize>>,
    /// Whether the meeting place has been seen to lead to this listener.
    reached_itself: bool,
    started: Duration,
    /// When the first rank gives up, from `started`.
    limit: Duration,
}

impl Server<'_> {
    async fn wait_for_all(&mut self, arrivals: &Receiver<Arrival>) -> Result<()> {
        if let Meeting::Store { store, .. } = &self.rendezvous.meeting {
            let (key, contact) = (
                self.rendezvous.address_key(&**store),
                frame(&self.meeting.listener.contact),
            );
            let published = clock::within(self.limit, store.set(&key, &contact[4..])).await;
            published.ok_or_else(|| failure("the store does not answer"))??;
        }
        let mut warned = false;
        while self.missing > 0 {
            if let Some(Ok(arrival)) = clock::within(clock::TICK, arrivals.recv()).await {
                self.admit(arrival).await?;
                if self.missing == 0 || !arrivals.is_empty() {
                    continue;
                }
            }
            if self.meeting.listener.is_starved() {
                let message = format!("rank 0 ({}) {}", self.own.name, Limit::Descriptors);
                return Err(Error::new(ErrorKind::Io, "rendezvous", message).blaming([0]));
            }
            let waited = clock::since(self.started);
            if waited >= self.limit {
                return Err(self.absence(waited));
            }
            if waited >= WARN_AFTER && !std::mem::replace(&mut warned, true) {
                warn!("{}", self.absence(waited));
            }
        }
        Ok(())
    }

    async fn admit(&mut self, (inbound, request): Arrival) -> Result<()> {
        let Inbound {
            connection,
            rank,
            version,
            disagreement,
        } = inbound;
        if let Some(cause) = disagreement {
            return Err(cause.at_rendezvous(rank));
        }
        let Some(JoinRequest {
            job,
            size,
            member,
            time_left,
        }) = request
        else {
            return Err(version_failure(rank, version, PROTOCOL));
        };
        if member.contact.identity == self.meeting.listener.contact.identity {
            self.reached_itself = true;
            return Ok(());
        }
        // These come before the sizes, so that a process of another job does no harm.
        if let Some(ours) = self.conflict(&job) {
            let error = other_job(&job, &ours, rank, &member);
            let claims = self.other_jobs.entry(job.clone()).or_default();
            if claims.insert(rank) {
                warn!("{error}");
            }
            // Servers cannot tell whose clients are theirs, so the first to be complete join.
            let is_complete = claims.len() == job.ranks.len();
            if ours.ranks.contains(&0) || ours.ranks.clone().all(|rank| self.holder(rank).is_some())
            {
                refuse(&connection, &error).await;
                return Ok(());
            } else if !is_complete {
                clock::within(REFUSING, connection.send(&JoinReply::Later(None))).await;
                return Ok(());
            }
            self.evict(&ours, &job).await;
        }
        if let Some(first) = self.holder(rank) {
            let error = duplicate_rank(rank, first, &member);
            warn!("{error}");
            refuse(&connection, &error).await;
            self.contested.insert(rank);
            return Ok(());
        }
        let ours = self.members.len();
        if size != ours || rank >= size {
            let message = format!(
                "rank {rank} ({}) expects {size} ranks, but rank 0 expects {ours}; \
                 give every rank the same WORLD_SIZE",
                member.name
            );
            let error = failure(message).blaming([rank]);
            refuse(&connection, &error).await;
            return Err(error);
        }
        self.limit = self
            .limit
            .min(clock::since(self.started).saturating_add(time_left));
        self.jobs
            .retain(|_, ranks| !(ranks.remove(&rank) && ranks.is_empty()));
        self.jobs.entry(job).or_default().insert(rank);
        self.missing -= usize::from(self.members[rank].replace((connection, member)).is_none());
        Ok(())
    }

    /// The identity of a member that cannot be in one job with `job`.
    fn conflict(&self, job: &JobId) -> Option<JobId> {
        let is_alive = |&rank: &usize| self.holder(rank).is_some();
        let mut others = self.jobs.iter();
        let other = others.find(|(ours, ranks)| ours.excludes(job) && ranks.iter().any(is_alive));
        let own = Some(&self.rendezvous.job).filter(|own| own.excludes(job));
        own.or(other.map(|(ours, _)| ours)).cloned()
    }

    /// Refuses the members that belong to `old`, in favour of `new`.
    async fn evict(&mut self, old: &JobId, new: &JobId) {
        self.jobs.remove(old);
        self.other_jobs.remove(new);
        for rank in old.ranks.clone() {
            if let Some((connection, member)) = self.members.get_mut(rank).and_then(Option::take) {
                self.missing += 1;
                refuse(&connection, &other_job(old, new, rank, &member)).await;
            }
        }
    }

    /// The process that has `rank`. One that was restarted replaces its dead self.
    fn holder(&self, rank: usize) -> Option<&Member> {
        match self.members.get(rank)? {
            Some((connection, member)) => (!connection.has_ended()).then_some(member),
            None => (rank == 0).then_some(&self.own),
        }
    }

    fn absence(&self, waited: Duration) -> Error {
        let absent: Vec<_> = (1..self.members.len())
            .filter(|&rank| self.members[rank].is_none())
            .collect();
        let (names, size) = (text::ranks(&absent), self.members.len());
        let mut message = format!(
            "{names} of {size} did not join in {}",
            text::seconds(waited)
        );
        if !self.contested.is_empty() {
            let contested: Vec<_> = self.contested.iter().copied().collect();
            message += &format!("; two processes claimed {}", text::ranks(&contested));
        }
        if let Some(job) = self.other_jobs.keys().next() {
            message += &format!("; a process of {job} was refused: {SAME_JOB_ADVICE}");
        }
        if self.meeting.listener.wrong_secrets() > 0 {
            let advice = self.rendezvous.secret.advice();
            message += &format!("; a process with another secret was refused: {advice}");
        }
        if let Some(hint) = self.unreachability(waited) {
            message += &format!("; {hint}");
        }
        failure(message).blaming(absent)
    }

    /// Why other hosts may have been unable to reach this one.
    fn unreachability(&self, waited: Duration) -> Option<String> {
        let is_lost = !self.reached_itself && waited > 3 * SEARCH_PAUSE;
        match (self.rendezvous.exposure.only, &self.rendezvous.meeting) {
            (Some(only), _) => Some(format!(
                "the job listens only on {only}, so ranks on other hosts need another MASTER_ADDR \
                 on every rank"
            )),
            (None, Meeting::Address { hosts, .. }) if is_lost => Some(format!(
                "{} does not seem to be the host of rank 0 ({}): check MASTER_ADDR",
                hosts.join(" or "),
                self.own.name
            )),
            _ => None,
        }
    }

    async fn refuse_all(&self, arrivals: &Receiver<Arrival>, error: &Error) {
        for (connection, _) in self.members.iter().flatten() {
            refuse(connection, error).await;
        }
        // One of those who are missing is the culprit, and knows.
        let latecomers = async {
            for _ in 1..self.missing {
                let Ok((inbound, _)) = arrivals.recv().await else {
                    return;
                };
                refuse(&inbound.connection, error).await;
            }
        };
        if clock::since(self.started) < self.limit {
            clock::within(REFUSING, latecomers).await;
        }
    }
}

fn other_job(its: &JobId, ours: &JobId, rank: usize, member: &Member) -> Error {
    let message = format!(
        "rank {rank} ({}) of {its} is refused, because {ours} meets here; give each job its own \
         port, or {SAME_JOB_ADVICE}",
        member.name
    );
    failure(message).blaming([rank])
}

async fn refuse(connection: &Connection, error: &Error) {
    clock::within(
        REFUSING,
        connection.send(&JoinReply::Refused(error.clone())),
    )
    .await;
}
