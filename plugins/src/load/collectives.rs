//! A [`RallierCollectives`] as a [`CollectiveBackend`].

use super::table::{self, call};
use crate::abi::*;
use crate::calls::device;
use rallier_core::communicator::{
    CollectiveBackend, Communicator, CommunicatorOptions, HostBytes, UniqueId,
};
use rallier_core::{
    Call, Collective, DataType, Device, DeviceBuffer, DeviceCall, Error, Operation, ReduceOp,
    Stream,
};
use std::ffi::c_void;
use std::io;
use std::mem::offset_of;
use std::ptr::null_mut;
use std::task::{Context, Poll};

/// The table's size when version 1 was new.
const LEAST_SIZE: usize = offset_of!(RallierCollectives, close) + size_of::<usize>();
const MOST_DEVICES: usize = 1024;

#[derive(Clone)]
pub(super) struct Collectives {
    name: String,
    /// No entry up to `close` is null.
    table: RallierCollectives,
}

// SAFETY: the ABI lets any thread call the entries.
unsafe impl Send for Collectives {}
// SAFETY: as for `Send`.
unsafe impl Sync for Collectives {}

/// The count that `entry` returns, or the error that it stores.
fn count(entry: impl FnOnce(*mut RallierError) -> isize) -> io::Result<usize> {
    let mut error = RallierError::EMPTY;
    let returned = entry(&mut error);
    error
        .take_io(returned.clamp(i32::MIN as isize, 0) as i32)
        .map(|()| returned as usize)
}

impl Collectives {
    /// # Safety
    ///
    /// `table` must be a table that keeps the ABI.
    pub unsafe fn check(name: &str, table: *const RallierCollectives) -> Result<Self, String> {
        // SAFETY: the caller's promise; the fields are numbers and nullable pointers.
        let table = unsafe { table::read(table, "collectives", LEAST_SIZE) }?;
        table::require!(table, "collectives": devices, supports, unique_id, open, destroy, is_ready);
        table::require!(table, "collectives": poll, enqueue, unfinished, split, close);
        Ok(Self {
            name: name.into(),
            table,
        })
    }

    fn adopt(&self, handle: *mut c_void, options: CommunicatorOptions) -> Box<dyn Communicator> {
        Box::new(PluginCommunicator {
            plugin: self.clone(),
            handle: Some(handle),
            options,
            is_first: false,
            failure: None,
        })
    }
}

// Each call below passes the plugin's own context, with pointers that outlive the call.
impl CollectiveBackend for Collectives {
    fn name(&self) -> &str {
        &self.name
    }

    fn devices(&self) -> io::Result<Vec<Device>> {
        let mut devices = [0; MOST_DEVICES];
        // SAFETY: see above.
        let found = count(|error| unsafe {
            call!(self.devices(
                self.table.context,
                devices.as_mut_ptr(),
                MOST_DEVICES,
                error
            ))
        })?;
        let too_many = || {
            io::Error::other(format!(
                "`devices` returned a count of {found} for a buffer of {MOST_DEVICES}"
            ))
        };
        devices
            .get(..found)
            .ok_or_else(too_many)?
            .iter()
            .copied()
            .map(device)
            .collect()
    }

    fn supports(&self, operation: Operation, data_type: DataType, op: Option<ReduceOp>) -> bool {
        let (context, op) = (self.table.context, op.map_or(0, |op| op as u32));
        // SAFETY: see above.
        unsafe { call!(self.supports(context, operation as u32, data_type as u32, op)) != 0 }
    }

    fn keeps_rules(&self, data_type: DataType, op: ReduceOp, ranks: usize) -> bool {
        // SAFETY: see above.
        (self.table.keeps_rules).is_none_or(|entry| unsafe {
            entry(self.table.context, data_type as u32, op as u32, ranks) != 0
        })
    }

    fn can_copy(&self) -> bool {
        self.table.copy.is_some()
    }

    fn unique_id(&self) -> io::Result<UniqueId> {
        let mut id = [0; RALLIER_UNIQUE_ID];
        // SAFETY: see above.
        let mut ask =
            |error| unsafe { call!(self.unique_id(self.table.context, id.as_mut_ptr(), error)) };
        count(|error| ask(error) as isize)?;
        Ok(id)
    }

    fn open(
        &self,
        id: &UniqueId,
        options: CommunicatorOptions,
    ) -> io::Result<Box<dyn Communicator>> {
        let (given, mut handle) = (RallierCommunicatorOptions::new(options), null_mut());
        // SAFETY: see above.
        count(|error| unsafe {
            call!(self.open(self.table.context, id.as_ptr(), &given, &mut handle, error))
        } as isize)?;
        Ok(self.adopt(handle, options))
    }
}

struct PluginCommunicator {
    plugin: Collectives,
    /// None once it has been destroyed.
    handle: Option<*mut c_void>,
    options: CommunicatorOptions,
    is_first: bool,
    failure: Option<String>,
}

// SAFETY: the ABI lets calls on a communicator come from different threads.
unsafe impl Send for PluginCommunicator {}

/// Calls an entry on a communicator that is live and has not failed.
macro_rules! attempt {
    ($communicator:ident.$entry:ident($($argument:expr),*)) => {
        // SAFETY: `attempt` passes a live handle, and the arguments outlive the call.
        $communicator.attempt(|plugin, handle, error| unsafe { call!(plugin.$entry(handle, $($argument,)* error)) })
    };
}

impl PluginCommunicator {
    fn attempt(
        &mut self,
        entry: impl FnOnce(&Collectives, *mut c_void, *mut RallierError) -> isize,
    ) -> io::Result<usize> {
        let outcome = match (&self.failure, self.handle) {
            (None, Some(handle)) => count(|error| entry(&self.plugin, handle, error)),
            _ => Err(io::Error::other("the communicator was cancelled")),
        };
        outcome.map_err(|error| {
            io::Error::other(
                self.failure
                    .get_or_insert_with(|| error.to_string())
                    .clone(),
            )
        })
    }
}

impl Collective for PluginCommunicator {
    fn rank(&self) -> usize {
        self.options.rank
    }

    fn size(&self) -> usize {
        self.options.size
    }

    fn start(&mut self, call: &mut Call<'_>) -> Result<(), Error> {
        call.check(self.rank(), self.size())?;
        self.is_first = call.is_basic()
            && (self.plugin).supports(call.operation(), call.data_type(), call.reduction());
        self.is_first
            .then_some(())
            .ok_or_else(|| Error::unsupported(call))
    }

    fn poll_call(&mut self, cx: &mut Context<'_>, call: &mut Call<'_>) -> Poll<Result<(), Error>> {
        // A plugin in C trusts the lengths, and any safe code can call this method.
        call.check(self.rank(), self.size())?;
        if !call.is_basic() {
            return Poll::Ready(Err(Error::unsupported(call)));
        }
        let mut call = RallierCall::on_host(call);
        call.flags |= u32::from(std::mem::take(&mut self.is_first)) * RALLIER_CALL_FIRST;
        if attempt!(self.poll(&call)).map_err(|_| Error::Backend)? > 0 {
            return Poll::Ready(Ok(()));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn cancel(&mut self) {
        if let (plugin, Some(handle)) = (&self.plugin, self.handle.take()) {
            // SAFETY: the communicator is live, and is never used again.
            unsafe { call!(plugin.destroy(handle)) }
        }
    }
}

impl Communicator for PluginCommunicator {
    fn is_ready(&mut self) -> io::Result<bool> {
        Ok(attempt!(self.is_ready())? > 0)
    }

    fn enqueue(&mut self, call: &DeviceCall<'_>) -> io::Result<()> {
        call.check(self.rank(), self.size())
            .map_err(io::Error::other)?;
        attempt!(self.enqueue(&RallierCall::on_device(call))).map(drop)
    }

    fn enqueue_group(&mut self, calls: &[DeviceCall<'_>]) -> io::Result<usize> {
        let first = calls.first().ok_or(io::ErrorKind::InvalidInput)?;
        if self.plugin.table.enqueue_group.is_none() {
            return self.enqueue(first).map(|()| 1);
        }
        (calls
            .iter()
            .try_for_each(|call| call.check(self.rank(), self.size())))
        .map_err(io::Error::other)?;
        let calls = Vec::from_iter(calls.iter().map(RallierCall::on_device));
        let pointers = Vec::from_iter(calls.iter().map(std::ptr::from_ref));
        attempt!(self.enqueue_group(pointers.as_ptr(), pointers.len()))
    }

    fn unfinished(&mut self) -> io::Result<usize> {
        attempt!(self.unfinished())
    }

    fn is_capturing(&mut self, stream: Stream) -> io::Result<bool> {
        let can_tell = self.plugin.table.is_capturing.is_some();
        Ok(can_tell && attempt!(self.is_capturing(stream.handle()))? > 0)
    }

    fn copy(
        &mut self,
        host: HostBytes<'_>,
        device: DeviceBuffer<u8>,
        stream: Stream,
    ) -> io::Result<usize> {
        let (host, bytes, to_device) = match host {
            HostBytes::Source(host) => (host.as_ptr().cast_mut(), host.len(), 1),
            HostBytes::Target(host) => (host.as_mut_ptr(), host.len(), 0),
        };
        if !self.plugin.can_copy() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let (address, bytes) = (device.address(), bytes.min(device.len()));
        let copied = attempt!(self.copy(host, address, bytes, to_device, stream.handle()))?;
        Ok(copied.min(bytes))
    }

    fn split(
        &mut self,
        member: Option<(u32, CommunicatorOptions)>,
    ) -> io::Result<Option<Box<dyn Communicator>>> {
        let given = member.map(|(_, options)| RallierCommunicatorOptions::new(options));
        let given = given.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        let (colour, mut child) = (member.map_or(0, |(colour, _)| colour), null_mut());
        attempt!(self.split(colour, given, &mut child))?;
        Ok(member.map(|(_, options)| self.plugin.adopt(child, options)))
    }

    fn close(&mut self) -> io::Result<()> {
        attempt!(self.close()).map(drop)
    }
}

impl Drop for PluginCommunicator {
    fn drop(&mut self) {
        self.cancel();
    }
}
