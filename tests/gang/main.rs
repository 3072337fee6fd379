//! The conformance suite: every operation of a gang, in real processes, over every backend.

mod arguments;
mod collectives;
#[cfg(all(feature = "encryption", feature = "tcp"))]
mod encryption;
mod fake;
mod hosts;
mod leaving;
mod lists;
mod memory;
mod meshes;
mod messages;
mod objects;
mod options;
mod order;
mod own_backend;
mod own_types;
mod reductions;
mod shared;
mod started;
mod subgangs;
#[path = "../support/mod.rs"]
mod support;
mod threads;
mod uneven;
