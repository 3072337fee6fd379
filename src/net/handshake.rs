//! Both ends prove the job's key before anything else is parsed.
//!
//! 1. The dialler sends the magic bytes and a challenge.
//! 2. The listener sends the magic bytes, its identity and a challenge.
//! 3. The dialler sends its protocol version, its rank and a proof over all of the above.
//! 4. If that holds, the listener sends its version and its own proof; otherwise zeros.
//!
//! These bytes never change, so that any two versions can tell each other apart.

use super::{Connection, DialError, Key};
use crate::sys::random::{Token, random};
use std::io;

/// The version of everything that follows the handshake: frames, fingerprints and schedules.
pub(crate) const PROTOCOL: u32 = 2;
const MAGIC: [u8; 8] = *b"RALLIER\n";

/// What a dialler says about itself.
#[derive(Clone, Copy)]
pub(crate) struct Credentials {
    pub key: Key,
    pub rank: u32,
    pub version: u32,
}

/// A dialler that has proved the key.
pub(crate) struct Inbound {
    pub connection: Connection,
    pub rank: usize,
    pub version: u32,
}

/// The dialler's side. `expected` is the listener's identity, where that is known.
pub(super) async fn introduce(
    connection: &Connection,
    credentials: Credentials,
    expected: Option<Token>,
) -> Result<(), DialError> {
    let Credentials { key, rank, version } = credentials;
    let ours = random()?;
    connection.write(&[&MAGIC[..], &ours].concat()).await?;
    if connection.read().await? != MAGIC {
        return Err(DialError::Stranger);
    }
    let (identity, theirs): (Token, Token) = (connection.read().await?, connection.read().await?);
    if expected.is_some_and(|expected| expected != identity) {
        return Err(DialError::Stranger);
    }
    let claim = [version.to_le_bytes(), rank.to_le_bytes()].concat();
    let proof = key.sign(&[b"dial", &identity, &ours, &theirs, &claim]);
    connection.write(&[&claim[..], &proof].concat()).await?;
    let answer: [u8; 36] = connection.read().await?;
    let (their_version, proof) = answer.split_at(4);
    if !key.verifies(&[b"take", &identity, &ours, &theirs, their_version], proof) {
        return Err(DialError::Secret);
    }
    match u32::from_le_bytes([answer[0], answer[1], answer[2], answer[3]]) {
        same if same == version => Ok(()),
        other => Err(DialError::Version(other)),
    }
}

/// Whether the first bytes are a dialler's.
pub(super) async fn is_dialler(connection: &Connection) -> bool {
    connection.read().await.is_ok_and(|bytes| bytes == MAGIC)
}

/// The listener's side, after [`is_dialler`]. A wrong proof is `PermissionDenied`.
pub(super) async fn challenge(
    connection: Connection,
    key: Key,
    identity: Token,
) -> io::Result<Inbound> {
    let (theirs, ours): (Token, Token) = (connection.read().await?, random()?);
    connection
        .write(&[&MAGIC[..], &identity, &ours].concat())
        .await?;
    let (version, rank) = (connection.read().await?, connection.read().await?);
    let proof: [u8; 32] = connection.read().await?;
    if !key.verifies(
        &[b"dial", &identity, &theirs, &ours, &version, &rank],
        &proof,
    ) {
        connection.write(&[0; 36]).await?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let our_version = PROTOCOL.to_le_bytes();
    let proof = key.sign(&[b"take", &identity, &theirs, &ours, &our_version]);
    connection
        .write(&[&our_version[..], &proof].concat())
        .await?;
    let (rank, version) = (
        u32::from_le_bytes(rank) as usize,
        u32::from_le_bytes(version),
    );
    Ok(Inbound {
        connection,
        rank,
        version,
    })
}
