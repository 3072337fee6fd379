//! Tensors whose bytes lie in other files. They are streamed, never loaded.

use super::proto::{self, Entry, Tensor, field};
use super::wire::MessageBuilder;
use super::{io_error, refuse};
use crate::Result;
use prost::bytes::Bytes;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

const EXTERNAL: i32 = 1;

/// Where a model's external data may lie.
#[derive(Clone)]
pub(super) struct Folder {
    path: PathBuf,
    /// The folder without links. If the model is a link, as in the Hugging Face cache, also the
    /// folder of its target.
    allowed: Vec<PathBuf>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Region {
    pub file: PathBuf,
    offset: u64,
    length: u64,
}

impl Folder {
    pub fn of(model: &Path) -> io::Result<Self> {
        let parent = |path: PathBuf| path.parent().unwrap_or(&path).to_owned();
        let path = parent(std::path::absolute(model)?).canonicalize()?;
        Ok(Self {
            allowed: vec![path.clone(), parent(model.canonicalize()?)],
            path,
        })
    }

    fn open(&self, location: &str) -> Result<(PathBuf, u64), String> {
        let outside = || "which is outside the model's folder".to_owned();
        let relative = Path::new(location);
        if !relative
            .components()
            .all(|c| matches!(c, Component::Normal(_) | Component::CurDir))
        {
            return Err(outside());
        }
        let unreadable = |error| format!("which cannot be read: {error}");
        let file = self
            .path
            .join(relative)
            .canonicalize()
            .map_err(unreadable)?;
        if !self.allowed.iter().any(|folder| file.starts_with(folder)) {
            return Err(outside());
        }
        let metadata = fs::metadata(&file).map_err(unreadable)?;
        if !metadata.is_file() {
            return Err("which is not a regular file".into());
        }
        Ok((file, metadata.len()))
    }
}

/// Where the bytes of `tensor` lie, if not in the model's own file.
pub(super) fn locate(tensor: &Bytes, folder: Option<&Folder>) -> Result<Option<Region>> {
    let tensor: Tensor = proto::decode(tensor)?;
    if tensor.data_location != EXTERNAL {
        return Ok(None);
    }
    let entry = |key| {
        tensor
            .external_data
            .iter()
            .rfind(|e| e.key == key)
            .map(|e| e.value.as_str())
    };
    let location = entry("location").unwrap_or_default();
    let bad = |problem: String| {
        refuse(format!(
            "the data of tensor {:?} is in {location:?}, {problem}",
            tensor.name
        ))
    };
    let number = |key| {
        let text = entry(key).unwrap_or("0");
        text.parse::<u64>()
            .map_err(|_| bad(format!("with the {key} {text:?}, which is not a count")))
    };

    let folder =
        folder.ok_or_else(|| bad("but the model has no folder; open it by path".into()))?;
    let (file, size) = folder.open(location).map_err(bad)?;
    let (offset, mut length) = (number("offset")?, number("length")?);
    if length == 0 {
        let element = proto::element_type(tensor.data_type);
        length = element.map_or(0, |element| element.bytes(tensor.elements()));
    }
    if offset.checked_add(length).is_none_or(|end| end > size) {
        return Err(bad(format!(
            "which is truncated: it has {size} bytes, and the tensor takes {length} from {offset} on"
        )));
    }
    Ok(Some(Region {
        file,
        offset,
        length,
    }))
}

/// One stage's file of external data. It exists only once a tensor needs it.
pub(super) struct DataFile<'a> {
    source: Option<&'a Folder>,
    name: String,
    path: PathBuf,
    offsets: HashMap<Region, u64>,
    end: u64,
}

impl<'a> DataFile<'a> {
    pub fn new(source: Option<&'a Folder>, folder: &Path, name: String) -> Self {
        Self {
            source,
            path: folder.join(&name),
            name,
            offsets: HashMap::new(),
            end: 0,
        }
    }

    /// If `tensor` is external, copies its bytes here and returns it with its new address.
    pub fn copy_tensor(&mut self, tensor: &Bytes) -> Result<Option<MessageBuilder>> {
        let Some(region) = locate(tensor, self.source)? else {
            return Ok(None);
        };
        let offset = match self.offsets.get(&region) {
            Some(&offset) => offset,
            None => self
                .append(&region)
                .map_err(|error| io_error("copy from", &region.file, error))?,
        };
        let mut moved = MessageBuilder::without(tensor, &[field::TENSOR_EXTERNAL_DATA])?;
        let address = [
            ("location", self.name.clone()),
            ("offset", offset.to_string()),
            ("length", region.length.to_string()),
        ];
        for (key, value) in address {
            let entry = proto::encode(&Entry {
                key: key.into(),
                value,
            });
            moved.push_field(field::TENSOR_EXTERNAL_DATA, entry);
        }
        self.offsets.insert(region, offset);
        Ok(Some(moved))
    }

    fn append(&mut self, region: &Region) -> io::Result<u64> {
        // Runtimes map large tensors into memory, which needs whole pages on every system.
        let alignment = if region.length >= 1 << 20 {
            1 << 16
        } else {
            64
        };
        let offset = self.end.next_multiple_of(alignment);
        let mut target = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&self.path)?;
        target.set_len(offset)?;
        target.seek(SeekFrom::Start(offset))?;
        let mut source = File::open(&region.file)?;
        source.seek(SeekFrom::Start(region.offset))?;
        if io::copy(&mut source.take(region.length), &mut target)? < region.length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.end = offset + region.length;
        Ok(offset)
    }
}
