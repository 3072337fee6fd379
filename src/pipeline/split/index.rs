//! Checks a graph, and numbers its values, so that the passes work on arrays.

use super::refuse;
use crate::Result;
use crate::pipeline::{Graph, Value};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::pipeline) enum Source {
    Input,
    Parameter(usize),
    Node(usize),
}

pub(in crate::pipeline) struct Index<'a> {
    pub graph: &'a Graph,
    pub values: Vec<(&'a Value, Source)>,
    pub by_name: HashMap<&'a str, usize>,
    /// For each node, the values that it reads, each once. That includes what it reads through a
    /// node that is copied to its stage.
    pub reads: Vec<Vec<usize>>,
    /// For each node, the values that it computes.
    pub writes: Vec<Range<usize>>,
    /// The graph's outputs and its loss.
    pub results: Vec<usize>,
    pub loss: Option<usize>,
    /// The nodes that a result depends on, producers first and otherwise as they stand.
    pub order: Vec<usize>,
}

impl<'a> Index<'a> {
    pub fn new(graph: &'a Graph) -> Result<Self> {
        let mut values: Vec<_> = graph
            .inputs
            .iter()
            .map(|input| (input, Source::Input))
            .collect();
        let parameters = graph.parameters.iter().enumerate();
        values.extend(parameters.map(|(number, p)| (&p.value, Source::Parameter(number))));
        let mut writes = Vec::with_capacity(graph.nodes.len());
        for (number, node) in graph.nodes.iter().enumerate() {
            writes.push(values.len()..values.len() + node.outputs.len());
            values.extend(
                node.outputs
                    .iter()
                    .map(|value| (value, Source::Node(number))),
            );
        }

        let mut by_name = HashMap::with_capacity(values.len());
        for (number, (value, _)) in values.iter().enumerate() {
            if by_name.insert(value.name.as_str(), number).is_some() {
                return Err(refuse(format!(
                    "the value {:?} is defined twice",
                    value.name
                )));
            }
        }
        let mut reads = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            reads.push(resolve(&by_name, &node.inputs).map_err(|name| {
                refuse(format!(
                    "node {:?} reads {name:?}, which nothing defines",
                    node.name
                ))
            })?);
        }
        let results = resolve(&by_name, graph.outputs.iter().chain(&graph.loss))
            .map_err(|name| refuse(format!("nothing defines the graph's output {name:?}")))?;
        if results.is_empty() {
            return Err(refuse("the graph has neither an output nor a loss".into()));
        }
        let loss = graph.loss.as_deref().map(|name| by_name[name]);

        let order = Vec::new();
        let mut index = Self {
            graph,
            values,
            by_name,
            reads,
            writes,
            results,
            loss,
            order,
        };
        index.order = index.needed(index.sorted()?);
        for &node in &index.order {
            let copies = index.producers(node).filter(|&p| graph.nodes[p].copied);
            let behind: Vec<_> = copies.flat_map(|copy| index.reads[copy].clone()).collect();
            index.reads[node].extend(behind);
            index.reads[node].sort_unstable();
            index.reads[node].dedup();
        }
        Ok(index)
    }

    pub fn producer(&self, value: usize) -> Option<usize> {
        match self.values[value].1 {
            Source::Node(node) => Some(node),
            Source::Input | Source::Parameter(_) => None,
        }
    }

    pub fn producers(&self, node: usize) -> impl Iterator<Item = usize> {
        self.reads[node]
            .iter()
            .filter_map(|&value| self.producer(value))
    }

    pub fn name(&self, node: usize) -> &str {
        &self.graph.nodes[node].name
    }

    fn sorted(&self) -> Result<Vec<usize>> {
        let count = self.reads.len();
        let mut consumers = vec![Vec::new(); count];
        let mut waiting = vec![0usize; count];
        for (node, waiting) in waiting.iter_mut().enumerate() {
            for producer in self.producers(node) {
                consumers[producer].push(node);
                *waiting += 1;
            }
        }
        let mut ready: BinaryHeap<_> = (0..count)
            .filter(|&n| waiting[n] == 0)
            .map(Reverse)
            .collect();
        let mut order = Vec::with_capacity(count);
        while let Some(Reverse(node)) = ready.pop() {
            order.push(node);
            for &consumer in &consumers[node] {
                waiting[consumer] -= 1;
                if waiting[consumer] == 0 {
                    ready.push(Reverse(consumer));
                }
            }
        }
        let Some(mut node) = (0..count).find(|&node| waiting[node] > 0) else {
            return Ok(order);
        };
        // That node may only lie behind the cycle. Going upstream ends on it.
        let mut seen = vec![false; count];
        while !std::mem::replace(&mut seen[node], true) {
            node = self
                .producers(node)
                .find(|&p| waiting[p] > 0)
                .unwrap_or(node);
        }
        Err(refuse(format!(
            "the graph has a cycle through node {:?}",
            self.name(node)
        )))
    }

    fn needed(&self, mut order: Vec<usize>) -> Vec<usize> {
        let mut needed = vec![false; order.len()];
        for node in self
            .results
            .iter()
            .filter_map(|&value| self.producer(value))
        {
            needed[node] = true;
        }
        for &node in order.iter().rev() {
            if needed[node] {
                self.producers(node)
                    .for_each(|producer| needed[producer] = true);
            }
        }
        order.retain(|&node| needed[node]);
        order
    }
}

/// The values' numbers, each once, or the name of one that does not exist.
fn resolve<'n>(
    by_name: &HashMap<&str, usize>,
    names: impl IntoIterator<Item = &'n String>,
) -> Result<Vec<usize>, &'n String> {
    let numbers = names
        .into_iter()
        .map(|name| by_name.get(name.as_str()).copied().ok_or(name));
    let mut numbers = numbers.collect::<Result<Vec<_>, _>>()?;
    numbers.sort_unstable();
    numbers.dedup();
    Ok(numbers)
}
