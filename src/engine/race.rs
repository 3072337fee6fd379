//! Notices callers that race to make collectives, whose order is then up to the scheduler.

use super::Engine;
use super::order::{Order, Waiting};
use crate::health::GangHealth;
use crate::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::task::Context;

#[inline]
pub(super) fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Fails the gang.
#[cold]
pub(super) fn fail(health: &GangHealth, operation: &'static str) -> Error {
    let what = format!(
        "has two threads or tasks that wait at once in {operation} calls of one shape, so other ranks \
         may have them in another order: make the calls in one place, with start_all_reduce and the \
         like if they should overlap, or give each its own number with .label(n), which is label=n \
         in Python"
    );
    health.blame(ErrorKind::OutOfOrder, health.members.rank, &what);
    health.error(operation)
}

/// Looks at who waits for a call that the progress thread polls.
pub(crate) struct RaceWatch {
    order: Arc<Order>,
    health: GangHealth,
    operation: &'static str,
    call: Waiting,
}

impl Engine {
    /// For the call that this thread makes next.
    pub fn race_watch(&self, operation: &'static str, shape: u32) -> RaceWatch {
        RaceWatch {
            order: self.order.clone(),
            health: self.health.clone(),
            operation,
            call: (shape, this_thread(), self.order.next_ticket()),
        }
    }
}

impl RaceWatch {
    /// A caller that races waits on the thread where it made its call. One task that made all the
    /// calls may have moved between threads, but then it waits for them all on one.
    pub fn check(&self, cx: &Context<'_>) -> Result<()> {
        let is_maker = self.call.1 == this_thread();
        let task = if is_maker {
            cx.waker().data().addr()
        } else {
            0
        };
        match self.order.note_waiting(self.call, task) {
            true => Err(fail(&self.health, self.operation)),
            false => Ok(()),
        }
    }
}

impl Drop for RaceWatch {
    fn drop(&mut self) {
        self.order.note_waiting(self.call, 0);
    }
}
