//! The times and sizes that a run of a model saw, which replace the estimates.

use super::{io_error, refuse};
use crate::Result;
use crate::pipeline::split::{Index, constant_only};
use crate::pipeline::table::printable;
use crate::pipeline::{CostSource, Graph};
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::Path;
use std::{fmt, fs};

const MAX_FILE_BYTES: u64 = 1 << 30;
/// The largest time or size. In nanoseconds it still fits 64 bits.
const MAX_NUMBER: f64 = 1e15;

/// The time of each node of a model, and the size of each value.
///
/// `python -m rallier.pipeline measure` writes them.
///
/// ```
/// let text = r#"{"microseconds": {"conv1": 840.5, "relu1": 0}, "bytes": {"features": 802816}}"#;
/// rallier::pipeline::onnx::Measurements::from_json(text)?;
/// # rallier::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with \"microseconds\" and \"bytes\""
)]
pub struct Measurements {
    microseconds: Numbers,
    #[serde(default)]
    bytes: Numbers,
}

impl Measurements {
    /// Reads the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut text = String::new();
        fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| io_error("read", path, error))?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(refuse(format!(
                "{path:?} has more than 1 GiB of measurements"
            )));
        }
        Self::from_json(&text).map_err(|error| refuse(format!("{path:?}: {}", error.message())))
    }

    /// Reads the text of such a file.
    pub fn from_json(text: &str) -> Result<Self> {
        let measurements: Self = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| {
                refuse(format!(
                    "these are not measurements: {}",
                    printable(&error.to_string())
                ))
            })?;
        if measurements
            .microseconds
            .0
            .values()
            .all(|&time| time == 0.0)
        {
            return Err(refuse("the measurements give no node any time".into()));
        }
        Ok(measurements)
    }

    /// Puts these figures in place of the estimates in `graph`.
    pub(super) fn apply(&self, graph: &mut Graph) -> Result<()> {
        let (times, sizes) = (&self.microseconds.0, &self.bytes.0);
        let mut namesakes = HashMap::new();
        for node in &graph.nodes {
            *namesakes.entry(node.name.clone()).or_insert(0.0) += 1.0;
        }
        let index = Index::new(graph)?;
        let unknown_node = times.keys().find(|name| !namesakes.contains_key(*name));
        let unknown_value = sizes
            .keys()
            .find(|name| !index.by_name.contains_key(name.as_str()));
        if let Some((what, name)) = unknown_node
            .map(|n| ("node", n))
            .or(unknown_value.map(|v| ("value", v)))
        {
            return Err(refuse(format!(
                "the measurements name the {what} {name:?}, which this model does not have"
            )));
        }

        let time = |name| {
            times
                .get(name)
                .map_or(0.0, |time| 1e3 * time / namesakes[name])
        };
        let mut costs: Vec<_> = graph.nodes.iter().map(|node| time(&node.name)).collect();
        // A copied node has no stage of its own, so its time goes to its first reader.
        let constant = constant_only(&index, |_| false);
        for &node in &index.order {
            for producer in index
                .producers(node)
                .filter(|&p| constant[p] || graph.nodes[p].copied)
            {
                costs[node] += std::mem::take(&mut costs[producer]);
            }
        }
        for (node, cost) in graph.nodes.iter_mut().zip(costs) {
            (node.compute, node.guessed) = (cost.round() as u64, false);
        }
        let computed = graph.nodes.iter_mut().flat_map(|node| &mut node.outputs);
        let parameters = graph
            .parameters
            .iter_mut()
            .map(|parameter| &mut parameter.value);
        for value in computed.chain(&mut graph.inputs).chain(parameters) {
            value.bytes = sizes
                .get(&value.name)
                .map_or(value.bytes, |size| size.round() as u64);
        }
        graph.costs = Some(CostSource::Measured {
            nodes: graph.nodes.len(),
            measured_nodes: graph
                .nodes
                .iter()
                .filter(|node| times.contains_key(&node.name))
                .count(),
        });
        Ok(())
    }
}

/// Numbers by name. A plain map would take a name twice, and any number, without a word.
#[derive(Clone, Debug, Default)]
struct Numbers(BTreeMap<String, f64>);

impl<'de> Deserialize<'de> for Numbers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Numbers {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object that gives each name a number")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, number)) = map.next_entry::<String, f64>()? {
            if !(0.0..=MAX_NUMBER).contains(&number) {
                return Err(de::Error::custom(format!(
                    "{name:?} has {number}, where 0 to {MAX_NUMBER:e} would work,"
                )));
            }
            if self.0.insert(name.clone(), number).is_some() {
                return Err(de::Error::custom(format!("{name:?} is given twice")));
            }
        }
        Ok(self)
    }
}
