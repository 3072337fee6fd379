//! A parameter server: servers hold the weights and run the optimizer, and clients push gradients
//! and pull weights.
//!
//! Start the program with `rallier run --servers 2 -n 3 -- PROGRAM`:
//!
//! ```no_run
//! use rallier::params::{Client, Sgd};
//!
//! # rallier::block_on(async {
//! let mut client = Client::from_env().await?;
//! let mut weight = vec![1.0f32, 2.0];
//! client.init("w", &weight, Sgd::new(0.1).momentum(0.9)).await?;
//! client.push("w", &[1.0f32, 1.0]).await?;
//! client.pull("w", &mut weight).await?;
//! client.close().await
//! # });
//! ```
//!
//! A [`Rule`] says how a weight is trained. On each server an [`Aggregator`] holds that server's
//! shard of it, and runs its [`Kernels`]. A [`Server`] takes kernels of your own.

mod aggregator;
mod checkpoint;
mod checks;
mod client;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod ledger;
mod optimizers;
mod protocol;
mod registry;
mod rule;
mod scalar;
mod server;
mod spec;
mod vector;

pub use aggregator::{
    AggregationKernel, Aggregator, Kernels, Mean, OptimizerKernel, State, Step, Update,
    WeightedMean,
};
pub use client::{Client, Layout, Pull, Push};
pub use optimizers::{Adagrad, Adam, Replace, Sgd};
pub use protocol::Status;
pub use rule::{Asynchronous, Federated, Mode, Rule, Synchronous};
pub use scalar::{Number, Precision, Scalar};
pub use server::Server;
pub use spec::Fill;
