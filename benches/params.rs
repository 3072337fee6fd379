//! One server and one client: a push, an SGD step and a pull, beside a two-rank all_reduce.
//!
//! `cargo bench --features params --bench params`

use rallier::params::{self, Adagrad, Fill, Pull, Push, Sgd};
use rallier::roles::{self, Member, Role};
use rallier::{Launch, ReduceOp, Result};
use std::time::{Duration, Instant};

const LENGTHS: [usize; 4] = [1 << 4, 1 << 12, 1 << 18, 1 << 22];
const TABLE: [usize; 2] = [10_000_000, 16];

/// The median time of `work`, after a warm-up.
async fn median(bytes: usize, mut work: impl AsyncFnMut() -> Result<()>) -> Result<Duration> {
    let repeats = ((1 << 30) / bytes).min(2000);
    let mut times = Vec::new();
    for _ in 0..repeats + 10 {
        let start = Instant::now();
        work().await?;
        times.push(start.elapsed());
    }
    Ok(*times[10..].select_nth_unstable(repeats / 2).1)
}

fn main() -> Result<()> {
    Launch::new(1).servers(1).relaunch()?;
    rallier::block_on(async {
        let member = Member::from_env().await?;
        let mut all_reduce = Vec::new();
        for len in LENGTHS {
            let mut values = vec![1.0f32; len];
            let reduce = async || {
                member
                    .global()
                    .all_reduce(&mut values, ReduceOp::Mean)
                    .await
            };
            all_reduce.push(median(len * 4, reduce).await?);
        }
        if member.context().role() == Role::Server {
            return params::Server::new(roles::Server::new(member)?)
                .serve()
                .await;
        }
        let mut client = params::Client::new(roles::Client::new(member)?).await?;
        for (len, all_reduce) in LENGTHS.into_iter().zip(all_reduce) {
            dense(&mut client, len, all_reduce).await?;
        }
        sparse(&mut client).await?;
        client.close().await
    })
}

async fn dense(client: &mut params::Client, len: usize, all_reduce: Duration) -> Result<()> {
    for momentum in [0.0, 0.9] {
        let name = format!("{len} with {momentum}");
        let (gradient, mut weight) = (vec![1.0f32; len], vec![0.0f32; len]);
        client
            .init(&name, &weight, Sgd::new(0.5).momentum(momentum))
            .await?;
        let mut round = 0;
        let step = async || {
            client.push(&name, &gradient).await?;
            round = client.pull(&name, &mut weight).await?;
            Ok(())
        };
        let time = median(len * 4, step).await?;
        assert!(
            weight.iter().all(|&w| w <= -0.5 * round as f32),
            "the steps were not taken"
        );
        let ratio = time.as_secs_f64() / all_reduce.as_secs_f64();
        println!(
            "{:>9} bytes, momentum {momentum:.1}: {time:>9.1?}, {ratio:5.1} × all_reduce's {all_reduce:.1?}",
            len * 4
        );
    }
    Ok(())
}

async fn sparse(client: &mut params::Client) -> Result<()> {
    let fill = Fill::Uniform {
        bound: 0.1,
        seed: 0,
    };
    client
        .init_table::<f32>("table", TABLE, fill, Adagrad::new(0.1))
        .await?;
    client
        .set("table", "sum", &vec![0.1f32; TABLE[0] * TABLE[1]])
        .await?;
    let mut random = 1u64;
    for count in [64, 4096] {
        let (gradient, mut rows) = (
            vec![1.0f32; count * TABLE[1]],
            vec![0.0f32; count * TABLE[1]],
        );
        let mut ids = vec![0; count];
        let step = async || {
            ids.fill_with(|| {
                random = random
                    .wrapping_mul(6_364_136_223_846_793_005)
                    .wrapping_add(1);
                (random >> 33) % TABLE[0] as u64
            });
            let push = Push::rows("table", &ids, &gradient);
            client
                .push_pull(&[push], &mut [Pull::rows("table", &ids, &mut rows)])
                .await
        };
        let time = median(count * TABLE[1] * 4, step).await?;
        println!("{count:>9} rows of {TABLE:?}, Adagrad: {time:.1?}");
    }
    Ok(())
}
