//! Collective algorithms as state machines, with no `std`, allocator or runtime.
//!
//! The layers, from the bottom up:
//!
//! - A [`Transport`] is a byte stream to each other rank. It is the one thing that an embedder
//!   writes.
//! - A *schedule* is an [`Algorithm`] as a list of steps, and a *kernel* is a [`ReduceOp`] on
//!   one [`Element`] type.
//! - The [`Driver`] runs any schedule over any transport, and reduces bytes where they landed.
//!   Every message starts with a fingerprint of its call, so ranks that disagree get an
//!   [`Error`], never a wrong result.
//! - [`Collective`] is the trait of whole operations, which the driver implements. It runs one
//!   [`Call`] at a time, on the caller's thread and under any executor.
//!
//! ```
//! use rallier_core::{Call, Collective, Driver, Error, ReduceOp, Transport};
//!
//! async fn average(transport: impl Transport, gradients: &mut [f32]) -> Result<(), Error> {
//!     let mut driver = Driver::new(transport, [0; 256]);
//!     driver.run(Call::all_reduce(gradients, ReduceOp::Mean)).await?;
//!     driver.run(Call::barrier()).await
//! }
//! ```

#![no_std]

#[cfg(feature = "std")]
extern crate std;

mod call;
#[cfg(feature = "std")]
mod call_parts;
mod collective;
#[cfg(feature = "std")]
pub mod communicator;
#[cfg(feature = "std")]
mod compression;
mod device;
mod driver;
mod element;
mod error;
pub mod fingerprint;
#[cfg(feature = "std")]
pub mod host;
mod kernels;
#[cfg(all(feature = "std", unix))]
pub mod link;
#[cfg(feature = "std")]
pub mod log;
#[cfg(feature = "memory")]
pub mod memory;
mod names;
#[cfg(any(feature = "memory", feature = "serial"))]
mod ring;
mod schedule;
#[cfg(feature = "serial")]
pub mod serial;
#[cfg(feature = "std")]
mod stores;
mod topology;
mod transport;

pub use bytemuck::Pod;
pub use half::{bf16, f16};

pub use self::call::Call;
pub use self::collective::{Collective, Running};
#[cfg(feature = "std")]
pub use self::compression::Compression;
#[cfg(feature = "std")]
#[doc(hidden)]
pub use self::compression::Compressor;
pub use self::device::{Device, DeviceBuffer, DeviceCall, Stream};
pub use self::driver::{Driver, MIN_SCRATCH};
pub use self::element::{DataType, Element, ReduceOp};
pub use self::error::{Error, Invalid, Mismatch};
#[doc(hidden)]
pub use self::kernels::{Kernel, outgrows_cache};
pub use self::kernels::{stream_copy, stream_copy_seeing};
pub use self::names::{Algorithm, Operation, UnknownName};
#[cfg(feature = "std")]
pub use self::stores::Stores;
pub use self::topology::{Hosts, LinkCost, Topology};
pub use self::transport::{Interest, LinkError, Transport};

/// What the simulator, the fuzzers and the benchmarks look into. It may change in any release.
#[doc(hidden)]
pub mod testing {
    pub use crate::kernels::Kernel;
    pub use crate::schedule::*;
}

/// The most ranks that a gang can have.
pub const MAX_RANKS: usize = 1 << 16;
