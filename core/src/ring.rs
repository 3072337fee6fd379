//! A queue of bytes in storage that its owner keeps, and lends to each method.

#[derive(Clone, Copy, Default)]
pub struct Ring {
    start: u16,
    len: u16,
}

impl Ring {
    pub fn len(self) -> usize {
        self.len.into()
    }

    /// Appends as many of `bytes` as fit, and returns how many.
    pub fn push(&mut self, space: &mut [u8], bytes: &[u8]) -> usize {
        let count = bytes.len().min(space.len() - self.len());
        let end = (usize::from(self.start) + self.len()) % space.len();
        let (before_wrap, wrapped) = bytes[..count].split_at(count.min(space.len() - end));
        space[end..][..before_wrap.len()].copy_from_slice(before_wrap);
        space[..wrapped.len()].copy_from_slice(wrapped);
        self.len += count as u16;
        count
    }

    /// Copies the bytes after the first `skipped`, as far as the end of the storage, and returns how many.
    pub fn copy(self, space: &[u8], skipped: usize, into: &mut [u8]) -> usize {
        let bytes = &space[(usize::from(self.start) + skipped) % space.len()..];
        let count = into.len().min(bytes.len()).min(self.len() - skipped);
        into[..count].copy_from_slice(&bytes[..count]);
        count
    }

    pub fn discard(&mut self, space: &[u8], count: usize) {
        let count = count.min(self.len());
        self.start = ((usize::from(self.start) + count) % space.len()) as u16;
        self.len -= count as u16;
    }
}
