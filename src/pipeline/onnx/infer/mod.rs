//! Infers every value's type and shape, and every node's cost.
//!
//! The rules for shapes are those of `rten-shape-inference`. Nothing here fails: what cannot be
//! inferred is taken from the file's declarations, or stays unknown.

mod constant;
mod cost;
mod shapes;
mod symbols;
mod types;
mod windows;

use super::body::{Body, Operation};
use super::proto::{self, ValueInfo};
use crate::Result;
use crate::pipeline::split::running_order;
use crate::pipeline::value::nominal_length;
use crate::pipeline::{ElementType, Graph, Node, Parameter, Value};
use rten_shape_inference::{SymExpr, SymTensor};
use std::collections::{BTreeMap, HashMap, HashSet};
use symbols::{Symbols, shape_only, unknown};

/// What is known of a value.
#[derive(Clone)]
struct Fact {
    element: Option<ElementType>,
    tensor: SymTensor,
    /// Its nominal number of elements, which is a guess if the shape is unknown.
    elements: u64,
}

impl Fact {
    fn unknown() -> Self {
        Self {
            element: None,
            tensor: unknown(),
            elements: 1,
        }
    }
}

/// The values of one graph.
#[derive(Default)]
struct Scope<'a> {
    facts: HashMap<&'a str, Fact>,
    declared: HashMap<&'a str, &'a ValueInfo>,
}

struct Inference<'a> {
    symbols: Symbols,
    /// The main graph, and the subgraphs down to the one being read.
    scopes: Vec<Scope<'a>>,
}

/// The symbolic axes of the inputs, with their nominal lengths.
pub(super) fn input_dims(body: &Body) -> BTreeMap<String, u64> {
    let shapes = body
        .inputs
        .iter()
        .filter_map(|input| input.view.tensor()?.shape.as_ref());
    let dims = shapes.flat_map(|shape| shape.dim.iter().enumerate()).rev();
    let named = dims.filter(|(_, dim)| dim.dim_value.is_none() && !dim.dim_param.is_empty());
    named
        .map(|(axis, dim)| (dim.dim_param.clone(), nominal_length(axis, &dim.dim_param)))
        .collect()
}

pub(super) fn graph(body: &Body, dims: &BTreeMap<String, u64>) -> Result<Graph> {
    let mut graph = untyped_graph(body);
    let mut inference = Inference {
        symbols: Symbols::new(dims),
        scopes: Vec::new(),
    };
    inference.enter(body, &[]);
    for number in running_order(&graph)? {
        graph.nodes[number].compute = inference.run(&body.operations[number]);
    }

    let parameters = graph
        .parameters
        .iter_mut()
        .map(|parameter| &mut parameter.value);
    let computed = graph.nodes.iter_mut().flat_map(|node| &mut node.outputs);
    for value in graph.inputs.iter_mut().chain(parameters).chain(computed) {
        let fact = inference.fact(&value.name);
        value.element = fact.element;
        value.shape = symbols::declared_shape(&fact.tensor);
        value.bytes = fact
            .element
            .map_or(0, |element| element.bytes(fact.elements));
    }
    Ok(graph)
}

fn untyped_graph(body: &Body) -> Graph {
    let tensors = body.stored.iter().map(|stored| &stored.tensor.view);
    let stored: HashSet<_> = tensors.clone().map(|tensor| &tensor.name).collect();
    let inputs = body.inputs.iter().map(|input| &input.view.name);
    let parameters = tensors.map(|tensor| Parameter {
        value: Value::untyped(&tensor.name),
        trainable: tensor.elements() > 1
            && proto::element_type(tensor.data_type).is_some_and(ElementType::is_float),
    });
    let nodes = body.operations.iter().map(|operation| Node {
        random: operation.is_random(),
        ..Node::new(
            operation.name(),
            operation.reads(),
            operation.writes().map(Value::untyped),
        )
    });
    Graph {
        inputs: inputs
            .filter(|name| !stored.contains(name))
            .map(Value::untyped)
            .collect(),
        parameters: parameters.collect(),
        nodes: nodes.collect(),
        outputs: body
            .outputs
            .iter()
            .map(|output| output.view.name.clone())
            .collect(),
        loss: None,
    }
}

impl<'a> Inference<'a> {
    fn fact(&self, name: &str) -> Fact {
        let found = self
            .scopes
            .iter()
            .rev()
            .find_map(|scope| scope.facts.get(name));
        found.cloned().unwrap_or_else(Fact::unknown)
    }

    /// Opens the scope of `body`. `given` is what its caller knows of its inputs.
    fn enter(&mut self, body: &'a Body, given: &[Fact]) {
        let declared = body
            .value_infos
            .iter()
            .chain(&body.outputs)
            .chain(&body.inputs);
        let declared = declared
            .map(|info| (info.view.name.as_str(), &info.view))
            .collect();
        self.scopes.push(Scope {
            declared,
            ..Scope::default()
        });
        for (place, input) in body.inputs.iter().enumerate() {
            self.record(
                &input.view.name,
                given.get(place).cloned().unwrap_or_else(Fact::unknown),
            );
        }
        for stored in &body.stored {
            let fact = constant::stored(&stored.tensor);
            self.record(&stored.tensor.view.name, fact);
        }
    }

    /// Notes `fact`, and fills its gaps from the file's declaration. Inferred lengths win, since
    /// tools that edit a model often leave stale declarations behind.
    fn record(&mut self, name: &'a str, mut fact: Fact) {
        let Some(scope) = self.scopes.last_mut() else {
            return;
        };
        if let Some(declared) = scope.declared.get(name).and_then(|info| info.tensor()) {
            fact.element = proto::element_type(declared.elem_type).or(fact.element);
            if let Some(shape) = &declared.shape {
                fact.tensor = self.symbols.complete(fact.tensor, &shape.dim);
            }
        }
        if let Some(lengths) = self.symbols.lengths(&fact.tensor) {
            fact.elements = lengths.into_iter().fold(1, u64::saturating_mul);
        }
        scope.facts.insert(name, fact);
    }

    /// Infers the outputs of `operation`, and returns its cost.
    fn run(&mut self, operation: &'a Operation) -> u64 {
        let node = &operation.node;
        let inputs = node
            .input
            .iter()
            .map(|name| (!name.is_empty()).then(|| self.fact(name)));
        let inputs: Vec<_> = inputs.collect();
        let (mut outputs, inner_cost) = match node.op() {
            "Constant" => (vec![constant::of_node(node)], 0),
            "If" | "Loop" | "Scan" => self.control_flow(operation, &inputs),
            _ => (self.plain(node, &inputs), 0),
        };
        outputs.resize(node.output.len(), Fact::unknown());
        for (name, fact) in node
            .output
            .iter()
            .zip(outputs)
            .filter(|(name, _)| !name.is_empty())
        {
            self.record(name, fact);
        }
        let outputs: Vec<_> = operation.writes().map(|name| self.fact(name)).collect();
        cost::cost(node, &inputs, &outputs, &self.symbols).saturating_add(inner_cost)
    }

    fn plain(&mut self, node: &proto::Node, inputs: &[Option<Fact>]) -> Vec<Fact> {
        let mut tensors = shapes::infer(node, inputs, &mut self.symbols);
        tensors.resize(node.output.len(), unknown());
        let first = inputs.first().and_then(Option::as_ref);
        let like = first
            .and_then(|first| self.symbols.lengths(&first.tensor))
            .unwrap_or_default();
        let elements = first.map_or(1, |first| first.elements);
        let element_of = |place: usize| inputs.get(place)?.as_ref()?.element;
        let facts = tensors.into_iter().enumerate().map(|(place, tensor)| {
            let element = types::infer(node, place, element_of);
            // The rules do integer arithmetic, so their values say nothing about floats.
            let exact = matches!(
                element,
                Some(ElementType::I64 | ElementType::I32 | ElementType::Bool)
            );
            let tensor = if exact { tensor } else { shape_only(&tensor) };
            Fact {
                element,
                tensor: self.symbols.normalise(&tensor, &like),
                elements,
            }
        });
        facts.collect()
    }

    /// The outputs of a node with subgraphs, and the cost of its costliest one.
    fn control_flow(
        &mut self,
        operation: &'a Operation,
        inputs: &[Option<Fact>],
    ) -> (Vec<Fact>, u64) {
        // Shapes may change from turn to turn of a loop, so only types enter a body.
        let type_only = |element| Fact {
            element,
            ..Fact::unknown()
        };
        let given: Vec<_> = inputs
            .iter()
            .map(|input| type_only(input.as_ref().and_then(|i| i.element)))
            .collect();
        let mut results = Vec::new();
        let mut cost = 0;
        for body in &operation.bodies {
            self.enter(body, &given);
            let costs = body.operations.iter().map(|inner| self.run(inner));
            cost = costs.fold(0, u64::saturating_add).max(cost);
            results.push(
                body.outputs
                    .iter()
                    .map(|o| self.fact(&o.view.name))
                    .collect::<Vec<_>>(),
            );
            self.scopes.pop();
        }
        match (operation.node.op(), &results[..]) {
            ("If", [one, other]) => (
                one.iter()
                    .zip(other)
                    .map(|(a, b)| self.either(a, b))
                    .collect(),
                cost,
            ),
            (op @ ("Loop" | "Scan"), [results]) => {
                let first = inputs.first().and_then(Option::as_ref);
                let turns = match first.and_then(|first| first.tensor.values()) {
                    // The largest count stands for a loop that only its condition ends.
                    Some([SymExpr::Value(turns @ 1..=0x7fff_fffe)]) if op == "Loop" => {
                        *turns as u64
                    }
                    _ => 1,
                };
                let results = results.iter().skip(usize::from(op == "Loop"));
                let facts = results.map(|fact| Fact {
                    tensor: unknown(),
                    ..fact.clone()
                });
                (facts.collect(), cost.saturating_mul(turns))
            }
            _ => (Vec::new(), cost),
        }
    }

    /// What holds whichever branch is taken.
    fn either(&mut self, one: &Fact, other: &Fact) -> Fact {
        let tensor = match (one.tensor.shape(), other.tensor.shape()) {
            (Some(a), Some(b)) if a.len() == b.len() => {
                let dims = a.zip(b).map(|(a, b)| {
                    if a == b {
                        a
                    } else {
                        self.symbols.about(&a.max(&b))
                    }
                });
                SymTensor::from_shape(dims.collect())
            }
            _ => unknown(),
        };
        Fact {
            element: one.element.or(other.element),
            tensor,
            elements: one.elements.max(other.elements),
        }
    }
}
