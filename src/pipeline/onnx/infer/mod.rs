//! Infers every value's type and shape, and every node's cost.
//!
//! The rules for shapes are those of `rten-shape-inference`. Nothing here fails: what cannot be
//! inferred stays unknown.
//!
//! The graph is read twice. The shapes that stages declare come from a reading that takes only what
//! is certain. Costs and sizes come from one that also believes the file's declarations, which
//! tools that edit a model often leave stale.

mod constant;
mod control_flow;
mod cost;
mod ranks;
mod shapes;
mod symbols;
mod types;
mod windows;

use super::body::{Body, Operation};
use super::proto::{self, ValueInfo};
use crate::Result;
use crate::pipeline::split::Index;
use crate::pipeline::value::{Cut, nominal_length};
use crate::pipeline::{CostSource, ElementType, Graph, Node, Parameter, Value};
use rten_shape_inference::SymTensor;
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

#[derive(Clone, Copy, Default)]
struct Cost {
    compute: u64,
    guessed: bool,
}

/// How much of a value's declaration is believed.
#[derive(Clone, Copy, PartialEq)]
enum Belief {
    Type,
    Rank,
    Shape,
}

struct Inference<'a> {
    /// Whether this is the reading that takes only what is certain.
    certain: bool,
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

/// If `overridable`, an initializer that is listed as an input is only a default.
pub(super) fn graph(body: &Body, dims: &BTreeMap<String, u64>, overridable: bool) -> Result<Graph> {
    let mut graph = untyped_graph(body);
    let [mut certain, mut likely] = [true, false].map(|certain| {
        let mut inference = Inference {
            certain,
            symbols: Symbols::new(dims),
            scopes: Vec::new(),
        };
        inference.enter(body);
        for input in &body.inputs {
            if (certain && overridable)
                || !inference.scopes[0].facts.contains_key(&*input.view.name)
            {
                let element = inference.fact(&input.view.name).element;
                inference.record(
                    &input.view.name,
                    Fact {
                        element,
                        ..Fact::unknown()
                    },
                    Belief::Shape,
                );
            }
        }
        inference
    });
    for number in Index::new(&graph)?.order {
        certain.run(&body.operations[number]);
        let Cost { compute, guessed } = likely.run(&body.operations[number]);
        let node = &mut graph.nodes[number];
        (node.compute, node.guessed) = (compute, guessed && compute > 0);
    }
    graph.costs = Some(CostSource::Estimated {
        nodes: graph.nodes.len(),
        guessed_nodes: graph.nodes.iter().filter(|node| node.guessed).count(),
    });

    // If an input has no shape, ONNX's checker refuses the model itself.
    let checkable = body
        .inputs
        .iter()
        .filter_map(|input| input.view.tensor())
        .all(|tensor| tensor.shape.is_some());
    let parameters = graph
        .parameters
        .iter_mut()
        .map(|parameter| &mut parameter.value);
    let computed = graph.nodes.iter_mut().flat_map(|node| &mut node.outputs);
    for value in graph.inputs.iter_mut().chain(parameters).chain(computed) {
        let fact = likely.fact(&value.name);
        value.element = fact.element;
        value.bytes = fact
            .element
            .map_or(0, |element| element.bytes(fact.elements));
        value.shape = symbols::declared_shape(&certain.fact(&value.name).tensor);
        if value.shape.is_none() && checkable {
            value.cut = Cut::UnknownRank;
        }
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
        ..Graph::default()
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

    /// Opens the scope of `body`, with its stored tensors.
    fn enter(&mut self, body: &'a Body) {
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
        for stored in &body.stored {
            let fact = constant::stored(&stored.tensor);
            self.record(&stored.tensor.view.name, fact, Belief::Type);
        }
    }

    /// Notes `fact`, and fills its gaps from the file's declaration.
    fn record(&mut self, name: &'a str, mut fact: Fact, belief: Belief) {
        let Some(scope) = self.scopes.last_mut() else {
            return;
        };
        if let Some(declared) = scope.declared.get(name).and_then(|info| info.tensor()) {
            fact.element = proto::element_type(declared.elem_type).or(fact.element);
            match &declared.shape {
                Some(shape) if !self.certain || belief == Belief::Shape => {
                    fact.tensor = self.symbols.complete(fact.tensor, &shape.dim);
                }
                Some(shape) if belief == Belief::Rank && fact.tensor.ndim().is_none() => {
                    fact.tensor = self.symbols.of_rank(shape.dim.len());
                }
                _ => {}
            }
        }
        if let Some(lengths) = self.symbols.lengths(&fact.tensor) {
            fact.elements = lengths.into_iter().fold(1, u64::saturating_mul);
        }
        scope.facts.insert(name, fact);
    }

    /// Infers the outputs of `operation`, and returns its cost.
    fn run(&mut self, operation: &'a Operation) -> Cost {
        let node = &operation.node;
        let inputs = node
            .input
            .iter()
            .map(|name| (!name.is_empty()).then(|| self.fact(name)));
        let inputs: Vec<_> = inputs.collect();
        let (mut outputs, inner_cost) = match node.op() {
            "Constant" => (vec![constant::of_node(node)], Cost::default()),
            "If" | "Loop" | "Scan" => self.control_flow(operation, &inputs),
            _ => (self.plain(node, &inputs), Cost::default()),
        };
        let has_rank = |input: &Fact| input.element.is_none() || input.tensor.ndim().is_some();
        let belief = match ranks::can_vary(node.op()) || !inputs.iter().flatten().all(has_rank) {
            true => Belief::Type,
            false => Belief::Rank,
        };
        outputs.resize(node.output.len(), Fact::unknown());
        for (name, fact) in node
            .output
            .iter()
            .zip(outputs)
            .filter(|(name, _)| !name.is_empty())
        {
            self.record(name, fact, belief);
        }
        let outputs: Vec<_> = operation.writes().map(|name| self.fact(name)).collect();
        let mut facts = inputs.iter().flatten().chain(&outputs);
        Cost {
            compute: cost::cost(node, &inputs, &outputs, &self.symbols)
                .saturating_add(inner_cost.compute),
            guessed: inner_cost.guessed
                || node.op().is_empty()
                || facts.any(|fact| self.symbols.is_guess(&fact.tensor)),
        }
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
            let rank = tensor
                .ndim()
                .is_none()
                .then(|| ranks::infer(node, place, inputs));
            let tensor = rank
                .flatten()
                .map_or(tensor, |rank| self.symbols.of_rank(rank));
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
}
