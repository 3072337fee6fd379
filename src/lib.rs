//! Collective communication for distributed training.

mod error;

pub use error::{Error, ErrorKind, Result};
pub use futures_lite::future::block_on;
