//! What the user's model does for the runner.

use super::Tensor;
use async_trait::async_trait;
use std::collections::BTreeMap;
use std::ops::Range;

/// Tensors by the names that they have in the plan.
pub type Values = BTreeMap<String, Tensor>;

/// The result of a stage's method. Any error ends the pipeline on every rank.
pub type StageResult<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// One micro-batch, in one stage.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MicroBatch {
    /// The stage. A rank has several under an interleaved schedule.
    pub stage: usize,
    /// Its place in the step, from 0.
    pub index: usize,
    /// Its part of this replica's batch.
    pub samples: Range<usize>,
    /// What the last stage multiplies the micro-batch's mean loss by, before it differentiates.
    /// The step then gives the gradient of the mean over all samples of all replicas.
    pub weight: f64,
    /// Whether a backward pass will follow.
    pub trains: bool,
}

/// A rank's part of the model. Inference needs only [`forward`](Self::forward).
///
/// The methods may block: transfers go on meanwhile, on another thread.
///
/// ```
/// use rallier::pipeline::{ElementType::F32, *};
///
/// struct MeanSquare { x: Vec<f32>, w: f32 }
///
/// #[rallier::async_trait]
/// impl Stage for MeanSquare {
///     type Activations = ();
///
///     async fn forward(&mut self, batch: &MicroBatch, _: Values) -> StageResult<(Values, ())> {
///         let samples = &self.x[batch.samples.clone()];
///         let loss = samples.iter().map(|x| (self.w * x).powi(2)).sum::<f32>() / samples.len() as f32;
///         Ok(([("loss".into(), Tensor::new([1], vec![loss])?)].into(), ()))
///     }
/// }
///
/// # rallier::block_on(async {
/// let mut graph = Graph::default();
/// graph.inputs.push(Value::new("x", F32, ["batch"]));
/// graph.parameters.push(Parameter::trainable(Value::new("w", F32, [1])));
/// graph.nodes.push(Node::new("mean_square", ["x", "w"], [Value::new("loss", F32, [1])]));
/// graph.loss = Some("loss".into());
/// let plan = split(&graph, &SplitOptions::stages(1))?.plan;
///
/// let gang = rallier::Gang::builder().size(1).build().await?;
/// let mesh = rallier::setup_parallel_gangs(&gang, 1, 1).await?;
/// let mut pipeline = Pipeline::new(&plan, &mesh).await?;
/// let schedule = Schedule::new(ScheduleKind::ForwardOnly, 1, 1, 2)?;
/// let mut stage = MeanSquare { x: vec![2.0, 6.0], w: 0.5 };
/// let step = pipeline.step(&schedule, &mut stage, 2).await?;
/// assert_eq!(step.loss, Some(5.0));
/// # rallier::Result::<()>::Ok(()) }).unwrap();
/// ```
#[async_trait]
pub trait Stage: Send {
    /// What the backward pass needs from the forward pass.
    type Activations: Send;

    /// Computes the values that the stage sends, from those that it received.
    ///
    /// The stage reads the model's own inputs itself, at [`MicroBatch::samples`]. If the last
    /// stage also returns the plan's loss, the step reports its mean.
    async fn forward(
        &mut self,
        batch: &MicroBatch,
        inputs: Values,
    ) -> StageResult<(Values, Self::Activations)>;

    /// From the gradients of what the stage sent, computes those of what it received. A gradient
    /// that it leaves out counts as zero.
    ///
    /// The last stage gets none, and starts from its loss times [`MicroBatch::weight`].
    async fn backward(
        &mut self,
        _batch: &MicroBatch,
        _activations: &mut Self::Activations,
        _gradients: Values,
    ) -> StageResult<Values> {
        Err("training needs `Stage::backward`".into())
    }

    /// Adds to the gradients of the weights, if [`backward`](Self::backward) left that for later.
    /// It is called under every schedule, and the zero-bubble one puts it off.
    async fn backward_weights(
        &mut self,
        _batch: &MicroBatch,
        _activations: Self::Activations,
    ) -> StageResult<()> {
        Ok(())
    }

    /// The value of a shared parameter that `stage` owns. In inference, `None` says that the
    /// other stages have it already, as the stages of an ONNX model do.
    fn parameter(&mut self, _stage: usize, _name: &str) -> StageResult<Option<Tensor>> {
        Ok(None)
    }

    /// Takes the owner's value of a shared parameter, before the step's first forward pass.
    fn set_parameter(&mut self, _stage: usize, _name: &str, _value: Tensor) -> StageResult<()> {
        Err("a shared parameter needs `Stage::set_parameter`".into())
    }

    /// Gives up a parameter's gradient, if it has one, and keeps none.
    ///
    /// After the last backward pass, this is called for the shared parameters. With several
    /// replicas it is called for all that the plan lists for `stage`.
    fn take_gradient(&mut self, _stage: usize, _name: &str) -> StageResult<Option<Tensor>> {
        Err("shared parameters and replicas need `Stage::take_gradient`".into())
    }

    /// Takes a gradient back, summed over the stages and averaged over the replicas.
    /// Of a shared parameter, only the owner gets it.
    fn set_gradient(&mut self, _stage: usize, _name: &str, _gradient: Tensor) -> StageResult<()> {
        Err("shared parameters and replicas need `Stage::set_gradient`".into())
    }
}
