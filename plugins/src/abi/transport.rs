//! The table of a plugin that moves bytes.

use super::RallierError;
use std::ffi::c_void;

/// It reaches the ranks of this machine, and is given Unix stream sockets.
pub const RALLIER_REACH_HOST: u32 = 1;
/// It reaches any rank, and is given TCP sockets.
pub const RALLIER_REACH_NETWORK: u32 = 2;

/// Of a link, room to send. Of a descriptor, being writable.
pub const RALLIER_SEND: u32 = 1;
/// Of a link, bytes to receive. Of a descriptor, being readable.
pub const RALLIER_RECV: u32 = 2;

/// Set at exactly one of a link's two ends.
pub const RALLIER_LINK_DIALLED: u64 = 1;
/// A hint that this link's traffic should go ahead of others'.
pub const RALLIER_LINK_HIGH_PRIORITY: u64 = 2;

/// `peek` lends bytes where the peer wrote them, at no cost of a copy.
pub const RALLIER_TRANSPORT_LENDS_IN_PLACE: u32 = 1;
/// A flag: collectives within a host may go through the library's own shared memory instead.
pub const RALLIER_TRANSPORT_ALLOWS_SEGMENT: u32 = 2;

/// The cost of a link in nanoseconds, by which the host chooses algorithms. A message of `m` bytes
/// takes `per_message + m * per_byte + delay`. All zeros stand for the cost of a plain socket.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RallierLinkCost {
    /// How long each message occupies its sender.
    pub per_message: f32,
    /// How long each byte occupies its sender.
    pub per_byte: f32,
    /// How much later the receiver can go on.
    pub delay: f32,
}

/// How to make one end of a link.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct RallierLinkOptions {
    /// `sizeof(RallierLinkOptions)`.
    pub size: u32,
    /// `RALLIER_ABI_VERSION`.
    pub version: u32,
    /// `RALLIER_LINK_` bits.
    pub flags: u64,
}

/// A maker of links. A link is an ordered, reliable, bounded byte stream in each direction.
///
/// Only `probe` and `open` may block. Calls on one link never overlap, but may come from
/// different threads; calls on different links, and `open`, may overlap. A buffer of length 0 may
/// have any address. After a negative status the host may still call any entry.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct RallierTransport {
    /// `sizeof(RallierTransport)`.
    pub size: u32,
    /// `RALLIER_ABI_VERSION`.
    pub version: u32,
    /// `RALLIER_REACH_HOST` or `RALLIER_REACH_NETWORK`.
    pub reach: u32,
    /// `RALLIER_TRANSPORT_` bits. A host ignores bits that it does not know.
    pub flags: u32,
    /// The plugin's own, passed to `probe` and `open`.
    pub context: *mut c_void,
    /// Optional. Returns `RALLIER_OK` if this machine can use the transport.
    pub probe: Option<unsafe extern "C" fn(context: *mut c_void, error: *mut RallierError) -> i32>,
    /// Makes one end of a link, while the peer makes the other, and stores it in `link`.
    ///
    /// `socket` is connected to the peer, authenticated, blocking, and has timeouts. It is the
    /// plugin's to close, also on failure.
    pub open: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            socket: i32,
            options: *const RallierLinkOptions,
            link: *mut *mut c_void,
            error: *mut RallierError,
        ) -> i32,
    >,
    /// Frees a link. The peer receives what has arrived, and then `RALLIER_CLOSED`.
    pub close: Option<unsafe extern "C" fn(link: *mut c_void)>,
    /// The descriptor on which the host sleeps. It stays open until `close`, no other link has
    /// it, and `epoll` accepts it. The host only watches it.
    pub descriptor: Option<unsafe extern "C" fn(link: *mut c_void) -> i32>,
    /// Accepts a prefix of `head` followed by `body`, and returns its length: 0 if the link is
    /// full. What it accepts must arrive with no further call on this end, unless there is a
    /// `try_flush`.
    pub try_send: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            head: *const u8,
            head_length: usize,
            body: *const u8,
            body_length: usize,
            error: *mut RallierError,
        ) -> isize,
    >,
    /// Points `bytes` at the next bytes that have arrived, and returns how many there are: 0 if
    /// none yet. They stay valid until the next call on the link, and need no alignment. `wanted`
    /// is a hint. All that arrived is lent before `RALLIER_CLOSED` is returned.
    pub peek: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            wanted: usize,
            bytes: *mut *const u8,
            error: *mut RallierError,
        ) -> isize,
    >,
    /// Discards the first `count` of the bytes that `peek` lent, and wakes a peer that waits for
    /// room.
    pub consume: Option<unsafe extern "C" fn(link: *mut c_void, count: usize)>,
    /// Prepares for the host to sleep until one of `directions` is possible, or the link ends.
    /// Returns the directions of the descriptor that will signal that, or 0 if the host should
    /// try again now. Waking the host too early is harmless.
    pub arm: Option<unsafe extern "C" fn(link: *mut c_void, directions: u32) -> u32>,
    /// Optional. Does `peek`, a copy of at most `length` bytes and `consume`, and returns the
    /// count. Provide it if that saves a copy.
    pub try_recv: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            into: *mut u8,
            length: usize,
            error: *mut RallierError,
        ) -> isize,
    >,
    /// Optional; null means always. Nonzero if one of `directions` may be possible. The host spins
    /// on it, so provide it if it needs no system call.
    pub looks_ready: Option<unsafe extern "C" fn(link: *mut c_void, directions: u32) -> u32>,
    /// Optional; null means always. Nonzero if `close` would now lose nothing that was sent. The
    /// host waits for that before it closes the link, while the peer lives.
    pub is_settled: Option<unsafe extern "C" fn(link: *mut c_void) -> u32>,
    /// Optional. How much of what was sent is still on its way, in any unit. The host waits for
    /// `is_settled` for as long as this changes, and for the gang's timeout after that.
    pub in_flight: Option<unsafe extern "C" fn(link: *mut c_void) -> u64>,
    /// Optional; providing it lets the link hold what it has accepted. Pushes that out, and returns
    /// 1 once all of it will arrive with no further call. After 0 the host waits for
    /// `RALLIER_SEND`, and calls it again.
    pub try_flush:
        Option<unsafe extern "C" fn(link: *mut c_void, error: *mut RallierError) -> isize>,
    /// The cost of a link between two ranks of one host.
    pub local_cost: RallierLinkCost,
    /// The cost of a link between two hosts.
    pub remote_cost: RallierLinkCost,
}
