//! The parts of ONNX's messages that a split looks at. Parts that it copies stay as `Bytes`.

use super::malformed;
use crate::Result;
use crate::pipeline::ElementType;
use prost::Message;
use prost::bytes::Bytes;

/// The numbers of the fields that are written or followed by hand.
pub(super) mod field {
    pub const MODEL_GRAPH: usize = 7;
    pub const MODEL_OPSET: usize = 8;
    pub const MODEL_TRAINING_INFO: usize = 20;
    pub const MODEL_FUNCTION: usize = 25;
    pub const GRAPH_NODE: usize = 1;
    pub const GRAPH_INITIALIZER: usize = 5;
    pub const GRAPH_INPUT: usize = 11;
    pub const GRAPH_OUTPUT: usize = 12;
    pub const GRAPH_VALUE_INFO: usize = 13;
    pub const GRAPH_QUANTIZATION: usize = 14;
    pub const GRAPH_SPARSE_INITIALIZER: usize = 15;
    pub const FUNCTION_NODE: usize = 7;
    pub const FUNCTION_DEFAULT: usize = 11;
    pub const NODE_INPUT: usize = 1;
    pub const NODE_OUTPUT: usize = 2;
    pub const NODE_NAME: usize = 3;
    pub const NODE_OP: usize = 4;
    pub const NODE_ATTRIBUTE: usize = 5;
    pub const ATTRIBUTE_NAME: usize = 1;
    pub const ATTRIBUTE_TENSOR: usize = 5;
    pub const ATTRIBUTE_GRAPH: usize = 6;
    pub const ATTRIBUTE_TENSORS: usize = 10;
    pub const ATTRIBUTE_GRAPHS: usize = 11;
    pub const ATTRIBUTE_SPARSE: usize = 22;
    pub const ATTRIBUTE_SPARSES: usize = 23;
    pub const SPARSE_VALUES: usize = 1;
    pub const SPARSE_INDICES: usize = 2;
    pub const VALUE_NAME: usize = 1;
    pub const VALUE_TYPE: usize = 2;
    pub const TENSOR_NAME: usize = 8;
    pub const TENSOR_EXTERNAL_DATA: usize = 13;
}

pub(super) fn decode<T: Message + Default>(bytes: &Bytes) -> Result<T> {
    T::decode(bytes.clone()).map_err(malformed)
}

pub(super) fn encode(message: &impl Message) -> Bytes {
    message.encode_to_vec().into()
}

/// A message, and the bytes that it was decoded from.
pub(super) struct Decoded<T> {
    pub view: T,
    pub bytes: Bytes,
}

pub(super) fn decode_all<T: Message + Default>(messages: &[Bytes]) -> Result<Vec<Decoded<T>>> {
    messages
        .iter()
        .map(|bytes| {
            Ok(Decoded {
                view: decode(bytes)?,
                bytes: bytes.clone(),
            })
        })
        .collect()
}

#[derive(Message)]
pub(super) struct Model {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(bytes = "bytes", repeated, tag = "7")]
    pub graph: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "8")]
    pub opset_import: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "25")]
    pub functions: Vec<Bytes>,
}

#[derive(Message)]
pub(super) struct Function {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    pub output: Vec<String>,
    #[prost(bytes = "bytes", repeated, tag = "7")]
    pub node: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "9")]
    pub opset_import: Vec<Bytes>,
    #[prost(string, tag = "10")]
    pub domain: String,
    #[prost(bytes = "bytes", repeated, tag = "11")]
    pub defaults: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "12")]
    pub value_info: Vec<Bytes>,
    #[prost(string, tag = "13")]
    pub overload: String,
}

#[derive(Message)]
pub(super) struct Graph {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub node: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "5")]
    pub initializer: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "11")]
    pub input: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "12")]
    pub output: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "13")]
    pub value_info: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "14")]
    pub quantization_annotation: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "15")]
    pub sparse_initializer: Vec<Bytes>,
}

#[derive(Message)]
pub(super) struct Node {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub output: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attribute: Vec<Attribute>,
    #[prost(string, tag = "7")]
    pub domain: String,
    #[prost(string, tag = "8")]
    pub overload: String,
}

impl Node {
    /// The operator, or "" for one of a domain whose rules are not known here.
    pub fn op(&self) -> &str {
        match (self.domain.as_str(), self.op_type.as_str()) {
            // ONNX Runtime has a different operator of that name.
            ("com.microsoft", "Attention") => "",
            ("" | "ai.onnx" | "com.microsoft", op) => op,
            _ => "",
        }
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attribute
            .iter()
            .find(|attribute| attribute.name == name)
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        Some(self.attribute(name)?.i)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|value| value != 0)
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        Some(&self.attribute(name)?.ints)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(&self.attribute(name)?.s).ok()
    }

    pub fn tensor(&self, name: &str) -> Option<Decoded<Tensor>> {
        let bytes = self.attribute(name)?.t.clone()?;
        Some(Decoded {
            view: decode(&bytes).ok()?,
            bytes,
        })
    }
}

#[derive(Message)]
pub(super) struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(int64, tag = "3")]
    pub i: i64,
    #[prost(bytes = "bytes", tag = "4")]
    pub s: Bytes,
    #[prost(bytes = "bytes", optional, tag = "5")]
    pub t: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "6")]
    pub g: Option<Bytes>,
    #[prost(float, repeated, tag = "7")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, tag = "8")]
    pub ints: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = "11")]
    pub graphs: Vec<Bytes>,
    /// Inside a function, the attribute of the call that gives this one its value.
    #[prost(string, tag = "21")]
    pub ref_attr_name: String,
}

#[derive(Message)]
pub(super) struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(message, repeated, tag = "13")]
    pub external_data: Vec<Entry>,
    #[prost(int32, tag = "14")]
    pub data_location: i32,
}

impl Tensor {
    pub fn elements(&self) -> u64 {
        self.dims
            .iter()
            .map(|&dim| dim.max(0) as u64)
            .fold(1, u64::saturating_mul)
    }
}

/// A tensor's elements. They are decoded only for small tensors.
#[derive(Message)]
pub(super) struct TensorData {
    #[prost(float, repeated, tag = "4")]
    pub float_data: Vec<f32>,
    #[prost(int32, repeated, tag = "5")]
    pub int32_data: Vec<i32>,
    #[prost(int64, repeated, tag = "7")]
    pub int64_data: Vec<i64>,
    #[prost(bytes = "bytes", tag = "9")]
    pub raw_data: Bytes,
}

#[derive(Message)]
pub(super) struct SparseTensor {
    #[prost(message, required, tag = "1")]
    pub values: Tensor,
    #[prost(int64, repeated, tag = "3")]
    pub dims: Vec<i64>,
}

#[derive(Message)]
pub(super) struct Entry {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

/// Any message that starts with a name: that of a value, an attribute or an opset's domain.
#[derive(Message)]
pub(super) struct Named {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Message)]
pub(super) struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub r#type: Option<Type>,
}

impl ValueInfo {
    pub fn tensor(&self) -> Option<&TensorType> {
        self.r#type.as_ref()?.tensor_type.as_ref()
    }
}

#[derive(Message)]
pub(super) struct Type {
    #[prost(message, optional, tag = "1")]
    pub tensor_type: Option<TensorType>,
}

#[derive(Message)]
pub(super) struct TensorType {
    #[prost(int32, tag = "1")]
    pub elem_type: i32,
    #[prost(message, optional, tag = "2")]
    pub shape: Option<Shape>,
}

#[derive(Message)]
pub(super) struct Shape {
    #[prost(message, repeated, tag = "1")]
    pub dim: Vec<Dimension>,
}

#[derive(Message)]
pub(super) struct Dimension {
    #[prost(int64, optional, tag = "1")]
    pub dim_value: Option<i64>,
    #[prost(string, tag = "2")]
    pub dim_param: String,
}

const DATA_TYPES: [(i32, ElementType); 13] = [
    (1, ElementType::F32),
    (2, ElementType::U8),
    (3, ElementType::I8),
    (4, ElementType::U16),
    (5, ElementType::I16),
    (6, ElementType::I32),
    (7, ElementType::I64),
    (9, ElementType::Bool),
    (10, ElementType::F16),
    (11, ElementType::F64),
    (12, ElementType::U32),
    (13, ElementType::U64),
    (16, ElementType::BF16),
];
pub(super) const STRING: ElementType = ElementType::Onnx(8);

pub(super) fn element_type(code: impl TryInto<i32>) -> Option<ElementType> {
    let code = code.try_into().ok().filter(|&code| code > 0)?;
    let known = DATA_TYPES.iter().find(|(known, _)| *known == code);
    Some(known.map_or(ElementType::Onnx(code), |&(_, element)| element))
}

pub(super) fn data_type(element: ElementType) -> i32 {
    match element {
        ElementType::Onnx(code) => code,
        _ => DATA_TYPES
            .iter()
            .find(|(_, known)| *known == element)
            .map_or(0, |&(code, _)| code),
    }
}
