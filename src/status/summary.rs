//! Works out from the ranks' reports who waits for whom.

use super::asking::Survey;
use super::{GangStatus, JobStatus, RankStatus};
use crate::health::GangReport;
use crate::text::printable;
use std::cmp::Reverse;
use std::time::Duration;

/// The ranks are asked at different moments, so their counts of calls compare only in a wait.
const LONG_CALL: Duration = Duration::from_millis(200);
/// The last rank spends at least this much less of its time in calls than any other.
const STANDS_OUT: f32 = 0.15;

impl Survey {
    /// What `rank` says of `gang`.
    fn part(&self, rank: usize, gang: &GangReport) -> Option<&GangReport> {
        let report = self.reports.get(&rank)?.as_ref().ok()?;
        report.gangs.iter().find(|each| each.id == gang.id)
    }

    fn waits_for(&self, rank: usize, gang: &GangReport) -> Vec<usize> {
        let mut ranks = Vec::new();
        let others = || gang.members.iter().copied().filter(|&each| each != rank);
        let is_long = (gang.last_call.as_ref()).is_some_and(|&(_, age)| age >= LONG_CALL);
        if gang.started > gang.completed {
            let is_behind =
                |&peer: &usize| (self.part(peer, gang)).is_none_or(|it| it.started < gang.started);
            ranks.extend(others().filter(|_| is_long).filter(is_behind));
            if ranks.is_empty() {
                ranks.extend(gang.sleeps_on);
            }
        }
        for &peer in &gang.messages {
            ranks.extend(others().filter(|&each| peer.is_none_or(|peer| peer == each)));
        }
        ranks.sort();
        ranks.dedup();
        ranks
    }

    /// The rank that comes last waits least.
    fn usually_last(&self) -> Option<usize> {
        let gangs = self.reports.values().flatten().flat_map(|each| &each.gangs);
        let working = gangs.filter(|gang| gang.failure.is_none());
        let gang = working.max_by_key(|gang| (gang.members.len(), gang.started))?;
        let share = |&rank: &usize| Some((self.part(rank, gang)?.in_calls, rank));
        let mut shares: Vec<_> = gang.members.iter().map(share).collect::<Option<_>>()?;
        shares.sort_by(|one, other| one.0.total_cmp(&other.0));
        let (&(least, rank), &(next, _)) = shares.first().zip(shares.get(1))?;
        (next - least >= STANDS_OUT).then_some(rank)
    }
}

pub(super) fn summarise(survey: &Survey) -> JobStatus {
    let describe = |rank: usize, gang: &GangReport| GangStatus {
        id: format!("{:016x}", gang.id),
        members: gang.members.clone(),
        calls: gang.started,
        last_call: gang.last_call.clone().map(|(call, _)| printable(call)),
        age: gang.last_call.as_ref().map(|(_, age)| age.as_secs_f64()),
        is_in_call: gang.started > gang.completed && gang.failure.is_none(),
        waits_for: match gang.failure {
            None => survey.waits_for(rank, gang),
            Some(_) => Vec::new(),
        },
        time_in_calls: gang.in_calls,
        failure: gang.failure.clone().map(printable),
    };
    let ranks = survey.reports.iter().map(|(&rank, report)| {
        let gangs = report.iter().flat_map(|report| &report.gangs);
        let mut gangs: Vec<_> = gangs.map(|gang| describe(rank, gang)).collect();
        gangs.sort_by_key(|gang| Reverse(gang.members.len()));
        RankStatus {
            rank,
            host: printable(survey.members[&rank].host_name.clone()),
            pid: survey.members[&rank].pid,
            problem: report.as_ref().err().cloned(),
            gangs,
        }
    });
    JobStatus {
        id: format!("{:016x}", survey.job),
        ranks: ranks.collect(),
        usually_last: survey.usually_last(),
    }
}
