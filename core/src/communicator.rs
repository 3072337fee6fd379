//! Backends that bring their own collectives, as NCCL does.
//!
//! The library keeps its links beside such a backend. It carries the [`UniqueId`] over them,
//! checks there that all ranks make the same call before the backend moves any byte, and watches
//! the peers. So a backend needs no fingerprints, heartbeats or time limits of its own.

use crate::error::Problem;
use crate::fingerprint::Signature;
use crate::{
    Call, Collective, DataType, Device, DeviceCall, Error, Operation, ReduceOp, bf16, f16,
};
use core::task::{Context, Poll};
use std::boxed::Box;
use std::io;
use std::vec::Vec;

/// What the ranks of a new [`Communicator`] find each other by.
pub type UniqueId = [u8; 128];

/// Makes communicators of one kind.
pub trait CollectiveBackend: Send + Sync {
    /// The name that `RALLIER_BACKEND` selects.
    fn name(&self) -> &str;

    /// The devices that this process can run it on, in the order of local ranks. The error says
    /// what is missing. This may block, as may `unique_id` and `open`, but none waits for a peer.
    fn devices(&self) -> io::Result<Vec<Device>>;

    /// Whether it can run `operation` on `data_type`. The library refuses other calls by name.
    fn supports(
        &self,
        operation: Operation,
        data_type: DataType,
        reduction: Option<ReduceOp>,
    ) -> bool;

    /// A fresh id. Rank 0 asks for it, and every rank gets it in `open`.
    fn unique_id(&self) -> io::Result<UniqueId>;

    /// Begins to make one rank's communicator, while the other ranks make theirs.
    fn open(
        &self,
        id: &UniqueId,
        options: CommunicatorOptions,
    ) -> io::Result<Box<dyn Communicator>>;
}

/// How to make one rank's [`Communicator`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CommunicatorOptions {
    /// This rank in the new communicator.
    pub rank: usize,
    /// Its number of ranks.
    pub size: usize,
    /// One of the backend's [`devices`](CollectiveBackend::devices).
    pub device: Device,
    /// A hint that its work should go ahead of others'.
    pub high_priority: bool,
}

impl CommunicatorOptions {
    /// Rank `rank` of `size`, on `device`, at the normal priority.
    pub fn new(rank: usize, size: usize, device: Device) -> Self {
        Self {
            rank,
            size,
            device,
            high_priority: false,
        }
    }
}

/// A [`Collective`] on host slices that also takes device memory, and can be split.
///
/// No method waits for a peer. Opening, `enqueue`, `split` and `close` only begin their work, and
/// nothing else is begun until [`is_ready`](Self::is_ready) says so. The library polls by its own
/// clock, so a pending `poll_call` may simply wake itself.
///
/// A failure is final: `poll_call` gives [`Error::Backend`], and `is_ready` gives its text.
/// Cancelling or dropping a communicator aborts what is unfinished. Those two may block, but must
/// end even if the peers are dead.
pub trait Communicator: Collective + Send {
    /// Advances what was begun last, and says whether it is done.
    fn is_ready(&mut self) -> io::Result<bool>;

    /// Begins to put `call` on its stream. Once this is ready, what is put there next runs after
    /// the call. All calls of one communicator run in the order in which they were begun.
    fn enqueue(&mut self, call: &DeviceCall<'_>) -> io::Result<()>;

    /// How many of the enqueued calls the device has yet to finish. This may be asked at any time.
    fn unfinished(&mut self) -> io::Result<usize>;

    /// Begins to make one communicator for each colour, which is below 65,536. Every rank calls
    /// this with no call unfinished, and those with a colour get theirs. It is asked whether it
    /// is ready only after this one is.
    fn split(
        &mut self,
        member: Option<(u32, CommunicatorOptions)>,
    ) -> io::Result<Option<Box<dyn Communicator>>>;

    /// Begins an orderly end, with no call unfinished. Once this is ready, dropping loses nothing.
    fn close(&mut self) -> io::Result<()>;
}

impl Error {
    /// The refusal of a call that a backend does not [support](CollectiveBackend::supports).
    pub fn unsupported(call: &Call<'_>) -> Self {
        Problem::Unsupported(call.operation(), call.data_type(), call.reduction()).into()
    }
}

#[doc(hidden)]
impl<'a> Call<'a> {
    /// Checks the arguments, and returns what the ranks must agree on.
    pub fn signature(&self, rank: usize, size: usize) -> Result<Signature, Error> {
        Ok(self.request(self.checked_count(rank, size)?))
    }

    /// Runs a call that is made anew for each poll. `started` is `None` at the first.
    pub fn poll_anew(
        mut self,
        collective: &mut (impl Collective + ?Sized),
        started: &mut Option<u32>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        if started.is_none() {
            collective.start(&mut self)?;
            *started = self.started.or(Some(0));
        }
        self.started = *started;
        collective.poll_call(cx, &mut self)
    }

    /// The call whose accessors give these values, if there is one.
    pub fn from_parts(
        (operation, data_type, op): (Operation, DataType, ReduceOp),
        root: usize,
        (output, input): (&'a mut [u8], Option<&'a [u8]>),
        (output_counts, input_counts): (Option<&'a [usize]>, Option<&'a [usize]>),
    ) -> Option<Self> {
        use Operation::*;
        let form = (
            input.is_some(),
            output_counts.is_some(),
            input_counts.is_some(),
        );
        let exists = match operation {
            Barrier | Broadcast | Reduce | AllReduce => form == (false, false, false),
            Gather | Scatter => form == (true, false, false),
            AllGather => matches!(form, (_, false, false) | (true, true, false)),
            ReduceScatter => matches!(form, (_, false, false) | (true, false, true)),
            AllToAll => matches!(form, (true, false, false) | (true, true, true)),
        };
        let mut call = match data_type {
            DataType::I8 => Self::all_reduce::<i8>(&mut [], op),
            DataType::I16 => Self::all_reduce::<i16>(&mut [], op),
            DataType::I32 => Self::all_reduce::<i32>(&mut [], op),
            DataType::I64 => Self::all_reduce::<i64>(&mut [], op),
            DataType::U8 => Self::all_reduce::<u8>(&mut [], op),
            DataType::U16 => Self::all_reduce::<u16>(&mut [], op),
            DataType::U32 => Self::all_reduce::<u32>(&mut [], op),
            DataType::U64 => Self::all_reduce::<u64>(&mut [], op),
            DataType::F16 => Self::all_reduce::<f16>(&mut [], op),
            DataType::Bf16 => Self::all_reduce::<bf16>(&mut [], op),
            DataType::F32 => Self::all_reduce::<f32>(&mut [], op),
            DataType::F64 => Self::all_reduce::<f64>(&mut [], op),
        };
        (call.operation, call.root, call.in_place) = (operation, root, input.is_none());
        (call.output, call.input) = (output, input.unwrap_or_default());
        (call.output_counts, call.input_counts) = (output_counts, input_counts);
        exists.then_some(call)
    }
}

impl Signature {
    /// Whether the call asks for its reduction in rank order.
    pub fn is_in_rank_order(self) -> bool {
        self.kind & Self::IN_RANK_ORDER != 0
    }
}
