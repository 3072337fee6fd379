//! A caller's own reduction, with its types erased.

use core::marker::PhantomData;

use bytemuck::{Pod, TransparentWrapper, bytes_of, pod_read_unaligned};

/// Combines whole elements, at any alignment.
pub trait OwnReduction: Sync {
    /// The bytes in one element.
    fn element_size(&self) -> usize;

    /// Combines each element of `into` with that of `other`, whose ranks come after its own, or
    /// with `other_is_first` before them.
    fn combine(&self, into: &mut [u8], other: &[u8], other_is_first: bool);
}

#[repr(transparent)]
struct Typed<T, F>(F, PhantomData<fn(T)>);

// SAFETY: it is transparent, and its other field has no size or alignment.
unsafe impl<T, F> TransparentWrapper<F> for Typed<T, F> {}

pub fn erase<T: Pod, F: Fn(&mut T, &T) + Sync>(function: &F) -> &dyn OwnReduction {
    Typed::<T, F>::wrap_ref(function)
}

impl<T: Pod, F: Fn(&mut T, &T) + Sync> OwnReduction for Typed<T, F> {
    fn element_size(&self) -> usize {
        size_of::<T>()
    }

    fn combine(&self, into: &mut [u8], other: &[u8], other_is_first: bool) {
        let size = size_of::<T>();
        for (into, other) in into.chunks_exact_mut(size).zip(other.chunks_exact(size)) {
            let (left, right) = match other_is_first {
                true => (other, &*into),
                false => (&*into, other),
            };
            let mut result = pod_read_unaligned(left);
            self.0(&mut result, &pod_read_unaligned(right));
            into.copy_from_slice(bytes_of(&result));
        }
    }
}
