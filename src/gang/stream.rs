//! Stream-ordered collectives on device memory.

use super::Gang;
use super::lists::digest_lengths;
use crate::engine::Turn;
use crate::{DeviceBuffer, Element, ReduceOp, Result, Sequence, Stream};
use rallier_core::fingerprint::Purpose;
use rallier_core::{Call, DeviceCall};

/// A gang's collectives on device memory, each like [`Gang`]'s method of the same name.
///
/// A call takes its place in the gang's order when it is made. It is `Ok` once every member has
/// made it and it is on the stream: it runs after what was put there before it was awaited, and
/// before what is put there afterwards. The host does not wait for the device.
///
/// A reduction that the device cannot do by the rules of [`ReduceOp`] is the exception: it waits
/// for the stream, and runs on a copy on the host. See [`native_reductions`](Self::native_reductions).
///
/// If the gang fails later, the device abandons its calls and the stream goes on, with their
/// outputs unspecified. So trust a result on the host only after [`Gang::synchronize`].
///
/// ```no_run
/// use rallier::{Device, DeviceBuffer, Gang, ReduceOp, Stream};
///
/// async fn average(gradients: DeviceBuffer<f32>, stream: Stream) -> rallier::Result<()> {
///     let gang = Gang::builder().device(Device::Cuda(0)).build().await?;
///     gang.on(stream).all_reduce(gradients, ReduceOp::Mean).await?;
///     gang.synchronize().await
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'a> {
    gang: &'a Gang,
    stream: Stream,
    native_reductions: bool,
}

impl Gang {
    /// The collectives on this gang's [device](Self::device), ordered on `stream`.
    pub fn on(&self, stream: Stream) -> OnStream<'_> {
        OnStream {
            gang: self,
            stream,
            native_reductions: false,
        }
    }

    /// Waits until every member's device has finished the stream-ordered calls made so far. `Ok`
    /// means that their results are right. The other members need not call it.
    pub fn synchronize(&self) -> impl Future<Output = Result<()>> + Send + '_ {
        let mut turn = Turn::take(self.engine(), "synchronize");
        async move {
            let outcome = async {
                turn.first().await?;
                turn.drain().await?;
                match self.health().failure.has_failed() {
                    true => Err(self.health().error(turn.operation)),
                    false => Ok(()),
                }
            };
            let outcome = outcome.await;
            turn.finish(outcome)
        }
    }
}

/// Each method: its name and arguments, its output and input, and the [`Call`] on empty slices.
macro_rules! methods {
    ($($name:ident($($argument:ident: $type:ty),*) on $buffers:expr => ($($given:expr),*);)*) => {
        impl<'a> OnStream<'a> {$(
            #[doc = concat!("Enqueues [`Gang::", stringify!($name), "`].")]
            pub fn $name<T: Element>(
                self,
                $($argument: $type),*
            ) -> Sequence<'a, impl Future<Output = Result<()>> + Send + use<'a, T>> {
                let call = Call::$name::<T>($($given),*).reproducible(self.gang.engine().options.reproducible);
                self.enqueue(call.name(), [DeviceCall::on(call, $buffers, self.stream)])
            }
        )*}
    };
}

methods! {
    broadcast(buffer: DeviceBuffer<T>, root: usize)
        on [buffer, DeviceBuffer::EMPTY] => (&mut [], root);
    reduce(buffer: DeviceBuffer<T>, op: ReduceOp, root: usize)
        on [buffer, DeviceBuffer::EMPTY] => (&mut [], op, root);
    all_reduce(buffer: DeviceBuffer<T>, op: ReduceOp)
        on [buffer, DeviceBuffer::EMPTY] => (&mut [], op);
    gather(output: DeviceBuffer<T>, input: DeviceBuffer<T>, root: usize)
        on [output, input] => (&mut [], &[], root);
    scatter(output: DeviceBuffer<T>, input: DeviceBuffer<T>, root: usize)
        on [output, input] => (&mut [], &[], root);
    all_gather(output: DeviceBuffer<T>, input: DeviceBuffer<T>)
        on [output, input] => (&mut [], &[]);
    all_gather_in_place(buffer: DeviceBuffer<T>)
        on [buffer, DeviceBuffer::EMPTY] => (&mut []);
    all_gather_uneven(output: DeviceBuffer<T>, input: DeviceBuffer<T>, counts: &'a [usize])
        on [output, input] => (&mut [], &[], counts);
    reduce_scatter(output: DeviceBuffer<T>, input: DeviceBuffer<T>, op: ReduceOp)
        on [output, input] => (&mut [], &[], op);
    reduce_scatter_in_place(buffer: DeviceBuffer<T>, op: ReduceOp)
        on [buffer, DeviceBuffer::EMPTY] => (&mut [], op);
    reduce_scatter_uneven(
        output: DeviceBuffer<T>, input: DeviceBuffer<T>, counts: &'a [usize], op: ReduceOp
    ) on [output, input] => (&mut [], &[], counts, op);
    all_to_all(output: DeviceBuffer<T>, input: DeviceBuffer<T>)
        on [output, input] => (&mut [], &[]);
    all_to_all_uneven(
        output: DeviceBuffer<T>, output_counts: &'a [usize],
        input: DeviceBuffer<T>, input_counts: &'a [usize]
    ) on [output, input] => (&mut [], output_counts, &[], input_counts);
}

impl<'a> OnStream<'a> {
    /// Keeps reductions on the device even where that breaks a rule of [`ReduceOp`]. NCCL's `Min`
    /// and `Max` drop a NaN, and its `Mean` can overflow or lose small values. Every member must
    /// choose alike.
    #[must_use]
    pub fn native_reductions(self) -> Self {
        Self {
            native_reductions: true,
            ..self
        }
    }

    /// Enqueues [`Gang::all_reduce_many`] as one group, after one exchange of fingerprints.
    pub fn all_reduce_many<T: Element>(
        self,
        buffers: &[DeviceBuffer<T>],
        op: ReduceOp,
    ) -> Sequence<'a, impl Future<Output = Result<()>> + Send + use<'a, T>> {
        let lengths = digest_lengths(buffers.iter().map(|buffer| buffer.len()));
        let reproducible = self.gang.engine().options.reproducible;
        let call_on = |&buffer: &DeviceBuffer<T>| {
            let call = Call::all_reduce::<T>(&mut [], op).reproducible(reproducible);
            let call = call.serving(Purpose::AllReduceMany, lengths);
            DeviceCall::on(call, [buffer, DeviceBuffer::EMPTY], self.stream)
        };
        // An empty list is a call too, which the other members must match.
        let or_none = buffers.is_empty().then_some(DeviceBuffer::EMPTY);
        let calls = Vec::from_iter(buffers.iter().chain(&or_none).map(call_on));
        self.enqueue("all_reduce_many", calls)
    }

    fn enqueue<C: AsRef<[DeviceCall<'a>]> + Send + 'a>(
        self,
        operation: &'static str,
        calls: C,
    ) -> Sequence<'a, impl Future<Output = Result<()>> + Send + use<'a, C>> {
        let gang = self.gang;
        let signature = calls.as_ref()[0].signature(gang.rank(), gang.size()).ok();
        let is_empty =
            (calls.as_ref().iter().flat_map(DeviceCall::memory)).all(DeviceBuffer::is_empty);
        let shape = signature
            .filter(|_| !is_empty)
            .map(|signature| signature.digest());
        gang.engine()
            .sequence(operation, shape, move |mut turn| async move {
                let outcome = turn.enqueue(calls.as_ref(), self.native_reductions).await;
                turn.finish(outcome)
            })
    }
}
