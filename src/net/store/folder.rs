//! A store in a shared folder: one file for each key.

use super::{MAX_VALUE_BYTES, Store};
use crate::runtime::{at_limit, unblock};
use crate::sys::limits::Limit;
use crate::{Error, ErrorKind, Result};
use async_trait::async_trait;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Leaves room in a 255-byte file name for the prefix.
const MAX_ESCAPED_KEY_BYTES: usize = 200;

/// A [`Store`] in a folder that every rank can read and write, such as one on NFS.
///
/// `RALLIER_STORE=DIR` selects it. A value holds up to 1 MiB. A key holds up to 200 bytes, where
/// any byte but an ASCII letter, a digit, `-` or `_` counts as three.
#[derive(Clone, Debug)]
pub struct FolderStore {
    folder: PathBuf,
}

impl FolderStore {
    /// A store in `folder`, which is made when the first key is set.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
        }
    }

    /// Runs `action` on the folder and the file of `key`, off the caller's thread.
    async fn with_file<T: Send + 'static>(
        &self,
        key: &str,
        verb: &str,
        action: impl FnOnce(&Path, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (folder, file) = (self.folder.clone(), self.folder.join(file_name(key)?));
        let outcome = unblock(move || action(&folder, &file)).await;
        outcome.map_err(|error| {
            if let Some(limit) = Limit::of(&error) {
                return at_limit("store", limit);
            }
            let message = format!(
                "cannot {verb} {key:?} in {:?}: {error}; the store needs a folder that every \
                 rank can read and write",
                self.folder
            );
            Error::new(ErrorKind::Io, "store", message)
        })
    }
}

#[async_trait]
impl Store for FolderStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        if value.len() > MAX_VALUE_BYTES {
            return Err(too_long("value", value.len(), MAX_VALUE_BYTES));
        }
        let value = value.to_vec();
        self.with_file(key, "write", move |folder, file| {
            replace(folder, file, &value)
        })
        .await
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.with_file(key, "read", |folder, file| match read(folder, file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            outcome => outcome.map(Some),
        })
        .await
    }
}

fn too_long(what: &str, bytes: usize, limit: usize) -> Error {
    let message = format!("the {what} takes {bytes} bytes, but the limit is {limit}");
    Error::new(ErrorKind::InvalidArgument, "store", message)
}

/// Escapes `key`, so that no key can name a path or another key's file.
fn file_name(key: &str) -> Result<String> {
    let escape = |byte: u8| match byte {
        b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'-' | b'_' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let escaped: String = key.bytes().map(escape).collect();
    if escaped.len() > MAX_ESCAPED_KEY_BYTES {
        return Err(too_long("key", escaped.len(), MAX_ESCAPED_KEY_BYTES));
    }
    Ok(format!("rallier-v1-{escaped}"))
}

fn replace(folder: &Path, file: &Path, value: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // The umask decides who may read it, as for any file.
    let permissions = Permissions::from_mode(0o666);
    let mut draft = tempfile::Builder::new()
        .permissions(permissions)
        .tempfile_in(folder)?;
    draft.write_all(value)?;
    draft.as_file().sync_data()?;
    Ok(draft.persist(file).map(drop)?)
}

fn read(folder: &Path, file: &Path) -> io::Result<Vec<u8>> {
    // NFS remembers that a file was missing, until its folder is opened again.
    File::open(folder.join("."))?;
    let mut value = Vec::new();
    let limit = MAX_VALUE_BYTES as u64 + 1;
    File::open(file)?.take(limit).read_to_end(&mut value)?;
    if value.len() > MAX_VALUE_BYTES {
        return Err(io::Error::other("its file is longer than 1 MiB"));
    }
    Ok(value)
}
