//! Where frames lie in a ring. Both ends work that out from the frames' lengths alone.

use std::collections::VecDeque;
use std::ops::Range;

/// The bytes of each ring: several times what a link of 100 Gbit/s has in flight.
pub const RING: usize = 512 << 10;
const LINE: usize = 64;
/// The longest frame: a header, and a piece that stays in the cache.
pub const FRAME: usize = LINE + (64 << 10);

/// The frames of one direction that are not yet done with.
#[derive(Default)]
pub struct Frames {
    /// As positions in the stream of bytes, gaps included.
    held: VecDeque<Range<u64>>,
    start: u64,
    end: u64,
    /// How many have been released, wrapping.
    pub released: u32,
}

fn in_ring(frame: &Range<u64>) -> Range<usize> {
    let start = (frame.start % RING as u64) as usize;
    start..start + (frame.end - frame.start) as usize
}

impl Frames {
    pub fn with_capacity(frames: usize) -> Self {
        Self {
            held: VecDeque::with_capacity(frames),
            ..Self::default()
        }
    }

    pub fn len(&self) -> usize {
        self.held.len()
    }

    /// The bytes that have been released so far.
    pub fn position(&self) -> u64 {
        self.start
    }

    /// A frame starts on a line, and never wraps: it skips the end of the ring.
    fn next(&self, length: usize) -> Range<u64> {
        let mut start = self.end.next_multiple_of(LINE as u64);
        if in_ring(&(start..start + length as u64)).end > RING {
            start = start.next_multiple_of(RING as u64);
        }
        start..start + length as u64
    }

    pub fn fits(&self, length: usize) -> bool {
        length <= FRAME && self.next(length).end - self.start <= RING as u64
    }

    /// Adds a frame that [fits](Self::fits), and returns its place.
    pub fn push(&mut self, length: usize) -> Range<usize> {
        let frame = self.next(length);
        let place = in_ring(&frame);
        self.end = frame.end;
        self.held.push_back(frame);
        place
    }

    pub fn oldest(&self) -> Option<Range<usize>> {
        self.held.front().map(in_ring)
    }

    pub fn release_oldest(&mut self) {
        if let Some(frame) = self.held.pop_front() {
            (self.start, self.released) = (frame.end, self.released.wrapping_add(1));
        }
    }
}

#[test]
fn frames_that_are_held_never_overlap_and_a_nearly_empty_ring_takes_any() {
    let (mut frames, mut places) = (Frames::default(), VecDeque::<Range<usize>>::new());
    for number in 0..20_000usize {
        let length = 1 + number.wrapping_mul(0x9e37_79b9) % [FRAME, 100][number / 50 % 2];
        while !frames.fits(length) {
            assert!(frames.end - frames.start > RING as u64 / 2);
            assert_eq!(frames.oldest(), places.pop_front());
            frames.release_oldest();
        }
        let place = frames.push(length);
        assert!(place.len() == length && place.end <= RING);
        assert!(
            places
                .iter()
                .all(|held| held.end <= place.start || place.end <= held.start)
        );
        places.push_back(place);
    }
}
