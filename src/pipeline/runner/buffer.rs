//! The memory of tensors that the runner makes.

use crate::Result;
use crate::pipeline::invalid;
use crate::sys::lock;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

const MAX_SPARES: usize = 64;

/// Bytes that are aligned for any element.
pub(super) struct Buffer {
    words: Vec<u64>,
    length: usize,
    /// Where it goes when it is dropped.
    home: Weak<Mutex<VecDeque<Vec<u64>>>>,
}

/// The memory of tensors that were received earlier. New memory would cost a fault for every page.
#[derive(Clone, Default)]
pub(super) struct Spares(Arc<Mutex<VecDeque<Vec<u64>>>>);

impl Buffer {
    pub fn zeroed(length: usize) -> Result<Self> {
        let words = bytemuck::try_zeroed_vec(length.div_ceil(8))
            .map_err(|()| invalid("tensor", format!("there is no memory for {length} bytes")))?;
        let home = Weak::new();
        Ok(Self {
            words,
            length,
            home,
        })
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.length]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.length]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(home) = self.home.upgrade() {
            let mut spares = lock(&home);
            spares.push_front(std::mem::take(&mut self.words));
            spares.truncate(MAX_SPARES);
        }
    }
}

impl Spares {
    /// A buffer that may hold anything.
    pub fn take(&self, length: usize) -> Result<Buffer> {
        let home = Arc::downgrade(&self.0);
        let mut spares = lock(&self.0);
        let fits = |words: &Vec<u64>| words.len() == length.div_ceil(8);
        if let Some(words) = spares
            .iter()
            .position(fits)
            .and_then(|at| spares.remove(at))
        {
            return Ok(Buffer {
                words,
                length,
                home,
            });
        }
        // As much goes as comes, so that sizes which change do not pile up.
        let mut freed = 0;
        while freed < length
            && let Some(words) = spares.pop_back()
        {
            freed += size_of_val(&words[..]);
        }
        drop(spares);
        let mut buffer = Buffer::zeroed(length)?;
        buffer.home = home;
        Ok(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_used_again_and_other_sizes_do_not_pile_up() {
        let spares = Spares::default();
        spares.take(800).unwrap().bytes().fill(7);
        assert_eq!(spares.take(795).unwrap().bytes(), [7; 795]);
        (1..50).for_each(|n| drop(spares.take(800 + 8 * n)));
        assert_eq!(lock(&spares.0).len(), 1);
    }
}
