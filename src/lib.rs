//! Collective communication for distributed training.

#[allow(dead_code, unused_imports)]
mod env;
mod error;
#[allow(dead_code, unused_imports)]
mod launch;
#[allow(dead_code, unused_imports, unused_macros)]
mod logging;
#[cfg(feature = "pipeline")]
pub mod pipeline;
mod store;

pub use async_trait::async_trait;
pub use error::{Error, ErrorKind, Result};
pub use futures_lite::future::block_on;
pub use launch::{Launch, Outcome};
pub use store::{FolderStore, Store};
