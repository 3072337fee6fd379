//! What goes on the wire: a header, a payload and a CRC-64, stuffed by COBS between two zeros.

use crc::{CRC_64_XZ, Crc};

/// The longest frame, with its zeros.
pub const FRAME_BYTES: usize = 128;
/// Positions never wrap, so that no old frame can pass for a new one.
const POSITION_BYTES: usize = 6;
const HEADER_BYTES: usize = 5 + 2 * POSITION_BYTES;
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
    /// A `Hello` from one that has heard of streams that it does not have. Its position is the
    /// `received` of the frame that it answers.
    Restarted,
}

/// The two ends of a line, and the size of their gang.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub from: u8,
    pub to: u8,
    pub size: u8,
}

/// Positions count a stream's bytes.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub kind: Kind,
    pub route: Route,
    /// The position of the payload.
    pub position: u64,
    /// How far the sender has received, and for how many more bytes it has room.
    pub received: u64,
    pub room: u16,
}

/// Returns the bytes to write.
pub fn encode<'a>(header: Header, payload: &[u8], into: &'a mut [u8; FRAME_BYTES]) -> &'a [u8] {
    let Route { from, to, size } = header.route;
    let mut plain = [0; FRAME_BYTES];
    plain[..3].copy_from_slice(&[header.kind as u8, from << 4 | to, size]);
    plain[3..5].copy_from_slice(&header.room.to_le_bytes());
    let fields = plain[5..].chunks_exact_mut(POSITION_BYTES);
    for (field, position) in fields.zip([header.position, header.received]) {
        field.copy_from_slice(&position.to_le_bytes()[..POSITION_BYTES]);
    }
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
            Kind::Restarted,
        ];
        let position = |at: usize| {
            let mut bytes = [0; 8];
            bytes[..POSITION_BYTES].copy_from_slice(&header[at..][..POSITION_BYTES]);
            u64::from_le_bytes(bytes)
        };
        let header = Header {
            kind: *kinds.get(usize::from(header[0]))?,
            route: Route {
                from: header[1] >> 4,
                to: header[1] & 0xf,
                size: header[2],
            },
            position: position(5),
            received: position(5 + POSITION_BYTES),
            room: u16::from_le_bytes([header[3], header[4]]),
        };
        Some((header, payload))
    }
}
