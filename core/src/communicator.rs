//! Backends that bring their own collectives, as NCCL does.
//!
//! The library keeps its links beside such a backend. It carries the [`UniqueId`] over them,
//! checks there that all ranks make the same call before the backend moves any byte, and watches
//! the peers. So a backend needs no fingerprints, heartbeats or time limits of its own. A call
//! counts only once it has finished on every rank, so an abort may leave the peers with any bytes.

use crate::error::Problem;
use crate::{
    Call, Collective, DataType, Device, DeviceBuffer, DeviceCall, Error, Operation, ReduceOp,
    Stream,
};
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

    /// Whether it can run `operation` on `data_type`. The library runs other calls over its own
    /// links, or refuses them by name if their buffers are out of its reach.
    fn supports(
        &self,
        operation: Operation,
        data_type: DataType,
        reduction: Option<ReduceOp>,
    ) -> bool;

    /// Whether a reduction that it supports keeps every rule of [`ReduceOp`], on `ranks` ranks.
    /// One that does not is run only for a caller who asks for it.
    fn keeps_rules(&self, data_type: DataType, reduction: ReduceOp, ranks: usize) -> bool {
        let _ = (data_type, reduction, ranks);
        true
    }

    /// Whether its communicators can [`copy`](Communicator::copy).
    fn can_copy(&self) -> bool {
        false
    }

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

/// The host's side of a [copy](Communicator::copy).
#[derive(Debug)]
pub enum HostBytes<'a> {
    /// They go to the device.
    Source(&'a [u8]),
    /// They come from the device.
    Target(&'a mut [u8]),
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

    /// Begins to put the first of `calls` on their stream together, and returns how many: one at
    /// least. They have one stream and do not overlap, and [`unfinished`](Self::unfinished) counts
    /// them as one call.
    fn enqueue_group(&mut self, calls: &[DeviceCall<'_>]) -> io::Result<usize> {
        let first = calls.first().ok_or(io::ErrorKind::InvalidInput)?;
        self.enqueue(first).map(|()| 1)
    }

    /// How many of the enqueued calls the device has yet to finish. This may be asked at any time.
    /// A call that this rank may have aborted must never count as finished.
    fn unfinished(&mut self) -> io::Result<usize>;

    /// Whether `stream` is recording its work as a graph. The library refuses calls on it.
    fn is_capturing(&mut self, stream: Stream) -> io::Result<bool> {
        let _ = stream;
        Ok(false)
    }

    /// Advances a copy between `host` and `device`, which are as long and not empty. It runs after
    /// the work on `stream` and the enqueued calls. Returns how many bytes from the start have been
    /// copied. After 0, the next call is for the same copy.
    fn copy(
        &mut self,
        host: HostBytes<'_>,
        device: DeviceBuffer<u8>,
        stream: Stream,
    ) -> io::Result<usize> {
        let _ = (host, device, stream);
        Err(io::ErrorKind::Unsupported.into())
    }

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
