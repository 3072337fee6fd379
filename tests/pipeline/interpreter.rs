//! A stage that runs the graphs of single numbers, once for each sample.

use crate::graphs::{Numbers, backward, forward, givens};
use rallier::async_trait;
use rallier::pipeline::{
    ElementType, Graph, MicroBatch, Seed, Split, SplitOptions, Stage, StageResult, Tensor, Values,
    split,
};
use std::collections::BTreeMap;

type Hook = Box<dyn FnMut(&str, &MicroBatch, &mut Values) -> StageResult<()> + Send>;

pub struct Interpreter {
    pub split: Split,
    /// For each stage. A borrower's copy is NaN until the runner sets it.
    pub weights: Vec<Numbers>,
    pub gradients: BTreeMap<(usize, String), f64>,
    pub first_sample: usize,
    pub most_held: usize,
    held: usize,
    /// Sees what `forward` and `backward` return, and may change it.
    pub hook: Hook,
}

pub struct Saved {
    values: Vec<Numbers>,
    gradients: Vec<Numbers>,
}

pub fn sample(number: usize) -> f64 {
    0.1 + number as f64 * 0.37
}

impl Interpreter {
    pub fn new(whole: &Graph, options: &SplitOptions) -> Self {
        let mut split = split(whole, options).unwrap();
        split
            .plan
            .edges
            .iter_mut()
            .for_each(|edge| edge.shape = Some(vec!["batch".into()]));
        let mut weights = vec![givens(whole, f64::NAN); split.stages.len()];
        for shared in &split.plan.shared {
            for &borrower in &shared.borrowers {
                weights[borrower].insert(shared.name.clone(), f64::NAN);
            }
        }
        let (gradients, hook) = (
            BTreeMap::new(),
            Box::new(|_: &str, _: &MicroBatch, _: &mut Values| Ok(())),
        );
        Self {
            split,
            weights,
            gradients,
            first_sample: 0,
            most_held: 0,
            held: 0,
            hook,
        }
    }
}

fn column(rows: &[Numbers], name: &str) -> StageResult<(String, Tensor)> {
    let numbers = rows.iter().map(|row| row.get(name).copied().unwrap_or(0.0));
    let tensor = match name.starts_with('i') {
        true => Tensor::new([rows.len()], numbers.map(|number| number as i64).collect()),
        false => Tensor::new([rows.len()], numbers.collect()),
    };
    Ok((name.into(), tensor?))
}

fn row(columns: &Values, at: usize) -> Numbers {
    let number = |tensor: &Tensor| match tensor.element() {
        ElementType::I64 => tensor.as_slice::<i64>().unwrap()[at] as f64,
        _ => tensor.as_slice::<f64>().unwrap()[at],
    };
    columns
        .iter()
        .map(|(name, tensor)| (name.clone(), number(tensor)))
        .collect()
}

fn single(number: f64) -> Tensor {
    Tensor::new([], vec![number]).unwrap()
}

#[async_trait]
impl Stage for Interpreter {
    type Activations = Saved;

    async fn forward(
        &mut self,
        batch: &MicroBatch,
        inputs: Values,
    ) -> StageResult<(Values, Saved)> {
        self.held += usize::from(batch.trains);
        self.most_held = self.most_held.max(self.held);
        let graph = &self.split.stages[batch.stage];
        let values = batch.samples.clone().enumerate().map(|(at, number)| {
            let mut offered = self.weights[batch.stage].clone();
            offered.insert("x".into(), sample(self.first_sample + number));
            offered.extend(row(&inputs, at));
            forward(graph, &offered)
        });
        let values: Vec<_> = values.collect();
        let mut outputs = graph
            .outputs
            .iter()
            .map(|name| column(&values, name))
            .collect::<StageResult<Values>>()?;
        if let Some(loss) = &graph.loss {
            let sum: f64 = values.iter().map(|row| row[loss]).sum();
            outputs.insert(loss.clone(), single(sum / values.len() as f64));
        }
        (self.hook)("forward", batch, &mut outputs)?;
        Ok((
            outputs,
            Saved {
                values,
                gradients: Vec::new(),
            },
        ))
    }

    async fn backward(
        &mut self,
        batch: &MicroBatch,
        saved: &mut Saved,
        gradients: Values,
    ) -> StageResult<Values> {
        let plan = &self.split.plan;
        for (at, values) in saved.values.iter().enumerate() {
            let seeds = plan.stages[batch.stage]
                .seeds
                .iter()
                .map(|seed| match seed {
                    Seed::Loss(name) => (name.clone(), batch.weight / batch.samples.len() as f64),
                    Seed::Received(name) => (name.clone(), row(&gradients, at)[name]),
                    other => panic!("{other:?}"),
                });
            saved.gradients.push(backward(
                &self.split.stages[batch.stage],
                values,
                seeds.collect(),
            ));
        }
        let received = plan
            .edges
            .iter()
            .filter(|edge| edge.to == batch.stage && edge.gradient);
        let mut results = received
            .map(|edge| column(&saved.gradients, &edge.value))
            .collect::<StageResult<_>>()?;
        (self.hook)("backward", batch, &mut results)?;
        Ok(results)
    }

    async fn backward_weights(&mut self, batch: &MicroBatch, saved: Saved) -> StageResult<()> {
        self.held -= 1;
        let weights = saved
            .gradients
            .into_iter()
            .flatten()
            .filter(|(name, _)| name.starts_with('w'));
        for (name, gradient) in weights {
            *self.gradients.entry((batch.stage, name)).or_default() += gradient;
        }
        Ok(())
    }

    fn parameter(&mut self, stage: usize, name: &str) -> StageResult<Option<Tensor>> {
        Ok(Some(single(self.weights[stage][name])))
    }

    fn set_parameter(&mut self, stage: usize, name: &str, value: Tensor) -> StageResult<()> {
        self.weights[stage].insert(name.into(), value.as_slice()?[0]);
        Ok(())
    }

    fn take_gradient(&mut self, stage: usize, name: &str) -> StageResult<Option<Tensor>> {
        Ok(self.gradients.remove(&(stage, name.into())).map(single))
    }

    fn set_gradient(&mut self, stage: usize, name: &str, gradient: Tensor) -> StageResult<()> {
        self.gradients
            .insert((stage, name.into()), gradient.as_slice()?[0]);
        Ok(())
    }
}
