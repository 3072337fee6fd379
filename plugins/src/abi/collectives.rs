//! The table of a plugin that runs whole collectives.

use super::RallierError;
use std::ffi::c_void;

/// The bytes of the id by which the ranks of a new communicator find each other.
pub const RALLIER_UNIQUE_ID: usize = 128;

/// The device that is the host itself. CUDA device `n` is `RALLIER_DEVICE_CUDA + n`.
pub const RALLIER_DEVICE_CPU: u64 = 0;
/// The first CUDA device.
pub const RALLIER_DEVICE_CUDA: u64 = 4294967296;

/// A hint that the communicator's work should go ahead of others'.
pub const RALLIER_COMMUNICATOR_HIGH_PRIORITY: u64 = 1;

/// The output holds the input too.
pub const RALLIER_CALL_IN_PLACE: u32 = 1;
/// This is the call's first `poll`.
pub const RALLIER_CALL_FIRST: u32 = 2;

/// How to make one rank's communicator.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct RallierCommunicatorOptions {
    /// `sizeof(RallierCommunicatorOptions)`.
    pub size: u32,
    /// `RALLIER_ABI_VERSION`.
    pub version: u32,
    /// This rank in the new communicator.
    pub rank: usize,
    /// Its number of ranks.
    pub ranks: usize,
    /// One of those that `devices` gave.
    pub device: u64,
    /// `RALLIER_COMMUNICATOR_` bits.
    pub flags: u64,
}

/// A call whose arguments the host has checked. Blocks lie in rank order.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct RallierCall {
    /// `sizeof(RallierCall)`.
    pub size: u32,
    /// `RALLIER_ABI_VERSION`.
    pub version: u32,
    /// From 0: barrier, broadcast, reduce, all_reduce, gather, scatter, all_gather,
    /// reduce_scatter, all_to_all.
    pub operation: u32,
    /// From 0: i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64.
    pub data_type: u32,
    /// From 0: sum, mean, product, min, max, and, or, xor. It is 0 where nothing is reduced.
    pub reduction: u32,
    /// `RALLIER_CALL_` bits.
    pub flags: u32,
    /// The root, or 0.
    pub root: usize,
    /// The address of the output: on the host for `poll`, on the device for `enqueue`.
    pub output: u64,
    /// Its bytes.
    pub output_bytes: usize,
    /// The address of the input.
    pub input: u64,
    /// Its bytes.
    pub input_bytes: usize,
    /// The elements of each rank's block of the output, or null if the blocks are equal.
    pub output_counts: *const usize,
    /// The same for the input.
    pub input_counts: *const usize,
    /// For `enqueue`, the stream that orders the call.
    pub stream: usize,
}

/// A maker of communicators, which run whole collectives by the plugin's own algorithms.
///
/// The host sees to it that all ranks make the same calls, and watches for dead peers. No entry
/// waits for a peer: `open`, `enqueue`, `split` and `close` only begin their work, and the host
/// begins nothing else until `is_ready` says so. Calls on one communicator never overlap, but may
/// come from different threads. After a negative status it is only destroyed.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct RallierCollectives {
    /// `sizeof(RallierCollectives)`.
    pub size: u32,
    /// `RALLIER_ABI_VERSION`.
    pub version: u32,
    /// The plugin's own, passed to the next four.
    pub context: *mut c_void,
    /// Stores up to `room` devices that this process can use, in the order of local ranks, and
    /// returns how many it stored.
    pub devices: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            devices: *mut u64,
            room: usize,
            error: *mut RallierError,
        ) -> isize,
    >,
    /// Nonzero if it can run such a call. The numbers are those of `RallierCall`, and may be ones
    /// that the plugin does not know.
    pub supports: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            operation: u32,
            data_type: u32,
            reduction: u32,
        ) -> u32,
    >,
    /// Stores a fresh id of `RALLIER_UNIQUE_ID` bytes. Rank 0 asks for it.
    pub unique_id: Option<
        unsafe extern "C" fn(context: *mut c_void, id: *mut u8, error: *mut RallierError) -> i32,
    >,
    /// Begins to make one rank's communicator, and stores it.
    pub open: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            id: *const u8,
            options: *const RallierCommunicatorOptions,
            communicator: *mut *mut c_void,
            error: *mut RallierError,
        ) -> i32,
    >,
    /// Aborts what is unfinished, and frees it. It may block, but must end if the peers are dead.
    pub destroy: Option<unsafe extern "C" fn(communicator: *mut c_void)>,
    /// Advances what was begun last. Returns 1 if that is done, and 0 if not yet.
    pub is_ready:
        Option<unsafe extern "C" fn(communicator: *mut c_void, error: *mut RallierError) -> isize>,
    /// Advances a call on the host's memory. Returns 1 once its output is complete, and 0 before.
    /// The buffers are lent anew to each poll.
    pub poll: Option<
        unsafe extern "C" fn(
            communicator: *mut c_void,
            call: *const RallierCall,
            error: *mut RallierError,
        ) -> isize,
    >,
    /// Begins to put a call on the device's memory on its stream.
    pub enqueue: Option<
        unsafe extern "C" fn(
            communicator: *mut c_void,
            call: *const RallierCall,
            error: *mut RallierError,
        ) -> isize,
    >,
    /// How many enqueued calls the device has yet to finish. This may be asked at any time.
    /// A call that this rank may have aborted must never count as finished.
    pub unfinished:
        Option<unsafe extern "C" fn(communicator: *mut c_void, error: *mut RallierError) -> isize>,
    /// Begins to make one communicator for each `colour`, and stores this rank's in `child`. Every
    /// rank calls it; with null `options`, it gets none. The child is ready only after its parent.
    pub split: Option<
        unsafe extern "C" fn(
            communicator: *mut c_void,
            colour: u32,
            options: *const RallierCommunicatorOptions,
            child: *mut *mut c_void,
            error: *mut RallierError,
        ) -> isize,
    >,
    /// Begins an orderly end, with no call unfinished.
    pub close:
        Option<unsafe extern "C" fn(communicator: *mut c_void, error: *mut RallierError) -> isize>,
    /// Nonzero if a reduction that it supports keeps every rule of the host's, on this many ranks:
    /// a NaN wins a min or a max, and a mean never overflows. Null means that all do.
    pub keeps_rules: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            data_type: u32,
            reduction: u32,
            ranks: usize,
        ) -> u32,
    >,
    /// Returns 1 if `stream` is recording its work as a graph, and 0 if not. It may be null.
    pub is_capturing: Option<
        unsafe extern "C" fn(
            communicator: *mut c_void,
            stream: usize,
            error: *mut RallierError,
        ) -> isize,
    >,
    /// Advances a copy from the device to `host`, or the other way if `to_device` is nonzero. It
    /// runs after the work on `stream` and the enqueued calls. Returns how many bytes from the
    /// start have been copied; after 0, the next call is for the same copy. `host` is lent anew
    /// each time. If this is null, the host refuses reductions of device memory that it would
    /// otherwise run itself.
    pub copy: Option<
        unsafe extern "C" fn(
            communicator: *mut c_void,
            host: *mut u8,
            device: u64,
            bytes: usize,
            to_device: u32,
            stream: usize,
            error: *mut RallierError,
        ) -> isize,
    >,
    /// Begins to put the first of `count` calls on their stream together, and returns how many: one
    /// at least. They have one stream and do not overlap, and `unfinished` counts them as one call.
    /// If this is null, the host enqueues them one by one.
    pub enqueue_group: Option<
        unsafe extern "C" fn(
            communicator: *mut c_void,
            calls: *const *const RallierCall,
            count: usize,
            error: *mut RallierError,
        ) -> isize,
    >,
}
