//! NCCL's communicator, which never blocks, and the calls that each operation is made of.

#![allow(unsafe_code)]

use crate::shape::Shape;
use crate::sys::{self, c_int, c_void, nccl::*};
use rallier_core::communicator::UniqueId;
use rallier_core::{DataType, Operation, ReduceOp, Stream};
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

const FILE: &str = "libnccl.so.2";

/// Calls NCCL, and names the function in the error. Work that is still in progress is no error.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        check($library, stringify!($function), ($library.$function)($($argument),*))
    };
}

fn check(library: &Functions, what: &str, result: ncclResult_t) -> io::Result<()> {
    if result == ncclSuccess || result == ncclInProgress {
        return Ok(());
    }
    // SAFETY: both give static strings, and the second ignores its communicator.
    let (kind, last) = unsafe {
        let kind = sys::string((library.ncclGetErrorString)(result));
        (kind, sys::string((library.ncclGetLastError)(null_mut())))
    };
    let mut text = format!("{what} failed with NCCL error {result}, {kind}");
    if !last.is_empty() {
        text += &format!("; its last warning was: {last}");
    }
    Err(io::Error::other(text))
}

pub fn library() -> io::Result<&'static Functions> {
    static LIBRARY: OnceLock<Result<Functions, String>> = OnceLock::new();
    let library = LIBRARY.get_or_init(load).as_ref();
    library.map_err(|text| io::Error::other(text.clone()))
}

fn load() -> Result<Functions, String> {
    let dotted = |code: c_int| format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
    let advise = |problem: String| {
        format!(
            "{problem}: install NCCL {} or later, and put the folder of {FILE} in LD_LIBRARY_PATH",
            dotted(VERSION)
        )
    };
    let file = sys::open(FILE).map_err(|error| advise(format!("cannot load NCCL ({error})")))?;
    let library =
        Functions::find(file).map_err(|error| advise(format!("NCCL is too old ({error})")))?;
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(&library, ncclGetVersion(&mut version)) }.map_err(|error| error.to_string())?;
    match version >= VERSION {
        true => Ok(library),
        false => Err(advise(format!("NCCL {} is too old", dotted(version)))),
    }
}

pub fn unique_id() -> io::Result<UniqueId> {
    let (library, mut id) = (library()?, ncclUniqueId { internal: [0; _] });
    // SAFETY: the pointer is to a local.
    unsafe { call!(library, ncclGetUniqueId(&mut id)) }.map(|()| id.internal)
}

/// NCCL forbids two threads to issue work for one device at once. Issuing does not block.
fn issuing() -> MutexGuard<'static, ()> {
    static ISSUING: Mutex<()> = Mutex::new(());
    ISSUING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// NCCL's type and reduction, if it has one that means the same as ours.
pub fn reduction(data_type: DataType, op: ReduceOp) -> Option<(ncclDataType_t, ncclRedOp_t)> {
    let op = match op {
        ReduceOp::Sum => ncclSum,
        ReduceOp::Product => ncclProd,
        ReduceOp::Min => ncclMin,
        ReduceOp::Max => ncclMax,
        // On integers it divides a sum that may have wrapped, which gives a wrong mean.
        ReduceOp::Mean if data_type.is_float() => ncclAvg,
        _ => return None,
    };
    let data_type = match data_type {
        DataType::I8 => ncclInt8,
        DataType::U8 => ncclUint8,
        DataType::I32 => ncclInt32,
        DataType::U32 => ncclUint32,
        DataType::I64 => ncclInt64,
        DataType::U64 => ncclUint64,
        DataType::F16 => ncclFloat16,
        DataType::Bf16 => ncclBfloat16,
        DataType::F32 => ncclFloat32,
        DataType::F64 => ncclFloat64,
        _ => return None,
    };
    Some((data_type, op))
}

/// NCCL's Min and Max of floats drop a NaN. Its average multiplies each operand by 1 / `ranks`,
/// rounded to the type, and then adds. Only a power of two makes that exact, so that the sum cannot
/// overflow, while the type can count the ranks. In `f16` it flushes ordinary small values to zero.
pub fn keeps_rules(data_type: DataType, op: ReduceOp, ranks: usize) -> bool {
    match (op, data_type) {
        _ if ranks == 1 => true,
        (ReduceOp::Min | ReduceOp::Max, _) => !data_type.is_float(),
        (ReduceOp::Mean, DataType::F32 | DataType::F64) => ranks.is_power_of_two(),
        (ReduceOp::Mean, DataType::Bf16) => ranks.is_power_of_two() && ranks <= 256,
        (ReduceOp::Mean, _) => false,
        _ => true,
    }
}

/// An `ncclComm_t`. After each call it takes no other until it [is ready](Self::is_ready).
/// Dropping it aborts it, unless it has been finalized.
pub struct Comm {
    library: &'static Functions,
    /// NCCL's own thread fills this in when a split ends, so it must not move.
    handle: AtomicPtr<c_void>,
    finalizing: AtomicBool,
    finalized: AtomicBool,
}

impl Comm {
    pub fn unmade() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            library: library()?,
            handle: AtomicPtr::default(),
            finalizing: AtomicBool::new(false),
            finalized: AtomicBool::new(false),
        }))
    }

    fn handle(&self) -> io::Result<ncclComm_t> {
        let handle = self.handle.load(SeqCst);
        let unmade = || io::Error::other("NCCL has not made the communicator");
        (!handle.is_null()).then_some(handle).ok_or_else(unmade)
    }

    /// Begins to make it, on the current device.
    pub fn join(&self, id: &UniqueId, rank: usize, size: usize) -> io::Result<()> {
        let (id, mut config) = (ncclUniqueId { internal: *id }, NON_BLOCKING);
        let (slot, _issuing) = (self.handle.as_ptr(), issuing());
        // SAFETY: NCCL copies the configuration, and the slot lasts until it is aborted.
        unsafe {
            call!(
                self.library,
                ncclCommInitRankConfig(slot, size as _, id, rank as _, &mut config)
            )
        }
    }

    /// Begins to make `child`, which must be kept until this one is ready or dropped.
    pub fn split(&self, child: &Self, colour: usize, key: usize) -> io::Result<()> {
        let (comm, slot, _issuing) = (self.handle()?, child.handle.as_ptr(), issuing());
        // SAFETY: the communicator is live, and the caller keeps the slot. A null configuration
        // means this one's.
        unsafe {
            call!(
                self.library,
                ncclCommSplit(comm, colour as _, key as _, slot, null_mut())
            )
        }
    }

    pub fn finalize(&self) -> io::Result<()> {
        let (comm, _issuing) = (self.handle()?, issuing());
        // SAFETY: the communicator is live.
        unsafe { call!(self.library, ncclCommFinalize(comm)) }?;
        self.finalizing.store(true, SeqCst);
        Ok(())
    }

    /// Whether the last call has been issued. The error may be that of any earlier call.
    pub fn is_ready(&self) -> io::Result<bool> {
        let (comm, mut state) = (self.handle()?, ncclSuccess);
        // SAFETY: the communicator is live, and the pointer is to a local.
        unsafe { call!(self.library, ncclCommGetAsyncError(comm, &mut state)) }?;
        check(self.library, "the communicator", state)?;
        let ready = state == ncclSuccess;
        (self.finalized).store(ready && self.finalizing.load(SeqCst), SeqCst);
        Ok(ready)
    }

    /// Begins to put the calls on `stream`, as one group. Each one's addresses must be those of device
    /// memory that holds its blocks until the stream has passed it.
    pub fn launch(&self, calls: &[(Shape, (u64, u64))], stream: Stream) -> io::Result<()> {
        let (library, comm, _issuing) = (self.library, self.handle()?, issuing());
        // SAFETY: the communicator is live, the caller answers for the addresses, and the group is
        // ended on this thread whatever happens within it.
        unsafe {
            call!(library, ncclGroupStart())?;
            let issued = calls.iter().try_for_each(|(shape, addresses)| {
                issue(library, shape, *addresses, comm, stream.handle() as _)
            });
            issued.and(call!(library, ncclGroupEnd()))
        }
    }
}

/// Empty blocks are left out, on both sides alike.
///
/// # Safety
/// That of [`Comm::launch`], within a group.
unsafe fn issue(
    library: &Functions,
    shape: &Shape,
    (output, input): (u64, u64),
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> io::Result<()> {
    // What is only moved goes as bytes, so that it may have any type.
    let reduction = shape.op.and_then(|op| reduction(shape.data_type, op));
    let (kind, op) = reduction.unwrap_or((ncclUint8, ncclSum));
    let unit = reduction.map_or(1, |_| shape.data_type.size());
    let blocks = |base: u64, lengths| {
        let blocks = crate::shape::blocks(lengths).enumerate();
        blocks
            .filter(|(_, block)| !block.is_empty())
            .map(move |(rank, block)| {
                (
                    rank as c_int,
                    (base + block.start as u64) as *mut c_void,
                    block.len() / unit,
                )
            })
    };
    let (mut sent, mut received) = (blocks(input, &shape.input), blocks(output, &shape.output));
    let (input, output) = (input as *mut c_void, output as *mut c_void);
    let (own, root) = (shape.rank as c_int, shape.root as c_int);
    // Only a reduction's root has an output.
    let output_if = |root| if root == own { output } else { null_mut() };
    // SAFETY: the caller's promise.
    unsafe {
        match (shape.operation, shape.is_uneven) {
            (Operation::Broadcast, _) => sent.chain(received).try_for_each(|(_, at, count)| {
                call!(
                    library,
                    ncclBroadcast(at, at, count, kind, root, comm, stream)
                )
            }),
            (Operation::Reduce, _) => sent.try_for_each(|(_, at, count)| {
                call!(
                    library,
                    ncclReduce(at, output_if(root), count, kind, op, root, comm, stream)
                )
            }),
            (Operation::AllReduce, _) => sent.try_for_each(|(_, at, count)| {
                call!(
                    library,
                    ncclAllReduce(at, output, count, kind, op, comm, stream)
                )
            }),
            (Operation::AllGather, false) => sent.try_for_each(|(_, at, count)| {
                call!(
                    library,
                    ncclAllGather(at, output, count, kind, comm, stream)
                )
            }),
            (Operation::AllGather, true) => received.try_for_each(|(root, at, count)| {
                let from = if root == own { input } else { at };
                call!(
                    library,
                    ncclBroadcast(from, at, count, kind, root, comm, stream)
                )
            }),
            (Operation::ReduceScatter, false) => received.try_for_each(|(_, at, count)| {
                call!(
                    library,
                    ncclReduceScatter(input, at, count, kind, op, comm, stream)
                )
            }),
            (Operation::ReduceScatter, true) => sent.try_for_each(|(root, at, count)| {
                call!(
                    library,
                    ncclReduce(at, output_if(root), count, kind, op, root, comm, stream)
                )
            }),
            (operation, _) => {
                sent.try_for_each(|(block, at, count)| {
                    let peer = if operation == Operation::Gather {
                        root
                    } else {
                        block
                    };
                    call!(library, ncclSend(at, count, kind, peer, comm, stream))
                })?;
                received.try_for_each(|(block, at, count)| {
                    let peer = if operation == Operation::Scatter {
                        root
                    } else {
                        block
                    };
                    call!(library, ncclRecv(at, count, kind, peer, comm, stream))
                })
            }
        }
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        let Ok(comm) = self.handle() else { return };
        // Not under `issuing`: this may wait for another communicator's work.
        // SAFETY: this owns the communicator, and nothing else uses it any more.
        unsafe {
            match self.finalized.load(SeqCst) {
                true => (self.library.ncclCommDestroy)(comm),
                false => (self.library.ncclCommAbort)(comm),
            }
        };
    }
}
