//! The result of a split, as every rank reads it and as `plan.json` stores it.

use super::{Dim, ElementType, MAX_STAGES, invalid};
use crate::Result;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashSet};

const VERSION: u64 = 1;

/// What each stage holds, and what passes between the stages.
///
/// It prints as a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// The lengths that the costs assume for symbolic axes.
    #[serde(default)]
    pub dims: BTreeMap<String, u64>,
    /// Where the costs came from, unless they are the caller's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub costs: Option<CostSource>,
    /// The bytes per second that the cuts assume between stages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<u64>,
    /// The model's inputs that no stage reads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unused_inputs: Vec<String>,
    /// The model's outputs in its own order. It is empty if the stages give them in that order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub output_order: Vec<String>,
    /// The stages, first to last.
    pub stages: Vec<StagePlan>,
    /// The values that cross between stages, sorted by source, destination and name.
    pub edges: Vec<Edge>,
    /// The parameters that several stages use, sorted by name.
    pub shared: Vec<SharedParameter>,
}

/// Where the costs and sizes of an ONNX model came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "source", rename_all = "snake_case")]
#[non_exhaustive]
pub enum CostSource {
    /// From its shapes. The costs count floating-point operations.
    #[non_exhaustive]
    Estimated {
        /// How many nodes the model has.
        nodes: usize,
        /// How many of them have an unknown operator, or shapes that only a run can tell.
        guessed_nodes: usize,
    },
    /// From a run. The costs are in nanoseconds.
    #[non_exhaustive]
    Measured {
        /// How many nodes the model has.
        nodes: usize,
        /// How many of them were given a time. The others cost nothing.
        measured_nodes: usize,
    },
}

/// What one core is taken to do in a second, to weigh an estimate against a bandwidth.
pub(super) const NOMINAL_FLOPS: f64 = 50e9;

/// One stage of a [`Plan`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StagePlan {
    /// The model's inputs that it reads.
    pub inputs: Vec<String>,
    /// The model's outputs that it gives.
    pub outputs: Vec<String>,
    /// Where its backward pass starts.
    pub seeds: Vec<Seed>,
    /// The cost of its nodes, without the constant-only ones.
    pub compute: u64,
    /// The part of `compute` that rests on guesses.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub guessed_compute: u64,
    /// The size of its parameters, with its copies of shared ones.
    pub parameter_bytes: u64,
    /// The parameters that it uses.
    pub parameters: Vec<String>,
    /// Its nodes, in an order in which they can run.
    pub nodes: Vec<String>,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

/// A value at which a stage's backward pass starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Seed {
    /// The loss, or in a graph without one an output from which the user computes it.
    Loss(String),
    /// A value that the stage sent. Its gradient comes back, in the same shape.
    Received(String),
}

/// One value's way from the stage that computes it to one stage that reads it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Edge {
    /// Its place in [`Plan::edges`].
    pub tag: u32,
    /// The value's name.
    pub value: String,
    /// The stage that sends.
    pub from: usize,
    /// The later stage that receives.
    pub to: usize,
    /// The type of the value's elements.
    #[serde(rename = "type")]
    pub element: ElementType,
    /// The value's shape, where known.
    pub shape: Option<Vec<Dim>>,
    /// The value's size, at the nominal lengths.
    pub bytes: u64,
    /// Whether a gradient comes back.
    pub gradient: bool,
}

/// A parameter that several stages use, such as a tied embedding.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SharedParameter {
    /// The parameter's name.
    pub name: String,
    /// The lowest stage that uses it. Only this stage updates it.
    pub owner: usize,
    /// The other stages, in order. They get the owner's value, and give it their gradients.
    pub borrowers: Vec<usize>,
    /// The parameter's size.
    pub bytes: u64,
    /// Whether it is trained.
    pub gradient: bool,
}

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

impl Plan {
    /// The text of `plan.json`.
    pub fn to_json(&self) -> String {
        self.to_json_with(())
    }

    /// The same, with the fields of `more` at its end.
    pub(super) fn to_json_with(&self, more: impl Serialize) -> String {
        #[derive(Serialize)]
        struct File<'a, T> {
            version: u64,
            #[serde(flatten)]
            plan: &'a Plan,
            #[serde(flatten)]
            more: T,
        }
        let file = File {
            version: VERSION,
            plan: self,
            more,
        };
        serde_json::to_string_pretty(&file).expect("a plan's maps have string keys") + "\n"
    }

    /// Reads and checks the text of a `plan.json`.
    pub fn from_json(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let malformed = |error| invalid("plan", format!("this is not a plan.json: {error}"));
        let Versioned { version } = serde_json::from_str(text).map_err(malformed)?;
        if version != VERSION {
            let problem = format!("the plan has version {version}; this library reads {VERSION}");
            return Err(invalid("plan", problem));
        }
        let plan: Self = serde_json::from_str(text).map_err(malformed)?;
        plan.check()?;
        Ok(plan)
    }

    /// Refuses a plan that was edited into one that could hang, or mix values up.
    pub(super) fn check(&self) -> Result<()> {
        let refuse = |problem| Err(invalid("plan", problem));
        let stages = self.stages.len();
        if !(1..=MAX_STAGES).contains(&stages) {
            return refuse(format!(
                "the plan has {stages} stages; 1 to {MAX_STAGES} would work"
            ));
        }
        let mut arrivals = HashSet::new();
        for (place, edge) in self.edges.iter().enumerate() {
            let (tag, value, from, to) = (edge.tag, &edge.value, edge.from, edge.to);
            if tag as usize != place {
                return refuse(format!("edge {place} has tag {tag}; tags count up from 0"));
            }
            if from >= to || to >= stages {
                return refuse(format!(
                    "{value:?} goes from stage {from} to stage {to}; \
                     an edge leads to a later one of the {stages} stages"
                ));
            }
            if !arrivals.insert((value, to)) {
                return refuse(format!("{value:?} arrives twice at stage {to}"));
            }
        }
        let mut names = HashSet::new();
        for SharedParameter {
            name,
            owner,
            borrowers,
            ..
        } in &self.shared
        {
            let users = || std::iter::once(owner).chain(borrowers);
            if !users().is_sorted_by(|a, b| a < b) || users().any(|&stage| stage >= stages) {
                return refuse(format!(
                    "{name:?} has owner {owner} and borrowers {borrowers:?}; \
                     these must rise, and stay below {stages}"
                ));
            }
            if !names.insert(name) {
                return refuse(format!("{name:?} is listed twice as a shared parameter"));
            }
        }
        Ok(())
    }
}
