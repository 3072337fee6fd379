//! A job's control task, as the threads that make calls reach it.

use super::GangHealth;
use super::messages::Cause;
use super::monitors::Request;
use super::recorder::Recorder;
use super::task::{self, Event};
use crate::net::rendezvous::{Admissions, Joined};
use crate::net::{Connection, Roster};
use crate::runtime::{clock, control};
use crate::sys::blame::{Verdict, own_slot, report_blame};
use crate::sys::{lock, process};
use smol::channel::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::Duration;

/// The longest that leaving a gang waits for its goodbyes to be sent.
pub(super) const LINGER: Duration = Duration::from_secs(2);
/// An error explains why its caller leaves, until the caller has completed a later call in some
/// other gang, or this long has passed.
const ERROR_LIFETIME: Duration = Duration::from_secs(60);

static JOBS: Mutex<Vec<Weak<JobControl>>> = Mutex::new(Vec::new());

pub(super) struct JobControl {
    pub roster: Arc<Roster>,
    pub admissions: Arc<Admissions>,
    events: Sender<Event>,
    /// Those of the gangs that this rank is in.
    recorders: Mutex<Vec<Weak<Recorder>>>,
    /// Until the caller has got over it.
    first_failure: Mutex<Option<Failure>>,
}

struct Failure {
    at: Duration,
    cause: Cause,
    /// The recorders of this process, and how many calls each had started by then.
    calls: Vec<(Weak<Recorder>, u64)>,
}

impl JobControl {
    /// Starts the task, which runs while the job has a gang. So `enter` makes the first one.
    /// The receiver gets the connections that peers make for links.
    pub fn start<T>(
        joined: Joined,
        enter: impl FnOnce(Arc<Self>) -> T,
    ) -> (T, Receiver<(usize, Connection)>) {
        let (job, inbox) = Self::unstarted(joined.roster.clone(), joined.admissions.clone());
        let (links, requests) = channel::unbounded();
        let mut jobs = lock(&JOBS);
        if jobs.is_empty() {
            // A process that exits without dropping its gangs has still left them, not died.
            process::on_exit(|| all_jobs().iter().for_each(|job| job.leave(None, false)));
        }
        jobs.retain(|job| job.strong_count() > 0);
        jobs.push(Arc::downgrade(&job));
        drop(jobs);
        let root = enter(job.clone());
        control::spawn(task::run(job, inbox, joined, links)).detach();
        (root, requests)
    }

    /// The receiver is for whoever plays the task.
    pub fn unstarted(
        roster: Arc<Roster>,
        admissions: Arc<Admissions>,
    ) -> (Arc<Self>, Receiver<Event>) {
        let (events, inbox) = channel::unbounded();
        let job = Self {
            roster,
            admissions,
            events,
            recorders: Mutex::default(),
            first_failure: Mutex::default(),
        };
        (Arc::new(job), inbox)
    }

    pub fn enter(&self, gang: &GangHealth) {
        lock(&self.recorders).push(Arc::downgrade(&gang.recorder));
        if let Some(failure) = &mut *lock(&self.first_failure) {
            failure.calls.push((Arc::downgrade(&gang.recorder), 0));
        }
        self.notify(Event::Request(Request::Enter(gang.clone())));
    }

    /// Its gang is being left, so this is the last look at it.
    pub fn forget_calls_of(&self, recorder: &Arc<Recorder>) {
        all_jobs().iter().for_each(|job| drop(job.recent_failure()));
        lock(&self.recorders).retain(|each| each.as_ptr() != Arc::as_ptr(recorder));
    }

    /// Notes an error that a caller was given.
    pub fn note_failure(&self, cause: Cause) {
        if self.recent_failure().is_some() {
            return;
        }
        // A process that is several ranks has as many callers.
        let is_callers =
            |job: &Arc<Self>| std::ptr::eq(&**job, self) || job.is_one_rank() && self.is_one_rank();
        let jobs = all_jobs().into_iter().filter(is_callers);
        let recorders = jobs.flat_map(|job| lock(&job.recorders).clone());
        let started = |each: Weak<Recorder>| Some((each.clone(), each.upgrade()?.counts().0));
        let (at, calls) = (clock::now(), recorders.filter_map(started).collect());
        *lock(&self.first_failure) = Some(Failure { at, cause, calls });
    }

    pub fn forget_failure(&self) {
        self.forget_failure_if(|_| true);
    }

    fn forget_failure_if(&self, test: impl FnOnce(&mut Failure) -> bool) {
        // Under the lock, so that the launcher never hears this after the next failure.
        let mut failure = lock(&self.first_failure);
        if failure.take_if(test).is_some() {
            report_blame(own_slot(), Verdict::Recovered);
        }
    }

    /// The first error that this process was given: in this job, or else in another of its jobs.
    pub fn first_cause(&self) -> Option<Cause> {
        self.recent_failure().or_else(|| {
            all_jobs().iter().find_map(|job| {
                let Cause { culprit, text } = job.recent_failure()?;
                let process = culprit.map(|rank| job.roster.member(rank).process);
                let mut members = self.roster.members().into_iter();
                let culprit = members.find(|(_, each)| Some(each.process) == process);
                let culprit = culprit.map(|(rank, _)| rank);
                // A process that is several ranks has as many callers.
                (job.is_one_rank() && self.is_one_rank()).then_some(Cause { culprit, text })
            })
        })
    }

    pub fn notify(&self, event: Event) {
        // The control task ends only after the last gang has been left. A forked child has none.
        if !process::is_forked() {
            let _ = self.events.try_send(event);
        }
    }

    /// Leaves one gang, or all, and waits briefly for the others to be told.
    pub fn leave(&self, gang: Option<u64>, closed: bool) {
        // Unlike a future, this channel still works while the process exits.
        let (done, told) = mpsc::channel();
        self.notify(Event::Leave { gang, closed, done });
        let _ = told.recv_timeout(LINGER + LINGER / 2);
    }

    pub fn recent_failure(&self) -> Option<Cause> {
        let has_gone_on = |(recorder, started): &(Weak<Recorder>, u64)| {
            recorder
                .upgrade()
                .is_some_and(|recorder| recorder.has_gone_on_from(*started))
        };
        self.forget_failure_if(|failure| {
            clock::since(failure.at) >= ERROR_LIFETIME || failure.calls.iter().any(has_gone_on)
        });
        lock(&self.first_failure)
            .as_ref()
            .map(|failure| failure.cause.clone())
    }

    fn is_one_rank(&self) -> bool {
        let (own, members) = (self.roster.own().process, self.roster.members());
        members
            .iter()
            .filter(|(_, each)| each.process == own)
            .count()
            == 1
    }
}

fn all_jobs() -> Vec<Arc<JobControl>> {
    lock(&JOBS).iter().filter_map(Weak::upgrade).collect()
}
