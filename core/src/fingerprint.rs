//! The bytes that say which call a message belongs to. A [`Collective`](crate::Collective) of your
//! own can compare them too. Their layout may change with the protocol's version.

use crate::{Algorithm, DataType, Operation, ReduceOp};
use core::fmt;

/// The length of the fingerprint that leads every message.
pub const HEADER_BYTES: usize = 32;

/// What a call is for, where it is a part of something that the caller knows by another name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[allow(missing_docs, reason = "each is named after a method of a gang")]
#[non_exhaustive]
pub enum Purpose {
    Plain,
    Close,
    CreateGang,
    Split,
    Shrink,
    MonitoredBarrier,
    BroadcastObjects,
    AllGatherObjects,
    Rendezvous,
    Grow,
    AllReduceMany,
    AllToAllVecs,
    GatherObjects,
    ScatterObjects,
}

const PURPOSES: &[&str] = &[
    "close",
    "create_gang",
    "split",
    "shrink",
    "monitored_barrier",
    "broadcast_objects",
    "all_gather_objects",
    "rendezvous",
    "grow",
    "all_reduce_many",
    "all_to_all_vecs",
    "gather_objects",
    "scatter_objects",
];

impl Purpose {
    /// The name under which the caller knows an `operation` with this purpose.
    #[inline]
    pub fn name(self, operation: Operation) -> &'static str {
        (self as usize)
            .checked_sub(1)
            .map_or(operation.name(), |index| PURPOSES[index])
    }
}

/// All that the ranks must agree on about one call. A peer's may hold any bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signature {
    /// Four bits each for operation, type, reduction and purpose, then the algorithm and flags.
    pub kind: u32,
    /// A digest of the arguments that have no field, such as counts.
    pub detail: u32,
    /// The elements of the buffer, or of each block where there are equal blocks.
    pub count: u64,
    /// The root, or 0.
    pub root: u16,
}

impl Signature {
    pub(crate) const ALGORITHM_SHIFT: u32 = 16;
    pub(crate) const ALGORITHM: u32 = 0xff << Self::ALGORITHM_SHIFT;
    /// In place of an algorithm: the call runs on its host's segment.
    pub(crate) const ON_SEGMENT: u32 = 0xfe << Self::ALGORITHM_SHIFT;
    /// In place of an algorithm, with the kind of compression in the four bits below.
    pub(crate) const COMPRESSED: u32 = 0xe0 << Self::ALGORITHM_SHIFT;
    pub(crate) const UNEVEN: u32 = 1 << 24;
    pub(crate) const IN_RANK_ORDER: u32 = 1 << 25;
    pub(crate) const ON_DEVICE: u32 = 1 << 26;
    pub(crate) const LABELLED: u32 = 1 << 27;
    pub(crate) const TYPED: u32 = 1 << 28;
    /// An element is several bytes that are no number.
    pub(crate) const RECORDS: u32 = 1 << 31;

    fn field<T: Copy>(self, index: u32, values: &[T]) -> Option<T> {
        values
            .get((self.kind >> (4 * index) & 0xf) as usize)
            .copied()
    }

    fn purpose(self) -> Option<&'static str> {
        PURPOSES
            .get(((self.kind >> 12 & 0xf) as usize).checked_sub(1)?)
            .copied()
    }

    /// The name under which the caller knows the call.
    pub fn name(self) -> &'static str {
        let operation = self.field(0, Operation::ALL).map(Operation::name);
        self.purpose().or(operation).unwrap_or("an unknown call")
    }

    /// All of it in one number.
    #[inline]
    pub fn digest(self) -> u32 {
        let kind = (u64::from(self.kind) << 32 | u64::from(self.detail)).wrapping_mul(ODD);
        let all = kind.rotate_left(32) ^ self.count ^ u64::from(self.root) << 48;
        (all.wrapping_mul(ODD) >> 32) as u32
    }

    /// The algorithm that runs the call.
    pub fn algorithm(self) -> Option<Algorithm> {
        Algorithm::ALL
            .get((self.kind >> Self::ALGORITHM_SHIFT & 0xff) as usize)
            .copied()
    }

    /// Whether the call runs on its host's segment of shared memory, and so with no [`Algorithm`].
    #[inline]
    pub fn is_on_segment(self) -> bool {
        self.kind & Self::ALGORITHM == Self::ON_SEGMENT
    }

    /// The same call, run there.
    #[inline]
    pub fn on_segment(self) -> Self {
        let kind = self.kind & !Self::ALGORITHM | Self::ON_SEGMENT;
        Self { kind, ..self }
    }

    /// Whether the call is compressed between hosts, and so has no [`Algorithm`].
    pub fn is_compressed(self) -> bool {
        self.kind & 0xf0 << Self::ALGORITHM_SHIFT == Self::COMPRESSED
    }

    /// What tells two signatures apart, if their texts are alike.
    pub fn hidden_difference(self, other: Self) -> Option<&'static str> {
        let shown = |each: Self| match each.purpose() {
            Some(_) => (each.kind & 0xf000, 0, each.root),
            None => (each.kind & (0xffff | Self::UNEVEN), each.count, each.root),
        };
        let flags = self.kind ^ other.kind;
        if self == other || shown(self) != shown(other) {
            None
        } else if flags & Self::ON_DEVICE != 0 {
            Some("whether their buffers lie on the device")
        } else if flags & Self::IN_RANK_ORDER != 0 {
            Some("the reproducible option")
        } else if flags & Self::ALGORITHM != 0 && (self.is_compressed() || other.is_compressed()) {
            Some("the compression option")
        } else if flags & Self::TYPED != 0 {
            Some("their element types")
        } else if flags & Self::LABELLED != 0 {
            Some("whether they have a label")
        } else if self.kind >> 12 & 0xf == Purpose::AllReduceMany as u32 {
            Some(match self.kind & Self::LABELLED {
                _ if flags & 0xf0 != 0 => "their element types",
                _ if flags & 0xf00 != 0 => "their reductions",
                0 => "the number or lengths of their buffers",
                _ => "their labels, or the number or lengths of their buffers",
            })
        } else if self.purpose().is_some() {
            Some(match self.kind & Self::LABELLED {
                0 => "their arguments",
                _ => "their labels or arguments",
            })
        } else if flags & Self::ALGORITHM != 0 {
            Some("the algorithm")
        } else {
            let has = |flag| self.kind & flag != 0;
            Some(match [Self::LABELLED, Self::TYPED, Self::UNEVEN].map(has) {
                [false, false, false] => "their scratch sizes or topologies",
                [false, false, true] => "their counts",
                [false, true, false] => "their element types",
                [false, true, true] => "their element types or counts",
                [true, false, false] => "their labels",
                [true, false, true] => "their labels or counts",
                [true, true, false] => "their labels or element types",
                [true, true, true] => "their labels, element types or counts",
            })
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        let (Some(operation), Some(data_type)) =
            (self.field(0, Operation::ALL), self.field(1, DataType::ALL))
        else {
            return Ok(());
        };
        if operation != Operation::Barrier && self.purpose().is_none() {
            if let Some(op) = self.field(2, ReduceOp::ALL).filter(|_| operation.reduces()) {
                write!(f, "({op})")?;
            }
            let count = self.count;
            let data_type = match self.kind & Self::RECORDS {
                0 => data_type.name(),
                _ => "elements",
            };
            match (operation, self.kind & Self::UNEVEN != 0) {
                (Operation::AllToAll, true) => write!(f, " of uneven blocks of {data_type}"),
                (_, true) => write!(f, " of {count} {data_type} in uneven blocks"),
                _ if !operation.has_blocks() => write!(f, " of {count} {data_type}"),
                _ => write!(f, " of {count} {data_type} a rank"),
            }?;
        }
        if operation.has_root() {
            write!(f, " with root {}", self.root)?;
        }
        Ok(())
    }
}

/// Identifies one message of one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    /// How many calls came before, wrapping.
    pub sequence: u32,
    /// A rolling hash of those calls. It catches a mismatch in a call that only sent.
    pub history: u32,
    /// The call.
    pub signature: Signature,
    /// The length of the payload that follows, below 2^48.
    pub bytes: u64,
}

impl Fingerprint {
    #[inline]
    pub(crate) fn words(&self, bytes: usize) -> [u64; 4] {
        let Signature {
            kind,
            detail,
            count,
            root,
        } = self.signature;
        [
            u64::from(self.sequence) | u64::from(kind) << 32,
            u64::from(self.history) | u64::from(detail) << 32,
            count,
            (bytes as u64) << 16 | u64::from(root),
        ]
    }

    /// The header of this call's message of `bytes` bytes.
    #[inline]
    pub fn encode(&self, bytes: usize) -> [u8; HEADER_BYTES] {
        bytemuck::cast(self.words(bytes).map(u64::to_le))
    }

    /// Reads a header. Any bytes are some fingerprint.
    pub fn decode(header: [u8; HEADER_BYTES]) -> Self {
        let [first, second, count, last] = bytemuck::cast::<_, [u64; 4]>(header).map(u64::from_le);
        let (kind, detail) = ((first >> 32) as u32, (second >> 32) as u32);
        Self {
            sequence: first as u32,
            history: second as u32,
            signature: Signature {
                kind,
                detail,
                count,
                root: last as u16,
            },
            bytes: last >> 16,
        }
    }

    /// Moves on from the call with this [`digest`](Signature::digest). Each step can be undone,
    /// so histories that differ stay different.
    #[inline]
    pub(crate) fn advance(&mut self, digest: u32) {
        self.history = (self.history.rotate_left(13) ^ digest).wrapping_mul(0x9e37_79b1);
        self.sequence = self.sequence.wrapping_add(1);
    }
}

const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

/// Adds `value` to a digest. It guards against mistakes, not against attackers.
#[inline]
pub fn mix(digest: u32, value: u64) -> u32 {
    let spread = (value ^ u64::from(digest).wrapping_add(1).wrapping_mul(ODD)).wrapping_mul(ODD);
    ((spread ^ spread >> 29).wrapping_mul(ODD) >> 32) as u32
}

/// The digest of a name. It is never zero.
pub fn digest_name(name: &str) -> u32 {
    name.bytes()
        .fold(0, |digest, byte| mix(digest, byte.into()))
        .max(1)
}

/// The digest of a type's name, without the paths that differ from program to program. It is never
/// zero.
pub fn digest_type<T>() -> u32 {
    let name = core::any::type_name::<T>();
    let words = name.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_');
    let kept = words.filter(|word| !word.ends_with(':'));
    kept.flat_map(str::bytes)
        .fold(0, |digest, byte| mix(digest, byte.into()))
        .max(1)
}
