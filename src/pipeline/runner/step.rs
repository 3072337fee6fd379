//! One rank's walk through its actions.

use super::average::average;
use super::failure::doing;
use super::transfers::{Item, Transfers};
use super::watchdog::Watchdog;
use super::{MicroBatch, Pipeline, Stage, StageResult, StepReport, Tensor, Values};
use crate::Result;
use crate::pipeline::{Action, Dim, Edge, ElementType, Schedule, ScheduleKind, Seed, Work};
use std::collections::HashMap;

/// The inputs of this many later actions may arrive while one runs.
const LOOKAHEAD: usize = 2;

pub(super) struct Walk<'a, S: Stage + ?Sized> {
    pub pipeline: &'a Pipeline,
    pub schedule: &'a Schedule,
    pub stage: &'a mut S,
    pub transfers: Transfers<'a>,
    watchdog: Watchdog,
    /// The samples in this replica's batch, and the mean over the replicas.
    samples: usize,
    mean_samples: f64,
    held: HashMap<(usize, usize), Held<S::Activations>>,
    /// The weighted sum of the losses so far.
    loss: Option<f64>,
}

/// What a forward pass leaves for its backward pass.
struct Held<A> {
    activations: A,
    /// The type and shape of each value that it received or sent.
    forms: HashMap<String, (ElementType, Vec<usize>)>,
}

impl<'a, S: Stage + ?Sized> Walk<'a, S> {
    pub fn new(
        pipeline: &'a Pipeline,
        schedule: &'a Schedule,
        stage: &'a mut S,
        samples: usize,
        mean_samples: f64,
    ) -> Self {
        let (transfers, held) = (Transfers::new(pipeline), HashMap::new());
        Self {
            pipeline,
            schedule,
            stage,
            transfers,
            watchdog: Watchdog::new(pipeline),
            samples,
            mean_samples,
            held,
            loss: None,
        }
    }

    pub async fn run(&mut self, is_first: bool) -> Result<StepReport> {
        let (pipeline, trains) = (self.pipeline, self.schedule.trains());
        self.share_parameters(is_first).await?;
        self.run_actions().await?;
        let mut gradients = if trains {
            self.gather_gradients().await?
        } else {
            Vec::new()
        };
        self.transfers.settle(|_| true).await?;

        // No rank gets past this if a stage has failed, so none waits for it among its replicas.
        let losses = pipeline.everyone.all_gather_objects(&self.loss).await?;
        let losses: Vec<_> = losses.into_iter().flatten().collect();
        let loss = (!losses.is_empty()).then(|| losses.iter().sum::<f64>() / losses.len() as f64);
        if trains {
            if let Err(error) = average(&pipeline.replicas, &mut gradients).await {
                return Err(pipeline.explain_replicas(error).await);
            }
            self.return_gradients(gradients)?;
            // No rank may apply its gradients if another failed to take its own.
            pipeline.everyone.barrier().await?;
        }
        Ok(StepReport { loss })
    }

    async fn run_actions(&mut self) -> Result<()> {
        let (pipeline, schedule) = (self.pipeline, self.schedule);
        let actions = &schedule.actions()[pipeline.placement.stage()];
        let round = self.round();
        for (place, &action) in actions.iter().enumerate() {
            let receiving = actions[place..]
                .iter()
                .filter(|a| a.work != Work::BackwardWeights);
            for &coming in receiving.take(1 + LOOKAHEAD) {
                for (_, item, from) in self.needs(coming) {
                    self.transfers.expect(item, from)?;
                }
            }
            let due = |item| match (item, round) {
                (Item::Value(_, micro_batch), Some(round)) => {
                    micro_batch / round + 2 <= action.micro_batch / round
                }
                _ => false,
            };
            self.transfers.settle(due).await?;
            match action.work {
                Work::Forward => self.forward(action).await?,
                Work::Backward | Work::BackwardInputs => self.backward(action).await?,
                Work::BackwardWeights => self.backward_weights(action).await?,
            }
        }
        Ok(())
    }

    /// In inference no gradient holds a fast stage back, and its unsent values would pile up.
    /// The built-in order goes in rounds that need nothing from later ones, so there a stage can
    /// safely wait for the sends of the round before last.
    fn round(&self) -> Option<usize> {
        let (schedule, ranks) = (self.schedule, self.pipeline.ranks);
        let built_in = || {
            Schedule::new(
                ScheduleKind::ForwardOnly,
                schedule.stages(),
                ranks,
                schedule.micro_batches(),
            )
        };
        (!schedule.trains() && built_in().as_ref() == Ok(schedule)).then_some(ranks)
    }

    async fn forward(&mut self, action: Action) -> Result<()> {
        let (pipeline, batch) = (self.pipeline, self.micro_batch(action));
        let mut inputs = Values::new();
        for (edge, item, from) in self.needs(action) {
            let tensor = self.transfers.receive(item, from).await?;
            inputs.extend(tensor.map(|tensor| (edge.value.clone(), tensor)));
        }
        let mut forms: HashMap<_, _> = inputs
            .iter()
            .map(|(name, t)| (name.clone(), t.form()))
            .collect();
        let method = self.stage.forward(&batch, inputs);
        let outcome = self.watchdog.watch(action, method).await;
        let (outputs, activations) = self.blame(action, outcome)?;

        for edge in pipeline.edges_from(action.stage) {
            let tensor = self.blame(action, promised(&outputs, edge))?;
            forms.insert(edge.value.clone(), tensor.form());
            let item = Item::Value(edge.tag, batch.index);
            self.transfers.send(item, edge.to, Some(tensor.clone()))?;
        }
        if let [Seed::Loss(name)] = &pipeline.plan.stages[action.stage].seeds[..]
            && let Some(loss) = outputs.get(name).and_then(Tensor::scalar)
        {
            *self.loss.get_or_insert(0.0) += loss * batch.weight;
        }
        if batch.trains {
            self.held
                .insert((action.stage, batch.index), Held { activations, forms });
        }
        Ok(())
    }

    async fn backward(&mut self, action: Action) -> Result<()> {
        let (pipeline, batch) = (self.pipeline, self.micro_batch(action));
        let mut held = self.take_held(action);
        let mut gradients = Values::new();
        for (edge, item, from) in self.needs(action) {
            let returned = self.transfers.receive(item, from).await?;
            let sum = Tensor::sum(gradients.remove(&edge.value), returned)?;
            let (element, shape) = &held.forms[&edge.value];
            gradients.insert(
                edge.value.clone(),
                sum.map_or_else(|| Tensor::zeros(*element, shape), Ok)?,
            );
        }
        let method = self
            .stage
            .backward(&batch, &mut held.activations, gradients);
        let outcome = self.watchdog.watch(action, method).await;
        let mut results = self.blame(action, outcome)?;
        let checked = check_gradients(&results, &held, pipeline.edges_to(action.stage));
        self.blame(action, checked)?;

        self.held.insert((action.stage, batch.index), held);
        if action.work == Work::Backward {
            self.backward_weights(action).await?;
        }
        for edge in pipeline.edges_to(action.stage).filter(|edge| edge.gradient) {
            let item = Item::Gradient(edge.tag, batch.index);
            self.transfers
                .send(item, edge.from, results.remove(&edge.value))?;
        }
        Ok(())
    }

    async fn backward_weights(&mut self, action: Action) -> Result<()> {
        let (batch, held) = (self.micro_batch(action), self.take_held(action));
        let method = self.stage.backward_weights(&batch, held.activations);
        let outcome = self.watchdog.watch(action, method).await;
        self.blame(action, outcome)
    }

    fn take_held(&mut self, action: Action) -> Held<S::Activations> {
        let held = self.held.remove(&(action.stage, action.micro_batch));
        held.expect("a checked schedule has each forward pass before its backward pass")
    }

    /// The first micro-batches are one sample larger, if the batch does not divide.
    fn micro_batch(&self, action: Action) -> MicroBatch {
        let (stage, index) = (action.stage, action.micro_batch);
        let (samples, count) = (self.samples, self.schedule.micro_batches());
        let start = |index: usize| index * (samples / count) + index.min(samples % count);
        let samples = start(index)..start(index + 1);
        let weight = samples.len() as f64 / self.mean_samples;
        MicroBatch {
            stage,
            index,
            samples,
            weight,
            trains: self.schedule.trains(),
        }
    }

    fn blame<T>(&self, action: Action, result: StageResult<T>) -> Result<T> {
        self.pipeline.blame(action.stage, doing(action), result)
    }

    /// What `action` receives, and from which stages.
    fn needs(&self, action: Action) -> Vec<(&'a Edge, Item, usize)> {
        let (pipeline, index) = (self.pipeline, action.micro_batch);
        if action.work == Work::Forward {
            let received = pipeline.edges_to(action.stage);
            let need = |edge: &'a Edge| (edge, Item::Value(edge.tag, index), edge.from);
            received.map(need).collect()
        } else {
            let sent = pipeline.edges_from(action.stage);
            let need = |edge: &'a Edge| (edge, Item::Gradient(edge.tag, index), edge.to);
            sent.filter(|edge| edge.gradient).map(need).collect()
        }
    }
}

/// The output that `edge` carries, if it is as the plan says.
fn promised<'v>(outputs: &'v Values, edge: &Edge) -> StageResult<&'v Tensor> {
    let name = &edge.value;
    let tensor = outputs.get(name).ok_or_else(|| {
        let given = Vec::from_iter(outputs.keys());
        format!(
            "it gave {given:?}, without {name:?}, which stage {} needs",
            edge.to
        )
    })?;
    let fits =
        |(dim, &length): (&Dim, &usize)| !matches!(dim, Dim::Fixed(n) if *n != length as u64);
    let shape_fits = edge.shape.as_ref().is_none_or(|dims| {
        dims.len() == tensor.shape().len() && dims.iter().zip(tensor.shape()).all(fits)
    });
    if tensor.element() != edge.element || !shape_fits {
        return Err(format!(
            "{name:?} is {tensor:?}, but the plan says {}",
            edge.signature()
        )
        .into());
    }
    Ok(tensor)
}

fn check_gradients<'e, A>(
    gradients: &Values,
    held: &Held<A>,
    received: impl Iterator<Item = &'e Edge>,
) -> StageResult<()> {
    let received: HashMap<_, _> = received
        .map(|edge| (&edge.value, &held.forms[&edge.value]))
        .collect();
    for (name, gradient) in gradients {
        // A misspelt name would otherwise pass for a gradient of zero.
        let (element, shape) = received
            .get(name)
            .ok_or_else(|| format!("it gave a gradient for {name:?}, which it did not receive"))?;
        if (gradient.element(), gradient.shape()) != (*element, shape) {
            return Err(format!(
                "the gradient of {name:?} is {gradient:?}, not {element}{shape:?}"
            )
            .into());
        }
    }
    Ok(())
}
