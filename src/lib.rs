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
//!
//! # The layers
//!
//! The algorithms, kernels and fingerprints are in `rallier-core`, and each backend is a crate.
//! Here, each folder imports only those above it, and the lint tier checks that.
//!
//! | Folder | Its one job |
//! |---|---|
//! | `sys` | What Linux gives: forks, exits, signals, the host's identity, limits |
//! | `env` | Variables and launchers |
//! | `runtime` | The control thread, the progress thread, the clock, and how a call waits |
//! | `net` | Authenticated and encrypted connections, stores, the rendezvous and the roster |
//! | `health` | Who is alive, what failed first, and who goes on |
//! | `link` | Choosing backends, and opening, pricing and draining links |
//! | `engine` | The order of collective calls, and running one |
//! | `message` | Tagged messages |
//! | `gang` | [`Gang`], the public face of all that |
//! | `doctor`, `status`, `launch`, `roles`, `params`, `pipeline` | Users of [`Gang`] |

pub mod doctor;
mod engine;
mod env;
mod error;
mod gang;
mod health;
mod launch;
pub mod link;
mod logging;
mod message;
mod net;
#[cfg(feature = "params")]
pub mod params;
#[cfg(feature = "pipeline")]
pub mod pipeline;
#[cfg(feature = "params")]
pub mod roles;
mod runtime;
pub mod status;
mod sys;
mod text;

pub use async_trait::async_trait;
pub use engine::{Pending, Sequence};
pub use env::parse_duration;
pub use error::{Error, ErrorKind, Result};
pub use gang::{
    Background, Builder, Gang, GangOptions, HybridGangs, MAX_OBJECT_BYTES, Mesh, OnStream, Origin,
    OwnedBuffer, OwnedInput, ReceivingObject, Shared, Started, Starting, fake_gangs,
    setup_parallel_gangs,
};
pub use launch::{Launch, Outcome};
pub use link::select::backends;
pub use link::shared::{Part, SharedBuffer};
pub use message::{
    Exchanging, MAX_EAGER_BYTES, Receipt, Received, Receiving, ReceivingVec, Sending,
};
pub use net::store::{FolderStore, Store};
pub use rallier_core::{
    Algorithm, Compression, DataType, Device, DeviceBuffer, Element, MAX_RANKS, Operation, Pod,
    ReduceOp, Stream, bf16, f16,
};
pub use rallier_core::{Call, Collective, Error as CollectiveError};
pub use smol::future::block_on;

/// The ways in for `cargo fuzz`, to decoders that are private.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::health::fuzzing::control_frames;
    pub use crate::message::fuzzing::message_frames;
    #[cfg(feature = "params")]
    pub use crate::params::fuzzing::{params_checkpoint, params_request, params_schedule};
}
