//! This host's RDMA devices. Each is opened once, and stays open.

#![allow(unsafe_code)]

use crate::sys::{self, *};
use std::ffi::{CStr, c_int};
use std::io;
use std::sync::OnceLock;

pub struct Device {
    pub verbs: &'static Verbs,
    pub name: String,
    transport: c_int,
    pub context: *mut ibv_context,
    pub domain: Handle,
    pub limits: ibv_device_attr,
}

// SAFETY: libibverbs lets any threads use a context and a protection domain at once.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

/// `code` is an `errno` value, as most verbs return it.
pub fn check(function: &str, code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        ..0 => Err(failure(function)),
        _ => Err(io::Error::other(format!(
            "{function} failed: {}",
            io::Error::from_raw_os_error(code)
        ))),
    }
}

/// The result of a verb that returns null and sets `errno`.
pub fn made<T>(function: &str, pointer: *mut T) -> io::Result<*mut T> {
    if pointer.is_null() {
        Err(failure(function))
    } else {
        Ok(pointer)
    }
}

fn failure(function: &str) -> io::Error {
    let error = io::Error::last_os_error();
    io::Error::new(error.kind(), format!("{function} failed: {error}"))
}

/// Every device, or why it could not be opened.
pub fn all() -> io::Result<&'static [Result<Device, String>]> {
    static DEVICES: OnceLock<Vec<Result<Device, String>>> = OnceLock::new();
    let verbs = sys::verbs()?;
    // SAFETY: the list has `count` entries, and is freed only after they have been opened.
    Ok(DEVICES.get_or_init(|| unsafe {
        // Without this, a fork on an old kernel can take registered pages from the parent.
        (verbs.ibv_fork_init)();
        let mut count = 0;
        let list = (verbs.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return Vec::new();
        }
        let devices = (0..count as usize)
            .map(|index| Device::open(verbs, *list.add(index)))
            .collect();
        (verbs.ibv_free_device_list)(list);
        devices
    }))
}

impl Device {
    /// # Safety
    /// `device` must be an entry of a list that has not been freed.
    unsafe fn open(verbs: &'static Verbs, device: Handle) -> Result<Self, String> {
        // SAFETY: the caller's promise, and the context is used only once it is open.
        unsafe {
            let name = CStr::from_ptr((verbs.ibv_get_device_name)(device)).to_string_lossy();
            let opened =
                made("ibv_open_device", (verbs.ibv_open_device)(device)).and_then(|context| {
                    let mut limits = ibv_device_attr::default();
                    check(
                        "ibv_query_device",
                        (verbs.ibv_query_device)(context, &mut limits),
                    )?;
                    let domain = made("ibv_alloc_pd", (verbs.ibv_alloc_pd)(context))?;
                    Ok(Self {
                        verbs,
                        name: name.clone().into(),
                        transport: (*device.cast::<ibv_device>()).transport_type,
                        context,
                        domain,
                        limits,
                    })
                });
            opened.map_err(|error| format!("{name}: {error} (may this user open /dev/infiniband?)"))
        }
    }
}

/// What choosing a port needs to know of a device.
pub trait Card {
    fn name(&self) -> &str;
    /// One of `IBV_TRANSPORT_`.
    fn transport(&self) -> c_int;
    fn port_count(&self) -> u8;
    fn port(&self, number: u8) -> Option<ibv_port_attr>;
    /// `None` for an empty entry.
    fn gid(&self, port: u8, index: u8) -> Option<ibv_gid_entry>;
    fn partition_key(&self, port: u8, index: u16) -> Option<u16>;
}

impl Card for Device {
    fn name(&self) -> &str {
        &self.name
    }

    fn transport(&self) -> c_int {
        self.transport
    }

    fn port_count(&self) -> u8 {
        self.limits.phys_port_cnt
    }

    fn partition_key(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open, and the pointer is to a local.
        (unsafe { (self.verbs.ibv_query_pkey)(self.context, port, index.into(), &mut key) } == 0)
            .then_some(u16::from_be(key))
    }

    fn port(&self, number: u8) -> Option<ibv_port_attr> {
        let mut port = ibv_port_attr::default();
        // SAFETY: the context is open, and the pointer is to a local.
        (unsafe { (self.verbs.ibv_query_port)(self.context, number, &mut port) } == 0)
            .then_some(port)
    }

    fn gid(&self, port: u8, index: u8) -> Option<ibv_gid_entry> {
        let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
        let query = self.verbs._ibv_query_gid_ex;
        // SAFETY: as in `port`.
        (unsafe { query(self.context, port.into(), index.into(), &mut entry, 0, size) } == 0)
            .then_some(entry)
    }
}
