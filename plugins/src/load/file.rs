//! From a path to an entry point.

use crate::abi::RallierEntry;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use std::fs::File;
use std::io::Read;
use std::path::Path;

const ENTRY: &str = "rallier_plugin_entry";

pub(super) fn open(path: &Path) -> Result<RallierEntry, String> {
    // Given a name with no slash, `dlopen` would search the system's folders.
    let path = std::path::absolute(path).map_err(|error| error.to_string())?;
    let metadata = path.metadata().map_err(|error| error.to_string())?;
    if !metadata.is_file() {
        return Err("it is not a file".into());
    }
    if let Some(needed) = stated_length(&path).filter(|&needed| needed > metadata.len()) {
        let length = metadata.len();
        return Err(format!(
            "it is cut short, at {length} of {needed} bytes: copy or build it again"
        ));
    }
    // SAFETY: this runs the library's initialisers, which the user asked for by naming it. With
    // `RTLD_NOW` a missing symbol is an error here, instead of a crash later.
    let library = unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL) };
    let library = library.map_err(|error| format!("it is no library that loads here ({error})"))?;
    // It may have started threads, or registered destructors.
    let library = std::mem::ManuallyDrop::new(library);
    // SAFETY: the ABI gives this symbol this type.
    let entry = unsafe { library.get::<Option<RallierEntry>>(ENTRY.as_bytes()) };
    let entry = entry.ok().and_then(|entry| *entry);
    entry.ok_or_else(|| format!("it is not a Rallier plugin: it does not export `{ENTRY}`"))
}

/// Where the section table of a 64-bit little-endian ELF file ends. `dlopen` maps a file that is
/// shorter without complaint, and then dies of SIGBUS.
fn stated_length(path: &Path) -> Option<u64> {
    let mut header = [0; 64];
    File::open(path).ok()?.read_exact(&mut header).ok()?;
    let short = |at: usize| u64::from(u16::from_le_bytes([header[at], header[at + 1]]));
    let start = u64::from_le_bytes(*header[0x28..].first_chunk()?);
    let end = start.saturating_add(short(0x3a) * short(0x3c));
    header.starts_with(b"\x7fELF\x02\x01").then_some(end)
}
