//! One collective call: its operation, arguments and buffers.

mod check;

use crate::fingerprint::{Purpose, digest_name, digest_type, mix};
use crate::kernels::Kernel;
use crate::kernels::own::{self, OwnReduction};
use crate::{Algorithm, DataType, Element, Operation, ReduceOp};
use bytemuck::{Pod, cast_slice, cast_slice_mut};

/// A collective call, for a [`Collective`](crate::Collective) to run.
///
/// Every rank makes the same calls in the same order. Where a buffer holds one block for each
/// rank, the blocks lie in rank order.
///
/// A call that only moves data takes any [`Pod`] type. The ranks compare its name, without the
/// module paths, and its size.
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a> {
    pub(crate) output: &'a mut [u8],
    pub(crate) input: &'a [u8],
    pub(crate) output_counts: Option<&'a [usize]>,
    pub(crate) input_counts: Option<&'a [usize]>,
    pub(crate) kernel: Option<Kernel>,
    pub(crate) own_reduction: Option<&'a dyn OwnReduction>,
    pub(crate) root: usize,
    /// How many of `data_type` make one element: the bytes of a type that is no number.
    pub(crate) unit: u32,
    /// The sequence number under which a driver started it.
    pub(crate) started: Option<u32>,
    pub(crate) detail: u32,
    /// Digests, which are zero if none was given.
    label: u32,
    element_type: u32,
    pub(crate) operation: Operation,
    pub(crate) data_type: DataType,
    pub(crate) op: ReduceOp,
    pub(crate) purpose: Purpose,
    pub(crate) algorithm: Option<Algorithm>,
    pub(crate) in_place: bool,
    pub(crate) reproducible: bool,
    uncompressed: bool,
    /// Whether peers may write into the output.
    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    pub(crate) lent: bool,
}

impl<'a> Call<'a> {
    #[inline]
    fn new<T: Pod>(operation: Operation, output: &'a mut [T], input: &'a [T]) -> Self {
        const {
            let size = size_of::<T>() as u64;
            assert!(
                size > 0 && size >> 32 == 0,
                "an element has 1 byte to 4 GiB"
            );
        }
        let (data_type, unit, element_type) = match DataType::of::<T>() {
            Some(data_type) => (data_type, 1, 0),
            None => (DataType::U8, size_of::<T>() as u32, digest_type::<T>()),
        };
        Self {
            output: cast_slice_mut(output),
            input: cast_slice(input),
            output_counts: None,
            input_counts: None,
            kernel: None,
            own_reduction: None,
            root: 0,
            unit,
            started: None,
            detail: 0,
            label: 0,
            element_type,
            operation,
            data_type,
            op: ReduceOp::Sum,
            purpose: Purpose::Plain,
            algorithm: None,
            in_place: false,
            reproducible: false,
            uncompressed: false,
            lent: false,
        }
    }

    #[inline]
    fn on<T: Pod>(operation: Operation, buffer: &'a mut [T]) -> Self {
        Self {
            in_place: true,
            ..Self::new(operation, buffer, &[])
        }
    }

    #[inline]
    fn reducing<T: Element>(self, op: ReduceOp) -> Self {
        Self {
            op,
            kernel: Kernel::new::<T>(op),
            ..self
        }
    }

    /// Waits until every rank has made this call.
    #[inline]
    pub fn barrier() -> Self {
        Self::on::<u8>(Operation::Barrier, &mut [])
    }

    /// Copies the root's `buffer` into every other rank's.
    #[inline]
    pub fn broadcast<T: Pod>(buffer: &'a mut [T], root: usize) -> Self {
        Self {
            root,
            ..Self::on(Operation::Broadcast, buffer)
        }
    }

    /// Reduces every rank's `buffer` into the root's. The others stay as they are.
    #[inline]
    pub fn reduce<T: Element>(buffer: &'a mut [T], op: ReduceOp, root: usize) -> Self {
        Self {
            root,
            ..Self::on(Operation::Reduce, buffer).reducing::<T>(op)
        }
    }

    /// Replaces every rank's `buffer` with the reduction of them all.
    #[inline]
    pub fn all_reduce<T: Element>(buffer: &'a mut [T], op: ReduceOp) -> Self {
        Self::on(Operation::AllReduce, buffer).reducing::<T>(op)
    }

    /// An all_reduce by a function of the caller's, which sets `left` to its combination with
    /// `right`. The ranks in `left` come just before those in `right`, so the function need only be
    /// associative. The driver's scratch space must hold an element, or two if the call is
    /// [reproducible](Self::reproducible).
    pub fn all_reduce_with<T: Pod>(
        buffer: &'a mut [T],
        combine: &'a (impl Fn(&mut T, &T) + Sync),
    ) -> Self {
        Self {
            own_reduction: Some(own::erase(combine)),
            ..Self::on(Operation::AllReduceWith, buffer)
        }
    }

    /// Replaces rank `r`'s `buffer` with the reduction of those of ranks 0 to `r`. There is no
    /// scan with `Mean`.
    pub fn scan<T: Element>(buffer: &'a mut [T], op: ReduceOp) -> Self {
        Self::on(Operation::Scan, buffer).reducing::<T>(op)
    }

    /// A scan that leaves each rank's own buffer out. Rank 0 gets the reduction of nothing, such as
    /// 0 for `Sum`, 1 for `Product` and the greatest value for `Min`.
    pub fn exclusive_scan<T: Element>(buffer: &'a mut [T], op: ReduceOp) -> Self {
        Self::on(Operation::ExclusiveScan, buffer).reducing::<T>(op)
    }

    /// Fills the root's `output` with every rank's `input`. Other ranks' `output` is not used.
    #[inline]
    pub fn gather<T: Pod>(output: &'a mut [T], input: &'a [T], root: usize) -> Self {
        Self {
            root,
            ..Self::new(Operation::Gather, output, input)
        }
    }

    /// A gather to which rank `r` gives `counts[r]` elements. Every rank passes the counts.
    pub fn gather_uneven<T: Pod>(
        output: &'a mut [T],
        input: &'a [T],
        counts: &'a [usize],
        root: usize,
    ) -> Self {
        Self {
            output_counts: Some(counts),
            ..Self::gather(output, input, root)
        }
    }

    /// Fills `output` with this rank's block of the root's `input`. Other ranks' `input` is not
    /// used.
    #[inline]
    pub fn scatter<T: Pod>(output: &'a mut [T], input: &'a [T], root: usize) -> Self {
        Self {
            root,
            ..Self::new(Operation::Scatter, output, input)
        }
    }

    /// A scatter from which rank `r` gets `counts[r]` elements. Every rank passes the counts.
    pub fn scatter_uneven<T: Pod>(
        output: &'a mut [T],
        input: &'a [T],
        counts: &'a [usize],
        root: usize,
    ) -> Self {
        Self {
            input_counts: Some(counts),
            ..Self::scatter(output, input, root)
        }
    }

    /// Fills `output` with every rank's `input`.
    #[inline]
    pub fn all_gather<T: Pod>(output: &'a mut [T], input: &'a [T]) -> Self {
        Self::new(Operation::AllGather, output, input)
    }

    /// An all_gather whose input is this rank's block of `buffer`.
    #[inline]
    pub fn all_gather_in_place<T: Pod>(buffer: &'a mut [T]) -> Self {
        Self::on(Operation::AllGather, buffer)
    }

    /// An all_gather to which rank `r` gives `counts[r]` elements.
    pub fn all_gather_uneven<T: Pod>(
        output: &'a mut [T],
        input: &'a [T],
        counts: &'a [usize],
    ) -> Self {
        Self {
            output_counts: Some(counts),
            ..Self::all_gather(output, input)
        }
    }

    /// Fills `output` with this rank's block of the reduction of every rank's `input`.
    #[inline]
    pub fn reduce_scatter<T: Element>(output: &'a mut [T], input: &'a [T], op: ReduceOp) -> Self {
        Self::new(Operation::ReduceScatter, output, input).reducing::<T>(op)
    }

    /// A reduce_scatter into this rank's block of `buffer`. The other blocks stay as they are.
    #[inline]
    pub fn reduce_scatter_in_place<T: Element>(buffer: &'a mut [T], op: ReduceOp) -> Self {
        Self::on(Operation::ReduceScatter, buffer).reducing::<T>(op)
    }

    /// A reduce_scatter from which rank `r` gets `counts[r]` elements.
    pub fn reduce_scatter_uneven<T: Element>(
        output: &'a mut [T],
        input: &'a [T],
        counts: &'a [usize],
        op: ReduceOp,
    ) -> Self {
        Self {
            input_counts: Some(counts),
            ..Self::reduce_scatter(output, input, op)
        }
    }

    /// Fills block `r` of `output` with this rank's block of rank `r`'s `input`.
    #[inline]
    pub fn all_to_all<T: Pod>(output: &'a mut [T], input: &'a [T]) -> Self {
        Self::new(Operation::AllToAll, output, input)
    }

    /// An all_to_all that gets `output_counts[r]` elements from rank `r`, and sends it
    /// `input_counts[r]`.
    pub fn all_to_all_uneven<T: Pod>(
        output: &'a mut [T],
        output_counts: &'a [usize],
        input: &'a [T],
        input_counts: &'a [usize],
    ) -> Self {
        let (output_counts, input_counts) = (Some(output_counts), Some(input_counts));
        Self {
            output_counts,
            input_counts,
            ..Self::all_to_all(output, input)
        }
    }

    /// Runs the call with `algorithm`, where the default would ask the cost model.
    ///
    /// A reproducible reduction and an integer mean run in rank order whatever is named.
    #[inline]
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self {
            algorithm: Some(algorithm),
            ..self
        }
    }

    /// Reduces in rank order, f16 and bf16 in f32, so that each element's bits depend on nothing
    /// but the values that the ranks gave for it.
    #[inline]
    pub fn reproducible(self, reproducible: bool) -> Self {
        Self {
            reproducible,
            ..self
        }
    }

    /// Keeps the call exact in a gang that has a compression. Every rank must choose the same.
    #[inline]
    pub fn uncompressed(self, uncompressed: bool) -> Self {
        Self {
            uncompressed,
            ..self
        }
    }

    /// Whether neither the caller's choices nor a named element type rule out a compression.
    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    pub(crate) fn may_be_compressed(&self) -> bool {
        !self.uncompressed
            && !self.reproducible
            && self.algorithm.is_none()
            && self.element_type == 0
    }

    /// Puts the program's own number for this call into its fingerprint, so that calls of one
    /// shape cannot be taken for each other. Every rank must give the same.
    #[inline]
    pub fn label(self, label: u64) -> Self {
        Self {
            label: mix(1, label).max(1),
            ..self
        }
    }

    /// Says that the buffers' numbers stand for elements of another type, such as `"bool"` or
    /// `"float8_e4m3fn"`. Every rank must name the same.
    pub fn element_type(self, name: &str) -> Self {
        Self {
            element_type: digest_name(name),
            ..self
        }
    }

    /// Lets the peers on this host write into the output, where that lies in shared memory.
    ///
    /// # Safety
    ///
    /// Until the call has ended or its future was dropped, the output must not be used, even if
    /// the future is leaked.
    #[allow(unsafe_code)]
    #[inline]
    pub unsafe fn lend(&mut self) {
        self.lent = true;
    }

    /// Marks the call as part of `purpose`, with a digest of what else the ranks must agree on.
    pub fn serving(self, purpose: Purpose, detail: u32) -> Self {
        Self {
            purpose,
            detail,
            ..self
        }
    }
}

/// What an implementation of [`Collective`](crate::Collective) reads.
impl<'a> Call<'a> {
    /// The name under which the caller knows it.
    #[inline]
    pub fn name(&self) -> &'static str {
        self.purpose.name(self.operation)
    }

    /// Whether its buffers are the caller's data, and not something that the library encoded.
    pub fn is_plain(&self) -> bool {
        matches!(self.purpose, Purpose::Plain | Purpose::AllReduceMany)
    }

    /// Whether a backend with its own collectives may be given it. That leaves out scans, a
    /// caller's own reduction, uneven gathers and scatters, and counts of what is no number.
    pub fn is_basic(&self) -> bool {
        let has_basic_counts = self.unit == 1 && !self.operation.has_root();
        self.operation as u8 <= Operation::AllToAll as u8 && (has_basic_counts || !self.is_uneven())
    }

    /// The operation.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The type of the elements, which is `U8` if they are no numbers.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The bytes in one element.
    #[inline]
    pub fn element_size(&self) -> usize {
        self.data_type.size() * self.unit as usize
    }

    /// The function of an [`all_reduce_with`](Self::all_reduce_with), on the bytes of any number of
    /// elements.
    pub fn own_reduction(&self) -> Option<impl Fn(&mut [u8], &[u8]) + use<'a>> {
        let own = self.own_reduction?;
        Some(move |left: &mut [u8], right: &[u8]| own.combine(left, right, false))
    }

    /// The reduction, if the operation has one.
    pub fn reduction(&self) -> Option<ReduceOp> {
        self.operation.reduces().then_some(self.op)
    }

    /// The root, if the operation has one.
    pub fn root(&self) -> Option<usize> {
        self.operation.has_root().then_some(self.root)
    }

    /// The bytes of the output, and of the input unless the output holds it.
    pub fn buffers(&mut self) -> (&mut [u8], Option<&'a [u8]>) {
        (self.output, (!self.in_place).then_some(self.input))
    }

    /// The elements in each block of the output and of the input, where those are uneven.
    pub fn counts(&self) -> (Option<&'a [usize]>, Option<&'a [usize]>) {
        (self.output_counts, self.input_counts)
    }

    #[inline]
    fn is_uneven(&self) -> bool {
        self.output_counts.is_some() || self.input_counts.is_some()
    }
}
