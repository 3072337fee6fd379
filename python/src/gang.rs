//! A gang, with arguments that the Python half has put in order.

use crate::blocking::call;
use crate::errors::{exception, refuse};
use crate::memory::Memory;
use crate::progress::{Handle, Job, duration, lock};
use crate::request::{Action, Collective, Counts, Request};
use crate::store::PythonStore;
use pyo3::prelude::*;
use rallier::{Error, ErrorKind, GangOptions, Operation, ReduceOp};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// An asynchronous call of up to this many bytes first tries to finish at once.
const EAGER_BYTES: usize = 32 << 10;
/// How long leaving waits for calls that nobody has waited for.
const LAST_CALLS: Duration = Duration::from_secs(10);

/// The timeout, and whether the gang has high priority, is reproducible and is monitored.
type Options = (Option<f64>, Option<bool>, Option<bool>, Option<bool>);
/// The outputs of a call, and its input.
type Arrays = (Vec<Py<Memory>>, Option<Py<Memory>>);
/// A pickle, or why there is none.
type Object = (bool, Vec<u8>);

#[pyclass(frozen, module = "rallier._native")]
pub struct Gang {
    gang: Mutex<Option<rallier::Gang>>,
    jobs: Mutex<Vec<Weak<Job>>>,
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
            gang: Mutex::new(Some(gang)),
            jobs: Mutex::default(),
        }
    }
}

fn options((timeout, high_priority, reproducible, monitored): Options) -> PyResult<GangOptions> {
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
    Ok(monitored.into_iter().fold(options, GangOptions::monitored))
}

fn parse<T: std::str::FromStr<Err: std::fmt::Display>>(name: &str) -> PyResult<T> {
    name.parse()
        .map_err(|error| refuse(format!("{name:?} is unknown: {error}")))
}

impl Gang {
    fn get(&self, py: Python<'_>) -> PyResult<rallier::Gang> {
        let closed = || Error::new(ErrorKind::Closed, "gang", "this rank has closed the gang");
        let gang = lock(&self.gang).clone();
        gang.ok_or_else(|| exception(py, closed()))
    }

    fn start(&self, py: Python<'_>, gang: rallier::Gang, mut request: Request) -> PyResult<Handle> {
        let (pause, is_receive) = (request.bytes() > EAGER_BYTES, request.is_receive());
        let (urgent, patience) = (gang.is_high_priority(), request.wait_patiently(&gang));
        let call = Box::pin(async move { request.run(&gang, pause).await });
        let job = py.detach(|| Job::start(call, is_receive, urgent))?;
        let mut jobs = lock(&self.jobs);
        if jobs.len() == jobs.capacity() {
            jobs.retain(|job| job.upgrade().is_some_and(|job| !job.is_finished()));
        }
        jobs.push(Arc::downgrade(&job));
        Ok(Handle { job, patience })
    }

    fn submit(
        &self,
        py: Python<'_>,
        action: Action,
        (outputs, input): Arrays,
        asynchronous: bool,
    ) -> PyResult<Option<Handle>> {
        let gang = self.get(py)?;
        let mut request = Request::new(&gang, action, outputs, input)?;
        match asynchronous {
            true => self.start(py, gang, request).map(Some),
            false => call(py, request.run(&gang, false)).map(|_| None),
        }
    }

    /// A synchronous message gives a handle too, which holds what was received.
    fn message(
        &self,
        py: Python<'_>,
        action: Action,
        (outputs, input): Arrays,
        asynchronous: bool,
    ) -> PyResult<Handle> {
        let gang = self.get(py)?;
        let mut request = Request::new(&gang, action, outputs, input)?;
        match asynchronous {
            true => self.start(py, gang, request),
            false => call(py, request.run(&gang, false)).map(Handle::finished),
        }
    }
}

#[pymethods]
impl Gang {
    #[staticmethod]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    #[pyo3(signature = (given, *, rank=None, size=None, address=None, store=None, backend=None,
        interfaces=None, secret=None, heartbeat_timeout=None))]
    fn join(
        py: Python<'_>,
        given: Options,
        rank: Option<usize>,
        size: Option<usize>,
        address: Option<String>,
        store: Option<(Py<PyAny>, Option<String>, bool)>,
        backend: Option<String>,
        interfaces: Option<String>,
        secret: Option<String>,
        heartbeat_timeout: Option<f64>,
    ) -> PyResult<Self> {
        use rallier::Builder;
        let mut builder = rallier::Gang::builder().options(options(given)?);
        builder = rank.into_iter().fold(builder, Builder::rank);
        builder = size.into_iter().fold(builder, Builder::size);
        builder = address.into_iter().fold(builder, Builder::address);
        builder = backend.into_iter().fold(builder, Builder::backend);
        builder = interfaces.into_iter().fold(builder, Builder::interfaces);
        builder = secret.into_iter().fold(builder, Builder::secret);
        if let Some(seconds) = heartbeat_timeout {
            builder = builder.heartbeat_timeout(duration(seconds)?);
        }
        if let Some((store, host, is_torchs)) = store {
            builder = builder.store(Arc::new(PythonStore {
                store,
                host,
                is_torchs,
            }));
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

    /// `operation` and `op` are discriminants. With no input, the call is in place.
    #[allow(
        clippy::too_many_arguments,
        reason = "one call from Python is faster than several"
    )]
    #[pyo3(signature = (operation, asynchronous, output, input=None, op=0, root=0,
        counts=(None, None), algorithm=None, timeout=None))]
    fn collective(
        &self,
        py: Python<'_>,
        operation: usize,
        asynchronous: bool,
        output: Option<Py<Memory>>,
        input: Option<Py<Memory>>,
        op: usize,
        root: usize,
        counts: Counts,
        algorithm: Option<&str>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Handle>> {
        let known = Operation::ALL.get(operation).zip(ReduceOp::ALL.get(op));
        let (&operation, &op) = known.ok_or_else(|| refuse("an unknown operation"))?;
        let kind = output
            .iter()
            .chain(&input)
            .next()
            .map_or('u', |memory| memory.get().kind);
        let call = Collective {
            op: if operation.reduces() {
                reduction_for(kind, op)?
            } else {
                op
            },
            algorithm: algorithm.map(parse).transpose()?,
            timeout: timeout.map(duration).transpose()?,
            operation,
            root,
            counts,
        };
        self.submit(
            py,
            Action::Collective(call),
            (Vec::from_iter(output), input),
            asynchronous,
        )
    }

    fn all_gather_to_list(
        &self,
        py: Python<'_>,
        asynchronous: bool,
        outputs: Vec<Py<Memory>>,
        input: Py<Memory>,
    ) -> PyResult<Option<Handle>> {
        self.submit(
            py,
            Action::AllGatherToList,
            (outputs, Some(input)),
            asynchronous,
        )
    }

    fn send(
        &self,
        py: Python<'_>,
        asynchronous: bool,
        input: Py<Memory>,
        to: usize,
        tag: u64,
    ) -> PyResult<Handle> {
        self.message(
            py,
            Action::Send { to, tag },
            (Vec::new(), Some(input)),
            asynchronous,
        )
    }

    #[pyo3(signature = (asynchronous, output, from, tag, exact=false))]
    fn recv(
        &self,
        py: Python<'_>,
        asynchronous: bool,
        output: Py<Memory>,
        from: Option<usize>,
        tag: u64,
        exact: bool,
    ) -> PyResult<Handle> {
        self.message(
            py,
            Action::Recv { from, tag, exact },
            (vec![output], None),
            asynchronous,
        )
    }

    fn send_recv(
        &self,
        py: Python<'_>,
        input: Py<Memory>,
        to: usize,
        output: Py<Memory>,
        from: usize,
        tag: u64,
    ) -> PyResult<Handle> {
        self.message(
            py,
            Action::SendRecv { to, from, tag },
            (vec![output], Some(input)),
            false,
        )
    }

    fn monitored_barrier(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        call(py, self.get(py)?.monitored_barrier(duration(seconds)?))
    }

    fn broadcast_object(
        &self,
        py: Python<'_>,
        mut object: Object,
        root: usize,
    ) -> PyResult<Object> {
        call(py, self.get(py)?.broadcast_objects(&mut object, root)).map(|()| object)
    }

    fn all_gather_objects(&self, py: Python<'_>, object: Object) -> PyResult<Vec<Object>> {
        call(py, self.get(py)?.all_gather_objects(&object))
    }

    fn create_gang(
        &self,
        py: Python<'_>,
        ranks: Vec<usize>,
        given: Options,
    ) -> PyResult<Option<Self>> {
        Ok(call(py, self.get(py)?.create_gang_with(&ranks, options(given)?))?.map(Self::from))
    }

    fn split(&self, py: Python<'_>, colour: Option<u64>, key: i64) -> PyResult<Option<Self>> {
        Ok(call(py, self.get(py)?.split(colour, key))?.map(Self::from))
    }

    /// The dp, tp and pp gangs.
    fn mesh(&self, py: Python<'_>, tp: usize, pp: usize) -> PyResult<(Self, Self, Self)> {
        let mesh = call(py, rallier::setup_parallel_gangs(&self.get(py)?, tp, pp))?;
        Ok((mesh.dp.into(), mesh.tp.into(), mesh.pp.into()))
    }

    /// The sharded and the replicated gang, with this one as the dp gang.
    fn hybrid(&self, py: Python<'_>, shard_size: usize) -> PyResult<(Self, Self)> {
        let mut mesh = rallier::fake_gangs();
        mesh.dp = self.get(py)?;
        let gangs = call(py, mesh.hybrid(shard_size))?;
        Ok((gangs.sharded.into(), gangs.replicated.into()))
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

    fn abort(&self, reason: &str) {
        let gang = lock(&self.gang).clone();
        gang.inspect(|gang| gang.abort(reason));
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let gang = lock(&self.gang).clone();
        gang.map_or(Ok(()), |gang| call(py, gang.close()))
    }

    /// Leaves the gang without waiting for the other members.
    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        let (gang, jobs) = (
            lock(&self.gang).take(),
            std::mem::take(&mut *lock(&self.jobs)),
        );
        let deadline = Instant::now() + LAST_CALLS;
        for job in jobs.iter().filter_map(Weak::upgrade) {
            if job.is_receive || !job.help(py, Some(deadline))? {
                py.detach(|| job.cancel("this rank left the gang before the call had finished"));
            }
        }
        py.detach(|| drop(gang));
        Ok(())
    }
}

/// The reduction that gives `op`'s meaning on items of this [`Memory::kind`].
fn reduction_for(kind: char, op: ReduceOp) -> PyResult<ReduceOp> {
    use ReduceOp::*;
    match (kind, op) {
        ('b', Sum | Max) => Ok(Max),
        ('b', Product | Min) => Ok(Min),
        ('b', Mean) => Err(refuse("booleans have no mean: convert them to numbers")),
        ('c', Sum | Mean) => Ok(op),
        ('c', _) => Err(refuse(format!(
            "complex numbers take Sum and Mean, not {op}"
        ))),
        ('V', _) => Err(refuse(
            "elements of this type can be moved, but not reduced",
        )),
        _ => Ok(op),
    }
}
