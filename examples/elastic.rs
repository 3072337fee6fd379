//! Four processes train a classifier. One is killed half-way, and the other three finish.
//!
//! Run it with `cargo run --release --example elastic`.

mod digits;

use digits::{Digits, Image, Model};
use rallier::{Gang, Launch, ReduceOp, Result};
use std::process::Command;

const STEPS: u64 = 500;
const BATCH: usize = 64;
const LEARNING_RATE: f32 = 1.0;

fn main() -> Result<()> {
    // As `rallier run -n 4 --min-ranks 3` would.
    Launch::new(4).min_ranks(3).relaunch()?;

    rallier::block_on(async {
        let mut gang = Gang::from_env().await?;
        let (digits, mut model, mut step) = (Digits::load(), Model::new(), 0);
        while let Err(error) = train(&gang, &digits.training, &mut model, &mut step).await {
            gang = gang.shrink().await?;
            if gang.rank() == 0 {
                println!(
                    "{error}\nranks {:?} go on from step {step}",
                    gang.job_ranks()
                );
            }
        }
        if gang.rank() == 0 {
            println!("held-out accuracy {:.1}%", model.accuracy(&digits.held_out));
        }
        Ok(())
    })
}

async fn train(gang: &Gang, images: &[Image], model: &mut Model, step: &mut u64) -> Result<()> {
    // A failed call may have finished on some ranks, so all take up rank 0's state. They take it
    // whole or not at all, since this call can fail too.
    let mut state = (*step, model.weights.clone());
    gang.broadcast_objects(&mut state, 0).await?;
    (*step, model.weights) = state;

    let mut gradient = vec![0.0; digits::PARAMETERS];
    while *step < STEPS {
        if *step == STEPS / 2 && gang.job_ranks()[gang.rank()] == 0 {
            let own_id = std::process::id();
            let _ = Command::new("sh")
                .args(["-c", &format!("kill -9 {own_id}")])
                .status();
        }
        let batch = digits::batch(images, *step as usize, BATCH);
        model.gradient(batch.skip(gang.rank()).step_by(gang.size()), &mut gradient);
        gang.all_reduce(&mut gradient, ReduceOp::Sum).await?;
        model.descend(&gradient, LEARNING_RATE / BATCH as f32);
        *step += 1;
    }
    gang.close().await
}
