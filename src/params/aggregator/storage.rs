//! Where an aggregator keeps its weight.

use crate::SharedBuffer;
use crate::params::Scalar;
use std::ops::{Deref, DerefMut};

/// A shorter weight is copied through a link as fast as it is read in place.
const SHARED_FROM_BYTES: usize = 1 << 20;

pub(super) enum Storage<T: Scalar> {
    Private(Vec<T>),
    Shared(SharedBuffer<T>),
}

impl<T: Scalar> Storage<T> {
    /// Moves a long weight to shared memory, if there is room for a copy.
    pub fn share(&mut self) {
        if size_of_val(&**self) >= SHARED_FROM_BYTES
            && let Ok(mut shared) = SharedBuffer::zeroed(self.len())
        {
            shared.copy_from_slice(self);
            *self = Self::Shared(shared);
        }
    }

    pub fn resizable(&mut self) -> Option<&mut Vec<T>> {
        match self {
            Self::Private(values) => Some(values),
            Self::Shared(_) => None,
        }
    }
}

impl<T: Scalar> Deref for Storage<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Private(values) => values,
            Self::Shared(values) => values,
        }
    }
}

impl<T: Scalar> DerefMut for Storage<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Private(values) => values,
            Self::Shared(values) => values,
        }
    }
}
