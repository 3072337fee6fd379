//! The side of a process that joins a running job.

use super::client::{AttemptError, Attempts, LONGEST_PAUSE};
use super::visit::{self, Admission, Location, Visit, Welcome};
use super::{Admissions, Joined, Meeting, MeetingListener, Rendezvous, failure};
use crate::net::{Contact, Roster, Route};
use crate::runtime::{clock, control};
use crate::sys::{descriptors, host::host_key};
use crate::{Result, text};
use smol::future;
use std::sync::Arc;
use std::time::Duration;

/// How long the meeting port must have had no listener before a newcomer takes it. A member is
/// the better holder, since it stays.
const VACANCY: Duration = Duration::from_secs(1);
/// How often a newcomer that waits makes sure that the job has no other leader by now.
const RECHECK: Duration = Duration::from_secs(2);

/// A newcomer that the members have let in.
pub(crate) struct Admitted {
    pub joined: Joined,
    /// The job's ranks that are in its gang, in their order.
    pub job_ranks: Vec<usize>,
    pub terms: Vec<u8>,
}

impl Rendezvous {
    /// Waits until a gang of the running job grows, or the timeout has passed since `started`.
    pub async fn join_late(&self, started: Duration) -> Result<Admitted> {
        control::start("rendezvous")?;
        let mut applicant = Applicant {
            rendezvous: self,
            meeting_listener: None,
            vacant_since: clock::now(),
        };
        let late = |reason| {
            let time = text::seconds(self.timeout);
            failure(format!(
                "this newcomer was not let in within {time}: {reason}"
            ))
        };
        let waiting = "this newcomer is still looking for the job".into();
        let mut attempts = Attempts::new(self, started, waiting);
        loop {
            match applicant.attempt(started).await {
                Ok(admitted) => return Ok(admitted),
                Err(error) => attempts.pause_after(error, late).await?,
            }
        }
    }
}

struct Applicant<'a> {
    rendezvous: &'a Rendezvous,
    /// Held if no member is left on the meeting host, so that the leader can announce itself.
    meeting_listener: Option<Arc<MeetingListener>>,
    vacant_since: Duration,
}

impl Applicant<'_> {
    async fn attempt(&mut self, started: Duration) -> Result<Admitted, AttemptError> {
        let time_left = || self.rendezvous.time_left(started).max(LONGEST_PAUSE);
        let located = clock::within(time_left(), self.locate()).await;
        let leader = match located.ok_or(AttemptError::TimedOut)? {
            Ok(leader) => leader,
            Err(error) => {
                self.stand_in_for_rank_0();
                return Err(error);
            }
        };
        let moved = async {
            loop {
                clock::sleep(RECHECK).await;
                if self
                    .locate()
                    .await
                    .is_ok_and(|now| now.identity != leader.identity)
                {
                    return Err(AttemptError::Transient("the job's leader changed".into()));
                }
            }
        };
        let applied = clock::within(time_left(), future::or(self.apply(&leader), moved)).await;
        let no_grow = || AttemptError::Transient("the job runs, but has not called grow".into());
        applied.ok_or_else(no_grow)?
    }

    /// Holds the meeting port while nobody else does, and while no job wants to start there.
    fn stand_in_for_rank_0(&mut self) {
        let Meeting::Address { port, .. } = self.rendezvous.meeting else {
            return;
        };
        let is_wanted = |listener: &mut Arc<MeetingListener>| listener.is_wanted();
        if self.meeting_listener.take_if(is_wanted).is_some() {
            self.vacant_since = clock::now();
        } else if self.meeting_listener.is_none() && clock::since(self.vacant_since) >= VACANCY {
            self.meeting_listener = MeetingListener::open(self.rendezvous, Some(port), None).ok();
        }
    }

    /// The member that takes newcomers.
    async fn locate(&self) -> Result<Contact, AttemptError> {
        let rendezvous = self.rendezvous;
        let (hosts, port) = match &rendezvous.meeting {
            Meeting::Address { hosts, port } => (hosts, *port),
            Meeting::Store { store, host } => {
                let key = rendezvous.leader_key(&**store);
                let published = rendezvous.published_contact(&**store, &key, host.as_deref());
                return published.await;
            }
        };
        let (candidates, place) = (rendezvous.addresses(hosts, port).await?, rendezvous.place());
        let asked = Visit::Locate.pay(&candidates, rendezvous.secret.key, None);
        let connection = (asked.await).map_err(|error| rendezvous.explain(error, &place))?;
        let Location { host, leader } = connection.recv().await.map_err(hung_up)?;
        let mut leader =
            leader.ok_or_else(|| AttemptError::Transient(format!("no job runs at {place}")))?;
        if let Some((_, reached)) = connection.addresses().filter(|_| leader.host == host) {
            leader.prefer(reached);
        }
        Ok(leader)
    }

    /// Each application has a listener of its own: members take an earlier one's end for an exit.
    async fn apply(&self, leader: &Contact) -> Result<Admitted, AttemptError> {
        let (rendezvous, key) = (self.rendezvous, self.rendezvous.secret.key);
        let candidates = leader.candidates(host_key(), Route::Best);
        let connection = visit::dial(&candidates, key, Some(leader.identity)).await;
        let connection =
            connection.map_err(|error| rendezvous.explain(error, &leader.to_string()))?;
        let (listener, mut member) = rendezvous.listen()?;
        let route = connection.addresses();
        if let Some((own, _)) = route {
            member.contact.prefer(own);
        }
        let request = Visit::Newcomer(rendezvous.job.clone(), Box::new(member));
        connection.send(&request).await.map_err(hung_up)?;
        let Welcome {
            job,
            rank,
            sponsor,
            mut members,
            terms,
        } = loop {
            match connection.recv().await.map_err(hung_up)? {
                Admission::Probe => connection.send(&()).await.map_err(hung_up)?,
                Admission::Refused(error) => return Err(error.into()),
                Admission::Welcome(welcome) => break welcome,
            }
        };
        let job_ranks: Vec<_> = members.iter().map(|&(rank, _)| rank).collect();
        if rank == sponsor || ![rank, sponsor].iter().all(|each| job_ranks.contains(each)) {
            return Err(failure("the job sent a roster that lacks this newcomer").into());
        }
        for (_, member) in members.iter_mut() {
            if let Some((_, reached)) = route.filter(|_| member.contact.host == leader.host) {
                member.contact.prefer(reached);
            }
        }
        descriptors::make_room_for(members.len());
        let roster = Roster::new(job, rank, members, key);
        let joined = Joined {
            admissions: Admissions::new(&rendezvous.job, &roster, self.meeting_listener.clone()),
            roster,
            listener,
            connections: vec![(sponsor, connection)],
        };
        Ok(Admitted {
            joined,
            job_ranks,
            terms,
        })
    }
}

fn hung_up(error: std::io::Error) -> AttemptError {
    AttemptError::Transient(format!("the job hung up: {error}"))
}
