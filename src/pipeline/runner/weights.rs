//! What a step does with parameters: shared values go out first, and gradients are combined last.

use super::average::Gradient;
use super::step::Walk;
use super::transfers::Item;
use super::{Pipeline, Stage, Tensor};
use crate::Result;
use crate::pipeline::SharedParameter;
use std::collections::HashSet;

impl<'a, S: Stage + ?Sized> Walk<'a, S> {
    /// Gives borrowers the owners' values: all of them, or only those that training changes.
    pub async fn share_parameters(&mut self, frozen_too: bool) -> Result<()> {
        let pipeline = self.pipeline;
        let listed = pipeline.shared(frozen_too);
        for (shared, parameter) in listed.clone().filter(|(_, p)| pipeline.runs(p.owner)) {
            let (owner, name) = (parameter.owner, &parameter.name);
            let mut value = self.stage.parameter(owner, name);
            if matches!(value, Ok(None)) && parameter.gradient && self.schedule.trains() {
                value = Err("training needs its value from `Stage::parameter`".into());
            }
            let value = pipeline.blame(owner, format_args!("sharing {name:?}"), value)?;
            for &borrower in &parameter.borrowers {
                let item = Item::Parameter(shared, borrower);
                self.transfers.send(item, borrower, value.clone())?;
            }
        }
        for (shared, parameter) in listed {
            for borrower in pipeline.borrowers_here(parameter) {
                let item = Item::Parameter(shared, borrower);
                if let Some(value) = self.transfers.receive(item, parameter.owner).await? {
                    let name = &parameter.name;
                    let result = self.stage.set_parameter(borrower, name, value);
                    pipeline.blame(borrower, format_args!("taking {name:?}"), result)?;
                }
            }
        }
        Ok(())
    }

    /// The gradients that this rank owns and that the runner changes, with the borrowers' added.
    pub async fn gather_gradients(&mut self) -> Result<Vec<Gradient<'a>>> {
        let pipeline = self.pipeline;
        let trained = pipeline.shared(false);
        for (shared, parameter) in trained.clone() {
            for borrower in pipeline.borrowers_here(parameter) {
                let gradient = self.take_gradient(borrower, &parameter.name)?;
                let item = Item::ParameterGradient(shared, borrower);
                self.transfers
                    .send(item, parameter.owner, gradient.tensor)?;
            }
        }

        let mut gradients = Vec::new();
        for (shared, parameter) in trained.filter(|(_, p)| pipeline.runs(p.owner)) {
            let (owner, name) = (parameter.owner, &parameter.name);
            let mut gradient = self.take_gradient(owner, name)?;
            for &borrower in &parameter.borrowers {
                let item = Item::ParameterGradient(shared, borrower);
                let sum = Tensor::sum(
                    gradient.tensor,
                    self.transfers.receive(item, borrower).await?,
                );
                let doing = format_args!("adding stage {borrower}'s gradient of {name:?}");
                gradient.tensor = pipeline.blame(owner, doing, sum.map_err(Into::into))?;
            }
            gradients.push(gradient);
        }
        if pipeline.replicas.size() > 1 {
            let shared: HashSet<_> = pipeline.plan.shared.iter().map(|p| &p.name).collect();
            let stages = pipeline.plan.stages.iter().enumerate();
            for (stage, part) in stages.filter(|&(stage, _)| pipeline.runs(stage)) {
                for name in part.parameters.iter().filter(|name| !shared.contains(name)) {
                    gradients.push(self.take_gradient(stage, name)?);
                }
            }
        }
        Ok(gradients)
    }

    pub fn return_gradients(&mut self, gradients: Vec<Gradient>) -> Result<()> {
        for gradient in gradients {
            let (stage, name) = (gradient.stage, gradient.name);
            if let Some(tensor) = gradient.tensor {
                let result = self.stage.set_gradient(stage, name, tensor);
                let doing = format_args!("taking the gradient of {name:?}");
                self.pipeline.blame(stage, doing, result)?;
            }
        }
        Ok(())
    }

    fn take_gradient(&mut self, stage: usize, name: &'a str) -> Result<Gradient<'a>> {
        let result = match self.stage.take_gradient(stage, name) {
            Ok(Some(tensor)) if !tensor.element().is_float() => {
                Err(format!("{tensor:?} is not floating-point").into())
            }
            result => result,
        };
        let doing = format_args!("giving the gradient of {name:?}");
        let tensor = self.pipeline.blame(stage, doing, result)?;
        Ok(Gradient {
            stage,
            name,
            tensor,
        })
    }
}

impl Pipeline {
    /// The shared parameters, each with its place in the plan.
    fn shared(&self, frozen_too: bool) -> impl Iterator<Item = (usize, &SharedParameter)> + Clone {
        let listed = self.plan.shared.iter().enumerate();
        listed.filter(move |(_, parameter)| parameter.gradient || frozen_too)
    }

    fn borrowers_here(&self, parameter: &SharedParameter) -> impl Iterator<Item = usize> {
        let borrowers = parameter.borrowers.iter().copied();
        borrowers.filter(|&stage| self.runs(stage))
    }
}
