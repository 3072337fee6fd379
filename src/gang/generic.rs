//! A gang as core's [`Collective`], so that code that is generic over it runs on a gang too.

use super::Gang;
use crate::Error;
use crate::engine::{Place, Run, Turn};
use rallier_core::{Call, Collective, Error as CollectiveError};
use std::task::{Context, Poll};

/// What one handle keeps between the trait's calls.
#[derive(Default)]
pub(super) struct Slot {
    started: Option<(&'static str, Place, Run)>,
    error: Option<Error>,
}

/// Calls through this trait share the gang's one order with all others. Its error has no room for
/// the gang's, so it is [`Backend`](CollectiveError::Backend), and [`Gang::collective_error`] has
/// the rest.
///
/// ```
/// use rallier::{Call, Collective, CollectiveError, Gang, ReduceOp};
///
/// async fn count(ranks: &mut impl Collective) -> Result<u32, CollectiveError> {
///     let mut one = [1];
///     ranks.run(Call::all_reduce(&mut one, ReduceOp::Sum)).await?;
///     Ok(one[0])
/// }
///
/// assert_eq!(rallier::block_on(count(&mut Gang::fake(0, 3)?)), Ok(3));
/// # Ok::<_, rallier::Error>(())
/// ```
impl Collective for Gang {
    fn rank(&self) -> usize {
        self.rank()
    }

    fn size(&self) -> usize {
        self.size()
    }

    fn start(&mut self, call: &mut Call<'_>) -> Result<(), CollectiveError> {
        // A call that is still running was leaked.
        self.cancel();
        call.check(self.rank(), self.size())?;
        if self.engine().options.reproducible {
            *call = std::mem::replace(call, Call::barrier()).reproducible(true);
        }
        let place = Turn::take(self.engine(), call.name()).suspend();
        self.1.get_or_insert_default().started = Some((call.name(), place, Run::default()));
        Ok(())
    }

    fn poll_call(
        &mut self,
        cx: &mut Context<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<(), CollectiveError>> {
        let slot = self.1.get_or_insert_default();
        let (operation, place, mut run) = slot.started.take().ok_or(CollectiveError::Poisoned)?;
        let mut turn = Turn::resume(&self.0.engine, operation, place);
        let Poll::Ready(outcome) = run.poll(call, &mut turn, cx) else {
            slot.started = Some((operation, turn.suspend(), run));
            return Poll::Pending;
        };
        slot.error = turn.finish(outcome).err();
        Poll::Ready(
            slot.error
                .as_ref()
                .map_or(Ok(()), |_| Err(CollectiveError::Backend)),
        )
    }

    fn cancel(&mut self) {
        if let Some((operation, place, _)) = self.1.as_mut().and_then(|slot| slot.started.take()) {
            drop(Turn::resume(self.engine(), operation, place));
        }
    }
}

impl Gang {
    /// Why this handle's last call through [`Collective`] failed, if it did.
    pub fn collective_error(&self) -> Option<&Error> {
        self.1.as_ref()?.error.as_ref()
    }
}
