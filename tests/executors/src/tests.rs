//! The same programs under smol, tokio, `futures::executor` and a hand-written loop.

mod driver;
mod executors;
mod gang;
mod memory;
