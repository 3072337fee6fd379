//! Writes one stage as an ONNX model. All but the declarations of its values is copied.

use super::body::Body;
use super::external::DataFile;
use super::proto::field::*;
use super::proto::{self, Decoded, Dimension, Shape, TensorType, Type, ValueInfo};
use super::visit::{Kind, TensorVisitor};
use super::wire::MessageBuilder;
use super::{Model, check_size, io_error, refuse};
use crate::Result;
use crate::pipeline::{Dim, Graph, Value};
use prost::bytes::Bytes;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

/// The fields of a graph that differ from stage to stage.
const DIVIDED: [usize; 7] = [
    GRAPH_NODE,
    GRAPH_INITIALIZER,
    GRAPH_SPARSE_INITIALIZER,
    GRAPH_INPUT,
    GRAPH_OUTPUT,
    GRAPH_VALUE_INFO,
    GRAPH_QUANTIZATION,
];

fn model_name(stage: usize) -> String {
    format!("stage{stage}.onnx")
}

fn data_name(stage: usize) -> String {
    format!("stage{stage}.onnx.data")
}

/// Writes `model` into `folder`, with `graph` in place of its own, and the data that it needs.
pub(super) fn write_stage(
    model: &Model,
    graph: &Bytes,
    stage: usize,
    folder: &Path,
) -> Result<PathBuf> {
    let mut data = DataFile::new(model.folder.as_ref(), folder, data_name(stage));
    let mut visitor = TensorVisitor::new(|tensor: &Bytes| data.copy_tensor(tensor));
    let rest = MessageBuilder::without(&model.bytes, &[MODEL_GRAPH, MODEL_TRAINING_INFO])?;
    let mut builder = visitor.rewrite(Kind::Model, &rest.finish())?;
    builder.push_field(MODEL_GRAPH, visitor.rewrite(Kind::Graph, graph)?);

    check_size(builder.length as u64)
        .map_err(|error| refuse(format!("stage {stage}: {}", error.message())))?;

    let path = folder.join(model_name(stage));
    let written = File::create(&path).and_then(|file| {
        let mut file = BufWriter::new(file);
        builder
            .pieces
            .iter()
            .try_for_each(|piece| file.write_all(piece))?;
        file.flush()
    });
    written.map_err(|error| io_error("write", &path, error))?;
    Ok(path)
}

/// All of `body`, with each node's number before its name.
pub(super) fn numbered_graph(body: &Body) -> Result<Bytes> {
    let mut graph = MessageBuilder::without(&body.bytes, &[GRAPH_NODE])?;
    for (_, constant) in body
        .stored
        .iter()
        .map(|stored| &stored.field)
        .filter(|(field, _)| *field == GRAPH_NODE)
    {
        graph.push_field(GRAPH_NODE, constant.clone());
    }
    for (number, operation) in body.operations.iter().enumerate() {
        let mut node = MessageBuilder::without(&operation.bytes, &[NODE_NAME])?;
        node.push_text(NODE_NAME, &format!("#{number}#{}", operation.name()));
        graph.push_field(GRAPH_NODE, node);
    }
    Ok(graph.finish())
}

/// The part of `body` that `stage` keeps. `nodes` are the places of its nodes in `body`.
pub(super) fn stage_graph(body: &Body, stage: &Graph, nodes: &[usize]) -> Result<Bytes> {
    let computed = stage.nodes.iter().flat_map(|node| &node.outputs);
    let parameters = stage.parameters.iter().map(|parameter| &parameter.value);
    let values = computed.chain(parameters).chain(&stage.inputs);
    let values: HashMap<_, _> = values.map(|value| (value.name.as_str(), value)).collect();
    let kept = |name: &String| values.contains_key(name.as_str());

    let mut graph = MessageBuilder::without(&body.bytes, &DIVIDED)?;
    for stored in body
        .stored
        .iter()
        .filter(|stored| kept(&stored.tensor.view.name))
    {
        graph.push_field(stored.field.0, stored.field.1.clone());
    }
    for &node in nodes {
        graph.push_field(GRAPH_NODE, body.operations[node].bytes.clone());
    }

    let mut declared = HashSet::new();
    // Initializers that the model lists as inputs stay listed: old files need that.
    for input in body.inputs.iter().filter(|input| kept(&input.view.name)) {
        declared.insert(&input.view.name);
        graph.push_field(GRAPH_INPUT, input.bytes.clone());
    }
    for received in stage
        .inputs
        .iter()
        .filter(|input| declared.insert(&input.name))
    {
        graph.push_field(GRAPH_INPUT, declaration(received));
    }
    let results: HashMap<_, _> = body
        .outputs
        .iter()
        .map(|o| (&o.view.name, &o.bytes))
        .collect();
    for name in &stage.outputs {
        declared.insert(name);
        let original = results.get(name).map(|&bytes| bytes.clone());
        graph.push_field(
            GRAPH_OUTPUT,
            original.unwrap_or_else(|| declaration(values[name.as_str()])),
        );
    }
    for info in &body.value_infos {
        if kept(&info.view.name) && !declared.contains(&info.view.name) {
            graph.push_field(
                GRAPH_VALUE_INFO,
                confirmed(info, values[info.view.name.as_str()])?,
            );
        }
    }
    for annotation in body
        .annotations
        .iter()
        .filter(|annotation| kept(&annotation.view.name))
    {
        graph.push_field(GRAPH_QUANTIZATION, annotation.bytes.clone());
    }
    Ok(graph.finish())
}

/// `info` without the lengths that may be stale. A runtime would fold them into its results.
fn confirmed(info: &Decoded<ValueInfo>, value: &Value) -> Result<MessageBuilder> {
    let Some(declared) = info.view.tensor().and_then(|tensor| tensor.shape.as_ref()) else {
        return Ok(info.bytes.clone().into());
    };
    let mut value = value.clone();
    let same_rank = value
        .shape
        .as_mut()
        .filter(|shape| shape.len() == declared.dim.len());
    for (dim, declared) in same_rank.into_iter().flatten().zip(&declared.dim) {
        if !declared.dim_param.is_empty() {
            *dim = Dim::Symbol(declared.dim_param.clone());
        }
    }
    let mut result = MessageBuilder::without(&info.bytes, &[VALUE_NAME, VALUE_TYPE])?;
    result.push(declaration(&value));
    Ok(result)
}

fn declaration(value: &Value) -> Bytes {
    let dimension = |dim: &Dim| match dim {
        Dim::Fixed(length) => Dimension {
            dim_value: Some(*length as i64),
            ..Default::default()
        },
        Dim::Symbol(name) => Dimension {
            dim_param: name.clone(),
            ..Default::default()
        },
        Dim::Unknown => Dimension::default(),
    };
    let tensor_type = value.element.map(|element| TensorType {
        elem_type: proto::data_type(element),
        shape: value.shape.as_ref().map(|shape| Shape {
            dim: shape.iter().map(dimension).collect(),
        }),
    });
    proto::encode(&ValueInfo {
        name: value.name.clone(),
        r#type: Some(Type { tensor_type }),
    })
}
