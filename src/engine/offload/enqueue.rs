//! Puts a call on device memory onto its stream.

use super::runner::Proposal;
use crate::engine::Turn;
use crate::engine::runner::Runner;
use crate::error::invalid;
use crate::sys::{lock, process};
use crate::{Device, Result};
use rallier_core::{Call, DeviceCall};

impl Turn<'_> {
    pub async fn enqueue(&mut self, call: &DeviceCall<'_>) -> Result<()> {
        let (gang, operation) = (self.gang, self.operation);
        self.first().await?;
        let delegate = gang.delegate.get();
        let Some(delegate) = delegate.filter(|delegate| delegate.device != Device::Cpu) else {
            let message = "this gang runs on the host: pass slices, or build it for a device";
            return Err(invalid(operation, message));
        };
        process::refuse_if_forked(operation)?;
        let proposal = Proposal::new(
            delegate,
            call.signature(gang.rank(), gang.size()),
            (call.operation(), call.data_type(), call.reduction()),
            call.counts(),
        );
        let proposal = proposal.map_err(|problem| invalid(operation, problem))?;
        if let Runner::Offload(offload) = &mut lock(&gang.runners).runner {
            offload.proposal = Some(proposal);
        }
        self.run(Call::barrier()).await?;
        {
            let mut state = lock(&delegate.state);
            state.enqueued += 1;
            state.with(|communicator| communicator.enqueue(call));
        }
        self.ready(delegate).await
    }
}
