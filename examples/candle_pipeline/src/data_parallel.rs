//! Trains the transformer on three replicas. Each layer's gradients are a bucket, which is reduced while
//! the backward pass goes on to the layers before it. It checks its losses against one process:
//!
//!     cargo run --manifest-path examples/candle_pipeline/Cargo.toml --bin data_parallel

mod model;
mod reference;

use candle_core::{Device, Tensor, Var};
use model::{LAYERS, Layers, characters, weights_of};
use rallier::{Gang, Launch, ReduceOp, Started};
use reference::{Result, STEPS, compare, train_alone};
use std::ops::Range;

/// Each replica's batch.
const SAMPLES: usize = 5;

/// A layer, and the mean of its gradients over the replicas.
type Bucket = (&'static str, Started<Vec<f32>>);

fn main() -> Result<()> {
    Launch::new(3).relaunch()?;
    let gang = rallier::block_on(Gang::from_env())?;
    let layers = Layers::new(LAYERS.map(String::from).into())?;
    let (mut losses, mut hidden) = (Vec::new(), 0);
    for step in 0..STEPS {
        let first = (step * gang.size() + gang.rank()) * SAMPLES;
        let (loss, buckets) = forward_and_backward(&gang, &layers, first..first + SAMPLES)?;
        losses.push(loss);
        hidden += buckets.iter().filter(|(_, it)| it.is_finished()).count();
        for (layer, bucket) in buckets {
            descend(&layers, layer, &bucket.wait()?)?;
        }
    }
    let losses = gang.start_all_reduce(losses, ReduceOp::Mean).wait()?;
    let hidden = rallier::block_on(gang.all_sum(hidden))?;
    rallier::block_on(gang.close())?;
    if gang.rank() == 0 {
        compare(&losses, &train_alone(SAMPLES * gang.size())?)?;
        let all = STEPS * LAYERS.len() * gang.size();
        println!("{hidden} of {all} buckets were reduced before their backward pass ended");
    }
    Ok(())
}

/// candle's `backward` has no hooks, so each layer has a graph of its own.
fn forward_and_backward(
    gang: &Gang,
    layers: &Layers,
    samples: Range<usize>,
) -> Result<(f64, Vec<Bucket>)> {
    let (mut x, mut graphs) = (characters(samples.clone(), 0)?, Vec::new());
    for layer in LAYERS {
        // As a variable, the input gets a gradient.
        let input = match x.dtype().is_float() {
            true => Var::from_tensor(&x.detach())?.into_inner(),
            false => x,
        };
        x = layers.apply(layer, input.clone(), samples.clone())?;
        graphs.push((layer, input, x.clone()));
    }

    let (mut from_above, mut buckets) = (Some(x.ones_like()?), Vec::new());
    for (layer, input, output) in graphs.into_iter().rev() {
        let above = from_above.ok_or("an input has no gradient")?;
        let mut gradients = (output * above.detach())?.sum_all()?.backward()?;
        from_above = gradients.remove(&input);
        let mut bucket = Vec::new();
        for (name, _) in weights_of(layer) {
            let gradient = gradients.get(&layers.weights[&name]);
            let gradient = gradient.ok_or("a weight has no gradient")?;
            bucket.extend(gradient.flatten_all()?.to_vec1::<f32>()?);
        }
        buckets.push((layer, gang.start_all_reduce(bucket, ReduceOp::Mean)));
    }
    Ok((x.to_scalar::<f32>()?.into(), buckets))
}

/// The table that two layers share takes a step for each, which comes to one step by their sum.
fn descend(layers: &Layers, layer: &str, mut bucket: &[f32]) -> Result<()> {
    for (name, [rows, columns]) in weights_of(layer) {
        let gradient;
        (gradient, bucket) = bucket.split_at(rows * columns);
        layers.descend(
            &name,
            &Tensor::from_slice(gradient, (rows, columns), &Device::Cpu)?,
        )?;
    }
    Ok(())
}
