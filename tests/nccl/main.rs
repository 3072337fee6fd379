//! The NCCL backend on device memory. `tests/run nccl` runs all of it on the stand-in, and
//! `tests/nccl/on-gpu` runs the module `gpu` on a real card.

mod cuda;
mod gpu;
mod stand_in;
#[path = "../support/mod.rs"]
mod support;
