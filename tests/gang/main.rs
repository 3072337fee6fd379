//! The conformance suite: every operation of a gang, in real processes, over every backend.

mod collectives;
#[path = "../support/mod.rs"]
mod support;
