//! Four processes train one classifier of handwritten digits.
//!
//! Run it with `cargo run --release --example train`, or under any launcher with any number of
//! ranks. Each rank takes a part of every batch, and `all_reduce` adds up their gradients.

mod digits;

use digits::{Digits, Image, Model};
use rallier::{Gang, Launch, ReduceOp, Result, SharedBuffer};

const STEPS: usize = 500;
const BATCH: usize = 64;
const LEARNING_RATE: f32 = 1.0;

fn main() -> Result<()> {
    // Without a launcher, this starts four copies of the program. It returns in each of them.
    Launch::new(4).relaunch()?;

    rallier::block_on(async {
        let gang = Gang::from_env().await?;
        let digits = Digits::load();
        let model = train(&gang, &digits.training, STEPS).await?;
        if gang.rank() == 0 {
            println!("held-out accuracy {:.1}%", model.accuracy(&digits.held_out));
        }
        gang.close().await
    })
}

async fn train(gang: &Gang, images: &[Image], steps: usize) -> Result<Model> {
    if gang.rank() == 0 {
        println!(
            "training on {} images, ranks: {}",
            images.len(),
            gang.size()
        );
    }
    let mut model = Model::new();
    gang.broadcast(&mut model.weights, 0).await?;

    // The ranks of a host add up such buffers where they lie, with no copy.
    let mut gradient = SharedBuffer::zeroed(digits::PARAMETERS)?;
    for step in 0..steps {
        let batch = digits::batch(images, step, BATCH);
        let own_part = batch.skip(gang.rank()).step_by(gang.size());
        let mut loss = [model.gradient(own_part, &mut gradient)];

        gang.shared()
            .all_reduce(&mut gradient, ReduceOp::Sum)
            .await?;
        model.descend(&gradient, LEARNING_RATE / BATCH as f32);

        if step % 50 == 0 {
            gang.all_reduce(&mut loss, ReduceOp::Sum).await?;
            if gang.rank() == 0 {
                println!("step {step:3}  loss {:.4}", loss[0] / BATCH as f32);
            }
        }
    }
    Ok(model)
}

#[cfg(test)]
#[path = "../tests/support/mod.rs"]
mod support;

#[test]
fn four_ranks_end_where_one_rank_ends() {
    support::ranks(4, async |gang| {
        let images = Digits::load().training;
        let together = train(gang, &images, 20).await.unwrap().weights;
        let one = Gang::builder().size(1).build().await.unwrap();
        let alone = train(&one, &images, 20).await.unwrap().weights;
        let distance = |a: &[f32], b: &[f32]| {
            let squares = a.iter().zip(b).map(|(a, b)| (a - b).powi(2));
            squares.sum::<f32>().sqrt()
        };
        // Only the order of the additions differs.
        assert!(distance(&alone, &Model::new().weights) > 1.0);
        assert!(distance(&alone, &together) < 1e-3);
    });
}
