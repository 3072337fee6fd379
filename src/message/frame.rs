//! The headers on a message link.

use crate::DataType;
use rallier_core::fingerprint::{digest_name, digest_type, mix};

pub(super) const HEADER_BYTES: usize = 32;

/// What a buffer holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ElementType {
    pub(super) data_type: DataType,
    /// The digest of the type that its numbers stand for, or zero.
    pub(super) name: u32,
}

impl ElementType {
    /// That of `T`, or of the type with this `name` that it stands for.
    pub fn of<T: 'static>(name: Option<&str>) -> Self {
        const { assert!(size_of::<T>() > 0, "an element has a byte or more") };
        let name = name.map(digest_name);
        match DataType::of::<T>() {
            Some(data_type) => Self {
                data_type,
                name: name.unwrap_or(0),
            },
            None => Self::bytes(name.unwrap_or_else(digest_type::<T>), size_of::<T>()),
        }
    }

    /// That of an encoded `T`. What is borrowed is encoded as what owns it is, so `&str` counts as
    /// `String`, `&[U]` as `Vec<U>` and `&U` as `U`, at any depth. Module paths do not count.
    pub fn of_object<T: ?Sized>() -> Self {
        let is_mark = |c: char| !c.is_alphanumeric() && c != '_';
        let words = std::any::type_name::<T>().split_inclusive(is_mark);
        let kept = words.filter(|word| !word.ends_with(':') && !["&", "mut "].contains(word));
        let bytes = kept.flat_map(|word| {
            let (name, mark) = word.split_at(word.trim_end_matches(is_mark).len());
            let name = match (name, mark) {
                ("String", _) => "str",
                ("Vec", "<") => "",
                _ => name,
            };
            let mark = match mark {
                "[" => "<",
                "]" => ">",
                _ => mark,
            };
            name.bytes().chain(mark.bytes())
        });
        Self::bytes(bytes.fold(0, |digest, byte| mix(digest, byte.into())), 0)
    }

    fn bytes(digest: u32, size: usize) -> Self {
        Self {
            data_type: DataType::U8,
            name: mix(digest, size as u64).max(1),
        }
    }
}

/// What a message is, apart from its bytes.
#[derive(Clone, Copy)]
pub(super) struct MessageInfo {
    pub tag: u64,
    pub element: ElementType,
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Frame {
    /// A small message. Its bytes follow.
    Eager(MessageInfo),
    /// A message whose bytes wait for grants.
    Announce { id: u64, info: MessageInfo },
    /// The first `bytes` bytes of an announced message may be sent.
    Grant { id: u64, bytes: u64 },
    /// The next `bytes` bytes of an announced message follow.
    Data { id: u64, bytes: u64 },
    /// Eager messages have been received: this many, with these many bytes in all.
    Credit([u64; 2]),
    /// The receiver may read `bytes` bytes of an announced message, from its byte `start` on, at
    /// `position` of the sender's shared memory.
    Offer {
        id: u64,
        start: u32,
        position: u64,
        bytes: u64,
    },
    /// Only the first `bytes` bytes of an offered message have their values yet.
    Made { id: u64, bytes: u64 },
    /// The receiver has read all that was offered, and grants the rest.
    Read { id: u64 },
    /// The sender still held them after that, so they count. The rest came before this.
    Confirm { id: u64 },
}

impl Frame {
    /// An empty frame to go before long data. On Zen 3, a kernel copies a large `Vec` ten times
    /// slower after one header than after two.
    pub fn padding(self) -> Option<Self> {
        match self {
            Self::Data { id, bytes } if bytes >= 16 << 10 => Some(Self::Data { id, bytes: 0 }),
            _ => None,
        }
    }

    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let describing = |kind: u64, id, info: MessageInfo| {
            [
                kind | (info.element.data_type as u64) << 8 | u64::from(info.element.name) << 32,
                id,
                info.tag,
                info.bytes,
            ]
        };
        let words = match self {
            Self::Eager(info) => describing(1, 0, info),
            Self::Announce { id, info } => describing(2, id, info),
            Self::Grant { id, bytes } => [3, id, 0, bytes],
            Self::Data { id, bytes } => [4, id, 0, bytes],
            Self::Credit([messages, bytes]) => [5, messages, 0, bytes],
            Self::Offer {
                id,
                start,
                position,
                bytes,
            } => [6 | u64::from(start) << 32, id, position, bytes],
            Self::Read { id } => [7, id, 0, 0],
            Self::Confirm { id } => [8, id, 0, 0],
            Self::Made { id, bytes } => [9, id, 0, bytes],
        };
        bytemuck::cast(words.map(u64::to_le))
    }

    pub fn decode(header: [u8; HEADER_BYTES]) -> Option<Self> {
        let [kind, id, tag, bytes] = bytemuck::cast::<_, [u64; 4]>(header).map(u64::from_le);
        let data_type = *DataType::ALL.get((kind as u32 >> 8) as usize)?;
        let info = bytes
            .is_multiple_of(data_type.size() as u64)
            .then_some(MessageInfo {
                tag,
                element: ElementType {
                    data_type,
                    name: (kind >> 32) as u32,
                },
                bytes,
            });
        match kind & 0xff {
            1 => Some(Self::Eager(info?)),
            2 => Some(Self::Announce { id, info: info? }),
            3 => Some(Self::Grant { id, bytes }),
            4 => Some(Self::Data { id, bytes }),
            5 => Some(Self::Credit([id, bytes])),
            6 => Some(Self::Offer {
                id,
                start: (kind >> 32) as u32,
                position: tag,
                bytes,
            }),
            7 => Some(Self::Read { id }),
            8 => Some(Self::Confirm { id }),
            9 => Some(Self::Made { id, bytes }),
            _ => None,
        }
    }
}
