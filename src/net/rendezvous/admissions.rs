//! The members' side of joining late: where newcomers wait, and how they find that place.
//!
//! Rank 0 of the gang that grows is the job's *leader*. It publishes its address in the store, or
//! tells it to whoever holds the meeting port. It takes that port itself once it is free.

use super::visit::{Admission, Location, Visit};
use super::{Meeting, MeetingListener, Rendezvous, failure};
use crate::env::{JobId, SAME_JOB_ADVICE};
use crate::logging::warn;
use crate::net::{Connection, Member, Roster, frame};
use crate::runtime::{clock, control};
use crate::sys::{descriptors, lock};
use crate::{Error, ErrorKind};
use event_listener::Event;
use futures::future::join_all;
use smol::Task;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// How long a newcomer has to show that it is not frozen. The members wait meanwhile.
const PROBE_LIMIT: Duration = Duration::from_secs(1);
const ANNOUNCE_PAUSE: Duration = Duration::from_millis(250);
const PUBLISH_LIMIT: Duration = Duration::from_secs(2);
/// Any more try again later.
const MAX_WAITING: usize = 1024;

/// A process that has proved the key and its job, and waits to become a member.
pub(crate) struct Newcomer {
    pub connection: Connection,
    pub member: Member,
}

pub(crate) struct Admissions {
    job: JobId,
    roster: Arc<Roster>,
    state: Mutex<State>,
    arrivals: Event,
}

#[derive(Default)]
struct State {
    is_leader: bool,
    waiting: Vec<Newcomer>,
    /// It stays open while the job lives.
    meeting_listener: Option<Arc<MeetingListener>>,
    announcing: Option<Task<()>>,
}

impl Admissions {
    pub fn new(
        job: &JobId,
        roster: &Arc<Roster>,
        meeting_listener: Option<Arc<MeetingListener>>,
    ) -> Arc<Self> {
        if let Some(listener) = &meeting_listener {
            listener.set_running_job(roster);
        }
        Arc::new(Self {
            job: job.clone(),
            roster: roster.clone(),
            arrivals: Event::new(),
            state: Mutex::new(State {
                meeting_listener,
                ..State::default()
            }),
        })
    }

    /// Those of a job that no other process can find.
    pub(super) fn closed(roster: &Arc<Roster>) -> Arc<Self> {
        Arc::new(Self {
            job: JobId::default(),
            roster: roster.clone(),
            state: Mutex::default(),
            arrivals: Event::new(),
        })
    }

    /// Has newcomers come to this rank. A failure only keeps them out, so it is a warning.
    pub async fn lead(self: &Arc<Self>, rendezvous: &Arc<Rendezvous>) {
        let contact = &self.roster.own().contact;
        {
            let mut state = lock(&self.state);
            if let Some(listener) = &state.meeting_listener {
                listener.set_leader(contact);
            }
            if std::mem::replace(&mut state.is_leader, true) {
                return;
            }
            let holds_the_port = self.roster.rank == 0;
            if matches!(rendezvous.meeting, Meeting::Address { .. }) && !holds_the_port {
                let announcing = announce(Arc::downgrade(self), rendezvous.clone());
                state.announcing = Some(control::spawn(announcing));
            }
        }
        if let Meeting::Store { store, .. } = &rendezvous.meeting {
            let (key, contact) = (rendezvous.leader_key(&**store), frame(contact));
            let published = clock::within(PUBLISH_LIMIT, store.set(&key, &contact[4..])).await;
            if let Err(error) = published.unwrap_or(Err(failure("the store does not answer"))) {
                warn!("newcomers cannot find this job: {}", error.message());
            }
        }
    }

    /// Sends those who wait to look for another leader.
    pub fn resign(&self) {
        let mut state = lock(&self.state);
        (state.is_leader, state.announcing) = (false, None);
        state.waiting.clear();
    }

    /// Answers [`Visit::Locate`].
    pub fn location(&self) -> Location {
        let contact = &self.roster.own().contact;
        Location {
            host: contact.host,
            leader: Some(contact.clone()),
        }
    }

    /// Answers [`Visit::Newcomer`].
    pub async fn receive(&self, connection: Connection, job: JobId, member: Member) {
        if self.job.excludes(&job) {
            let (name, ours) = (&member.name, &self.job);
            let error = failure(format!(
                "the newcomer ({name}) of {job} is refused, because {ours} runs here; \
                 {SAME_JOB_ADVICE}"
            ));
            warn!("{error}");
            return drop(connection.send(&Admission::Refused(error)).await);
        }
        let mut state = lock(&self.state);
        state.waiting.retain(|each| !each.connection.has_ended());
        if state.is_leader && state.waiting.len() < MAX_WAITING {
            state.waiting.push(Newcomer { connection, member });
            descriptors::make_room_for(self.roster.len() + state.waiting.len());
            self.arrivals.notify(usize::MAX);
        }
    }

    pub fn has_newcomers(&self) -> bool {
        !lock(&self.state).waiting.is_empty()
    }

    #[cfg(feature = "params")]
    pub async fn newcomer_waits(&self) {
        loop {
            let arrival = self.arrivals.listen();
            if self.has_newcomers() {
                return;
            }
            arrival.await;
        }
    }

    /// Takes those of the first `most` newcomers that still answer.
    pub async fn take_newcomers(&self, most: usize) -> Vec<Newcomer> {
        let taken: Vec<_> = {
            let waiting = &mut lock(&self.state).waiting;
            waiting.drain(..most.min(waiting.len())).collect()
        };
        let probe = async |newcomer: Newcomer| {
            let exchange = async {
                newcomer.connection.send(&Admission::Probe).await?;
                newcomer.connection.recv::<()>().await
            };
            clock::within(PROBE_LIMIT, exchange).await?.ok()?;
            Some(newcomer)
        };
        let answered = join_all(taken.into_iter().map(probe)).await;
        answered.into_iter().flatten().collect()
    }

    /// Returns once the meeting port is free. If the job `has_ended`, newcomers stop waiting.
    pub async fn close(&self, has_ended: bool) {
        let state = std::mem::take(&mut *lock(&self.state));
        let message = "the job ended before it let this newcomer in";
        let refusal = Admission::Refused(Error::new(ErrorKind::Closed, "rendezvous", message));
        let launcher = |member: &Member| member.slot.map(|slot| slot.launcher);
        for Newcomer { connection, member } in state.waiting.iter().filter(|_| has_ended) {
            // The job's own launcher ends the replacements that it no longer needs.
            if launcher(member).is_none() || launcher(member) != launcher(self.roster.own()) {
                clock::within(PROBE_LIMIT, connection.send(&refusal)).await;
            }
        }
        if let Some(announcing) = state.announcing {
            announcing.cancel().await;
        }
        if let Some(listener) = state.meeting_listener {
            listener.close().await;
        }
    }

    /// Takes the meeting port on this host, if it is free. Returns what answers there.
    fn hold_port(&self, rendezvous: &Rendezvous, port: u16) -> Option<Arc<MeetingListener>> {
        let held = &mut lock(&self.state).meeting_listener;
        if held.is_none() {
            let listener = held.insert(MeetingListener::open(rendezvous, Some(port), None).ok()?);
            listener.set_running_job(&self.roster);
            listener.set_leader(&self.roster.own().contact);
        }
        held.clone()
    }
}

/// Tells the meeting address who leads, again and again, until that address leads to this rank.
async fn announce(admissions: Weak<Admissions>, rendezvous: Arc<Rendezvous>) {
    let Meeting::Address { hosts, port } = &rendezvous.meeting else {
        return;
    };
    while let Some(admissions) = admissions.upgrade() {
        let (own, roster) = (admissions.hold_port(&rendezvous, *port), &admissions.roster);
        let visit = Visit::Announce(roster.job, roster.own().contact.clone());
        let exchange = async {
            let candidates = rendezvous.addresses(hosts, *port).await.ok()?;
            let connection = visit.pay(&candidates, rendezvous.secret.key, None).await;
            connection.ok()?.recv::<Location>().await.ok()
        };
        let answer = clock::within(PUBLISH_LIMIT, exchange).await.flatten();
        if own.is_some() && answer.is_some_and(|answer| answer.host == roster.own().contact.host) {
            return;
        }
        drop((own, admissions));
        clock::sleep(ANNOUNCE_PAUSE).await;
    }
}
