//! Random tokens, and digests that name things.

use sha2::{Digest, Sha256};
use std::io;

/// Random bytes that name or challenge something. They are not secret.
pub(crate) type Token = [u8; 16];

pub(crate) fn random() -> io::Result<Token> {
    let mut token = [0; 16];
    // The kernel fills a request this small whole.
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut token, flags))?;
    Ok(token)
}

/// A number that names `parts`.
pub(crate) fn digest(parts: &[&[u8]]) -> u64 {
    let hash = parts.iter().fold(Sha256::new(), |hash, part| {
        hash.chain_update((part.len() as u64).to_le_bytes())
            .chain_update(part)
    });
    hash.finalize()
        .iter()
        .take(8)
        .fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// 256 random bits, in hexadecimal.
pub(crate) fn random_text() -> io::Result<String> {
    let [high, low] = [random()?, random()?].map(u128::from_le_bytes);
    Ok(format!("{high:032x}{low:032x}"))
}
