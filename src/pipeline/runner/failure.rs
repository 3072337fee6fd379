//! Makes every rank's error name the stage that failed.

use super::{OPERATION, Pipeline, Placement, StageResult};
use crate::pipeline::Action;
use crate::{Error, ErrorKind, Result};
use std::fmt::Display;

const FAILED: &str = "failed on rank";

/// Fails the pipeline when a step ends in a panic, or its future is dropped.
pub(super) struct Unfinished<'a>(pub Option<&'a Pipeline>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(pipeline) = self.0 {
            let how = if std::thread::panicking() {
                "it panicked"
            } else {
                "its step was dropped"
            };
            pipeline.abort(&pipeline.own_failure(how));
        }
    }
}

impl Pipeline {
    /// Turns the failure of a stage on this rank into the error that every rank gets.
    pub(super) fn blame<T>(
        &self,
        stage: usize,
        doing: impl Display,
        result: StageResult<T>,
    ) -> Result<T> {
        result.map_err(|error| stage_failure(self.everyone.rank(), stage, doing, error))
    }

    /// Ends the pipeline for `error`, and returns the first failure, with the name of its stage.
    pub(super) async fn fail(&self, error: Error) -> Error {
        let error = self.with_stage(error);
        self.abort(&error);
        // A stage may have failed only because another shard of it did.
        match self.everyone.barrier().await {
            Err(first) if first.culprit() != error.culprit() => self.with_stage(first),
            _ => error,
        }
    }

    fn abort(&self, error: &Error) {
        // A stage's failure keeps its kind and its culprit on the other ranks.
        if error.kind() == ErrorKind::Stage {
            self.everyone.health().fail(error.clone());
        }
        for gang in [&self.everyone, &self.replicas, &self.shards] {
            gang.abort(error.message());
        }
    }

    fn with_stage(&self, error: Error) -> Error {
        let message = error.message();
        match (error.kind(), error.culprit()) {
            (ErrorKind::Stage, _) => error,
            (kind, Some(rank)) => {
                let problem = format!("{} {FAILED} {rank}: {message}", self.stages_of(rank));
                Error::new(kind, OPERATION, problem).blaming(error.culprits().iter().copied())
            }
            (_, None) => self.own_failure(error),
        }
    }

    /// The error behind one from the gang of replicas, whose ranks are numbered differently.
    pub(super) async fn explain_replicas(&self, error: Error) -> Error {
        use ErrorKind::{Cancelled, Died, Unresponsive};
        // Whatever causes these also fails the gang of all ranks.
        if matches!(error.kind(), Cancelled | Died | Unresponsive)
            && let Err(cause) = self.everyone.barrier().await
        {
            return cause;
        }
        self.own_failure(format_args!("among its replicas, {}", error.message()))
    }

    fn own_failure(&self, cause: impl Display) -> Error {
        let rank = self.everyone.rank();
        stage_error(
            format!("{} {FAILED} {rank}: {cause}", self.stages_of(rank)),
            rank,
        )
    }

    /// Such as "stage 1", or "stage 1 or 3" if `rank` runs both.
    fn stages_of(&self, rank: usize) -> String {
        let first = Placement::new(self.everyone.size(), self.ranks, rank).map_or(0, |p| p.stage());
        let stages = (first..self.plan.stages.len())
            .step_by(self.ranks)
            .map(|s| s.to_string());
        format!("stage {}", Vec::from_iter(stages).join(" or "))
    }
}

pub(super) fn doing(action: Action) -> String {
    format!("the {} of micro-batch {}", action.work, action.micro_batch)
}

pub(super) fn stage_failure(
    rank: usize,
    stage: usize,
    doing: impl Display,
    cause: impl Display,
) -> Error {
    let problem = format!("stage {stage} {FAILED} {rank}, in {doing}: {cause}");
    stage_error(problem, rank)
}

fn stage_error(problem: String, rank: usize) -> Error {
    Error::new(ErrorKind::Stage, OPERATION, problem).blaming([rank])
}
