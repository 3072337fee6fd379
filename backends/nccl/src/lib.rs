//! Collectives on NVIDIA GPUs, through NCCL.
//!
//! `libnccl.so.2` and the CUDA driver are opened at run time, so building needs neither.

mod communicator;
mod cuda;
mod nccl;
mod settings;
mod shape;
mod staging;
mod sys;

use communicator::NcclCommunicator;
use rallier_core::communicator::{CollectiveBackend, Communicator, CommunicatorOptions, UniqueId};
use rallier_core::{DataType, Device, Operation, ReduceOp};
use std::io;

/// The backend `nccl`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Nccl;

impl CollectiveBackend for Nccl {
    fn name(&self) -> &str {
        "nccl"
    }

    fn devices(&self) -> io::Result<Vec<Device>> {
        nccl::library()?;
        settings::check()?;
        Ok((0..cuda::device_count()?).map(Device::Cuda).collect())
    }

    fn supports(&self, operation: Operation, data_type: DataType, op: Option<ReduceOp>) -> bool {
        shape::supports(operation, data_type, op)
    }

    fn keeps_rules(&self, data_type: DataType, op: ReduceOp, ranks: usize) -> bool {
        nccl::keeps_rules(data_type, op, ranks)
    }

    fn can_copy(&self) -> bool {
        true
    }

    fn unique_id(&self) -> io::Result<UniqueId> {
        nccl::unique_id()
    }

    fn open(
        &self,
        id: &UniqueId,
        options: CommunicatorOptions,
    ) -> io::Result<Box<dyn Communicator>> {
        Ok(Box::new(NcclCommunicator::open(id, options)?))
    }
}
