//! A [`CollectiveBackend`] as a [`RallierCollectives`].
//!
//! Every entry relies on the host for what the table's documentation promises: `context` and
//! `communicator` are those made here, calls on one do not overlap, and pointers are valid.

use super::{Exports, guard, report};
use crate::abi::*;
use crate::calls::{device_number, kind};
use rallier_core::Operation::{AllReduce, Reduce, ReduceScatter};
use rallier_core::communicator::{CollectiveBackend, Communicator, HostBytes};
use rallier_core::log::{self, Level};
use rallier_core::{DeviceBuffer, Stream};
use std::ffi::c_void;
use std::io;
use std::task::{Context, Poll, Waker};

impl Exports {
    /// Adds the table of whole collectives.
    pub fn collectives<B: CollectiveBackend + 'static>(mut self, backend: B) -> Self {
        let backend = Box::leak(Box::new(backend));
        self = self.named(backend.name());
        self.0.collectives = Box::leak(Box::new(RallierCollectives {
            size: size_of_table::<RallierCollectives>(),
            version: RALLIER_ABI_VERSION,
            context: std::ptr::from_mut(backend).cast(),
            devices: Some(devices::<B>),
            supports: Some(supports::<B>),
            unique_id: Some(unique_id::<B>),
            open: Some(open::<B>),
            destroy: Some(destroy),
            is_ready: Some(is_ready),
            poll: Some(poll),
            enqueue: Some(enqueue),
            unfinished: Some(unfinished),
            split: Some(split),
            close: Some(close),
            keeps_rules: Some(keeps_rules::<B>),
            is_capturing: Some(is_capturing),
            copy: backend.can_copy().then_some(copy),
            enqueue_group: Some(enqueue_group),
        }));
        self
    }
}

/// What the host's `communicator` points to.
struct Held {
    communicator: Box<dyn Communicator>,
    /// What marks the running call as started.
    started: Option<u32>,
}

fn hold(communicator: Box<dyn Communicator>) -> *mut c_void {
    Box::into_raw(Box::new(Held {
        communicator,
        started: None,
    }))
    .cast()
}

/// Runs `call` on `subject`, and returns its count or its status.
unsafe fn count<T>(
    subject: *mut c_void,
    error: *mut RallierError,
    call: impl FnOnce(*mut T) -> io::Result<usize>,
) -> isize {
    let mut count = 0;
    // SAFETY: the host lends `error`.
    let status = unsafe {
        report(error, || {
            call(subject.cast()).map(|counted| count = counted)
        })
    };
    if status < 0 {
        status as isize
    } else {
        count as isize
    }
}

unsafe fn on(
    held: *mut c_void,
    error: *mut RallierError,
    call: impl FnOnce(&mut Held) -> io::Result<usize>,
) -> isize {
    // SAFETY: `hold` made it, and no other call is using it.
    unsafe { count(held, error, |held: *mut Held| call(&mut *held)) }
}

unsafe extern "C" fn devices<B: CollectiveBackend>(
    context: *mut c_void,
    devices: *mut u64,
    room: usize,
    error: *mut RallierError,
) -> isize {
    // SAFETY: the host's promise.
    unsafe {
        count(context, error, |backend: *mut B| {
            let found = (*backend).devices()?.into_iter().take(room).enumerate();
            Ok(found
                .map(|(index, device)| devices.add(index).write(device_number(device)))
                .count())
        })
    }
}

unsafe extern "C" fn supports<B: CollectiveBackend>(
    context: *mut c_void,
    operation: u32,
    data_type: u32,
    op: u32,
) -> u32 {
    // SAFETY: the host's promise.
    let backend = unsafe { &*context.cast::<B>() };
    let supported = kind(operation, data_type, op).is_some_and(|(operation, data_type, op)| {
        let op = matches!(operation, Reduce | AllReduce | ReduceScatter).then_some(op);
        guard(|| backend.supports(operation, data_type, op)) == Ok(true)
    });
    supported.into()
}

unsafe extern "C" fn keeps_rules<B: CollectiveBackend>(
    context: *mut c_void,
    data_type: u32,
    op: u32,
    ranks: usize,
) -> u32 {
    // SAFETY: the host's promise.
    let backend = unsafe { &*context.cast::<B>() };
    let keeps = |(_, data_type, op)| guard(|| backend.keeps_rules(data_type, op, ranks));
    (kind(AllReduce as u32, data_type, op).map(keeps) == Some(Ok(true))).into()
}

unsafe extern "C" fn unique_id<B: CollectiveBackend>(
    context: *mut c_void,
    id: *mut u8,
    error: *mut RallierError,
) -> i32 {
    // SAFETY: the host's promise.
    unsafe {
        report(error, || {
            (*context.cast::<B>())
                .unique_id()
                .map(|made| *id.cast() = made)
        })
    }
}

unsafe extern "C" fn open<B: CollectiveBackend>(
    context: *mut c_void,
    id: *const u8,
    options: *const RallierCommunicatorOptions,
    opened: *mut *mut c_void,
    error: *mut RallierError,
) -> i32 {
    // SAFETY: the host's promise.
    unsafe {
        report(error, || {
            *opened = hold((*context.cast::<B>()).open(&*id.cast(), (*options).read()?)?);
            Ok(())
        })
    }
}

unsafe extern "C" fn destroy(held: *mut c_void) {
    // SAFETY: `hold` made it, and the host never uses it again.
    let held = unsafe { Box::from_raw(held.cast::<Held>()) };
    if let Err(panic) = guard(|| drop(held)) {
        log::write(
            Level::Warn,
            format_args!("while destroying a communicator, {panic}"),
        );
    }
}

unsafe extern "C" fn is_ready(held: *mut c_void, error: *mut RallierError) -> isize {
    // SAFETY: the host's promise.
    unsafe {
        on(held, error, |held| {
            held.communicator.is_ready().map(usize::from)
        })
    }
}

unsafe extern "C" fn poll(
    held: *mut c_void,
    call: *const RallierCall,
    error: *mut RallierError,
) -> isize {
    // SAFETY: the host's promise.
    unsafe {
        on(
            held,
            error,
            |Held {
                 communicator,
                 started,
             }| {
                started.take_if(|_| (*call).flags & RALLIER_CALL_FIRST != 0);
                let (call, cx) = (
                    (*call).host_call(communicator.size())?,
                    &mut Context::from_waker(Waker::noop()),
                );
                match call.poll_anew(&mut **communicator, started, cx) {
                    Poll::Ready(Err(error)) => {
                        communicator.is_ready().and(Err(io::Error::other(error)))
                    }
                    outcome => Ok(outcome.is_ready().into()),
                }
            },
        )
    }
}

unsafe extern "C" fn enqueue(
    held: *mut c_void,
    call: *const RallierCall,
    error: *mut RallierError,
) -> isize {
    // SAFETY: the host's promise.
    unsafe {
        on(held, error, |held| {
            let call = (*call).device_call(held.communicator.size())?;
            held.communicator.enqueue(&call).map(|()| 0)
        })
    }
}

unsafe extern "C" fn enqueue_group(
    held: *mut c_void,
    calls: *const *const RallierCall,
    count: usize,
    error: *mut RallierError,
) -> isize {
    // SAFETY: the host's promise.
    unsafe {
        on(held, error, |held| {
            let (calls, ranks) = (
                std::slice::from_raw_parts(calls, count),
                held.communicator.size(),
            );
            let calls = calls.iter().map(|&call| (*call).device_call(ranks));
            (held.communicator).enqueue_group(&calls.collect::<std::io::Result<Vec<_>>>()?)
        })
    }
}

unsafe extern "C" fn unfinished(held: *mut c_void, error: *mut RallierError) -> isize {
    // SAFETY: the host's promise.
    unsafe { on(held, error, |held| held.communicator.unfinished()) }
}

unsafe extern "C" fn is_capturing(
    held: *mut c_void,
    stream: usize,
    error: *mut RallierError,
) -> isize {
    // SAFETY: the host's promise.
    unsafe {
        on(held, error, |held| {
            (held.communicator.is_capturing(Stream::new(stream))).map(usize::from)
        })
    }
}

unsafe extern "C" fn copy(
    held: *mut c_void,
    host: *mut u8,
    device: u64,
    bytes: usize,
    to_device: u32,
    stream: usize,
    error: *mut RallierError,
) -> isize {
    // SAFETY: the host's promise.
    unsafe {
        let host = match to_device {
            0 => HostBytes::Target(std::slice::from_raw_parts_mut(host, bytes)),
            _ => HostBytes::Source(std::slice::from_raw_parts(host, bytes)),
        };
        let (device, stream) = (DeviceBuffer::new(device, bytes), Stream::new(stream));
        on(held, error, |held| {
            held.communicator.copy(host, device, stream)
        })
    }
}

unsafe extern "C" fn split(
    held: *mut c_void,
    colour: u32,
    options: *const RallierCommunicatorOptions,
    child: *mut *mut c_void,
    error: *mut RallierError,
) -> isize {
    // SAFETY: the host's promise.
    unsafe {
        on(held, error, |held| {
            let options = options
                .as_ref()
                .map(RallierCommunicatorOptions::read)
                .transpose()?;
            let made = held
                .communicator
                .split(options.map(|options| (colour, options)))?;
            *child = made.map_or(std::ptr::null_mut(), hold);
            Ok(0)
        })
    }
}

unsafe extern "C" fn close(held: *mut c_void, error: *mut RallierError) -> isize {
    // SAFETY: the host's promise.
    unsafe { on(held, error, |held| held.communicator.close().map(|()| 0)) }
}
