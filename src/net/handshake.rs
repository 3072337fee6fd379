//! Both ends prove the job's key before anything else is parsed.
//!
//! 1. The dialler sends the magic bytes and a challenge.
//! 2. The listener sends the magic bytes, its identity and a challenge.
//! 3. The dialler sends its protocol version, its rank and a proof over all of the above.
//! 4. If that holds, the listener sends its version and its own proof; otherwise zeros.
//!
//! These bytes never change, so that any two versions can tell each other apart.

use super::{DialError, Key, Stream, Token, random};
use std::io;

/// The version of everything that follows the handshake: frames, fingerprints and schedules.
pub(crate) const PROTOCOL: u32 = 1;
const MAGIC: [u8; 8] = *b"RALLIER\n";

/// What a dialler says about itself.
#[derive(Clone, Copy)]
pub(crate) struct Credentials {
    pub key: Key,
    pub rank: u32,
    pub version: u32,
}

/// A dialler that has proved the key.
pub(crate) struct Guest {
    pub stream: Stream,
    pub rank: usize,
    pub version: u32,
}

/// The dialler's side. `expected` is the listener's identity, where that is known.
pub(super) async fn introduce(
    stream: &Stream,
    credentials: Credentials,
    expected: Option<Token>,
) -> Result<(), DialError> {
    let Credentials { key, rank, version } = credentials;
    let ours = random()?;
    stream.write(&[&MAGIC[..], &ours].concat()).await?;
    if stream.read().await? != MAGIC {
        return Err(DialError::Stranger);
    }
    let (identity, theirs): (Token, Token) = (stream.read().await?, stream.read().await?);
    if expected.is_some_and(|expected| expected != identity) {
        return Err(DialError::Stranger);
    }
    let claim = [version.to_le_bytes(), rank.to_le_bytes()].concat();
    let proof = key.sign(&[b"dial", &identity, &ours, &theirs, &claim]);
    stream.write(&[&claim[..], &proof].concat()).await?;
    let answer: [u8; 36] = stream.read().await?;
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
pub(super) async fn is_dialler(stream: &Stream) -> bool {
    stream.read().await.is_ok_and(|bytes| bytes == MAGIC)
}

/// The listener's side, after [`is_dialler`]. A wrong proof is `PermissionDenied`.
pub(super) async fn challenge(stream: Stream, key: Key, identity: Token) -> io::Result<Guest> {
    let (theirs, ours): (Token, Token) = (stream.read().await?, random()?);
    stream
        .write(&[&MAGIC[..], &identity, &ours].concat())
        .await?;
    let (version, rank) = (stream.read().await?, stream.read().await?);
    let proof: [u8; 32] = stream.read().await?;
    if !key.verifies(
        &[b"dial", &identity, &theirs, &ours, &version, &rank],
        &proof,
    ) {
        stream.write(&[0; 36]).await?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let our_version = PROTOCOL.to_le_bytes();
    let proof = key.sign(&[b"take", &identity, &theirs, &ours, &our_version]);
    stream.write(&[&our_version[..], &proof].concat()).await?;
    let (rank, version) = (
        u32::from_le_bytes(rank) as usize,
        u32::from_le_bytes(version),
    );
    Ok(Guest {
        stream,
        rank,
        version,
    })
}
