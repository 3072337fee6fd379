//! Collective communication for distributed training.
//!
//! ```
//! use rallier::{Gang, ReduceOp};
//!
//! fn main() -> rallier::Result<()> {
//!     rallier::block_on(async {
//!         let gang = Gang::from_env().await?;
//!         let mut gradients = vec![gang.rank() as f32; 1 << 20];
//!         gang.all_reduce(&mut gradients, ReduceOp::Mean).await?;
//!         gang.close().await
//!     })
//! }
//! ```
//!
//! Start that with `rallier run -n 4 -- PROGRAM`, torchrun, mpirun or srun. Alone, it is a gang of
//! one. [`Gang`] has the operations, [`Builder`] the options, and [`Error`] says who failed and
//! why. The futures run under any executor.

mod backends;
mod control;
#[doc(hidden)]
pub mod doctor;
mod env;
mod error;
mod gang;
mod job;
mod launch;
mod logging;
mod net;
#[cfg(feature = "params")]
pub mod params;
#[cfg(feature = "pipeline")]
pub mod pipeline;
mod rendezvous;
#[cfg(feature = "params")]
pub mod roles;
mod store;
mod text;

pub use async_trait::async_trait;
pub use backends::backends;
pub use error::{Error, ErrorKind, Result};
pub use futures_lite::future::block_on;
#[doc(hidden)]
pub use gang::wait_without_spinning;
pub use gang::{
    Builder, Gang, GangOptions, HybridGangs, MAX_EAGER_BYTES, MAX_OBJECT_BYTES, Mesh, OnStream,
    Origin, Pending, Received, Receiving, Sending, fake_gangs, setup_parallel_gangs,
};
pub use launch::{Launch, Outcome};
pub use rallier_core::{
    Algorithm, DataType, Device, DeviceBuffer, Element, MAX_RANKS, Operation, ReduceOp, Stream,
    bf16, f16,
};
pub use store::{FolderStore, Store};

/// The ways in for `cargo fuzz`, to decoders that are private.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::gang::message_frames;
    pub use crate::job::fuzzing::control_frames;
}
