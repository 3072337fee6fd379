//! Splits ONNX models.
//!
//! ```no_run
//! use rallier::pipeline::{SplitOptions, onnx::Model};
//!
//! let model = Model::open("model.onnx")?.dim("sequence_length", 512)?;
//! let plan = model.split_into("stages", &SplitOptions::stages(2))?;
//! print!("{plan}");
//! # rallier::Result::<()>::Ok(())
//! ```

mod body;
mod external;
mod fusion;
mod infer;
mod inline;
mod manifest;
mod measurements;
mod output;
mod proto;
mod visit;
mod wire;
mod write;

use super::split::split_tracing_nodes;
use super::{Graph, Plan, SplitOptions, invalid};
use crate::{Error, ErrorKind, Result};
use body::Body;
use external::Folder;
pub use measurements::Measurements;
use prost::bytes::Bytes;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};
use visit::{Kind, TensorVisitor};

/// Protobuf's limit. Larger models keep their weights as external data.
const MAX_FILE_BYTES: u64 = i32::MAX as u64;

/// An ONNX model that has been read and checked. Its external data stays on disk.
#[derive(Clone)]
pub struct Model {
    bytes: Bytes,
    body: Arc<Body>,
    folder: Option<Folder>,
    /// The files that it consists of.
    sources: HashSet<PathBuf>,
    /// The length that costs assume for each symbolic axis of the inputs.
    dims: BTreeMap<String, u64>,
    measurements: Option<Measurements>,
    /// Whether a caller can override an initializer that is listed as an input.
    has_overridable_defaults: bool,
}

impl Model {
    /// Reads the model at `path`. Its external data must lie inside its folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unreadable = |error| io_error("read", path, error);
        let named = |error: Error| refuse(format!("{path:?}: {}", error.message()));
        let metadata = fs::metadata(path).map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(named(refuse("it is not a regular file".into())));
        }
        check_size(metadata.len()).map_err(named)?;
        let bytes = fs::read(path).map_err(unreadable)?;
        let folder = Folder::of(path).map_err(unreadable)?;
        let mut model = Self::read(bytes.into(), Some(folder)).map_err(named)?;
        model
            .sources
            .insert(path.canonicalize().map_err(unreadable)?);
        Ok(model)
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        check_size(bytes.len() as u64)?;
        Self::read(bytes.into(), None)
    }

    fn read(mut bytes: Bytes, folder: Option<Folder>) -> Result<Self> {
        if bytes.starts_with(b"version https://git-lfs") {
            return Err(refuse(
                "it is a Git LFS pointer, not ONNX; run `git lfs pull`".into(),
            ));
        }
        let mut sources = HashSet::new();
        let note_source = |tensor: &Bytes| {
            sources.extend(external::locate(tensor, folder.as_ref())?.map(|region| region.file));
            Ok(None)
        };
        TensorVisitor::new(note_source).rewrite(Kind::Model, &bytes)?;

        let model: proto::Model = proto::decode(&bytes)?;
        let [graph] = &model.graph[..] else {
            return Err(malformed(format!(
                "it has {} graphs instead of one",
                model.graph.len()
            )));
        };
        if model.ir_version < 1 || (model.ir_version >= 3 && model.opset_import.is_empty()) {
            return Err(malformed("it lacks its IR version or its opset"));
        }
        let mut graph = graph.clone();
        if let Some(inlined) = inline::inline(&bytes, &model, &graph)? {
            TensorVisitor::new(|_: &Bytes| Ok(None)).rewrite(Kind::Model, &inlined)?;
            graph = proto::decode::<proto::Model>(&inlined)?.graph.remove(0);
            bytes = inlined;
        }
        let body = Body::decode(&graph)?;
        let dims = infer::input_dims(&body);
        Ok(Self {
            bytes,
            body: body.into(),
            folder,
            sources,
            dims,
            measurements: None,
            has_overridable_defaults: model.ir_version >= 4,
        })
    }

    /// Has costs assume `length` for the symbolic axis `name`. The stages still take any length.
    ///
    /// Otherwise they assume 1 for a batch axis, and 128 for any other.
    pub fn dim(mut self, name: &str, length: u64) -> Result<Self> {
        let Some(nominal) = self.dims.get_mut(name) else {
            let known: Vec<_> = self.dims.keys().collect();
            return Err(refuse(format!(
                "no input has the axis {name:?}; they have {known:?}"
            )));
        };
        if !(1..=i32::MAX as u64).contains(&length) {
            let most = i32::MAX;
            return Err(refuse(format!(
                "{name:?} was given {length}; 1 to {most} would work"
            )));
        }
        *nominal = length;
        Ok(self)
    }

    /// Has cuts go by `measurements` instead of estimates.
    pub fn measured(mut self, measurements: Measurements) -> Self {
        self.measurements = Some(measurements);
        self
    }

    /// The model's data flow, with its functions inlined, its costs, and as much of each value's type
    /// and shape as is certain.
    ///
    /// An unnamed node takes the name of its first output. Floating-point initializers of more
    /// than one element count as trainable.
    pub fn graph(&self) -> Result<Graph> {
        let mut graph = infer::graph(&self.body, &self.dims, self.has_overridable_defaults)?;
        fusion::mark_groups(&self.body, &mut graph)?;
        if let Some(measurements) = &self.measurements {
            measurements.apply(&mut graph)?;
        }
        Ok(graph)
    }

    /// Writes the whole model for a profiler, into a new folder in `folder`, and returns its path.
    ///
    /// Node `n` of [`graph`](Self::graph) has `#n#` before its name there, by which it can be found
    /// in the names that a runtime gives to fused nodes.
    pub fn write_numbered(&self, folder: impl AsRef<Path>) -> Result<PathBuf> {
        let scratch = tempfile::Builder::new()
            .prefix("numbered")
            .tempdir_in(&folder);
        let scratch = scratch.map_err(|error| io_error("write into", folder.as_ref(), error))?;
        let graph = write::numbered_graph(&self.body)?;
        let path = write::write_stage(self, &graph, 0, scratch.path())?;
        _ = scratch.keep();
        Ok(path)
    }

    /// Writes `stage0.onnx` and so on, `plan.json` and `plan.svg` into `folder`.
    ///
    /// They replace the files of an earlier split there, and keep their permissions. Any other
    /// file in the way is an error, and so is one that has changed since it was written.
    pub fn split_into(&self, folder: impl AsRef<Path>, options: &SplitOptions) -> Result<Plan> {
        let (split, nodes) = split_tracing_nodes(&self.graph()?, options)?;
        let assumed = self.measurements.is_none().then(|| self.dims.clone());
        let plan = Plan {
            dims: assumed.unwrap_or_default(),
            ..split.plan
        };
        output::write_split(folder.as_ref(), &plan, &self.sources, |scratch| {
            for (number, (stage, nodes)) in split.stages.iter().zip(&nodes).enumerate() {
                let graph = match split.stages.len() {
                    1 => self.body.bytes.clone(),
                    _ => write::stage_graph(&self.body, stage, nodes)?,
                };
                write::write_stage(self, &graph, number, scratch)?;
            }
            Ok(())
        })?;
        Ok(plan)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = self.body.operations.len();
        f.debug_struct("Model")
            .field("nodes", &nodes)
            .field("dims", &self.dims)
            .finish_non_exhaustive()
    }
}

fn check_size(bytes: u64) -> Result<()> {
    if bytes > MAX_FILE_BYTES {
        return Err(refuse(format!(
            "it has {bytes} bytes, but an ONNX file must stay below 2 GiB; larger models use external data"
        )));
    }
    Ok(())
}

fn refuse(problem: String) -> Error {
    invalid("onnx", problem)
}

fn malformed(detail: impl fmt::Display) -> Error {
    refuse(format!("it is truncated, or not an ONNX model ({detail})"))
}

fn io_error(action: &str, path: &Path, error: io::Error) -> Error {
    Error::new(
        ErrorKind::Io,
        "onnx",
        format!("cannot {action} {path:?}: {error}"),
    )
}
