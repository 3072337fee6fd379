//! A [`RallierTransport`] as a [`Backend`]. What the plugin returns is checked before it is used.

use super::table::{self, call};
use crate::abi::*;
use crate::status::{bits, directions};
use rallier_core::link::{Backend, Capabilities, Directions, Link, LinkOptions, Reach};
use rallier_core::{LinkCost, LinkError};
use std::ffi::c_void;
use std::io;
use std::mem::offset_of;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};

/// The table's size when version 1 was new.
const LEAST_SIZE: usize = offset_of!(RallierTransport, is_settled) + size_of::<usize>();

pub(super) struct Transport {
    name: String,
    reach: Reach,
    /// No required entry is null.
    table: RallierTransport,
}

// SAFETY: the ABI lets any thread call `probe` and `open`, also at the same time.
unsafe impl Send for Transport {}
// SAFETY: as for `Send`.
unsafe impl Sync for Transport {}

impl Transport {
    /// # Safety
    ///
    /// `table` must be a table that keeps the ABI.
    pub unsafe fn check(name: &str, table: *const RallierTransport) -> Result<Self, String> {
        // SAFETY: the caller's promise; the fields are numbers and nullable pointers.
        let table = unsafe { table::read(table, "transport", LEAST_SIZE) }?;
        table::require!(table, "transport": open, close, descriptor, try_send, peek, consume, arm);
        let reach = match table.reach {
            RALLIER_REACH_HOST => Reach::Host,
            RALLIER_REACH_NETWORK => Reach::Network,
            other => {
                return Err(format!(
                    "its `reach` is {other}, but must be RALLIER_REACH_HOST or \
                     RALLIER_REACH_NETWORK"
                ));
            }
        };
        let name = name.into();
        Ok(Self { name, reach, table })
    }
}

impl Backend for Transport {
    fn name(&self) -> &str {
        &self.name
    }

    fn reach(&self) -> Reach {
        self.reach
    }

    fn capabilities(&self) -> Capabilities {
        let cost = |RallierLinkCost {
                        per_message,
                        per_byte,
                        delay,
                    },
                    usual| match [per_message, per_byte, delay] {
            [0.0, 0.0, 0.0] => usual,
            _ => LinkCost::new(per_message, per_byte, delay),
        };
        let (table, mut own) = (&self.table, Capabilities::default());
        own.lends_in_place = table.flags & RALLIER_TRANSPORT_LENDS_IN_PLACE != 0;
        own.allows_segment = table.flags & RALLIER_TRANSPORT_ALLOWS_SEGMENT != 0;
        own.needs_flush = table.try_flush.is_some();
        own.local_cost = cost(table.local_cost, own.local_cost);
        own.remote_cost = cost(table.remote_cost, own.remote_cost);
        own
    }

    fn probe(&self) -> io::Result<()> {
        let mut error = RallierError::EMPTY;
        // SAFETY: the plugin's own context, and an error to fill in.
        let probe = |probe: unsafe extern "C" fn(_, _) -> i32| unsafe {
            probe(self.table.context, &raw mut error)
        };
        let status = self.table.probe.map_or(RALLIER_OK, probe);
        error.take_io(status)
    }

    fn open(&self, socket: OwnedFd, options: LinkOptions) -> io::Result<Box<dyn Link>> {
        let flags = (u64::from(options.dialled) * RALLIER_LINK_DIALLED)
            | (u64::from(options.high_priority) * RALLIER_LINK_HIGH_PRIORITY);
        let options = RallierLinkOptions {
            size: size_of_table::<RallierLinkOptions>(),
            version: RALLIER_ABI_VERSION,
            flags,
        };
        let (mut handle, mut error) = (std::ptr::null_mut(), RallierError::EMPTY);
        let (context, socket) = (self.table.context, socket.into_raw_fd());
        // SAFETY: the socket is given away, and the rest outlives the call.
        let status =
            unsafe { call!(self.open(context, socket, &options, &mut handle, &mut error)) };
        error.take_io(status)?;
        // SAFETY: the link is open.
        let descriptor = unsafe { call!(self.descriptor(handle)) };
        let link = PluginLink {
            handle,
            table: self.table,
            lent: 0,
            descriptor,
            name: self.name.clone(),
            failure: None,
            error: RallierError::EMPTY,
        };
        // SAFETY: this only asks whether a number is an open descriptor.
        if unsafe { libc::fcntl(descriptor, libc::F_GETFD) } < 0 {
            return Err(io::Error::other(format!(
                "the plugin's `descriptor` returned {descriptor}, which is not open"
            )));
        }
        Ok(Box::new(link))
    }
}

// In this order, so that what every call needs lies together.
#[repr(C)]
struct PluginLink {
    handle: *mut c_void,
    /// What is left of the bytes that `peek` lent.
    lent: usize,
    table: RallierTransport,
    descriptor: i32,
    name: String,
    failure: Option<String>,
    error: RallierError,
}

// SAFETY: the ABI lets calls on a link come from different threads.
unsafe impl Send for PluginLink {}

impl PluginLink {
    /// The count that `entry` returned, which must be at most `most`.
    #[inline]
    fn count(&mut self, entry: &str, returned: isize, most: usize) -> Result<usize, LinkError> {
        // As `usize`, a status is above any slice's length.
        match returned as usize {
            count if count <= most => Ok(count),
            _ => Err(self.fail(entry, returned, most)),
        }
    }

    #[cold]
    fn fail(&mut self, entry: &str, returned: isize, most: usize) -> LinkError {
        let (code, text) = (self.error.code, self.error.take());
        let (cause, text) = match i32::try_from(returned) {
            _ if returned >= 0 => (
                LinkError::Failed(libc::EPROTO),
                Some(format!(
                    "`{entry}` returned a count of {returned} for a buffer of {most} bytes"
                )),
            ),
            Ok(RALLIER_CLOSED) => (LinkError::Closed, text),
            Ok(RALLIER_CORRUPT) => (LinkError::Corrupt, text),
            _ => (
                LinkError::Failed(if code == 0 { libc::EIO } else { code }),
                text.or_else(|| Some(format!("`{entry}` returned {returned}, with no reason"))),
            ),
        };
        self.failure = text.map(|text| format!("in the plugin {}, {text}", self.name));
        cause
    }
}

// Each call below passes the open link, with buffers that outlive the call.
impl Link for PluginLink {
    fn try_send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, LinkError> {
        // SAFETY: see above.
        let sent = unsafe {
            call!(self.try_send(
                self.handle,
                head.as_ptr(),
                head.len(),
                body.as_ptr(),
                body.len(),
                &mut self.error
            ))
        };
        self.count("try_send", sent, head.len() + body.len())
    }

    fn peek(&mut self, wanted: usize) -> Result<&[u8], LinkError> {
        let mut bytes = std::ptr::null();
        // SAFETY: see above.
        let lent = unsafe { call!(self.peek(self.handle, wanted, &mut bytes, &mut self.error)) };
        let most = if bytes.is_null() { 0 } else { isize::MAX };
        self.lent = self.count("peek", lent, most as usize)?;
        Ok(match self.lent {
            0 => &[],
            // SAFETY: the bytes are valid until the next call, which needs `self` again.
            lent => unsafe { std::slice::from_raw_parts(bytes, lent) },
        })
    }

    fn consume(&mut self, count: usize) {
        // A plugin in C trusts this count, and any safe code can call this method.
        let count = count.min(self.lent);
        self.lent -= count;
        // SAFETY: see above.
        unsafe { call!(self.consume(self.handle, count)) }
    }

    fn try_recv(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let Some(try_recv) = self.table.try_recv else {
            let arrived = self.peek(into.len())?;
            let count = arrived.len().min(into.len());
            into[..count].copy_from_slice(&arrived[..count]);
            self.consume(count);
            return Ok(count);
        };
        self.lent = 0;
        // SAFETY: see above.
        let got = unsafe { try_recv(self.handle, into.as_mut_ptr(), into.len(), &mut self.error) };
        self.count("try_recv", got, into.len())
    }

    fn try_flush(&mut self) -> Result<bool, LinkError> {
        // SAFETY: see above.
        let done = (self.table.try_flush)
            .map_or(1, |flush| unsafe { flush(self.handle, &mut self.error) });
        Ok(self.count("try_flush", done, isize::MAX as usize)? != 0)
    }

    fn looks_ready(&mut self, wanted: Directions) -> bool {
        // SAFETY: see above.
        (self.table.looks_ready)
            .is_none_or(|ready| unsafe { ready(self.handle, bits(wanted)) } != 0)
    }

    fn arm(&mut self, wanted: Directions) -> Option<Directions> {
        // SAFETY: see above.
        let events = directions(unsafe { call!(self.arm(self.handle, bits(wanted))) });
        (events.send || events.recv).then_some(events)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it was open when the link was made, and stays so until `close`.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }

    fn is_settled(&mut self) -> bool {
        // SAFETY: see above.
        (self.table.is_settled).is_none_or(|settled| unsafe { settled(self.handle) } != 0)
    }

    fn in_flight(&mut self) -> u64 {
        // SAFETY: see above.
        (self.table.in_flight).map_or(0, |in_flight| unsafe { in_flight(self.handle) })
    }

    fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }
}

impl Drop for PluginLink {
    fn drop(&mut self) {
        // SAFETY: the link is open, and is never used again.
        unsafe { call!(self.close(self.handle)) }
    }
}
