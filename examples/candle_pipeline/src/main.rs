//! Trains a transformer with tied embeddings on 2 stages × 2 replicas, and checks its losses
//! against one process. It starts its own four ranks:
//!
//!     cargo run --manifest-path examples/candle_pipeline/Cargo.toml

mod model;
mod reference;
mod stage;

use model::{LAYERS, Layers, WIDTH, weights_of};
use rallier::pipeline::{
    Dim, ElementType::F32, Graph, Node, Parameter, Pipeline, Schedule, ScheduleKind, SplitOptions,
    StageResult, Value, split,
};
use rallier::{Gang, Launch, setup_parallel_gangs};
use reference::{STEPS, compare, train_alone};
use stage::CandleStage;

const STAGES: usize = 2;
/// Each replica's batch, which goes through in micro-batches of 3, 2 and 2.
const SAMPLES: usize = 7;
const MICRO_BATCHES: usize = 3;

fn main() -> StageResult<()> {
    Launch::new(4).relaunch()?;
    rallier::block_on(async {
        let gang = Gang::from_env().await?;
        let losses = train_as_pipeline(&gang).await?;
        gang.close().await?;
        if gang.rank() == 0 {
            compare(&losses, &train_alone(SAMPLES * gang.size() / STAGES)?)?;
        }
        Ok(())
    })
}

/// The model as the split sees it: a node for each layer, whose output has the layer's name.
fn graph() -> Graph {
    let mut graph = Graph::default();
    let mut input = "text";
    graph.inputs.push(Value::new(input, F32, ["characters"]));
    for layer in LAYERS {
        let mut inputs = vec![input.to_owned()];
        for (name, shape) in weights_of(layer) {
            let weight = Parameter::trainable(Value::new(&name, F32, shape.map(|n| n as u64)));
            if !graph.parameters.contains(&weight) {
                graph.parameters.push(weight);
            }
            inputs.push(name);
        }
        let shape = [Dim::from("characters"), Dim::from(WIDTH as u64)];
        let output = Value::new(layer, F32, shape.into_iter().filter(|_| layer != "head"));
        graph.nodes.push(Node::new(layer, inputs, [output]));
        input = layer;
    }
    graph.loss = Some(input.into());
    graph
}

async fn train_as_pipeline(gang: &Gang) -> StageResult<Vec<f64>> {
    let mesh = setup_parallel_gangs(gang, 1, STAGES).await?;
    let plan = split(&graph(), &SplitOptions::stages(STAGES))?.plan;
    if gang.rank() == 0 {
        println!("{plan}");
    }
    let layers = &plan.stages[mesh.pp.rank()].nodes;
    let mut stage = CandleStage {
        layers: Layers::new(layers.clone())?,
        output: layers[layers.len() - 1].clone(),
        first_sample: 0,
        gradients: Default::default(),
    };

    let schedule = Schedule::new(
        ScheduleKind::OneForwardOneBackward,
        STAGES,
        STAGES,
        MICRO_BATCHES,
    )?;
    let mut pipeline = Pipeline::new(&plan, &mesh).await?;
    let mut losses = Vec::new();
    for step in 0..STEPS {
        stage.first_sample = (step * mesh.dp.size() + mesh.dp.rank()) * SAMPLES;
        losses.extend(pipeline.step(&schedule, &mut stage, SAMPLES).await?.loss);
        for (name, gradient) in std::mem::take(&mut stage.gradients) {
            stage.layers.descend(&name, &gradient)?;
        }
    }
    Ok(losses)
}
