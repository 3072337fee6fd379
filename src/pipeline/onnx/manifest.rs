//! The field `files` of `plan.json`: what a split wrote, so that it is told from a user's files.

use crate::pipeline::Plan;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

pub(super) const PLAN: &str = "plan.json";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    files: BTreeMap<String, Checksum>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Checksum {
    bytes: u64,
    crc32: u32,
}

impl Manifest {
    /// Writes `plan.json` into `folder`, with a record of every file there.
    pub fn write(folder: &Path, plan: &Plan) -> io::Result<Self> {
        let mut manifest = Self::default();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let checksum = Checksum::of(File::open(entry.path())?)?;
            manifest.files.insert(name, checksum);
        }
        let own = Checksum::of_plan(plan.to_json().as_bytes())?;
        manifest.files.insert(PLAN.into(), own);
        fs::write(folder.join(PLAN), plan.to_json_with(&manifest))?;
        Ok(manifest)
    }

    /// The record in the plan at `path`. It is empty if that is no plan, or has none.
    pub fn read(path: &Path) -> Self {
        let text = path.is_file().then(|| fs::read(path).ok()).flatten();
        let manifest = text.and_then(|text| serde_json::from_slice(&text).ok());
        let mut manifest: Self = manifest.unwrap_or_default();
        // A plan from elsewhere must not have files outside its folder deleted.
        let is_plain = |name: &String| Path::new(name).file_name() == Some(name.as_ref());
        manifest.files.retain(|name, _| is_plain(name));
        manifest
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.files.keys()
    }

    pub fn lists(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// Whether the file `name` in `folder` is still the one that was recorded.
    pub fn matches(&self, folder: &Path, name: &str) -> io::Result<bool> {
        let path = folder.join(name);
        let is_file = path.symlink_metadata().is_ok_and(|found| found.is_file());
        let Some(recorded) = self.files.get(name).filter(|_| is_file) else {
            return Ok(false);
        };
        let found = match name {
            PLAN => Checksum::of_plan(&fs::read(path)?)?,
            _ => Checksum::of(File::open(path)?)?,
        };
        Ok(found == *recorded)
    }
}

impl Checksum {
    fn of(content: impl Read) -> io::Result<Self> {
        let mut reader = BufReader::with_capacity(1 << 20, content);
        let (mut bytes, mut hasher) = (0, crc32fast::Hasher::new());
        while let chunk @ [_, ..] = reader.fill_buf()? {
            let length = chunk.len();
            hasher.update(chunk);
            bytes += length as u64;
            reader.consume(length);
        }
        let crc32 = hasher.finalize();
        Ok(Self { bytes, crc32 })
    }

    /// A plan cannot hold its own checksum, so this is of its other fields, in compact form.
    fn of_plan(text: &[u8]) -> io::Result<Self> {
        let mut fields: BTreeMap<String, Value> = serde_json::from_slice(text)?;
        fields.remove("files");
        fields.values_mut().for_each(Value::sort_all_objects);
        Self::of(&serde_json::to_vec(&fields)?[..])
    }
}
