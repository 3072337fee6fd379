//! The collectives whose outputs are lent to the peers on this host.

#![allow(unsafe_code)]

use super::{Gang, OwnedBuffer};
use crate::{Call, Element, Part, Pending, Pod, ReduceOp, SharedBuffer};

impl Gang {
    /// This gang's collectives, for outputs in a [`SharedBuffer`](crate::SharedBuffer). They are the
    /// same calls in the same order, so other ranks may make them on ordinary buffers.
    #[inline]
    pub fn shared(&self) -> Shared<'_> {
        Shared(self)
    }
}

/// A gang's collectives, for outputs that the peers on this host write themselves.
///
/// Each takes `&mut buffer` or `buffer.part(range)` where its namesake on [`Gang`] takes
/// `&mut [T]`. Once a call has returned, failed or been dropped, no peer changes the buffer.
#[derive(Clone, Copy, Debug)]
pub struct Shared<'a>(&'a Gang);

macro_rules! lending {
    ($($name:ident<$bound:ident>($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("See [`Gang::", stringify!($name), "`].")]
        #[inline]
        pub fn $name<T: $bound>(self, output: impl Into<Part<'a, T>>, $($argument: $type),*) -> Pending<'a> {
            let call = self.0.$name(output.into().into_elements(), $($argument),*);
            // SAFETY: the program reaches these elements again only through their buffer, which
            // first ends a loan that was leaked.
            unsafe { call.lend() }
        }
    )*};
}

impl<'a> Shared<'a> {
    lending! {
        broadcast<Pod>(root: usize);
        reduce<Element>(op: ReduceOp, root: usize);
        all_reduce<Element>(op: ReduceOp);
        gather<Pod>(input: &'a [T], root: usize);
        gather_uneven<Pod>(input: &'a [T], counts: &'a [usize], root: usize);
        scatter_uneven<Pod>(input: &'a [T], counts: &'a [usize], root: usize);
        scatter<Pod>(input: &'a [T], root: usize);
        all_gather<Pod>(input: &'a [T]);
        all_gather_in_place<Pod>();
        all_gather_uneven<Pod>(input: &'a [T], counts: &'a [usize]);
        reduce_scatter<Element>(input: &'a [T], op: ReduceOp);
        reduce_scatter_in_place<Element>(op: ReduceOp);
        reduce_scatter_uneven<Element>(input: &'a [T], counts: &'a [usize], op: ReduceOp);
        all_to_all<Pod>(input: &'a [T]);
        all_to_all_uneven<Pod>(output_counts: &'a [usize], input: &'a [T], input_counts: &'a [usize]);
    }
}

impl<T: Pod + Send> OwnedBuffer<T> for SharedBuffer<T> {
    fn lend<'a>(
        &'a mut self,
        gang: &'a Gang,
        call: impl FnOnce(&'a mut [T]) -> Call<'a>,
    ) -> Pending<'a> {
        let elements = self.part(..).into_elements();
        let (start, mut call) = (elements.as_ptr().cast(), call(elements));
        if call.buffers().0.as_ptr() == start {
            // SAFETY: as for the calls above, since the output lies in this buffer.
            unsafe { call.lend() };
        }
        gang.call(call)
    }
}
