//! The conformance suite: every operation of a gang, in real processes, over every backend.

mod arguments;
mod collectives;
mod fake;
mod meshes;
mod messages;
mod objects;
mod options;
mod subgangs;
mod memory;
mod order;
mod reductions;
#[path = "../support/mod.rs"]
mod support;
mod uneven;
