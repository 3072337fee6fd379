//! Four processes train a classifier. Three are killed in turn, rank 0 first, and each is replaced.
//!
//! The batch is the same however many ranks share it, so the weights end as those of an unbroken
//! run. Run it with `cargo run --release --example elastic`.

mod digits;

use digits::{Digits, Image, Model};
use rallier::{Gang, Launch, ReduceOp, Result};
use std::process::Command;
use std::time::Duration;

const RANKS: usize = 4;
const STEPS: u64 = 500;
const BATCH: usize = 64;
const LEARNING_RATE: f32 = 1.0;
/// At each of these steps, that rank of the job is killed.
const LOSSES: [(u64, usize); 3] = [(100, 0), (200, 2), (300, 1)];

fn main() -> Result<()> {
    // As `rallier run -n 4 --max-replacements 3` would.
    Launch::new(RANKS).max_replacements(3).relaunch()?;

    rallier::block_on(async {
        let (digits, mut model, mut step) = (Digits::load(), Model::new(), 0);
        // A replacement waits here until the others grow.
        let mut gang = Gang::from_env().await?;
        loop {
            gang = match train(&gang, &digits.training, &mut model, &mut step).await {
                Ok(None) => break,
                Ok(Some(grown)) => grown,
                Err(error) => {
                    let shrunk = gang.shrink().await?;
                    if shrunk.rank() == 0 {
                        println!("{error}");
                    }
                    shrunk
                }
            };
        }
        if gang.rank() == 0 {
            report(&model, &digits);
        }
        Ok(())
    })
}

/// Trains to the end, or until there is a larger gang to go on in.
async fn train(
    gang: &Gang,
    images: &[Image],
    model: &mut Model,
    step: &mut u64,
) -> Result<Option<Gang>> {
    // A failed call may have finished on some ranks, and a newcomer has nothing, so all take up the
    // state of rank 0, which is the oldest. They take it whole or not at all, since this can fail too.
    let mut state = (*step, model.weights.clone());
    gang.broadcast_objects(&mut state, 0).await?;
    (*step, model.weights) = state;
    if gang.rank() == 0 {
        println!("ranks {:?} train from step {step}", gang.job_ranks());
    }

    let mut gradient = vec![0.0; digits::PARAMETERS];
    while *step < STEPS {
        if LOSSES.contains(&(*step, gang.job_ranks()[gang.rank()])) {
            let kill = format!("kill -9 {}", std::process::id());
            let _ = Command::new("sh").args(["-c", &kill]).status();
        }
        let batch = digits::batch(images, *step as usize, BATCH);
        model.gradient(batch.skip(gang.rank()).step_by(gang.size()), &mut gradient);
        gang.all_reduce(&mut gradient, ReduceOp::Sum).await?;
        model.descend(&gradient, LEARNING_RATE / BATCH as f32);
        *step += 1;
        if let Some(grown) = gang.grow().await? {
            return Ok(Some(grown));
        } else if gang.size() < RANKS {
            // This model is so small that it would finish before a process can start.
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    gang.close().await.map(|()| None)
}

fn report(model: &Model, digits: &Digits) {
    let (mut unbroken, mut gradient) = (Model::new(), vec![0.0; digits::PARAMETERS]);
    for step in 0..STEPS as usize {
        unbroken.gradient(digits::batch(&digits.training, step, BATCH), &mut gradient);
        unbroken.descend(&gradient, LEARNING_RATE / BATCH as f32);
    }
    let pairs = model.weights.iter().zip(&unbroken.weights);
    let difference = pairs.fold(0f32, |most, (ours, theirs)| most.max((ours - theirs).abs()));
    println!("held-out accuracy {:.1}%", model.accuracy(&digits.held_out));
    println!("the weights differ from an unbroken run's by at most {difference:.1e}");
}
