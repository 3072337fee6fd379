//! Replaces each call of a function that the file defines with that function's nodes.

use super::body::Body;
use super::proto::field::*;
use super::proto::{self, Attribute, Function, Named, Node, Tensor, decode, decode_all};
use super::wire::{MessageBuilder, fields};
use super::{check_size, refuse};
use crate::Result;
use prost::bytes::Bytes;
use std::collections::{HashMap, HashSet};

/// How deep calls and the subgraphs among them may be nested. It bounds the recursion here.
const MAX_DEPTH: usize = 64;
/// The most nodes that all calls together may stand for.
const MAX_NODES: usize = 1_000_000;

/// `model` with `graph` inlined, or `None` if it defines no function that could be.
pub(super) fn inline(bytes: &Bytes, model: &proto::Model, graph: &Bytes) -> Result<Option<Bytes>> {
    // Runtimes have kernels of their own for these domains, and prefer them to a function.
    let (builtin, local): (Vec<_>, Vec<_>) = decode_all::<Function>(&model.functions)?
        .into_iter()
        .partition(|f| matches!(f.view.domain.as_str(), "" | "ai.onnx" | "com.microsoft"));
    if local.is_empty() {
        return Ok(None);
    }
    let functions = local.iter().map(|function| &function.view);
    let mut inliner = Inliner {
        functions: functions
            .clone()
            .map(|f| ([&*f.domain, &f.name, &f.overload], f))
            .collect(),
        values: Names::default(),
        nodes: Names::default(),
        inlined_nodes: 0,
        inlined_bytes: 0,
    };
    inliner.reserve_names(&Body::decode(graph)?);

    // The functions that stay may call the others.
    let dropped: &[_] = match builtin.is_empty() {
        true => &[MODEL_GRAPH, MODEL_FUNCTION],
        false => &[MODEL_GRAPH],
    };
    let mut inlined = MessageBuilder::without(bytes, dropped)?;
    inlined.push_field(MODEL_GRAPH, inliner.graph(graph, &mut Scope::default())?);
    let domain = |opset| {
        decode(opset).map(|n: Named| {
            if n.name == "ai.onnx" {
                String::new()
            } else {
                n.name
            }
        })
    };
    let mut domains = model
        .opset_import
        .iter()
        .map(domain)
        .collect::<Result<HashSet<_>>>()?;
    for opset in functions.flat_map(|function| &function.opset_import) {
        if domains.insert(domain(opset)?) {
            inlined.push_field(MODEL_OPSET, opset.clone());
        }
    }
    Ok(Some(inlined.finish()))
}

struct Inliner<'a> {
    functions: HashMap<[&'a str; 3], &'a Function>,
    values: Names,
    nodes: Names,
    inlined_nodes: usize,
    inlined_bytes: usize,
}

/// One call of a function, or the main graph.
#[derive(Default)]
struct Scope {
    /// The name of the call, which goes before the function's own names.
    prefix: Option<String>,
    values: HashMap<String, String>,
    attributes: HashMap<String, Bytes>,
    depth: usize,
}

/// The names in use, each with how often it was asked for.
#[derive(Default)]
struct Names(HashMap<String, usize>);

impl Names {
    fn unique(&mut self, mut name: String) -> String {
        while let Some(count) = self.0.get_mut(&name) {
            *count += 1;
            name += &format!("_{count}");
        }
        self.0.insert(name.clone(), 1);
        name
    }
}

impl Inliner<'_> {
    fn reserve_names(&mut self, body: &Body) {
        let inputs = body.inputs.iter().map(|input| &input.view.name);
        let stored = body.stored.iter().map(|stored| &stored.tensor.view.name);
        let computed = body.operations.iter().flat_map(|o| &o.node.output);
        let names = inputs.chain(stored).chain(computed);
        self.values.0.extend(names.map(|name| (name.clone(), 1)));
        for operation in &body.operations {
            self.nodes.0.insert(operation.name().into(), 1);
            operation
                .bodies
                .iter()
                .for_each(|inner| self.reserve_names(inner));
        }
    }

    /// What the value `name` of `scope` is called after inlining.
    fn value(&mut self, name: &str, scope: &mut Scope) -> Result<String> {
        let Some(prefix) = scope.prefix.as_ref().filter(|_| !name.is_empty()) else {
            return Ok(name.into());
        };
        let entry = scope.values.entry(name.into());
        let name = entry.or_insert_with(|| self.values.unique(format!("{prefix}/{name}")));
        self.count(name.len())?;
        Ok(name.clone())
    }

    fn count(&mut self, bytes: usize) -> Result<()> {
        self.inlined_bytes += bytes;
        check_size(self.inlined_bytes as u64)
            .map_err(|error| refuse(format!("with its functions inlined, {}", error.message())))
    }

    fn graph(&mut self, graph: &Bytes, scope: &mut Scope) -> Result<MessageBuilder> {
        let mut result = MessageBuilder::default();
        for field in fields(graph) {
            let field = field?;
            let content = match (field.number, &field.content) {
                (GRAPH_NODE, Some(node)) => {
                    self.node(node, scope, &mut result)?;
                    continue;
                }
                (GRAPH_INPUT | GRAPH_OUTPUT | GRAPH_VALUE_INFO, Some(info))
                    if scope.prefix.is_some() =>
                {
                    renamed(
                        info,
                        VALUE_NAME,
                        &self.value(&decode::<Named>(info)?.name, scope)?,
                    )?
                }
                (GRAPH_INITIALIZER, Some(tensor)) if scope.prefix.is_some() => renamed(
                    tensor,
                    TENSOR_NAME,
                    &self.value(&decode::<Tensor>(tensor)?.name, scope)?,
                )?,
                (GRAPH_SPARSE_INITIALIZER, _) if scope.prefix.is_some() => {
                    return Err(refuse(
                        "a function has a sparse initializer; make it dense".into(),
                    ));
                }
                _ => {
                    result.push(field.whole);
                    continue;
                }
            };
            result.push_field(field.number, content);
        }
        Ok(result)
    }

    /// Adds `bytes`, or the nodes that it stands for, to `graph`.
    fn node(&mut self, bytes: &Bytes, scope: &mut Scope, graph: &mut MessageBuilder) -> Result<()> {
        let mut node: Node = decode(bytes)?;
        let first_output = node.output.iter().find(|name| !name.is_empty());
        let mut name = match node.name.as_str() {
            "" => first_output.unwrap_or(&node.op_type).clone(),
            name => name.into(),
        };
        if let Some(prefix) = &scope.prefix {
            name = self.nodes.unique(format!("{prefix}/{name}"));
            node.name = name.clone();
            self.count(bytes.len() + name.len())?;
            self.inlined_nodes += 1;
            if self.inlined_nodes > MAX_NODES {
                return Err(refuse(format!(
                    "its functions stand for more than {MAX_NODES} nodes"
                )));
            }
        }
        for value in node.input.iter_mut().chain(&mut node.output) {
            *value = self.value(value, scope)?;
        }
        let mut attributes = Vec::new();
        for field in fields(bytes) {
            let field = field?;
            if let (NODE_ATTRIBUTE, Some(attribute)) = (field.number, &field.content) {
                attributes.extend(self.attribute(attribute, scope)?);
            }
        }

        if let Some(&function) = self
            .functions
            .get(&[&*node.domain, &node.op_type, &node.overload])
        {
            let inner = Scope {
                prefix: Some(name),
                values: HashMap::new(),
                attributes: attributes.into_iter().collect(),
                depth: deeper(scope.depth)?,
            };
            return self.call(function, &node, inner, graph);
        }
        let replaced = [NODE_INPUT, NODE_OUTPUT, NODE_NAME, NODE_ATTRIBUTE];
        let mut result = MessageBuilder::without(bytes, &replaced)?;
        node.input
            .iter()
            .for_each(|name| result.push_text(NODE_INPUT, name));
        node.output
            .iter()
            .for_each(|name| result.push_text(NODE_OUTPUT, name));
        result.push_text(NODE_NAME, &node.name);
        for (_, attribute) in attributes {
            result.push_field(NODE_ATTRIBUTE, attribute);
        }
        graph.push_field(GRAPH_NODE, result);
        Ok(())
    }

    fn call(
        &mut self,
        function: &Function,
        node: &Node,
        mut scope: Scope,
        graph: &mut MessageBuilder,
    ) -> Result<()> {
        if node.input.len() > function.input.len() || node.output.len() > function.output.len() {
            return Err(refuse(format!(
                "a call of {:?} has more inputs or outputs than that function",
                function.name
            )));
        }
        for default in &function.defaults {
            let mut outside = Scope {
                depth: scope.depth,
                ..Scope::default()
            };
            self.count(default.len())?;
            if let Some((name, value)) = self.attribute(default, &mut outside)? {
                scope.attributes.entry(name).or_insert(value);
            }
        }
        for (place, formal) in function.input.iter().enumerate() {
            let actual = node.input.get(place).cloned().unwrap_or_default();
            scope.values.insert(formal.clone(), actual);
        }
        let mut aliases = Vec::new();
        for (formal, actual) in function
            .output
            .iter()
            .zip(&node.output)
            .filter(|(_, a)| !a.is_empty())
        {
            match scope.values.get(formal) {
                Some(same) => aliases.push((same.clone(), actual)),
                None => _ = scope.values.insert(formal.clone(), actual.clone()),
            }
        }
        for info in decode_all::<Named>(&function.value_info)? {
            self.count(info.bytes.len())?;
            if !scope.values.contains_key(&info.view.name) {
                let name = self.value(&info.view.name, &mut scope)?;
                graph.push_field(GRAPH_VALUE_INFO, renamed(&info.bytes, VALUE_NAME, &name)?);
            }
        }
        for inner in &function.node {
            self.node(inner, &mut scope, graph)?;
        }
        for (input, output) in aliases {
            let mut identity = MessageBuilder::default();
            identity.push_text(NODE_INPUT, &input);
            identity.push_text(NODE_OUTPUT, output);
            identity.push_text(NODE_OP, "Identity");
            graph.push_field(GRAPH_NODE, identity);
        }
        Ok(())
    }

    /// The name and content of an attribute, unless it refers to one that the call leaves out.
    fn attribute(&mut self, bytes: &Bytes, scope: &mut Scope) -> Result<Option<(String, Bytes)>> {
        let Attribute {
            name,
            ref_attr_name,
            g,
            graphs,
            ..
        } = decode(bytes)?;
        if !ref_attr_name.is_empty() {
            let Some(given) = scope.attributes.get(&ref_attr_name) else {
                return Ok(None);
            };
            self.count(given.len())?;
            let content = renamed(given, ATTRIBUTE_NAME, &name)?.finish();
            return Ok(Some((name, content)));
        }
        if g.is_none() && graphs.is_empty() {
            return Ok(Some((name, bytes.clone())));
        }
        let mut result = MessageBuilder::without(bytes, &[ATTRIBUTE_GRAPH, ATTRIBUTE_GRAPHS])?;
        let several = graphs.iter().map(|graph| (ATTRIBUTE_GRAPHS, graph));
        scope.depth = deeper(scope.depth)?;
        for (number, graph) in g
            .iter()
            .map(|graph| (ATTRIBUTE_GRAPH, graph))
            .chain(several)
        {
            result.push_field(number, self.graph(graph, scope)?);
        }
        scope.depth -= 1;
        Ok(Some((name, result.finish())))
    }
}

fn deeper(depth: usize) -> Result<usize> {
    if depth == MAX_DEPTH {
        return Err(refuse(format!(
            "a function calls itself, or calls and subgraphs are nested more than {MAX_DEPTH} deep"
        )));
    }
    Ok(depth + 1)
}

fn renamed(message: &Bytes, field: usize, name: &str) -> Result<MessageBuilder> {
    let mut result = MessageBuilder::without(message, &[field])?;
    result.push_text(field, name);
    Ok(result)
}
