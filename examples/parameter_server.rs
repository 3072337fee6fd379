//! Trains the digits model with two parameter servers and three clients.
//!
//! `cargo run --release --features params --example parameter_server`

mod digits;

use digits::{Digits, Model, PARAMETERS};
use rallier::params::{self, Pull, Push, Sgd};
use rallier::roles::{self, Member, Role};
use rallier::{Launch, Result};

const STEPS: usize = 400;
const BATCH_PER_CLIENT: usize = 16;

fn main() -> Result<()> {
    Launch::new(3).servers(2).relaunch()?;
    rallier::block_on(async {
        let member = Member::from_env().await?;
        match member.context().role() {
            // `rallier run --servers 2` would start these for us.
            Role::Server => {
                params::Server::new(roles::Server::new(member)?)
                    .serve()
                    .await
            }
            _ => train(params::Client::new(roles::Client::new(member)?).await?).await,
        }
    })
}

async fn train(mut client: params::Client) -> Result<()> {
    let context = client.member().context().clone();
    let (digits, mut model) = (Digits::load(), Model::new());
    // Small weights go to a server by name. In parts, the model is spread over both.
    let names = ["part 0", "part 1", "part 2", "part 3"];
    let part = PARAMETERS.div_ceil(names.len());
    for (name, values) in names.iter().zip(model.weights.chunks(part)) {
        client
            .init(name, values, Sgd::new(0.2).momentum(0.9))
            .await?;
    }

    let mut gradient = vec![0.0; PARAMETERS];
    for step in 0..STEPS {
        let draw = step * context.size() + context.rank();
        let batch = digits::batch(&digits.training, draw, BATCH_PER_CLIENT);
        let loss = model.gradient(batch, &mut gradient) / BATCH_PER_CLIENT as f32;
        gradient
            .iter_mut()
            .for_each(|sum| *sum /= BATCH_PER_CLIENT as f32);

        let pushes = names.iter().zip(gradient.chunks(part));
        let pushes: Vec<_> = pushes
            .map(|(name, values)| Push::dense(name, values))
            .collect();
        let pulls = names.iter().zip(model.weights.chunks_mut(part));
        let mut pulls: Vec<_> = pulls.map(|(name, out)| Pull::dense(name, out)).collect();
        client.push_pull(&pushes, &mut pulls).await?;

        if context.rank() == 0 && step % 50 == 0 {
            println!("step {step:3}: loss {loss:.3}");
        }
    }
    if context.rank() == 0 {
        println!("held-out accuracy {:.1}%", model.accuracy(&digits.held_out));
    }
    client.close().await
}
