//! Reading a table that another version of the header may have described.

use crate::abi::RALLIER_ABI_VERSION;
use std::mem::MaybeUninit;

/// Copies `table`. Fields that it lacks are zero, and those that we do not know are left out.
/// `least` is the size that the table had when its version was new, and never changes.
///
/// # Safety
///
/// `table` must start with its size and its version, and be readable for that size. Any bits
/// must be a valid `T`.
pub(super) unsafe fn read<T: Copy>(table: *const T, kind: &str, least: usize) -> Result<T, String> {
    // SAFETY: the caller's promise.
    let [size, version] = unsafe { table.cast::<[u32; 2]>().read_unaligned() };
    if version != RALLIER_ABI_VERSION {
        let advice = match version > RALLIER_ABI_VERSION {
            true => "upgrade Rallier",
            false => "set `version` to RALLIER_ABI_VERSION",
        };
        return Err(format!(
            "its {kind} table is of ABI version {version}, but this Rallier speaks version \
             {RALLIER_ABI_VERSION}: {advice}, or build the plugin against this one's header"
        ));
    }
    let size = size as usize;
    if size < least {
        return Err(format!(
            "its {kind} table is too short: it has {size} bytes, and version {version} needs \
             {least}; set `size` to the table's sizeof"
        ));
    }
    // Half of a pointer is worse than none.
    let known = size.min(size_of::<T>()) / align_of::<T>() * align_of::<T>();
    let mut copy = MaybeUninit::<T>::zeroed();
    // SAFETY: both have at least `known` bytes, and any bits are a `T`.
    unsafe {
        copy.as_mut_ptr()
            .cast::<u8>()
            .copy_from(table.cast(), known);
        Ok(copy.assume_init())
    }
}

/// An entry that must not be null.
pub(super) fn required<T>(entry: Option<T>, kind: &str, name: &str) -> Result<T, String> {
    entry.ok_or_else(|| format!("the entry `{name}` of its {kind} table is null"))
}

/// Returns an error from the calling function if one of these entries is null.
macro_rules! require {
    ($table:ident, $kind:literal: $($entry:ident),*) => {
        $($crate::load::table::required($table.$entry, $kind, stringify!($entry))?;)*
    };
}

/// Calls an entry of `$owner.table` that [`require!`] has seen, inside an `unsafe` block.
macro_rules! call {
    ($owner:ident.$entry:ident($($argument:expr),*)) => {
        $owner.table.$entry.unwrap_unchecked()($($argument),*)
    };
}

pub(super) use {call, require};
