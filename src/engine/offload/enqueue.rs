//! Puts a call on device memory onto its stream.

use super::runner::Proposal;
use crate::engine::Turn;
use crate::engine::runner::Runner;
use crate::error::invalid;
use crate::sys::{lock, process};
use crate::{Device, Result};
use rallier_core::fingerprint::Signature;
use rallier_core::{Call, DeviceCall};

impl Turn<'_> {
    /// With `native`, the backend's reductions need not keep the library's rules.
    pub async fn enqueue(&mut self, call: &DeviceCall<'_>, native: bool) -> Result<()> {
        let (gang, operation) = (self.gang, self.operation);
        self.first().await?;
        let delegate = gang.delegate.get();
        let Some(delegate) = delegate.filter(|delegate| delegate.device != Device::Cpu) else {
            let message = "this gang runs on the host: pass slices, or build it for a device";
            return Err(invalid(operation, message));
        };
        process::refuse_if_forked(operation)?;
        let signature = call.signature(gang.rank(), gang.size());
        let signature = signature.map_err(|problem| invalid(operation, problem.to_string()))?;
        if delegate.with(|communicator| communicator.is_capturing(call.stream())) == Some(true) {
            let message = "its stream is capturing a CUDA graph, and the ranks could not check the \
                           call at each replay: make the call between graphs";
            return Err(invalid(operation, message));
        }
        let timeout = self.timeout().unwrap_or(gang.options.timeout);
        let kind = (call.operation(), call.data_type(), call.reduction());
        if let Some(obstacle) = delegate.obstacle(signature, kind, native) {
            return self.reduce_on_host(delegate, call, obstacle, timeout).await;
        }
        if let Runner::Offload(offload) = &mut lock(&gang.runners).runner {
            offload.proposal = Some(Proposal::new(self.marked(signature), call.counts()));
        }
        self.run(Call::barrier()).await?;
        {
            let mut state = lock(&delegate.state);
            state.enqueued += 1;
            state.with(|communicator| communicator.enqueue(call));
        }
        if delegate.issue(timeout) {
            // The watchdog has had nothing to do, and is asleep.
            gang.health.failure.news.notify(usize::MAX);
        }
        self.ready(delegate, timeout).await
    }

    /// `signature`, with what the caller's label and element type add to that of any call.
    fn marked(&self, signature: Signature) -> Signature {
        let of = |call: Call<'_>| call.signature(0, 1).unwrap_or_default();
        let (plain, marked) = (of(Call::barrier()), of(self.apply_options(Call::barrier())));
        Signature {
            kind: signature.kind | (marked.kind ^ plain.kind),
            detail: signature.detail ^ marked.detail,
            ..signature
        }
    }
}
