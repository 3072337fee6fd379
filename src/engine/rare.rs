//! What few calls need, kept so that the others pay one test for it.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

/// An optional box that is dropped out of line, so that dropping its owner can be inlined.
pub(super) struct Rare<T>(ManuallyDrop<Option<Box<T>>>);

impl<T> Default for Rare<T> {
    fn default() -> Self {
        Self(ManuallyDrop::new(None))
    }
}

impl<T> Deref for Rare<T> {
    type Target = Option<Box<T>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for Rare<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<T> Drop for Rare<T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn clear<T>(value: &mut Option<Box<T>>) {
            *value = None;
        }
        if self.0.is_some() {
            clear(&mut self.0);
        }
    }
}
