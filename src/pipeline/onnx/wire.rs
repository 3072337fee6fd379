//! Protobuf messages as lists of fields, so that what a split does not understand is copied.

use super::malformed;
use crate::Result;
use prost::bytes::{Buf, Bytes};

const VARINT: usize = 0;
const FIXED_64: usize = 1;
const DELIMITED: usize = 2;
const FIXED_32: usize = 5;

pub(super) struct Field {
    pub number: usize,
    /// The field as it stands in the file.
    pub whole: Bytes,
    /// The content of a string or a message.
    pub content: Option<Bytes>,
}

/// The fields of `message`, up to and including the first error.
pub(super) fn fields(message: &Bytes) -> impl Iterator<Item = Result<Field>> {
    let mut rest = message.clone();
    std::iter::from_fn(move || {
        (!rest.is_empty()).then(|| take_field(&mut rest).inspect_err(|_| rest.clear()))
    })
}

fn take_field(bytes: &mut Bytes) -> Result<Field> {
    let mut rest = &bytes[..];
    let mut varint = || prost::decode_length_delimiter(&mut rest).map_err(malformed);
    let key = varint()?;
    let (number, kind) = (key >> 3, key & 7);
    let length = match kind {
        _ if number == 0 => return Err(malformed("a field has the number 0")),
        VARINT => varint().map(|_| 0)?,
        FIXED_64 => 8,
        DELIMITED => varint()?,
        FIXED_32 => 4,
        _ => return Err(malformed(format!("a field has the wire type {kind}"))),
    };
    if length > rest.remaining() {
        let left = rest.remaining();
        return Err(malformed(format!(
            "a field of {length} bytes has only {left} left"
        )));
    }
    let head = bytes.len() - rest.remaining();
    let whole = bytes.split_to(head + length);
    let content = (kind == DELIMITED).then(|| whole.slice(head..));
    Ok(Field {
        number,
        whole,
        content,
    })
}

/// A message under construction. It refers to its parts, so weights are not copied.
#[derive(Default)]
pub(super) struct MessageBuilder {
    pub pieces: Vec<Bytes>,
    pub length: usize,
}

impl MessageBuilder {
    /// The fields of `message` whose numbers are not in `dropped`.
    pub fn without(message: &Bytes, dropped: &[usize]) -> Result<Self> {
        let mut builder = Self::default();
        for field in fields(message) {
            let field = field?;
            if !dropped.contains(&field.number) {
                builder.push(field.whole);
            }
        }
        Ok(builder)
    }

    pub fn finish(self) -> Bytes {
        self.pieces.concat().into()
    }

    pub fn push_text(&mut self, number: usize, text: &str) {
        self.push_field(number, Bytes::copy_from_slice(text.as_bytes()));
    }

    pub fn push(&mut self, piece: Bytes) {
        self.length += piece.len();
        self.pieces.push(piece);
    }

    pub fn push_field(&mut self, number: usize, content: impl Into<MessageBuilder>) {
        let content = content.into();
        let mut head = Vec::new();
        for varint in [number << 3 | DELIMITED, content.length] {
            prost::encode_length_delimiter(varint, &mut head).expect("a Vec grows");
        }
        self.push(head.into());
        content
            .pieces
            .into_iter()
            .for_each(|piece| self.push(piece));
    }
}

impl From<Bytes> for MessageBuilder {
    fn from(piece: Bytes) -> Self {
        Self {
            length: piece.len(),
            pieces: vec![piece],
        }
    }
}
