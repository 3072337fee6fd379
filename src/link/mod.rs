//! Links between ranks, and what a backend of your own implements.
//!
//! The library connects two ranks with a socket, and proves the job's secret on it. A [`Backend`]
//! turns that socket into a [`Link`]. Give yours to [`Builder::with_backend`](crate::Builder::with_backend).
//! The library chooses among the backends, and opens, prices and drains the links.

pub(crate) mod collective;
mod connector;
mod costs;
pub(crate) mod drain;
mod encrypted;
mod port;
mod probe;
pub(crate) mod select;
pub(crate) mod shared;
mod table;

pub use rallier_core::link::{Backend, Capabilities, Directions, Link, LinkOptions, Reach};
pub use rallier_core::{LinkCost, LinkError};

pub(crate) use connector::Connector;
pub(crate) use costs::{Costs, offer};
pub(crate) use port::Port;
pub(crate) use probe::probe_links;
pub(crate) use table::{Claim, Lane, LinkTable};
