//! How a job ended, and which rank was the first cause.

use crate::sys::blame::Blame;
use crate::sys::signals;
use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// A rank that ends this long after an error has got over it, and fails for its own reasons.
const BLAME_LASTS: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub(super) struct Exit {
    pub rank: usize,
    /// Its number among the launcher's processes. A replacement's is beyond the ranks.
    pub index: usize,
    /// How many of the job's first ranks are servers.
    pub servers: usize,
    pub status: ExitStatus,
    pub at: Instant,
    /// Whether the launcher had told it to end, because another rank had failed.
    pub forced: bool,
    /// Whether the job went on without it, or it was a replacement that was never let in.
    pub is_excused: bool,
}

impl Exit {
    pub fn is_server(&self) -> bool {
        self.rank < self.servers
    }

    fn name(&self) -> String {
        match self.rank.checked_sub(self.servers) {
            _ if self.servers == 0 => format!("rank {}", self.rank),
            Some(client) => format!("client {client} (global rank {})", self.rank),
            None => format!("server {0} (global rank {0})", self.rank),
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.name())?;
        match self.status.signal() {
            Some(signal) => write!(f, "was killed by {}", signals::name(signal)),
            None => write!(f, "exited with status {}", code_of(self.status)),
        }
    }
}

fn code_of(status: ExitStatus) -> u8 {
    let by_signal = status.signal().map(|signal| 128 + signal);
    by_signal.or(status.code()).unwrap_or(1) as u8
}

/// How a job of [`Launch`](super::Launch) ended. Its text says so in a line.
#[derive(Clone, Debug)]
#[must_use = "the job may have failed"]
pub struct Outcome {
    statuses: Vec<ExitStatus>,
    failure: Option<Failure>,
    /// Why some of the output could not be written.
    lost_output: Option<String>,
}

#[derive(Clone, Debug)]
enum Failure {
    /// The first cause ended with a failure of its own.
    Failed(Exit),
    /// The first cause left early or never ended, and `victim` failed because of that.
    Blamed { culprit: Exit, victim: Exit },
    /// The launcher got this signal, and the ranks did not all end well.
    Signalled(i32),
}

impl Outcome {
    /// `exits` has every process, in the order in which they ended; `blames` is in order too.
    /// `signal` is the one that ended the job, if it came before any failure did.
    pub(super) fn judge(
        exits: &[Exit],
        blames: &[Blame],
        min_ranks: usize,
        signal: Option<i32>,
    ) -> Self {
        let mut by_index = exits.to_vec();
        by_index.sort_by_key(|exit| exit.index);
        let succeeded = exits.iter().filter(|e| e.status.success() && !e.forced);
        let job_failed = succeeded.filter(|e| !e.is_server()).count() < min_ranks
            || exits.iter().any(|e| e.is_server() && !e.status.success());
        let failed = || exits.iter().filter(|exit| !exit.status.success());
        let first = failed().find(|exit| !exit.is_excused).or(failed().next());
        let failure = first.filter(|_| job_failed).map(|&victim| {
            // A server tells its clients why it fails before it exits, so they may end first.
            let failed_earlier = |server: &Exit| {
                let blamed = |blame: &Blame| blame.reporter == server.index && blame.at < victim.at;
                server.is_server() && !server.status.success() && blames.iter().any(blamed)
            };
            let start = by_index
                .iter()
                .copied()
                .find(failed_earlier)
                .unwrap_or(victim);
            let culprit = first_cause(start, &by_index, blames);
            match signal {
                Some(signal) => Failure::Signalled(signal),
                None if culprit.status.success() || culprit.forced => {
                    Failure::Blamed { culprit, victim }
                }
                None => Failure::Failed(culprit),
            }
        });
        let is_shown = |exit: &&Exit| exit.index == exit.rank || !exit.is_excused;
        let latest = by_index.iter().filter(is_shown);
        let latest = BTreeMap::from_iter(latest.map(|exit| (exit.rank, exit.status)));
        let statuses = latest.into_values().collect();
        Self {
            statuses,
            failure,
            lost_output: None,
        }
    }

    pub(super) fn with_lost_output(self, error: Option<std::io::Error>) -> Self {
        Self {
            lost_output: error.map(|error| error.to_string()),
            ..self
        }
    }

    /// Whether all output was written, and enough ranks exited with status 0: all of them, unless
    /// a minimum was set.
    pub fn success(&self) -> bool {
        self.failure.is_none() && self.lost_output.is_none()
    }

    /// The status for the launcher to exit with: 0, or that of the rank that failed first.
    /// As in a shell, a signal gives 128 plus its number. Lost output alone gives 1.
    pub fn code(&self) -> u8 {
        match self.failure {
            None => self.lost_output.is_some().into(),
            Some(Failure::Failed(exit) | Failure::Blamed { victim: exit, .. }) => {
                code_of(exit.status)
            }
            Some(Failure::Signalled(signal)) => 128 + signal as u8,
        }
    }

    /// The rank that made the job fail: the first cause, not one that failed because of it.
    pub fn culprit(&self) -> Option<usize> {
        match self.failure.as_ref()? {
            Failure::Failed(culprit) | Failure::Blamed { culprit, .. } => Some(culprit.rank),
            Failure::Signalled(_) => None,
        }
    }

    /// How each rank ended, by rank; or its replacement, if one took its place to the end.
    pub fn statuses(&self) -> &[ExitStatus] {
        &self.statuses
    }
}

/// Follows the blame back in time from `exit`. Going only backwards rules out circles, and
/// ignores what a culprit says after it was named.
fn first_cause(mut exit: Exit, by_index: &[Exit], mut blames: &[Blame]) -> Exit {
    while let Some(index) = blames.iter().position(|blame| {
        blame.reporter == exit.index && exit.at.saturating_duration_since(blame.at) < BLAME_LASTS
    }) {
        let earlier = &blames[..index];
        if earlier.iter().any(|blame| blame.culprit == exit.index) {
            break;
        }
        (exit, blames) = (by_index[blames[index].culprit], earlier);
    }
    exit
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(error) = &self.lost_output {
            write!(f, "cannot write the job's output: {error}; ")?;
        }
        match &self.failure {
            None if self.lost_output.is_some() => write!(f, "the job failed"),
            None => write!(f, "the job succeeded"),
            Some(Failure::Signalled(signal)) => {
                write!(f, "the job was ended by {}", signals::name(*signal))
            }
            Some(Failure::Failed(exit)) => write!(f, "the job failed: {exit}"),
            Some(Failure::Blamed { culprit, .. }) if culprit.forced => write!(
                f,
                "the job failed: the other ranks' errors name {}, which was still running",
                culprit.name()
            ),
            Some(Failure::Blamed { culprit, .. }) => write!(
                f,
                "the job failed: the other ranks' errors name {}, which exited with status 0",
                culprit.name()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ranks exit in order with `codes`, `delay` seconds after the (reporter, culprit) `blames`.
    fn verdict(codes: &[i32], blames: &[(usize, usize)], delay: u64) -> (Option<usize>, u8) {
        let at = Instant::now();
        let exit = |(rank, code)| Exit {
            rank,
            index: rank,
            is_excused: false,
            servers: 0,
            status: ExitStatus::from_raw(code << 8),
            at: at + Duration::from_secs(delay),
            forced: false,
        };
        let exits: Vec<_> = codes.iter().copied().enumerate().map(exit).collect();
        let blame = |&(reporter, culprit)| Blame {
            reporter,
            culprit,
            verdict: crate::sys::blame::Verdict::Failed,
            at,
        };
        let blames: Vec<_> = blames.iter().map(blame).collect();
        let outcome = Outcome::judge(&exits, &blames, codes.len(), None);
        (outcome.culprit(), outcome.code())
    }

    #[test]
    fn blame_leads_back_to_the_first_cause() {
        assert_eq!(verdict(&[1, 2, 3], &[], 0), (Some(0), 1));
        assert_eq!(verdict(&[1, 2, 3], &[(1, 2), (0, 1)], 0), (Some(2), 3));
        assert_eq!(verdict(&[1, 2, 0], &[(0, 2)], 0), (Some(2), 1));
    }

    #[test]
    fn a_server_that_failed_first_leads_to_its_culprit() {
        let at = Instant::now();
        let exit = |(rank, code): (usize, i32)| Exit {
            rank,
            index: rank,
            is_excused: false,
            servers: 1,
            status: ExitStatus::from_raw(code << 8),
            at: at + Duration::from_secs(1),
            forced: false,
        };
        let verdict = crate::sys::blame::Verdict::Failed;
        let blames = [Blame {
            reporter: 0,
            culprit: 2,
            verdict,
            at,
        }];
        let culprit = |server| {
            Outcome::judge(&[(2, 0), (1, 1), (0, server)].map(exit), &blames, 2, None).culprit()
        };
        assert_eq!([culprit(1), culprit(0)], [Some(2), Some(1)]);
    }

    #[test]
    fn late_stale_and_handled_blame_counts_for_nothing() {
        assert_eq!(verdict(&[1, 2], &[(0, 1), (1, 0)], 0), (Some(1), 2));
        assert_eq!(verdict(&[1, 2], &[(1, 0), (0, 1)], 0), (Some(0), 1));
        assert_eq!(verdict(&[1, 2], &[(0, 1)], 3600), (Some(0), 1));
        assert_eq!(verdict(&[0, 0], &[(0, 1)], 0), (None, 0));
    }
}
