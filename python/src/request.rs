//! One call on a gang, with the buffers that it owns.

use crate::buffer::Buffer;
use crate::errors::refuse;
use crate::memory::Memory;
use futures_lite::future::yield_now;
use pyo3::prelude::*;
use rallier::{Algorithm, DataType, Element, Error, ErrorKind, Gang, Pending, Received, ReduceOp};
use rallier::{Operation, Receiving, Result, Sending, bf16, f16};
use std::time::Duration;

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

pub struct Collective {
    pub operation: Operation,
    pub op: ReduceOp,
    pub root: usize,
    /// Of the output and of the input, where those are uneven.
    pub counts: Counts,
    pub algorithm: Option<Algorithm>,
    pub timeout: Option<Duration>,
}

type Boxed<'a, T> = std::pin::Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;
pub type Counts = (Option<Vec<usize>>, Option<Vec<usize>>);

pub enum Action {
    Collective(Collective),
    AllGatherToList,
    Send {
        to: usize,
        tag: u64,
    },
    SendRecv {
        to: usize,
        from: usize,
        tag: u64,
    },
    /// With `exact`, a message that does not fill the buffer fails the gang.
    Recv {
        from: Option<usize>,
        tag: u64,
        exact: bool,
    },
}

pub struct Request {
    action: Action,
    data_type: DataType,
    outputs: Vec<Buffer>,
    input: Option<Buffer>,
    /// In place of the gang's, for a message.
    timeout: Option<Duration>,
}

impl Request {
    pub fn new(
        gang: &Gang,
        action: Action,
        mut outputs: Vec<Py<Memory>>,
        mut input: Option<Py<Memory>>,
    ) -> PyResult<Self> {
        let mut types = outputs
            .iter()
            .chain(&input)
            .map(|each| (each.get().data_type, each.get().kind));
        let first = types.next().unwrap_or((DataType::U8, 'u'));
        if let Some(other) = types.find(|&other| other != first) {
            let name = |(data_type, kind): (DataType, char)| match kind {
                'b' => "bool".into(),
                'c' => format!("complex {data_type}"),
                _ => data_type.to_string(),
            };
            let (first, other) = (name(first), name(other));
            return Err(refuse(format!(
                "the arrays must have one type, not {first} and {other}"
            )));
        }
        // A shard that is a view of the whole, as in FSDP, needs no copy.
        if let (Action::Collective(call), [output], Some(given)) = (&action, &outputs[..], &input)
            && call.counts == (None, None)
        {
            match call.operation {
                Operation::AllGather if is_own_block(gang, given.get(), output.get()) => {
                    input = None
                }
                Operation::ReduceScatter
                    if is_own_block(gang, output.get(), given.get()) && given.get().writable =>
                {
                    outputs = Vec::from_iter(input.take());
                }
                _ => {}
            }
        }
        let mut buffers = Vec::with_capacity(outputs.len());
        for output in outputs {
            buffers.push(Buffer::output(output, &buffers)?);
        }
        let input = input
            .map(|input| Buffer::input(input, &buffers))
            .transpose()?;
        Ok(Self {
            action,
            data_type: first.0,
            outputs: buffers,
            input,
            timeout: None,
        })
    }

    pub fn bytes(&self) -> usize {
        self.outputs
            .iter()
            .chain(&self.input)
            .map(|buffer| buffer.memory().bytes)
            .sum()
    }

    /// Lets a message stand for as long as nobody waits for it. Returns how long a wait may then
    /// take, and its error.
    pub fn wait_patiently(&mut self, gang: &Gang) -> Option<(Duration, Error)> {
        let (operation, answer, peer, tag) = match self.action {
            Action::Send { to, tag } => ("send", "receive", Some(to), tag),
            Action::Recv {
                from,
                tag,
                exact: false,
            } => ("recv", "send", from, tag),
            _ => return None,
        };
        self.timeout = Some(Duration::MAX);
        let (limit, whom) = (
            gang.timeout(),
            peer.map_or("any rank".into(), |peer| format!("rank {peer}")),
        );
        let message = format!(
            "the timeout has passed: {whom} did not {answer} a message with tag {tag} in {limit:?}"
        );
        Some((
            limit,
            Error::new(ErrorKind::Timeout, operation, message).blaming(peer),
        ))
    }

    pub fn is_receive(&self) -> bool {
        matches!(self.action, Action::Recv { .. })
    }

    /// The first poll takes the call's place in the order. With `pause`, it does no more.
    pub async fn run(&mut self, gang: &Gang, pause: bool) -> Result<Option<Received>> {
        let Self {
            action,
            data_type,
            outputs,
            input,
            timeout,
        } = self;
        let input = input.as_ref();
        let received = match *action {
            Action::Collective(ref call) => {
                let pending =
                    typed!(*data_type, T => call.begin::<T>(gang, outputs.first_mut(), input));
                after(pause, pending).await.map(|()| None)?
            }
            Action::AllGatherToList => {
                let gathering: Boxed<'_, ()> = typed!(*data_type, T => Box::pin(gather_to_list::<T>(gang, outputs, input, pause)));
                gathering.await.map(|()| None)?
            }
            Action::Send { to, tag } => {
                let sending = typed!(*data_type, T => gang.send::<T>(given(input), to, tag));
                after(
                    pause,
                    timeout.iter().copied().fold(sending, Sending::timeout),
                )
                .await
                .map(|()| None)?
            }
            Action::SendRecv { to, from, tag } => {
                let exchange: Boxed<'_, Received> = typed!(*data_type, T => {
                    Box::pin(gang.send_recv::<T, T>(given(input), to, outputs[0].slice_mut(), from, tag))
                });
                Some(after(pause, exchange).await?)
            }
            Action::Recv { from, tag, exact } => {
                let room = outputs[0].memory().bytes / data_type.size();
                let receiving = typed!(*data_type, T => match from {
                    Some(from) => gang.recv::<T>(outputs[0].slice_mut(), from, tag),
                    None => gang.recv_any::<T>(outputs[0].slice_mut(), tag),
                });
                let outcome = after(
                    pause,
                    timeout.iter().copied().fold(receiving, Receiving::timeout),
                )
                .await;
                Some(if exact {
                    require_exact(gang, outcome, room)?
                } else {
                    outcome?
                })
            }
        };
        outputs.iter_mut().for_each(Buffer::write_back);
        Ok(received)
    }
}

fn is_own_block(gang: &Gang, block: &Memory, whole: &Memory) -> bool {
    let both = block.in_place().zip(whole.in_place());
    both.is_some_and(|(block, whole)| {
        whole.len() == block.len() * gang.size()
            && block.start == whole.start + gang.rank() * block.len()
    })
}

fn given<T: Element>(input: Option<&Buffer>) -> &[T] {
    input.map_or(&[], Buffer::slice)
}

async fn after<T>(pause: bool, call: impl Future<Output = T>) -> T {
    if pause {
        yield_now().await;
    }
    call.await
}

async fn gather_to_list<T: Element>(
    gang: &Gang,
    outputs: &mut [Buffer],
    input: Option<&Buffer>,
    pause: bool,
) -> Result<()> {
    let mut slices: Vec<&mut [T]> = outputs.iter_mut().map(Buffer::slice_mut).collect();
    after(pause, gang.all_gather_to_list(&mut slices, given(input))).await
}

/// The message is part of a collective, so its sender must hear that it did not fit.
fn require_exact(gang: &Gang, outcome: Result<Received>, room: usize) -> Result<Received> {
    let (source, problem) = match outcome {
        Ok(Received { source, len, .. }) if len != room => (
            source,
            format!("rank {source} sent {len} elements where {room} were expected"),
        ),
        Err(error) if error.kind() == ErrorKind::InvalidArgument && error.culprit().is_some() => {
            let problem = error.message().split(';').next().unwrap_or_default();
            (error.culprits()[0], problem.into())
        }
        outcome => return outcome,
    };
    gang.abort(&problem);
    Err(Error::new(ErrorKind::Mismatch, "recv", problem).blaming([source]))
}

impl Collective {
    fn begin<'a, T: Element>(
        &'a self,
        gang: &'a Gang,
        output: Option<&'a mut Buffer>,
        input: Option<&'a Buffer>,
    ) -> Pending<'a> {
        use Operation::*;
        let Self { op, root, .. } = *self;
        let (output, in_place) = (
            output.map_or(&mut [][..], Buffer::slice_mut::<T>),
            input.is_none(),
        );
        let (input, counts) = (
            given(input),
            (self.counts.0.as_deref(), self.counts.1.as_deref()),
        );
        let pending = match (self.operation, counts) {
            (AllReduce, _) => gang.all_reduce(output, op),
            (Broadcast, _) => gang.broadcast(output, root),
            (Reduce, _) => gang.reduce(output, op, root),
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
        };
        let pending = self.algorithm.into_iter().fold(pending, Pending::algorithm);
        self.timeout.into_iter().fold(pending, Pending::timeout)
    }
}
