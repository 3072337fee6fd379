//! Drives rustls's unbuffered connections, which leave the batching of records to their owner.

use super::{Buffer, RECORD, config};
use rustls::SupportedCipherSuite;
use rustls::client::UnbufferedClientConnection;
use rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, UnbufferedStatus};
use std::io;
use std::net::Ipv4Addr;

/// A record's header, content type and tag.
const OVERHEAD: usize = 22;
/// Room for the key updates that may go ahead of a batch.
const UPDATES: usize = 256;
/// Room for a handshake's longest record.
const FLIGHT: usize = 2 << 10;

pub(super) enum Records {
    Dialler(UnbufferedClientConnection),
    Listener(UnbufferedServerConnection),
}

impl Records {
    pub fn new(seed: &[u8; 32], dialled: bool) -> io::Result<Self> {
        Self::with_suite(seed, dialled, TLS13_AES_128_GCM_SHA256).map_err(io::Error::other)
    }

    pub fn with_suite(
        seed: &[u8; 32],
        dialled: bool,
        suite: SupportedCipherSuite,
    ) -> Result<Self, rustls::Error> {
        // No name is sent for an address, and none is checked.
        let nobody = Ipv4Addr::UNSPECIFIED.into();
        match dialled {
            true => UnbufferedClientConnection::new(config::dialler(seed, suite)?, nobody)
                .map(Self::Dialler),
            false => {
                UnbufferedServerConnection::new(config::listener(seed, suite)?).map(Self::Listener)
            }
        }
    }

    pub fn is_handshaking(&self) -> bool {
        match self {
            Self::Dialler(connection) => connection.is_handshaking(),
            Self::Listener(connection) => connection.is_handshaking(),
        }
    }

    /// Takes one whole record or none. Its text goes to `sink`, and any answer to `outgoing`.
    pub fn receive(
        &mut self,
        record: &mut [u8],
        outgoing: &mut Buffer,
        sink: &mut dyn FnMut(&[u8]),
    ) -> io::Result<()> {
        self.run(record, &[], outgoing, sink)
    }

    pub fn send(&mut self, text: &[u8], outgoing: &mut Buffer) -> io::Result<()> {
        self.run(&mut [], text, outgoing, &mut |_| {})
    }

    fn run(
        &mut self,
        mut record: &mut [u8],
        text: &[u8],
        outgoing: &mut Buffer,
        sink: &mut dyn FnMut(&[u8]),
    ) -> io::Result<()> {
        loop {
            let (discard, is_idle) = match self {
                Self::Dialler(end) => step(end.process_tls_records(record), text, outgoing, sink),
                Self::Listener(end) => step(end.process_tls_records(record), text, outgoing, sink),
            }?;
            record = &mut record[discard..];
            if is_idle && record.is_empty() {
                return Ok(());
            } else if is_idle {
                // rustls would look for the rest of it in a buffer that is not kept.
                return Err(io::Error::other("a handshake message spans records"));
            }
        }
    }
}

/// Does what `status` asks for. Returns the bytes that rustls is done with, and whether it now waits.
fn step<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    text: &[u8],
    outgoing: &mut Buffer,
    sink: &mut dyn FnMut(&[u8]),
) -> io::Result<(usize, bool)> {
    let mut discard = status.discard;
    match status.state.map_err(io::Error::other)? {
        ConnectionState::ReadTraffic(mut state) => {
            while let Some(record) = state.next_record() {
                let record = record.map_err(io::Error::other)?;
                discard += record.discard;
                sink(record.payload);
            }
        }
        ConnectionState::EncodeTlsData(mut state) => {
            let encoded = outgoing.fill(FLIGHT, |room| state.encode(room));
            encoded.map_err(io::Error::other)?;
        }
        ConnectionState::TransmitTlsData(state) => state.done(),
        ConnectionState::WriteTraffic(mut state) if !text.is_empty() => {
            let room = text.len() + text.len().div_ceil(RECORD) * OVERHEAD + UPDATES;
            let encrypted = outgoing.fill(room, |room| state.encrypt(text, room));
            return encrypted.map(|_| (discard, true)).map_err(io::Error::other);
        }
        ConnectionState::WriteTraffic(_) | ConnectionState::BlockedHandshake if text.is_empty() => {
            return Ok((discard, true));
        }
        _ => return Err(io::Error::other("the session is not open")),
    }
    Ok((discard, false))
}
