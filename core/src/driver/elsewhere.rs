//! Calls that other code runs on the driver's transport, in the driver's order.

use super::{Driver, State};
use crate::error::Problem;
use crate::fingerprint::{Fingerprint, Signature};
use crate::{Collective, Error, Transport};
use core::task::{Poll, ready};

impl<T: Transport, S: AsMut<[u8]>> Driver<T, S> {
    /// Returns the call's sequence number.
    pub(crate) fn start_elsewhere(&mut self, signature: Signature) -> Result<u32, Error> {
        self.require_idle()?;
        (self.fingerprint.signature, self.state) = (signature, State::Running);
        Ok(self.fingerprint.sequence)
    }

    pub(crate) fn poll_elsewhere(
        &mut self,
        started: Option<u32>,
        poll: impl FnOnce(&mut T, &Fingerprint) -> Poll<Result<(), Error>>,
    ) -> Poll<Result<(), Error>> {
        if self.state != State::Running {
            return Poll::Ready(Err(Error::Poisoned));
        }
        if started != Some(self.fingerprint.sequence) {
            self.cancel();
            return Poll::Ready(Err(Problem::NotStarted.into()));
        }
        let outcome = ready!(poll(&mut self.transport, &self.fingerprint));
        if outcome.is_ok() {
            self.fingerprint.advance(self.signature().digest());
            self.state = State::Idle;
        }
        self.cancel();
        Poll::Ready(outcome)
    }
}
