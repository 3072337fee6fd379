//! How a gang's calls learn of failures, and report their own to the control thread.

use super::connections::Kind;
use super::failure::{FailureState, Scope};
use super::job::JobControl;
use super::messages::{Cause, ControlMessage, Departure, Urgency};
use super::monitors::Request;
use super::recorder::Recorder;
use super::task::Event;
use super::{Decision, Members, Suspicion};
use crate::net::Connection;
use crate::net::rendezvous::{Admissions, Joined};
use crate::sys::{
    blame::{Verdict, own_slot, report_blame},
    limits::Limit,
    process,
};
use crate::{Error, ErrorKind, Result, text};
use smol::channel::Receiver;
use std::sync::Arc;
use std::time::Duration;

/// How many of this rank's calls an error quotes.
const QUOTED: usize = 3;

/// Clones are handles to the same gang.
#[derive(Clone)]
pub(crate) struct GangHealth {
    pub members: Arc<Members>,
    pub recorder: Arc<Recorder>,
    pub failure: Arc<FailureState>,
    pub timeout: Duration,
    job: Option<Arc<JobControl>>,
}

impl GangHealth {
    /// That of a gang that is never more than this process.
    pub fn alone(members: Members, timeout: Duration) -> Self {
        Self::new(None, members, timeout)
    }

    /// Starts watching a job. Returns this rank's first gang, and the connections that peers make
    /// for links.
    pub fn of_job(
        joined: Joined,
        members: Members,
        timeout: Duration,
    ) -> (Self, Receiver<(usize, Connection)>) {
        JobControl::start(joined, |job| Self::new(Some(job), members, timeout))
    }

    /// That of another gang of the same job. Even a gang of one keeps the job, since it may grow.
    pub fn relative(&self, members: Members, timeout: Duration) -> Self {
        Self::new(self.job.clone(), members, timeout)
    }

    pub(super) fn new(job: Option<Arc<JobControl>>, members: Members, timeout: Duration) -> Self {
        let gang = Self {
            members: Arc::new(members),
            recorder: Arc::new(Recorder::new()),
            failure: Arc::default(),
            timeout,
            job,
        };
        if let Some(job) = &gang.job {
            job.enter(&gang);
        }
        gang
    }

    /// Whether other processes are in the gang.
    #[inline]
    pub fn has_peers(&self) -> bool {
        self.job.is_some() && self.members.size() > 1
    }

    pub fn admissions(&self) -> Option<&Arc<Admissions>> {
        self.job.as_ref().map(|job| &job.admissions)
    }

    /// Makes `connection` a control connection to the job's `rank`.
    pub fn adopt_connection(&self, rank: usize, connection: Connection) {
        if let Some(job) = &self.job {
            job.notify(Event::Accepted(rank, Kind::Control, connection));
        }
    }

    pub fn heartbeat_timeout(&self) -> Duration {
        let own = self.members.member(self.members.rank);
        own.map_or(Duration::ZERO, |own| own.heartbeat_timeout)
    }

    /// Fails the gang if a member has left without making the collective call that is due.
    pub fn misses_a_member(&self) -> bool {
        let (missed, due) = (self.failure.first_missed(), self.recorder.completed());
        missed.is_some_and(|(call, rank)| call <= due && self.fail_if_left(rank))
    }

    /// Fails the gang if `rank`, which is needed, has left it.
    pub fn fail_if_left(&self, rank: usize) -> bool {
        let (what, after) = match self.failure.departure(rank) {
            None => return false,
            Some(Some(Departure { calls, after, .. })) => (
                format!("left the gang after {calls} collective calls"),
                after,
            ),
            Some(None) => ("has left the gang, or died".into(), None),
        };
        let error = self.members.blame(ErrorKind::Left, rank, &what);
        self.announce(self.trace_back(error, after));
        true
    }

    /// Fails every call, and tells the other members unless the gang has failed already.
    pub fn fail(&self, error: Error) {
        let gave_up = error.kind() == ErrorKind::Cancelled;
        let job = self.job.as_ref().filter(|_| gave_up);
        let after = job.and_then(|job| job.first_cause());
        self.announce(self.trace_back(error, after));
    }

    /// Fails the gang because `rank` did `what`.
    pub fn blame(&self, kind: ErrorKind, rank: usize, what: &str) {
        self.fail(self.members.blame(kind, rank, what));
    }

    /// Fails the gang because this rank gave up, by doing `what`.
    pub fn cancel(&self, what: &str) {
        self.blame(ErrorKind::Cancelled, self.members.rank, what);
    }

    /// Fails the gang because this rank has reached a limit of its own.
    pub fn reach_limit(&self, limit: Limit) {
        self.fail(self.members.at_limit(limit));
    }

    /// Fails the gang because a future was dropped before it was done.
    pub fn abandon(&self, operation: &str) {
        match std::thread::panicking() {
            _ if process::is_forked() => {}
            true => self.cancel("panicked"),
            false => self.cancel(&format!("dropped its {operation} unfinished")),
        }
    }

    /// Tells the launcher whom `error` blames, for an error that leaves the gang working.
    #[cfg_attr(not(feature = "params"), allow(dead_code))]
    pub fn tell_launcher(&self, error: &Error) {
        let culprit = error.culprit().filter(|&rank| rank < self.members.size());
        let member = culprit.and_then(|rank| self.members.member(rank));
        report_blame(member.and_then(|member| member.slot), Verdict::Failed);
    }

    /// The gang's failure, as the error of `operation`. From now on every call fails.
    #[cold]
    pub fn error(&self, operation: &'static str) -> Error {
        self.failure.record_failure(None, Scope::EveryCall);
        let (failure, is_first_report) = self.failure.report();
        let failure = failure.unwrap_or_else(|| {
            Error::new(
                ErrorKind::Cancelled,
                "gang",
                "an earlier call did not finish",
            )
        });
        let is_fault = failure.kind() != ErrorKind::Closed;
        if let Some(job) = self.job.as_ref().filter(|_| is_first_report && is_fault) {
            let culprit = failure.culprit().map(|rank| self.members.job_ranks[rank]);
            let text = failure.message().into();
            job.note_failure(Cause { culprit, text });
            let slot = culprit.and_then(|rank| job.roster.member(rank).slot);
            report_blame(slot, Verdict::Failed);
            if failure.kind() == ErrorKind::Unresponsive {
                report_blame(slot, Verdict::Removed);
            }
        }
        let mut message = failure.message().to_owned();
        let report = self.recorder.report(u64::MAX);
        if report.started > 0 && is_fault {
            let quote = |(number, call): (u64, _)| format!("#{} {call}", number + 1);
            let calls: Vec<_> = report.calls().take(QUOTED).map(quote).collect();
            let calls = text::list(calls.into_iter().rev());
            message += &format!("; the last calls here were {calls}");
        }
        Error::new(failure.kind(), operation, message).blaming(failure.culprits().iter().copied())
    }

    /// Asks the hub to look into something.
    pub fn suspect(&self, suspicion: Suspicion) {
        self.tell_monitor(ControlMessage::Suspect(suspicion));
    }

    /// Has the hub compare the members' calls, since this rank has `waited` for no clear reason.
    pub fn check_for_mismatch(&self, waited: Duration) {
        let (call, urgency) = (self.recorder.completed(), Urgency::Check);
        self.recorder.note_stall(Suspicion::Stalled {
            call,
            waited,
            urgency,
        });
    }

    /// Makes sure that some hub watches this rank, after the first one has left.
    pub fn stay_watched(&self) {
        if self.failure.has_left(0) {
            self.tell_monitor(ControlMessage::Enter);
        }
    }

    /// Agrees with the other survivors on who they are. `outsiders` is that of the decision that
    /// made this gang, while the same shrink goes on, and otherwise 0.
    pub async fn vote(&self, outsiders: u32) -> Result<Decision> {
        self.cancel("has begun to shrink the gang");
        let Some(job) = self.job.as_ref().filter(|_| self.has_peers()) else {
            let completed = self.recorder.confirmed();
            return Ok(Decision {
                survivors: (0..self.members.size()).collect(),
                ended: Vec::new(),
                completed,
                known_calls: (completed, completed),
                outsiders,
                all_stood_still: false,
            });
        };
        let (answer, decision) = smol::channel::bounded(1);
        job.notify(Event::Request(Request::Vote {
            gang: self.members.id,
            outsiders,
            answer,
        }));
        let closed = || Error::new(ErrorKind::Closed, "shrink", "this rank has closed the gang");
        let decision = decision.recv().await.map_err(|_| closed())??;
        if decision.has_quorum() && decision.survivors.first() == Some(&self.members.rank) {
            let counted = |rank: &usize| {
                decision.survivors.binary_search(rank).is_ok() || decision.ended.contains(rank)
            };
            for rank in (0..self.members.size()).filter(|rank| !counted(rank)) {
                report_blame(
                    self.members.member(rank).and_then(|member| member.slot),
                    Verdict::Removed,
                );
            }
        }
        Ok(decision)
    }

    /// Tells the launcher that this rank has been let in as a newcomer.
    pub fn note_joined(&self) {
        report_blame(own_slot(), Verdict::Joined);
    }

    /// Tells the launcher that this gang's other members are in a gang without `ranks`.
    pub fn note_left_behind(&self, ranks: impl Iterator<Item = usize>) {
        for member in ranks.filter_map(|rank| self.members.member(rank)) {
            report_blame(member.slot, Verdict::LeftBehind);
        }
    }

    /// Fails the gang with `error`, and so does every attempt to shrink it.
    pub fn retire(&self, error: Error) {
        self.announce(error.clone());
        self.failure.record_removal(error);
    }

    /// The caller has got over its errors so far, so they explain nothing that it does later.
    pub fn forget_errors(&self) {
        if let Some(job) = &self.job {
            job.forget_failure();
        }
    }

    /// Tells the others that this rank is done with the gang. `closed` says that they all are.
    pub fn leave(&self, closed: bool) {
        let error = Error::new(ErrorKind::Closed, "gang", "this rank has closed the gang");
        self.failure.record_failure(Some(error), Scope::EveryCall);
        if let Some(job) = self.job.as_ref().filter(|_| !process::is_forked()) {
            job.forget_calls_of(&self.recorder);
            job.leave(Some(self.members.id), closed);
        }
    }

    /// Blames what a rank did after an error of its own, perhaps in another gang, on its cause.
    fn trace_back(&self, error: Error, after: Option<Cause>) -> Error {
        let Some(Cause { culprit, text }) = after else {
            return error;
        };
        let culprit = culprit.and_then(|culprit| self.members.rank_of(culprit));
        let message = format!("{}, having met an error: {text}", error.message());
        Error::new(error.kind(), "gang", message).blaming(culprit.or(error.culprit()))
    }

    fn announce(&self, error: Error) {
        if !self.failure.has_failed() {
            self.tell_monitor(ControlMessage::Failed(error.clone()));
        }
        self.failure.record_failure(Some(error), Scope::EveryCall);
    }

    fn tell_monitor(&self, message: ControlMessage) {
        if let Some(job) = &self.job {
            job.notify(Event::Request(Request::Message(self.members.id, message)));
        }
    }
}
