//! A [`Backend`] as a [`RallierTransport`].
//!
//! Every entry relies on the host for what the table's documentation promises: `context` and
//! `link` are those made here, calls on one link do not overlap, and buffers are valid.

use super::{Exports, guard, report};
use crate::abi::*;
use crate::status::{bits, directions};
use rallier_core::link::{Backend, Directions, Link, LinkOptions, Reach};
use rallier_core::log::{self, Level};
use rallier_core::{LinkCost, LinkError};
use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::slice;

impl Exports {
    /// Adds the table of a transport.
    pub fn transport<B: Backend + 'static>(mut self, backend: B) -> Self {
        let backend = Box::leak(Box::new(backend));
        self = self.named(backend.name());
        let capabilities = backend.capabilities();
        let cost = |LinkCost {
                        per_message,
                        per_byte,
                        delay,
                        ..
                    }| RallierLinkCost {
            per_message,
            per_byte,
            delay,
        };
        self.0.transport = Box::leak(Box::new(RallierTransport {
            size: size_of_table::<RallierTransport>(),
            version: RALLIER_ABI_VERSION,
            reach: match backend.reach() {
                Reach::Host => RALLIER_REACH_HOST,
                _ => RALLIER_REACH_NETWORK,
            },
            flags: u32::from(capabilities.lends_in_place) * RALLIER_TRANSPORT_LENDS_IN_PLACE
                + u32::from(capabilities.allows_segment) * RALLIER_TRANSPORT_ALLOWS_SEGMENT,
            context: std::ptr::from_mut(backend).cast(),
            probe: Some(probe::<B>),
            open: Some(open::<B>),
            close: Some(close),
            descriptor: Some(descriptor),
            try_send: Some(try_send),
            peek: Some(peek),
            consume: Some(consume),
            arm: Some(arm),
            try_recv: Some(try_recv),
            looks_ready: Some(looks_ready),
            is_settled: Some(is_settled),
            in_flight: Some(in_flight),
            try_flush: capabilities.needs_flush.then_some(try_flush),
            local_cost: cost(capabilities.local_cost),
            remote_cost: cost(capabilities.remote_cost),
        }));
        self
    }
}

/// What the host's `link` points to.
struct End {
    link: Box<dyn Link>,
    /// The link that panicked, which is only dropped. Until then its descriptor stays open.
    retired: Option<Box<dyn Link>>,
}

/// Takes the place of a link that panicked, so that a sound link pays for no check.
struct Panicked(String);

const PANICKED: LinkError = LinkError::Failed(libc::ENOTRECOVERABLE);

impl Link for Panicked {
    fn try_send(&mut self, _: &[u8], _: &[u8]) -> Result<usize, LinkError> {
        Err(PANICKED)
    }

    fn peek(&mut self, _: usize) -> Result<&[u8], LinkError> {
        Err(PANICKED)
    }

    fn consume(&mut self, _: usize) {}

    fn arm(&mut self, _: Directions) -> Option<Directions> {
        None
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        panic!("{}", self.0)
    }

    fn failure(&self) -> Option<&str> {
        Some(&self.0)
    }
}

impl End {
    #[cold]
    fn retire(&mut self, panic: String) {
        let link = std::mem::replace(&mut self.link, Box::new(Panicked(panic)));
        self.retired.get_or_insert(link);
    }

    #[cold]
    fn explain(&self, cause: LinkError, error: &mut RallierError) -> isize {
        let (status, code) = match cause {
            LinkError::Closed => (RALLIER_CLOSED, 0),
            LinkError::Corrupt => (RALLIER_CORRUPT, 0),
            LinkError::Failed(code) => (RALLIER_FAILED, code),
            _ => (RALLIER_FAILED, libc::ECANCELED),
        };
        let text = guard(|| self.link.failure()).unwrap_or_default();
        error.set(code, text.unwrap_or_default());
        status as isize
    }
}

/// Runs `call` on a link. If it panics, gives `otherwise`, and every later transfer fails.
#[inline]
unsafe fn on<T>(link: *mut c_void, otherwise: T, call: impl FnOnce(&mut dyn Link) -> T) -> T {
    // SAFETY: `open` made it, and no other call is using it.
    let end = unsafe { &mut *link.cast::<End>() };
    guard(|| call(&mut *end.link)).unwrap_or_else(|panic| {
        end.retire(panic);
        otherwise
    })
}

/// Runs `call` on a link, and returns its count or its status.
#[inline]
unsafe fn transfer(
    link: *mut c_void,
    error: *mut RallierError,
    call: impl FnOnce(&mut dyn Link) -> Result<usize, LinkError>,
) -> isize {
    // SAFETY: as in `on`, and the host lends `error`.
    unsafe {
        match on(link, Err(PANICKED), call) {
            Ok(count) => count.min(isize::MAX as usize) as isize,
            Err(cause) => (*link.cast::<End>()).explain(cause, &mut *error),
        }
    }
}

/// An empty buffer may be null in C, but not in Rust.
#[inline]
fn non_null(bytes: *const u8) -> *mut u8 {
    let bytes = NonNull::new(bytes.cast_mut());
    bytes.unwrap_or(NonNull::dangling()).as_ptr()
}

unsafe extern "C" fn probe<B: Backend>(context: *mut c_void, error: *mut RallierError) -> i32 {
    // SAFETY: `context` is the leaked backend, and the host lends `error`.
    unsafe { report(error, || (*context.cast::<B>()).probe()) }
}

unsafe extern "C" fn open<B: Backend>(
    context: *mut c_void,
    socket: i32,
    given: *const RallierLinkOptions,
    opened: *mut *mut c_void,
    error: *mut RallierError,
) -> i32 {
    // SAFETY: `context` is the leaked backend. The host gives the socket away, and lends the rest.
    unsafe {
        let (backend, socket) = (&*context.cast::<B>(), OwnedFd::from_raw_fd(socket));
        let mut options = LinkOptions::default();
        options.dialled = (*given).flags & RALLIER_LINK_DIALLED != 0;
        options.high_priority = (*given).flags & RALLIER_LINK_HIGH_PRIORITY != 0;
        report(error, || {
            let (link, retired) = (backend.open(socket, options)?, None);
            *opened = Box::into_raw(Box::new(End { link, retired })).cast();
            Ok(())
        })
    }
}

unsafe extern "C" fn close(link: *mut c_void) {
    // SAFETY: `open` made it, and the host never uses it again.
    let end = unsafe { Box::from_raw(link.cast::<End>()) };
    if let Err(panic) = guard(|| drop(end)) {
        log::write(Level::Warn, format_args!("while closing a link, {panic}"));
    }
}

unsafe extern "C" fn descriptor(link: *mut c_void) -> i32 {
    // SAFETY: the host's promise.
    unsafe { on(link, -1, |link| link.descriptor().as_raw_fd()) }
}

unsafe extern "C" fn try_send(
    link: *mut c_void,
    head: *const u8,
    head_length: usize,
    body: *const u8,
    body_length: usize,
    error: *mut RallierError,
) -> isize {
    // SAFETY: the host's promise.
    unsafe {
        let head = slice::from_raw_parts(non_null(head), head_length);
        let body = slice::from_raw_parts(non_null(body), body_length);
        transfer(link, error, |link| link.try_send(head, body))
    }
}

unsafe extern "C" fn peek(
    link: *mut c_void,
    wanted: usize,
    bytes: *mut *const u8,
    error: *mut RallierError,
) -> isize {
    // SAFETY: the host's promise. It reads the bytes only until its next call on the link.
    unsafe {
        transfer(link, error, |link| {
            let arrived = link.peek(wanted)?;
            *bytes = arrived.as_ptr();
            Ok(arrived.len())
        })
    }
}

unsafe extern "C" fn consume(link: *mut c_void, count: usize) {
    // SAFETY: the host's promise.
    unsafe { on(link, (), |link| link.consume(count)) }
}

unsafe extern "C" fn arm(link: *mut c_void, wanted: u32) -> u32 {
    // SAFETY: the host's promise.
    unsafe { on(link, None, |link| link.arm(directions(wanted))) }.map_or(0, bits)
}

unsafe extern "C" fn try_recv(
    link: *mut c_void,
    into: *mut u8,
    length: usize,
    error: *mut RallierError,
) -> isize {
    // SAFETY: the host's promise.
    unsafe {
        let into = slice::from_raw_parts_mut(non_null(into), length);
        transfer(link, error, |link| link.try_recv(into))
    }
}

unsafe extern "C" fn looks_ready(link: *mut c_void, wanted: u32) -> u32 {
    // SAFETY: the host's promise.
    unsafe { on(link, true, |link| link.looks_ready(directions(wanted))) }.into()
}

unsafe extern "C" fn is_settled(link: *mut c_void) -> u32 {
    // SAFETY: the host's promise.
    unsafe { on(link, true, |link| link.is_settled()) }.into()
}

unsafe extern "C" fn in_flight(link: *mut c_void) -> u64 {
    // SAFETY: the host's promise.
    unsafe { on(link, 0, |link| link.in_flight()) }
}

unsafe extern "C" fn try_flush(link: *mut c_void, error: *mut RallierError) -> isize {
    // SAFETY: the host's promise.
    unsafe { transfer(link, error, |link| link.try_flush().map(usize::from)) }
}
