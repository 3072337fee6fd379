//! Ranks that are threads of one process.

use super::Gang;
use crate::{Error, ErrorKind, Result};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::thread;

impl Gang {
    /// Every rank of a new gang of `size`, up to 1,024, for threads or tasks of this process. It needs no
    /// launcher, port or secret, and no other process can reach it.
    pub fn local(size: usize) -> Result<Vec<Self>> {
        Self::builder().build_local(size)
    }

    /// Runs `body` on a thread for each rank of a [local](Self::local) gang, and returns the results
    /// in rank order. A rank's error or panic fails the gang, and the first one is passed on.
    ///
    /// ```
    /// let sums = rallier::Gang::on_threads(3, async |gang| gang.all_sum(gang.rank()).await)?;
    /// assert_eq!(sums, [3, 3, 3]);
    /// # Ok::<_, rallier::Error>(())
    /// ```
    pub fn on_threads<T: Send>(
        size: usize,
        body: impl AsyncFn(Self) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let (gangs, first_to_fail) = (Self::local(size)?, OnceLock::new());
        let run = &|gang: Self| {
            let outcome = catch_unwind(AssertUnwindSafe(|| crate::block_on(body(gang.clone()))));
            let reason = match &outcome {
                Ok(Ok(_)) => return outcome,
                Ok(Err(error)) => error.message(),
                Err(_) => "it panicked",
            };
            first_to_fail.get_or_init(|| {
                let earlier = gang.has_failed().then(|| gang.health().error("on_threads"));
                (gang.rank(), earlier)
            });
            gang.abort(reason);
            outcome
        };
        let outcomes = thread::scope(|scope| {
            let start = |gang: Self| {
                let thread = thread::Builder::new().name(format!("rank {}", gang.rank()));
                thread.spawn_scoped(scope, move || run(gang))
            };
            let threads: std::io::Result<Vec<_>> = gangs.into_iter().map(start).collect();
            threads.map(|all| Vec::from_iter(all.into_iter().map(|thread| thread.join()?)))
        });
        let mut outcomes = outcomes.map_err(|error| {
            Error::new(
                ErrorKind::Io,
                "on_threads",
                format!("cannot start a thread: {error}"),
            )
        })?;
        if let Some((caught, earlier)) = first_to_fail.into_inner() {
            let first = first_failure(&outcomes, caught, earlier);
            outcomes.rotate_left(first);
        }
        let pass_on =
            |outcome: thread::Result<_>| outcome.unwrap_or_else(|panic| resume_unwind(panic));
        outcomes.into_iter().map(pass_on).collect()
    }
}

/// The rank that failed first. That need not be the one that was `caught` first: a failing rank
/// drops its calls and sub-gangs, and the others may meet that before it has returned.
/// `earlier` is what the gang had failed with by then.
fn first_failure<T>(
    outcomes: &[thread::Result<Result<T>>],
    caught: usize,
    earlier: Option<Error>,
) -> usize {
    let has_failed = |&rank: &usize| matches!(outcomes.get(rank), Some(Err(_) | Ok(Err(_))));
    let cause = match (earlier, &outcomes[caught]) {
        (Some(error), _) if error.kind() == ErrorKind::Cancelled => {
            error.culprit().filter(has_failed)
        }
        // A sub-gang's error has other rank numbers.
        (None, Ok(Err(error)))
            if matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Left) =>
        {
            outcomes.iter().position(|outcome| outcome.is_err())
        }
        _ => None,
    };
    cause.unwrap_or(caught)
}
