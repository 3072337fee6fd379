//! Pipeline parallelism: split a model into stages, and run them.
//!
//! 1. Describe the model as a [`Graph`], or read one with [`onnx::Model`].
//! 2. [`split`] it. The [`Plan`] says what each stage holds, and what passes between stages.
//! 3. Choose a [`Schedule`], the order in which each rank works through the micro-batches.
//! 4. Implement [`Stage`] for your model, and call [`Pipeline::step`] for each batch.
//!
//! ```
//! use rallier::pipeline::{ElementType::F32, Graph, Node, Parameter, SplitOptions, Value, split};
//!
//! let rows = |name| Value::new(name, F32, ["batch", "width"]);
//! let mut graph = Graph::default();
//! graph.inputs.push(rows("x"));
//! graph.parameters.push(Parameter::trainable(Value::new("table", F32, [1000, 64])));
//! graph.nodes.push(Node::new("embed", ["x", "table"], [rows("hidden")]));
//! graph.nodes.push(Node::new("head", ["hidden", "table"], [rows("loss")]));
//! graph.loss = Some("loss".into());
//!
//! let plan = split(&graph, &SplitOptions::stages(2))?.plan;
//! assert_eq!((plan.edges[0].value.as_str(), plan.edges[0].gradient), ("hidden", true));
//! assert_eq!((plan.shared[0].name.as_str(), plan.shared[0].owner), ("table", 0));
//! # rallier::Result::<()>::Ok(())
//! ```

mod graph;
pub mod onnx;
mod picture;
mod placement;
mod plan;
mod runner;
mod schedule;
mod split;
mod svg;
mod table;
mod value;

pub use graph::{Graph, Node, Parameter};
pub use placement::Placement;
pub use plan::{CostSource, Edge, Plan, Seed, SharedParameter, StagePlan};
pub use runner::{MicroBatch, Pipeline, Stage, StageResult, StepReport, Tensor, Values};
pub use schedule::{Action, Costs, Schedule, ScheduleKind, Timeline, Work};
pub use split::{Balance, Split, SplitOptions, split};
pub use value::{Dim, ElementType, Value};

use crate::{Error, ErrorKind};

/// The most stages of a plan or a schedule.
pub const MAX_STAGES: usize = 1024;

fn invalid(operation: &'static str, problem: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, operation, problem)
}
