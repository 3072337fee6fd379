//! One call on a gang, with the buffers that it owns.

use crate::buffer::{Buffer, lend};
use crate::element::ElementType;
use crate::errors::refuse;
use crate::memory::Memory;
use crate::progress::{Outcome, lock};
use crate::racing::Shape;
use futures::future::{BoxFuture, FutureExt, try_join_all};
use pyo3::prelude::*;
use rallier::{Algorithm, DataType, Element, Error, ErrorKind, Gang, Pending, Received, ReduceOp};
use rallier::{Operation, Receipt, Receiving, ReceivingVec, Result, Sending, Sequence, bf16, f16};
use smol::future::{poll_fn, yield_now};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Lists of arrays travel as messages, which need no packing. No caller's tag is this high.
pub const LIST_TAG: u64 = 1 << 63;

/// Evaluates `$body` with `$T` as the type that `$data_type` names.
macro_rules! typed {
    ($data_type:expr, $T:ident => $body:expr) => {
        typed!($data_type, $T, $body, I8 i8, I16 i16, I32 i32, I64 i64, U16 u16, U32 u32, U64 u64,
            F16 f16, Bf16 bf16, F32 f32, F64 f64)
    };
    ($data_type:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $data_type {
            $(DataType::$variant => { type $T = $type; $body })*
            _ => { type $T = u8; $body }
        }
    };
}

/// Of the output and of the input, where those are uneven.
pub type Counts = (Option<Vec<usize>>, Option<Vec<usize>>);
/// The outputs of a call, and its inputs.
pub type Arrays = (Vec<Py<Memory>>, Vec<Py<Memory>>);

pub struct Collective {
    pub operation: Operation,
    pub op: ReduceOp,
    pub root: usize,
    /// In the arrays' own elements.
    pub counts: Counts,
    /// Whether the side of the call that has a block for each rank is a list of arrays.
    pub lists: bool,
    pub algorithm: Option<Algorithm>,
    pub label: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Message {
    Send {
        to: usize,
    },
    SendRecv {
        to: usize,
        from: usize,
    },
    /// With `exact`, a message that does not fill the buffer fails the gang.
    Recv {
        from: Option<usize>,
        exact: bool,
    },
}

/// How a message stood when it was last polled.
#[derive(Default)]
pub struct MessageState {
    /// How long it had gone without progress.
    pub idle: Duration,
    /// Whether it was a receive that could be dropped with nothing lost.
    pub can_withdraw: bool,
    /// What a receive with no array has taken.
    pub bytes: Vec<u8>,
    /// That of a finished receive, until a wait has given its result.
    pub receipt: Option<Receipt>,
}

pub type SharedState = Arc<Mutex<MessageState>>;

/// The buffers of a call, and what all its parts have in common.
pub struct Request {
    outputs: Vec<Buffer>,
    inputs: Vec<Buffer>,
    settings: Settings,
}

struct Settings {
    element: ElementType,
    timeout: Duration,
}

impl Request {
    pub fn new((outputs, inputs): Arrays, timeout: Duration) -> PyResult<Self> {
        let mut types = outputs.iter().chain(&inputs).map(|it| &it.get().element);
        let element = types.next().cloned().unwrap_or_default();
        if let Some(other) = types.find(|&other| *other != element) {
            return Err(refuse(format!(
                "the arrays must have one type, not {element} and {other}"
            )));
        }
        let mut written = Vec::with_capacity(outputs.len());
        // Comparing every pair of a long list would take longer than the call.
        let are_apart = outputs.len() > 1 && are_apart(&outputs);
        for output in outputs {
            let others = if are_apart { &[] } else { &written[..] };
            (output.get()).check_writable(others.iter().map(Buffer::memory))?;
            written.push(Buffer::unpacked(output, others)?);
        }
        let mut read = Vec::with_capacity(inputs.len());
        for input in inputs {
            read.push(Buffer::unpacked(input, &written)?);
        }
        Ok(Self {
            inputs: read,
            outputs: written,
            settings: Settings { element, timeout },
        })
    }

    pub fn bytes(&self) -> usize {
        let buffers = self.outputs.iter().chain(&self.inputs);
        buffers.map(|buffer| buffer.memory().bytes).sum()
    }

    /// None where the order of two such calls makes no difference, or the program has given it.
    pub fn shape(&self, call: &Collective) -> Option<Shape> {
        let arguments = (call.op, call.root, &self.settings.element, self.bytes());
        (self.bytes() > 0 && call.label.is_none())
            .then(|| Shape::new(call.operation.name(), (arguments, &call.counts)))
    }

    fn pack(&mut self) {
        let buffers = self.outputs.iter_mut().chain(&mut self.inputs);
        buffers.for_each(Buffer::pack);
    }

    pub async fn collective(mut self, gang: Gang, mut call: Collective) -> Outcome {
        self.pack();
        let Self {
            outputs,
            inputs,
            settings,
        } = &mut self;
        for count in call.counts.0.iter_mut().chain(&mut call.counts.1).flatten() {
            *count = count.saturating_mul(settings.element.parts());
        }
        let data_type = settings.element.data_type;
        if call.lists {
            typed!(data_type, T => call.on_lists::<T>(&gang, outputs, inputs, settings).boxed())
                .await?;
        } else {
            let (output, input) = (outputs.first_mut(), inputs.first_mut());
            let is_written = output.is_some();
            let pending = typed!(data_type, T => call.begin::<T>(&gang, output, input));
            let pending = if is_written { lend(pending) } else { pending };
            call.configure(pending, settings).await?;
        }
        outputs.iter_mut().for_each(Buffer::write_back);
        Ok(None)
    }

    /// The first poll takes the message's place in the order. With `pause`, it does no more.
    /// Each poll notes in `state` how it stands.
    pub async fn message(
        mut self,
        gang: Gang,
        what: Message,
        tag: u64,
        (pause, state): (bool, Option<SharedState>),
    ) -> Outcome {
        self.pack();
        let Self {
            outputs,
            inputs,
            settings,
        } = &mut self;
        let (gang, data_type) = (&gang, settings.element.data_type);
        let mut received = match what {
            Message::Send { to } => {
                let sending = typed!(data_type, T => settings.send::<T>(gang, &inputs[0], to, tag));
                return watched(sending, |it| (it.idle_time(), false, None), pause, state)
                    .await
                    .map(|()| None);
            }
            Message::SendRecv { to, from } => {
                typed!(data_type, T => {
                    let input = (inputs[0].slice(), settings.name());
                    let output = (outputs[0].slice_mut(), settings.name());
                    let both = gang.send_recv_as::<T, T>(input, to, output, from, tag);
                    both.timeout(settings.timeout)
                })
                .await?
            }
            Message::Recv { from, exact } => {
                let (room, output) = (outputs[0].memory().bytes, &mut outputs[0]);
                let receiving = typed!(data_type, T => settings.recv::<T>(gang, output, from, tag));
                let look = |it: &Receiving<'_>| (it.idle_time(), !it.has_begun(), it.receipt());
                let received = watched(receiving, look, pause, state).await?;
                if exact {
                    settings.require_exact(gang, Ok(received), room)?;
                }
                received
            }
        };
        outputs[0].write_back();
        received.len /= settings.element.parts();
        Ok(Some(received))
    }
}

/// Receives bytes of any length that stand for `element`, into `state`.
pub async fn receive_bytes(
    gang: Gang,
    element: ElementType,
    (from, tag): (Option<usize>, u64),
    timeout: Duration,
    state: SharedState,
) -> Outcome {
    let receiving = (gang.recv_vec_as(element.name.as_deref(), from, tag)).timeout(timeout);
    let look = |it: &ReceivingVec<'_, u8>| (it.idle_time(), !it.has_begun(), it.receipt());
    let (bytes, received) = watched(receiving, look, false, Some(state.clone())).await?;
    lock(&state).bytes = bytes;
    Ok(Some(received))
}

async fn watched<F: Future + Unpin>(
    mut call: F,
    look: impl Fn(&F) -> (Duration, bool, Option<Receipt>),
    pause: bool,
    state: Option<SharedState>,
) -> F::Output {
    let note = move |call: &F| {
        if let Some(state) = &state {
            let state = &mut *lock(state);
            (state.idle, state.can_withdraw, state.receipt) = look(call);
        }
    };
    if pause {
        note(&call);
        yield_now().await;
    }
    poll_fn(move |cx| {
        let outcome = call.poll_unpin(cx);
        note(&call);
        outcome
    })
    .await
}

fn are_apart(arrays: &[Py<Memory>]) -> bool {
    let mut extents = Vec::from_iter(arrays.iter().map(|array| array.get().extent()));
    extents.retain(|extent| !extent.is_empty());
    extents.sort_unstable_by_key(|extent| extent.start);
    extents.windows(2).all(|pair| pair[0].end <= pair[1].start)
}

impl Settings {
    fn name(&self) -> Option<&str> {
        self.element.name.as_deref()
    }

    fn send<'a, T: Element>(
        &self,
        gang: &'a Gang,
        input: &'a Buffer,
        to: usize,
        tag: u64,
    ) -> Sending<'a> {
        gang.send_as::<T>(input.slice(), self.name(), to, tag)
            .timeout(self.timeout)
    }

    fn recv<'a, T: Element>(
        &self,
        gang: &'a Gang,
        output: &'a mut Buffer,
        from: Option<usize>,
        tag: u64,
    ) -> Receiving<'a> {
        gang.recv_as::<T>(output.slice_mut(), self.name(), from, tag)
            .timeout(self.timeout)
    }

    /// Fails the gang unless the message filled its `room` bytes, so that its sender hears of it.
    fn require_exact(&self, gang: &Gang, outcome: Result<Received>, room: usize) -> Result<()> {
        let (element, unit) = (&self.element, self.element.data_type.size());
        let expected = room / unit / element.parts();
        let (source, sent) = match outcome {
            Ok(received) if received.len * unit == room => return Ok(()),
            Ok(Received { source, len, .. }) => {
                (source, format!("{} elements", len / element.parts()))
            }
            Err(error) => match (error.kind(), error.culprit()) {
                (ErrorKind::InvalidArgument, Some(source)) => {
                    (source, "more elements, or another type,".into())
                }
                _ => return Err(error),
            },
        };
        let problem = format!("rank {source} sent {sent} where {expected} {element} were expected");
        gang.abort(&problem);
        Err(Error::new(ErrorKind::Mismatch, "recv", problem).blaming([source]))
    }
}

impl Collective {
    /// Sorts the arrays of a call on single arrays into those that it writes and those that it reads.
    pub fn arrays(
        &self,
        gang: &Gang,
        output: Option<Py<Memory>>,
        input: Option<Py<Memory>>,
    ) -> Arrays {
        let is_even = self.counts == (None, None);
        let is_root = self.root == gang.rank();
        match (self.operation, output, input) {
            (Operation::Broadcast, Some(array), _) if is_root => (vec![], vec![array]),
            (Operation::Reduce, Some(array), _) if !is_root => (vec![], vec![array]),
            // A shard that is a view of the whole, as in FSDP, needs no copy.
            (Operation::AllGather, Some(whole), Some(shard))
            | (Operation::ReduceScatter, Some(shard), Some(whole))
                if is_even && is_own_block(gang, shard.get(), whole.get()) =>
            {
                (vec![whole], vec![])
            }
            (_, output, input) => (Vec::from_iter(output), Vec::from_iter(input)),
        }
    }

    /// A fold for each option would copy the whole call each time.
    fn configure<'a>(&self, mut pending: Pending<'a>, settings: &Settings) -> Pending<'a> {
        if let Some(algorithm) = self.algorithm {
            pending = pending.algorithm(algorithm);
        }
        if let Some(label) = self.label {
            pending = pending.label(label);
        }
        if let Some(name) = settings.name() {
            pending = pending.element_type(name);
        }
        pending.timeout(settings.timeout)
    }

    fn configure_steps<'a, F>(
        &self,
        steps: Sequence<'a, F>,
        settings: &Settings,
    ) -> Sequence<'a, F> {
        let steps = self.label.into_iter().fold(steps, Sequence::label);
        let steps = (settings.name().into_iter()).fold(steps, Sequence::element_type);
        steps.timeout(settings.timeout)
    }

    fn begin<'a, T: Element>(
        &'a self,
        gang: &'a Gang,
        output: Option<&'a mut Buffer>,
        input: Option<&'a mut Buffer>,
    ) -> Pending<'a> {
        use Operation::*;
        let Self { op, root, .. } = *self;
        // These two take one buffer, which they only read on some ranks.
        let (output, input) = match self.operation {
            Broadcast | Reduce => (output.or(input), None),
            _ => (output, input),
        };
        let in_place = input.is_none();
        let output = output.map_or(&mut [][..], Buffer::slice_mut::<T>);
        let input = input.map_or(&[][..], |input| input.slice());
        let counts = (self.counts.0.as_deref(), self.counts.1.as_deref());
        match (self.operation, counts) {
            (AllReduce, _) => gang.all_reduce(output, op),
            (Broadcast, _) => gang.broadcast(output, root),
            (Reduce, _) => gang.reduce(output, op, root),
            (Scan, _) => gang.scan(output, op),
            (ExclusiveScan, _) => gang.exclusive_scan(output, op),
            (Gather, (Some(counts), _)) => gang.gather_uneven(output, input, counts, root),
            (Scatter, (_, Some(counts))) => gang.scatter_uneven(output, input, counts, root),
            (Gather, _) => gang.gather(output, input, root),
            (Scatter, _) => gang.scatter(output, input, root),
            (AllGather, (Some(counts), _)) => gang.all_gather_uneven(output, input, counts),
            (AllGather, _) if in_place => gang.all_gather_in_place(output),
            (AllGather, _) => gang.all_gather(output, input),
            (ReduceScatter, (_, Some(counts))) => {
                gang.reduce_scatter_uneven(output, input, counts, op)
            }
            (ReduceScatter, _) if in_place => gang.reduce_scatter_in_place(output, op),
            (ReduceScatter, _) => gang.reduce_scatter(output, input, op),
            (AllToAll, (Some(wanted), Some(sent))) => {
                gang.all_to_all_uneven(output, wanted, input, sent)
            }
            (AllToAll, _) => gang.all_to_all(output, input),
            _ => gang.barrier(),
        }
    }

    /// Refuses lists that do not have the arrays that `operation` takes on this rank.
    pub fn check_lists(&self, gang: &Gang, (outputs, inputs): &Arrays) -> PyResult<()> {
        let (size, root) = (gang.size(), self.root);
        if root >= size {
            let last = size - 1;
            return Err(refuse(format!(
                "root {root} is out of range: the ranks are 0 to {last}"
            )));
        }
        let at_root = if root == gang.rank() { size } else { 0 };
        let needed = match self.operation {
            Operation::AllReduce => [outputs.len(), 0],
            Operation::AllGather => [size, 1],
            Operation::ReduceScatter => [1, size],
            Operation::Gather => [at_root, 1],
            Operation::Scatter => [1, at_root],
            _ => [size, size],
        };
        for (list, needed) in [outputs, inputs].into_iter().zip(needed) {
            if list.len() != needed {
                let given = list.len();
                return Err(refuse(format!(
                    "the list has {given} entries, but needs {needed}"
                )));
            }
        }
        if self.operation == Operation::ReduceScatter
            && outputs[0].get().bytes != inputs[gang.rank()].get().bytes
        {
            return Err(refuse("the output must have the size of this rank's input"));
        }
        Ok(())
    }

    async fn on_lists<T: Element>(
        &self,
        gang: &Gang,
        outputs: &mut [Buffer],
        inputs: &mut [Buffer],
        settings: &Settings,
    ) -> Result<()> {
        match self.operation {
            Operation::AllGather => {
                let mut slices: Vec<&mut [T]> = outputs.iter_mut().map(Buffer::slice_mut).collect();
                let steps = gang.all_gather_to_list(&mut slices, inputs[0].slice());
                self.configure_steps(steps, settings).await
            }
            Operation::AllReduce => {
                let mut slices: Vec<&mut [T]> = outputs.iter_mut().map(Buffer::slice_mut).collect();
                let steps = gang.all_reduce_many(&mut slices, self.op);
                self.configure_steps(steps, settings).await
            }
            // Each input is reduced to its rank, where it lies in the output.
            Operation::ReduceScatter => {
                let output = outputs[0].slice_mut::<T>();
                output.copy_from_slice(inputs[gang.rank()].slice());
                for (root, input) in inputs.iter_mut().enumerate() {
                    let part = match root == gang.rank() {
                        true => &mut *output,
                        false => input.slice_mut(),
                    };
                    let reducing = self.configure(gang.reduce(part, self.op, root), settings);
                    reducing.await.map_err(|error| self.named(error))?;
                }
                Ok(())
            }
            _ => self.exchange::<T>(gang, outputs, inputs, settings).await,
        }
    }

    /// A gather, a scatter or an all_to_all, with one message for each array.
    async fn exchange<T: Element>(
        &self,
        gang: &Gang,
        outputs: &mut [Buffer],
        inputs: &[Buffer],
        settings: &Settings,
    ) -> Result<()> {
        let (first_source, first_destination) = match self.operation {
            Operation::Gather => (0, self.root),
            Operation::Scatter => (self.root, 0),
            _ => (0, 0),
        };
        // An empty call of the same name shows a rank that is in another call.
        let empty = self.configure(self.begin::<T>(gang, None, None), settings);
        let mut parts: Vec<BoxFuture<'_, Result<()>>> = vec![empty.boxed()];
        for (from, output) in (first_source..).zip(outputs) {
            let room = output.memory().bytes;
            let receiving = settings.recv::<T>(gang, output, Some(from), LIST_TAG);
            let checked = receiving.map(move |outcome| settings.require_exact(gang, outcome, room));
            parts.push(checked.boxed());
        }
        for (to, input) in (first_destination..).zip(inputs) {
            parts.push(settings.send::<T>(gang, input, to, LIST_TAG).boxed());
        }
        let outcome = try_join_all(parts).await;
        outcome.map(drop).map_err(|error| self.named(error))
    }

    /// The error of a part, under the name of the call that the program made.
    fn named(&self, error: Error) -> Error {
        Error::new(error.kind(), self.operation.name(), error.message())
            .blaming(error.culprits().iter().copied())
    }
}

fn is_own_block(gang: &Gang, block: &Memory, whole: &Memory) -> bool {
    let usable = block.element == whole.element && block.writable && whole.writable;
    let both = block.in_place().zip(whole.in_place()).filter(|_| usable);
    both.is_some_and(|(block, whole)| {
        whole.len() == block.len() * gang.size()
            && block.start == whole.start + gang.rank() * block.len()
    })
}
