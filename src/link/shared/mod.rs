//! Memory that the ranks of a host share: the program's buffers, and each gang's segment.

pub(crate) mod arena;
mod buffer;
mod fork;
mod handover;
mod segment;
mod windows;

pub use buffer::{Part, SharedBuffer};
pub(crate) use handover::join;
pub(super) use handover::{File, serve};
pub(crate) use segment::{HostRanks, Segment, View, fits};
pub(crate) use windows::PeerMemory;
