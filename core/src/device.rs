//! Device memory. It is named by address, and never read or written on the host.

// Only to declare the promises that callers make. Nothing here follows an address.
#![allow(unsafe_code)]

use crate::error::Problem;
use crate::fingerprint::{Purpose, Signature};
use crate::{Call, DataType, Element, Error, Operation, ReduceOp};
use core::fmt;
use core::marker::PhantomData;
use core::ops::Range;

/// Where a gang's collectives run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// On the host.
    Cpu,
    /// On the CUDA device of this number, counted among those that the process can see.
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(number) => write!(f, "cuda:{number}"),
        }
    }
}

/// A device's queue of work: for CUDA, a `CUstream` or `cudaStream_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// The device's default stream.
    pub const DEFAULT: Self = Self(0);

    /// The stream with this handle.
    ///
    /// # Safety
    /// It must be a stream of the gang's device, and outlive the futures of the calls made on it.
    /// A call may be polled on any thread, so it must not be a per-thread stream.
    pub const unsafe fn new(handle: usize) -> Self {
        Self(handle)
    }

    /// The handle.
    pub const fn handle(self) -> usize {
        self.0
    }
}

/// Elements in a device's memory. It owns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceBuffer<T> {
    address: u64,
    length: usize,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// No elements: for a buffer that this rank does not use.
    pub const EMPTY: Self = Self {
        address: 0,
        length: 0,
        element: PhantomData,
    };

    /// The `length` elements at `address`.
    ///
    /// # Safety
    /// They must lie in one allocation on the gang's device. It must last until the device has
    /// finished every call that is given this buffer, or a copy or part of it; if such a call
    /// fails or is dropped, until the gang has been shrunk or dropped.
    pub const unsafe fn new(address: u64, length: usize) -> Self {
        Self {
            address,
            length,
            element: PhantomData,
        }
    }

    /// The address of the first element.
    pub const fn address(self) -> u64 {
        self.address
    }

    /// The number of elements.
    pub const fn len(self) -> usize {
        self.length
    }

    /// Whether it has no elements.
    pub const fn is_empty(self) -> bool {
        self.length == 0
    }

    /// The elements in `range`, if it lies within the buffer.
    pub fn get(self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.length).then(|| Self {
            address: self.bytes(range.start).end,
            length: range.len(),
            element: PhantomData,
        })
    }

    /// The addresses of the first `length` elements.
    pub fn bytes(self, length: usize) -> Range<u64> {
        let bytes = (length as u64).saturating_mul(size_of::<T>() as u64);
        self.address..self.address.saturating_add(bytes)
    }
}

/// A [`Call`] whose buffers lie in a device's memory, and which is ordered on a [`Stream`].
pub struct DeviceCall<'a> {
    /// All but the buffers, which are empty here.
    call: Call<'a>,
    output: Range<u64>,
    input: Range<u64>,
    stream: Stream,
}

impl<'a> DeviceCall<'a> {
    /// `call`, on the bytes at these addresses in place of its own.
    ///
    /// # Safety
    /// That of [`DeviceBuffer::new`], for both.
    pub unsafe fn new(call: Call<'a>, output: Range<u64>, input: Range<u64>, on: Stream) -> Self {
        Self {
            call,
            output,
            input,
            stream: on,
        }
    }

    /// `call`, on these buffers in place of its own.
    pub fn on<T: Element>(call: Call<'a>, buffers: [DeviceBuffer<T>; 2], stream: Stream) -> Self {
        let [output, input] = buffers.map(|buffer| buffer.bytes(buffer.length));
        // SAFETY: whoever made the buffers has promised it.
        unsafe { Self::new(call, output, input, stream) }
    }

    /// The operation.
    pub fn operation(&self) -> Operation {
        self.call.operation()
    }

    /// What it was marked with by [`Call::serving`].
    pub fn purpose(&self) -> (Purpose, u32) {
        (self.call.purpose, self.call.detail)
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.call.data_type()
    }

    /// The reduction, if the operation has one.
    pub fn reduction(&self) -> Option<ReduceOp> {
        self.call.reduction()
    }

    /// The root, if the operation has one.
    pub fn root(&self) -> Option<usize> {
        self.call.root()
    }

    /// The addresses of the output's bytes, and of the input's unless the output holds it.
    pub fn buffers(&self) -> (Range<u64>, Option<Range<u64>>) {
        let input = (!self.call.in_place).then(|| self.input.clone());
        (self.output.clone(), input)
    }

    /// The bytes of the output and of the input, which is empty if the output holds it.
    pub fn memory(&self) -> [DeviceBuffer<u8>; 2] {
        [&self.output, &self.input].map(|bytes| DeviceBuffer {
            address: bytes.start,
            length: bytes.end.saturating_sub(bytes.start) as usize,
            element: PhantomData,
        })
    }

    /// The elements in each block of the output and of the input, where those are uneven.
    pub fn counts(&self) -> (Option<&'a [usize]>, Option<&'a [usize]>) {
        self.call.counts()
    }

    /// The stream that orders it.
    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// Checks the arguments for rank `rank` of `size`.
    pub fn check(&self, rank: usize, size: usize) -> Result<(), Error> {
        self.signature(rank, size).map(drop)
    }

    /// [`check`](Self::check), and what the ranks must agree on.
    pub fn signature(&self, rank: usize, size: usize) -> Result<Signature, Error> {
        let (output, input, element) = (&self.output, &self.input, self.data_type().size() as u64);
        let bytes = |buffer: &Range<u64>| buffer.end.saturating_sub(buffer.start) as usize;
        let count = (self.call).checked_count_of(rank, size, bytes(output), bytes(input))?;
        if !self.call.is_basic() {
            return Err(Problem::Unsupported(self.operation(), self.data_type(), None).into());
        }
        for (buffer, range) in [("output", output), ("input", input)] {
            if !range.is_empty() && (range.start == 0 || range.start % element != 0) {
                return Err(Problem::Address(buffer, range.start, self.data_type()).into());
            }
        }
        let uses_both = !matches!(self.operation(), Operation::Gather | Operation::Scatter)
            || self.root() == Some(rank);
        if uses_both && output.start.max(input.start) < output.end.min(input.end) {
            return Err(Problem::Overlap.into());
        }
        let signature = self.call.request(count);
        Ok(Signature {
            kind: signature.kind | Signature::ON_DEVICE,
            ..signature
        })
    }
}
