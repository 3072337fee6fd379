//! The proof that Rallier's algorithms are right. `docs/algorithms.md` says how to run it.
//!
//! - A [`Case`] is one call as the whole gang makes it, with the specification of its result.
//! - [`symbolic`] runs the schedules on formulas in place of numbers.
//! - [`network`] runs the production driver over simulated links, on virtual time.
//! - A [`Scenario`] is calls, links and a fault, made from a seed or by a fuzzer, and judged.
//!   [`Scenario::run_over`] runs it over a transport of your own.
//! - [`segment`] does both for calls through the memory that the ranks of a host share.
//! - [`timing`] compares the algorithms, and the cost model's choice among them.

mod buffers;
mod case;
mod cluster;
pub mod network;
mod scenario;
pub mod segment;
#[cfg(feature = "serial")]
pub mod serial;
pub mod symbolic;
pub mod timing;
mod values;

pub use self::buffers::Buffers;
pub use self::case::{Case, Layout};
pub use self::cluster::Cluster;
pub use self::scenario::{Ending, Scenario, Trouble};
