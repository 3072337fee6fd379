//! A TLS 1.3 session that does no I/O: its owner fills `incoming` and drains `outgoing`.

mod buffer;
#[cfg(feature = "encryption")]
mod config;
#[cfg_attr(not(feature = "encryption"), path = "absent.rs")]
mod records;
mod speed;
#[cfg(all(test, feature = "encryption"))]
mod tests;

use buffer::Buffer;
use records::Records;
use std::io;

/// The most bytes of plain text in a record.
pub(crate) const RECORD: usize = 16 << 10;
/// A record's type, version and length.
const HEADER: usize = 5;

pub(crate) struct Session {
    records: Records,
    pub incoming: Buffer,
    pub outgoing: Buffer,
    /// Decrypted, and not yet read.
    pub plain: Buffer,
    /// Once a record has been refused, nothing after it is read.
    refusal: Option<String>,
}

impl Session {
    /// The handshake succeeds only with a peer that has the same `seed`.
    pub fn new(seed: &[u8; 32], dialled: bool) -> io::Result<Self> {
        Self::on(Records::new(seed, dialled)?)
    }

    fn on(mut records: Records) -> io::Result<Self> {
        let mut outgoing = Buffer::default();
        records.receive(&mut [], &mut outgoing, &mut |_| {})?;
        Ok(Self {
            records,
            incoming: Buffer::default(),
            outgoing,
            plain: Buffer::default(),
            refusal: None,
        })
    }

    pub fn is_handshaking(&self) -> bool {
        self.records.is_handshaking()
    }

    /// The length of the next record, or of its header until that has arrived.
    fn next_length(&self) -> usize {
        let header = self.incoming.filled().first_chunk::<HEADER>();
        HEADER + header.map_or(0, |&[.., high, low]| u16::from_be_bytes([high, low]).into())
    }

    /// How many bytes must still arrive before the next record, or its length, can be read.
    pub fn missing(&self) -> usize {
        (self.next_length()).saturating_sub(self.incoming.filled().len())
    }

    /// Why a record was refused, if one was.
    pub fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }

    /// Decrypts the next record, which must be whole, into `into`. What does not fit goes to
    /// `plain`. Returns how many bytes fitted.
    pub fn decrypt(&mut self, mut into: &mut [u8]) -> io::Result<usize> {
        let (length, room) = (self.next_length(), into.len());
        if self.refusal.is_none() {
            let record = &mut self.incoming.filled_mut()[..length];
            let outcome = self
                .records
                .receive(record, &mut self.outgoing, &mut |text| {
                    let fitted = io::Write::write(&mut into, text).unwrap_or(0);
                    self.plain.push(&text[fitted..]);
                });
            self.refusal = outcome.err().map(|error| {
                format!("its bytes were altered, replayed or cut on their way ({error})")
            });
        }
        if let Some(refusal) = self.refusal() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, refusal));
        }
        self.incoming.consume(length);
        Ok(room - into.len())
    }

    /// Encrypts all of `text` into `outgoing`.
    pub fn encrypt(&mut self, text: &[u8]) -> io::Result<()> {
        self.records.send(text, &mut self.outgoing)
    }
}
