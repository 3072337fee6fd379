//! The secret that a job's ranks share, and the key made from it.

use super::Encryption;
use crate::sys::random::random_text;
use crate::{Error, ErrorKind, Result};
use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};
use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const MAX_FILE_BYTES: u64 = 64 << 10;

/// What connections prove, and how they are protected after that. Not `Debug`, so that it cannot reach a log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Key {
    bytes: [u8; 32],
    pub encryption: Encryption,
}

impl Key {
    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut block = [0; 64];
        block[..32].copy_from_slice(&self.bytes);
        parts
            .iter()
            .fold(Hmac::new(&block.into()), Mac::chain_update)
    }

    pub fn sign(&self, parts: &[&[u8]]) -> [u8; 32] {
        self.mac(parts).finalize().into_bytes().into()
    }

    pub fn verifies(&self, parts: &[&[u8]], proof: &[u8]) -> bool {
        self.mac(parts).verify_slice(proof).is_ok()
    }
}

pub(crate) struct Secret {
    pub key: Key,
    /// The file that it came from, unless the user gave it.
    pub file: Option<PathBuf>,
}

impl Secret {
    /// The `given` secret, or else the user's own, which is made on first use.
    pub fn load(given: Option<&str>) -> Result<Self> {
        let key = |bytes: &[u8]| Key {
            bytes: Sha256::digest(bytes).into(),
            encryption: Encryption::default(),
        };
        if let Some(given) = given {
            return Ok(Self {
                key: key(given.trim().as_bytes()),
                file: None,
            });
        }
        // Containers often have no home that can be written.
        let home = std::env::home_dir().map(|home| home.join(".config/rallier"));
        let spare = std::env::temp_dir().join(format!("rallier-{}", user()));
        let mut problems = String::new();
        for folder in home.into_iter().chain([spare]) {
            let file = folder.join("secret");
            match read_or_make(&folder, &file) {
                Ok(bytes) => {
                    return Ok(Self {
                        key: key(&bytes),
                        file: Some(file),
                    });
                }
                Err(error) => problems += &format!("{}: {error}; ", file.display()),
            }
            if file.exists() {
                break;
            }
        }
        let message = format!("{problems}mend that, or set RALLIER_SECRET");
        Err(Error::new(ErrorKind::Config, "rendezvous", message))
    }

    pub fn with_encryption(mut self, encryption: Encryption) -> Self {
        self.key.encryption = encryption;
        self
    }

    /// What to do when a peer holds another.
    pub fn advice(&self) -> String {
        let remedy = "set RALLIER_SECRET to the same value on every rank";
        match &self.file {
            Some(file) => format!("{remedy}, or copy {} to every host", file.display()),
            None => remedy.into(),
        }
    }
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn read_or_make(folder: &Path, file: &Path) -> io::Result<Vec<u8>> {
    if !file.exists() {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(draft, "{}", random_text()?)?;
        draft.as_file().sync_all()?;
        // Ranks race to make it, and the first one's stays.
        let kept = draft.persist_noclobber(file);
        if !file.exists() {
            kept?;
        }
    }
    read(file)
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let refuse = |problem: &str| Err(io::Error::other(problem));
    // Opening a named pipe would otherwise wait.
    let open = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(file)?;
    let metadata = open.metadata()?;
    // In a shared temporary folder, another user could plant a link to some file of ours.
    let is_planted = ![0, user()].contains(&file.symlink_metadata()?.uid());
    if !metadata.is_file() {
        return refuse("it must be a plain file");
    } else if is_planted || metadata.uid() != user() || metadata.mode() & 0o077 != 0 {
        return refuse("it must belong to this user alone (chmod 600)");
    } else if metadata.len() > MAX_FILE_BYTES {
        return refuse("it must hold at most 64 KiB");
    }
    let mut bytes = Vec::new();
    open.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    match bytes.trim_ascii() {
        [] => refuse("it is empty"),
        secret => Ok(secret.into()),
    }
}
