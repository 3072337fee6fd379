//! Collective algorithms as state machines.

#![no_std]

mod element;
#[doc(hidden)]
pub mod kernels;

pub use half::{bf16, f16};

pub use self::element::{DataType, Element, ParseDataTypeError, ParseReduceOpError, ReduceOp};
