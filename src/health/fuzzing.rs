//! Feeds any bytes to the decoders of control connections, and to the state behind them.

use super::io::ControlIo;
use super::messages::{ControlMessage, Frame};
use super::{GangHealth, Members, failure::FailureState, monitors::Monitors};
use crate::net::rendezvous::{JoinReply, JoinRequest};
use crate::net::{Hello, decode};
use std::sync::Arc;
use std::time::Duration;

const SIZE: usize = 4;
const STEP: Duration = Duration::from_millis(400);

/// Peers that never fall silent, and read nothing.
struct Deaf(Duration);

impl ControlIo for Deaf {
    fn now(&self) -> Duration {
        self.0
    }

    fn connect(&mut self, _: usize) {}

    fn knows(&self, _: usize) -> bool {
        true
    }

    fn has_exited(&self, _: usize) -> bool {
        false
    }

    fn silence(&self, _: usize) -> Duration {
        Duration::ZERO
    }

    fn send(&mut self, rank: usize, _: u64, _: ControlMessage) {
        assert!(rank < SIZE);
    }

    fn end_last_calls(&mut self, _: Arc<FailureState>) {}
}

/// The first byte is the receiving rank. Messages follow, each behind its sender.
pub fn control_frames(bytes: &[u8]) {
    let _ = (decode::<Hello>(bytes), decode::<Frame>(bytes));
    let _ = (decode::<JoinRequest>(bytes), decode::<JoinReply>(bytes));
    let Some((&rank, mut rest)) = bytes.split_first() else {
        return;
    };
    let members = (0..SIZE).collect();
    let gang = GangHealth::alone(
        Members::new(0, usize::from(rank) % SIZE, members, None),
        4 * STEP,
    );
    let (mut monitors, io) = (Monitors::new(STEP), &mut Deaf(Duration::ZERO));
    monitors.enter(&gang, io);
    while let Ok(((from, message), left)) = postcard::take_from_bytes::<(u8, ControlMessage)>(rest)
    {
        monitors.deliver(usize::from(from) % (SIZE + 1), 0, message, io);
        (rest, io.0) = (left, io.0 + STEP);
        monitors.review(io);
    }
    gang.misses_a_member();
    gang.error("fuzzing");
    monitors.leave(0, false, None, io);
}
