//! `rallier split`.

use bytesize::ByteSize;
use rallier::pipeline::onnx::{Measurements, Model};
use rallier::pipeline::{Balance, SplitOptions};
use rallier::{Error, ErrorKind, Result};
use std::io::{self, Write};
use std::path::PathBuf;
use std::str::FromStr;

/// Split an ONNX model into pipeline stages
///
/// Writes stage0.onnx, stage1.onnx and so on, plan.json and plan.svg, and prints the plan. Cut
/// values keep their names, so the stages chain by name.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  rallier split model.onnx --stages 3 --out stages --dim sequence_length=512
  rallier split model.onnx --stages 2 --out stages --label /encoder/layer.3/=1
  rallier split model.onnx --stages 2 --out stages --measurements times.json --bandwidth 10Gbit/s")]
pub struct Split {
    /// The model. Its external data must lie in its folder
    #[arg(value_name = "MODEL.onnx")]
    model: PathBuf,

    /// How many stages to make
    #[arg(long, value_name = "N")]
    stages: usize,

    /// The folder to write into. An earlier split there is replaced
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Put the nodes whose names start with PREFIX in STAGE; the others follow their producers
    #[arg(long, value_name = "PREFIX=STAGE", value_parser = assignment::<usize>)]
    label: Vec<(String, usize)>,

    /// What to keep small in the heaviest stage, when there are no labels
    #[arg(long, value_enum, default_value = "compute", conflicts_with = "label")]
    balance: Load,

    /// The length that costs assume for a symbolic axis [default: 1 for a batch, else 128]
    #[arg(long, value_name = "NAME=LENGTH", value_parser = assignment::<u64>)]
    dim: Vec<(String, u64)>,

    /// Cut by the times and sizes in FILE, from `python -m rallier.pipeline measure`
    #[arg(long, value_name = "FILE", conflicts_with = "dim")]
    measurements: Option<PathBuf>,

    /// Count the time that values take over links of this speed, such as 10Gbit/s or 1.2GB/s
    #[arg(long, value_name = "RATE", value_parser = bytes_per_second)]
    bandwidth: Option<u64>,

    /// The speed of each stage, such as 1,2.5
    #[arg(long, value_name = "SPEED,...", value_delimiter = ',')]
    speeds: Vec<f64>,

    /// The most memory for a stage's weights and values, such as 8GiB; or one for each stage
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',')]
    memory: Vec<ByteSize>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Load {
    /// The estimated time of its nodes
    Compute,
    /// The bytes of its weights
    Parameters,
}

impl Split {
    pub fn run(self) -> Result<u8> {
        let mut options = SplitOptions::stages(self.stages).balance(match self.balance {
            Load::Compute => Balance::Compute,
            Load::Parameters => Balance::ParameterBytes,
        });
        options = options
            .speeds(self.speeds)
            .memory_limits(self.memory.iter().map(ByteSize::as_u64));
        if let Some(bandwidth) = self.bandwidth {
            options = options.bandwidth(bandwidth);
        }
        for (prefix, stage) in self.label {
            options = options.label(prefix, stage);
        }
        let mut model = Model::open(&self.model)?;
        for (name, length) in &self.dim {
            model = model.dim(name, *length)?;
        }
        if let Some(path) = &self.measurements {
            model = model.measured(Measurements::open(path)?);
        }
        let plan = model.split_into(&self.out, &options)?;
        match write!(io::stdout(), "{plan}") {
            // The files are the result, so a reader that has gone is no failure.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                let problem = format!("the stages are written, but not the table: {error}");
                Err(Error::new(ErrorKind::Io, "split", problem))
            }
            _ => Ok(0),
        }
    }
}

/// Names may hold an `=` themselves, so the last one counts.
fn assignment<T: FromStr>(text: &str) -> Result<(String, T), &'static str> {
    text.rsplit_once('=')
        .and_then(|(name, number)| Some((name.into(), number.parse().ok()?)))
        .ok_or("expected a name, `=` and a whole number")
}

/// Links are sold in bits, which a small `b` stands for, and measured in bytes.
fn bytes_per_second(text: &str) -> Result<u64, String> {
    let amount = text
        .strip_suffix("/s")
        .or(text.strip_suffix("ps"))
        .unwrap_or(text);
    let bits = ["bit", "b"]
        .iter()
        .find_map(|unit| amount.strip_suffix(unit));
    let size: ByteSize = bits.unwrap_or(amount).trim().parse()?;
    Ok(size.as_u64() / if bits.is_some() { 8 } else { 1 })
}
