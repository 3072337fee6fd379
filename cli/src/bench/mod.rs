//! `rallier bench`.

mod buffer;
mod measure;
mod operation;
pub mod parse;
mod pattern;
mod plot;
mod report;

use measure::{Case, Repeats};
use operation::Operation;
use rallier::{
    Algorithm, Builder, Compression, DataType, Error, ErrorKind, Gang, GangOptions, ReduceOp,
    Result,
};
use report::Report;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

const MOST_SIZES: usize = 10_000;

/// Time collectives over a range of sizes, and check their results
///
/// Under a launcher, this process is one rank. Otherwise it starts the ranks itself. The status
/// is 1 if any element was wrong.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  rallier bench -n 4 -b 8 -e 128M -f 2\n  \
                        srun -N 2 rallier bench --op all_gather -d bf16 --json")]
pub struct Bench {
    /// How many ranks to start [default: 2, or the launcher's]
    #[arg(short = 'n', long, value_name = "N")]
    ranks: Option<usize>,

    /// The smallest size in bytes; K, M and G are powers of 1024 [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = parse::size)]
    minbytes: Option<usize>,

    /// The largest size in bytes [default: 32M, or the smallest if that is more]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = parse::size)]
    maxbytes: Option<usize>,

    /// Multiply the size by this at each step
    #[arg(short = 'f', long, value_name = "FACTOR", default_value_t = 2,
          value_parser = clap::value_parser!(u32).range(2..))]
    stepfactor: u32,

    /// Add this to the size at each step, instead
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = parse::size,
          conflicts_with = "stepfactor")]
    stepbytes: Option<usize>,

    /// The collectives, with commas between them, or "all"
    #[arg(long, value_name = "NAMES", default_value = "all_reduce", long_help = Operation::help())]
    op: String,

    /// The element types: i8 to i64, u8 to u64, f16, bf16, f32, f64, or "all"
    #[arg(
        short = 'd',
        long,
        alias = "type",
        value_name = "NAMES",
        default_value = "f32"
    )]
    datatype: String,

    /// The reductions: sum, mean, product, min, max, bitand, bitor, bitxor, or "all"
    #[arg(
        short = 'o',
        long,
        alias = "reduce",
        value_name = "NAMES",
        default_value = "sum"
    )]
    redop: String,

    /// The root of broadcast, reduce, gather and scatter
    #[arg(short = 'r', long, value_name = "RANK", default_value_t = 0)]
    root: usize,

    /// Time these algorithms, or "all", instead of the one that the cost model picks
    #[arg(short = 'a', long, value_name = "NAMES")]
    algorithm: Option<String>,

    /// The backends that may be used, as in RALLIER_BACKEND
    #[arg(long, value_name = "NAMES")]
    backend: Option<String>,

    /// Use shared buffers, which the ranks of a host need not copy
    #[arg(long)]
    shared: bool,

    /// Shrink floating-point sums and means between hosts: bf16 or int8
    #[arg(long, value_name = "NAME", default_value = "none")]
    compression: Compression,

    /// Timed calls at each size [default: as many as take about 0.1 s]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    iters: Option<u32>,

    /// Untimed calls before them
    #[arg(
        short = 'w',
        long,
        alias = "warmup_iters",
        value_name = "N",
        default_value_t = 2
    )]
    warmup: u32,

    /// Print one JSON document instead of the table
    #[arg(long)]
    json: bool,

    /// Also draw time and bandwidth against size
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

impl Bench {
    pub fn run(self, again: &[OsString]) -> Result<u8> {
        let cases = self.cases()?;
        // A shell in a Slurm step of one task counts as a rank, but may start ranks of its own.
        if rallier::Launch::is_rank()? {
            let gang = rallier::block_on(self.builder().build())?;
            if gang.size() > 1 || self.ranks.is_none_or(|ranks| ranks == 1) {
                return rallier::block_on(self.run_as_rank(gang, cases));
            }
        }
        // What every rank would refuse is refused here, once.
        let ranks = self.ranks.unwrap_or(2);
        self.check_root(ranks)?;
        self.check_plot()?;
        rallier::block_on(self.builder().size(1).build())?;
        let outcome = rallier::Launch::new(ranks).run(|_| crate::command_from(again))?;
        Ok(outcome.code())
    }

    async fn run_as_rank(&self, gang: Gang, cases: Vec<Case>) -> Result<u8> {
        let (size, reports) = (gang.size(), gang.rank() == 0);
        if let Some(ranks) = self.ranks.filter(|&ranks| ranks != size) {
            return Err(usage_error(format!(
                "-n is {ranks}, but the launcher started {size}: leave -n out"
            )));
        }
        self.check_root(size)?;
        if reports {
            self.check_plot()?;
        }
        let mut report = Report::new(&gang, reports && !self.json);
        let repeats = Repeats {
            warmup: self.warmup,
            timed: self.iters,
        };
        for case in cases {
            report.add(&gang, measure::run(&gang, case, repeats).await?);
        }
        gang.close().await?;
        // Only rank 0 fails, or a launcher might end it before it has reported.
        if !reports {
            return Ok(0);
        }
        match self.json {
            true => report.print_json(),
            false => report.print_summary(),
        }
        if let Some(file) = &self.plot {
            let svg = plot::svg(&report).map_err(|error| plot_error(file, error))?;
            std::fs::write(file, svg).map_err(|error| plot_error(file, error))?;
        }
        Ok(u8::from(report.wrong() > 0))
    }

    fn builder(&self) -> Builder {
        let builder = Gang::builder().options(GangOptions::new().compression(self.compression));
        self.backend.iter().fold(builder, Builder::backend)
    }

    /// Finds a wrong path before the measurements, and not after them.
    fn check_plot(&self) -> Result<()> {
        let Some(file) = &self.plot else {
            return Ok(());
        };
        if !file
            .extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("svg"))
        {
            return Err(usage_error(format!(
                "--plot is {file:?}, but must end in .svg"
            )));
        }
        let folder = file.with_file_name(".");
        folder
            .metadata()
            .map(drop)
            .map_err(|error| plot_error(file, error))
    }

    fn check_root(&self, ranks: usize) -> Result<()> {
        if (1..=self.root).contains(&ranks) {
            let (root, last) = (self.root, ranks - 1);
            return Err(usage_error(format!(
                "--root is {root}, but must be from 0 to {last}"
            )));
        }
        Ok(())
    }

    fn sizes(&self) -> Result<Vec<usize>> {
        let first = self
            .minbytes
            .unwrap_or(self.maxbytes.map_or(8, |last| last.min(8)));
        let last = self.maxbytes.unwrap_or(first.max(32 << 20));
        if first > last {
            return Err(usage_error(format!(
                "-b is {first}, but must be at most -e, {last}"
            )));
        }
        let next = |&size: &usize| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => Some(size.checked_mul(self.stepfactor as usize)?.max(1)),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<_> = sizes.take(MOST_SIZES + 1).collect();
        if sizes.len() > MOST_SIZES {
            return Err(usage_error(format!(
                "that is over {MOST_SIZES} sizes: give a larger -i"
            )));
        }
        Ok(sizes)
    }

    fn cases(&self) -> Result<Vec<Case>> {
        let sizes = self.sizes()?;
        let operations = parse::names("--op", &self.op, Operation::ALL)?;
        let types = parse::names("--datatype", &self.datatype, DataType::ALL)?;
        let reductions = parse::names("--redop", &self.redop, ReduceOp::ALL)?;
        let mut cases = Vec::new();
        for (operation, algorithm) in self.with_algorithms(&operations)? {
            let case = |data_type, reduction, bytes| Case {
                operation,
                data_type,
                reduction,
                bytes,
                root: self.root,
                shared: self.shared,
                algorithm,
                compression: self.compression,
            };
            if operation == Operation::Barrier {
                cases.push(case(DataType::U8, ReduceOp::Sum, 0));
                continue;
            }
            let reductions = if operation.reduces() {
                &reductions[..]
            } else {
                &[ReduceOp::Sum]
            };
            let before = cases.len();
            for &data_type in &types {
                for &reduction in reductions.iter().filter(|&&op| applies(op, data_type)) {
                    cases.extend(sizes.iter().map(|&bytes| case(data_type, reduction, bytes)));
                }
            }
            if cases.len() == before {
                return Err(usage_error(format!(
                    "{} needs an integer type, such as -d i32, not {}",
                    self.redop, self.datatype
                )));
            }
        }
        Ok(cases)
    }

    /// Pairs each operation with those of the chosen algorithms that can run it.
    fn with_algorithms(
        &self,
        operations: &[Operation],
    ) -> Result<Vec<(Operation, Option<Algorithm>)>> {
        let Some(names) = &self.algorithm else {
            return Ok(operations
                .iter()
                .map(|&operation| (operation, None))
                .collect());
        };
        let fits = |algorithm: &Algorithm, op: &Operation| op.algorithms().contains(algorithm);
        let mut possible = Algorithm::ALL.to_vec();
        possible.retain(|algorithm| operations.iter().any(|op| fits(algorithm, op)));
        if possible.is_empty() {
            return Err(usage_error(
                "send_recv has no algorithms: leave --algorithm out",
            ));
        }
        let chosen = parse::names(&format!("--algorithm for {}", self.op), names, &possible)?;
        let pairs = operations.iter().flat_map(|operation| {
            let fitting = chosen.iter().filter(|algorithm| fits(algorithm, operation));
            fitting.map(|&algorithm| (*operation, Some(algorithm)))
        });
        Ok(pairs.collect())
    }
}

fn usage_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, "bench", message)
}

fn plot_error(file: &Path, error: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Io,
        "bench",
        format!("cannot plot to {file:?}: {error}"),
    )
}

fn applies(reduction: ReduceOp, data_type: DataType) -> bool {
    let bitwise = matches!(
        reduction,
        ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor
    );
    !(bitwise && data_type.is_float())
}
