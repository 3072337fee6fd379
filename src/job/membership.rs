//! This rank's place in one gang: what its calls share with the control thread.

use super::actor::Event;
use super::notes::{Cause, Departure, Note};
use super::opening::Slots;
use super::recorder::Recorder;
use super::{Decision, Job, Suspicion};
use crate::control::{Wakers, lock};
use crate::{Error, ErrorKind, Result, text};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How many of this rank's calls an error quotes.
const QUOTED: usize = 3;

pub(crate) struct Membership {
    /// None for a gang that was never more than this process.
    pub job: Option<Arc<Job>>,
    pub id: u64,
    pub rank: usize,
    /// Each member's rank in the job.
    pub members: Vec<usize>,
    ranks: HashMap<usize, usize>,
    pub timeout: Duration,
    pub high_priority: bool,
    pub recorder: Recorder,
    pub wakers: Arc<Wakers>,
    /// Set once `fate` holds anything, so that a healthy call need not lock it.
    alarm: AtomicBool,
    fate: Mutex<Fate>,
    pub(super) slots: Mutex<Slots>,
}

#[derive(Default)]
struct Fate {
    /// The first cause. It never changes.
    failure: Option<Error>,
    /// How far the failure reaches.
    reach: Reach,
    /// With each one's goodbye, unless that was lost.
    departures: BTreeMap<usize, Option<Departure>>,
    /// The first call that a departed member did not make, and that member.
    first_missed: Option<(u64, usize)>,
    reported: bool,
    /// Why the others go on without this rank.
    removal: Option<Error>,
    hub: usize,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) enum Reach {
    /// A member has just died. It may have done its part of the calls that are running.
    #[default]
    NoCallYet,
    /// Calls may still finish with what has arrived.
    CallsThatWait,
    EveryCall,
}

impl Membership {
    pub fn new(
        job: Option<Arc<Job>>,
        id: u64,
        rank: usize,
        members: Vec<usize>,
        timeout: Duration,
        high_priority: bool,
    ) -> Arc<Self> {
        let gang = Arc::new(Self {
            job,
            id,
            rank,
            ranks: members.iter().copied().zip(0..).collect(),
            members,
            timeout,
            high_priority,
            recorder: Recorder::new(),
            wakers: Wakers::new(),
            alarm: AtomicBool::new(false),
            fate: Mutex::default(),
            slots: Mutex::default(),
        });
        if let Some(job) = &gang.job {
            lock(&job.gangs).insert(id, Arc::downgrade(&gang));
            job.notify(Event::Enter(gang.clone()));
        }
        gang
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The rank here of the job's rank `job_rank`.
    pub fn rank_of(&self, job_rank: usize) -> Option<usize> {
        self.ranks.get(&job_rank).copied()
    }

    /// "rank 1", with where to find it.
    pub fn name(&self, rank: usize) -> String {
        let (in_job, Some(job)) = (self.members[rank], &self.job) else {
            return format!("rank {rank}");
        };
        let member = &job.roster[in_job];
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

    #[inline]
    pub fn is_alarmed(&self) -> bool {
        self.alarm.load(Acquire)
    }

    /// Whether the gang has failed in a way that stops a call from starting. One that receives
    /// may still drain what a dead member sent.
    pub fn stops_start(&self, receives: bool) -> bool {
        let fate = lock(&self.fate);
        fate.failure.is_some() && (fate.reach == Reach::EveryCall || !receives)
    }

    /// Whether the gang has failed in a way that ends every wait.
    pub fn stops_waiting(&self) -> bool {
        self.is_alarmed() && lock(&self.fate).reach >= Reach::CallsThatWait
    }

    pub fn has_failed(&self) -> bool {
        self.is_alarmed() && lock(&self.fate).failure.is_some()
    }

    /// Fails the gang if a member has left without making the collective call that is due.
    pub fn misses_a_member(&self) -> bool {
        let missed = lock(&self.fate).first_missed;
        let due = self.recorder.completed();
        missed.is_some_and(|(call, rank)| call <= due && self.fail_if_left(rank))
    }

    pub fn has_left(&self, rank: usize) -> bool {
        self.is_alarmed() && lock(&self.fate).departures.contains_key(&rank)
    }

    /// Fails the gang if `rank`, which is needed, has left it.
    pub fn fail_if_left(&self, rank: usize) -> bool {
        let Some(departure) = lock(&self.fate).departures.get(&rank).cloned() else {
            return false;
        };
        let (what, after) = match departure {
            Some(Departure { calls, after, .. }) => (
                format!("left the gang after {calls} collective calls"),
                after,
            ),
            None => ("has left the gang, or died".into(), None),
        };
        self.announce(self.trace_back(self.blame(ErrorKind::Left, rank, &what), after));
        true
    }

    /// Blames what a rank did after an error of its own, perhaps in another gang, on its cause.
    fn trace_back(&self, error: Error, after: Option<Cause>) -> Error {
        let Some(Cause { culprit, text }) = after else {
            return error;
        };
        let culprit = culprit.and_then(|culprit| self.rank_of(culprit));
        let message = format!("{}, having met an error: {text}", error.message());
        Error::new(error.kind(), "gang", message).blaming(culprit.or(error.culprit()))
    }

    /// Fails every call, and tells the other members unless the gang has failed already.
    pub fn fail(&self, error: Error) {
        let gave_up = error.kind() == ErrorKind::Cancelled;
        let job = self.job.as_ref().filter(|_| gave_up);
        let after = job.and_then(|job| job.first_cause());
        self.announce(self.trace_back(error, after));
    }

    fn announce(&self, error: Error) {
        if let Some(job) = self.job.as_ref().filter(|_| !self.has_failed()) {
            job.notify(Event::Note(job.rank, self.id, Note::Failed(error.clone())));
        }
        self.suffer(Some(error), Reach::EveryCall);
    }

    /// Records a failure, or lets the known one reach further.
    pub(super) fn suffer(&self, error: Option<Error>, reach: Reach) {
        let mut fate = lock(&self.fate);
        fate.failure = fate.failure.take().or(error);
        if reach > fate.reach {
            fate.reach = reach;
        }
        self.alarm.store(true, Release);
        drop(fate);
        self.wakers.wake_all();
    }

    pub(super) fn suffer_removal(&self, error: Error) {
        lock(&self.fate).removal = Some(error.clone());
        self.suffer(Some(error), Reach::EveryCall);
    }

    /// Why the others go on without this rank, if they do.
    pub fn removal(&self) -> Option<Error> {
        lock(&self.fate).removal.clone()
    }

    pub(super) fn note_hub(&self, hub: usize) {
        lock(&self.fate).hub = hub;
    }

    /// The member that looks into suspicions.
    pub fn hub(&self) -> usize {
        lock(&self.fate).hub
    }

    pub fn heartbeat_timeout(&self) -> Duration {
        let own = |job: &Arc<Job>| job.roster[job.rank].heartbeat_timeout;
        self.job.as_ref().map_or(Duration::ZERO, own)
    }

    pub(super) fn note_departure(&self, rank: usize, departure: Option<Departure>) {
        let mut fate = lock(&self.fate);
        if let Some(Departure { calls, .. }) = departure
            && fate.first_missed.is_none_or(|(call, _)| calls < call)
        {
            fate.first_missed = Some((calls, rank));
        }
        fate.departures.insert(rank, departure);
        self.alarm.store(true, Release);
        drop(fate);
        self.wakers.wake_all();
    }

    /// The gang's failure, as the error of `operation`. From now on every call fails.
    #[cold]
    pub fn error(&self, operation: &'static str) -> Error {
        self.suffer(None, Reach::EveryCall);
        let mut fate = lock(&self.fate);
        let first_report = !std::mem::replace(&mut fate.reported, true);
        let unknown = || {
            Error::new(
                ErrorKind::Cancelled,
                "gang",
                "an earlier call did not finish",
            )
        };
        let failure = fate.failure.clone().unwrap_or_else(unknown);
        drop(fate);
        if let Some(job) = &self.job
            && first_report
            && failure.kind() != ErrorKind::Closed
        {
            let culprit = failure.culprit().map(|rank| self.members[rank]);
            let text = failure.message().into();
            job.note_failure(Cause { culprit, text });
            if let Some(culprit) = culprit.and_then(|rank| job.roster[rank].launched_as) {
                crate::launch::report_blame(culprit);
            }
        }
        let mut message = failure.message().to_owned();
        let report = self.recorder.report(u64::MAX);
        if report.started > 0 && failure.kind() != ErrorKind::Closed {
            let quote = |(number, call): (u64, _)| format!("#{} {call}", number + 1);
            let calls: Vec<_> = report.calls().take(QUOTED).map(quote).collect();
            message += &format!(
                "; the last calls here were {}",
                text::list(calls.into_iter().rev())
            );
        }
        Error::new(failure.kind(), operation, message).blaming(failure.culprits().iter().copied())
    }

    /// Asks the hub to look into something.
    pub fn suspect(&self, suspicion: Suspicion) {
        if let Some(job) = &self.job {
            job.notify(Event::Note(job.rank, self.id, Note::Suspect(suspicion)));
        }
    }

    /// Makes sure that some hub watches this rank, after the first one has left.
    pub fn stay_watched(&self) {
        if let Some(job) = self.job.as_ref().filter(|_| self.has_left(0)) {
            job.notify(Event::Note(job.rank, self.id, Note::Enter));
        }
    }

    /// Agrees with the other survivors on who they are. `outsiders` is that of the decision that
    /// made this gang, while the same shrink goes on, and otherwise 0.
    pub async fn vote(&self, outsiders: u32) -> Result<Decision> {
        self.fail(self.blame(
            ErrorKind::Cancelled,
            self.rank,
            "has begun to shrink the gang",
        ));
        let Some(job) = &self.job else {
            let (survivors, completed) = ((0..self.size()).collect(), self.recorder.completed());
            return Ok(Decision {
                survivors,
                ended: Vec::new(),
                completed,
                outsiders,
                overslept: false,
            });
        };
        let (answer, decision) = async_channel::bounded(1);
        job.notify(Event::Vote {
            gang: self.id,
            outsiders,
            answer,
        });
        let closed = || Error::new(ErrorKind::Closed, "shrink", "this rank has closed the gang");
        decision.recv().await.map_err(|_| closed())?
    }

    /// The caller has got over its errors so far, so they explain nothing that it does later.
    pub fn forget_errors(&self) {
        if let Some(job) = &self.job {
            *lock(&job.first_failure) = None;
        }
    }

    /// Tells the others that this rank is done with the gang. `closed` says that they all are.
    pub fn leave(&self, closed: bool) {
        let error = Error::new(ErrorKind::Closed, "gang", "this rank has closed the gang");
        self.suffer(Some(error), Reach::EveryCall);
        if let Some(job) = &self.job {
            job.leave(Some(self.id), closed);
        }
        self.close_slots();
    }
}
