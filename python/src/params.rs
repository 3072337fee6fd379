//! The parameter server's client.

use crate::blocking::call;
use crate::buffer::Buffer;
use crate::errors::refuse;
use crate::gang::Gang;
use crate::memory::Memory;
use crate::progress::duration;
use pyo3::prelude::*;
use rallier::DataType;
use rallier::params::{
    self, Adagrad, Adam, Asynchronous, Federated, Fill, Pull, Push, Rule, Sgd, Synchronous,
};
use std::collections::BTreeMap;
use std::sync::{Mutex, TryLockError};

/// Evaluates `$body` with `$T` as the element type of a buffer that has passed [`numbers`].
macro_rules! typed {
    (of $data_type:expr, $T:ident => $body:expr) => {
        typed!($data_type, $T => $body; F32 f32, F16 rallier::f16, Bf16 rallier::bf16, I64 i64)
    };
    ($data_type:expr, $T:ident => $body:expr; $($name:ident $type:ty),*) => {
        match $data_type {
            $(DataType::$name => {
                type $T = $type;
                $body
            })*
            _ => {
                type $T = f64;
                $body
            }
        }
    };
    ($buffer:expr, $T:ident => $body:expr) => {
        typed!(of $buffer.memory().data_type, $T => $body)
    };
}

/// A name, the ids of its rows if it is a table's, the values unless it is empty, and the learning rate.
type PushPart = (String, Option<Py<Memory>>, Option<Py<Memory>>, Option<f64>);
/// A name, the ids of the rows wanted, the array to fill, and the round of what that holds already.
type PullPart = (String, Option<Py<Memory>>, Py<Memory>, Option<u64>);

#[pyclass(frozen, module = "rallier._native")]
pub struct Client(Mutex<Option<params::Client>>);

fn numbers(memory: Py<Memory>) -> PyResult<Py<Memory>> {
    match (memory.get().kind, memory.get().data_type) {
        ('f', DataType::F16 | DataType::Bf16 | DataType::F32 | DataType::F64)
        | ('i', DataType::I64) => Ok(memory),
        (_, other) => Err(refuse(format!(
            "weights are float16, bfloat16, float32, float64 or int64, but this array holds {other}"
        ))),
    }
}

/// `uniform` is a bound and a seed.
fn fill(uniform: Option<(f64, u64)>) -> Fill {
    uniform.map_or(Fill::Zeros, |(bound, seed)| Fill::Uniform { bound, seed })
}

fn ids(memory: Py<Memory>) -> PyResult<Buffer> {
    match memory.get().data_type {
        DataType::U64 => Buffer::input(memory, &[]),
        _ => Err(refuse("row ids are uint64")),
    }
}

/// The arrays that a call fills. Those that are used in place never overlap.
#[derive(Default)]
struct Outputs {
    buffers: Vec<Buffer>,
    /// Their places in `buffers`, by address.
    in_place: BTreeMap<usize, usize>,
}

impl Outputs {
    /// The only one that `array` can share memory with, if it shares with any.
    fn nearest(&self, array: &Memory) -> &[Buffer] {
        let end = array.in_place().map_or(0, |addresses| addresses.end);
        let before = self.in_place.range(..end).next_back();
        before.map_or(&[], |(_, &at)| &self.buffers[at..=at])
    }

    fn add(&mut self, array: Py<Memory>) -> PyResult<()> {
        let (nearest, addresses) = (self.nearest(array.get()), array.get().in_place());
        let is_alone = !nearest
            .iter()
            .any(|other| other.memory().overlaps(array.get()));
        let buffer = Buffer::output(numbers(array)?, nearest)?;
        if let Some(addresses) = addresses.filter(|addresses| is_alone && !addresses.is_empty()) {
            self.in_place.insert(addresses.start, self.buffers.len());
        }
        self.buffers.push(buffer);
        Ok(())
    }

    fn input(&self, array: Py<Memory>) -> PyResult<Buffer> {
        let nearest = self.nearest(array.get());
        Buffer::input(numbers(array)?, nearest)
    }
}

/// Reads the dataclasses of `rallier.params`.
fn rule(optimizer: &Bound<'_, PyAny>, mode: &Bound<'_, PyAny>) -> PyResult<Rule> {
    let number = |name: &str| optimizer.getattr(name)?.extract::<f64>();
    let shrink = || mode.getattr("shrink")?.extract::<bool>();
    let count = |name: &str| mode.getattr(name)?.extract::<Option<usize>>();
    let kind = |object: &Bound<'_, PyAny>| object.getattr("_kind")?.extract::<String>();
    let mode: params::Mode = match &*kind(mode)? {
        "synchronous" => count("quota")?
            .into_iter()
            .fold(Synchronous::new().shrink(shrink()?), Synchronous::quota)
            .into(),
        "asynchronous" => count("max_lead")?
            .into_iter()
            .fold(Asynchronous::new(), |mode, lead| mode.max_lead(lead as u64))
            .into(),
        _ => {
            let deadline = mode
                .getattr("deadline")?
                .extract::<Option<f64>>()?
                .map(duration)
                .transpose()?;
            let rounds = count("quorum")?
                .into_iter()
                .fold(Federated::new().shrink(shrink()?), Federated::quorum);
            deadline
                .into_iter()
                .fold(rounds, Federated::deadline)
                .into()
        }
    };
    if optimizer.is_none() {
        return Ok(Rule::from(Federated::new()).mode(mode));
    } else if kind(optimizer)? == "average" {
        return Ok(Rule::average().mode(mode));
    }
    let (rate, decay) = (number("lr")?, number("weight_decay")?);
    let rule: Rule = match &*kind(optimizer)? {
        "sgd" => {
            let nesterov = optimizer.getattr("nesterov")?.extract()?;
            Sgd::new(rate)
                .momentum(number("momentum")?)
                .nesterov(nesterov)
                .weight_decay(decay)
                .into()
        }
        "adagrad" => Adagrad::new(rate)
            .rate_decay(number("lr_decay")?)
            .epsilon(number("eps")?)
            .weight_decay(decay)
            .into(),
        kind => {
            let adam = if kind == "adamw" {
                Adam::adamw(rate)
            } else {
                Adam::new(rate)
            };
            let [first, second]: [f64; 2] = optimizer.getattr("betas")?.extract()?;
            adam.betas(first, second)
                .epsilon(number("eps")?)
                .weight_decay(decay)
                .into()
        }
    };
    Ok(rule.mode(mode))
}

impl Client {
    fn slot<T>(
        &self,
        work: impl FnOnce(&mut Option<params::Client>) -> PyResult<T>,
    ) -> PyResult<T> {
        match self.0.try_lock() {
            Ok(mut slot) => work(&mut slot),
            Err(TryLockError::Poisoned(slot)) => work(&mut slot.into_inner()),
            Err(TryLockError::WouldBlock) => Err(refuse(
                "the client is in another thread's call: a client makes one call at a time",
            )),
        }
    }

    fn with<T>(&self, work: impl FnOnce(&mut params::Client) -> PyResult<T>) -> PyResult<T> {
        self.slot(|slot| {
            work(
                slot.as_mut()
                    .ok_or_else(|| refuse("the client is closed"))?,
            )
        })
    }
}

#[pymethods]
impl Client {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        call(py, params::Client::from_env()).map(|client| Self(Mutex::new(Some(client))))
    }

    /// The gang of all clients, and the number of servers.
    fn place(&self) -> PyResult<(Gang, usize)> {
        self.with(|client| {
            Ok((
                client.member().gang().clone().into(),
                client.member().context().servers(),
            ))
        })
    }

    fn is_newcomer(&self) -> PyResult<bool> {
        self.with(|client| Ok(client.member().is_newcomer()))
    }

    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        self.with(|client| duration(seconds).map(|timeout| client.set_timeout(timeout)))
    }

    fn init(
        &self,
        name: &str,
        shape: Vec<usize>,
        values: Py<Memory>,
        table: bool,
        optimizer: &Bound<'_, PyAny>,
        mode: &Bound<'_, PyAny>,
    ) -> PyResult<u64> {
        let (py, rule, values) = (
            mode.py(),
            rule(optimizer, mode)?,
            Buffer::input(numbers(values)?, &[])?,
        );
        self.with(|client| {
            typed!(values, T => match shape[..] {
                [rows, width] if table => {
                    call(py, client.init_table_from::<T>(name, [rows, width], values.slice(), rule))
                }
                _ if table => Err(refuse(format!("a table has two dimensions, not the shape {shape:?}"))),
                _ => call(py, client.init_shaped::<T>(name, &shape, values.slice(), rule)),
            })
        })
    }

    /// With no number of rows, it is a keyed table.
    fn init_table(
        &self,
        name: &str,
        shape: (Option<usize>, usize),
        dtype: &str,
        uniform: Option<(f64, u64)>,
        optimizer: &Bound<'_, PyAny>,
        mode: &Bound<'_, PyAny>,
    ) -> PyResult<u64> {
        let (py, rule, fill) = (mode.py(), rule(optimizer, mode)?, fill(uniform));
        let data_type = match dtype {
            "float16" => DataType::F16,
            "bfloat16" => DataType::Bf16,
            "float32" => DataType::F32,
            "float64" => DataType::F64,
            _ => {
                return Err(refuse(format!(
                    "a table holds floats of 16 to 64 bits, not {dtype}"
                )));
            }
        };
        self.with(|client| {
            typed!(of data_type, T => match shape {
                (Some(rows), width) => call(py, client.init_table::<T>(name, [rows, width], fill, rule)),
                (None, width) => call(py, client.init_keyed_table::<T>(name, width, fill, rule)),
            })
        })
    }

    fn delete_rows(&self, py: Python<'_>, name: &str, rows: Py<Memory>) -> PyResult<()> {
        let rows = ids(rows)?;
        self.with(|client| call(py, client.delete_rows(name, rows.slice())))
    }

    /// Fills `out`, of float64, with what these rows of a keyed table start as.
    #[staticmethod]
    fn first_rows(rows: Py<Memory>, uniform: Option<(f64, u64)>, out: Py<Memory>) -> PyResult<()> {
        let (rows, mut out) = (ids(rows)?, Buffer::output(numbers(out)?, &[])?);
        if out.memory().data_type != DataType::F64 {
            return Err(refuse("first rows are float64"));
        }
        let (rows, values) = (rows.slice::<u64>(), out.slice_mut::<f64>());
        let width = (values.len() / rows.len().max(1)).max(1);
        for (&id, row) in rows.iter().zip(values.chunks_exact_mut(width)) {
            fill(uniform).write_row(id, row);
        }
        out.write_back();
        Ok(())
    }

    /// Gives the round of each pull.
    fn push_pull(
        &self,
        py: Python<'_>,
        pushes: Vec<PushPart>,
        samples: Option<u64>,
        round: Option<u64>,
        pulls: Vec<PullPart>,
    ) -> PyResult<Vec<u64>> {
        let (mut outputs, mut wanted, mut inputs) = (Outputs::default(), Vec::new(), Vec::new());
        for (name, rows, out, since) in pulls {
            wanted.push((name, rows.map(ids).transpose()?, since));
            outputs.add(out)?;
        }
        for (name, rows, values, rate) in pushes {
            let values = values.map(|values| outputs.input(values)).transpose()?;
            inputs.push((name, rows.map(ids).transpose()?, values, rate));
        }
        let (mut pushes, mut pulls) = (Vec::new(), Vec::new());
        for (out, (name, rows, since)) in outputs.buffers.iter_mut().zip(&wanted) {
            pulls.push(typed!(out, T => match (rows, *since) {
                (Some(rows), _) => Pull::rows::<T>(name, rows.slice(), out.slice_mut()),
                (None, Some(round)) => Pull::changed_rows::<T>(name, out.slice_mut(), round),
                (None, None) => Pull::dense::<T>(name, out.slice_mut()),
            }));
        }
        for (name, rows, values, rate) in &inputs {
            let mut push = match (values, rows) {
                (None, _) => Push::empty(name),
                (Some(values), None) => typed!(values, T => Push::dense::<T>(name, values.slice())),
                (Some(values), Some(rows)) => {
                    typed!(values, T => Push::rows::<T>(name, rows.slice(), values.slice()))
                }
            };
            push = samples.into_iter().fold(push, Push::samples);
            push = rate.iter().copied().fold(push, Push::learning_rate);
            pushes.push(round.into_iter().fold(push, Push::round));
        }
        self.with(|client| call(py, client.push_pull(&pushes, &mut pulls)))?;
        let rounds = pulls.iter().map(Pull::round).collect();
        outputs.buffers.iter_mut().for_each(Buffer::write_back);
        Ok(rounds)
    }

    fn get(&self, py: Python<'_>, name: &str, buffer: &str, out: Py<Memory>) -> PyResult<()> {
        let mut out = Buffer::output(numbers(out)?, &[])?;
        self.with(|client| typed!(out, T => call(py, client.get_buffer::<T>(name, buffer, out.slice_mut()))))?;
        out.write_back();
        Ok(())
    }

    fn set(&self, py: Python<'_>, name: &str, buffer: &str, values: Py<Memory>) -> PyResult<()> {
        let values = Buffer::input(numbers(values)?, &[])?;
        self.with(
            |client| typed!(values, T => call(py, client.set::<T>(name, buffer, values.slice()))),
        )
    }

    /// The shape, the element type, and whether it is a keyed table.
    fn layout(&self, py: Python<'_>, name: &str) -> PyResult<(Vec<usize>, String, bool)> {
        let layout = self.with(|client| call(py, client.layout(name)))?;
        Ok((layout.shape, layout.precision.to_string(), layout.is_keyed))
    }

    #[allow(clippy::type_complexity, reason = "the fields of `Status`, for Python")]
    fn status(
        &self,
        py: Python<'_>,
        name: &str,
    ) -> PyResult<(u64, u64, usize, Vec<usize>, Vec<usize>, u64)> {
        let status = self.with(|client| call(py, client.status(name)))?;
        Ok((
            status.round,
            status.steps,
            status.pushes,
            status.waiting_for,
            status.dead,
            status.rows,
        ))
    }

    fn checkpoint(&self, py: Python<'_>) -> PyResult<()> {
        self.with(|client| call(py, client.checkpoint()))
    }

    fn end_step(&self, py: Python<'_>) -> PyResult<()> {
        self.with(|client| call(py, client.end_step()))
    }

    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        self.with(|client| call(py, client.leave()))
    }

    fn join(&self, py: Python<'_>) -> PyResult<()> {
        self.with(|client| call(py, client.join()))
    }

    /// Unless `whole`, the client may be inside a step.
    fn close(&self, py: Python<'_>, whole: bool) -> PyResult<()> {
        self.slot(|slot| match slot.take() {
            Some(client) if whole => call(py, client.close()),
            Some(client) => call(py, client.abandon()),
            None => Ok(()),
        })
    }
}
