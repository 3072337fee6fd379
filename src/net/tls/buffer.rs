//! A queue of bytes that lie in one piece.

const LINE: usize = 64;

/// It grows to the most that it has had to hold, and is never zeroed again.
#[derive(Default)]
pub(crate) struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub fn filled(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    pub fn filled_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..self.end]
    }

    pub fn consume(&mut self, count: usize) {
        self.start = self.end.min(self.start.saturating_add(count));
    }

    /// Lets `write` fill a part of `room` bytes at the end. It returns how many it wrote.
    pub fn fill<E>(
        &mut self,
        room: usize,
        write: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        if self.is_empty() || self.bytes.len() - self.end < room {
            let held = self.end - self.start;
            self.bytes
                .resize(self.bytes.len().max(LINE + held + room), 0);
            // On Zen 3, the kernel copies ten times slower to where a large `Vec` starts.
            let start = self.bytes.as_ptr().addr().wrapping_neg() % LINE;
            self.bytes.copy_within(self.start..self.end, start);
            (self.start, self.end) = (start, start + held);
        }
        let written = write(&mut self.bytes[self.end..][..room])?.min(room);
        self.end += written;
        Ok(written)
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let Ok(_) = self.fill(bytes.len(), |room| {
            room.copy_from_slice(bytes);
            Ok::<_, std::convert::Infallible>(bytes.len())
        });
    }

    /// Moves bytes into `into`, and returns how many.
    pub fn pop(&mut self, into: &mut [u8]) -> usize {
        let count = into.len().min(self.end - self.start);
        into[..count].copy_from_slice(&self.filled()[..count]);
        self.start += count;
        count
    }
}
