//! Joins candle's automatic differentiation to the pipeline runner.

use crate::model::Layers;
use candle_core::{Device, Tensor, Var};
use rallier::async_trait;
use rallier::pipeline::{self, MicroBatch, Stage, StageResult, Values};
use std::collections::BTreeMap;

pub struct CandleStage {
    pub layers: Layers,
    /// The name of the value that the last of the layers computes.
    pub output: String,
    /// The number of the current batch's first sample.
    pub first_sample: usize,
    pub gradients: BTreeMap<String, Tensor>,
}

pub struct Activations {
    input: Option<(String, Var)>,
    output: Tensor,
}

#[async_trait]
impl Stage for CandleStage {
    type Activations = Activations;

    async fn forward(
        &mut self,
        batch: &MicroBatch,
        mut inputs: Values,
    ) -> StageResult<(Values, Activations)> {
        // As a variable, the input gets a gradient.
        let input = match inputs.pop_first() {
            Some((name, tensor)) => Some((name, Var::from_tensor(&to_candle(&tensor)?)?)),
            None => None,
        };
        let samples =
            self.first_sample + batch.samples.start..self.first_sample + batch.samples.end;
        let output = self
            .layers
            .forward(input.as_ref().map(|(_, x)| x.as_tensor()), samples)?;
        let values = Values::from([(self.output.clone(), from_candle(&output)?)]);
        Ok((values, Activations { input, output }))
    }

    async fn backward(
        &mut self,
        batch: &MicroBatch,
        saved: &mut Activations,
        gradients: Values,
    ) -> StageResult<Values> {
        let objective = match gradients.get(&self.output) {
            Some(gradient) => (&saved.output * to_candle(gradient)?)?.sum_all()?,
            None => (&saved.output * batch.weight)?,
        };
        let mut found = objective.backward()?;
        for (name, weight) in &self.layers.weights {
            let gradient = found.remove(weight).ok_or("a weight has no gradient")?;
            let sum = match self.gradients.get(name) {
                Some(earlier) => (earlier + gradient)?,
                None => gradient,
            };
            self.gradients.insert(name.clone(), sum);
        }
        let Some((name, input)) = saved.input.take() else {
            return Ok(Values::new());
        };
        let gradient = found.get(&input).ok_or("the input has no gradient")?;
        Ok(Values::from([(name, from_candle(gradient)?)]))
    }

    fn parameter(&mut self, _: usize, name: &str) -> StageResult<Option<pipeline::Tensor>> {
        from_candle(&self.layers.weights[name]).map(Some)
    }

    fn set_parameter(&mut self, _: usize, name: &str, value: pipeline::Tensor) -> StageResult<()> {
        Ok(self.layers.weights[name].set(&to_candle(&value)?)?)
    }

    fn take_gradient(&mut self, _: usize, name: &str) -> StageResult<Option<pipeline::Tensor>> {
        self.gradients
            .remove(name)
            .as_ref()
            .map(from_candle)
            .transpose()
    }

    fn set_gradient(
        &mut self,
        _: usize,
        name: &str,
        gradient: pipeline::Tensor,
    ) -> StageResult<()> {
        self.gradients.insert(name.into(), to_candle(&gradient)?);
        Ok(())
    }
}

fn to_candle(tensor: &pipeline::Tensor) -> StageResult<Tensor> {
    Ok(Tensor::from_slice(
        tensor.as_slice::<f32>()?,
        tensor.shape(),
        &Device::Cpu,
    )?)
}

fn from_candle(tensor: &Tensor) -> StageResult<pipeline::Tensor> {
    Ok(pipeline::Tensor::new(
        tensor.dims(),
        tensor.flatten_all()?.to_vec1::<f32>()?,
    )?)
}
