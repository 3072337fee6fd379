//! What a rank is doing, for `rallier status`.
//!
//! The control thread samples the flight recorder at each tick, so calls pay nothing for this.

use super::monitor::GangMonitor;
use crate::net::Member;
use crate::runtime::clock;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The share of time in calls is a mean over about this many ticks, which is half a minute.
const REMEMBERED_TICKS: u32 = 600;

#[derive(Default)]
pub(super) struct Activity {
    /// How many calls had started, and since when that is so.
    started: u64,
    since: Duration,
    ticks: u32,
    in_calls: f32,
}

/// One rank's answer. Ranks here are the job's.
#[derive(Serialize, Deserialize)]
pub(crate) struct RankReport {
    pub job: u64,
    pub rank: usize,
    pub gangs: Vec<GangReport>,
    /// The members of those gangs, if they were asked for.
    pub members: Vec<(usize, Member)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GangReport {
    pub id: u64,
    pub members: Vec<usize>,
    pub started: u64,
    pub completed: u64,
    /// The call that started last, and how long ago.
    pub last_call: Option<(String, Duration)>,
    pub in_calls: f32,
    /// The peer on whose link a collective sleeps.
    pub sleeps_on: Option<usize>,
    /// The peers of the sends and receives that sleep. None is any.
    pub messages: Vec<Option<usize>>,
    pub failure: Option<String>,
}

impl GangMonitor {
    pub fn sample(&mut self, now: Duration) {
        let (activity, (started, completed)) = (&mut self.activity, self.recorder.counts());
        if std::mem::replace(&mut activity.started, started) != started {
            activity.since = now;
        }
        if started > 0 && self.failure.is_none() {
            activity.ticks = REMEMBERED_TICKS.min(activity.ticks + 1);
            let sample = f32::from(started > completed);
            activity.in_calls += (sample - activity.in_calls) / activity.ticks as f32;
        }
    }

    pub fn describe(&self, now: Duration) -> GangReport {
        let (report, in_job) = (self.recorder.report(u64::MAX), &self.members.job_ranks);
        let age = match self.activity.started == report.started {
            true => clock::between(self.activity.since, now),
            false => Duration::ZERO,
        };
        let last_call = report.calls().next();
        let messages = self.recorder.message_waits().into_iter();
        GangReport {
            id: self.members.id,
            members: in_job.clone(),
            started: report.started,
            completed: report.completed,
            last_call: last_call.map(|(_, call)| (call.to_string(), age)),
            in_calls: self.activity.in_calls,
            sleeps_on: self.recorder.sleeps_on().map(|peer| in_job[peer]),
            messages: messages.map(|peer| Some(in_job[peer?])).collect(),
            failure: self.failure.as_ref().map(|error| error.message().into()),
        }
    }
}
