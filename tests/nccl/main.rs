//! The NCCL backend on device memory. `tests/run nccl` runs all of it on the stand-in. On GPUs:
//!
//!     cargo test --features nccl --test nccl -- --ignored gpu::

mod cuda;
mod gpu;
mod stand_in;
#[path = "../support/mod.rs"]
mod support;
