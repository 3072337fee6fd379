//! What goes on the wire: a header, a payload and a CRC-64, stuffed by COBS between two zeros.

use crc::{CRC_64_XZ, Crc};

/// The longest frame, with its zeros.
pub const FRAME_BYTES: usize = 128;
const HEADER_BYTES: usize = 9;
const CHECKSUM_BYTES: usize = 8;
pub const PAYLOAD_BYTES: usize = FRAME_BYTES - HEADER_BYTES - CHECKSUM_BYTES - 3;

/// A noisy line can damage billions of frames in its life, so 32 bits would let one through.
static CHECKSUM: Crc<u64> = Crc::<u64>::new(&CRC_64_XZ);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The sender has just started, and has heard nothing.
    Hello,
    /// It has heard a `Hello`, and nothing more.
    Welcome,
    Data,
    /// `Data` that wants an answer even if it has no payload.
    Probe,
    /// It has ended its streams.
    End,
}

/// The two ends of a line, and the size of their gang.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub from: u8,
    pub to: u8,
    pub size: u8,
}

/// Positions count a stream's bytes, and wrap.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub kind: Kind,
    pub route: Route,
    /// The position of the payload.
    pub position: u16,
    /// How far the sender has received, and how far it has room.
    pub received: u16,
    pub limit: u16,
}

/// Returns the bytes to write.
pub fn encode<'a>(header: Header, payload: &[u8], into: &'a mut [u8; FRAME_BYTES]) -> &'a [u8] {
    let Route { from, to, size } = header.route;
    let mut plain = [0; FRAME_BYTES];
    plain[..3].copy_from_slice(&[header.kind as u8, from << 4 | to, size]);
    let positions = [header.position, header.received, header.limit].map(u16::to_le_bytes);
    plain[3..HEADER_BYTES].copy_from_slice(positions.as_flattened());
    let end = HEADER_BYTES + payload.len();
    plain[HEADER_BYTES..end].copy_from_slice(payload);
    let checksum = CHECKSUM.checksum(&plain[..end]);
    plain[end..][..CHECKSUM_BYTES].copy_from_slice(&checksum.to_le_bytes());
    let stuffed = cobs::encode(&plain[..end + CHECKSUM_BYTES], &mut into[1..]);
    // The first zero parts it from whatever an idle line has picked up.
    (into[0], into[1 + stuffed]) = (0, 0);
    &into[..stuffed + 2]
}

/// Finds the undamaged frames among the bytes that arrive.
pub struct Decoder {
    bytes: [u8; FRAME_BYTES - 2],
    len: usize,
}

impl Decoder {
    pub fn new() -> Self {
        let bytes = [0; _];
        Self { bytes, len: 0 }
    }

    pub fn push(&mut self, byte: u8) -> Option<(Header, &[u8])> {
        if byte != 0 {
            *self.bytes.get_mut(self.len)? = byte;
            self.len += 1;
            return None;
        }
        let stuffed = &mut self.bytes[..core::mem::take(&mut self.len)];
        let len = cobs::decode_in_place(stuffed).ok()?;
        let (checked, checksum) = stuffed[..len].split_last_chunk()?;
        let (header, payload) = checked.split_first_chunk::<HEADER_BYTES>()?;
        if CHECKSUM.checksum(checked) != u64::from_le_bytes(*checksum) {
            return None;
        }
        let kinds = [
            Kind::Hello,
            Kind::Welcome,
            Kind::Data,
            Kind::Probe,
            Kind::End,
        ];
        let position = |at: usize| u16::from_le_bytes([header[at], header[at + 1]]);
        let header = Header {
            kind: *kinds.get(usize::from(header[0]))?,
            route: Route {
                from: header[1] >> 4,
                to: header[1] & 0xf,
                size: header[2],
            },
            position: position(3),
            received: position(5),
            limit: position(7),
        };
        Some((header, payload))
    }
}
