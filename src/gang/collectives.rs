//! The collective operations of a gang.

use super::lists::blocks;
use super::{Gang, invalid};
use crate::engine::Turn;
use crate::{Element, Pending, Pod, ReduceOp, Result, Sequence};
use rallier_core::Call;
use rallier_core::fingerprint::{Purpose, digest_type, mix};
use std::time::Duration;

/// Up to this many bytes, gathering to a list goes through one buffer, in one call.
const LIST_BUFFER_BYTES: usize = 1 << 20;

/// Where a buffer holds one block for each rank, the blocks lie in rank order.
///
/// A call that only moves data takes any [`Pod`] type. The members compare its name, without the
/// module paths, and its size.
impl Gang {
    #[inline(always)]
    pub(super) fn call<'a>(&'a self, call: Call<'a>) -> Pending<'a> {
        Pending::new(self.engine(), call)
    }

    /// Waits until every member has called this.
    #[inline]
    pub fn barrier(&self) -> Pending<'_> {
        self.call(Call::barrier())
    }

    /// A barrier that fails after `timeout`, and names every member that is absent.
    pub fn monitored_barrier(&self, timeout: Duration) -> Pending<'_> {
        self.call(Call::barrier().serving(Purpose::MonitoredBarrier, 0))
            .timeout(timeout)
    }

    /// Copies the root's `buffer` into every other member's.
    #[inline]
    pub fn broadcast<'a, T: Pod>(&'a self, buffer: &'a mut [T], root: usize) -> Pending<'a> {
        self.call(Call::broadcast(buffer, root))
    }

    /// Reduces every member's `buffer` into the root's. The others stay as they are.
    #[inline]
    pub fn reduce<'a, T: Element>(
        &'a self,
        buffer: &'a mut [T],
        op: ReduceOp,
        root: usize,
    ) -> Pending<'a> {
        self.call(Call::reduce(buffer, op, root))
    }

    /// Replaces every member's `buffer` with the reduction of them all. All get the same bits.
    #[inline]
    pub fn all_reduce<'a, T: Element>(&'a self, buffer: &'a mut [T], op: ReduceOp) -> Pending<'a> {
        self.call(Call::all_reduce(buffer, op))
    }

    /// An all_reduce by a function of your own, which sets `left` to its combination with `right`.
    /// The ranks in `left` come just before those in `right`, so the function need only be
    /// associative. An element may have up to 2 MiB.
    ///
    /// ```
    /// # rallier::block_on(async {
    /// # let gang = rallier::Gang::fake(0, 2)?;
    /// // The least loss, and the first rank that has it.
    /// let mut best = [[0.25, gang.rank() as f32]];
    /// gang.all_reduce_with(&mut best, |left, right| {
    ///     if right[0] < left[0] {
    ///         *left = *right;
    ///     }
    /// })
    /// .await?;
    /// # Ok::<_, rallier::Error>(()) }).unwrap();
    /// ```
    pub fn all_reduce_with<'a, T: Pod + Send>(
        &'a self,
        buffer: &'a mut [T],
        combine: impl Fn(&mut T, &T) + Send + Sync + 'a,
    ) -> Sequence<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let shape = (!buffer.is_empty()).then(|| mix(digest_type::<T>(), buffer.len() as u64));
        self.engine()
            .sequence("all_reduce_with", shape, move |mut turn| async move {
                let call = Call::all_reduce_with(buffer, &combine);
                let call = call.reproducible(self.engine().options.reproducible);
                let outcome = turn.run(call).await;
                turn.finish(outcome)
            })
    }

    /// Replaces rank `r`'s `buffer` with the reduction of those of ranks 0 to `r`. There is no
    /// scan with `Mean`.
    pub fn scan<'a, T: Element>(&'a self, buffer: &'a mut [T], op: ReduceOp) -> Pending<'a> {
        self.call(Call::scan(buffer, op))
    }

    /// A scan that leaves each rank's own buffer out. Rank 0 gets the reduction of nothing, such as
    /// 0 for `Sum`, 1 for `Product` and the greatest value for `Min`.
    pub fn exclusive_scan<'a, T: Element>(
        &'a self,
        buffer: &'a mut [T],
        op: ReduceOp,
    ) -> Pending<'a> {
        self.call(Call::exclusive_scan(buffer, op))
    }

    /// Fills the root's `output` with every member's `input`. Other members' `output` is not used.
    #[inline]
    pub fn gather<'a, T: Pod>(
        &'a self,
        output: &'a mut [T],
        input: &'a [T],
        root: usize,
    ) -> Pending<'a> {
        self.call(Call::gather(output, input, root))
    }

    /// A gather to which rank `r` gives `counts[r]` elements. Every member passes the counts.
    pub fn gather_uneven<'a, T: Pod>(
        &'a self,
        output: &'a mut [T],
        input: &'a [T],
        counts: &'a [usize],
        root: usize,
    ) -> Pending<'a> {
        self.call(Call::gather_uneven(output, input, counts, root))
    }

    /// Fills `output` with this rank's block of the root's `input`. Other members' `input` is not
    /// used.
    #[inline]
    pub fn scatter<'a, T: Pod>(
        &'a self,
        output: &'a mut [T],
        input: &'a [T],
        root: usize,
    ) -> Pending<'a> {
        self.call(Call::scatter(output, input, root))
    }

    /// A scatter from which rank `r` gets `counts[r]` elements. Every member passes the counts.
    pub fn scatter_uneven<'a, T: Pod>(
        &'a self,
        output: &'a mut [T],
        input: &'a [T],
        counts: &'a [usize],
        root: usize,
    ) -> Pending<'a> {
        self.call(Call::scatter_uneven(output, input, counts, root))
    }

    /// Fills `output` with every member's `input`.
    #[inline]
    pub fn all_gather<'a, T: Pod>(&'a self, output: &'a mut [T], input: &'a [T]) -> Pending<'a> {
        self.call(Call::all_gather(output, input))
    }

    /// An all_gather whose input is this rank's block of `buffer`.
    #[inline]
    pub fn all_gather_in_place<'a, T: Pod>(&'a self, buffer: &'a mut [T]) -> Pending<'a> {
        self.call(Call::all_gather_in_place(buffer))
    }

    /// An all_gather to which rank `r` gives `counts[r]` elements.
    pub fn all_gather_uneven<'a, T: Pod>(
        &'a self,
        output: &'a mut [T],
        input: &'a [T],
        counts: &'a [usize],
    ) -> Pending<'a> {
        self.call(Call::all_gather_uneven(output, input, counts))
    }

    /// Fills `outputs[r]` with rank `r`'s `input`. The lengths may differ from rank to rank.
    pub fn all_gather_to_list<'a, T: Pod + Send + Sync, B: AsMut<[T]> + Send>(
        &'a self,
        outputs: &'a mut [B],
        input: &'a [T],
    ) -> Sequence<'a, impl Future<Output = Result<()>> + Send + 'a> {
        let lengths = outputs
            .iter_mut()
            .map(|output| output.as_mut().len() as u64);
        let (shape, total) = lengths.fold((digest_type::<T>(), 0), |(shape, total), length| {
            (mix(shape, length), total + length)
        });
        let shape = (total > 0).then_some(shape);
        self.engine()
            .sequence("all_gather_to_list", shape, move |mut turn| async move {
                let outcome = self.gather_to_list(&mut turn, outputs, input).await;
                turn.finish(outcome)
            })
    }

    async fn gather_to_list<T: Pod>(
        &self,
        turn: &mut Turn<'_>,
        outputs: &mut [impl AsMut<[T]>],
        input: &[T],
    ) -> Result<()> {
        turn.first().await?;
        let counts: Vec<_> = outputs
            .iter_mut()
            .map(|output| output.as_mut().len())
            .collect();
        let (rank, size, given) = (self.rank(), self.size(), input.len());
        if counts.len() != size || counts[rank] != given {
            let message = format!(
                "the outputs have the lengths {counts:?}, but there must be {size} of them, and \
                 number {rank} must have the input's length, {given}"
            );
            return Err(invalid(turn.operation, message));
        }
        let total: usize = counts.iter().sum();
        if total * size_of::<T>() > LIST_BUFFER_BYTES && !self.engine().is_fake {
            outputs[rank].as_mut().copy_from_slice(input);
            for (root, output) in outputs.iter_mut().enumerate() {
                turn.run(Call::broadcast(output.as_mut(), root)).await?;
            }
            return Ok(());
        }
        let mut all = vec![T::zeroed(); total];
        turn.run(Call::all_gather_uneven(&mut all, input, &counts))
            .await?;
        for (output, block) in outputs.iter_mut().zip(blocks(&all, counts)) {
            output.as_mut().copy_from_slice(block);
        }
        Ok(())
    }

    /// Fills `output` with this rank's block of the reduction of every member's `input`.
    #[inline]
    pub fn reduce_scatter<'a, T: Element>(
        &'a self,
        output: &'a mut [T],
        input: &'a [T],
        op: ReduceOp,
    ) -> Pending<'a> {
        self.call(Call::reduce_scatter(output, input, op))
    }

    /// A reduce_scatter into this rank's block of `buffer`. The other blocks stay as they are.
    #[inline]
    pub fn reduce_scatter_in_place<'a, T: Element>(
        &'a self,
        buffer: &'a mut [T],
        op: ReduceOp,
    ) -> Pending<'a> {
        self.call(Call::reduce_scatter_in_place(buffer, op))
    }

    /// A reduce_scatter from which rank `r` gets `counts[r]` elements.
    pub fn reduce_scatter_uneven<'a, T: Element>(
        &'a self,
        output: &'a mut [T],
        input: &'a [T],
        counts: &'a [usize],
        op: ReduceOp,
    ) -> Pending<'a> {
        self.call(Call::reduce_scatter_uneven(output, input, counts, op))
    }

    /// Fills block `r` of `output` with this rank's block of rank `r`'s `input`.
    #[inline]
    pub fn all_to_all<'a, T: Pod>(&'a self, output: &'a mut [T], input: &'a [T]) -> Pending<'a> {
        self.call(Call::all_to_all(output, input))
    }

    /// An all_to_all that gets `output_counts[r]` elements from rank `r`, and sends it
    /// `input_counts[r]`.
    pub fn all_to_all_uneven<'a, T: Pod>(
        &'a self,
        output: &'a mut [T],
        output_counts: &'a [usize],
        input: &'a [T],
        input_counts: &'a [usize],
    ) -> Pending<'a> {
        self.call(Call::all_to_all_uneven(
            output,
            output_counts,
            input,
            input_counts,
        ))
    }

    /// The sum of every member's `value`.
    pub fn all_sum<T: Element>(
        &self,
        value: T,
    ) -> Sequence<'_, impl Future<Output = Result<T>> + Send + '_> {
        let shape = Some(T::DATA_TYPE as u32);
        self.engine()
            .sequence("all_sum", shape, move |mut turn| async move {
                let mut sum = [value];
                let call = Call::all_reduce(&mut sum, ReduceOp::Sum);
                let outcome = turn
                    .run(call.reproducible(self.engine().options.reproducible))
                    .await;
                turn.finish(outcome.map(|()| sum[0]))
            })
    }

    /// The root's `flag`.
    pub fn broadcast_flag(
        &self,
        flag: bool,
        root: usize,
    ) -> Sequence<'_, impl Future<Output = Result<bool>> + Send + '_> {
        let shape = Some(root as u32);
        self.engine()
            .sequence("broadcast_flag", shape, move |mut turn| async move {
                let mut byte = [u8::from(flag)];
                let outcome = turn.run(Call::broadcast(&mut byte, root)).await;
                turn.finish(outcome.map(|()| byte != [0]))
            })
    }
}
