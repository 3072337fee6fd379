//! The headers on a message link.

use crate::DataType;

pub(super) const HEADER_BYTES: usize = 32;

/// What a message is, apart from its bytes.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub tag: u64,
    pub data_type: DataType,
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Frame {
    /// A small message. Its bytes follow.
    Eager(Label),
    /// A message whose bytes wait for grants.
    Announce { id: u64, label: Label },
    /// The first `bytes` bytes of an announced message may be sent.
    Grant { id: u64, bytes: u64 },
    /// The next `bytes` bytes of an announced message follow.
    Data { id: u64, bytes: u64 },
    /// Eager messages of this cost have been received.
    Credit(u64),
}

impl Frame {
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let labelled = |kind: u64, id, label: Label| {
            [
                kind | (label.data_type as u64) << 8,
                id,
                label.tag,
                label.bytes,
            ]
        };
        let words = match self {
            Self::Eager(label) => labelled(1, 0, label),
            Self::Announce { id, label } => labelled(2, id, label),
            Self::Grant { id, bytes } => [3, id, 0, bytes],
            Self::Data { id, bytes } => [4, id, 0, bytes],
            Self::Credit(cost) => [5, 0, 0, cost],
        };
        bytemuck::cast(words.map(u64::to_le))
    }

    pub fn decode(header: [u8; HEADER_BYTES]) -> Option<Self> {
        let [kind, id, tag, bytes] = bytemuck::cast::<_, [u64; 4]>(header).map(u64::from_le);
        let data_type = *DataType::ALL.get(usize::try_from(kind >> 8).ok()?)?;
        let label = bytes
            .is_multiple_of(data_type.size() as u64)
            .then_some(Label {
                tag,
                data_type,
                bytes,
            });
        match kind & 0xff {
            1 => Some(Self::Eager(label?)),
            2 => Some(Self::Announce { id, label: label? }),
            3 => Some(Self::Grant { id, bytes }),
            4 => Some(Self::Data { id, bytes }),
            5 => Some(Self::Credit(bytes)),
            _ => None,
        }
    }
}
