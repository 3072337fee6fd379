//! A lock-free ring with one writer and one reader.
//!
//! Each frame takes one *cell*, a cache line that starts with a stamp. A small frame lies in its
//! cell, so it costs the reader one cache miss. A larger one lies in the *data* area. Stamps
//! never share a place with payload, so old bytes cannot pass for a new frame.

use rallier_core::LinkError;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

pub(crate) const LINE: usize = 64;
pub(crate) const STAMP: usize = 8;
const INLINE: usize = LINE - STAMP;
/// A head of this length has code of its own, which copies it without a call.
const USUAL_HEAD: usize = 32;

/// The words through which the two ends synchronise.
#[derive(Clone, Copy)]
pub(crate) enum Word {
    /// The frame's number, its length, and its distance from the start of its first line.
    Stamp(usize),
    /// The frames and the data bytes that the reader is done with.
    Credit,
    ReaderAsleep,
    WriterAsleep,
}

/// The memory of one ring: its cells, then its data area. Tests put a model in its place.
pub(crate) trait Shared {
    /// Both are powers of two.
    const CELLS: usize;
    const DATA: usize;
    /// The most bytes of body in a frame: at most a quarter of `DATA`.
    const PIECE: usize;

    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    /// A sequentially consistent fence.
    fn fence(&self);
    fn write(&mut self, at: usize, bytes: &[u8]);
    fn read(&self, at: usize, len: usize) -> &[u8];

    /// Having published something, takes the other end's request to be woken. The fence pairs
    /// with that in `announce_sleep`: it sees our news, or we see its request.
    #[inline]
    fn take_sleeper(&self, asleep: Word) -> bool {
        self.fence();
        let sleeping = self.load(asleep, Relaxed) != 0;
        if sleeping {
            self.store(asleep, 0, Relaxed);
        }
        sleeping
    }

    fn announce_sleep(&self, asleep: Word) {
        self.store(asleep, 1, Relaxed);
        self.fence();
    }
}

/// Counts of frames and of data bytes, which wrap.
#[derive(Clone, Copy, Default)]
struct Position {
    frames: u32,
    data: u32,
}

impl Position {
    #[inline]
    fn cell<S: Shared>(self) -> usize {
        self.frames as usize % S::CELLS
    }

    /// Where a frame of `len` bytes lies, `pad` bytes into a line, and the position after it. A
    /// frame never wraps: it skips the end of the data area.
    #[inline]
    fn place<S: Shared>(self, pad: usize, len: usize) -> (usize, Self) {
        let frames = self.frames.wrapping_add(1);
        if len <= INLINE {
            return (self.cell::<S>() * LINE + STAMP, Self { frames, ..self });
        }
        let (offset, lines) = (
            self.data as usize % S::DATA,
            (pad + len).next_multiple_of(LINE),
        );
        let skipped = if offset + lines > S::DATA {
            S::DATA - offset
        } else {
            0
        };
        let data = self.data.wrapping_add((skipped + lines) as u32);
        (
            S::CELLS * LINE + (offset + skipped) % S::DATA + pad,
            Self { frames, data },
        )
    }

    #[inline]
    fn since(self, earlier: Self) -> (usize, usize) {
        let frames = self.frames.wrapping_sub(earlier.frames);
        (
            frames as usize,
            self.data.wrapping_sub(earlier.data) as usize,
        )
    }
}

pub(crate) struct Writer<S> {
    shared: S,
    next: Position,
    /// The reader's position when it was last looked at.
    credit: Position,
    /// The position after the frame that last found no room.
    refused: Position,
}

impl<S: Shared> Writer<S> {
    pub fn new(shared: S) -> Self {
        let start = Position::default();
        Self {
            shared,
            next: start,
            credit: start,
            refused: start,
        }
    }

    #[inline]
    fn reaches(&mut self, after: Position) -> bool {
        let fits = |credit| {
            let (frames, data) = after.since(credit);
            frames <= S::CELLS && data <= S::DATA
        };
        // The credit's cache line is fetched only when the old credit is used up.
        fits(self.credit) || {
            let word = self.shared.load(Word::Credit, Acquire);
            self.credit = Position {
                frames: word as u32,
                data: (word >> 32) as u32,
            };
            fits(self.credit)
        }
    }

    /// Writes one frame. Returns its length, 0 if there is no room, and whether the reader must
    /// be woken.
    #[inline]
    pub fn write(&mut self, head: &[u8], body: &[u8]) -> (usize, bool) {
        match <&[u8; USUAL_HEAD]>::try_from(head) {
            Ok(head) => self.write_frame(head, body),
            Err(_) => self.write_unusual(head, body),
        }
    }

    #[inline(never)]
    fn write_unusual(&mut self, head: &[u8], body: &[u8]) -> (usize, bool) {
        match head.len() <= LINE {
            true => self.write_frame(head, body),
            false => self.write_frame(&[], head),
        }
    }

    #[inline(always)]
    fn write_frame(&mut self, head: &[u8], body: &[u8]) -> (usize, bool) {
        let body = &body[..body.len().min(S::PIECE)];
        // The body starts on a line of its own, which is faster to copy and to reduce.
        let (pad, len) = (head.len().wrapping_neg() % LINE, head.len() + body.len());
        let (at, after) = self.next.place::<S>(pad, len);
        if len == 0 || !self.reaches(after) {
            self.refused = after;
            return (0, false);
        }
        self.shared.write(at, head);
        self.shared.write(at + head.len(), body);
        let stamp = u64::from(after.frames) | (len as u64) << 32 | (pad as u64) << 56;
        self.shared
            .store(Word::Stamp(self.next.cell::<S>()), stamp, Release);
        (self.next, self.refused) = (after, after);
        (len, self.shared.take_sleeper(Word::ReaderAsleep))
    }

    /// Whether the frame that was refused would fit now.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        self.reaches(self.refused)
    }

    /// Asks to be woken for room. False if there is room already.
    pub fn may_sleep(&mut self) -> bool {
        self.shared.announce_sleep(Word::WriterAsleep);
        !self.has_room()
    }
}

pub(crate) struct Reader<S> {
    shared: S,
    /// The position after the frame that is open, or before the next.
    next: Position,
    credited: Position,
    /// What is left of the open frame.
    at: usize,
    left: usize,
}

impl<S: Shared> Reader<S> {
    pub fn new(shared: S) -> Self {
        Self {
            shared,
            next: Position::default(),
            credited: Position::default(),
            at: 0,
            left: 0,
        }
    }

    #[inline]
    fn stamp(&self) -> Option<u64> {
        let stamp = self
            .shared
            .load(Word::Stamp(self.next.cell::<S>()), Acquire);
        (stamp as u32 == self.next.frames.wrapping_add(1)).then_some(stamp)
    }

    #[inline]
    pub fn has_bytes(&self) -> bool {
        self.left > 0 || self.stamp().is_some()
    }

    /// The rest of the oldest frame: nothing if there is none.
    #[inline]
    pub fn peek(&mut self) -> Result<&[u8], LinkError> {
        if self.left == 0 {
            let Some(stamp) = self.stamp() else {
                return Ok(&[]);
            };
            let (len, pad) = ((stamp >> 32) as usize & 0xff_ffff, (stamp >> 56) as usize);
            if len == 0 || len > S::PIECE + LINE || pad >= LINE {
                return Err(LinkError::Corrupt);
            }
            (self.at, self.next) = self.next.place::<S>(pad, len);
            self.left = len;
        }
        Ok(self.shared.read(self.at, self.left))
    }

    /// Discards bytes that `peek` lent. Returns whether the writer must be woken.
    #[inline]
    pub fn consume(&mut self, count: usize) -> bool {
        let count = count.min(self.left);
        (self.at, self.left) = (self.at + count, self.left - count);
        // Credit goes back in batches. What is held back still leaves room for any frame.
        let (frames, data) = self.next.since(self.credited);
        if self.left > 0 || frames < S::CELLS.div_ceil(4) && data < S::DATA / 8 {
            return false;
        }
        self.credited = self.next;
        let credit = u64::from(self.next.frames) | u64::from(self.next.data) << 32;
        self.shared.store(Word::Credit, credit, Release);
        self.shared.take_sleeper(Word::WriterAsleep)
    }

    /// Asks to be woken for bytes. False if there are some already.
    pub fn may_sleep(&mut self) -> bool {
        self.shared.announce_sleep(Word::ReaderAsleep);
        !self.has_bytes()
    }
}
