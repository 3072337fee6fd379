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
    /// Enqueues `calls` as one. They differ only in their buffers, and the first one's signature
    /// stands for all. With `native`, the backend's reductions need not keep the library's rules.
    pub async fn enqueue(&mut self, calls: &[DeviceCall<'_>], native: bool) -> Result<()> {
        let (gang, operation, call) = (self.gang, self.operation, &calls[0]);
        self.first().await?;
        let delegate = gang.delegate.get();
        let Some(delegate) = delegate.filter(|delegate| delegate.device != Device::Cpu) else {
            let message = "this gang runs on the host: pass slices, or build it for a device";
            return Err(invalid(operation, message));
        };
        process::refuse_if_forked(operation)?;
        let signature = (calls
            .iter()
            .try_for_each(|each| each.check(gang.rank(), gang.size())))
        .and_then(|()| call.signature(gang.rank(), gang.size()));
        let signature = signature.map_err(|problem| invalid(operation, problem.to_string()))?;
        if calls.len() > 1 && overlap(calls) {
            let message = "two of the buffers overlap, and what they share would be reduced twice";
            return Err(invalid(operation, message));
        }
        if delegate.with(|communicator| communicator.is_capturing(call.stream())) == Some(true) {
            let message = "its stream is capturing a CUDA graph, and the ranks could not check the \
                           call at each replay: make the call between graphs";
            return Err(invalid(operation, message));
        }
        let timeout = self.timeout().unwrap_or(gang.options.timeout);
        let kind = (call.operation(), call.data_type(), call.reduction());
        if let Some(obstacle) = delegate.obstacle(signature, kind, native) {
            for call in calls {
                self.reduce_on_host(delegate, call, obstacle, timeout)
                    .await?;
            }
            return Ok(());
        }
        if let Runner::Offload(offload) = &mut lock(&gang.runners).runner {
            offload.proposal = Some(Proposal::new(self.marked(signature), call.counts()));
        }
        self.run(Call::barrier()).await?;
        let mut rest = calls;
        loop {
            let taken = {
                let mut state = lock(&delegate.state);
                state.enqueued += 1;
                state.with(|communicator| communicator.enqueue_group(rest))
            };
            rest = &rest[taken.map_or(rest.len(), |taken| taken.clamp(1, rest.len()))..];
            if rest.is_empty() {
                break;
            }
            self.ready(delegate, timeout).await?;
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

fn overlap(calls: &[DeviceCall<'_>]) -> bool {
    let mut outputs = Vec::from_iter(calls.iter().map(|call| call.buffers().0));
    outputs.retain(|output| !output.is_empty());
    outputs.sort_unstable_by_key(|output| output.start);
    outputs.windows(2).any(|pair| pair[1].start < pair[0].end)
}
