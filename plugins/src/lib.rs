//! Backends as shared libraries, behind a C ABI.
//!
//! - [`abi`] is the ABI. `include/rallier_plugin.h` is generated from it, for authors in C.
//! - [`export!`] makes a plugin of a Rust backend, in a crate of type `cdylib`.
//! - [`Plugin`] loads one, checks its tables, and gives the backend back.
//!
//! ```
//! rallier_plugin::export!(transport: rallier_tcp::Tcp);
//! ```

#![allow(unsafe_code, reason = "this crate is the boundary with C")]

pub mod abi;
mod calls;
mod export;
mod load;
mod status;

pub use export::{Exported, Exports};
pub use load::{LoadError, Plugin};
pub use rallier_core::{LinkCost, LinkError, communicator, link, log};
