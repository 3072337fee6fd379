//! The ABI, as C sees it.
//!
#![doc = include_str!("rules.txt")]

mod collectives;
mod transport;

pub use collectives::*;
pub use transport::*;

use std::ffi::c_char;

/// The version of the ABI that is described here.
pub const RALLIER_ABI_VERSION: u32 = 1;

/// The longest name of a plugin, in bytes.
pub const RALLIER_MAX_NAME: usize = 32;

/// The room for an error's text, in bytes.
pub const RALLIER_ERROR_TEXT: usize = 1020;

/// Success.
pub const RALLIER_OK: i32 = 0;
/// Something failed on this side. A negative status that the host does not know means the same.
pub const RALLIER_FAILED: i32 = -1;
/// The peer has ended the link, or died.
pub const RALLIER_CLOSED: i32 = -2;
/// The peer broke the plugin's own protocol.
pub const RALLIER_CORRUPT: i32 = -3;
/// This machine lacks a library or a device that the plugin needs.
pub const RALLIER_UNSUPPORTED: i32 = -4;

/// Something works worse than the user expects. Shown by default.
pub const RALLIER_LOG_WARN: u32 = 1;
/// A choice that was made, such as a device.
pub const RALLIER_LOG_INFO: u32 = 2;
/// Anything else.
pub const RALLIER_LOG_DEBUG: u32 = 3;

/// Why a call failed. The host lends one to each call that can fail, with `code` 0 and `text`
/// empty. The plugin fills it in only when it returns a negative status.
#[repr(C)]
pub struct RallierError {
    /// An `errno` value, or 0.
    pub code: i32,
    /// What happened and what to do about it: UTF-8, ended by a zero byte.
    pub text: [c_char; RALLIER_ERROR_TEXT],
}

/// What the host offers a plugin. It stays valid until the process ends.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct RallierHost {
    /// `sizeof(RallierHost)`.
    pub size: u32,
    /// The newest version that the host speaks.
    pub version: u32,
    /// Writes one line to the host's log, at a `RALLIER_LOG_` level. Any thread may call it.
    pub log: Option<unsafe extern "C" fn(level: u32, text: *const c_char)>,
}

/// What a plugin offers the host: at least one of the two tables.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct RallierPlugin {
    /// `sizeof(RallierPlugin)`.
    pub size: u32,
    /// `RALLIER_ABI_VERSION`.
    pub version: u32,
    /// Its name in `RALLIER_BACKEND`: 1 to `RALLIER_MAX_NAME` of `a-z`, `0-9` and `_`. Two ranks
    /// are joined by a backend whose name they share.
    pub name: *const c_char,
    /// Byte streams, over which the host runs its own algorithms. Optional.
    pub transport: *const RallierTransport,
    /// Whole collectives, by the plugin's own algorithms. Optional.
    pub collectives: *const RallierCollectives,
}

/// The type of `rallier_plugin_entry`, the one symbol that a plugin exports.
///
/// It returns the plugin's table of the newest version that is not above the host's; if it has
/// none, its oldest. It may be called more than once, from any thread, and should touch no
/// device. On failure it fills in `error` and returns null. Its signature and `RallierError` are
/// the same in every version.
pub type RallierEntry = unsafe extern "C" fn(
    host: *const RallierHost,
    error: *mut RallierError,
) -> *const RallierPlugin;

/// The size of `T` as its `size` field has it.
pub(crate) const fn size_of_table<T>() -> u32 {
    size_of::<T>() as u32
}
