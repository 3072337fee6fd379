//! A buffer of either kind.

use super::usage_error;
use rallier::{Element, Result, SharedBuffer};
use std::ops::{Deref, DerefMut};

pub enum Buffer<T: Element> {
    Ordinary(Vec<T>),
    Shared(SharedBuffer<T>),
}

impl<T: Element> Buffer<T> {
    pub fn zeroed(len: usize, shared: bool) -> Result<Self> {
        let mut ordinary = Vec::new();
        let buffer = match shared {
            true => SharedBuffer::zeroed(len).ok().map(Self::Shared),
            false => ordinary.try_reserve_exact(len).ok().map(|()| {
                ordinary.resize(len, T::zeroed());
                Self::Ordinary(ordinary)
            }),
        };
        buffer.ok_or_else(|| {
            let bytes = len * size_of::<T>();
            usage_error(format!(
                "there is no memory for {bytes} bytes: give a smaller -e"
            ))
        })
    }
}

impl<T: Element> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Ordinary(elements) => elements,
            Self::Shared(elements) => elements,
        }
    }
}

impl<T: Element> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Ordinary(elements) => elements,
            Self::Shared(elements) => elements,
        }
    }
}
