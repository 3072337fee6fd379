//! What the examples must match: one process, without Rallier.

use crate::model::{LAYERS, Layers};

pub type Result<T> = rallier::pipeline::StageResult<T>;

pub const STEPS: usize = 20;

/// The whole model on whole batches.
pub fn train_alone(samples: usize) -> Result<Vec<f64>> {
    let layers = Layers::new(LAYERS.map(String::from).into())?;
    let mut losses = Vec::new();
    for step in 0..STEPS {
        let loss = layers.forward(None, step * samples..(step + 1) * samples)?;
        losses.push(loss.to_scalar::<f32>()?.into());
        let gradients = loss.backward()?;
        for (name, weight) in &layers.weights {
            layers.descend(
                name,
                gradients.get(weight).ok_or("a weight has no gradient")?,
            )?;
        }
    }
    Ok(losses)
}

pub fn compare(together: &[f64], alone: &[f64]) -> Result<()> {
    println!("step  together  one process  difference");
    for step in 0..STEPS {
        let (ours, expected) = (together[step], alone[step]);
        let difference = (ours - expected).abs();
        println!("{step:4}  {ours:8.6}  {expected:11.6}  {difference:10.1e}");
        if difference.is_nan() || difference > 1e-4 {
            return Err("the losses differ".into());
        }
    }
    Ok(())
}
