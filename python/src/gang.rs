//! A gang, with arguments that the Python half has put in order.

mod running;

use crate::blocking::call;
use crate::element::ElementType;
use crate::errors::{exception, refuse};
use crate::handle::Handle;
use crate::known::memory_of;
use crate::memory::Memory;
use crate::progress::{duration, end_tasks, lock};
use crate::queue::Queue;
use crate::racing::Shape;
use crate::request::{Arrays, Collective, Counts, Message, Request, receive_bytes};
use crate::store::PythonStore;
use pyo3::prelude::*;
use rallier::{Error, ErrorKind, GangOptions, Operation, ReduceOp};
use running::Kind;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A call of up to this many bytes first tries to finish at once.
const EAGER_BYTES: usize = 32 << 10;

/// The timeout, whether the gang has high priority, is reproducible and is monitored, and its compression.
type Options = (
    Option<f64>,
    Option<bool>,
    Option<bool>,
    Option<bool>,
    Option<String>,
);
/// A pickle, or why there is none.
type Object = (bool, Vec<u8>);
type LabelAndTimeout = (Option<u64>, Option<f64>);

#[pyclass(frozen, module = "rallier._native")]
pub struct Gang {
    /// The library's gang, until this rank leaves it.
    gang: Mutex<Option<rallier::Gang>>,
    queue: Arc<Queue>,
    timeout: Mutex<Duration>,
    /// How many collectives on arrays have been called, finished or not.
    started: AtomicU64,
    /// How often `regroup` has made a gang of each list of ranks.
    subgangs: Mutex<HashMap<Vec<usize>, u64>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
}

impl From<rallier::Gang> for Gang {
    fn from(gang: rallier::Gang) -> Self {
        Self {
            rank: gang.rank(),
            size: gang.size(),
            timeout: Mutex::new(gang.timeout()),
            gang: Mutex::new(Some(gang)),
            queue: Queue::new(),
            started: AtomicU64::new(0),
            subgangs: Mutex::default(),
        }
    }
}

fn options(
    (timeout, high_priority, reproducible, monitored, compression): Options,
) -> PyResult<GangOptions> {
    let mut options = GangOptions::new();
    options = timeout
        .map(duration)
        .transpose()?
        .into_iter()
        .fold(options, GangOptions::timeout);
    options = high_priority
        .into_iter()
        .fold(options, GangOptions::high_priority);
    options = reproducible
        .into_iter()
        .fold(options, GangOptions::reproducible);
    if let Some(name) = compression {
        options = options.compression(parse(&name)?);
    }
    Ok(monitored.into_iter().fold(options, GangOptions::monitored))
}

fn parse<T: std::str::FromStr<Err: std::fmt::Display>>(name: &str) -> PyResult<T> {
    name.parse()
        .map_err(|error| refuse(format!("{name:?} is unknown: {error}")))
}

impl Gang {
    fn id(&self) -> usize {
        Arc::as_ptr(&self.queue).addr()
    }

    fn get(&self, py: Python<'_>) -> PyResult<rallier::Gang> {
        let closed = || Error::new(ErrorKind::Closed, "gang", "this rank has closed the gang");
        let gang = lock(&self.gang).clone();
        gang.ok_or_else(|| exception(py, closed()))
    }
}

#[pymethods]
impl Gang {
    #[staticmethod]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    #[pyo3(signature = (given, *, rank=None, size=None, address=None, store=None, backend=None,
        interfaces=None, secret=None, encrypt=None, heartbeat_timeout=None, newcomer=None))]
    fn join(
        py: Python<'_>,
        given: Options,
        rank: Option<usize>,
        size: Option<usize>,
        address: Option<String>,
        store: Option<(Py<PyAny>, Option<String>)>,
        backend: Option<String>,
        interfaces: Option<String>,
        secret: Option<String>,
        encrypt: Option<bool>,
        heartbeat_timeout: Option<f64>,
        newcomer: Option<bool>,
    ) -> PyResult<Self> {
        use rallier::Builder;
        let mut builder = rallier::Gang::builder().options(options(given)?);
        builder = rank.into_iter().fold(builder, Builder::rank);
        builder = size.into_iter().fold(builder, Builder::size);
        builder = address.into_iter().fold(builder, Builder::address);
        builder = backend.into_iter().fold(builder, Builder::backend);
        builder = interfaces.into_iter().fold(builder, Builder::interfaces);
        builder = secret.into_iter().fold(builder, Builder::secret);
        builder = encrypt.into_iter().fold(builder, Builder::encrypt);
        builder = newcomer.into_iter().fold(builder, Builder::newcomer);
        if let Some(seconds) = heartbeat_timeout {
            builder = builder.heartbeat_timeout(duration(seconds)?);
        }
        if let Some((store, host)) = store {
            builder = builder.store(Arc::new(PythonStore { store, host }));
        }
        call(py, builder.build()).map(Self::from)
    }

    #[staticmethod]
    fn fake(py: Python<'_>, rank: usize, size: usize) -> PyResult<Self> {
        rallier::Gang::fake(rank, size)
            .map(Self::from)
            .map_err(|error| exception(py, error))
    }

    fn job_ranks(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        Ok(self.get(py)?.job_ranks().into())
    }

    fn completed_calls(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(self.get(py)?.completed_calls())
    }

    fn backend(&self, py: Python<'_>, peer: usize) -> PyResult<Option<String>> {
        Ok(self.get(py)?.backend(peer))
    }

    fn core_share(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        Ok(self.get(py)?.core_share())
    }

    fn started_calls(&self) -> u64 {
        self.started.load(Relaxed)
    }

    /// The kind of the error with which a call has failed the gang.
    fn failure(&self) -> Option<String> {
        self.queue.failure.get().map(|kind| format!("{kind:?}"))
    }

    /// In seconds. Setting it changes the calls that are made afterwards.
    #[getter]
    fn get_timeout(&self) -> f64 {
        lock(&self.timeout).as_secs_f64()
    }

    #[setter]
    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        *lock(&self.timeout) = duration(seconds)?;
        Ok(())
    }

    /// `operation` and `op` are discriminants. With no input, the call is in place.
    #[allow(
        clippy::too_many_arguments,
        reason = "one call from Python is faster than several"
    )]
    #[pyo3(signature = (operation, asynchronous, output, input=None, op=0, root=0, timeout=None,
        counts=(None, None), algorithm=None, label=None))]
    fn collective(
        &self,
        py: Python<'_>,
        operation: usize,
        asynchronous: bool,
        output: Option<&Bound<'_, PyAny>>,
        input: Option<&Bound<'_, PyAny>>,
        op: usize,
        root: usize,
        timeout: Option<f64>,
        counts: Counts,
        algorithm: Option<&str>,
        label: Option<u64>,
    ) -> PyResult<Option<Handle>> {
        let collective = Collective {
            algorithm: algorithm.map(parse).transpose()?,
            counts,
            ..collective(operation, op, root, label)?
        };
        let output = output.map(memory_of).transpose();
        let input = input.map(memory_of).transpose();
        let gang = self.get(py)?;
        let arrays = collective.arrays(&gang, output?, input?);
        self.submit(py, gang, (collective, arrays), asynchronous, timeout)
    }

    /// A collective whose blocks are separate arrays, which may differ in length.
    #[allow(clippy::too_many_arguments, reason = "as for `collective`")]
    #[pyo3(signature = (operation, asynchronous, outputs, inputs, op=0, root=0, timeout=None,
        label=None))]
    fn collective_on_lists(
        &self,
        py: Python<'_>,
        operation: usize,
        asynchronous: bool,
        outputs: Vec<Py<Memory>>,
        inputs: Vec<Py<Memory>>,
        op: usize,
        root: usize,
        timeout: Option<f64>,
        label: Option<u64>,
    ) -> PyResult<Option<Handle>> {
        let collective = Collective {
            lists: true,
            ..collective(operation, op, root, label)?
        };
        let (gang, arrays) = (self.get(py)?, (outputs, inputs));
        collective.check_lists(&gang, &arrays)?;
        self.submit(py, gang, (collective, arrays), asynchronous, timeout)
    }

    fn wait_for_earlier_calls(&self, py: Python<'_>) -> PyResult<()> {
        self.in_turn(py, None, |_| async { Ok(()) })
    }

    /// Sends, receives, or does both at once, and gives a receive's source and its elements.
    #[pyo3(signature = (send, recv, tag, timeout=None))]
    fn message(
        &self,
        py: Python<'_>,
        send: Option<(Py<Memory>, usize)>,
        recv: Option<(Py<Memory>, Option<usize>)>,
        tag: u64,
        timeout: Option<f64>,
    ) -> PyResult<Option<(usize, usize)>> {
        let (gang, (what, arrays)) = (self.get(py)?, message(send, recv, false)?);
        let request = Request::new(arrays, self.timeout_or_default(timeout)?)?;
        let kind = Kind {
            is_receive: matches!(what, Message::Recv { .. }),
            ..Kind::of(&gang)
        };
        let received = self.finish(
            py,
            self.queue
                .noting_failure(request.message(gang, what, tag, (false, None))),
            kind,
        )?;
        Ok(received.map(|received| (received.source, received.len)))
    }

    /// Starts a send or a receive.
    #[pyo3(signature = (send, recv, tag, exact=false, timeout=None))]
    fn start_message(
        &self,
        py: Python<'_>,
        send: Option<(Py<Memory>, usize)>,
        recv: Option<(Py<Memory>, Option<usize>)>,
        tag: u64,
        exact: bool,
        timeout: Option<f64>,
    ) -> PyResult<Handle> {
        let (what, arrays) = message(send, recv, exact)?;
        self.start_watched(py, (what, tag), timeout, |gang, timeout, state| {
            let request = Request::new(arrays, timeout)?;
            let pause = request.bytes() > EAGER_BYTES;
            Ok(request.message(gang, what, tag, (pause, Some(state))))
        })
    }

    /// Starts a receive of any number of bytes, which stand for `element`.
    fn start_recv_bytes(
        &self,
        py: Python<'_>,
        element: &ElementType,
        from: Option<usize>,
        tag: u64,
        timeout: Option<f64>,
    ) -> PyResult<Handle> {
        let what = Message::Recv { from, exact: false };
        self.start_watched(py, (what, tag), timeout, |gang, timeout, state| {
            Ok(receive_bytes(
                gang,
                element.clone(),
                (from, tag),
                timeout,
                state,
            ))
        })
    }

    fn monitored_barrier(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let timeout = duration(seconds)?;
        self.in_turn(py, None, move |gang| async move {
            gang.monitored_barrier(timeout).await
        })
    }

    #[pyo3(signature = (object, root, given=(None, None)))]
    fn broadcast_object(
        &self,
        py: Python<'_>,
        mut object: Object,
        root: usize,
        given: LabelAndTimeout,
    ) -> PyResult<Object> {
        self.on_objects(
            py,
            ("broadcast_objects", root),
            given,
            move |gang, options| async move {
                options
                    .apply(gang.broadcast_objects(&mut object, root))
                    .await?;
                Ok(object)
            },
        )
    }

    fn all_gather_objects(
        &self,
        py: Python<'_>,
        object: Object,
        given: LabelAndTimeout,
    ) -> PyResult<Vec<Object>> {
        self.on_objects(py, ("all_gather_objects", 0), given, move |gang, options| async move {
            options.apply(gang.all_gather_objects(&object)).await
        })
    }

    fn gather_objects(
        &self,
        py: Python<'_>,
        object: Object,
        root: usize,
        given: LabelAndTimeout,
    ) -> PyResult<Vec<Object>> {
        self.on_objects(py, ("gather_objects", root), given, move |gang, options| async move {
            options.apply(gang.gather_objects(&object, root)).await
        })
    }

    fn scatter_objects(
        &self,
        py: Python<'_>,
        objects: Vec<Object>,
        root: usize,
        given: LabelAndTimeout,
    ) -> PyResult<Object> {
        self.on_objects(
            py,
            ("scatter_objects", root),
            given,
            move |gang, options| async move {
                options.apply(gang.scatter_objects(&objects, root)).await
            },
        )
    }

    fn create_gang(
        &self,
        py: Python<'_>,
        ranks: Vec<usize>,
        given: Options,
    ) -> PyResult<Option<Self>> {
        let (options, shape) = (options(given)?, Shape::new("create_gang", &ranks));
        self.in_turn(py, Some(shape), move |gang| async move {
            Ok(gang
                .create_gang_with(&ranks, options)
                .await?
                .map(Self::from))
        })
    }

    /// Only the listed ranks call this.
    fn regroup(&self, py: Python<'_>, ranks: Vec<usize>, given: Options) -> PyResult<Self> {
        let (gang, options) = (self.get(py)?, options(given)?);
        let mut made = lock(&self.subgangs);
        let count = made.entry(ranks.clone()).or_default();
        *count += 1;
        let tag = *count;
        drop(made);
        call(py, gang.regroup(&ranks, tag, options)).map(Self::from)
    }

    fn split(&self, py: Python<'_>, colour: Option<u64>, key: i64) -> PyResult<Option<Self>> {
        self.in_turn(py, Some(Shape::new("split", ())), move |gang| async move {
            Ok(gang.split(colour, key).await?.map(Self::from))
        })
    }

    /// The dp, tp and pp gangs.
    fn mesh(&self, py: Python<'_>, tp: usize, pp: usize) -> PyResult<(Self, Self, Self)> {
        self.in_turn(py, None, move |gang| async move {
            let mesh = rallier::setup_parallel_gangs(&gang, tp, pp).await?;
            Ok((mesh.dp.into(), mesh.tp.into(), mesh.pp.into()))
        })
    }

    /// The sharded and the replicated gang, with this one as the dp gang.
    fn hybrid(&self, py: Python<'_>, shard_size: usize) -> PyResult<(Self, Self)> {
        self.in_turn(py, None, move |gang| async move {
            let mut mesh = rallier::fake_gangs();
            mesh.dp = gang;
            let gangs = mesh.hybrid(shard_size).await?;
            Ok((gangs.sharded.into(), gangs.replicated.into()))
        })
    }

    /// The new gang, its members' ranks in this one, and the calls that all of them completed.
    fn shrink(&self, py: Python<'_>) -> PyResult<(Self, Vec<usize>, u64)> {
        let shrunk = call(py, self.get(py)?.shrink())?;
        let origin = shrunk
            .origin()
            .map(|origin| (origin.old_ranks().into(), origin.completed_calls()));
        let (old_ranks, completed) = origin.unwrap_or_default();
        Ok((shrunk.into(), old_ranks, completed))
    }

    fn grow(&self, py: Python<'_>) -> PyResult<Option<Self>> {
        self.in_turn(py, Some(Shape::new("grow", ())), |gang| async move {
            Ok(gang.grow().await?.map(Self::from))
        })
    }

    fn has_failed(&self) -> bool {
        lock(&self.gang)
            .as_ref()
            .is_none_or(rallier::Gang::has_failed)
    }

    fn first_newcomer(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.get(py)?.newcomers().start)
    }

    fn abort(&self, reason: &str) {
        let gang = lock(&self.gang).clone();
        gang.inspect(|gang| gang.abort(reason));
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        if lock(&self.gang).is_none() {
            return Ok(());
        }
        self.in_turn(py, None, |gang| async move { gang.close().await })
    }

    /// Leaves the gang without waiting for the other members.
    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        let gang = lock(&self.gang).take();
        end_tasks(py, Some(self.id()))?;
        py.detach(|| drop(gang));
        Ok(())
    }
}

fn collective(
    operation: usize,
    op: usize,
    root: usize,
    label: Option<u64>,
) -> PyResult<Collective> {
    let known = Operation::ALL.get(operation).zip(ReduceOp::ALL.get(op));
    let (&operation, &op) = known.ok_or_else(|| refuse("an unknown operation"))?;
    Ok(Collective {
        operation,
        op,
        root,
        counts: (None, None),
        lists: false,
        algorithm: None,
        label,
    })
}

fn message(
    send: Option<(Py<Memory>, usize)>,
    recv: Option<(Py<Memory>, Option<usize>)>,
    exact: bool,
) -> PyResult<(Message, Arrays)> {
    Ok(match (send, recv) {
        (Some((input, to)), None) => (Message::Send { to }, (vec![], vec![input])),
        (None, Some((output, from))) => (Message::Recv { from, exact }, (vec![output], vec![])),
        (Some((input, to)), Some((output, Some(from)))) => {
            (Message::SendRecv { to, from }, (vec![output], vec![input]))
        }
        _ => return Err(refuse("the message has no peer")),
    })
}
