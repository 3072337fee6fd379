//! Proves that a schedule does all its work and cannot deadlock, by running it on paper.
//!
//! Each stage is taken to wait for its neighbour. That implies the waits of any edge that skips
//! stages, so the proof holds for every plan. Sends never wait: the runner queues them.

use super::{Action, Schedule, Work, refuse};
use crate::Result;
use std::ops::Range;

/// The three results of a pass through a stage. `Work::Backward` gives the last two.
const PARTS: [Work; 3] = [Work::Forward, Work::BackwardInputs, Work::BackwardWeights];

impl Schedule {
    /// Where the results of `action` stand in a list of all results.
    fn results(&self, action: Action) -> Range<usize> {
        let pass = (action.stage * self.micro_batches + action.micro_batch) * PARTS.len();
        match action.work {
            Work::Forward => pass..pass + 1,
            Work::Backward => pass + 1..pass + 3,
            Work::BackwardInputs => pass + 1..pass + 2,
            Work::BackwardWeights => pass + 2..pass + 3,
        }
    }

    fn prerequisite(&self, action: Action) -> Option<Action> {
        let Action {
            work,
            stage,
            micro_batch,
        } = action;
        let (work, stage) = match work {
            Work::Forward => (Work::Forward, stage.checked_sub(1)?),
            Work::BackwardWeights => (Work::BackwardInputs, stage),
            _ if stage + 1 == self.stages => (Work::Forward, stage),
            _ => (Work::BackwardInputs, stage + 1),
        };
        Some(Action::new(work, stage, micro_batch))
    }

    pub(super) fn check_complete(&self) -> Result<()> {
        let Self {
            stages,
            micro_batches,
            ..
        } = *self;
        let mut done = vec![false; stages * micro_batches * PARTS.len()];
        for (rank, actions) in self.actions.iter().enumerate() {
            for &action in actions {
                let home = action.stage % self.actions.len();
                let problem = if action.stage >= stages || action.micro_batch >= micro_batches {
                    format!("but there are {stages} stages and {micro_batches} micro-batches")
                } else if home != rank {
                    format!("which belongs on rank {home}")
                } else if done[self.results(action)].contains(&true) {
                    "a second time".into()
                } else {
                    done[self.results(action)].fill(true);
                    continue;
                };
                return Err(refuse(format!("rank {rank} lists the {action}, {problem}")));
            }
        }
        let parts = if self.trains { PARTS.len() } else { 1 };
        for (pass, done) in done.chunks(PARTS.len()).enumerate() {
            if let Some(part) = done[..parts].iter().position(|&done| !done) {
                let missing = Action::new(PARTS[part], pass / micro_batches, pass % micro_batches);
                return Err(refuse(format!("no rank lists the {missing}")));
            }
        }
        Ok(())
    }

    /// When each action of each rank runs, if a result takes `transfer` to reach another rank.
    pub(super) fn simulate(
        &self,
        cost: impl Fn(Work) -> f64,
        transfer: f64,
    ) -> Result<Vec<Vec<Range<f64>>>> {
        let ranks = self.actions.len();
        let mut ready_at = vec![None; self.stages * self.micro_batches * PARTS.len()];
        let mut times: Vec<Vec<Range<f64>>> = vec![Vec::new(); ranks];
        let mut awake: Vec<_> = (0..ranks).collect();
        while let Some(rank) = awake.pop() {
            let before = times[rank].len();
            for &action in &self.actions[rank][before..] {
                let needed = self.prerequisite(action).map(|earlier| {
                    let delay = if earlier.stage % ranks == rank {
                        0.0
                    } else {
                        transfer
                    };
                    ready_at[self.results(earlier).start].map(|ready: f64| ready + delay)
                });
                let Some(ready) = needed.unwrap_or(Some(0.0)) else {
                    break;
                };
                let start = times[rank].last().map_or(ready, |last| last.end.max(ready));
                let end = start + cost(action.work);
                times[rank].push(start..end);
                ready_at[self.results(action)].fill(Some(end));
            }
            if times[rank].len() > before {
                awake.extend([(rank + 1) % ranks, (rank + ranks - 1) % ranks]);
            }
        }

        let waits = (0..ranks).filter_map(|rank| {
            let action = *self.actions[rank].get(times[rank].len())?;
            let awaited = self.prerequisite(action)?;
            Some(format!(
                "rank {rank} waits at the {action} for the {awaited}"
            ))
        });
        let waits: Vec<_> = waits.take(8).collect();
        if waits.is_empty() {
            return Ok(times);
        }
        Err(refuse(format!("it would deadlock: {}", waits.join("; "))))
    }
}
