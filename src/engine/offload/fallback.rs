//! Reduces device memory on the host, where the backend cannot do it by the library's rules.

use super::Delegate;
use super::runner::Obstacle;
use crate::engine::Turn;
use crate::error::invalid;
use crate::logging::warn;
use crate::{DeviceBuffer, Operation, Result, Stream};
use rallier_core::communicator::HostBytes;
use rallier_core::{Call, DeviceCall};
use std::sync::Once;
use std::time::Duration;

/// From this many bytes, the caller is told once that there is a faster way.
const SLOW_BYTES: usize = 1 << 20;

impl Turn<'_> {
    /// Runs `call`, whose arguments have been checked, on a copy of its buffers.
    pub(super) async fn reduce_on_host(
        &mut self,
        delegate: &Delegate,
        call: &DeviceCall<'_>,
        obstacle: Obstacle,
        timeout: Duration,
    ) -> Result<()> {
        let (gang, name) = (self.gang, self.operation);
        let refusal = || invalid(name, explain(delegate, call, obstacle));
        let op = call.reduction().filter(|_| delegate.backend.can_copy());
        let kind = (call.operation(), call.data_type(), op.ok_or_else(refusal)?);
        let ([output, input], in_place) = (call.memory(), call.buffers().1.is_none());
        let source = if in_place { output } else { input };
        if source.len() >= SLOW_BYTES {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                warn!(
                    "{name} goes through the host, because {}",
                    explain(delegate, call, obstacle)
                )
            });
        }
        let (mut bytes, total) = (Vec::new(), output.len().saturating_add(input.len()));
        let no_room = |_| {
            invalid(
                name,
                format!("the host has no room for a copy of its {total} bytes"),
            )
        };
        bytes.try_reserve_exact(total).map_err(no_room)?;
        bytes.resize(total, 0);
        let (result, given) = bytes.split_at_mut(output.len());

        delegate.await_upload(true);
        let copy = HostBytes::Target(if in_place { &mut *result } else { &mut *given });
        (self.copy(delegate, copy, source, call.stream(), timeout)).await?;
        let buffers = (&mut *result, (!in_place).then_some(&*given));
        let on_host = Call::from_parts(kind, call.root().unwrap_or(0), buffers, call.counts());
        let on_host = on_host.expect("it has the form of the call on the device");
        let (purpose, detail) = call.purpose();
        let on_host = (on_host.serving(purpose, detail)).reproducible(gang.options.reproducible);
        self.run(on_host).await?;
        let block = output.len() / gang.size();
        let written = match call.operation() {
            Operation::Reduce if call.root() != Some(gang.rank()) => 0..0,
            Operation::ReduceScatter if in_place => block * gang.rank()..block * (gang.rank() + 1),
            _ => 0..output.len(),
        };
        let target = output.get(written.clone()).unwrap_or(DeviceBuffer::EMPTY);
        let copy = HostBytes::Source(&result[written]);
        (self.copy(delegate, copy, target, call.stream(), timeout)).await?;
        delegate.await_upload(false);
        Ok(())
    }

    async fn copy(
        &mut self,
        delegate: &Delegate,
        mut host: HostBytes<'_>,
        device: DeviceBuffer<u8>,
        stream: Stream,
        timeout: Duration,
    ) -> Result<()> {
        let mut done = 0;
        while let Some(rest) = (device.get(done..device.len())).filter(|rest| !rest.is_empty()) {
            let advances = || {
                let host = match &mut host {
                    HostBytes::Source(bytes) => HostBytes::Source(&bytes[done..]),
                    HostBytes::Target(bytes) => HostBytes::Target(&mut bytes[done..]),
                };
                let copied = delegate.with(|communicator| communicator.copy(host, rest, stream));
                done += copied.unwrap_or(0);
                copied > Some(0)
            };
            self.wait_until(delegate, timeout, advances).await?;
        }
        Ok(())
    }
}

fn explain(delegate: &Delegate, call: &DeviceCall<'_>, obstacle: Obstacle) -> String {
    let (name, data_type) = (delegate.backend.name(), call.data_type());
    let what = (call.reduction()).map_or(call.operation().name(), |op| op.name());
    match obstacle {
        Obstacle::Unsupported => {
            format!("{name} has no {what} of {data_type}: convert the data, or pass slices")
        }
        Obstacle::Order => {
            format!("{name} does not reduce in rank order, so it cannot be reproducible")
        }
        Obstacle::Loose => format!(
            "{name}'s {what} of {data_type} breaks a rule of ReduceOp::{what} on {} ranks: \
             `native_reductions()` accepts that, and keeps it on the device",
            delegate.gang.members.size()
        ),
    }
}
