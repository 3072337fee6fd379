//! Starts calls that own their buffers.

use super::lists::digest_lengths;
use super::started_recv::{GiveBack, StartedRecv};
use super::{Gang, OwnedBuffer, Started};
use crate::{
    Algorithm, Call, Element, Pending, Pod, Receipt, Received, ReduceOp, Result, Sequence,
};
use rallier_core::fingerprint::{digest_name, digest_type, mix};
use serde::{Serialize, de::DeserializeOwned};
use smol::future::yield_now;
use std::ops::Deref;
use std::time::Duration;

/// The options of a call that is about to be started. A started call moves at once, so they come
/// before it: `gang.starting().label(7).all_reduce(bucket, op)`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Starting<'a> {
    gang: &'a Gang,
    options: Options,
}

#[derive(Clone, Copy, Debug, Default)]
struct Options {
    label: Option<u64>,
    timeout: Option<Duration>,
    algorithm: Option<Algorithm>,
}

impl Gang {
    /// For starting a call with options. Without them, [`start_all_reduce`](Self::start_all_reduce)
    /// and the like are shorter.
    pub fn starting(&self) -> Starting<'_> {
        Starting {
            gang: self,
            options: Options::default(),
        }
    }
}

impl Starting<'_> {
    /// See [`Pending::label`]. A message has its tag instead.
    pub fn label(mut self, label: u64) -> Self {
        self.options.label = Some(label);
        self
    }

    /// Gives the call another timeout than the gang's.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// See [`Pending::algorithm`]. It applies to the calls that give a `Pending` when they are not started.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.options.algorithm = Some(algorithm);
        self
    }

    /// Calls of one `operation` with the same `shape` could be taken for each other.
    fn spawn<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        self,
        operation: &'static str,
        shape: Option<u32>,
        call: impl FnOnce(Gang, Options) -> F,
    ) -> Started<T> {
        let Self { gang, options } = self;
        let shape = shape.filter(|_| options.label.is_none());
        let race = shape.map(|shape| {
            (gang.engine()).race_watch(operation, mix(digest_name(operation), shape.into()))
        });
        Started::new(gang.spawn(call(gang.clone(), options)), race)
    }

    fn spawn_recv<T, F>(self, call: impl FnOnce(Gang) -> F) -> Started<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<(T, GiveBack<T>)>> + Send + 'static,
    {
        let (recv, moving) = StartedRecv::new(Box::pin(call(self.gang.clone())));
        Started::of_recv(recv, self.gang.spawn(moving))
    }

    fn timeout_or_default(self) -> Duration {
        self.options.timeout.unwrap_or(self.gang.timeout())
    }
}

/// `call` has its place. This leaves all of its work to the progress thread.
async fn later<T>(call: impl Future<Output = T>) -> T {
    yield_now().await;
    call.await
}

/// The result of a receive whose message is in `buffer`.
fn returnable<T: Pod, B: OwnedBuffer<T>>(
    result: (B, Received),
    receipt: Option<Receipt>,
) -> ((B, Received), GiveBack<(B, Received)>) {
    let give_back = move |(buffer, _): (B, Received)| give_back(receipt, &buffer);
    (result, Box::new(give_back))
}

fn give_back<T: Pod>(receipt: Option<Receipt>, buffer: &[T]) {
    if let Some(receipt) = receipt {
        receipt.give_back(bytemuck::cast_slice(buffer));
    }
}

impl Options {
    fn apply(self, call: Pending<'_>) -> Pending<'_> {
        let call = self.label.into_iter().fold(call.watched(), Pending::label);
        let call = self.timeout.into_iter().fold(call, Pending::timeout);
        self.algorithm.into_iter().fold(call, Pending::algorithm)
    }

    fn apply_to_steps<F>(self, call: Sequence<'_, F>) -> Sequence<'_, F> {
        let call = self.label.into_iter().fold(call.watched(), Sequence::label);
        self.timeout.into_iter().fold(call, Sequence::timeout)
    }
}

/// Defines each call on [`Starting`], and its short form on [`Gang`].
macro_rules! calls {
    ($(
        $(#[$doc:meta])*
        fn $name:ident / $short:ident [$($generics:tt)*]($this:ident $(, $argument:ident: $type:ty)*)
            -> $output:ty $body:block
    )*) => {
        impl Starting<'_> {$(
            #[doc = concat!("[`Gang::", stringify!($short), "`], with these options.")]
            pub fn $name<$($generics)*>($this $(, $argument: $type)*) -> Started<$output> $body
        )*}

        /// A started call owns its buffers, takes its place in the order at once, and moves on the
        /// library's progress thread while the program does something else.
        ///
        /// ```
        /// # let gang = rallier::Gang::fake(0, 2)?;
        /// let first = gang.start_all_reduce(vec![1f32; 1000], rallier::ReduceOp::Sum);
        /// // Compute the next bucket here.
        /// let second = gang.start_all_reduce(vec![3f32; 1000], rallier::ReduceOp::Sum);
        /// assert_eq!((second.wait()?[0], first.wait()?[0]), (6.0, 2.0));
        /// # Ok::<_, rallier::Error>(())
        /// ```
        impl Gang {$(
            #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), ").")]
            $(#[$doc])*
            pub fn $short<$($generics)*>(&self $(, $argument: $type)*) -> Started<$output> {
                self.starting().$name($($argument),*)
            }
        )*}
    };
}

/// Starts `Call::$name` with `$output` and `$given` as its arguments, and then gives `$result`.
macro_rules! collective {
    ($start:expr, $name:ident($output:ident $(, $given:expr)*) => $result:expr) => {{
        let (mut $output, gang) = ($output, $start.gang);
        let mut call = Call::$name(&mut $output $(, $given)*);
        let (output, input) = call.buffers();
        let is_empty = output.is_empty() && input.is_none_or(<[u8]>::is_empty);
        let signature = call.signature(gang.rank(), gang.size()).ok();
        let shape = signature.filter(|_| !is_empty).map(|signature| signature.digest());
        $start.spawn(call.name(), shape, move |gang, options| async move {
            let call = $output.lend(&gang, |output| Call::$name(output $(, $given)*));
            later(options.apply(call)).await?;
            Ok($result)
        })
    }};
}

/// What a started call only reads, such as a `Vec<T>` or an `Arc<[T]>`.
pub trait OwnedInput<T>: Deref<Target = [T]> + Send + 'static {}

impl<T, I: Deref<Target = [T]> + Send + 'static> OwnedInput<T> for I {}

calls! {
    fn barrier / start_barrier [](self) -> () {
        self.spawn("barrier", None, |gang, options| async move {
            later(options.apply(gang.barrier())).await
        })
    }

    fn broadcast / start_broadcast [T: Pod, B: OwnedBuffer<T>](self, buffer: B, root: usize) -> B {
        collective!(self, broadcast(buffer, root) => buffer)
    }

    fn reduce / start_reduce [T: Element, B: OwnedBuffer<T>](self, buffer: B, op: ReduceOp, root: usize) -> B {
        collective!(self, reduce(buffer, op, root) => buffer)
    }

    fn all_reduce / start_all_reduce [T: Element, B: OwnedBuffer<T>](self, buffer: B, op: ReduceOp) -> B {
        collective!(self, all_reduce(buffer, op) => buffer)
    }

    fn scan / start_scan [T: Element, B: OwnedBuffer<T>](self, buffer: B, op: ReduceOp) -> B {
        collective!(self, scan(buffer, op) => buffer)
    }

    fn exclusive_scan / start_exclusive_scan [T: Element, B: OwnedBuffer<T>](self, buffer: B, op: ReduceOp) -> B {
        collective!(self, exclusive_scan(buffer, op) => buffer)
    }

    fn all_gather_in_place / start_all_gather_in_place [T: Pod, B: OwnedBuffer<T>](self, buffer: B) -> B {
        collective!(self, all_gather_in_place(buffer) => buffer)
    }

    fn reduce_scatter_in_place / start_reduce_scatter_in_place [T: Element, B: OwnedBuffer<T>](
        self, buffer: B, op: ReduceOp
    ) -> B {
        collective!(self, reduce_scatter_in_place(buffer, op) => buffer)
    }

    fn gather / start_gather [T: Pod, B: OwnedBuffer<T>, I: OwnedInput<T>](
        self, output: B, input: I, root: usize
    ) -> (B, I) {
        collective!(self, gather(output, &input, root) => (output, input))
    }

    fn gather_uneven / start_gather_uneven [T: Pod, B: OwnedBuffer<T>, I: OwnedInput<T>](
        self, output: B, input: I, counts: Vec<usize>, root: usize
    ) -> (B, I) {
        collective!(self, gather_uneven(output, &input, &counts, root) => (output, input))
    }

    fn scatter / start_scatter [T: Pod, B: OwnedBuffer<T>, I: OwnedInput<T>](
        self, output: B, input: I, root: usize
    ) -> (B, I) {
        collective!(self, scatter(output, &input, root) => (output, input))
    }

    fn scatter_uneven / start_scatter_uneven [T: Pod, B: OwnedBuffer<T>, I: OwnedInput<T>](
        self, output: B, input: I, counts: Vec<usize>, root: usize
    ) -> (B, I) {
        collective!(self, scatter_uneven(output, &input, &counts, root) => (output, input))
    }

    fn all_gather / start_all_gather [T: Pod, B: OwnedBuffer<T>, I: OwnedInput<T>](
        self, output: B, input: I
    ) -> (B, I) {
        collective!(self, all_gather(output, &input) => (output, input))
    }

    fn all_gather_uneven / start_all_gather_uneven [T: Pod, B: OwnedBuffer<T>, I: OwnedInput<T>](
        self, output: B, input: I, counts: Vec<usize>
    ) -> (B, I) {
        collective!(self, all_gather_uneven(output, &input, &counts) => (output, input))
    }

    fn reduce_scatter / start_reduce_scatter [T: Element, B: OwnedBuffer<T>, I: OwnedInput<T>](
        self, output: B, input: I, op: ReduceOp
    ) -> (B, I) {
        collective!(self, reduce_scatter(output, &input, op) => (output, input))
    }

    fn reduce_scatter_uneven / start_reduce_scatter_uneven [T: Element, B: OwnedBuffer<T>, I: OwnedInput<T>](
        self, output: B, input: I, counts: Vec<usize>, op: ReduceOp
    ) -> (B, I) {
        collective!(self, reduce_scatter_uneven(output, &input, &counts, op) => (output, input))
    }

    fn all_to_all / start_all_to_all [T: Pod, B: OwnedBuffer<T>, I: OwnedInput<T>](
        self, output: B, input: I
    ) -> (B, I) {
        collective!(self, all_to_all(output, &input) => (output, input))
    }

    fn all_to_all_uneven / start_all_to_all_uneven [T: Pod, B: OwnedBuffer<T>, I: OwnedInput<T>](
        self, output: B, output_counts: Vec<usize>, input: I, input_counts: Vec<usize>
    ) -> (B, I) {
        collective!(self, all_to_all_uneven(output, &output_counts, &input, &input_counts) => (output, input))
    }

    /// `combine` runs on the progress thread, which serves the whole process.
    fn all_reduce_with / start_all_reduce_with [T: Pod + Send, B: OwnedBuffer<T>](
        self, buffer: B, combine: impl Fn(&mut T, &T) + Send + Sync + 'static
    ) -> B {
        let shape = (!buffer.is_empty()).then(|| mix(digest_type::<T>(), buffer.len() as u64));
        let mut buffer = buffer;
        self.spawn("all_reduce_with", shape, move |gang, options| async move {
            later(options.apply_to_steps(gang.all_reduce_with(&mut buffer, combine))).await?;
            Ok(buffer)
        })
    }

    fn all_reduce_many / start_all_reduce_many [T: Element, B: OwnedBuffer<T>](
        self, buffers: Vec<B>, op: ReduceOp
    ) -> Vec<B> {
        let lengths = digest_lengths(buffers.iter().map(|buffer| buffer.len()));
        let shape = mix(lengths, (T::DATA_TYPE as u64) << 8 | op as u64);
        let mut buffers = buffers;
        self.spawn("all_reduce_many", Some(shape), move |gang, options| async move {
            let mut slices = Vec::from_iter(buffers.iter_mut().map(|buffer| &mut **buffer));
            later(options.apply_to_steps(gang.all_reduce_many(&mut slices, op))).await?;
            Ok(buffers)
        })
    }

    fn all_to_all_vecs / start_all_to_all_vecs [T: Pod + Send + Sync](self, outgoing: Vec<Vec<T>>) -> Vec<Vec<T>> {
        self.spawn("all_to_all_vecs", Some(digest_type::<T>()), move |gang, options| async move {
            later(options.apply_to_steps(gang.all_to_all_vecs(outgoing))).await
        })
    }

    fn send / start_send [T: Pod, I: OwnedInput<T>](self, buffer: I, to: usize, tag: u64) -> I {
        let timeout = self.timeout_or_default();
        self.spawn("send", None, move |gang, _| async move {
            let sending = gang.send(&buffer, to, tag).timeout(timeout);
            later(sending).await?;
            Ok(buffer)
        })
    }

    /// With `None` for `from`, any rank's message will do.
    fn recv / start_recv [T: Pod, B: OwnedBuffer<T>](
        self, buffer: B, from: impl Into<Option<usize>>, tag: u64
    ) -> (B, Received) {
        let (mut buffer, from, timeout) = (buffer, from.into(), self.timeout_or_default());
        self.spawn_recv(move |gang| async move {
            let mut receiving = gang.recv_as(&mut buffer, None, from, tag).timeout(timeout);
            let (received, receipt) = (later(&mut receiving).await?, receiving.receipt());
            drop(receiving);
            Ok(returnable((buffer, received), receipt))
        })
    }

    fn recv_vec / start_recv_vec [T: Pod + Send](self, from: impl Into<Option<usize>>, tag: u64) -> (Vec<T>, Received) {
        let (from, timeout) = (from.into(), self.timeout_or_default());
        self.spawn_recv(move |gang| async move {
            let mut receiving = gang.recv_vec::<T>(from, tag).timeout(timeout);
            let result = later(&mut receiving).await?;
            Ok(returnable(result, receiving.receipt()))
        })
    }

    fn send_object / start_send_object [T: Serialize + Send + 'static](self, object: T, to: usize, tag: u64) -> T {
        let timeout = self.timeout_or_default();
        self.spawn("send", None, move |gang, _| async move {
            let sending = gang.send_object(&object, to, tag).timeout(timeout);
            later(sending).await?;
            Ok(object)
        })
    }

    fn recv_object / start_recv_object [T: Serialize + DeserializeOwned + Send + 'static](
        self, from: impl Into<Option<usize>>, tag: u64
    ) -> (T, Received) {
        let (from, timeout) = (from.into(), self.timeout_or_default());
        self.spawn_recv(move |gang| async move {
            let mut receiving = gang.recv_object::<T>(from, tag).timeout(timeout).bytes;
            let (bytes, received) = later(&mut receiving).await?;
            let (object, receipt) = (gang.decode("recv", received.source, &bytes)?, receiving.receipt());
            let undo: GiveBack<(T, Received)> = Box::new(move |_| give_back(receipt, &bytes));
            Ok(((object, received), undo))
        })
    }
}
