//! All that the watching of gangs needs from the outside, so that it can be simulated.

use super::failure::FailureState;
use super::messages::ControlMessage;
use crate::runtime::clock;
use std::sync::Arc;
use std::time::Duration;

/// Control connections, and a clock. Ranks here are the job's.
pub(super) trait ControlIo {
    fn now(&self) -> Duration;

    /// The time since `earlier`. It errs low, so that no limit is reached early.
    fn since(&self, earlier: Duration) -> Duration {
        clock::between(earlier, self.now())
    }

    /// Makes sure that there is a connection to `rank`, or an attempt at one.
    fn connect(&mut self, rank: usize);

    /// Whether there is one already.
    fn knows(&self, rank: usize) -> bool;

    /// Whether its process was seen to end, and all that it wrote has been read.
    fn has_exited(&self, rank: usize) -> bool;

    /// Whether the last attempt to connect to it was refused, as a firewall can do too.
    fn refuses(&self, rank: usize) -> bool {
        self.has_exited(rank)
    }

    /// How long nothing has come from `rank`, since the first attempt to connect.
    fn silence(&self, rank: usize) -> Duration;

    /// Messages arrive once and in order, also if a connection is reset.
    fn send(&mut self, rank: usize, gang: u64, message: ControlMessage);

    /// Fails the calls that wait in `gang`, a moment from now.
    fn end_last_calls(&mut self, gang: Arc<FailureState>);
}
