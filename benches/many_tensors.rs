//! `all_reduce_many` on a real model's tensors, against one buffer of the same bytes and against a call
//! for each: `cargo bench --bench many_tensors`. It fails if the first ratio is over its target.

use rallier::{Gang, Launch, ReduceOp::Mean, block_on};
use std::time::Instant;

const TARGET: f64 = 1.2;
const ROUNDS: usize = 21;

/// The elements of each parameter of a 12-layer BERT with a head of two classes.
fn bert(embedding: usize, hidden: usize) -> Vec<usize> {
    let linear = |inputs: usize, outputs: usize| [inputs * outputs, outputs];
    let mut lengths = Vec::from([30_522, 512, 2, 1, 1].map(|rows| rows * embedding));
    if embedding != hidden {
        lengths.extend(linear(embedding, hidden));
    }
    for _ in 0..12 {
        lengths.extend([linear(hidden, hidden); 4].as_flattened());
        lengths.extend([hidden; 2]);
        lengths.extend([linear(hidden, 4 * hidden), linear(4 * hidden, hidden)].as_flattened());
        lengths.extend([hidden; 2]);
    }
    lengths.extend([linear(hidden, hidden), linear(hidden, 2)].as_flattened());
    lengths
}

/// Prints a row of the table, and returns the time of `all_reduce_many` over that of one buffer.
async fn compare(gang: &Gang, name: &str, lengths: &[usize]) -> rallier::Result<f64> {
    let own = 2.0 * gang.rank() as f32;
    let mut whole = vec![own; lengths.iter().sum()];
    let mut tensors = Vec::from_iter(lengths.iter().map(|&length| vec![own; length]));
    let mut slices = Vec::from_iter(tensors.iter_mut().map(Vec::as_mut_slice));
    let mut rounds = [[0.0; 3]; ROUNDS];
    for seconds in &mut rounds {
        for (way, seconds) in seconds.iter_mut().enumerate() {
            gang.barrier().await?;
            let began = Instant::now();
            match way {
                0 => gang.all_reduce(&mut whole, Mean).await?,
                1 => gang.all_reduce_many(&mut slices, Mean).await?,
                _ => {
                    for slice in &mut slices {
                        gang.all_reduce(slice, Mean).await?;
                    }
                }
            }
            *seconds = began.elapsed().as_secs_f64();
            if way == 1 {
                assert!(slices.iter().all(|slice| **slice == whole[..slice.len()]));
                // Each way then finds the other buffers in the cache, not its own.
                whole.fill(own);
            }
        }
        slices.iter_mut().for_each(|slice| slice.fill(own));
    }
    let median = |figure: fn([f64; 3]) -> f64| {
        let mut figures = rounds.map(figure);
        figures.sort_by(f64::total_cmp);
        figures[ROUNDS / 2]
    };
    let (many, each) = (median(|s| s[1] / s[0]), median(|s| s[2] / s[0]));
    if gang.rank() == 0 {
        let (count, mebibytes) = (lengths.len(), size_of_val(&*whole) >> 20);
        let one = median(|s| s[0] * 1e3);
        println!("| {name} | {count} | {mebibytes} MiB | {one:.1} ms | {many:.2} | {each:.2} |");
    }
    Ok(many)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    Launch::new(2).relaunch()?;
    block_on(async {
        let gang = Gang::from_env().await?;
        if gang.rank() == 0 {
            println!("| Model | Tensors | Bytes | One buffer | all_reduce_many | A call each |");
        }
        let base = compare(&gang, "BERT base", &bert(768, 768)).await?;
        let small = compare(&gang, "ELECTRA small", &bert(128, 256)).await?;
        gang.close().await?;
        match gang.rank() == 0 && base.max(small) > TARGET {
            true => Err(format!("all_reduce_many takes over {TARGET} times one buffer").into()),
            false => Ok(()),
        }
    })
}
