//! The checkpoint file: one safetensors file of whole tensors, however many servers there are.
//!
//! Buffer B of weight W is the tensor `B/W`. The metadata holds the format's version, and each
//! weight's rule and round. The last tensor is a CRC-32 of every byte before it. Version 2 adds keyed
//! tables and more types, and reads version 1 as a case of itself.
//!
//! The `safetensors` crate wants every tensor in memory at once, so the header is made here.

use super::Precision;
use super::protocol::Saved;
use super::spec::{IDS, MAX_ELEMENTS, Spec};
use crate::{Error, ErrorKind, Result};
use serde_json::{Map, Value, json};
use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

const FILE_NAME: &str = "checkpoint.safetensors";
const MID_STEP_NAME: &str = "mid-step.safetensors";
const VERSION_KEY: &str = "rallier.params.version";
const WEIGHTS_KEY: &str = "rallier.params.weights";
const VERSION: &str = "2";

/// The limit of the safetensors format.
pub(super) const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Each buffer, by its weight's place in `weights`, in the order of the file.
pub(super) fn tensors(weights: &[Saved]) -> Vec<(usize, &str)> {
    let mut tensors = Vec::new();
    for (id, saved) in weights.iter().enumerate() {
        tensors.extend(saved.is_keyed(IDS).then_some((id, IDS)));
    }
    // The wider types go first, so that every tensor is aligned.
    for precision in [Precision::I64, Precision::F64, Precision::F32] {
        for (id, saved) in weights.iter().enumerate() {
            if saved.spec.precision.master() == precision {
                tensors.extend(saved.buffers.iter().map(|buffer| (id, buffer.as_str())));
            }
        }
    }
    tensors
}

/// The header's entries for the tensors, and the length of their data.
fn layout(weights: &[Saved]) -> (Map<String, Value>, u64) {
    let (mut entries, mut end) = (Map::new(), 0u64);
    let mut append = |name: String, dtype: Value, shape: &[usize], bytes: usize| {
        let offsets = [end, end.saturating_add(bytes as u64)];
        entries.insert(
            name,
            json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}),
        );
        end = offsets[1];
    };
    for (id, buffer) in tensors(weights) {
        let saved = &weights[id];
        let dtype = match buffer {
            IDS if saved.is_keyed(buffer) => json!("U64"),
            _ => json!(saved.precision(buffer)),
        };
        let name = format!("{buffer}/{}", saved.spec.name);
        append(name, dtype, &saved.shape(buffer), saved.bytes(buffer));
    }
    append("checksum".into(), json!("U8"), &[4], 4);
    (entries, end)
}

/// The header of a checkpoint of `weights`, padded so that the tensors are aligned.
fn header(weights: &[Saved]) -> Vec<u8> {
    let (mut entries, _) = layout(weights);
    let metadata = json!({VERSION_KEY: VERSION, WEIGHTS_KEY: json!(weights).to_string()});
    entries.insert("__metadata__".into(), metadata);
    let mut header = Value::Object(entries).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    header
}

/// At least what a weight ever adds to the header.
pub(super) fn header_bytes(spec: &Spec, buffers: &[String]) -> u64 {
    const DIGITS: usize = u64::MAX.ilog10() as usize + 1;
    let saved = Saved {
        spec: spec.clone(),
        round: u64::MAX,
        steps: u64::MAX,
        buffers: buffers.into(),
        rows: spec.keyed.map_or(0, |_| most_rows(spec)),
    };
    let saved = [saved];
    // Each tensor has two offsets.
    (header(&saved).len() + 2 * DIGITS * tensors(&saved).len()) as u64
}

fn most_rows(spec: &Spec) -> u64 {
    (MAX_ELEMENTS / spec.width()) as u64
}

/// A folder of checkpoints, which one job at a time may use.
pub(super) struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        let handle = fs::create_dir_all(path).and_then(|()| File::open(path));
        let handle = handle.map_err(|error| io_error("open", path, error))?;
        // Some network file systems have no locks. They still serve a single job.
        if let Err(TryLockError::WouldBlock) = handle.try_lock() {
            let message = format!("{} is in use by another job", path.display());
            return Err(Error::new(ErrorKind::Config, "checkpoint", message));
        }
        let folder = Self {
            path: path.into(),
            _lock: handle,
        };
        // A folder that cannot be written is refused now, and not after all the training.
        folder.create_partial(&follow_link(folder.file(false))?)?;
        Ok(folder)
    }

    /// A file that is deleted unless it takes the place of `target`, whose permissions it has.
    fn create_partial(&self, target: &Path) -> Result<NamedTempFile> {
        // The name is fixed, so that what a killed server left behind does not pile up.
        let place = target.parent().unwrap_or(&self.path);
        let name = match target.file_name() {
            Some(name) if name != MID_STEP_NAME => name,
            _ => FILE_NAME.as_ref(),
        };
        let name = [name, ".partial".as_ref()].join(OsStr::new(""));
        let _ = fs::remove_file(place.join(&name));
        let kept = fs::metadata(target).or_else(|_| fs::metadata(self.file(false)));
        let kept = kept.ok().map(|metadata| metadata.permissions());
        let create = || {
            let file = tempfile::Builder::new()
                .prefix(&name)
                .rand_bytes(0)
                .permissions(kept.clone().unwrap_or(Permissions::from_mode(0o666)))
                .tempfile_in(place)?;
            // The umask may have taken some away.
            kept.map_or(Ok(()), |kept| file.as_file().set_permissions(kept))?;
            io::Result::Ok(file)
        };
        create().map_err(|error| io_error("write", target, error))
    }

    /// A state from inside a step has a file of its own, which no job resumes from.
    pub fn file(&self, mid_step: bool) -> PathBuf {
        self.path
            .join(if mid_step { MID_STEP_NAME } else { FILE_NAME })
    }

    /// The file of a partial step, if it was written after the last checkpoint.
    pub fn newer_mid_step(&self) -> Option<PathBuf> {
        let written = |mid_step| fs::metadata(self.file(mid_step)).ok()?.modified().ok();
        (written(true) > written(false)).then(|| self.file(true))
    }

    /// The last checkpoint, if there is one.
    pub fn read(&self) -> Result<Option<Reader<BufReader<File>>>> {
        let path = self.file(false);
        match File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file))) {
            Ok((len, file)) => Reader::new(BufReader::new(file), len, path).map(Some),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(io_error("read", &path, error)),
        }
    }

    /// Starts a checkpoint. The last one stays as it is until [`Writer::finish`].
    pub fn write(&self, weights: &[Saved], mid_step: bool) -> Result<Writer> {
        let (target, header) = (follow_link(self.file(mid_step))?, header(weights));
        if header.len() as u64 > MAX_HEADER_BYTES {
            let why = format!("the names and rules take over {MAX_HEADER_BYTES} bytes");
            return Err(io_error("write", &target, why));
        }
        let mut writer = Writer {
            file: BufWriter::new(self.create_partial(&target)?),
            target,
            checksum: crc32fast::Hasher::new(),
        };
        writer.write(&(header.len() as u64).to_le_bytes())?;
        writer.write(&header)?;
        Ok(writer)
    }
}

/// A checkpoint replaces the file that a link leads to, and not the link.
fn follow_link(path: PathBuf) -> Result<PathBuf> {
    match path.is_symlink() {
        true => fs::canonicalize(&path).map_err(|error| io_error("follow the link", &path, error)),
        false => Ok(path),
    }
}

pub(super) struct Writer {
    target: PathBuf,
    file: BufWriter<NamedTempFile>,
    checksum: crc32fast::Hasher,
}

impl Writer {
    /// Takes the bytes of the [`tensors`], in order. They are whole elements of `buffer`.
    pub fn write_tensor(&mut self, weight: &Saved, buffer: &str, bytes: &[u8]) -> Result<()> {
        if weight.precision(buffer).check_finite(bytes).is_err() {
            let message = format!(
                "training has diverged: the buffer {buffer:?} of {:?} is not finite, so {} is left as it was",
                weight.spec.name,
                self.target.display()
            );
            return Err(Error::new(ErrorKind::Checkpoint, "checkpoint", message));
        }
        self.write(bytes)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.checksum.update(bytes);
        let written = self.file.write_all(bytes);
        written.map_err(|error| io_error("write", &self.target, error))
    }

    pub fn finish(mut self) -> Result<()> {
        self.write(&self.checksum.clone().finalize().to_le_bytes())?;
        let replace = || {
            let file = self.file.into_inner()?;
            file.as_file().sync_all()?;
            file.persist(&self.target)?;
            File::open(self.target.with_file_name("."))?.sync_all()
        };
        replace().map_err(|error| io_error("write", &self.target, error))
    }
}

pub(super) struct Reader<R> {
    pub weights: Vec<Saved>,
    path: PathBuf,
    source: R,
    checksum: crc32fast::Hasher,
}

impl<R: Read> Reader<R> {
    /// Reads the header of a file of `len` bytes, and checks that they agree.
    pub fn new(source: R, len: u64, path: PathBuf) -> Result<Self> {
        let (weights, checksum) = Default::default();
        let mut reader = Self {
            weights,
            path,
            source,
            checksum,
        };
        let mut header_len = [0; 8];
        reader.read(&mut header_len)?;
        let header_len = u64::from_le_bytes(header_len);
        if header_len > MAX_HEADER_BYTES.min(len) {
            return Err(reader.damaged(format!("its header claims {header_len} bytes")));
        }
        let mut header = vec![0; header_len as usize];
        reader.read(&mut header)?;
        let mut entries: Map<_, _> =
            serde_json::from_slice(&header).map_err(|e| reader.damaged(e))?;
        reader.weights = reader.describe(&entries.remove("__metadata__").unwrap_or_default())?;
        let (expected, data_len) = layout(&reader.weights);
        let expected_len = data_len.saturating_add(8 + header_len);
        if entries != expected {
            return Err(reader.damaged("its tensors are not those that its metadata lists"));
        } else if len != expected_len {
            return Err(reader.damaged(format!("it has {len} bytes, not {expected_len}")));
        }
        Ok(reader)
    }

    fn describe(&self, metadata: &Value) -> Result<Vec<Saved>> {
        match metadata[VERSION_KEY].as_str() {
            Some("1" | VERSION) => {}
            Some(other) => {
                let why =
                    format!("its format is {other:?}, and this release reads up to {VERSION:?}");
                return Err(self.refuse(why));
            }
            None => return Err(self.damaged("it has no format version")),
        }
        let listed = metadata[WEIGHTS_KEY].as_str().unwrap_or_default();
        let weights: Vec<Saved> = serde_json::from_str(listed).map_err(|e| self.damaged(e))?;
        let checked = weights.iter().try_for_each(|saved| saved.spec.check());
        checked.map_err(|why| self.damaged(why))?;
        if let Some(saved) = weights.iter().find(|w| w.rows > most_rows(&w.spec)) {
            return Err(self.damaged(format!("a table claims {} rows", saved.rows)));
        }
        Ok(weights)
    }

    /// Gives the bytes of the [`tensors`], in order. Trust none before [`Self::finish`].
    pub fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.source
            .read_exact(bytes)
            .map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => self.damaged("it ends early"),
                _ => io_error("read", &self.path, error),
            })?;
        self.checksum.update(bytes);
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        let (computed, mut stored) = (self.checksum.clone().finalize(), [0; 4]);
        self.read(&mut stored)?;
        match u32::from_le_bytes(stored) == computed {
            true => Ok(()),
            false => Err(self.damaged("its checksum does not match")),
        }
    }

    fn damaged(&self, why: impl Display) -> Error {
        self.refuse(format!("it is damaged: {why}"))
    }

    pub fn refuse(&self, why: impl Display) -> Error {
        let message = format!("cannot resume from {}: {why}", self.path.display());
        Error::new(ErrorKind::Checkpoint, "checkpoint", message)
    }
}

fn io_error(verb: &str, path: &Path, error: impl Display) -> Error {
    let message = format!("cannot {verb} {}: {error}", path.display());
    Error::new(ErrorKind::Io, "checkpoint", message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_weight_adds_more_to_the_header_than_was_counted() {
        let saved = |index: usize| Saved {
            spec: Spec {
                name: format!("\"\u{1}{index}"),
                precision: Precision::F64,
                shape: vec![1 << 44],
                is_table: false,
                rule: crate::params::Sgd::new(0.1).into(),
                keyed: None,
            },
            round: u64::MAX,
            steps: u64::MAX,
            buffers: vec!["weight".into(), "learning_rate".into()],
            rows: 0,
        };
        for count in [1, 100] {
            let weights = Vec::from_iter((0..count).map(saved));
            let counted = weights.iter().map(|w| header_bytes(&w.spec, &w.buffers));
            assert!(header(&weights).len() as u64 <= counted.sum());
        }
    }
}
