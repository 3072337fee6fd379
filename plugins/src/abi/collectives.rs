//! The table of a plugin that runs whole collectives.

/// Whole collectives, by the plugin's own algorithms.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RallierCollectives {
    /// `sizeof(RallierCollectives)`.
    pub size: u32,
    /// `RALLIER_ABI_VERSION`.
    pub version: u32,
}
