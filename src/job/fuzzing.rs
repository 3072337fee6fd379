//! Feeds any bytes to the decoders of control connections, and to the state behind them.

use super::notes::{Frame, Hello, Note, Welcome};
use super::post::Post;
use super::{Membership, watches::Watches};
use crate::net::decode;
use crate::rendezvous::{Answer, Application};
use std::sync::Arc;
use std::time::Duration;

const SIZE: usize = 4;
const STEP: Duration = Duration::from_millis(400);

/// Peers that never fall silent, and read nothing.
struct Deaf(Duration);

impl Post for Deaf {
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

    fn send(&mut self, rank: usize, _: u64, _: Note) {
        assert!(rank < SIZE);
    }

    fn end_last_calls(&mut self, _: Arc<Membership>) {}
}

/// The first byte is the receiving rank. Notes follow, each behind its sender.
pub fn control_frames(bytes: &[u8]) {
    let _ = (
        decode::<Hello>(bytes),
        decode::<Welcome>(bytes),
        decode::<Frame>(bytes),
    );
    let _ = (decode::<Application>(bytes), decode::<Answer>(bytes));
    let Some((&rank, mut rest)) = bytes.split_first() else {
        return;
    };
    let members = (0..SIZE).collect();
    let gang = Membership::new(None, 0, usize::from(rank) % SIZE, members, 4 * STEP, false);
    let (mut watches, post) = (Watches::new(STEP), &mut Deaf(Duration::ZERO));
    watches.enter(gang.clone(), post);
    while let Ok(((from, note), left)) = postcard::take_from_bytes::<(u8, Note)>(rest) {
        watches.deliver(usize::from(from) % (SIZE + 1), 0, note, post);
        (rest, post.0) = (left, post.0 + STEP);
        watches.review(post);
    }
    gang.misses_a_member();
    gang.error("fuzzing");
    watches.leave(0, false, None, post);
}
