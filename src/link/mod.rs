//! Choosing backends, and opening, pricing and draining a gang's links.

pub(crate) mod collective;
mod connector;
mod costs;
pub(crate) mod drain;
mod port;
mod probe;
pub(crate) mod select;
mod table;

pub(crate) use connector::Connector;
pub(crate) use costs::Costs;
pub(crate) use port::Port;
pub(crate) use probe::probe_links;
pub(crate) use table::{Claim, Lane, LinkTable};
