//! Timing one collective at one size, and checking it before and after.

use super::buffer::Buffer;
use super::operation::Operation::{self, *};
use super::pattern::{Number, Pattern};
use super::usage_error;
use rallier::{Algorithm, Compression, DataType, Gang, ReduceOp, Result, bf16, f16};
use std::time::Instant;

/// The number of calls is doubled until they take this long, and then multiplied by five.
const TRIAL_SECONDS: f64 = 0.015;

#[derive(Clone, Copy)]
pub struct Case {
    pub operation: Operation,
    pub data_type: DataType,
    pub reduction: ReduceOp,
    pub bytes: usize,
    pub root: usize,
    pub shared: bool,
    pub algorithm: Option<Algorithm>,
    pub compression: Compression,
}

impl Case {
    pub fn reduction_name(&self) -> Option<String> {
        let name = || self.reduction.name().to_lowercase();
        self.operation.reduces().then(name)
    }
}

#[derive(Clone, Copy)]
pub struct Repeats {
    pub warmup: u32,
    pub timed: Option<u32>,
}

/// The same on every rank.
pub struct Measurement {
    /// Its size is rounded down to whole elements.
    pub case: Case,
    pub count: usize,
    pub calls: u32,
    /// The mean time of a call, on the slowest rank.
    pub seconds: f64,
    /// Over all ranks.
    pub wrong: u64,
}

impl Measurement {
    /// In GB/s, which are 10⁹ bytes.
    pub fn algbw(&self) -> f64 {
        self.case.bytes as f64 / self.seconds.max(1e-12) / 1e9
    }
}

pub async fn run(gang: &Gang, case: Case, repeats: Repeats) -> Result<Measurement> {
    macro_rules! by_type {
        ($($variant:ident: $type:ty),*) => {
            match case.data_type {
                $(DataType::$variant => Trial::<$type>::new(gang, case)?.run(repeats).await,)*
                other => Err(usage_error(format!("{other} cannot be timed"))),
            }
        };
    }
    by_type!(I8: i8, I16: i16, I32: i32, I64: i64, U8: u8, U16: u16, U32: u32, U64: u64,
             F16: f16, Bf16: bf16, F32: f32, F64: f64)
}

struct Trial<'a, T: Number> {
    gang: &'a Gang,
    case: Case,
    count: usize,
    input: Buffer<T>,
    /// Also the input of the collectives that work in place.
    output: Buffer<T>,
}

impl<'a, T: Number> Trial<'a, T> {
    fn new(gang: &'a Gang, mut case: Case) -> Result<Self> {
        let element_of_each_block = size_of::<T>() * case.operation.blocks(gang.size());
        let count = case.bytes / element_of_each_block;
        case.bytes = count * element_of_each_block;
        let (input, output) = case
            .operation
            .buffers(gang.size(), gang.rank() == case.root);
        let allocate = |blocks: usize| Buffer::zeroed(blocks * count, case.shared);
        Ok(Self {
            gang,
            case,
            count,
            input: allocate(input)?,
            output: allocate(output)?,
        })
    }

    async fn run(mut self, repeats: Repeats) -> Result<Measurement> {
        let mut wrong = [self.checked_call().await?];
        // Reduced in place over and over, anything but zero would drift to infinity.
        self.output.fill(T::from_f64(0.0));
        self.time(repeats.warmup).await?;
        let calls = match repeats.timed {
            Some(calls) => calls,
            None => self.calls_for_a_steady_time().await?,
        };
        let seconds = self.time(calls).await? / f64::from(calls);
        wrong[0] = wrong[0].max(self.checked_call().await?);
        self.gang.all_reduce(&mut wrong, ReduceOp::Sum).await?;
        Ok(Measurement {
            case: self.case,
            count: self.count,
            calls,
            seconds,
            wrong: wrong[0],
        })
    }

    async fn calls_for_a_steady_time(&mut self) -> Result<u32> {
        let mut calls = 1;
        while calls < 1 << 20 && self.time(calls).await? < TRIAL_SECONDS {
            calls *= 2;
        }
        Ok(5 * calls)
    }

    /// The seconds that the slowest rank takes for `calls` calls.
    async fn time(&mut self, calls: u32) -> Result<f64> {
        self.gang.barrier().await?;
        let start = Instant::now();
        for _ in 0..calls {
            self.call().await?;
        }
        let mut seconds = [start.elapsed().as_secs_f64()];
        self.gang.all_reduce(&mut seconds, ReduceOp::Max).await?;
        Ok(seconds[0])
    }

    async fn call(&mut self) -> Result<()> {
        let (gang, input) = (self.gang, &self.input[..]);
        let Case {
            reduction, root, ..
        } = self.case;
        macro_rules! finish {
            ($call:expr) => {
                match self.case.algorithm {
                    Some(algorithm) => $call.algorithm(algorithm).await,
                    None => $call.await,
                }
            };
        }
        macro_rules! writing {
            ($name:ident($($argument:expr),*)) => {
                finish!(match &mut self.output {
                    Buffer::Ordinary(output) => gang.$name(output, $($argument),*),
                    Buffer::Shared(output) => gang.shared().$name(output, $($argument),*),
                })
            };
        }
        match self.case.operation {
            AllReduce => writing!(all_reduce(reduction)),
            AllGather => writing!(all_gather(input)),
            ReduceScatter => writing!(reduce_scatter(input, reduction)),
            AllToAll => writing!(all_to_all(input)),
            Broadcast => writing!(broadcast(root)),
            Reduce => writing!(reduce(reduction, root)),
            Gather => writing!(gather(input, root)),
            Scatter => writing!(scatter(input, root)),
            Barrier => finish!(gang.barrier()),
            SendRecv => {
                let next = (gang.rank() + 1) % gang.size();
                let exchange = gang.send_recv(input, next, &mut self.output, previous(gang), 0);
                exchange.await.map(drop)
            }
        }
    }

    /// Makes one call on known inputs, and counts this rank's wrong elements.
    async fn checked_call(&mut self) -> Result<u64> {
        let (rank, ranks) = (self.gang.rank(), self.gang.size());
        let Case {
            operation,
            reduction,
            root,
            ..
        } = self.case;
        let own = match operation.reduces() {
            true => Pattern::operand(reduction, rank, ranks),
            false => Pattern::of_rank(rank),
        };
        own.fill(&mut self.input);
        match operation {
            AllReduce | Reduce | Broadcast => own.fill(&mut self.output),
            _ => Pattern::unwritten().fill(&mut self.output),
        }
        self.call().await?;
        if operation == Reduce && rank != root {
            return Ok(0);
        }
        let own_block = rank * self.count;
        let due = |block| match operation {
            AllReduce | Reduce => Pattern::reduced(reduction, ranks),
            ReduceScatter => Pattern::reduced(reduction, ranks).skip(own_block),
            AllGather | Gather => Pattern::of_rank(block),
            AllToAll => Pattern::of_rank(block).skip(own_block),
            Broadcast | Barrier => Pattern::of_rank(root),
            Scatter => Pattern::of_rank(root).skip(own_block),
            SendRecv => Pattern::of_rank(previous(self.gang)),
        };
        let is_rounded = operation.reduces()
            && matches!(reduction, ReduceOp::Sum | ReduceOp::Mean)
            && T::DATA_TYPE.is_float()
            && self.case.compression != Compression::None;
        let due = |block| {
            if is_rounded {
                due(block).compressed()
            } else {
                due(block)
            }
        };
        let blocks = self.output.chunks(self.count.max(1)).enumerate();
        Ok(blocks
            .map(|(block, found)| due(block).count_wrong(found) as u64)
            .sum())
    }
}

fn previous(gang: &Gang) -> usize {
    (gang.rank() + gang.size() - 1) % gang.size()
}
