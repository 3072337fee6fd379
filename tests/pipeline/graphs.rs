//! Graphs of single numbers, and an interpreter that differentiates them.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use rallier::pipeline::{ElementType, Graph, Node, Parameter, Value};
use std::collections::BTreeMap;

pub type Numbers = BTreeMap<String, f64>;

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Names that start with `i` are integers.
pub fn value(name: &str) -> Value {
    let element = if name.starts_with('i') {
        ElementType::I64
    } else {
        ElementType::F64
    };
    Value::new(name, element, [1])
}

/// A graph from lines such as `a = x w`. The input is `x`; names from `w` are trainable and names
/// from `c` frozen; each node has its output's name; and the last is the loss.
pub fn graph(lines: &[&str]) -> Graph {
    let mut graph = Graph::default();
    graph.inputs.push(value("x"));
    for line in lines {
        let (name, inputs) = line.split_once(" =").unwrap();
        for input in inputs
            .split_whitespace()
            .filter(|input| input.starts_with(['w', 'c']))
        {
            let mut parameter = Parameter::frozen(value(input));
            parameter.trainable = input.starts_with('w');
            if !graph.parameters.contains(&parameter) {
                graph.parameters.push(parameter);
            }
        }
        graph
            .nodes
            .push(Node::new(name, inputs.split_whitespace(), [value(name)]));
        graph.loss = Some(name.into());
    }
    graph
}

/// A chain of nodes, with random side inputs, constant-only nodes, integers, costs and sizes.
pub fn random_graph(length: std::ops::Range<usize>) -> impl Strategy<Value = Graph> {
    let node = (
        prop::collection::vec(any::<Index>(), 0..3),
        0..6u8,
        0..9u64,
        0..9u64,
    );
    (prop::collection::vec(node, length), any::<[u8; 5]>()).prop_map(|(nodes, weights)| {
        let mut graph = graph(&["n = x w0 w1 w2 w3 c"]);
        graph.nodes.clear();
        for (parameter, bytes) in graph.parameters.iter_mut().zip(weights) {
            parameter.value.bytes = bytes.into();
        }
        let mut constants: Vec<_> = graph
            .parameters
            .iter()
            .map(|p| p.value.name.clone())
            .collect();
        let mut all = [constants.clone(), vec!["x".into()]].concat();
        let mut last = "x".to_owned();
        for (number, (picks, kind, compute, bytes)) in nodes.into_iter().enumerate() {
            let mut inputs: Vec<_> = picks.iter().map(|pick| pick.get(&all).clone()).collect();
            if let (0, [pick, ..]) = (kind, &picks[..]) {
                let name = format!("k{number}");
                graph
                    .nodes
                    .push(Node::new(&name, [pick.get(&constants)], [value(&name)]));
                constants.push(name.clone());
                all.push(name.clone());
                inputs.push(name);
            }
            let name = format!("n{number}.");
            inputs.push(std::mem::replace(&mut last, name.clone()));
            let mut outputs = vec![value(&name)];
            outputs[0].bytes = bytes;
            match kind {
                1 => outputs.push(value(&format!("i{number}"))),
                2 => outputs.push(value(&format!("second{number}"))),
                3 => graph.outputs.push(name.clone()),
                _ => {}
            }
            all.extend(outputs.iter().map(|output| output.name.clone()));
            graph
                .nodes
                .push(Node::new(name, inputs, outputs).costing(compute));
        }
        graph.loss = Some(last);
        graph
    })
}

/// Some number for each input and parameter.
pub fn givens(graph: &Graph, x: f64) -> Numbers {
    let weights = graph
        .parameters
        .iter()
        .map(|parameter| &parameter.value.name);
    let weights = weights
        .zip(1..)
        .map(|(name, k)| (name.clone(), 0.7 / f64::from(k)));
    weights.chain([("x".into(), x)]).collect()
}

/// Output `k` of a node is the sine of `k` plus a weighted sum of its inputs.
fn angle(node: &Node, k: usize, values: &Numbers) -> f64 {
    let terms = node
        .inputs
        .iter()
        .zip(1..)
        .map(|(input, j)| values[input] * f64::from(j));
    k as f64 + terms.sum::<f64>()
}

/// Runs `graph`. It sees only those of `offered` that it declares.
pub fn forward(graph: &Graph, offered: &Numbers) -> Numbers {
    let declared = graph
        .inputs
        .iter()
        .chain(graph.parameters.iter().map(|p| &p.value));
    let mut values: Numbers = declared
        .map(|v| (v.name.clone(), offered[&v.name]))
        .collect();
    for node in &graph.nodes {
        for (k, output) in node.outputs.iter().enumerate() {
            let sine = angle(node, k, &values).sin();
            let whole = output.element == Some(ElementType::I64);
            values.insert(
                output.name.clone(),
                if whole { sine.signum() } else { sine },
            );
        }
    }
    values
}

/// The gradient of every value, starting from `gradients`.
pub fn backward(graph: &Graph, values: &Numbers, mut gradients: Numbers) -> Numbers {
    for node in graph.nodes.iter().rev() {
        let floats = node
            .outputs
            .iter()
            .enumerate()
            .filter(|(_, o)| o.element != Some(ElementType::I64));
        for (k, output) in floats {
            let slope = gradients.get(&output.name).unwrap_or(&0.0) * angle(node, k, values).cos();
            for (input, j) in node.inputs.iter().zip(1..) {
                *gradients.entry(input.clone()).or_default() += slope * f64::from(j);
            }
        }
    }
    gradients
}

#[track_caller]
pub fn assert_close(found: Option<&f64>, expected: Option<&f64>) {
    let (found, expected) = (found.unwrap_or(&0.0), expected.unwrap_or(&0.0));
    assert!(
        (found - expected).abs() <= 1e-9 * expected.abs().max(1.0),
        "{found} != {expected}"
    );
}
